"""`Worker`: executes the runs that nobody else is executing."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from flowfn._api.flow import AnyFlow, require_flow
from flowfn._api.operations import Operations
from flowfn._checkpointers.base import Checkpointer
from flowfn._checkpointers.opening import CheckpointerLike, to_checkpointer
from flowfn._concurrency import background
from flowfn._hosts.calling import awaiting, blocking
from flowfn._hosts.loops import LoopHost, running_host
from flowfn._lowlevel import Host, Settings, commit
from flowfn._model.clock import Duration, to_seconds
from flowfn._model.errors import UsageError
from flowfn._model.options import check_at_least
from flowfn._model.policies import Durability, OnMismatch, check_choice, check_on_mismatch
from flowfn._runs.namesakes import FlowOrigin
from flowfn._runs.runs import Address
from flowfn._worker.claiming import Source
from flowfn._worker.dispatcher import Dispatcher, WorkerOptions
from flowfn._worker.schedules import Schedule, Ticker

_SIGNAL_DELAY = 0.25


class Worker:
    """Runs queued runs, continues answered ones, wakes sleepers and recovers crashed ones.

    Use it as `async with Worker(flow):` inside an app, or call `run()`. Any number of workers may
    share a checkpointer.

    Args:
        flows: It takes only runs of these, and of the schedules' flows.
        concurrency: How many runs it executes at once.
        checkpointer: For the flows that have none.
        grace: How long steps in flight get to finish when it stops.
        max_crashes: A run fails once it has crashed so often without finishing a step.
        poll_interval: How often it looks for work that other processes or the clock have brought.
        durability: When its runs' results are committed, as for `flow.thread()`.
        on_mismatch: Overrides the flows' setting, but not a task's, in every run that it takes.
    """

    def __init__(
        self,
        *flows: AnyFlow,
        concurrency: int = 10,
        schedules: Iterable[Schedule] = (),
        checkpointer: CheckpointerLike | None = None,
        grace: Duration = 25.0,
        max_crashes: int = 5,
        poll_interval: Duration = 0.25,
        durability: Durability = "sync",
        on_mismatch: OnMismatch | None = None,
    ) -> None:
        check_choice("durability", durability, Durability)
        check_on_mismatch(on_mismatch)
        check_at_least("concurrency", concurrency, 1)
        check_at_least("max_crashes", max_crashes, 1)
        settings = Settings(durability, on_mismatch, is_worker=True)
        if not (interval := to_seconds(poll_interval, "poll_interval=")):
            raise UsageError("poll_interval= must be longer than zero.")
        self._schedules = _to_schedules(schedules)
        self._fallback = None if checkpointer is None else to_checkpointer(checkpointer)
        grouped = self._by_checkpointer([*flows, *(each.flow for each in self._schedules)])
        sources = []
        for storage, served in grouped.items():
            make = partial(Operations, storage, Address(""), settings=settings)
            operations = {
                origin: make(program=flow._program, receiver=flow._receiver)
                for origin, flow in served.items()
            }
            handlers = [
                h.operations(do) for do in operations.values() if (h := do.program.on_failure)
            ]
            operations.update((do.program.origin, do) for do in handlers)
            sources.append(Source(storage, operations, max_crashes))
        grace = to_seconds(grace, "grace=")
        self._options = WorkerOptions(sources, concurrency, grace, interval)
        self._dispatcher: Dispatcher | None = None

    def _storage_of(self, flow: AnyFlow) -> Checkpointer:
        return flow.checkpointer or self._fallback or flow._storage()

    def _by_checkpointer(
        self, flows: list[AnyFlow]
    ) -> dict[Checkpointer, dict[FlowOrigin, AnyFlow]]:
        if not flows:
            raise UsageError("A Worker needs a flow or a schedule, as in Worker(my_flow).")
        grouped: dict[Checkpointer, dict[FlowOrigin, AnyFlow]] = {}
        for flow in flows:
            advice = "Write Worker(first, second, schedules=[...])."
            require_flow(flow, "Worker", "functions under @entrypoint", advice)
            served, origin = grouped.setdefault(self._storage_of(flow), {}), flow._program.origin
            alike = (
                other for other in served if other.name == origin.name and other.is_same(origin)
            )
            first = served.setdefault(next(alike, origin), flow)
            if first._program is not flow._program or first.fn != flow.fn:
                raise UsageError(
                    f"Two flows of one checkpointer are named {flow.name!r}, so their runs cannot "
                    "be told apart. Pass only one, or give each its own @entrypoint(name=...)."
                )
        # A flow that names no checkpointer is spawned in its parent's.
        for flow in [flow for flow in flows if flow.checkpointer is None]:
            for served in grouped.values():
                if all(origin.name != flow.name for origin in served):
                    served[flow._program.origin] = flow
        return grouped

    def run(self, until_idle: bool = False) -> None:
        """Work until `stop()`, or with `until_idle`, until no run is due.

        In the main thread, SIGTERM and SIGINT stop it too, and a second signal ends the grace.
        """
        blocking(self._run, until_idle)

    def stop(self) -> None:
        """Take no more runs, and hand back the present ones. This returns at once."""
        if self._dispatcher is not None:
            self._dispatcher.stop(self._options.grace)

    async def __aenter__(self) -> Worker:
        background.hold()
        try:
            dispatcher = await awaiting(self._prepare, running_host(), False)
        except BaseException:
            background.release()
            raise
        background.submit(dispatcher.serve)
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            self.stop()
            await awaiting(self._join)
        finally:
            background.release()

    async def _run(self, host: Host, until_idle: bool) -> None:
        dispatcher = await self._prepare(host, None, until_idle)
        graces = iter([self._options.grace])
        with _handling_signals(lambda: dispatcher.stop(next(graces, 0))):
            background.submit(dispatcher.serve)
            try:
                # A signal that the system gives to another thread does not wake this one.
                while not dispatcher.ended.is_set:
                    await host.wait(dispatcher.ended, _SIGNAL_DELAY)
            finally:
                dispatcher.stop(0)  # If another signal's handler raised.
                await self._join(host)

    async def _prepare(self, host: Host, loop: LoopHost | None, until_idle: bool) -> Dispatcher:
        # A wrong path or key is raised to the caller, not retried.
        for saver in (source.checkpointer._saver for source in self._options.sources):
            await host.read(saver, lambda tables: tables.run(0))
            if saver.encryption is not None:  # With a key, it can read a plain database.
                await commit(host, saver, lambda tables: tables.run(0))
        if self._dispatcher is not None and not self._dispatcher.ended.is_set:
            raise UsageError("This Worker is at work already. Make another, or raise concurrency=.")
        tickers = [Ticker(each, self._storage_of(each.flow)) for each in self._schedules]
        self._dispatcher = Dispatcher(self._options, tickers, loop, until_idle)
        return self._dispatcher

    async def _join(self, host: Host) -> None:
        dispatcher = self._dispatcher
        assert dispatcher is not None
        await host.wait(dispatcher.ended, shield=True)
        dispatcher.ended.result()


def _to_schedules(given: Iterable[Schedule]) -> list[Schedule]:
    found = list(given) if isinstance(given, Iterable) else None
    if found is None or not all(isinstance(each, Schedule) for each in found):
        raise UsageError(f'schedules= takes [Schedule(flow, "0 2 * * *"), ...], not {given!r}.')
    return found


@contextmanager
def _handling_signals(handle: Callable[[], None]) -> Iterator[None]:
    owner = os.getpid()

    def on_signal(number: int, _: object) -> None:
        if os.getpid() == owner:
            handle()
        elif number == signal.SIGTERM:  # A pool's forked process must die when it is told to.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    with ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                before = signal.signal(number, on_signal)
                restore.callback(signal.signal, number, before or signal.SIG_DFL)
        yield
