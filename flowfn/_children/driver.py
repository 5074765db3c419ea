"""Execute a family in the process that called `run()` or `resume()`, as far as no worker does."""

from __future__ import annotations

from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

from flowfn._api.operations import Execution, Operations
from flowfn._children.lookout import Pace
from flowfn._concurrency import background, locks
from flowfn._concurrency.signal import Pending, Signal, Wakeup, run_now
from flowfn._hosts.blocking import BLOCKING
from flowfn._hosts.calling import Raised
from flowfn._hosts.loops import LoopHost
from flowfn._lowlevel import AttemptHandle, Host, Settings
from flowfn._lowlevel.stopping import Aborted, Stopper
from flowfn._model import clock
from flowfn._model.errors import LeaseLost, SerializationError
from flowfn._model.outcome import Outcome, to_datetime
from flowfn._model.records import Run
from flowfn._model.structs import struct
from flowfn._runs import family, runs
from flowfn._runs.runs import Snapshot, Taken
from flowfn._savers.lease import Lease, is_executing
from flowfn._savers.tables import Tables

PLACES = 32
"""How many children, at all depths together, are executed at once."""

_UNSETTLED = ("paused", *runs.UNDER_WAY)
_UNWIND_SECONDS = 1.0  # How long aborted children get to clean up. A sync body cannot be stopped.


@struct(kw_only=True)
class _Driven(Operations):
    """The operations of a child that a driver executes. Its own children go to the same one."""

    driver: Driver


def driver_for(execution: Execution) -> Driver | None:
    """None in a worker, which leaves children to the queue."""
    operations = execution.operations
    if isinstance(operations, _Driven):
        return operations.driver
    if operations.settings.is_worker:
        return None
    # Several branches may make their first spawn at once.
    driver: Driver = vars(execution).setdefault("sequel", Driver(execution))
    return driver


class _Member(NamedTuple):
    """An unfinished child that a spawn step has reached here."""

    operations: Callable[[str, Settings], Operations]
    on_end: Callable[[str], None]


class _Turn(NamedTuple):
    """Why the root's caller is to go on: the root is due, or else nothing more can advance."""

    due: Run | None = None


