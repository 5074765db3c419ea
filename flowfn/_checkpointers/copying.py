"""Copy all that one checkpointer holds into another."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from flowfn._checkpointers.opening import CheckpointerLike, to_checkpointer
from flowfn._model import clock
from flowfn._model.errors import StorageError, ThreadBusy, ThreadConflict, UsageError
from flowfn._savers import copying
from flowfn._savers.lease import is_executing
from flowfn._savers.tables import Tables

_SHOWN = 5
_NOT_ALLOWED = "42501"


class Copied(NamedTuple):
    runs: int
    messages: int
    items: int


def copy(source: CheckpointerLike, target: CheckpointerLike) -> Copied:
    """One snapshot of the source goes into the target in one transaction, or nothing does."""
    old, new = to_checkpointer(source)._saver, to_checkpointer(target)._saver
    if old is new:
        raise UsageError("The source and the target are the same checkpointer.")

    def write(tables: Tables) -> Copied:
        written = new.write(lambda into: _copy(tables, into), may_block=True)
        written.block()
        return written.result()

    return copying.with_snapshot(old, write)


async def _copy(source: Tables, target: Tables) -> Copied:
    now = await source.now()
    running = await source.current_runs(statuses=["running"])
    if busy := [run.thread for run in running if is_executing(run, now)]:
        raise ThreadBusy(
            f"Nothing was copied, as these threads are being executed: {_listed(busy)}. Stop the "
            "source's workers first."
        )
    await target.lock_all()
    if shared := await copying.shared_threads(source, target):
        raise ThreadConflict(
            f"Nothing was copied, as the target has these threads already: {_listed(shared)}. "
            "If they were copied before, or both sides name one database, there is nothing to do. "
            "Otherwise delete them on one side, or copy to another schema or file."
        )
    try:
        counts = await copying.copy_rows(source, target, clock.current.now())
    except Exception as fault:
        if getattr(fault, "sqlstate", None) != _NOT_ALLOWED:
            raise
        raise StorageError(
            f"Nothing was copied: {fault}. Copy as the role that owns the target's tables."
        ) from fault
    items, taken = counts["flowfn_items"]
    if taken < items:
        raise UsageError(
            f"Nothing was copied, as the target's store has {items - taken:,} of the source's "
            "keys already. If they were copied before, or both sides name one database, there is "
            "nothing to do. Otherwise delete them on one side, or copy to another schema or file."
        )
    return Copied(counts["flowfn_runs"][0], counts["flowfn_messages"][0], items)


def _listed(threads: Sequence[str]) -> str:
    more = f" and {len(threads) - _SHOWN:,} more" if len(threads) > _SHOWN else ""
    return ", ".join(map(repr, threads[:_SHOWN])) + more
