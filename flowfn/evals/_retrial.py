"""One run of a backtest: read it, replay it, and say how it differs."""

from __future__ import annotations

from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from flowfn._api.flow import AnyFlow
from flowfn._api.parameters import Misfit
from flowfn._checking.runs import may_need_context
from flowfn._codec.preview import preview_error
from flowfn._lowlevel import Ending, Host, Pause, describe_call
from flowfn._lowlevel.dry_run import refusing_writes
from flowfn._lowlevel.revision import Departure, Revision, Source
from flowfn._model import records
from flowfn._model.errors import SerializationError
from flowfn._model.policies import Final
from flowfn._model.records import Record, Run
from flowfn._runs import scratch
from flowfn._runs.execution import INPUT, RESULT, Arguments, FlowCall
from flowfn._savers.tables import Tables
from flowfn.evals._rerun import Rerun
from flowfn.evals._results import ABSENT, Difference, Result, Status
from flowfn.evals._sameness import is_same
from flowfn.evals._scoring import Scorers
from flowfn.evals._steps import steps_in
from flowfn.evals._takes import Takes


@dataclass(frozen=True)
class ContinuedAsNew:
    """Stands for the output of a run that ended by `continue_as_new`."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _Stored(NamedTuple):
    source: Source
    result: records.Result | None
    next_input: bytes | None


class _UncheckedError(Exception):
    """Says why a backtest cannot tell what would have become of a run."""


@dataclass(frozen=True)
class Retrial:
    """What all the runs of one backtest share."""

    host: Host
    flow: AnyFlow
    job: FlowCall
    names: Rerun
    scorers: Scorers

    @property
    def _codec(self) -> Any:
        return self.flow._storage()._codec

    @cached_property
    def _takes(self) -> Takes:
        return Takes(self.flow)

    async def of(self, run: Run) -> Result:
        result = Result(run.uid, "unchecked", thread_id=run.thread, run_id=run.uid)
        stored = await self.host.read(self.flow._storage()._saver, partial(self._read, run))
        try:
            old = self._old_ending(stored)
            if old.error is None:
                result = replace(result, expected=_value(old.value))
            else:
                result = replace(result, expected_error=preview_error(old.error))
            result = replace(result, inputs=self._inputs(stored.source))
            source = stored.source
            with closing(Revision(self.host, self._codec, source, self.job, self.names)) as new:
                try:
                    return await self._judge(new, old, result, source)
                finally:
                    if new.scratch is not None:
                        scratch.remove([new.scratch])
        except (_UncheckedError, SerializationError) as error:
            return replace(result, error=str(error))

    # Reading

    async def _read(self, run: Run, tables: Tables) -> _Stored:
        journal = await tables.records(run.id)
        given = journal.pop(0).value if journal and journal[0].seq == 0 else None
        before = None if run.parent is None else await tables.result(run.parent)
        previous = None if before is None else before.saved or before.value
        following = await tables.continuation_of(run) if run.was_continued else None
        in_children = {}
        for wait in await tables.waits(run.id) if run.has_children and self.names else ():
            if wait.kind == "child" and (call := await self._named_in_family(tables, wait.id)):
                in_children[wait.id] = call
        # A failed run may have been resumed since it was listed.
        now = run if run.status == "done" else await tables.run(run.id)
        is_current = now is not None and (now.status, now.updated) == (run.status, run.updated)
        return _Stored(
            Source(run, given, previous, journal, in_children),
            await tables.result(run.id) if is_current else None,
            None if following is None else await tables.input(following.id),
        )

    async def _named_in_family(self, tables: Tables, thread: str) -> str | None:
        threads = [thread]
        while threads:
            if not (runs := await tables.runs(threads.pop())):
                return "What may be a named task, in records that are deleted"
            for run in runs:
                if self.names.has_record(run.flow):
                    return describe_call(run.flow, run.args)
                for record in await tables.records(run.id, after=0, values=False):
                    if record.name and self.names.has_record(record.name):
                        return describe_call(record.name, record.args or "")
                waits = await tables.waits(run.id) if run.has_children else ()
                threads += [wait.id for wait in waits if wait.kind == "child"]
        return None

    def _old_ending(self, stored: _Stored) -> Ending:
        if stored.next_input is not None:
            args, kwargs = self._codec.load(stored.next_input, INPUT)
            return Ending(ContinuedAsNew(tuple(args), kwargs))
        if (result := stored.result) is None:
            raise _UncheckedError("What it ended with is no longer stored.")
        if stored.source.run.status == "failed":
            return Ending(error=self._codec.load_error(result.value, RESULT))
        value = self._codec.load(result.value, RESULT)
        if result.saved is None:
            return Ending(value)
        return Ending(Final(value=value, save=self._codec.load(result.saved, RESULT)))

    def _arguments(self, source: Source) -> Arguments:
        if source.input is None:
            raise _UncheckedError("Its arguments are not stored.")
        args, kwargs = self._codec.load(source.input, INPUT)
        return tuple(args), kwargs

    def _inputs(self, source: Source) -> Any:
        """As a case has them."""
        arguments = self._arguments(source)
        try:
            return self._takes.inputs_of(*arguments)
        except Misfit:  # The replay then fails, as a call with them would.
            return arguments[0] if not arguments[1] else arguments

    # Judging

    async def _judge(self, new: Revision, old: Ending, result: Result, source: Source) -> Result:
        if source.run.scratch is not None:
            raise _UncheckedError("It used scratch_dir(), whose files a backtest cannot have.")
        has_memory = self._takes.is_state or "previous" in self.flow._program._injectable
        if has_memory and source.run.parent is not None and source.previous is None:
            raise _UncheckedError("The run that it went on from is no longer stored.")
        new.old_value = old.value
        ending = await new.replay(self._arguments(source))
        if new.attempt.is_draining and isinstance(ending.error, SerializationError):
            raise ending.error
        difference = self._first_difference(new)
        result = replace(result, first_difference=difference)
        if (stop := new.divergence) is not None:
            return replace(result, status="diverged", error=f"{stop.call}: {stop.reason}")
        if isinstance(ending.error, Pause) and new.next_arguments is not None:
            ending = Ending(ContinuedAsNew(*new.next_arguments))
        try:
            is_as_before = self._ends_alike(old, ending)
        except SerializationError as error:
            ending, is_as_before = Ending(error=error), False
        status: Status = "same" if is_as_before and difference is None else "changed"
        if ending.error is not None:
            status = status if is_as_before else "failed"
            result = replace(result, error=preview_error(ending.error))
        else:
            result = replace(result, output=_value(ending.value))
        if not is_as_before and difference is None and old.error is None is ending.error:
            result = replace(result, first_difference=_saved_difference(old.value, ending.value))
        if why := self._why_unsure(new, status, ending):
            return replace(result, status="unchecked", error=why)
        result = replace(result, status=status)
        return await self._scored(result, new, source) if ending.error is None else result

    def _why_unsure(self, new: Revision, status: Status, ending: Ending) -> str | None:
        if status == "same" and new.unknowns:
            return f"It ends as it did, but its records do not say {new.unknowns[0]}."
        if status == "same":
            return next(map(str, new.new_doubts()), None)
        is_lacking = isinstance(ending.error, AttributeError | TypeError | KeyError)
        if status == "failed" and is_lacking and self.job.settings.resources.context is None:
            has_own = self.flow._options.get("context") is not None
            if not has_own and any(map(may_need_context, new.functions)):
                return (
                    f"It raises {preview_error(ending.error or Exception())}. It may need its "
                    "caller's context or config, which no run stores. Pass context=."
                )
        return None

    def _ends_alike(self, old: Ending, new: Ending) -> bool:
        """The new ending is compared as it would have been stored."""
        codec = self._codec
        if new.error is not None:
            return is_same(old.error, codec.load_error(codec.dump_error(new.error)))
        stored = codec.load(codec.dump(_parts(new.value)))
        is_alike = isinstance(old.value, ContinuedAsNew) == isinstance(new.value, ContinuedAsNew)
        return old.error is None and is_alike and is_same(_parts(old.value), stored)

    def _first_difference(self, new: Revision) -> Difference | None:
        for each in sorted(new.departures(), key=lambda each: each.order):
            if each.results is not None:
                return Difference(each.call, reason=each.reason, **each.results)
            if reason := each.reason or self._how_it_differs(each):
                reason = "" if reason is _BY_ENDING else reason
                return Difference(each.call, self._shown(each.old), self._shown(each.new), reason)
        return None

    def _how_it_differs(self, step: Departure) -> str | None:
        old, new = step.old, step.new
        if old is None or new is None or old.kind != new.kind:
            return _BY_ENDING
        if old.value != new.value and not is_same(self._loaded(old), self._loaded(new)):
            return _BY_ENDING
        is_alike = old.changes == new.changes or new.kind == records.FAILED
        return None if is_alike else "It changes its arguments in another way."

    def _loaded(self, record: Record) -> Any:
        load = self._codec.load_error if record.kind == records.FAILED else self._codec.load
        return None if record.value is None else load(record.value, record.step)

    def _shown(self, record: Record | None) -> Any:
        if record is None:
            return ABSENT
        value = self._loaded(record)
        return preview_error(value) if record.kind == records.FAILED else value

    async def _scored(self, result: Result, new: Revision, source: Source) -> Result:
        if not self.scorers:
            return result
        with refusing_writes():
            scores, errors = await self.scorers.score(
                self.host,
                inputs=result.inputs,
                output=result.output,
                expected=result.expected,
                metadata=source.run.labels,
                steps=lambda: steps_in(new.journal(), self._codec),
            )
        return replace(result, scores=scores, score_errors=errors)


_BY_ENDING = "Its result differs."


def _value(returned: Any) -> Any:
    return returned.value if isinstance(returned, Final) else returned


def _parts(returned: Any) -> list[Any]:
    """What a run leaves: its value and the next run's `previous`, or the next run's arguments."""
    if isinstance(returned, ContinuedAsNew):
        return [list(returned.args), returned.kwargs]
    return [returned.value, returned.save] if isinstance(returned, Final) else [returned] * 2


def _saved_difference(old: Any, new: Any) -> Difference | None:
    """What shows that a run has changed, if its output does not."""
    if not is_same(_value(old), _value(new)):
        return None
    return Difference("previous", _parts(old)[1], _parts(new)[1], "It saves another value.")