class Driver:
    """A thread that lists the children which are due, and the places in which they execute.

    It knows a child's flow only from the step that spawned it. The root is executed by its own
    caller, who waits in `follow` between the attempts.
    """

    def __init__(self, root: Execution) -> None:
        self.root = root
        self._saver, given = root.operations.checkpointer._saver, root.operations.settings
        self._settings = Settings(given.durability, given.on_mismatch)
        self._lock, self._wakeup, self._pace = locks.Lock(), Wakeup(), Pace()
        self._members: dict[str, _Member] = {}
        self._replayed: dict[str, datetime] = {}  # When each child last changed here.
        self._queue: deque[Run] = deque()
        self._active: dict[str, Stopper] = {}
        self._places = 0
        self._turn: Pending[_Turn] | None = None
        self._is_serving = self._is_closed = False
        self._emptied = Signal()
        self._fault: BaseException | None = None

    def adopt(
        self,
        thread: str,
        operations: Callable[[str, Settings], Operations],
        on_end: Callable[[str], None],
    ) -> None:
        with self._lock:
            self._members[thread] = _Member(operations, on_end)
        self._stir()

    def _stir(self) -> None:
        with self._lock:
            was_serving, self._is_serving = self._is_serving, True
        if not was_serving:
            background.submit(self._serve)
        self._pace.hurry()
        self._wakeup.set()

    # The root's caller

    async def follow(
        self, outcome: Outcome[Any], again: Callable[[Taken], Awaitable[Outcome[Any]]]
    ) -> Outcome[Any]:
        """Execute the root whenever it is due, until it has ended or its family is at rest."""
        host, do = self.root.host, self.root.operations
        # Once the root has ended, the children that it cancelled may still have to roll back.
        while (outcome.status in _UNSETTLED or self._members) and not self._is_stopped():
            turn = await self._await_turn()
            if self._is_stopped():
                break
            if (due := turn.result().due) is not None:
                if taken := await do.write(host, partial(_take, run=due, lease=self.root.lease)):
                    outcome = await again(taken)
                continue
            if outcome.status in family.ENDED:
                break
            found = await do.read(host, self._snapshot_of_root)
            if found.status in runs.UNDER_WAY:
                continue
            stored = do.present(found)
            if (stored.status, stored.updated_at) != (outcome.status, outcome.updated_at):
                outcome = stored  # A worker has executed it meanwhile.
            if outcome.error is not None:
                raise Raised(outcome.error)
            break
        if self._fault is not None:
            raise Raised(self._fault)
        return outcome

    async def follow_failure(self) -> None:
        """The root has failed. Let the children roll back that its blocks have cancelled."""
        with self._lock:
            threads = [] if self._is_stopped() else list(self._members)
        if threads:
            found = await self.root.host.read(self._saver, lambda t: family.runs_of(t, threads))
            if any(run.is_cancelling for run in found.values()):
                await self._await_turn()

    async def _await_turn(self) -> Pending[_Turn]:
        turn: Pending[_Turn] = Pending()
        self._turn = turn
        self._stir()
        await self.root.host.wait(turn)
        return turn

    async def close(self, *, at_once: bool) -> None:
        """Let the children's steps in flight finish, or drop them. The children stay unfinished."""
        at_once = at_once or self._fault is not None or self.root.attempt.is_aborted
        with self._lock:
            self._is_closed = True
            self._queue.clear()
            if not self._places:
                self._emptied.set()
        self._wakeup.set()
        try:
            if not at_once:
                for stopper in list(self._active.values()):
                    stopper.drain()
                await self.root.host.wait(self._emptied)
        finally:
            for stopper in list(self._active.values()):
                stopper.abort(Aborted())
            await self.root.host.wait(self._emptied, _UNWIND_SECONDS, shield=True)

    def _is_stopped(self) -> bool:
        return self._fault is not None or self.root.attempt.is_draining

    def _fail(self, error: BaseException) -> None:
        """Raise this to the root's caller, as if it had broken off the root's own attempt."""
        self._fault = self._fault or error
        self.root.attempt.abort(error)
        self._wakeup.set()

    async def _root_run(self, tables: Tables) -> Run | None:
        run = await tables.run(self.root.lease.run.id)
        while run is not None and run.was_continued:
            run = await tables.continuation_of(run)
        return run

    async def _snapshot_of_root(self, tables: Tables, current: Run) -> Snapshot:
        return await runs.snapshot(tables, await self._root_run(tables) or current)

    # The driver's thread

    def _serve(self) -> None:
        while not self._is_closed:
            turn = self._turn if self._turn is not None and not self._turn.is_set else None
            found: _Turn | None = None
            try:
                if self._is_stopped():
                    found = _Turn()
                elif self._pace.left <= 0:
                    with self._pace.poll():
                        found = self._poll(for_root=turn is not None)
            except Exception as error:
                self._fail(error)
            if turn is not None and found is not None:
                turn.value = found
                turn.set()
            self._wakeup.wait(60 if self._is_stopped() else self._pace.left)

    def _poll(self, *, for_root: bool) -> _Turn | None:
        with self._lock:
            is_idle, active = not self._places, set(self._active)
            listed = {} if self._queue else dict(self._members)
        look = partial(self._look, threads=list(listed), for_root=for_root, is_idle=is_idle)
        due, ended, turn = run_now(BLOCKING.read(self._saver, look))
        with self._lock:
            for thread in ended:
                # One that was adopted again meanwhile is being continued.
                if thread not in active and self._members[thread] is listed[thread]:
                    del self._members[thread]
                    self._replayed.pop(thread, None)
            if not self._is_closed:
                self._queue += (run for run in due if run.thread not in active)
            more = min(len(self._queue), PLACES - self._places)
            self._places += more
        for _ in range(more):
            self._open_place()
        return turn

    async def _look(
        self, tables: Tables, threads: list[str], for_root: bool, is_idle: bool
    ) -> tuple[list[Run], list[str], _Turn | None]:
        """The children that are due, those that have ended, and the root's turn if it has come."""
        found, now = await family.runs_of(tables, threads), await tables.now()
        going = {t: found[t] for t in threads if t in found and found[t].status not in family.ENDED}
        due = [r for r in going.values() if _is_due(r, now) or self._hides_work(r)]
        is_at_rest = is_idle and not due and all(r.status != "running" for r in going.values())
        if is_at_rest:  # No more news will gather, so there is no reason to wait for it.
            due = list(filter(family.has_news, going.values()))
            is_at_rest = not due and not await family.is_any_limited(tables, list(going.values()))
        turn = None
        if for_root:
            root = await self._root_run(tables)
            if root is None or root.status in family.ENDED:
                is_undoing = any(r.is_cancelling and r.status in _UNSETTLED for r in going.values())
                is_known = bool(threads) or is_idle
                turn = _Turn() if is_known and (is_at_rest or not is_undoing) else None
            elif _is_due(root, now) or (is_at_rest and family.has_news(root)):
                turn = _Turn(root)
            elif is_at_rest and root.status != "running":
                turn = _Turn()
        return due, [thread for thread in threads if thread not in going], turn

    def _hides_work(self, run: Run) -> bool:
        """Whether it was parked elsewhere, so that only a replay tells its children's flows."""
        is_parked = run.has_children and run.status == "paused"
        return is_parked and self._replayed.get(run.thread) != to_datetime(run.updated)

    # The places

    def _open_place(self) -> None:
        host, context = self.root.host, self.root.context.copy()
        if isinstance(host, LoopHost):
            host.spawn(partial(self._work, host), context, self._leave_place)
        else:
            background.submit(lambda: context.run(run_now, self._work(BLOCKING)))

    def _leave_place(self) -> None:
        with self._lock:
            self._places -= 1
            if self._is_closed and not self._places:
                self._emptied.set()
        self._pace.hurry()
        self._wakeup.set()

    async def _work(self, host: Host) -> None:
        try:
            while True:
                with self._lock:
                    if not self._queue or self._fault is not None:
                        return
                    run = self._queue.popleft()
                    member, stopper = self._members[run.thread], Stopper()
                    self._active[run.thread] = stopper
                await self._execute(host, run, member, stopper)
                with self._lock:
                    del self._active[run.thread]
                    member = self._members[run.thread]
                member.on_end(run.thread)
        finally:
            self._leave_place()

    async def _execute(self, host: Host, run: Run, member: _Member, stopper: Stopper) -> None:
        last: AttemptHandle | None = None

        def attach(attempt: AttemptHandle) -> None:
            nonlocal last
            stopper.attach(last := attempt)

        given = replace(member.operations(run.thread, self._settings), on_attempt=attach)
        do = _Driven(**vars(given), driver=self)
        try:
            with do.lease() as lease:
                if taken := await do.write(host, partial(_take, run=run, lease=lease)):
                    outcome = await do.execute(host, lease, taken)
                    self._replayed[run.thread] = outcome.updated_at
        except BaseException as caught:
            error = caught.error if isinstance(caught, Raised) else caught
            # The child's own failure is stored, and its parent will raise it.
            is_stored = isinstance(caught, Raised | SerializationError)
            if last is not None and last.is_aborted:
                is_stored = False
            if not (is_stored or self._is_closed or isinstance(error, LeaseLost)):
                self._fail(error)


def _is_due(run: Run, now: float) -> bool:
    if run.status == "running":
        return not is_executing(run, now)
    if runs.is_past_deadline(run):
        return True
    when = run.wake_at if run.is_delayed else 0 if run.status == "queued" else run.due
    return when is not None and when <= clock.current.now()


async def _take(tables: Tables, run: Run, lease: Lease) -> Taken | None:
    """Take a run that was listed, unless another has come between."""
    if (locked := await tables.lock(run.thread)) is None or locked != run:
        return None
    return await runs.take(tables, locked, lease, {}, has_args=True)
