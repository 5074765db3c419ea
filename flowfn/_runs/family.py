"""The rules for parents and their children. Each function is part of a transaction.

A child's thread has the id of the step that spawned it, and its runs name the parent's thread in
`spawned_by`. The parent has a row in flowfn_waits for each child, under that same id. The row is
"open" while the parent waits for the child, "answered" once the child has ended, and "withdrawn"
when the parent no longer waits. How the child ended is read from its own run.

On PostgreSQL, that row is where the two meet. A child that ends updates it, and then wakes the
parent if that is parked. A parent that parks locks its rows, and takes any that it cannot lock for
news. So no wake-up is lost, and children never queue up for a parent that is running.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from flowfn._model import clock, records
from flowfn._model.queueing import Turn
from flowfn._model.records import Run, Wait
from flowfn._runs import runs
from flowfn._runs.runs import Address, NewRun
from flowfn._savers.tables import Tables, chunks, placeholders

ENDED = ("done", "failed", "cancelled")

# A parent replays its journal whenever it wakes. So the longer that is, the more news it lets
# gather: it sleeps several times as long as the replay takes.
_DELAY_PER_RECORD, _SHORTEST_DELAY = 0.0005, 0.05

_ROWS = "flowfn_waits WHERE run = ? AND kind = 'child'"
_AWAITED = f"thread IN (SELECT id FROM {_ROWS} AND state = 'open') AND spawned_by IS NOT NULL"


# Reading


async def runs_of(tables: Tables, threads: Sequence[str]) -> dict[str, Run]:
    """The run of each of these children, after any `continue_as_new`. A deleted one has none."""
    found: dict[str, Run] = {}
    for chunk in chunks(threads):
        where = f"thread IN ({placeholders(len(chunk))}) AND spawned_by IS NOT NULL"
        latest = f"id IN (SELECT max(id) FROM flowfn_runs WHERE {where} GROUP BY thread)"
        found |= {run.thread: run for run in await tables.select_runs(latest, chunk)}
    return found


async def threads_under(tables: Tables, parent: Run, *, spares_undo: bool = False) -> list[str]:
    """With `spares_undo`, it leaves out the children that the parent's undo calls have spawned."""
    if not parent.has_children:
        return []
    rows = await tables.rows(f"SELECT id, key FROM {_ROWS} ORDER BY began", [parent.id])
    return [id for id, key in rows if not (spares_undo and key == records.FOR_UNDO)]


async def children_of(tables: Tables, parent: Run) -> list[Run]:
    """In the order in which they were spawned."""
    threads = await threads_under(tables, parent)
    found = await runs_of(tables, threads)
    return [found[thread] for thread in threads if thread in found]


async def is_needed(tables: Tables, child: Run) -> bool:
    """Whether the run that spawned it is unfinished, and so may yet ask how it ended."""
    parent = await tables.current_run(child.spawned_by or "")
    if parent is None or parent.finished:
        return False
    return bool(await tables.rows(f"SELECT 1 FROM {_ROWS} AND id = ?", [parent.id, child.thread]))


def has_news(run: Run) -> bool:
    """Whether it is parked, and is to wake soon for children that have ended."""
    return run.status == "paused" and run.due is not None and run.due != run.wake_at


async def goes_on(tables: Tables, run: Run) -> bool:
    """Whether a paused parent asks nothing itself, and its family advances with nobody's help."""
    if await _waits_for(tables, run, "interrupt"):
        return False
    if await _waits_for(tables, run, "limit"):
        return True
    parents = [run]
    for parent in parents:
        where = f"{_AWAITED} AND status IN ('queued', 'running') LIMIT 1"
        if has_news(parent) or await tables.select_runs(where, [parent.id]):
            return True
        parked = await tables.select_runs(f"{_AWAITED} AND status = 'paused'", [parent.id])
        if await is_any_limited(tables, parked):
            return True
        parents += (child for child in parked if child.has_children)
    return False


async def is_any_limited(tables: Tables, parked: Sequence[Run]) -> bool:
    """Whether one of these runs waits for room under a limit, which comes by itself."""
    for chunk in chunks([run.id for run in parked]):
        sql = "SELECT 1 FROM flowfn_waits WHERE kind = 'limit' AND state = 'open' AND run IN "
        if await tables.rows(f"{sql}({placeholders(len(chunk))}) LIMIT 1", chunk):
            return True
    return False


async def _waits_for(tables: Tables, run: Run, kind: records.WaitKind) -> bool:
    sql = "SELECT 1 FROM flowfn_waits WHERE run = ? AND kind = ? AND state = 'open' LIMIT 1"
    return bool(await tables.rows(sql, [run.id, kind]))


# What a parent does, under its lease


async def mark_as_parent(tables: Tables, parent: Run) -> None:
    await tables.change("UPDATE flowfn_runs SET has_children = 1 WHERE id = ?", [parent.id])


async def start(tables: Tables, parent: Run, wait: Wait, flow: str, new: NewRun) -> None:
    """Queue a child. Its row goes with it, and tells later attempts that it was started."""
    new = replace(new, spawned_by=parent.thread, labels=parent.labels, turn=Turn(parent.priority))
    await tables.put_wait(parent.id, wait)
    await runs.add(tables, Address(wait.id, flow), new, None)


async def continue_child(tables: Tables, parent: Run, thread: str, failures: int) -> None:
    """Queue a child again if it has failed, since its parent goes on after so many failures."""
    child = await _lock_child(tables, thread)
    if child is not None and child.status == "failed":
        await runs.wake(tables, child)
    sql = "UPDATE flowfn_waits SET continued = ? WHERE run = ? AND id = ?"
    await tables.change(sql, [failures, parent.id, thread])


