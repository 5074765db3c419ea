"""Read a journal as users see it, and go back in it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from flowfn._engine.journal import Entry, Journal, detail_of
from flowfn._engine.mail import Receipt, receipt_of
from flowfn._engine.spec import BUILT_IN
from flowfn._model import clock, records
from flowfn._model.errors import ThreadConflict, UsageError
from flowfn._model.outcome import to_datetime
from flowfn._model.records import Message, Record, Run, Wait
from flowfn._model.reports import StepInfo, StepStatus
from flowfn._runs import runs, scratch
from flowfn._runs.runs import Address, NewRun, Snapshot
from flowfn._savers import paging
from flowfn._savers.tables import Tables

_STATUSES: dict[int, StepStatus] = {
    records.DONE: "done",
    records.FAILED: "failed",
    records.CANCELLED: "cancelled",
}
_NEVER = float("inf")


class History:
    """A stored run's steps, in the order in which they began, without their values."""

    def __init__(self, run: Run, stored: Iterable[Record]) -> None:
        self.run = run
        self.journal = Journal(run.uid)
        # A failure that was reopened is still the last thing that happened to its step.
        self._last_failure: dict[bytes, Record] = {}
        self.last_seq = 0
        for record in stored:
            self.journal.apply(record)
            self.last_seq = record.seq
            if record.kind == records.FAILED:
                self._last_failure[record.step] = record
            elif record.kind != records.REOPENED:
                self._last_failure.pop(record.step, None)
        entries = sorted(self.journal.under(records.ROOT), key=lambda entry: entry.began)
        self.entries = {entry.first.step: entry for entry in entries}

    def ending(self, entry: Entry) -> Record | None:
        return entry.last or self._last_failure.get(entry.first.step)

    def ancestors(self, entry: Entry) -> Iterator[Entry]:
        while parent := self.entries.get(entry.first.scope):
            yield (entry := parent)

    def steps(self, waiting: Iterable[bytes]) -> list[StepInfo]:
        blocked = set(waiting)
        for key in list(blocked & self.entries.keys()):
            blocked.update(entry.first.step for entry in self.ancestors(self.entries[key]))
        return [self.info(entry, key in blocked) for key, entry in self.entries.items()]

    def info(self, entry: Entry, is_waiting: bool = False) -> StepInfo:
        first, last = entry.first, self.ending(entry)
        unfinished: StepStatus = "waiting" if is_waiting else "started"
        return StepInfo(
            id=self.journal.step_id(first.step),
            name=(first.name or "").removeprefix(BUILT_IN),
            args=first.args or "",
            status=unfinished if is_waiting or last is None else _STATUSES[last.kind],
            result=last.preview if last else None,
            parent_id=self.journal.step_id(first.scope) if first.scope != records.ROOT else None,
            started_at=to_datetime(first.at),
            duration=last.took if last else None,
            attempts=((last.tries or 0) if last else entry.tries) + 1,
            answered_by=detail_of(last).get("by"),
            span=(entry.began, last.seq if last else None),
        )

    def find(self, step: str) -> Entry:
        """The step with this id, or the only one of this name."""
        found = [
            entry
            for key, entry in self.entries.items()
            if step in (name := entry.first.name or "", name.rpartition(".")[2])
            or step == self.journal.step_id(key)
        ]
        if len(found) != 1:
            raise UsageError(
                f"Thread {self.run.thread!r} has {len(found) or 'no'} steps with the id or name "
                f"{step!r}. Pass one of the thread's steps(), or its id."
            )
        return found[0]

    def failures(self) -> list[Entry]:
        """The failures that would replay, without those that only pass on an inner one."""
        failed = [e for e in self.entries.values() if e.end and e.end.kind == records.FAILED]
        outer = {entry.first.scope for entry in failed}
        return [entry for entry in failed if entry.first.step not in outer]

    def undo(self, targets: list[Entry]) -> dict[bytes, int]:
        """The kind of record that each step needs, to void the targets and what came of them."""
        # For each scope: when a target ended, by the step or map through which it is reached.
        ends: dict[bytes, dict[bytes | int, float]] = {}
        for target in targets:
            ended_at = _NEVER
            for entry in (target, *self.ancestors(target)):
                if last := self.ending(entry):  # A step that never ended did so with its caller.
                    ended_at = min(ended_at, last.seq)
                by_branch, branch = ends.setdefault(entry.first.scope, {}), _branch(entry)
                by_branch[branch] = min(by_branch.get(branch, _NEVER), ended_at)
        earliest = {
            scope: sorted(by_branch.items(), key=lambda item: item[1])[:2]
            for scope, by_branch in ends.items()
        }
        kinds = {target.first.step: records.VOIDED for target in targets}
        cuts: dict[bytes, float] = {}
        for entry in self.journal.under(records.ROOT):
            key, scope = entry.first.step, entry.first.scope
            others = (end for branch, end in earliest.get(scope, ()) if branch != _branch(entry))
            cuts[key] = cut = min([cuts.get(scope, _NEVER), *others])
            if entry.began > cut or kinds.get(scope) == records.VOIDED:
                kinds[key] = records.VOIDED
            elif entry.cancel is not None and entry.cancel.seq > cut:
                kinds.setdefault(key, records.REOPENED)
        for key in [key for key, kind in kinds.items() if kind == records.VOIDED]:
            for entry in self.ancestors(self.entries[key]):
                if kinds.get(entry.first.step) != records.VOIDED:
                    kinds[entry.first.step] = records.UNFINISHED
        return kinds


