"""The step that makes a block's undo calls. It fails if any of them has, after making them all."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from flowfn._codec.preview import preview_error
from flowfn._concurrency.signal import Signal, run_now
from flowfn._engine import calls
from flowfn._engine.host import Host, Pause
from flowfn._engine.scope import Scope, current_scope
from flowfn._engine.spec import UNDO
from flowfn._engine.step import SETTLED, Step
from flowfn._engine.undoing.blocks import Block, bookkeeping, leave_all_blocks
from flowfn._model.errors import FlowError
from flowfn._model.log import log

_LOOK_SECONDS = 0.02


def _undo(number: int, block: Block, is_busy: Callable[[], bool]) -> None:
    run_now(_undo_async(number, block, is_busy))


async def _undo_async(number: int, block: Block, is_busy: Callable[[], bool]) -> None:
    scope = current_scope.get()
    assert scope is not None
    attempt, failures = scope.attempt, {}
    leave_all_blocks()
    await _let_branches_end(block, is_busy, scope.host)
    if await _cancel_children(block, scope):
        await _let_branches_end(block, is_busy, scope.host)
        if block.done_children & block.parked_children():
            scope.pause()  # Only the next attempt can be given their results.
            raise Pause
    block.is_over = True
    with attempt.lock:
        if scope.abandoned:
            raise Pause
        block.save("undoing")
    for each in reversed(block.undo_calls):
        step = calls.call(scope, *each)
        await attempt.runner.join(step, scope.host)
        if step.state is not SETTLED or step.ending is None:
            scope.pause()
            raise Pause
        # It is not taken: a failure that the scope has not seen is tried again if it is continued.
        if (error := step.ending.error) is not None:
            failures[step] = f"{step.describe()} failed with {preview_error(error)}"
            log.error("%s could not undo: %s.", attempt.about, failures[step], exc_info=error)
    with attempt.lock:
        if failures:
            block.save("failed", names=sorted({step.spec.label for step in failures}))
            raise FlowError(f"The rollback is incomplete: {'; '.join(failures.values())}.")
        keys, until = sorted(key.hex() for key in block.keys), attempt.writer.next_seq()
        block.save("undone", keys=keys, until=until, undo=scope.key.hex())


async def _let_branches_end(block: Block, is_busy: Callable[[], bool], host: Host) -> None:
    """Wait for the block's steps in flight, whose callers may yet add undo calls."""
    calm_rounds, gate = 0, block.scope.gate
    while calm_rounds < 2:
        calm_rounds = 0 if is_busy() else calm_rounds + 1
        turned = Signal()
        if calm_rounds and gate is not None:
            gate.loop.after_turns(partial(_set, turned))
        if not calm_rounds or gate is not None:
            await host.wait(turned, _LOOK_SECONDS)


async def _cancel_children(block: Block, scope: Scope) -> bool:
    """Nobody would undo what they go on to do. True if some are done, and so have a result."""
    attempt = scope.attempt
    with attempt.lock:
        if scope.abandoned or not (threads := block.children()):
            return False
        block.done_children = attempt.cancel_children(threads)
    await scope.host.wait(attempt.writer.flush_all(may_block=scope.host.loop is None), shield=True)
    return bool(block.done_children)


def _set(signal: Signal, is_quiet: bool) -> None:
    signal.set()


_IGNORED = "block", "is_busy"
_SYNC = bookkeeping("undo", _undo, ignore=_IGNORED)
_ASYNC = bookkeeping("undo", _undo_async, ignore=_IGNORED, is_async=True)


def start(scope: Scope, host: Host, block: Block, is_busy: Callable[[], bool]) -> Step:
    block.is_closing = True
    with scope.attempt.lock:
        spec = _SYNC if host.loop is None else _ASYNC
        step = calls.call(scope, spec, (block.number, block, is_busy), {}, is_cleanup=True)
        block.keys.add(step.key)
    return step


def is_one(step: Step) -> bool:
    return step.spec.name == UNDO


def is_of(step: Step, block: Block) -> bool:
    return is_one(step) and step.args[1] is block
