"""Run a flow in memory, with its answers given in advance."""

from __future__ import annotations

from typing import Any

from flowfn._api.flow import BaseFlow
from flowfn._api.operations import Operations, Records
from flowfn._api.script import Answers, Script
from flowfn._checkpointers.base import InMemorySaver
from flowfn._hosts.calling import awaiting, blocking
from flowfn._lowlevel import Host
from flowfn._model.errors import UsageError
from flowfn._model.options import NOTHING
from flowfn._model.outcome import Outcome
from flowfn._model.typevars import T
from flowfn._runs.answers import Answer
from flowfn._runs.execution import Arguments
from flowfn._runs.runs import Address
from flowfn.testing._clock import skip_to


def in_memory(flow: BaseFlow[Any, Any, Any], **options: Any) -> Operations:
    if not isinstance(flow, BaseFlow):
        raise UsageError(f"This takes a function under @entrypoint, not {flow!r}.")
    saver = InMemorySaver()
    if flow.checkpointer is not None:
        saver._codec = flow.checkpointer._codec
    address = Address("test", flow.name)
    return Operations(saver, address, program=flow._program, receiver=flow._receiver, **options)


async def play(host: Host, do: Operations, arguments: Arguments, script: Script) -> Outcome[Any]:
    """Continue the run for as long as the script and the fake clock allow."""
    while (outcome := await do.run(host, arguments)).status not in ("done", "cancelled"):
        if outcome.status == "queued":
            continue
        waiting = [outcome]
        for each in waiting:
            waiting += (child for child in each.children if child.status in ("paused", "sleeping"))
        for id, asked in [(each.thread_id, q) for each in waiting for q in each.interrupts]:
            if (value := script.answer_to(asked)) is not NOTHING:
                await Records(do.checkpointer, Address(id)).answer(host, [Answer(value, asked.id)])
                break
        else:
            times = [each.wake_at for each in waiting if each.wake_at is not None]
            if not times or not skip_to(min(times)):
                break
    if script.left:
        raise UsageError(f"The run is {outcome.status}, with answers unused: {list(script.left)}.")
    return outcome


def run_flow(
    flow: BaseFlow[Any, T, Any], /, *args: Any, answers: Answers = (), **kwargs: Any
) -> Outcome[T]:
    """Run a flow in memory, whatever its checkpointer, and answer its and its children's questions.

    `answers` is a list, in the order of asking; a dict by key or by question; or a function of the
    `Interrupt`. With no answer to give, a `FakeClock` skips to the next deadline. Failing that, the
    paused outcome is returned.
    """
    return blocking(play, in_memory(flow), (args, kwargs), Script(answers))


async def arun_flow(
    flow: BaseFlow[Any, T, Any], /, *args: Any, answers: Answers = (), **kwargs: Any
) -> Outcome[T]:
    """`run_flow`, for async tests."""
    return await awaiting(play, in_memory(flow), (args, kwargs), Script(answers))
