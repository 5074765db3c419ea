"""Stop a saver at a commit, read what it really holds, and watch an attempt against that."""

import sqlite3
from contextvars import ContextVar
from dataclasses import dataclass, field

from flowfn import InMemorySaver
from flowfn._engine.journal import Journal
from flowfn._engine.waits import MESSAGE
from flowfn._model import records


class StoppingSaver(InMemorySaver):
    """From a chosen commit on nothing is stored, as if the process had died there."""

    def __init__(self):
        super().__init__()
        self.commits = 0
        self.recover()
        self._commit, self._saver._commit = self._saver._commit, self._commit_or_stop
        self._saver._put_off = lambda *_: False  # Each append must be a commit, as on a file.

    def stop_at(self, commit, *, takes_effect):
        self._last, self._takes_effect = self.commits + commit, takes_effect

    def recover(self):
        self._last, self.has_stopped = None, False

    def _commit_or_stop(self, batch):
        if not self.has_stopped:
            self.commits += 1
            self.has_stopped = self.commits == self._last
            if not self.has_stopped or self._takes_effect:
                self._commit(batch)
        if self.has_stopped:
            raise sqlite3.OperationalError("disk I/O error")

    def holdings(self, thread):
        async def look(tables):
            run = await tables.current_run(thread)
            return (run.uid, await tables.records(run.id, values=False)) if run else ("", [])

        uid, rows = self._saver.read(look, may_block=True).value
        held, journal = Holdings(), Journal(uid)
        for row in rows:
            held.add(row, journal.step_id(row.step), journal.step_id(row.scope))
            journal.apply(row)
        return held

    def open_waits(self, thread):
        async def look(tables):
            return await tables.waits((await tables.current_run(thread)).id)

        waits = self._saver.read(look, may_block=True).value
        return [wait for wait in waits if wait.state == "open"]

    def waiting_messages(self, thread, topic=None):
        found = self._saver.read(lambda tables: tables.messages(thread), may_block=True).value
        return [self._codec.load(m.value, MESSAGE) for m in found if topic in (None, m.topic)]


@dataclass
class Holdings:
    """A journal's rows by step id. They are folded here, so as not to trust the engine with it."""

    ended: set = field(default_factory=set)
    done: set = field(default_factory=set)
    failed: set = field(default_factory=set)
    voided: set = field(default_factory=set)
    tries: dict = field(default_factory=dict)
    parents: dict = field(default_factory=dict)

    def add(self, row, step, parent):
        self.parents[step] = parent
        if row.kind in (records.DONE, records.FAILED):
            self.ended.add(step)
            (self.done if row.kind == records.DONE else self.failed).add(step)
        elif row.kind == records.RETRIED:
            self.tries[step] = row.tries
        elif row.kind == records.REOPENED:
            self.failed.discard(step)
            self.tries.pop(step, None)
        elif row.kind in (records.VOIDED, records.UNFINISHED):
            self.done.discard(step)
            self.failed.discard(step)
            self.tries.pop(step, None)
            if row.kind == records.VOIDED:
                self.voided.add(step)


@dataclass
class Watch:
    """One attempt. Each has its own, since a sync body may outlive the attempt that began it."""

    run: object
    held: Holdings
    seen: set = field(default_factory=set)  # The steps whose ending reached their scope.
    final: set = field(default_factory=set)  # Those of them that must not run again.
    failed_scopes: set = field(default_factory=set)

    def enter(self, step, what):
        held, complain = self.held, self.run.problems.append
        if step.id in held.done:
            complain(f"{what} ran again, though the journal held its result")
        elif step.id in self.final:
            complain(f"{what} ran again, though its scope had acted on its ending")
        elif held.parents.get(step.id) in self.failed_scopes:
            return  # The scope's own failure gives it fresh tries.
        elif step.id in held.failed:
            complain(f"{what} ran again, though the journal held its failure")
        elif step.attempt <= held.tries.get(step.id, 0):
            complain(f"{what} repeated try {step.attempt}, though the journal held it")


watch = ContextVar("watch")
