"""One call of `invoke` or `stream` outside any flow, as operations on a thread."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from flowfn._adapter import langchain
from flowfn._adapter.canceller import StreamCanceller
from flowfn._adapter.chunks import Translator
from flowfn._adapter.command import EmptyInputError, answers_in, is_command
from flowfn._adapter.embedding import enclosing_node
from flowfn._adapter.request import Request
from flowfn._adapter.state.branches import branch_if_asked
from flowfn._adapter.state.checkpoints import notes_of, step_of, task_id
from flowfn._adapter.state.methods import AnyFlow
from flowfn._api.operations import Operations
from flowfn._concurrency.signal import Signal
from flowfn._hosts.calling import Raised
from flowfn._hosts.loops import running_token
from flowfn._lowlevel import Host
from flowfn._model.errors import UnknownThread, UsageError
from flowfn._model.events import Event
from flowfn._model.outcome import Interrupt, Outcome
from flowfn._model.records import Run
from flowfn._runs.runs import Taken, new_uid

Reply = tuple[Any, Sequence[Interrupt] | None]
"""A run's value, or if it waits, its output so far and its interrupts."""

_WAITING = ("paused", "sleeping")

_leaving: dict[tuple[int, str], tuple[Signal, Any]] = {}
"""The threads whose readers have left: when each will be free, and the loop that it runs on."""


class Invocation:
    """A request that is served by a run of its own."""

    def __init__(self, flow: AnyFlow, request: Request, translator: Translator | None) -> None:
        self.flow = flow
        self.request = request
        self.canceller = StreamCanceller()
        self._translator = translator
        self._settings = request.settings()
        self._run: Run | None = None
        self._place = id(flow.checkpointer), str(request.thread_id)
        if translator is not None:
            self._settings = replace(self._settings, listeners=(partial(self._listen, translator),))

    def _listen(self, translator: Translator, event: Event) -> None:
        translator.feed(event)
        if event.kind == "custom":
            self.canceller.check()

    def leave(self, ended: Signal, loop: Any) -> None:
        """Wind down. The next invocation on this thread waits for that."""
        _leaving[self._place] = ended, loop
        ended.on_set(lambda: _leaving.pop(self._place, None))
        self.canceller.drain()

    async def result(self, host: Host) -> Reply:
        outcome = await self.run(host)
        if outcome.status not in _WAITING:
            return outcome.value, None
        return self.request.progress.so_far() if self.request.progress else {}, outcome.interrupts

    async def run(self, host: Host) -> Outcome[Any]:
        translator = self._translator
        streams_tokens = translator is not None and "messages" in translator.wanted
        with langchain.reaching_models(self.request.config, streams_tokens=streams_tokens):
            try:
                outcome = await self._dispatch(host)
            except Raised as raised:
                if translator is not None:
                    translator.close(error=raised.error)
                raise
        if translator is not None and outcome.status in _WAITING:
            translator.close(interrupts=outcome.interrupts)
        return outcome

    async def _dispatch(self, host: Host) -> Outcome[Any]:
        flow, request, attach = self.flow, self.request, self.canceller.attach
        if self._translator is not None:
            self._translator.open(new_uid())
        if (node := enclosing_node(flow, request.config)) is not None:
            arguments = flow._arguments(request.input)
            return self._closed(await node.run(host, flow, arguments, self._settings, attach))
        if flow.checkpointer is None:
            return self._closed(await self._run_unstored(host))
        if request.thread_id is None:
            raise UsageError(
                f"{flow.__name__} has a checkpointer, so it needs a thread: pass "
                "config={'configurable': {'thread_id': ...}}."
            )
        ended, loop = _leaving.get(self._place, (None, None))
        if ended is not None and (host.loop or loop is None or loop is not running_token()):
            await host.wait(ended)
        do = flow._operations(
            request.thread_id,
            settings=self._settings,
            if_unfinished="cancel",
            on_attempt=attach,
            announce=None if self._translator is None else self._announce,
            notes=notes_of(request.config),
        )
        return await self._run_stored(host, do)

    def _closed(self, outcome: Outcome[Any]) -> Outcome[Any]:
        if self._translator is not None and outcome.status == "done":
            self._translator.close(outcome.value)
        return outcome

    async def _run_unstored(self, host: Host) -> Outcome[Any]:
        flow, request = self.flow, self.request
        if not request.has_new_input:
            raise (EmptyInputError if request.input is None else UsageError)(
                f"{flow.__name__} has no checkpointer, so there is no run to resume. Pass an "
                "input, or give it one, as in @entrypoint(checkpointer='runs.db')."
            )
        thread_id = None if request.thread_id is None else str(request.thread_id)
        arguments, attach = flow._arguments(request.input), self.canceller.attach
        return await flow._run_unstored(host, arguments, self._settings, thread_id, attach)

    async def _run_stored(self, host: Host, do: Operations) -> Outcome[Any]:
        flow, request = self.flow, self.request
        given = await branch_if_asked(host, do, request, flow._checkpoints, flow._arguments)
        if is_command(given):
            outcome = await do.resume(host, answers_in(given))
        elif given is not None:
            outcome = await do.start(host, flow._arguments(given))
        elif (outcome := await self._current(host, do)).status not in ("done", "cancelled"):
            outcome = await do.resume(host, [])
        if self._translator is not None and outcome.status == "done":
            await self._report_done(host, do, self._translator, outcome)
        return outcome

    async def _current(self, host: Host, do: Operations) -> Outcome[Any]:
        try:
            return await do.outcome(host)
        except UnknownThread:
            raise EmptyInputError(
                f"An input of None continues a run, but there is no thread {do.address.thread!r} "
                "in this checkpointer. Check its id, or pass an input."
            ) from None

    async def _announce(self, host: Host, do: Operations, taken: Taken) -> None:
        translator, self._run = self._translator, taken.run
        assert translator is not None
        translator.open(task_id(taken.run), step_of(taken.run, 0) + 1)
        resumes = not taken.is_new and "values" in translator.wanted
        if resumes or translator.wants_checkpoints:
            snapshot = await self.flow._last_snapshot(host, do, taken.run.id)
            if resumes:
                translator.on_resume(snapshot.values)
            translator.on_checkpoint(snapshot)

    async def _report_done(
        self, host: Host, do: Operations, translator: Translator, outcome: Outcome[Any]
    ) -> None:
        if self._run is None:
            translator.on_resume(outcome.value)
        else:
            translator.close(outcome.value)
        if translator.wants_checkpoints:

            async def find(tables: Any, current: Run) -> Run:
                return self._run if self._run and self._run.uid == outcome.run_id else current

            run = await do.read(host, find)
            translator.on_checkpoint(await self.flow._last_snapshot(host, do, run.id))
