"""`changes=`: the parameters whose arguments a task changes in place."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

from flowfn._codec.annotations import signature
from flowfn._engine.changes import Arguments, Changes, objects_in
from flowfn._engine.step import Spec, Step
from flowfn._model.errors import UsageError


def with_changes(spec: Spec, given: str | Iterable[str]) -> Spec:
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(name, str) for name in names):
        raise UsageError(
            f'changes= takes a parameter\'s name, such as "self", or a list of them, not {given!r}.'
        )
    claim = Claim(spec.fn, names)
    known = list(claim.signature.parameters)
    if unknown := [name for name in names if name not in known]:
        raise UsageError(
            f"changes= names {', '.join(map(repr, unknown))}, which {spec.label}() does not take. "
            f"Its parameters are: {', '.join(known) or 'none'}."
        )
    for name in names:
        if claim.signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD:
            raise UsageError(
                f"changes= cannot name **{name}. Give what {spec.label}() changes a parameter of "
                "its own."
            )
    return replace(spec, changes=frozenset(names), claim=claim) if names else spec


def check_companions(spec: Spec, cache_policy: object, executor: object) -> None:
    if spec.changes and cache_policy is not None:
        raise UsageError(
            f"{spec.label}() cannot have both changes= and cache_policy=, as a cached result would "
            "come without the changes. Move the work to be cached into a task of its own."
        )
    if executor is not None and not callable(executor):
        check_executor(spec, executor)


def check_executor(spec: Spec, executor: object) -> None:
    if spec.changes and not isinstance(executor, ThreadPoolExecutor):
        raise UsageError(
            f"{spec.label}() cannot have changes= on a {type(executor).__name__}, whose workers "
            "get copies of its arguments. Use threads, or have it return the new value."
        )


def shares_changed(spec: Spec, receiver: tuple[Any, ...], shared: dict[str, Any]) -> str | None:
    """The name of an argument that every item of a map would change, if there is one."""
    assert isinstance(spec.claim, Claim)
    return next((name for name, _ in objects_in(spec.claim.find((*receiver, None), shared))), None)


def _with_bindings(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """An argument and, if it is a callback, what it is bound to, as a call changes that."""
    if isinstance(value, partial):
        yield from _with_bindings(f"{name}.func", value.func)
        yield f"{name}.args", value.args
        yield f"{name}.keywords", value.keywords
        return
    yield name, value
    if inspect.isfunction(value):
        for variable, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            yield f"{name}.{variable}", cell
    elif inspect.isroutine(value) and hasattr(value, "__self__"):
        yield f"{name}.__self__", value.__self__


class Claim:
    """Finds the named arguments of a call, those that a partial or a method binds included."""

    def __init__(self, fn: Any, names: list[str]) -> None:
        self._names = names
        self._args: tuple[Any, ...] = ()
        self._kwargs: dict[str, Any] = {}
        while isinstance(fn, partial):
            self._args, self._kwargs = (*fn.args, *self._args), {**fn.keywords, **self._kwargs}
            fn = fn.func
        if not (inspect.isroutine(fn) or inspect.isclass(fn) or hasattr(fn, "__wrapped__")):
            fn = fn.__call__
        if inspect.ismethod(fn):
            self._args, fn = (fn.__self__, *self._args), fn.__func__
        try:
            self.signature = signature(fn)
        except ValueError:  # Some built-in functions have none.
            self.signature = inspect.Signature()

    def __call__(self, step: Step) -> Changes:
        return Changes(self.find, self.others, step)

    def find(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        bound = self._bind(args, kwargs)
        named = (name for name in self._names if name in bound)
        return dict(part for name in named for part in _with_bindings(name, bound[name]))

    def others(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        bound = self._bind(args, kwargs)
        return {name: value for name, value in bound.items() if name not in self._names}

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        bound = self.signature.bind_partial(*self._args, *args, **{**self._kwargs, **kwargs})
        bound.apply_defaults()
        return bound.arguments
