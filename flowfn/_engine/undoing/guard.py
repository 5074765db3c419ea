"""An attempt's watch over its rollback blocks, so that no way of ending leaves one half done.

Theory of operation. While a block is open, the run's row says so, and `cancel()` then leaves the
run unfinished and its executor in place. Each try first commits that it is in flight, and learns in
the same transaction whether the run was cancelled. If it was, the attempt drains, and another
follows in which no step starts but those that were in flight and the undo calls. So the body
pauses where its records end, and each block that it pauses in rolls back.

A block whose own code cannot roll it back, as its task was cancelled or has timed out, is rolled
back at the end of that try or of one around it. If replay had not yet brought back all of its undo
calls, that task is first replayed as a cancelled run is.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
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
_SLEEP = BUILT_IN + "sleep"
_CUT_OFF_EARLY = (
    "flowfn: nothing was rolled back, as this came in replay, before the block had all of its undo "
    "calls again. Put the cause right, and then resume() or cancel() the run."
)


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
        self._recorded_in: dict[bytes, list[int]] = {}  # Earlier attempts' blocks, by each step.
        for number, note in self._ledger.pending.items():
            for key in note["path"]:
                self._recorded_in.setdefault(bytes.fromhex(key), []).append(number)
        self._admitted = set(self._recorded_in)
        self._carriers: dict[Scope, list[Step]] = {}  # The calls of those steps, by their callers.
        self._stand_ins: set[Step] = set()  # These replay such a step, only to roll it back.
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
        if is_cancelled and self._awaits_reply(block):
            _hold_up(block)
            return
        is_cut_off = error is not None or is_cancelled
        if is_cut_off and block.state != "kept" and block.is_behind and not block.active_steps():
            if isinstance(error, Exception):
                add_note(error, _CUT_OFF_EARLY)
            return
        must_undo = is_cut_off and bool(
            block.undo_calls or block.active_steps() or block.parked_children()
        )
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

    def _take(self, block: Block, within: Scope | None = None) -> bool:
        """Take on the ending of a block. False if another has.

        Once its own try is over, it can be taken only `within` a scope around that.
        """
        with self._attempt.lock:
            if block not in self._open_under.get(within or block.scope, ()):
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
            step.note_awaited()
            await host.wait(step, shield=True)

    def _conclude(self, block: Block, step: Step, error: BaseException | None) -> None:
        with self._attempt.lock:
            block.is_over, block.calls_at_exit = True, block.scope.calls
            if step.state is not SETTLED or step.ending is None:
                _hold_up(block)
            elif step.ending.error is None:
                self._undone_in.setdefault(block.scope, []).append(block)
            elif isinstance(error, Exception):
                add_note(error, f"flowfn: {step.ending.error}")

    def _is_cancelled(self, scope: Scope) -> bool:
        """Whether a scope is replayed only to be rolled back. Its undo calls are not."""
        if self._attempt.is_cancelling or self._stand_ins:
            for each in scopes_around(scope):
                if each.step in self._stand_ins or undo_step.is_one(each.step):
                    return each.step in self._stand_ins
        return self._attempt.is_cancelling

    def _unreached(self, numbers: Iterable[int]) -> list[int]:
        """Those blocks that are to be rolled back, but whose undo calls this attempt lacks."""
        ledger, entered = self._ledger, self._entered
        pending = (n for n in numbers if n in ledger.pending and n not in ledger.failed)
        return [
            n for n in pending if n not in self._left and (n not in entered or entered[n].is_behind)
        ]

    def _awaits_reply(self, block: Block) -> bool:
        """Whether a step in flight has paused: for a child, say, which has yet to roll back."""
        with self._attempt.lock:
            parked = (step for step in block.scope.parked if step.key in block.keys)
            return block.scope.paused and any(step.asks for step in parked)

    def _has_late_child(self, step: Step) -> bool:
        """Whether it started a child in the very commit that told of the run's cancellation."""
        has_child = step.key not in self._admitted and self._attempt.mail.has_child(step.key)
        return has_child and self._is_cancelled(step.scope) and any(blocks_around(step))

    def _is_busy(self, block: Block) -> bool:
        with self._attempt.lock:
            return any(self._works(step, block) for step in block.active_steps())

    def _works(self, step: Step, block: Block) -> bool:
        """Whether a step will soon end, as it waits for no timer, answer or turn."""
        if step.state is not RUNNING or undo_step.is_of(step, block):
            return step.state in (ENDED, READY)
        if step.inner is not None and step.inner.active:
            return any(self._works(inner, block) for inner in step.inner.active)
        if block.done_children and step.id in block.done_children:
            return True
        return step in self._in_body or (step.inner is None and step.key in self._admitted)

    # What the engine calls

    def note_call(self, step: Step) -> None:
        if step.key in self._recorded_in:
            self._carriers.setdefault(step.scope, []).append(step)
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
        elif self._has_late_child(step):
            self._admitted.add(step.key)
            self._attempt.cancel_children([step.id])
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
            is_armed = step.spec.at_most_once or step.key in self._admitted
            arms = not is_armed and step.spec.name != _SLEEP
            if step.spec.tag != BUILT_IN:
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
            if step in self._stand_ins:
                return _PAUSED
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
        step, attempt, carriers = scope.step, self._attempt, self._carriers.pop(scope, [])
        if not carriers and not self._open_under.get(scope):
            return ending
        if scope.abandoned and self._unreached(self._recorded_in.get(step.key, ())):
            return ending  # Its caller replays it.
        is_over = step in self._stand_ins or (step.is_root and attempt.is_cancelling)
        goes_on = isinstance(ending.error, Pause) and not scope.abandoned
        goes_on = goes_on and (bool(step.asks) or not is_over)
        for each in reversed(carriers):
            is_dead = _is_given_up(each) or (each.state is CANCELLED and not goes_on)
            if is_dead and self._unreached(self._recorded_in[each.key]):
                stand_in = await self._replay_aside(each, scope)
                if stand_in.asks or attempt.draining:
                    return _paused_for(step, stand_in)
        with attempt.lock:
            found = list(self._open_under.get(scope, ()))
        for block in reversed(found):
            steps = (each.step for each in scopes_around(block.scope) if each.depth > scope.depth)
            within = scope if any(map(_is_given_up, steps)) else None
            if goes_on and within is None:
                continue
            if block.state == "kept" or not (block.undo_calls or block.is_behind):
                self._keep(block)
            elif not block.is_held_up and not block.is_behind and self._take(block, within):
                undo = await self._roll_back_aside(block, scope, ending)
                if undo.state is PAUSED:
                    return _paused_for(step, undo)
        return ending

    @contextmanager
    def _aside(self, closed: Scope, within: Scope) -> Iterator[Scope]:
        """A second scope for the step of one that takes no more calls."""
        aside, outer = Scope(self._attempt, closed.step, within.host), within.step.scope
        aside.provide(closed.resources)
        outer.count_cleanups(1)
        self._attempt.top.stop.on_set(aside.abandon)
        try:
            yield aside
        finally:
            self._attempt.top.stop.forget(aside.abandon)
            outer.count_cleanups(-1)

    async def _roll_back_aside(self, block: Block, within: Scope, ending: Ending) -> Step:
        with self._aside(block.scope, within) as aside:
            with self._attempt.lock:
                step = block.context.run(undo_step.start, aside, aside.host, block, lambda: False)
                step.bypass_gate()
                if step.state is READY:
                    aside.settle(step)
            await self._wait(step, aside.host)
        self._conclude(block, step, ending.error)
        with self._attempt.lock:
            self._spend([block])
            if isinstance(ending.error, Exception):
                closing.reopen_failures(aside, ending.error)
        return step

    async def _replay_aside(self, step: Step, within: Scope) -> Step:
        """Replay a task that has no result, in a stand-in of which nothing is recorded."""
        spec = replace(step.spec, inline=True, retries=(), timeout=None, at_most_once=False)
        numbers = self._recorded_in[step.key]
        with self._aside(within, within) as aside:
            stand_in = Step(aside, spec, step.args, step.kwargs)
            with self._attempt.lock:
                for block in filter(None, map(self._entered.get, numbers)):
                    self._take(block)
                self._stand_ins.add(stand_in)
                stand_in.identify(step.key, step.entry)
                stand_in.bypass_gate()
                aside.launch(stand_in)
            await self._attempt.runner.join(stand_in, aside.host)
        with self._attempt.lock:
            if not stand_in.asks:
                self._spend(filter(None, map(self._entered.get, numbers)))
        return stand_in

    def _spend(self, blocks: Iterable[Block]) -> None:
        """Have blocks start over, unless a call in their step is yet to be undone."""
        for block in blocks:
            key, failed = block.scope.key.hex(), self._ledger.failed.values()
            if block.state == "undone" and not any(key in note["path"] for note in failed):
                block.save("spent")

    async def _end_flow(self, scope: Scope, ending: Ending) -> Ending:
        attempt, pending = self._attempt, self._ledger.pending
        unreached = self._unreached(list(pending))
        if attempt.is_cancelling:
            with attempt.lock:
                if not scope.step.asks and not attempt.draining:
                    self._spend(list(self._entered.values()))
                    if unreached:
                        attempt.drain(_not_reached(attempt, ending.error))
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
            is_idle = not unreached and not any(map(self._may_owe, pending.keys() - self._left))
        await self._check_in(scope.host, is_idle=is_idle and not attempt.draining)
        return ending

    def _may_owe(self, number: int) -> bool:
        """Whether a block has undo calls, or children that may bring it some while it is parked."""
        block = self._entered.get(number)
        return "count" in self._ledger.get(number) or bool(block and block.children())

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


def _hold_up(block: Block) -> None:
    for each in block.with_outer():
        each.is_held_up = True


def _is_given_up(step: Step) -> bool:
    """Whether a step has failed, or its caller has cancelled it. A pause only drops it."""
    has_failed = step.state is SETTLED and step.ending is not None and step.ending.error is not None
    return has_failed or (step.state is CANCELLED and step.seen_at is not None)


def _paused_for(step: Step, other: Step) -> Ending:
    step.pause_for([*(step.asks or ()), *(other.asks or ())])
    return _PAUSED


def _not_reached(attempt: Attempt, cause: BaseException | None) -> FlowError:
    error = FlowError(
        f"The run of {attempt.about} was cancelled inside a rollback block, but its replay did not "
        "reach that block, so the calls are not undone. Put the flow's code right and resume() "
        "it, or give up with cancel(rollback=False)."
    )
    error.__cause__ = cause if isinstance(cause, Exception) else None
    return error
