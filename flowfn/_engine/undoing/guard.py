"""An attempt's watch over its rollback blocks, so that no way of ending leaves one half done.

Theory of operation. While a block is open, the run's row says so, and `cancel()` then leaves the
run unfinished and its executor in place. Each try first commits that it is in flight, and learns in
the same transaction whether the run was cancelled. If it was, the attempt drains, and another
follows in which no step starts but those that were in flight and the undo calls. So the body
pauses where its records end, and each block that it pauses in rolls back.

A block whose own code cannot roll it back, as its task was cancelled or has timed out, is rolled
back at the end of that try or of one around it.
"""

from __future__ import annotations

from contextlib import suppress
from functools import partial

from flowfn._concurrency.signal import Pending
from flowfn._engine import closing
from flowfn._engine.attempt import Attempt
from flowfn._engine.host import Ending, Host, Pause
from flowfn._engine.scope import Scope
from flowfn._engine.spec import AT_MOST_ONCE, BUILT_IN
from flowfn._engine.step import CANCELLED, ENDED, PAUSED, READY, RUNNING, SETTLED, Step
from flowfn._engine.undoing import undo_step
from flowfn._engine.undoing.blocks import Block, Ledger, blocks_around, scopes_around
from flowfn._model import records
from flowfn._model.errors import FlowError, FlowWarning, UsageError
from flowfn._model.tracebacks import add_note
from flowfn._savers.tables import Tables

_PAUSED = Ending(error=Pause())


def guard_of(attempt: Attempt) -> RollbackGuard:
    guard = attempt.top.local(RollbackGuard, attempt)
    attempt.set_guard(guard)
    return guard


