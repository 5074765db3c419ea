"""Replay a finished run against the present code, in memory, and run anew the tasks that are named.

Theory of operation. The attempt is dry, so it writes nothing. Its reviser gets each call before
the engine acts on it, and makes a `Choice`. A step that is entered or rerun loses its recorded
ending but keeps its place, so races come out as they did. No other step is let run: the first call
that would need it drains the attempt.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple

from flowfn._engine.attempt import Attempt, Values
from flowfn._engine.host import Ending, Host, Pause
from flowfn._engine.journal import Entry, Journal, describe_call, detail_of
from flowfn._engine.maps import failed_maps
from flowfn._engine.scope import Scope
from flowfn._engine.spec import BUILT_IN, UNDO
from flowfn._engine.step import Spec, Step, call_function
from flowfn._hosts.runner import Runner
from flowfn._lowlevel.attempts import handle_of
from flowfn._lowlevel.dry_run import doubts_since
from flowfn._lowlevel.handles import Proceed
from flowfn._lowlevel.positions import is_positional
from flowfn._model import records
from flowfn._model.outcome import to_datetime
from flowfn._model.records import Record, Run
from flowfn._model.reports import Doubt
from flowfn._model.resources import FLOW
from flowfn._model.typevars import T
from flowfn._runs.execution import Arguments, FlowCall

Choice = Literal["replay", "enter", "rerun", "diverge"]
"""What becomes of a call.

