"""One call of `invoke` or `stream` outside any flow, as operations on a thread."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from flowfn._adapter import langchain
from flowfn._adapter.inputs import EmptyInputError, answers_in, is_command
from flowfn._adapter.request import Config, Request, RequestResources, thread_of
from flowfn._adapter.state.configs import notes_of, wanted_checkpoint
from flowfn._adapter.state.methods import AnyFlow
from flowfn._api.control import GraphDrained
from flowfn._api.operations import Operations
from flowfn._concurrency import background
from flowfn._concurrency.signal import Signal
from flowfn._hosts.calling import Raised
from flowfn._hosts.loops import running_token
from flowfn._lowlevel import AttemptHandle, Host, Settings, running_step
from flowfn._lowlevel.stopping import Stopper
from flowfn._model.errors import MissingThread, UnknownThread, UsageError
from flowfn._model.events import Event
from flowfn._model.outcome import Interrupt, Outcome
from flowfn._model.records import Run
from flowfn._runs.runs import Taken, new_uid
from flowfn._savers.tables import Tables

if TYPE_CHECKING:
    from flowfn._adapter.chunks import Translator
    from flowfn._adapter.state.checkpoints import Checkpoint

Reply = tuple[Any, Sequence[Interrupt] | None]
"""A run's value, or if it waits, its output so far and its interrupts."""

GRACE_SECONDS = 1.0
_WAITING = ("paused", "sleeping")

_leaving: dict[tuple[int, str], tuple[Signal, Any]] = {}
"""The threads whose readers have left: when each will be free, and the loop that it runs on."""


def is_nested(flow: AnyFlow, request: Request) -> bool:
    """Whether the call is a step. It is not if the flow has a checkpointer and its own thread."""
    step = running_step()
    if step is None or not step.attempt.in_flow:
        return False
    thread = request.thread_id
    return flow.checkpointer is None or thread is None or str(thread) == step.attempt.thread_id


def enclosing_node(flow: AnyFlow, given: Config) -> Config | None:
    """The calling node's config, unless the flow has a checkpointer and a thread of its own."""
    module = sys.modules.get("langgraph.config")
    if module is None or running_step() is not None:
        return None
    try:
        config: Config = module.get_config()
    except RuntimeError:
        return None
    is_own = flow.checkpointer is not None and thread_of(given) not in (None, thread_of(config))
    in_node = "__pregel_task_id" in config.get("configurable", {})
    return config if in_node and not is_own else None


class StreamCanceller(Stopper):
    """Stops a streamed run. Its steps in flight get a moment to finish, and are then paused."""

    _is_out_of_grace = False

    def check(self) -> None:
        """Called by a body that writes to the stream: the one place to stop a sync one."""
        is_due = self._is_out_of_grace or self.error is not None
        if is_due and (step := running_step()) is not None and step.may_run_again:
            step.pause()

    def _drain(self, attempt: AttemptHandle) -> None:
        super()._drain(attempt)
        background.after(GRACE_SECONDS, lambda: self._cut_short(attempt))

    def _cut_short(self, attempt: AttemptHandle) -> None:
        self._is_out_of_grace = True
        attempt.pause_async_bodies()


