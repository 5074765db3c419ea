"""Record what a tool changes in its run's context, and put that back in replay.

`changes=` would refuse parallel tools, though most of them only read the context. So here each call
may run, and only a change that was made beside another call is a doubt.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

from flowfn._codec.changes.delta import make_delta
from flowfn._codec.changes.kind import MisfitError
from flowfn._codec.changes.patch import Patch
from flowfn._codec.changes.snapshot import Snapshot
from flowfn._lowlevel import AttemptHandle, step_in_flow
from flowfn._model.errors import ReplayMismatch
from flowfn.integrations._calls import Work

_SEAL = b"context"
_around: ContextVar[tuple[_Call, ...]] = ContextVar("flowfn_tool_calls", default=())


def _calls_by_context(attempt: AttemptHandle) -> dict[int, set[_Call]]:
    return {}


async def call_with(
    context: object,
    step: Callable[[Work], Awaitable[Any]],
    work: Work,
    one_by_one: str,
    from_answer: Callable[[Any], Any],
) -> Any:
    """Give the result of `step(work)`, with what `work` did to the context.

    `one_by_one` tells the user how to have this framework run tools one by one. If the step is
    `at_most_once` and was cut off, a person may give its result, which `from_answer` converts.
    """
    caller, call = step_in_flow("A tool"), _Call(context, work, one_by_one)
    running = caller.attempt.local(_calls_by_context).setdefault(id(context), set())
    if context is not None:
        for other in running.difference(_around.get()):
            other.is_alone = call.is_alone = False
    running.add(call)
    try:
        result = await step(call.perform)
    finally:
        running.discard(call)
    if not (isinstance(result, tuple) and result[:1] == (_SEAL,)):
        return from_answer(result)
    _, value, changes = result
    if changes is not None and not call.has_run:
        try:
            Patch(caller.attempt.codec.load(changes, _SEAL), {"context": context}).apply()
        except MisfitError as error:
            told = (
                f"{caller.about()}: a tool's recorded changes no longer fit the context: {error}."
            )
            caller.halt(ReplayMismatch(f"{told} Have the flow build the context as it first did."))
    return value


class _Call:
    def __init__(self, context: object, work: Work, one_by_one: str) -> None:
        self._context, self._work, self._one_by_one = context, work, one_by_one
        self.is_alone, self.has_run = True, False

    async def perform(self) -> tuple[bytes, Any, bytes | None]:
        step, self.has_run = step_in_flow("A tool"), True
        _around.set((*_around.get(), self))
        if self._context is None or not step.attempt.stores:
            return _SEAL, await self._work(), None
        snapshot, codec = Snapshot({"context": self._context}), step.attempt.codec
        value = await self._work()
        delta = make_delta(snapshot, None, lambda data: codec.dump(data, _SEAL))
        why = next(iter(delta.lost.values()), None)
        if delta.data is not None and not self.is_alone:
            why = "other tools were running at the same time"
        if why is not None:
            step.attempt.doubt(
                f"context:{step.spec.name}",
                f"{step.about()}: the run's context changed in a way that a resume will lack: "
                f"{why}. Have the tool return what it found. To run tools one by one, "
                f"{self._one_by_one}.",
                None,
            )
        return _SEAL, value, delta.data if self.is_alone else None