- "replay": its record answers it. With none, the run has diverged.
- "enter": its body runs as a flow's does, once and with no effects of its own.
- "rerun": it really runs, as it was named.
- "diverge": it would have to run, but was not named.
"""

_WRITES = "writes to a checkpointer or a store, or has transaction="
_ENDINGS = records.DONE, records.FAILED, records.CANCELLED
_TAKINGS_BACK = records.REOPENED, records.UNFINISHED
# A run that no longer makes these calls has not, by that alone, gone differently.
_BOOKKEEPING = {BUILT_IN + "keep"} | {
    BUILT_IN + name
    for name in ("now", "uuid", "random", "patched", "rollback", "result_timeout", "at_most_once")
}


class Names:
    """The tasks that may really run. This one names none."""

    def has_call(self, spec: Spec) -> bool:
        return False

    def has(self, part: object) -> bool:
        """Whether this is the name, the function or the object of a named part of a graph."""
        return False

    def has_entry(self, entry: Entry) -> bool:
        return self.has_record(entry.first.name or "")

    def has_record(self, name: str) -> bool:
        """Whether a record of this name may be of one of them."""
        return False


class Match(NamedTuple):
    """What a graph or an agent has chosen for one of its steps."""

    choice: Choice
    old: Entry | None
    call: str = ""
    reason: str = ""
    is_recorded: bool = True


class Departure(NamedTuple):
    """A call that the old run did not make, or that ran anew, or that is no longer made."""

    order: float
    call: str
    old: Record | None
    new: Record | None
    reason: str = ""
    """If there is none, only `old` and `new` can tell whether anything differs."""
    results: dict[str, Any] | None = None
    """The `old` and `new` to show, if a graph or an agent has found that they differ."""


class Source(NamedTuple):
    """What a database holds of a run, as far as replay needs it."""

    run: Run
    input: bytes | None
    previous: bytes | None
    records: Sequence[Record]
    in_children: dict[str, str]
    """For the thread of each child that made one, a named call in it or in its own children."""


class Revision:
    """One finished run under the present code."""

    def __init__(
        self, host: Host, codec: Values, source: Source, job: FlowCall, names: Names
    ) -> None:
        self.names, self._source, self._spec = names, source, job.spec
        run, stored = replace(source.run, rollback=None), list(_as_it_ended(source.records))
        self.old = Journal(run.uid, stored)
        """The run's journal, which stays as it was."""
        self.divergence: Departure | None = None
        """The call that the replay could not get past."""
        self.functions: set[Callable[..., Any]] = set()
        """The functions whose bodies have run."""
        self.old_value: Any = None
        """What the old run returned."""
        self.also_named: list[Any] = []
        """The functions of the tasks that named nodes and tools are."""
        self.unknowns: list[str] = []
        """What could not be told from the records, each as a clause."""
        self._noted: list[Departure] = []
        self._latest = 0  # The number of the last call.
        self._steps: dict[bytes, Step] = {}
        self._anew: dict[bytes, Entry | None] = {}  # Each with the record to compare it with.
        self._scopes: dict[bytes, Scope] = {}
        self._time = run.created
        self._first_paused: Step | None = None
        self._attempt = Attempt(
            host,
            partial(_Runner, self),
            replace(job.settings, on_mismatch="run", durability="exit"),
            Journal(run.uid, stored),
            run_id=run.uid,
            thread_id=run.thread,
            codec=codec,
            last_seq=source.records[-1].seq if source.records else 0,
            run=run,
            input=source.input,
            previous=source.previous,
        )
        self._attempt.revise_with(self._revise)
        self._attempt.drained.on_set(self._give_up_on_cancels)
        self.attempt = handle_of(self._attempt)
        self.attempt.revision = self
        self.close = self._attempt.close

    def local(self, kind: Callable[[], T]) -> T:
        """This replay's own `kind()`, which is made when it is first asked for."""
        return self._attempt.top.local(kind)

    async def replay(self, arguments: Arguments) -> Ending:
        """How the flow ends now. That is a `Pause` if it has diverged or continues as new."""
        attempt = self._attempt
        attempt.start(self._spec, *arguments)
        ending, asks = await attempt.finish()
        if attempt.error is not None and not isinstance(attempt.error, Exception | SystemExit):
            raise attempt.error
        is_stuck = isinstance(ending.error, Pause) and (asks or attempt.next_arguments is None)
        if is_stuck and self.divergence is None:
            step = asks[0].step if asks else self._first_paused or attempt.root
            why = "waits for what never came" if asks else _WRITES
            self._diverge(step, f"A backtest stops here, as it {why}.")
        return ending

    @property
    def next_arguments(self) -> Arguments | None:
        return self._attempt.next_arguments

    @property
    def scratch(self) -> str | None:
        """A temporary folder, if the new code has asked for one. The caller removes it."""
        return self._attempt.scratch

    def new_doubts(self) -> list[Doubt]:
        return doubts_since(self.old, self._attempt.journal)

    def journal(self) -> Journal:
        """The steps of the new run, with those inside the tasks that were replayed."""
        now, kept = self._attempt.journal, Journal(self.old.uid)
        for scope, entries in now.scopes.items():
            unclaimed = self._scopes[scope].claims.unclaimed if scope in self._scopes else ()
            kept.scopes[scope] = {k: e for k, e in entries.items() if k not in unclaimed}
            for key, entry in kept.scopes[scope].items():
                if key in self._steps and (ending := self._ending_of(self._steps[key])):
                    entry.apply(ending)
        return kept

    def departures(self) -> Iterator[Departure]:
        """All that may differ from the old run, in no order."""
        if self.divergence is not None:
            yield self.divergence
        yield from self._noted
        replaced = {entry.first.step for entry in self._anew.values() if entry is not None}
        for key, entry in self._anew.items():
            step = self._steps[key]
            new, old = self._ending_of(step), None if entry is None else entry.last
            if entry is None or entry.first.step != key:
                reason = "The old run did not make this call."
                if entry is not None:
                    reason = f"The old run called {entry.describe()}."
                if step.spec.tag != BUILT_IN or step.spec.has_effects:
                    yield Departure(step.number, step.describe(), old, new, reason)
            elif new is not None and not step.spec.is_branch:
                # What differs inside a step comes before its own ending.
                yield Departure(self._last_number(key) + 0.5, step.describe(), old, new)
        for entry in self._dropped() if self.divergence is None and not self._noted else ():
            if entry.first.step not in replaced:
                before = (s.number for s in self._steps.values() if 0 < s.began < entry.began)
                order, reason = max(before, default=0) + 0.75, "This call is no longer made."
                yield Departure(order, entry.describe(), entry.last, None, reason)
                return

    def note_difference(self, call: str, reason: str, results: dict[str, Any]) -> None:
        if not self._noted:
            self._noted.append(Departure(self._latest + 0.25, call, None, None, reason, results))

    def _dropped(self) -> list[Entry]:
        """The calls that the old run saw through, and that bodies which have ended now lack."""
        left = (
            self.old.scopes[key].get(each)
            for key, scope in self._scopes.items()
            if key in self.old.scopes and not scope.abandoned
            for each, entry in scope.claims.unclaimed.items()
            # How many more items a failing map starts is a matter of timing.
            if entry.first.batch not in failed_maps(scope)
        )
        found = [
            entry
            for entry in left
            if entry is not None and entry.end is not None and entry.cancel is None
            if not entry.is_accepted and entry.first.name not in _BOOKKEEPING
        ]
        return sorted(found, key=lambda entry: entry.began)

    def _last_number(self, key: bytes) -> int:
        inner = (self._steps.get(each.first.step) for each in self._attempt.journal.under(key))
        return max((step.number for step in inner if step), default=self._steps[key].number)

    def _ending_of(self, step: Step) -> Record | None:
        """The record of how a step that ran anew has ended, even if its scope took that back."""
        entry = self._attempt.journal.scopes.get(step.scope.key, {}).get(step.key)
        if step.key not in self._anew or entry is None or step.ending is None:
            return None
        if entry.end is not None or step.ending.error is None:
            return entry.end
        data = self._attempt.codec.dump_error(step.ending.error, step.key)
        return Record(step.seq, records.FAILED, step.key, step.scope.key, 0, value=data)

    # What the engine calls, under its lock

    def _revise(self, step: Step, first: bytes, own_key: bytes) -> None:
        self._latest, spec = step.number, step.spec
        if spec.revisit is not None:
            step.identify(*self._claim(step, spec.revisit))
            self._follow(step, spec.revisit)
        else:
            may_reuse = step.on_mismatch == "reuse"
            step.identify(*step.scope.claims.claim(first, own_key, spec, may_reuse=may_reuse))
            self._note_call(step)

    def _claim(self, step: Step, match: Match) -> tuple[bytes, Entry | None]:
        """Give a step the record that was chosen for it, from whichever scope."""
        key, entry = os.urandom(16) if match.old is None else match.old.first.step, None
        if match.old is not None:
            entry = copy(match.old) if match.choice == "replay" else Entry(match.old.first)
        elif not match.is_recorded:
            entry = Entry(Record(0, records.STARTED, key, step.scope.key, 0))
        if not match.is_recorded:
            step.leave_unrecorded()
        elif entry is not None:
            step.scope.claims.retire([key])
            self._attempt.journal.scopes.setdefault(step.scope.key, {})[key] = entry
        return key, entry

    def _follow(self, step: Step, match: Match) -> None:
        old, reason = match.old, match.reason
        self._steps.setdefault(step.key, step)
        if match.choice == "rerun":
            self._prepare(step, "rerun")
        elif old is None or step.entry is None:
            self._diverge(step, reason, match.call)
        elif old.last is None:  # It was in flight when the old run left it behind.
            step.entry.apply(_remark(step, records.CANCELLED))
        elif old.cancel is None and (inner := self._named_inside(old)):
            reason = f"{inner} was called inside it, and cannot run alone. Name both in rerun=."
            self._diverge(step, reason, match.call)

    def _note_call(self, step: Step) -> None:
        key, entry = step.key, step.entry
        old = self.old.scopes.get(step.scope.key, {}).get(key)
        is_repeat, self._steps[key] = key in self._steps, step  # As when its caller is retried.
        if is_repeat and key in self._anew:
            if old is not None and old.end is not None and (entry is None or entry.last is None):
                step.keep_place(old.end.seq)
            self._prepare(step, "rerun" if self.names.has_call(step.spec) else "enter")
            return
        if old is not None and old.last is not None:
            self._time = max(self._time, old.last.at + (old.last.took or 0))
        if step.spec.on_mismatch not in (None, "run"):
            step.replace_spec(replace(step.spec, on_mismatch="run"))
        choice = self._choose(step, old)
        if choice in ("enter", "rerun"):
            self._anew[key] = old or next(iter(self._similar(step)), None)
            self._prepare(step, choice)
            if entry is not None and not step.spec.is_branch:
                step.keep_place(entry.end.seq if entry.end else 0)
                tries = entry.tries if choice == "enter" else 0
                entry.apply(_remark(step, records.UNFINISHED))
                entry.apply(_remark(step, records.RETRIED)._replace(tries=tries))
        elif choice == "diverge" or old is None or entry is None:
            self._diverge(step, self._why_new(step, old))
        elif old.last is None:  # It was in flight when the old run left it behind.
            entry.apply(_remark(step, records.CANCELLED))
        elif old.cancel is None and (inner := self._named_inside(old)):
            advice = "Name that in rerun= too." if step.spec.tag != BUILT_IN else ""
            self._diverge(step, f"{inner} was called inside it, and cannot run alone. {advice}")
        elif entry.last is None:  # The try of its caller has failed, and taken its ending back.
            entry.apply(old.last)

    def _choose(self, step: Step, old: Entry | None) -> Choice:
        spec = step.spec
        if spec.is_branch:
            return "enter"
        if old is not None and (old.last is None or old.cancel is not None):
            return "replay"  # Who lost a race, or ran out of time, is history.
        if spec.tag == FLOW or spec.name == UNDO:
            return "replay" if old is not None and "cached" in detail_of(old.end) else "enter"
        if self.names.has_call(spec) or spec.fn in self.also_named:
            return "rerun"
        if old is None and spec.tag == BUILT_IN and not (spec.has_effects or is_positional(spec)):
            return "enter"
        # With on_mismatch="reuse", it may have claimed the record of another call.
        is_other = old is not None and step.call is not None and old.digest != step.call.digest
        return "diverge" if is_other and old is not None and old.alias is None else "replay"

    def _prepare(self, step: Step, choice: Choice) -> None:
        spec = replace(step.spec, around=(self._note_scope, *step.spec.around), at_most_once=False)
        if choice == "enter":
            spec = replace(spec, retries=())
        if spec.width is not None:  # In the workers of an executor, nothing would bar its writes.
            spec = replace(spec, body=call_function, width=None)
        if spec.name == BUILT_IN + "now":
            spec = replace(spec, fn=partial(to_datetime, self._time))
        elif spec.name == BUILT_IN + "patched":  # The edit is what is being tried.
            spec = replace(spec, fn=lambda name, is_new: True)
        step.replace_spec(spec)

    async def _note_scope(self, scope: Scope, proceed: Proceed) -> Ending:
        self._scopes[scope.key] = scope
        self.functions.add(getattr(scope.step.spec.fn, "__func__", scope.step.spec.fn))
        ending = await proceed()
        if isinstance(ending.error, Pause) and not scope.abandoned:
            self._first_paused = self._first_paused or scope.step
        return ending

    def _similar(self, step: Step) -> Iterator[Entry]:
        """The old calls of this task that nothing has claimed or been compared with."""
        recorded, left = self.old.scopes.get(step.scope.key, {}), step.scope.local(_Uncompared)
        if similar := step.similar_records():
            if id(similar) not in left:
                left[id(similar)] = iter(list(similar))
            keys = left[id(similar)]
            yield from (recorded[key] for key in keys if key in similar and key in recorded)

    def _why_new(self, step: Step, old: Entry | None) -> str:
        other = old or next(self._similar(step), None)
        if other is None:
            return "The old run did not make this call."
        if step.call is not None and other.digest == step.call.digest:
            return "What it is given has changed, so its record no longer answers it."
        shown = step.call.preview() if step.call else ""
        parts = step.call.differing_parts(other.hints) if step.call else []
        where = f" It differs in {', '.join(parts[:4])}." if shown == other.first.args else ""
        return f"The old run called {other.describe()}.{where if parts else ''}"

    def _named_inside(self, entry: Entry) -> str | None:
        children = self._source.in_children
        for each in (entry, *self.old.under(entry.first.step)):
            if each is not entry and self.names.has_entry(each):
                return each.describe()
            if children and (found := children.get(self.old.step_id(each.first.step))):
                return f"{found}, of a child run,"
        return None

    def _diverge(self, step: Step, reason: str, call: str = "") -> None:
        if self.divergence is None:
            is_reused = step.entry and step.call and step.entry.digest != step.call.digest
            shown = step.call.preview() if step.call and is_reused else None
            call = call or (describe_call(step.spec.name, shown) if shown else step.describe())
            self.divergence = Departure(step.number, call, None, None, reason.strip())
        if not step.is_root:
            if step.entry is not None:
                step.entry.apply(_remark(step, records.UNFINISHED))
            self._attempt.drain()

    def _give_up_on_cancels(self) -> None:
        for step in list(self._steps.values()):
            if step.awaits_cancel:
                step.scope.park(step)

    def _admit(self, step: Step) -> bool:
        """Whether a step that the engine has launched may run."""
        if step.is_root:
            step.keep_records()
            self._prepare(step, "enter")
        elif step.spec.revisit is not None and step.spec.revisit.choice == "rerun":
            return True
        elif step.key not in self._anew:
            if step.entry is not None and step.entry.end is not None:
                why = "It changed its arguments in place, which its record cannot repeat."
            else:
                why = "The old run never had its result."
            self._diverge(step, why)
            return False
        return True