class Invocation:
    """A request that is served by a run of its own."""

    def __init__(self, flow: AnyFlow, request: Request, translator: Translator | None) -> None:
        self.flow = flow
        self.request = request
        self.canceller = StreamCanceller()
        self._translator = translator
        self._run: Run | None = None
        self._place = id(flow.checkpointer), str(request.thread_id)
        self._is_unheard = False

    def _settings(self) -> Settings:
        request, translator = self.request, self._translator
        return Settings(
            request.durability,
            max_concurrency=request.config.get("max_concurrency"),
            listeners=() if translator is None else (partial(self._listen, translator),),
            resources=RequestResources(
                request.context,
                config=request.config,
                control=request.control,
                is_unheard=self._is_unheard,
                request=request,
            ),
        )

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
        return self.request.so_far(), outcome.interrupts

    async def run(self, host: Host) -> Outcome[Any]:
        modes = () if self._translator is None else self._translator.wanted
        with langchain.reaching_models(self.request.config, modes):
            if langchain.heard_callbacks():
                from flowfn._adapter.tracing import run_traced

                call = self.flow, self.request, self._translator
                return await run_traced(host, *call, self._run_and_close)
            self._is_unheard = "langchain_core" in sys.modules
            return await self._run_and_close(host)

    async def _run_and_close(self, host: Host) -> Outcome[Any]:
        translator = self._translator
        try:
            outcome = await self._dispatch(host)
        except Raised as raised:
            if translator is not None:
                translator.close(error=raised.error)
            raise
        if outcome.status == "queued" and (control := self.request.control) is not None:
            if control.drain_reason is not None:
                raise GraphDrained(control.drain_reason)
        elif translator is not None and outcome.status in _WAITING:
            translator.close(interrupts=outcome.interrupts)
        return outcome

    async def _dispatch(self, host: Host) -> Outcome[Any]:
        flow, request, attach = self.flow, self.request, self.canceller.attach
        if self._translator is not None:
            self._translator.open(new_uid())
        node = enclosing_node(flow, request.config)
        if node is None and flow.checkpointer is not None:
            return await self._run_stored(host, await self._on_thread(host))
        if node is None and not request.has_new_input:
            raise (EmptyInputError if request.input is None else UsageError)(
                f"{flow.__name__} has no checkpointer, so there is no run to resume. Pass an "
                "input, or give it one, as in @entrypoint(checkpointer='runs.db')."
            )
        arguments = flow._arguments(request.input)
        if node is None:
            thread_id = None if request.thread_id is None else str(request.thread_id)
            outcome = await flow._run_unstored(host, arguments, self._settings(), thread_id, attach)
        else:
            from flowfn._adapter.embedding import run_in_node

            outcome = await run_in_node(host, node, flow, arguments, self._settings(), attach)
        if self._translator is not None and outcome.status == "done":
            self._translator.close(outcome.value)
        return outcome

    async def _on_thread(self, host: Host) -> Operations:
        flow, request = self.flow, self.request
        if request.thread_id is None:
            raise MissingThread(
                f"{flow.__name__} has a checkpointer, so it needs a thread: pass "
                "config={'configurable': {'thread_id': ...}}."
            )
        ended, loop = _leaving.get(self._place, (None, None))
        if ended is not None and (host.loop or loop is None or loop is not running_token()):
            await host.wait(ended)
        return flow._operations(
            request.thread_id,
            settings=self._settings(),
            if_unfinished="cancel",
            on_attempt=self.canceller.attach,
            announce=None if self._translator is None else self._announce,
            notes=notes_of(request.config),
        )

    async def _run_stored(self, host: Host, do: Operations) -> Outcome[Any]:
        flow, request = self.flow, self.request
        given = request.input
        if wanted_checkpoint(request.config) is not None:
            from flowfn._adapter.state.branches import branch_at_checkpoint

            supply = flow._checkpoints
            given = await branch_at_checkpoint(host, do, request, supply, flow._arguments)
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
        from flowfn._adapter.state.checkpoints import step_of, task_id
        from flowfn._adapter.state.snapshots import present

        translator, self._run = self._translator, taken.run
        assert translator is not None
        translator.open(task_id(taken.run), step_of(taken.run, 0) + 1)
        resumes = not taken.is_new and "values" in translator.wanted
        if resumes or translator.wants_checkpoints:
            snapshot = present(do, (await self._checkpoints_of(host, do, taken.run))[-1])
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
            from flowfn._adapter.state.snapshots import present

            run = self._run if self._run and self._run.uid == outcome.run_id else None
            translator.on_checkpoint(present(do, (await self._checkpoints_of(host, do, run))[-1]))

    async def _checkpoints_of(
        self, host: Host, do: Operations, run: Run | None
    ) -> list[Checkpoint]:
        """Those of a run as it is stored now, or else those of the thread's current run."""
        from flowfn._adapter.state.snapshots import linked

        async def look(tables: Tables, current: Run) -> list[Checkpoint]:
            stored = run and await tables.run(run.id)
            return await linked(tables, do, self.flow._checkpoints, stored or current)

        return await do.read(host, look)
