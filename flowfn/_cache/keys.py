"""What identifies a cached result. In doubt two calls differ: a miss only costs time."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from typing import Any

from flowfn._codec.calls import Reader, Rules, is_default
from flowfn._codec.encoding import SCALARS, digest, joined, text
from flowfn._codec.format1.fingerprint import Walk, fingerprint
from flowfn._codec.modules import module_of
from flowfn._lowlevel import RunningStep, Spec
from flowfn._lowlevel.decorated import function_of
from flowfn._savers.namespaces import Namespace


class Uncacheable(Exception):
    """Nothing tells this call from another that may have a different result."""


def namespace_of(spec: Spec) -> Namespace:
    function = function_of(spec.fn)
    module = str(getattr(function, "__module__", None))
    if module in ("__main__", "__mp_main__"):  # Every script is called that.
        script = getattr(function, "__globals__", {}).get("__file__")
        module = os.path.realpath(script) if script else "__main__"
    return module, spec.name


def version_of(fn: Any) -> bytes:
    """Tells apart the functions of one name: lambdas, a factory's products, and edits."""
    from flowfn._codec.identity.exact import ExactWalk

    # The outermost layer adds what a decorator, a partial or a bound method holds.
    function = function_of(fn)
    return digest(ExactWalk(home=module_of(function)).encode([fn, function]))


def key_of(step: RunningStep, key_func: Callable[..., object] | None) -> bytes:
    from flowfn._codec.identity.entries import UnreadableError
    from flowfn._codec.identity.exact import ExactWalk

    # Only a run's own flow has `previous`, and may return a value to save.
    is_run = step.is_root and step.attempt.in_flow
    if is_run and step.spec.binder.names[0] in ("self", "cls"):
        raise Uncacheable("a run does not keep its `self`. Cache the flow's tasks instead")
    if key_func is not None:
        counted = key_func(*step.args, **step.kwargs)
    elif is_run:  # Its arguments lack those that are injected, so they cannot be bound.
        bound = None if inspect.isfunction(step.spec.fn) else step.spec.fn
        counted = bound, step.args, step.kwargs
    else:
        counted = step.spec.binder.call(step.args, step.kwargs, _Unread()).counted
    try:
        call = digest(_encode(ExactWalk(), counted, step.spec, is_bound=not (key_func or is_run)))
    except UnreadableError as reason:
        fix = "Give its CachePolicy a key_func=, or name the parameter in ignore="
        raise Uncacheable(f"{reason}. {fix}") from None
    return fingerprint((call, is_run, step.attempt.stored_previous if is_run else None))


def _encode(walk: Walk, counted: Any, spec: Spec, *, is_bound: bool) -> bytes:
    """The order of named parameters means nothing, but that of `**kwargs` may."""
    if not is_bound:
        return walk.encode(counted)
    pairs = sorted(text(name) + walk.encode(value) for name, value in counted.items())
    extra = [text(name) for name in counted if name not in spec.binder.names]
    return joined(b"d", pairs + extra if len(extra) > 1 else pairs)


class _Unread(Rules, Reader):
    """Binds a call and reads nothing. The function's version already holds its defaults."""

    def is_default(self, caller: Any, name: str, value: Any, default: Any) -> bool:
        return type(value) in SCALARS and is_default(value, default)

    def reader(self, caller: Any) -> Reader:
        return self

    def encode(self, name: str, value: Any, *, watch: bool) -> bytes:
        return b""