async def park(tables: Tables, parent: Run, waits: Sequence[Wait]) -> None:
    """Open the rows of the children that a paused run waits for. The caller stores the run."""
    asked = {wait.id: wait for wait in waits if wait.kind == "child"}
    sql = f"SELECT id, state FROM {_ROWS} {tables.dialect.skip_locked}"
    states: dict[str, str] = dict(await tables.rows(sql, [parent.id]))
    found = await runs_of(tables, [thread for thread in asked if thread in states])
    going = {thread for thread, child in found.items() if child.status not in ENDED}
    opened = [thread for thread in going if states[thread] != "open"]
    closed = [id for id, state in states.items() if id not in asked and state != "withdrawn"]
    for state, threads in (("open", opened), ("withdrawn", closed)):
        for chunk in chunks(threads):
            sql = "UPDATE flowfn_waits SET state = ? WHERE run = ? AND id IN "
            await tables.change(f"{sql}({placeholders(len(chunk))})", [state, parent.id, *chunk])
    others = [wait for wait in waits if wait.kind not in ("child", "sleep")]
    shown = others or [wait for id, wait in asked.items() if id in going]
    if shown and parent.status == "paused":
        more = f", and {len(going) - 1:,} more" if len(going) > 1 and not others else ""
        parent.summary = min(shown, key=lambda wait: wait.began).preview + more
    if len(going) < len(asked):
        await _wake(tables, parent, is_last=not going)


# Endings


async def lock_parent_first(tables: Tables, child: Run) -> None:
    """A child that may have to wake its parent locks the two in the order that `cancel` does."""
    if child.spawned_by is not None and tables.dialect.for_update:
        await _lock_parked(tables, child, "AND due IS NULL")


async def _lock_parked(tables: Tables, child: Run, test: str) -> Run | None:
    where = f"thread = ? AND is_current = 1 AND status = 'paused' {test}"
    found = await tables.select_runs(f"{where} {tables.dialect.for_update}", [child.spawned_by])
    return found[0] if found else None


async def on_end(tables: Tables, run: Run) -> None:
    """A run is done, has failed, or is cancelled, though it may have yet to roll back."""
    if run.has_children and run.status == "failed" and not run.is_cancelling:
        # Its children go on. When it does too, it continues those that have failed.
        sql = "UPDATE flowfn_waits SET continued = -1 WHERE run = ? AND kind = 'child'"
        await tables.change(sql, [run.id])
    elif run.has_children:
        spares_failed = run.status == "done"  # It has caught their errors, which stay on record.
        threads = await threads_under(tables, run, spares_undo=not run.finished)
        await cancel(tables, threads, spares_failed=spares_failed)
    if run.spawned_by is not None and run.status in ENDED and not run.was_continued:
        await _tell_parent(tables, run)


async def _tell_parent(tables: Tables, child: Run) -> None:
    told = await tables.rows(
        "UPDATE flowfn_waits SET answered_at = ?, "
        "state = CASE WHEN state = 'withdrawn' THEN state ELSE 'answered' END WHERE id = ? AND "
        "run = (SELECT id FROM flowfn_runs WHERE thread = ? AND is_current = 1) "
        "RETURNING run, state",
        [child.updated, child.thread, child.spawned_by],
    )
    if not told or told[0][1] != "answered":
        return
    parent = await tables.run(told[0][0])
    if parent is None or parent.status != "paused":
        return
    is_last = not await _waits_for(tables, parent, "child")
    if (is_last or not has_news(parent)) and (parent := await _lock_parked(tables, child, "")):
        await _wake(tables, parent, is_last=is_last)
        await tables.update_run(parent)


async def _wake(tables: Tables, parent: Run, *, is_last: bool) -> None:
    delay = 0 if is_last else _DELAY_PER_RECORD * await tables.last_seq(parent.id)
    if delay < _SHORTEST_DELAY:
        runs.set_status(parent, "queued")
    else:
        parent.due = min(clock.current.now() + delay, parent.due or float("inf"))


async def _lock_child(tables: Tables, thread: str) -> Run | None:
    """Lock a child's run, unless it is over.

    PostgreSQL has no room for a lock on each of thousands of threads. The row's lock will do,
    unless another run could become the thread's current one.
    """
    run = await tables.current_run(thread, tables.dialect.for_update)
    if run is None or await tables.next_queued(run) is not None:
        run = await tables.lock(thread)
    return run if run is not None and run.spawned_by is not None and not run.finished else None


async def cancel(tables: Tables, threads: Sequence[str], *, spares_failed: bool = False) -> None:
    """Cancel these children and all below them. A family may be too deep for recursion."""
    doomed: list[Run] = []
    while threads:
        found, below = await runs_of(tables, threads), []
        for thread in sorted(thread for thread, run in found.items() if not run.finished):
            if (child := await _lock_child(tables, thread)) is not None:
                doomed.append(child)
                below += await threads_under(tables, child, spares_undo=child.rollback is not None)
        threads = below
    for child in reversed(doomed):
        if not (spares_failed and child.status == "failed"):
            # All below it have been seen to.
            await runs.cancel_run(tables, replace(child, has_children=False), "by its parent")


async def with_descendants(tables: Tables, gone: Sequence[Run]) -> list[Run]:
    """These runs of one thread are to be deleted. Tell its parent, and add all runs below them."""
    if children := [run for run in gone if run.spawned_by is not None]:
        await _tell_parent(tables, children[-1])
    family = list(gone)
    for parent in family:
        for thread in await threads_under(tables, parent):
            await tables.current_run(thread, tables.dialect.for_update)  # It spawns no more.
            family += await tables.runs(thread)
    return family
