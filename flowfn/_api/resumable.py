"""A direct call of a flow under `resumable=True`, on a thread that is named after the call."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from flowfn._api.operations import Operations
from flowfn._codec.annotations import signature
from flowfn._codec.classes import attributes_of
from flowfn._codec.format1.fingerprint import fingerprint
from flowfn._codec.identity.entries import Handle, Ignoring
from flowfn._codec.identity.table import entry_of
from flowfn._hosts.calling import Raised
from flowfn._lowlevel import Host
from flowfn._model.errors import ReplayMismatch, RunPaused
from flowfn._model.outcome import Outcome
from flowfn._model.records import Result, Run
from flowfn._model.tracebacks import add_note, warn_caller, was_told_to_stop
from flowfn._runs import runs
from flowfn._runs.execution import RESULT, Arguments
from flowfn._runs.namesakes import FlowOrigin
from flowfn._savers.lease import is_executing
from flowfn._savers.schema import stored_flows
from flowfn._savers.tables import Tables

_UNFINISHED = "is_current = 1 AND status NOT IN ('done', 'cancelled')"
# So that a call costs the same in a database of any size.
_RUNS_COMPARED = 1000
_RECORD_TYPES = ("Namespace", "SimpleNamespace")


async def call(host: Host, do: Operations, arguments: Arguments) -> Any:
    """Continue the unfinished run of this call, or begin one. `do` is for no thread yet."""
    outcome = await run(host, await address(host, do, arguments), arguments)
    if outcome.status in ("paused", "sleeping"):
        raise RunPaused(_how_to_go_on(do.program.spec.label, outcome), outcome)
    return outcome.value


async def address(host: Host, do: Operations, arguments: Arguments) -> Operations:
    """The operations for this call's thread."""
    origin, saver = do.program.origin, do.checkpointer._saver
    digest = do.program.resumable_call(do.receiver, arguments).digest
    label = origin.name.rpartition("<locals>.")[2][:100]
    stem = f"{label}-{hashlib.sha256(origin.name.encode() + digest).hexdigest()[:16]}"
    found = await host.read(saver, lambda tables: _unfinished_runs(tables, origin, stem))
    own = do.program.run_call(do.receiver, arguments)
    thread = next((run.thread for run in found if own.may_be_of(run)), None)
    outline = _Outline(do.receiver, arguments)
    if thread is None:
        if found:  # Other arguments gave the same name, as when one has moved with its default.
            seen = own.call.digest + (own.defaults or "").encode()
            stem += "-" + hashlib.sha256(seen).hexdigest()[:8]
        thread = f"{stem}@{origin.module}" if origin.module else stem
        if outline.parts and (alike := await host.read(saver, lambda t: outline.alike(t, origin))):
            warn_caller(outline.explain(alike))
    notes = json.dumps({"file": origin.file, "shape": outline.shape, "parts": outline.parts})
    return replace(do, address=do.address._replace(thread=thread), notes=notes)


async def run(host: Host, do: Operations, arguments: Arguments) -> Outcome[Any]:
    try:
        return await do.run(host, arguments, anew=True)
    except Raised as raised:
        if _is_clean_exit(raised.error):
            await do.write(host, lambda tables: _end(tables, do))
        elif isinstance(raised.error, ReplayMismatch):
            add_note(
                raised.error,
                "Under resumable=True, on_mismatch= goes on the task or the flow. To begin this "
                f"call anew, run `flowfn cancel {do.address.thread}`.",
            )
        raise


async def _unfinished_runs(tables: Tables, origin: FlowOrigin, stem: str) -> list[Run]:
    """The runs that are named after this call, under whichever module the flow had then."""
    where = f"thread >= ? AND thread < ? AND {_UNFINISHED}"
    found = await tables.select_runs(where, [stem, stem + "A"])  # "A" follows "@".
    return [run for run in found if origin.began(run)] or [
        r for r in found if _has_moved(origin, r)
    ]


def _has_moved(origin: FlowOrigin, run: Run) -> bool:
    """A file in a folder that does not exist here may well be another machine's script."""
    file = json.loads(run.notes or "{}").get("file")
    return bool(file) and os.path.isdir(os.path.dirname(file)) and not origin.has_rival(run, file)


