"""Go on from a checkpoint. Each way adds a run to the thread, so nothing is overwritten."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from flowfn._adapter.inputs import answers_in, is_command
from flowfn._adapter.request import Config, Request
from flowfn._adapter.state import checkpoints
from flowfn._adapter.state.checkpoints import Checkpoint, Supplier, find
from flowfn._adapter.state.configs import Origin, configurable, notes_of, wanted_checkpoint
from flowfn._api.operations import Operations
from flowfn._codec.preview import preview
from flowfn._lowlevel import Host
from flowfn._model.errors import InterruptClosed, SerializationError, UsageError
from flowfn._model.policies import Final
from flowfn._model.records import Result, Run
from flowfn._model.structs import struct
from flowfn._runs import answers, history, runs
from flowfn._runs.answers import Answer
from flowfn._runs.execution import RESULT, Arguments, result_of
from flowfn._runs.runs import NewRun
from flowfn._savers.tables import Tables


async def branch_at_checkpoint(
    host: Host,
    operations: Operations,
    request: Request,
    supply: Supplier,
    to_arguments: Callable[[Any], Arguments],
) -> Any:
    """Make the thread's current run the branch from the config's checkpoint.

    Returns the input that is still to be given: None once the branch has taken it.
    """
    config, input = request.config, request.input
    given = answers_in(input) if is_command(input) else []
    new = run_with(operations, to_arguments(input)) if request.has_new_input else None

    async def transaction(tables: Tables) -> Any:
        current = await runs.lock_existing(tables, operations.address)
        branch = await Branch.at(tables, operations, config, supply, current)
        assert branch.base is not None
        is_newest = branch.base.id == (await supply(tables, operations, current))[-1].id
        is_edit = branch.base.source in ("update", "fork")
        if is_newest and (new or is_command(input) or is_edit):
            return input
        if new is not None:
            await leave_to_caller(tables, operations, await branch.add(new, "input"))
        elif given:
            await branch.answer(branch.base, given)
        else:
            await branch.replay(branch.base)
        return None

    return await operations.write(host, transaction)


async def update(
    host: Host, operations: Operations, config: Config, values: Any, supply: Supplier
) -> Run:
    """Add a run that is done, as if the flow had returned `values`."""
    codec, is_final = operations.checkpointer._codec, isinstance(values, Final)
    value = values.value if is_final else values
    try:
        saved = codec.dump(values.save, RESULT) if is_final else None
        result = result_of(codec, value, saved)
    except SerializationError as error:
        raise SerializationError(f"update_state() changed nothing: {error}.") from error
    summary = preview(value)

    async def transaction(tables: Tables) -> Run:
        current = runs.check_flow(operations.address, await tables.lock(operations.address.thread))
        branch = await Branch.at(tables, operations, config, supply, current)
        return await branch.add_done("update", result, summary)

    return await operations.write(host, transaction)


@struct(frozen=False)
class Branch:
    """Adds the runs that follow one checkpoint, its `base`, within a transaction."""

    tables: Tables
    do: Operations
    config: Config
    base: Checkpoint | None

    @classmethod
    async def at(
        cls, tables: Tables, do: Operations, config: Config, supply: Supplier, current: Run | None
    ) -> Branch:
        wanted, settings = wanted_checkpoint(config), configurable(config)
        if settings.get("checkpoint_ns"):
            raise UsageError(
                "An inner flow is one step of its caller, so it cannot be edited or branched "
                "alone. Pass a config of the outer flow, or use the thread's redo()."
            )
        base = None if current is None else await find(tables, do, supply, current, wanted)
        if base is None and wanted is not None:
            raise UsageError(
                f"Thread {do.address.thread!r} has no checkpoint {wanted!r}. Pass the config of "
                "one from get_state_history()."
            )
        return cls(tables, do, config, base)

    async def add(self, new: NewRun, source: str, position: int = 0) -> Run:
        """Add a run whose checkpoint at `position` follows the base."""
        base, parent, depth = self.base, None, 0
        if base is not None:
            parent = base.run.id if base.cut is None else base.run.parent
            depth = base.step + 2 - position
        origin = Origin(new.uid, source, base.id if base else None, position)
        new = replace(new, notes=notes_of(self.config, origin))
        return await runs.add_branch(self.tables, self.do.address, new, parent, depth)

    async def add_done(self, source: str, result: Result | None, summary: str | None) -> Run:
        new = NewRun(runs.NO_CALL, "", None, module=self.do.program.origin.module)
        run = await self.add(new, source, checkpoints.END)
        await runs.store_done(self.tables, run, result, summary)
        return run

    async def replay(self, base: Checkpoint) -> None:
        tables = self.tables
        if base.cut is None:
            await self.add_done("fork", await tables.result(base.run.id), base.run.summary)
            return
        run = await self.add(await history.again(tables, base.run), "fork")
        await history.branch(tables, base.run, run, base.cut)
        await leave_to_caller(tables, self.do, run)

    async def answer(self, base: Checkpoint, given: list[Answer]) -> None:
        """Answer a checkpoint's questions anew. The steps that led to them are kept."""
        tables, do = self.tables, self.do
        if not base.questions:
            raise InterruptClosed(
                f"Thread {do.address.thread!r} had no interrupt waiting at checkpoint {base.id}, "
                "so this answer was not used. Choose a checkpoint that has `interrupts`."
            )
        run = await self.add(await history.again(tables, base.run), "fork", base.position)
        ids = await history.branch_to_ask(tables, base.run, run, base.questions)
        moved = [each._replace(to=ids.get(each.to or "", each.to)) for each in given]
        await answers.answer(tables, do.address, do.checkpointer._codec, moved)
        await leave_to_caller(tables, do, run)


def run_with(operations: Operations, arguments: Arguments) -> NewRun:
    call = operations.program.run_call(operations.receiver, arguments)
    codec = operations.checkpointer._codec
    return operations.program.new_run(codec, call, arguments, must_store=True)


async def leave_to_caller(tables: Tables, operations: Operations, run: Run) -> None:
    """Keep workers off a run that the caller is about to execute, unless that does not happen."""
    run.due = run.updated + operations.checkpointer._lease_seconds
    await tables.update_run(run)