def _branch(entry: Entry) -> bytes | int:
    return entry.first.step if entry.first.batch is None else entry.first.batch


async def load(tables: Tables, run: Run) -> History:
    return History(run, await tables.records(run.id, values=False))


async def steps(tables: Tables, run: Run) -> list[StepInfo]:
    waits = (await tables.open_waits([run.id]))[run.id]
    return (await load(tables, run)).steps(wait.step for wait in waits)


async def redo(tables: Tables, address: Address, step: str | None) -> Snapshot:
    """Void a step, or with None every failed one, and queue the run."""
    run = await runs.lock_existing(tables, address)
    await runs.check_free(tables, run)
    history = await load(tables, run)
    targets = history.failures() if step is None else [history.find(step)]
    if targets:
        await void(tables, run, history, targets)
    elif run.status == "failed":  # The failure that ended it runs again without being voided.
        await runs.wake(tables, run)
    return await runs.snapshot(tables, run)


async def void(tables: Tables, run: Run, history: History, targets: list[Entry]) -> None:
    """Take back these steps and what came of them, and queue the run."""
    kinds = history.undo(targets)
    now = clock.current.now()
    voids = [
        Record(seq, kind, key, history.entries[key].first.scope, now)
        for seq, (key, kind) in enumerate(kinds.items(), history.last_seq + 1)
    ]
    voided = [key for key, kind in kinds.items() if kind == records.VOIDED]
    ids = list(map(history.journal.step_id, voided))
    if run.has_children:  # A child's thread has the id of its step.
        await runs.cancelling_children(ids)(tables)
    await tables.withdraw(run.id, ids)
    for message, receipt in await _received(tables, run):
        if kinds.get(receipt.path[-1]) == records.VOIDED:
            unread = message._replace(received=records.WAITING, receipt=None)
            await tables.update_message(unread)
    await queue_with(tables, run, voids)


async def _received(tables: Tables, run: Run) -> list[tuple[Message, Receipt]]:
    held = await tables.messages(run.thread, (records.HELD,))
    return [(message, receipt) for message in held if (receipt := receipt_of(message, run.uid))]


async def replay_again(tables: Tables, address: Address) -> None:
    """Queue a run that has ended, with all of its steps as they are."""
    run = await runs.lock_existing(tables, address)
    if run.call == runs.NO_CALL:
        raise ThreadConflict(f"Thread {run.thread!r} ends in an edit, which has nothing to replay.")
    await queue_with(tables, run, [])


async def queue_with(
    tables: Tables, run: Run, added: list[Record], *, values_of: Run | None = None
) -> None:
    """With `values_of`, the records get their values from that run's journal."""
    scratch.revive(run)
    run.deadline = None if run.finished else run.deadline  # It has met that one.
    run.token = token = runs.new_uid()  # This also fences off an executor that has stalled.
    await tables.update_run(run)
    if values_of is None:
        await tables.append(run.id, token, added)
    else:
        await paging.copy(tables, values_of.id, run.id, token, added)
    await tables.drop_result(run.id)
    runs.set_status(run, "queued")
    await tables.update_run(run)


