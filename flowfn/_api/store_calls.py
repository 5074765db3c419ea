"""The store as a flow's code gets it. Calls in the flow's own body are steps.

The body's own line of calls replays by order, so a key or a value may come from chance. Calls in
concurrent branches have no order, so each replays only for the very same arguments.
"""

from __future__ import annotations

import inspect
from dataclasses import fields
from types import FrameType
from typing import Any, NamedTuple

from flowfn._api import steps
from flowfn._api.cache_keys import function_of
from flowfn._api.inside import built_in
from flowfn._api.store import BaseStore, Item, SearchItem
from flowfn._engine.scope import Scope, current_scope
from flowfn._engine.spec import Spec
from flowfn._model.errors import ReplayMismatch, UsageError
from flowfn._model.policies import OnMismatch

_METHODS = ("put", "get", "search", "delete", "list_namespaces")
_KEYS_PUT = "store keys"


def recorded(store: Any) -> BaseStore | None:
    """Wrap one of our stores, or one of LangGraph's. None stays None."""
    if store is None or isinstance(store, RecordedStore):
        return store
    if isinstance(store, type) or not all(hasattr(store, method) for method in _METHODS):
        raise UsageError(
            f"store= takes a store, such as InMemoryStore() or SqliteStore('runs.db'), not {store!r}."
        )
    return RecordedStore(store)


class RecordedStore(BaseStore):
    def __init__(self, store: Any) -> None:
        self._store = store

    def _call(self, method: str, /, *args: Any, **options: Any) -> Any:
        call = getattr(self._store, method)
        if (scope := _flow_body()) is None:
            return _as_ours(call(*args, **options))
        spec = _spec_for(scope, method)
        return _checked(scope, method, args, steps.call(spec, (call, *args), options))

    async def _acall(self, method: str, /, *args: Any, **options: Any) -> Any:
        call = getattr(self._store, "a" + method)
        if (scope := _flow_body()) is None:
            return _as_ours(await call(*args, **options))
        spec = _spec_for(scope, "a" + method)
        return _checked(scope, method, args, await steps.call(spec, (call, *args), options))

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


def _flow_body() -> Scope | None:
    from flowfn._api.flow import FLOW

    scope = current_scope.get()
    return scope if scope is not None and scope.step.spec.tag == FLOW else None


def _as_ours(result: Any) -> Any:
    """Another library's items become ours, which every serializer can store."""
    if isinstance(result, list):
        return [_as_ours(item) for item in result]
    if isinstance(result, Item) or not hasattr(result, "updated_at"):
        return result
    kind = SearchItem if hasattr(result, "score") else Item
    return kind(**{field.name: getattr(result, field.name) for field in fields(kind)})


def _target(args: tuple[Any, ...]) -> list[list[str]]:
    """A call's namespace and its key, as far as it has them."""
    return [list(map(str, arg if isinstance(arg, tuple | list) else [arg])) for arg in args[:2]]


def _perform(call: Any, /, *args: Any, **options: Any) -> Any:
    return _target(args), _as_ours(call(*args, **options))


async def _aperform(call: Any, /, *args: Any, **options: Any) -> Any:
    return _target(args), _as_ours(await call(*args, **options))


class _Specs(NamedTuple):
    by_order: Spec
    by_arguments: Spec
    in_branch: Spec


def _specs(method: str, *, is_async: bool) -> _Specs:
    def spec(name: str, on_mismatch: OnMismatch) -> Spec:
        perform = _aperform if is_async else _perform
        return built_in(name, perform, ignore=["call"], is_async=is_async, on_mismatch=on_mismatch)

    name = f"store.{method}"
    return _Specs(spec(name, "reuse"), spec(name, "run"), spec(f"branch.{name}", "run"))


_SPECS = {
    prefix + method: _specs(prefix + method, is_async=bool(prefix))
    for method in _METHODS
    for prefix in ("", "a")
}


def _choice(scope: Scope) -> OnMismatch | None:
    return scope.attempt.settings.on_mismatch or scope.on_mismatch


def _spec_for(scope: Scope, method: str) -> Spec:
    specs = _SPECS[method]
    if _is_in_branch(scope, inspect.currentframe()):
        return specs.in_branch
    return specs.by_arguments if _choice(scope) == "run" else specs.by_order


def _is_in_branch(scope: Scope, frame: FrameType | None) -> bool:
    """Whether a thread or an event loop stands between the flow's function and this frame."""
    body = getattr(function_of(scope.step.spec.fn), "__code__", None)
    in_coroutine = False
    while frame is not None:
        is_coroutine = bool(frame.f_code.co_flags & inspect.CO_COROUTINE)
        if in_coroutine and not is_coroutine:
            break
        if frame.f_code is body:
            return False
        in_coroutine, frame = is_coroutine, frame.f_back
    return True


def _checked(scope: Scope, method: str, args: tuple[Any, ...], record: Any) -> Any:
    """Order may pair a call with a record only if it is about the same thing.

    A key may differ if this body has put it, as it may have been made up.
    """
    (then, result), now = record, _target(args)
    renamed: dict[str, Any] = scope.memo.setdefault(_KEYS_PUT, {})
    if method == "put" and then[0] == now[0] and then != now:
        renamed[repr(now)] = then
    if then not in (now, renamed.get(repr(now))) and _choice(scope) != "reuse":
        scope.halt(
            ReplayMismatch(
                f"{scope.attempt.about} recorded store.{method}({_show(then)}), but "
                f"{scope.step.spec.label}() now calls store.{method}({_show(now)}) in its place. "
                "The run is unharmed. If the call is new, put it under flowfn.patched(), or resume "
                'with on_mismatch="run". If it is made up by chance, use flowfn.uuid().'
            )
        )
    return result


def _show(target: list[list[str]]) -> str:
    namespace, *key = target
    return ", ".join([repr(tuple(namespace)), *(repr(part[0]) for part in key)])
