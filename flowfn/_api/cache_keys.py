"""What identifies a cached result. In doubt two calls differ: a miss only costs time."""

from __future__ import annotations

import copyreg
import functools
import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any

from flowfn._codec.fingerprint import fingerprint
from flowfn._engine.scope import Scope
from flowfn._engine.spec import Spec
from flowfn._savers.namespaces import Namespace


class Uncacheable(Exception):
    """Nothing tells this call from another that may have a different result."""


def function_of(fn: Any) -> Any:
    """The function that holds a callable's code, under its decorators and partials."""
    fn = inspect.unwrap(fn)
    if isinstance(fn, functools.partial):
        return function_of(fn.func)
    if inspect.isroutine(fn) or inspect.isclass(fn):
        return getattr(fn, "__func__", fn)
    return inspect.unwrap(type(fn).__call__)


def namespace_of(spec: Spec) -> Namespace:
    function = function_of(spec.fn)
    module = str(getattr(function, "__module__", None))
    if module in ("__main__", "__mp_main__"):  # Every script is called that.
        script = getattr(function, "__globals__", {}).get("__file__")
        module = os.path.realpath(script) if script else "__main__"
    return module, spec.name


def version_of(fn: Any) -> bytes:
    """Tells apart the functions of one name: lambdas, a factory's products, and edits."""
    # The outermost layer adds what a decorator, a partial or a bound method holds.
    layers = fn, function_of(fn)
    return fingerprint([_definition(f) if inspect.isfunction(f) else f for f in layers])


def _definition(function: FunctionType) -> object:
    enclosed = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It is not assigned yet.
            enclosed[name] = cell.cell_contents
    defaults = function.__defaults__, function.__kwdefaults__
    return _instructions(function.__code__), defaults, enclosed


def _instructions(code: CodeType) -> object:
    constants = [_instructions(c) if isinstance(c, CodeType) else c for c in code.co_consts]
    return code.co_code, code.co_names, constants


def key_of(scope: Scope, key_func: Callable[..., object] | None) -> bytes:
    step = scope.step
    # Only a run's own flow has `previous`, and may return a value to save.
    is_run = step.is_root and scope.attempt.in_flow
    if is_run and step.spec.binder.names[0] in ("self", "cls"):
        raise Uncacheable("a run does not keep its `self`. Cache the flow's tasks instead")
    if key_func is not None:
        call = fingerprint(key_func(*step.args, **step.kwargs), _strictly)
    elif is_run:  # Its arguments lack those that are injected, so they cannot be bound.
        bound = None if inspect.isfunction(step.spec.fn) else step.spec.fn
        call = fingerprint((bound, step.args, step.kwargs), _strictly)
    else:
        call = step.spec.binder.call(step.args, step.kwargs, _strictly).digest
    return fingerprint((call, is_run, scope.attempt.previous if is_run else None))


def _strictly(obj: object, type_name: str, state: Callable[[], bytes]) -> bytes:
    if not _shows_its_state(obj):
        raise Uncacheable(f"one {type_name} cannot be told from another. Give it a key_func=")
    return state()


def _shows_its_state(obj: object) -> bool:
    """An open file, a connection or a generator would count only by its type."""
    if isinstance(obj, Iterator):
        return False
    try:
        return type(obj) in copyreg.dispatch_table or bool(obj.__reduce_ex__(4))
    except Exception:
        return False
