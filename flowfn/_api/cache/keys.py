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

from flowfn._codec.classes import name_of
from flowfn._codec.encoding import digest
from flowfn._codec.fingerprint import Resolver, Walk, fingerprint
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
    return _fingerprint_with_code([fn, function_of(fn)])


class _WalkWithCode(Walk):
    """A journal knows a function by its name, to outlast edits. A cache must look inside it."""

    def __init__(self, resolver: Resolver | None, *, is_inner: bool = False) -> None:
        super().__init__(resolver, is_inner=is_inner)
        self._inner = None if is_inner else _WalkWithCode(None, is_inner=True)
        self._definitions: dict[FunctionType, object] = {}  # One each, as a function may recur.

    def _enter(self, value: Any, stack: list[Any]) -> bytes | None:
        if isinstance(value, FunctionType):
            value = self._definitions.setdefault(value, _definition(value))
        return super()._enter(value, stack)


def _fingerprint_with_code(value: object, resolver: Resolver | None = None) -> bytes:
    return digest(_WalkWithCode(resolver).encode(value))


def _definition(function: FunctionType) -> object:
    enclosed = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It is not assigned yet.
            enclosed[name] = cell.cell_contents
    defaults = function.__defaults__, function.__kwdefaults__
    return name_of(function), _instructions(function.__code__), defaults, enclosed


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
        counted = key_func(*step.args, **step.kwargs)
    elif is_run:  # Its arguments lack those that are injected, so they cannot be bound.
        bound = None if inspect.isfunction(step.spec.fn) else step.spec.fn
        counted = bound, step.args, step.kwargs
    else:
        counted = step.spec.binder.call(step.args, step.kwargs, lambda *_: b"")._counted
    call = _fingerprint_with_code(counted, _strictly)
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