class RollbackGuard:
    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._ledger = Ledger(attempt)
        self._is_marked = attempt.run is not None and attempt.run.rollback is not None
        self._has_seen_cancel = False
        # The steps that may run though others may not: those with a block in them, or in flight.
        paths = (note["path"] for note in self._ledger.pending.values())
        self._admitted = {bytes.fromhex(key) for path in paths for key in path}
        self._in_body: set[Step] = set()
        self._entered: dict[int, Block] = {}
        self._left: dict[int, Block] = {}  # A cancellation may yet turn out to have come first.
        self._open_under: dict[Scope, dict[Block, None]] = {}
        self._undone_in: dict[Scope, list[Block]] = {}

    # What a block's own code calls

    def enter(self, scope: Scope, key: tuple[object, ...]) -> Block:
        with self._attempt.lock:
            block = Block(scope, self._ledger, key)
            self._entered[block.number] = block
            self._left.pop(block.number, None)
            for each in scopes_around(scope):
                self._open_under.setdefault(each, {})[block] = None
        block.enter_context()
        return block

    async def leave(self, block: Block, error: BaseException | None, host: Host) -> None:
        """Keep the block or roll it back, unless it is only being unwound for now."""
        scope, attempt = block.scope, self._attempt
        block.leave_context()
        is_cancelled = self._is_cancelled(scope) and block.state != "kept"
        if scope.abandoned or scope.closed or block.is_held_up or _is_exit(error):
            return
        if scope.paused and not is_cancelled:
            if scope.step.is_root and attempt.next_arguments is not None and block.undo_calls:
                advice = "would lose its undo calls. Call it after the block."
                scope.halt(UsageError(f"continue_as_new() inside a rollback block {advice}"))
            return
        is_cut_off = error is not None or is_cancelled
        must_undo = is_cut_off and (bool(block.undo_calls) or self._is_busy(block))
        is_kept = not must_undo and not block.is_closing
        if is_kept:
            self._keep(block)
        elif self._take(block):
            await self._roll_back(block, error, host)
        if error is None and is_cancelled:
            scope.pause()
            scope.unwind()
        if error is None and not is_kept:
            raise block.refusal()

    def _keep(self, block: Block) -> None:
        with self._attempt.lock:
            block.is_over = True
            if self._take(block) and block.state == "open":
                self._left[block.number] = block

    def _take(self, block: Block) -> bool:
        """Take on the ending of a block. False if another has."""
        with self._attempt.lock:
            if block not in self._open_under.get(block.scope, ()):
                return False
            for scope in scopes_around(block.scope):
                self._open_under.get(scope, {}).pop(block, None)
        return True

    async def _roll_back(self, block: Block, error: BaseException | None, host: Host) -> None:
        scope = block.scope
        step = undo_step.start(scope, host, block, partial(self._is_busy, block))
        try:
            await self._wait(step, host)
        finally:  # Under asyncio, a cancellation that came meanwhile is raised by now.
            ending = step.take()
            self._conclude(block, step, error)
        if ending is None or step.state is not SETTLED:
            scope.unwind()

    async def _wait(self, step: Step, host: Host) -> None:
        if host.loop is None:
            self._attempt.runner.block(step)
        else:
            await host.wait(step, shield=True)

    def _conclude(self, block: Block, step: Step, error: BaseException | None) -> None:
        with self._attempt.lock:
            block.is_over, block.calls_at_exit = True, block.scope.calls
            if step.state is not SETTLED or step.ending is None:
                for each in block.with_outer():
                    each.is_held_up = True
            elif step.ending.error is None:
                self._undone_in.setdefault(block.scope, []).append(block)
            elif isinstance(error, Exception):
                add_note(error, f"flowfn: {step.ending.error}")

    def _is_cancelled(self, scope: Scope) -> bool:
        return self._attempt.is_cancelling and not undo_step.is_within(scope)

    def _is_busy(self, block: Block) -> bool:
        with self._attempt.lock:
            steps = (step for step in block.scope.active if step.key in block.keys)
            return any(self._works(step, block) for step in steps)

    def _works(self, step: Step, block: Block) -> bool:
        """Whether a step will soon end, as it waits for no timer, answer or turn."""
        if step.state is not RUNNING or undo_step.is_of(step, block):
            return step.state in (ENDED, READY)
        if step.inner is not None and step.inner.active:
            return any(self._works(inner, block) for inner in step.inner.active)
        return step in self._in_body or (step.inner is None and step.key in self._admitted)

    # What the engine calls

    def note_call(self, step: Step) -> None:
        for block in blocks_around(step):
            block.has_steps = True
            if block.scope is step.scope:
                block.keys.add(step.key)

    def objection(self, step: Step) -> BaseException | None:
        spec = step.spec
        if step.entry is not None and step.entry.armed is not None:
            self._admitted.add(step.key)
            if not spec.at_most_once:
                step.disarm()
        is_ours = spec.is_branch or not spec.has_effects or spec.name == AT_MOST_ONCE
        if step.is_root or is_ours or step.key in self._admitted:
            return None
        if self._is_cancelled(step.scope):
            return Pause()
        for block in blocks_around(step):
            if block.is_closing:
                return block.refusal()
            if block.state == "kept" and not block.is_over:  # It gets further than before.
                block.save("open")
        return None

    async def begin_try(self, scope: Scope) -> Ending | None:
        step, attempt = scope.step, self._attempt
        if step.is_root or step.spec.is_branch or not step.spec.has_effects:
            return None
        with attempt.lock:
            if (objection := self.objection(step)) is not None:
                return Ending(error=objection)
            if not self._ledger.pending and not self._is_marked:
                return None
            is_task = step.spec.tag != BUILT_IN
            arms = is_task and not step.spec.at_most_once and step.key not in self._admitted
            if is_task:
                self._in_body.add(step)
            if arms:
                step.record(records.ARMED)
        if await self._check_in(scope.host) and not scope.abandoned:
            return None
        with attempt.lock:
            self._in_body.discard(step)
            if arms:
                step.record(records.DISARMED)
        return _PAUSED

    async def end_try(self, scope: Scope, ending: Ending) -> Ending:
        step, attempt = scope.step, self._attempt
        if step in self._in_body:
            if ending.error is None:  # It is at work until its result is on its way.
                step.on_set(partial(self._in_body.discard, step))
            else:
                self._in_body.discard(step)
        if attempt.is_aborted:
            return ending
        ending = await self._sweep(scope, ending)
        with attempt.lock:
            has_left = self._open_under.pop(scope, None) is not None and bool(self._left)
            undone = self._undone_in.pop(scope, [])
            if isinstance(ending.error, Exception):
                self._spend([each for each in undone if each.calls_at_exit == scope.calls])
        if step.is_root:
            return await self._end_flow(scope, ending)
        if has_left and not await self._check_in(scope.host):
            return _PAUSED  # If its result were recorded, no replay would reach its block.
        return ending

    def poll(self) -> None:
        def note(read: Pending[str | None]) -> None:
            if read.error is None and read.value not in (None, records.UNDO_PENDING):
                self._attempt.drain()

        lease = self._attempt.lease
        if lease is not None and self._is_marked and not self._attempt.is_cancelling:
            read = lease.saver.read(lambda t: t.rollback_of(lease.run.id), may_block=False)
            read.on_set(partial(note, read))

    def summary(self) -> str | None:
        names = {f"{name}()" for note in self._ledger.failed.values() for name in note["names"]}
        return f"rollback incomplete: {', '.join(sorted(names))} failed" if names else None

    # The end of a try

    async def _sweep(self, scope: Scope, ending: Ending) -> Ending:
        """Roll back the blocks in a try that no later attempt will go on with."""
        if not self._open_under.get(scope):
            return ending
        step, attempt = scope.step, self._attempt
        goes_on = isinstance(ending.error, Pause) and not scope.abandoned
        if step.is_root and attempt.is_cancelling and not step.asks:
            goes_on = False
        with attempt.lock:
            found = [b for b in self._open_under[scope] if not goes_on or _was_dropped(b, scope)]
        for block in reversed(found):
            is_needless = not block.undo_calls or (block.state == "kept" and not block.is_closing)
            if is_needless:
                self._keep(block)
            elif not block.is_held_up and self._take(block):
                undo = await self._roll_back_aside(block, scope, ending)
                if undo.state is PAUSED:
                    step.pause_for([*(step.asks or ()), *(undo.asks or ())])
                    return _PAUSED
        return ending

    async def _roll_back_aside(self, block: Block, within: Scope, ending: Ending) -> Step:
        """The block's own scope takes no more calls, so its step gets a second one."""
        attempt, host, outer = self._attempt, within.host, within.step.scope
        aside = Scope(attempt, block.scope.step, host)
        aside.provide(block.scope.resources)
        outer.count_cleanups(1)
        attempt.top.stop.on_set(aside.abandon)
        try:
            with attempt.lock:
                step = block.context.run(undo_step.start, aside, host, block, lambda: False)
                step.bypass_gate()
                if step.state is READY:
                    aside.settle(step)
            await self._wait(step, host)
        finally:
            attempt.top.stop.forget(aside.abandon)
            outer.count_cleanups(-1)
        self._conclude(block, step, ending.error)
        with attempt.lock:
            self._spend([block])
            if isinstance(ending.error, Exception):
                closing.reopen_failures(aside, ending.error)
        return step

    def _spend(self, blocks: list[Block]) -> None:
        """Have blocks start over, unless a call in their step is yet to be undone."""
        for block in blocks:
            key, failed = block.scope.key.hex(), self._ledger.failed.values()
            if block.state == "undone" and not any(key in note["path"] for note in failed):
                block.save("spent")

    async def _end_flow(self, scope: Scope, ending: Ending) -> Ending:
        attempt, pending = self._attempt, self._ledger.pending
        unreached = pending.keys() - self._entered.keys() - self._ledger.failed.keys()
        if attempt.is_cancelling:
            with attempt.lock:
                if not scope.step.asks and not attempt.draining:
                    self._spend(list(self._entered.values()))
                    if unreached:
                        attempt.drain(_unreached(attempt, ending.error))
            return _PAUSED
        if ending.error is None:
            if unreached:
                advice = "and was never rolled back. steps() shows what it had done."
                with suppress(FlowWarning):
                    attempt.doubt(
                        "rollback",
                        f"A rollback block of {attempt.about} was cut off {advice}",
                        None,
                    )
            return ending  # Until its last commit, a cancellation still undoes its last block.
        with attempt.lock:
            blocks = (self._entered.get(number) for number in pending)
            is_idle = all(each is not None and not each.undo_calls for each in blocks)
        await self._check_in(scope.host, is_idle=is_idle and not attempt.draining)
        return ending

    # The run's row

    async def _check_in(self, host: Host, *, is_idle: bool = False) -> bool:
        """Commit what has happened, and whether anything may need undoing. False if cancelled."""
        attempt = self._attempt
        with attempt.lock:
            left = dict(self._left)
            is_marked = len(self._ledger.pending) > len(left) and not is_idle
            if (
                attempt.lease
                and not attempt.is_cancelling
                and (left or is_marked or self._is_marked)
            ):
                attempt.writer.also(partial(self._mark, is_marked))
                self._is_marked = is_marked
        await self._flush(host)
        if self._has_seen_cancel:
            attempt.drain()
        if self._has_seen_cancel or attempt.is_aborted:
            return False
        if left:
            with attempt.lock:
                for number in left.keys() & self._left.keys():
                    self._left.pop(number).save("kept")
            await self._flush(host)
        return True

    async def _flush(self, host: Host) -> None:
        await host.wait(self._attempt.writer.flush_all(may_block=host.loop is None), shield=True)

    async def _mark(self, is_marked: bool, tables: Tables) -> None:
        lease = self._attempt.lease
        assert lease is not None
        if not await tables.mark_undo_pending(lease.run.id, lease.token, is_marked):
            self._has_seen_cancel = True


def _is_exit(error: BaseException | None) -> bool:
    """Whether the process is on its way out, as at Ctrl-C."""
    leaves = () if error is None else closing.leaves_of(error)
    return any(not isinstance(e, Exception | Pause) and not closing.is_cancel(e) for e in leaves)


def _was_dropped(block: Block, within: Scope) -> bool:
    """Whether the block lies in a task that its caller, inside that scope, has cancelled."""
    steps = (each.step for each in scopes_around(block.scope) if each.depth > within.depth)
    return any(step.state is CANCELLED and step.seen_at is not None for step in steps)


def _unreached(attempt: Attempt, cause: BaseException | None) -> FlowError:
    error = FlowError(
        f"The run of {attempt.about} was cancelled inside a rollback block, but its replay did not "
        "reach that block, so the calls are not undone. Put the flow's code right and resume() "
        "it, or give up with cancel(rollback=False)."
    )
    error.__cause__ = cause if isinstance(cause, Exception) else None
    return error
