"""The store as a flow's code gets it. Calls in the flow's own body are steps.

The body's own line of calls replays by order, so a key or a value may come from chance. Calls in
concurrent branches have no order, so each replays only for the very same arguments.
"""

from __future__ import annotations

import inspect
from dataclasses import fields
from functools import cache
from types import FrameType
from typing import Any

from flowfn._lowlevel import (
    RunningStep,
    Spec,
    built_in,
    running_step,
    steps,
    stop_if_only_replaying,
)
from flowfn._lowlevel.decorated import function_of
from flowfn._model.errors import ReplayMismatch, UsageError
from flowfn._model.policies import OnMismatch
from flowfn._model.resources import FLOW
from flowfn._store.base import BaseStore, Item, SearchItem

_METHODS = ("put", "get", "search", "delete", "list_namespaces")

Target = tuple[Any, ...]
"""A call's namespace and its key, as far as it has them."""


def recorded(store: Any) -> BaseStore:
    """Wrap one of our stores, or one of LangGraph's."""
    if isinstance(store, RecordedStore):
        return store
    if isinstance(store, type) or not all(hasattr(store, method) for method in _METHODS):
        raise UsageError(
            "store= takes a store, such as InMemoryStore() or SqliteStore('runs.db'), "
            f"not {store!r}."
        )
    return RecordedStore(store)


class RecordedStore(BaseStore):
    """A wrapper that makes each call in a flow's own body a step."""

    def __init__(self, store: Any) -> None:
        self._store = store

    def _call(self, method: str, /, *args: Any, **options: Any) -> Any:
        call = getattr(self._store, method)
        if (step := running_step()) is None or step.spec.tag != FLOW:
            _check_unrecorded(method)
            return _as_items(_as_data(call(*args, **options)))
        spec, keys = _spec_for(step, method), step.local(_Keys)
        args = keys.as_first_put(args)
        return keys.accept(method, args, steps.call(spec, (call, *args), options))

    async def _acall(self, method: str, /, *args: Any, **options: Any) -> Any:
        call = getattr(self._store, "a" + method)
        if (step := running_step()) is None or step.spec.tag != FLOW:
            _check_unrecorded(method)
            return _as_items(_as_data(await call(*args, **options)))
        spec, keys = _spec_for(step, "a" + method), step.local(_Keys)
        args = keys.as_first_put(args)
        return keys.accept(method, args, await steps.call(spec, (call, *args), options))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._store, name)

    def __eq__(self, other: object) -> bool:
        return self._store is (other._store if isinstance(other, RecordedStore) else other)

    def __hash__(self) -> int:
        return id(self._store)

    def __repr__(self) -> str:
        return repr(self._store)


def _check_unrecorded(method: str) -> None:
    if method in ("put", "delete"):  # Another library's store would not stop by itself.
        stop_if_only_replaying()


def _as_data(result: Any) -> Any:
    """Items are recorded as dicts, which every serializer can store, whoever's store gave them."""
    if isinstance(result, list):
        return [_as_data(item) for item in result]
    if not hasattr(result, "updated_at"):
        return result
    kind = SearchItem if hasattr(result, "score") else Item
    return {field.name: getattr(result, field.name) for field in fields(kind)}


def _as_items(data: Any) -> Any:
    if isinstance(data, list):
        return [_as_items(item) for item in data]
    if not isinstance(data, dict):
        return data
    return SearchItem(**data) if "score" in data else Item(**data)


def _target(args: tuple[Any, ...]) -> Target:
    namespace = [tuple(map(str, a)) if isinstance(a, tuple | list) else str(a) for a in args[:1]]
    return (*namespace, *map(str, args[1:2]))


def _perform(call: Any, /, *args: Any, **options: Any) -> Any:
    return _target(args), _as_data(call(*args, **options))


async def _aperform(call: Any, /, *args: Any, **options: Any) -> Any:
    return _target(args), _as_data(await call(*args, **options))


@cache
def _spec(name: str, on_mismatch: OnMismatch, is_async: bool) -> Spec:
    perform = _aperform if is_async else _perform
    return built_in(name, perform, ignore=["call"], is_async=is_async, on_mismatch=on_mismatch)


def _spec_for(step: RunningStep, method: str) -> Spec:
    is_async = method not in _METHODS
    if _is_in_branch(step, inspect.currentframe()):
        return _spec(f"branch.store.{method}", "run", is_async)
    return _spec(f"store.{method}", "run" if step.on_mismatch == "run" else "reuse", is_async)


def _is_in_branch(step: RunningStep, frame: FrameType | None) -> bool:
    """Whether a thread or an event loop stands between the flow's function and this frame."""
    body = getattr(function_of(step.spec.fn), "__code__", None)
    in_coroutine = False
    while frame is not None:
        is_coroutine = bool(frame.f_code.co_flags & inspect.CO_COROUTINE)
        if in_coroutine and not is_coroutine:
            break
        if frame.f_code is body:
            return False
        in_coroutine, frame = is_coroutine, frame.f_back
    return True


class _Keys:
    """The keys that a body has made up anew in this attempt, and those that it put at first."""

    def __init__(self, step: RunningStep) -> None:
        self._step = step
        self._first: dict[Target, str] = {}
        self._replaced: dict[Target, Target] = {}
        self._used: set[Target] = set()

    def as_first_put(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        target = _target(args)
        if target in self._replaced:  # The old key is still in use, so the new one was no stand-in.
            self._refuse("put", target, self._replaced[target])
        return (args[0], self._first[target], *args[2:]) if target in self._first else args

    def accept(self, method: str, args: tuple[Any, ...], record: tuple[Target, Any]) -> Any:
        """Order may pair a call with a record only if both are about the same thing."""
        (then, result), now = record, _target(args)
        if then != now:
            if method == "put" and then[0] == now[0] and now not in self._used:
                self._first[now], self._replaced[then] = then[1], now
            else:
                self._refuse(method, then, now)
        self._used.add(now)
        return _as_items(result)

    def _refuse(self, method: str, then: Target, now: Target) -> None:
        step = self._step
        if step.on_mismatch == "reuse":
            return
        step.halt(
            ReplayMismatch(
                f"{step.attempt.about} recorded {_show(method, then)}, but "
                f"{step.spec.label}() now calls {_show(method, now)} in its place. The run "
                'is unharmed. To make it as a new call, resume with on_mismatch="run". If a name '
                "comes from chance, take it from flowfn.uuid()."
            )
        )


def _show(method: str, target: Target) -> str:
    return f"store.{method}({', '.join(map(repr, target))})"