def _how_to_go_on(name: str, outcome: Outcome[Any]) -> str:
    if outcome.status == "sleeping":
        return f"{name}() sleeps until {outcome.wake_at}. Make the same call then, to continue it."
    command = "answer {} VALUE" if outcome.interrupts else "send {} TOPIC VALUE"
    return (
        f"{name}() waits for {outcome.summary}. Run `flowfn {command.format(outcome.thread_id)}`, "
        f"or reply through {name}.thread({outcome.thread_id!r}). Then make the same call again."
    )


def _is_clean_exit(error: BaseException) -> bool:
    """Whether the script ended itself with status 0, and not because it was told to stop."""
    kind = type(error)
    is_clicks = kind.__name__ == "Exit" and kind.__module__.startswith(("click.", "typer."))
    status = error.code if isinstance(error, SystemExit) else getattr(error, "exit_code", 1)
    if status not in (0, None) or not (is_clicks or isinstance(error, SystemExit)):
        return False
    return not was_told_to_stop(error)


async def _end(tables: Tables, do: Operations) -> None:
    run = await tables.lock(do.address.thread)
    if run is not None and not run.finished and not is_executing(run, await tables.now()):
        await tables.drop_result(run.id)
        await runs.store_done(
            tables, run, Result(do.checkpointer._codec.dump(None, RESULT)), "None"
        )
        await runs.store_finished(tables, run)


class _Outline:
    """A call as it looks: its `shape` leaves out the state of its objects, which `parts` has."""

    def __init__(self, receiver: tuple[Any, ...], arguments: Arguments) -> None:
        self.parts: dict[str, str] = {}
        selves = [self._resolve(each, "", lambda: b"") for each in receiver]
        self.shape = fingerprint((selves, arguments), self._resolve).hex()[:16]

    def _resolve(self, obj: object, type_name: str, state: Callable[[], bytes]) -> bytes:
        entry, name = entry_of(obj), type(obj).__name__
        if isinstance(entry, Handle) or isinstance(obj, type):
            return name.encode()
        if name in _RECORD_TYPES or not isinstance(entry, Ignoring | None):
            return state()
        given, required = {}, _required_parameters(type(obj))
        for attribute, value in attributes_of(obj).items():
            if attribute.lstrip("_") in required and isinstance(value, str | int | PurePath):
                given[attribute] = value  # Job("a.csv") is plainly not Job("b.csv").
            elif entry is None or attribute not in entry.names:
                self.parts[f"{name}.{attribute}"] = fingerprint(value).hex()[:4]
        return fingerprint((name, given))

    def _differing(self, run: Run) -> list[str]:
        parts = json.loads(run.notes or "{}").get("parts", {})
        return [name for name, mark in self.parts.items() if parts.get(name) != mark]

    async def alike(self, tables: Tables, origin: FlowOrigin) -> Run | None:
        """The newest run that has stopped short, and differs from this call only in its parts."""
        recent = "id > (SELECT max(id) FROM flowfn_runs) - ?"
        where = f"{recent} AND {_UNFINISHED} AND flow IN (?, ?) ORDER BY id DESC"
        found = await tables.select_runs(where, [_RUNS_COMPARED, *stored_flows(origin.name)])
        now = await tables.now()
        own = (run for run in found if self.shape in (run.notes or "") and origin.began(run))
        return next((r for r in own if not is_executing(r, now) and self._differing(r)), None)

    def explain(self, run: Run) -> str:
        differing = self._differing(run)
        kind = differing[0].partition(".")[0]
        names = [each.partition(".")[2] for each in differing if each.startswith(kind + ".")]
        return (
            f"Nothing was resumed: {run.flow}() begins a new run. The unfinished one, on thread "
            f"{run.thread!r}, has the same arguments but for {', '.join(differing)}. If that "
            f"should not tell calls apart, write flowfn.identify({kind}, ignore={names}), and runs "
            f"begun after that will resume. `flowfn cancel {run.thread}` ends the old run."
        )


def _required_parameters(cls: type) -> set[str]:
    with suppress(TypeError, ValueError):
        return {p.name for p in signature(cls).parameters.values() if p.default is p.empty}
    return set()