async def fork(
    tables: Tables, address: Address, new_id: str, before: str | None, labels: Mapping[str, str]
) -> None:
    source = await runs.lock_existing(tables, address)
    if await tables.lock(new_id) is not None:
        raise ThreadConflict(f"Thread {new_id!r} exists already. Fork to an id that is not in use.")
    cut = _NEVER if before is None else (await load(tables, source)).find(before).began
    target, labels = Address(new_id, source.flow), {**source.labels, **labels}
    parent = None if source.parent is None else await tables.run(source.parent)
    if parent is not None:  # Its own copy of `previous` outlives the source's deletion.
        copy = await runs.add(tables, target, await again(tables, parent, labels=labels), None)
        await runs.store_done(tables, copy, await tables.result(parent.id), parent.summary)
        parent = copy
    run = await runs.add(tables, target, await again(tables, source, labels=labels), parent)
    if source.call == runs.NO_CALL:
        await runs.store_done(tables, run, await tables.result(source.id), source.summary)
    else:
        await branch(tables, source, run, cut)
        for message, receipt in await _received(tables, source):
            if receipt.seq < cut:  # The fork may have to give it back, as the source may.
                held_at = receipt._replace(run=run.uid).dump()
                await tables.add_message(
                    new_id, message.topic, None, message.value, message.at, held_at
                )


async def branch(tables: Tables, source: Run, run: Run, cut: float) -> Journal:
    """Queue a new run with the source's records from before `cut`. The result lacks values."""
    copied = list(_before(await tables.records(source.id, after=0, values=False), cut))
    if copied:
        scratch.revive(source)
    elif run.scratch is not None:  # No record holds the path, so it gets a folder of its own.
        await tables.set_scratch(run, None)
    await queue_with(tables, run, copied, values_of=source)
    return Journal(run.uid, copied)


class Question(NamedTuple):
    """An interrupt of a stored run, and where in the run it was asked."""

    wait: Wait
    within: tuple[Record, ...]
    """The first record of each step that it lies in, outermost first."""
    answered_at: float
    """The place of its answer in the journal."""


async def last_questions(tables: Tables, run: Run) -> list[Question]:
    """The interrupts that a run waits on. If it has ended: those that it last waited on."""
    ended = {"done": "answered", "cancelled": None if run.current else "withdrawn"}
    state = ended.get(run.status, "open")
    waits = [w for w in await tables.waits(run.id) if w.kind == "interrupt" and w.state == state]
    if not waits:
        return []
    history, found = await load(tables, run), []
    for wait in waits:
        entry = history.entries.get(wait.step)
        if entry is not None and wait.id == history.journal.step_id(wait.step):
            within = tuple(outer.first for outer in history.ancestors(entry))[::-1]
            found.append(Question(wait, within, entry.end.seq if entry.end else _NEVER))
    return [each for each in found if each.answered_at > found[-1].wait.began]


async def branch_to_ask(
    tables: Tables, source: Run, run: Run, questions: Sequence[Question]
) -> dict[str, str]:
    """Branch to where these were open. Returns each one's id on the branch, by its old id."""
    journal = await branch(tables, source, run, min(each.answered_at for each in questions))
    ids = {each.wait.id: journal.step_id(each.wait.step) for each in questions}
    for wait, *_ in questions:
        blank = replace(wait, answer=None, answer_print=None, answered_by=None, deadline=None)
        await tables.put_wait(run.id, replace(blank, id=ids[wait.id], state="open", refusal=None))
    return ids


async def again(tables: Tables, run: Run, *, labels: Mapping[str, str] | None = None) -> NewRun:
    new = NewRun(run.call, run.args, await tables.input(run.id), labels=labels or {})
    return replace(new.as_same_call(run), is_continuation=run.is_continuation)


def _before(stored: Iterable[Record], cut: float) -> Iterator[Record]:
    for record in stored:
        if record.seq < cut:
            yield record
        elif record.began is not None and record.began < cut:  # Its start had no row of its own.
            yield record._replace(
                seq=record.began, kind=records.STARTED, value=None, preview=None, took=None
            )