class _Uncompared(dict[int, Iterator[bytes]]):
    """For each group of similar records in a scope, those that no new call stands for yet."""


class _Runner(Runner):
    def __init__(self, revision: Revision, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._admit = revision._admit

    def launch(self, step: Step) -> None:
        if self._admit(step):
            super().launch(step)
        else:
            step.scope.park(step)


def _remark(step: Step, kind: int) -> Record:
    return Record(2**62, kind, step.key, step.scope.key, 0)


def _as_it_ended(stored: Sequence[Record]) -> Iterator[Record]:
    """A journal without what only prepares for another attempt, which the run never had.

    That is the taking back of a failure, and the state of a rollback block that did not start over.
    """
    last_try, last_call = {}, {}
    for record in stored:
        if record.kind in _ENDINGS or record.kind == records.RETRIED:
            last_try[record.step] = record.seq
        if record.name is not None:
            last_call[record.scope] = record.began or record.seq
    for record in stored:
        if record.kind in _TAKINGS_BACK and record.seq > last_try.get(record.step, 0):
            continue
        if record.kind == records.NOTED and '"rollback:' in (record.detail or ""):
            [(name, note)] = detail_of(record).items()
            if name.startswith("rollback:"):
                is_spent = note["state"] == "spent"
                if not is_spent or last_call.get(bytes.fromhex(note["path"][0]), 0) < record.seq:
                    continue
        yield record
