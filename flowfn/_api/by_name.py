"""Runs that are started by their flow's name, from a process that lacks the flow's code.

Such a run is stored with JSON for arguments, and `UNREAD` for its call. Whoever first executes it
converts them by the flow's annotations and stores them again. It is then like any other run.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from flowfn._api.parameters import Misfit, Parameter, Parameters
from flowfn._codec.answers.schema import conform
from flowfn._codec.modules import is_same_module
from flowfn._codec.preview import clip, preview
from flowfn._lowlevel import Host
from flowfn._model.errors import InvalidAnswer, SerializationError, ThreadConflict, UsageError
from flowfn._model.options import check_text, to_thread_id
from flowfn._model.policies import IfUnfinished
from flowfn._model.records import Run
from flowfn._runs import receipts, runs
from flowfn._runs.execution import INPUT, Arguments, FlowCall
from flowfn._runs.namesakes import COMMON_NAME
from flowfn._runs.runs import Address, NewRun, Snapshot, Taken
from flowfn._savers.lease import Lease
from flowfn._savers.tables import Tables

if TYPE_CHECKING:
    from flowfn._api.operations import Operations, Records

_LONGEST_NAME = 1000
_LONGEST_PREVIEW = 120


def _digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class NamedCall:
    """A request to start a run. Its arguments are JSON values."""

    flow: str
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    module: str | None = None
    key: str | None = None
    """Requests on one thread that share a key start one run."""
    if_unfinished: IfUnfinished | None = None

    def __post_init__(self) -> None:
        for what, name in (("flow", self.flow), ("module", self.module)):
            if name is not None:
                check_text(f"`{what}`", name)
                if len(name) > _LONGEST_NAME:
                    raise UsageError(f"`{what}` takes at most {_LONGEST_NAME:,} characters.")

    @cached_property
    def digest(self) -> str:
        return _digest(self.flow, self.args, self.kwargs)

    def address(self, thread: object = None) -> Address:
        """With no thread, it is a new one, or the one that its key always leads to."""
        if thread is None:
            thread = runs.new_uid()[:12] if self.key is None else _digest(self.flow, self.key)[:20]
        return Address(to_thread_id(thread), self.flow)

    def preview(self) -> str:
        parts = [preview(value) for value in self.args[:_LONGEST_PREVIEW]]
        parts += [f"{name}={preview(value)}" for name, value in self.kwargs.items()]
        return clip(", ".join(parts), _LONGEST_PREVIEW)


class Started(NamedTuple):
    snapshot: Snapshot
    is_new: bool
    """False if the request was a repeat, or was skipped for an unfinished run."""


async def start(host: Host, on: Records, call: NamedCall) -> Started:
    """Queue a run for the workers, unless this very request has done so before."""
    stored = on.checkpointer._codec.dump([list(call.args), dict(call.kwargs)], INPUT)
    notes, turn = json.dumps({"request": call.digest}), on.queueing.from_now()
    new = NewRun(runs.UNREAD, call.preview(), stored, notes, labels=on.labels, turn=turn)
    return await on.write(host, partial(_start, address=on.address, call=call, new=new))


async def _start(tables: Tables, address: Address, call: NamedCall, new: NewRun) -> Started:
    current = runs.check_flow(address, await tables.lock(address.thread))
    receipt = f"flowfn start {_digest(call.key)}"
    if earlier := await _earlier(tables, address.thread, current, call, receipt):
        return Started(await runs.snapshot(tables, earlier), is_new=False)
    new = replace(new, module=_module(call, current))
    snapshot = await runs.enqueue(tables, address, new, call.if_unfinished or "error")
    if call.key is not None:
        await receipts.add(tables, address.thread, receipt, f"{snapshot.run.uid} {call.digest}")
    is_skipped = call.if_unfinished == "skip" and snapshot.run.uid != new.uid
    return Started(snapshot, is_new=not is_skipped)


async def _earlier(
    tables: Tables, thread: str, current: Run | None, call: NamedCall, receipt: str
) -> Run | None:
    """The run that an earlier sending of this request led to."""
    if call.key is None:  # As with run(), the same call as the thread's last is that call.
        last = current and (await tables.last_queued(current) or current)
        is_same = last and json.loads(last.notes or "{}").get("request") == call.digest
        return last if is_same and call.if_unfinished is None else None
    if (note := await receipts.find(tables, thread, receipt)) is None:
        return None
    uid, digest = note.split()
    if digest != call.digest:
        raise ThreadConflict(
            f"This key has started a run on thread {thread!r} with other arguments. "
            "Nothing was started now. Give each new request a key of its own."
        )
    if (run := await tables.run_by_uid(thread, uid)) is None:
        raise ThreadConflict(
            f"This key has started a run on thread {thread!r}, which was pruned since. "
            "To start another, give a new key."
        )
    return run


def _module(call: NamedCall, current: Run | None) -> str | None:
    known = None if current is None else current.module
    if call.flow == COMMON_NAME and not (call.module or known):
        raise UsageError(
            f"Many scripts have a flow named {COMMON_NAME!r}, and any of their workers would take "
            'this run. Say which with "module", as in "nightly" for nightly.py, or give the flow '
            "a name of its own with @entrypoint(name=...)."
        )
    is_other = call.module and known and not is_same_module(call.module, known)
    if call.flow == COMMON_NAME and is_other:
        raise ThreadConflict(
            f"The thread belongs to the flow {call.flow!r} of the module {known}, not to the one "
            f"of {call.module}. Use another thread id."
        )
    return call.module or known


async def prepare(
    host: Host, do: Operations, lease: Lease, taken: Taken, job: FlowCall
) -> tuple[Taken, FlowCall]:
    """Convert and store a run's arguments. If they do not fit, the job fails before its body."""
    try:
        given = do.checkpointer._codec.load(taken.input or b"", INPUT)
    except SerializationError:
        return taken, job  # The attempt meets that error too, and explains it.
    try:
        arguments = _convert(do, *given)
        _, new = do._new_run(arguments, must_store=True)
    except Exception as error:  # A limit's key and a class's checks are the user's code.
        return taken, replace(job, on_attempt=partial(_refuse, do, error))
    run = taken.run
    run.call, run.args, run.defaults, run.module = new.call, new.args, new.defaults, new.module
    await do.write(host, lambda tables: tables.set_call(run, lease.token, new.input))
    return taken._replace(input=new.input), job


def _refuse(do: Operations, error: Exception, _: object) -> NoReturn:
    reason = error if isinstance(error, UsageError | TypeError) else repr(error)
    raise SerializationError(
        f"The arguments do not fit {do.program.spec.label}(). {str(reason).rstrip('.')}. Cancel "
        "this run, and start another."
    ) from (None if isinstance(error, Misfit) else error)


def _convert(do: Operations, args: list[Any], kwargs: dict[str, Any]) -> Arguments:
    parameters = Parameters(do.program.spec.fn, len(do.receiver))
    for name in parameters.injected & kwargs.keys():
        raise Misfit(f"`{name}` is given by flowfn, so leave it out.")
    in_order = tuple(_read(parameters.next_in_order(value), value) for value in args)
    return in_order, {name: _read(parameters.named(name), kwargs[name]) for name in kwargs}


def _read(parameter: Parameter, value: Any) -> Any:
    def read_as(schema: Any) -> Any:
        try:
            return value if schema is None else conform(value, schema)
        except InvalidAnswer as refusal:
            raise Misfit(re.sub("^answer", lambda _: parameter.label, str(refusal))) from None

    return parameter.read(value, read_as)
