"""`@entrypoint`. It is here, above the rest, because every flow speaks both dialects."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, overload

from flowfn._adapter.flow import Flow
from flowfn._api.flow import FlowOptions
from flowfn._model.options import check_options, respelled
from flowfn._model.policies import Final
from flowfn._model.typevars import P, T

if TYPE_CHECKING:
    from typing_extensions import Unpack


class _Decorator(Protocol):
    @overload
    def __call__(
        self, fn: Callable[P, Coroutine[Any, Any, T]], /
    ) -> Flow[P, T, Coroutine[Any, Any, T]]: ...
    @overload
    def __call__(self, fn: Callable[P, T], /) -> Flow[P, T, T]: ...


class _Entrypoint(Protocol):
    final: type[Final[Any, Any]]

    @overload
    def __call__(
        self, fn: Callable[P, Coroutine[Any, Any, T]], /, **options: Unpack[FlowOptions]
    ) -> Flow[P, T, Coroutine[Any, Any, T]]: ...
    @overload
    def __call__(self, fn: Callable[P, T], /, **options: Unpack[FlowOptions]) -> Flow[P, T, T]: ...
    @overload
    def __call__(self, **options: Unpack[FlowOptions]) -> _Decorator: ...


def _with_final(function: Any) -> _Entrypoint:
    function.final = Final
    typed: _Entrypoint = function
    return typed


@_with_final
def entrypoint(fn: Any = None, /, **options: Unpack[FlowOptions]) -> Any:
    """Make a function a flow: one whose runs survive crashes, and can pause.

    Calling it works as before. `flow.thread(id).run(...)` gives the run a name to continue it by.

    Args:
        checkpointer: Where runs are kept: a path, a URL or a saver.
        resumable: A direct call continues the unfinished run that has the same arguments, or else
            begins a new one. With no `checkpointer`, it uses the default one.
        name: The name that its threads are stored under. Set it to the old name when you rename
            the function.
        store: Memory across threads, for `get_store()` and an injected `store`.
        cache: Where the results of tasks with a `cache_policy` are kept.
        context_schema: The class to make a context into, if it is given as a dict.
        context: A function or context manager that supplies a context if the caller gave none.
        cache_policy: As for a task.
        retry_policy: As for a task. Steps that have finished are not run again.
        limit: A `Limit` that each run waits for, or a list of them.
        timeout: How long one try may take, before it fails with `TaskTimeout`.
        on_mismatch: What a call does that differs from the recorded one: "error", "run" or "reuse".
        quiet_seconds: How long replay waits for a slow branch to make its recorded calls.
        on_failure: A function that gets the `Outcome` when a run fails, at least once.
        store_stream: Store its custom chunks, updates and model tokens, for the JSON API to send.
    """
    options = respelled(options)
    check_options("@entrypoint", options, FlowOptions)
    remake = partial(entrypoint, **options)
    if fn is None:
        return remake
    flow: Flow[..., Any, Any] = Flow(fn, remake, options)
    if (handler := options.get("on_failure")) is not None:
        from flowfn._rollback.on_failure import FailureHandler

        flow._program.on_failure = FailureHandler(flow, handler)
    return flow
