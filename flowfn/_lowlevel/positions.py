"""Steps that are known by their position and not by their arguments, as in graphs and agents.

Their logic is written once, as a coroutine. That suspends only under an event loop, so in a sync
step it just runs to its end.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Coroutine, Iterable, Sequence
from dataclasses import replace
from typing import Any

from flowfn._codec.calls import Binder
from flowfn._codec.classes import is_a
from flowfn._concurrency import background
from flowfn._concurrency.signal import run_now
from flowfn._engine.calls import call
from flowfn._engine.host import Ending, Host
from flowfn._engine.journal import step_key as step_key
from flowfn._engine.maps import MapCall
from flowfn._engine.scope import Scope, current_scope
from flowfn._engine.spec import BUILT_IN
from flowfn._engine.step import CANCELLED, Spec, Step
from flowfn._hosts.calling import Raised
from flowfn._hosts.future import Future
from flowfn._hosts.loops import running_asyncio
from flowfn._lowlevel.handles import CalledStep, RunningStep
from flowfn._model.errors import NodeCancelledError, TaskTimeout
from flowfn._model.structs import struct
from flowfn._model.typevars import T

Work = Callable[[RunningStep], Coroutine[Any, Any, Any]]
Call = tuple[Spec, tuple[Any, ...], dict[str, Any]]

part_names: dict[str, set[str]] = {}
"""What this process calls its nodes, routers, tools and middleware, each with its steps' names."""


def offer_name(part: object, step: str) -> None:
    """Let a backtest's `rerun` name it."""
    if isinstance(name := name_of_part(part), str):
        part_names.setdefault(name, set()).add(step)


def name_of_part(part: object) -> object:
    if isinstance(part, str):
        return part
    name = getattr(part, "name", None)
    return name if isinstance(name, str) else getattr(part, "__name__", type(part).__name__)


def positional(name: str, binder: Binder, work: Work | None = None, **options: Any) -> Spec:
    """The spec of a step whose `binder` sees only a position, and whose body is `work`.

    No other call can have meant its record, so a step that has none is simply new.
    """
    if work is not None:
        options["body"] = _PositionalBody(work)
    options = {"label": name, "tag": BUILT_IN, **options}
    return Spec(name=name, binder=binder, on_mismatch="run", **options)


@struct(slots=True)
class _PositionalBody:
    """The body of a step that is known by its position."""

    work: Work

    async def __call__(self, scope: Scope, host: Host) -> Ending:
        step, work = RunningStep(scope), self.work
        if step.spec.is_async:
            ending = await host.call(scope, lambda: work(step))
        else:
            ending = await host.call(scope, lambda: run_now(work(step)))
        if ending.error is None or not _is_own_cancellation(step, ending.error):
            return ending
        error = NodeCancelledError(f"{step.about()} raised CancelledError, and so has failed.")
        error.node, error.__cause__ = step.spec.label, ending.error
        return Ending(error=error)


def _is_own_cancellation(step: RunningStep, error: BaseException) -> bool:
    """Whether it comes from the body, or from what that awaited, though nobody cancelled it."""
    if not (step.is_going_on and is_a(error, "asyncio.CancelledError")):
        return False
    import asyncio

    task = asyncio.current_task() if step.spec.is_async and running_asyncio() else None
    return not getattr(task, "cancelling", int)()  # Python 3.10 does not count cancellations.


def work_of(spec: Spec) -> Work:
    assert isinstance(spec.body, _PositionalBody)
    return spec.body.work


def with_work(spec: Spec, work: Work) -> Spec:
    return replace(spec, body=_PositionalBody(work))


def is_positional(spec: Spec) -> bool:
    return isinstance(spec.body, _PositionalBody)


def on_loop() -> bool:
    """Whether the running step is async."""
    scope = current_scope.get()
    return scope is not None and scope.host.loop is not None


async def result_of(host: Host, future: Future[T]) -> T:
    """Wait for a step in the way of the host."""
    try:
        return future.result() if host.loop is None else await future
    except StopIteration as error:  # A coroutine cannot raise this.
        raise Raised(error) from None


def next_ids(caller: RunningStep, calls: Iterable[tuple[str, bytes]]) -> list[str]:
    """The ids that these calls, each a name and a digest, will get if they are made next."""
    ahead, keys = Counter[tuple[str, bytes]](), []
    for name, digest in calls:
        call = name, digest if caller.records_calls else b""
        keys.append(caller._scope.claims.next_key(*call, ahead=ahead[call]))
        ahead[call] += 1
    return list(map(caller.attempt.journal.step_id, keys))


async def call_together(
    caller: RunningStep,
    calls: Sequence[Call],
    on_end: Callable[[int, CalledStep], None],
    *,
    may_fail: Container[int] = (),
    timeout: float | None = None,
) -> None:
    """Run steps side by side, and tell `on_end` of each, by its index, when it ends or pauses.

    As with a map's items, a pause of one does not stop the rest. A failure stops those that can be
    stopped, and the others are seen through. Then the first failure in the order of the calls is
    raised, so none is acted on.

    Args:
        may_fail: The indexes of the steps whose failures the caller deals with.
        timeout: The seconds after which all are left behind, and `TaskTimeout` is raised.
    """
    scope, host = caller._scope, caller.host
    if len(calls) == 1 and timeout is None:
        alone = call(scope, *calls[0])
        try:
            await result_of(host, Future(alone))
        except Exception:
            if not may_fail or alone.ending is None:
                raise
        finally:
            on_end(0, CalledStep(alone))
        return
    batch, errors = MapCall(scope, calls[0][0]), dict[int, BaseException]()

    def note_end(index: int, step: Step) -> None:
        if step.state is CANCELLED:
            return
        on_end(index, CalledStep(step))
        if step.ending and step.ending.error is not None and index not in may_fail:
            errors[index] = step.ending.error

    timer, is_stopping = None, False
    try:
        for index, (spec, args, kwargs) in enumerate(calls):
            if step := batch.add(index, args, kwargs, spec=spec):
                note_end(index, step)
        timer = None if timeout is None else background.after(timeout, batch.drop_running)
        while batch.in_flight:
            if isinstance(found := batch.next_ended(), tuple):
                note_end(*found)
            elif errors and not is_stopping:
                is_stopping = True
                batch.stop_when_safe()
            else:
                await host.wait(found)
    except BaseException:
        batch.give_up(cancel=False)
        raise
    finally:
        if timer is not None:
            timer.cancel()
    error = errors[min(errors)] if errors else None
    if error is None and timer is not None and (late := batch.first_dropped()):
        error = TaskTimeout(f"{caller.about()}: {late.describe()} took longer than {timeout} s.")
    batch.finish(failed=error is not None)
    await result_of(host, Future(batch.stand_in))
    if error is not None:
        raise error
