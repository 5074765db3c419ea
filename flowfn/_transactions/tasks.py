"""`@task(transaction=...)`: a step whose writes and whose result are committed together.

The journal first learns that the step may commit. The transaction then claims the step's row, runs
the body, adds the result and commits. Whenever the end of a commit is unknown, after a crash, a
lost reply or a timeout, that row decides. So the flow never sees a failure of writes that stand.
"""

from __future__ import annotations

import os
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from flowfn._concurrency.signal import Signal, run_now
from flowfn._lowlevel import (
    Ending,
    Pause,
    Proceed,
    RunningStep,
    Spec,
    as_body,
    as_wrapper,
    only_replaying,
    running_step,
)
from flowfn._lowlevel.effects import Effect
from flowfn._model.errors import SerializationError, StorageError, UsageError
from flowfn._model.typevars import T
from flowfn._savers.saver import Saver
from flowfn._transactions import ledger
from flowfn._transactions.databases import Database, Open, to_database
from flowfn._transactions.ledger import Committed, Row
from flowfn._transactions.links import code_of, done, is_from

_NOT_WITH = {
    "at_most_once": "which is for effects whose fate a crash leaves unknown. Drop that",
    "cache_policy": "as a cached result would come without the writes. Cache another task",
    "executor": "whose workers cannot share the transaction. Move that work into another task",
}
_NO_STEPS = (
    "which has transaction=, so it can neither pause nor call steps: they would be recorded even "
    "if it rolled back. Make the call in the flow, and pass on its result. To run another task's "
    "body in this transaction, call its .fn"
)
_WAS_ENDED = "3B001", "25P01", "no such savepoint"
_WAS_ABORTED = "25P02"
_LOOK_MS, _BETWEEN_LOOKS = 1000, 0.1


def with_transaction(spec: Spec, given: object, options: Mapping[str, object]) -> Spec:
    database = to_database(given, is_async=spec.is_async)
    if database.is_async != spec.is_async:
        kinds = ("async", "sync") if spec.is_async else ("sync", "async")
        raise UsageError(
            f"{spec.label}() is {kinds[0]}, but the {type(given).__name__} of its transaction= is "
            f"{kinds[1]}. Make both sync, or both async."
        )
    for option, why in _NOT_WITH.items():
        if options.get(option):
            raise UsageError(f"{spec.label}() cannot have both transaction= and {option}=, {why}.")
    wrapper = as_wrapper(lambda step, proceed: step.local(_Try).see_through(database, proceed))
    body = as_body(lambda step: step.local(_Try).run())
    return replace(spec, body=body, around=(*spec.around, wrapper))


def current_transaction() -> Any:
    """The connection or session of the task that this code is in, which has `transaction=`.

    flowfn commits it when the task returns, and rolls it back when the task raises.
    """
    step = running_step()
    opened = None if step is None else step.local(_Try).opened
    if opened is None:
        raise UsageError(
            "current_transaction() was called outside the body of a task that has transaction=. "
            "Write @task(transaction=db), with an engine, a sessionmaker, a pool or a SQLite path."
        )
    return opened.given


class _Try:
    """One try of such a step. After a timeout, a sync body goes on with it on another thread."""

    def __init__(self, step: RunningStep) -> None:
        self._step = step
        self.opened: Open | None = None  # While the body runs.
        self._found: Committed | None = None
        self._committing: Ending | None = None

    async def see_through(self, database: Database, proceed: Proceed) -> Ending:
        """Give the ending that agrees with the database. No timeout covers finding that out."""
        if only_replaying.get():  # A backtest commits nothing, even for a task that it names.
            return Ending(error=Pause())
        step = self._step
        self._database, self._effect = database, Effect(step)
        self._row = Row(step.id, step.attempt.thread_id, step.attempt.run_id)
        ending = await self._look_up() if self._effect.may_have_happened else None
        if ending is None:
            ending = await proceed()
            if self._found is not None:
                ending = self._ending_of(self._found)
            elif self._committing is not None and ending.error is not None:
                ending = await self._look_up() or ending
        if not isinstance(ending.error, Pause):
            self._effect.note_known()
        return ending

    async def _look_up(self) -> Ending | None:
        """None if the step has not committed. This waits for a transaction that yet may."""

        async def look() -> Committed | None:
            async with ledger.claimed(self._database, self._row, longest_wait_ms=_LOOK_MS) as found:
                return found if isinstance(found, Committed) else None

        give_up = time.monotonic() + ledger.PATIENCE
        while self._effect.is_wanted:
            try:
                found = await self._in_turn(look)
                return None if found is None else self._ending_of(found)
            except Exception as fault:
                is_hopeless = isinstance(fault, StorageError | UsageError)
                if is_hopeless or time.monotonic() > give_up:
                    return self._effect.halt(self._in_doubt(fault))
            await self._step.host.wait(Signal(), _BETWEEN_LOOKS)
        return Ending(error=Pause())

    def _in_doubt(self, fault: Exception) -> StorageError:
        error = StorageError(
            f"{self._step.about()} may have committed, and its database does not tell: {fault}. "
            "The run is unharmed. Once the cause is gone, run or resume the thread again."
        )
        error.__cause__ = fault
        return error

    def _ending_of(self, found: Committed) -> Ending:
        if found.sealed is not None:
            return self._committing or self._effect.restore(found.sealed)
        return Ending(
            error=UsageError(
                f"{self._step.about()} once sent a COMMIT of its own, so only a part of its writes "
                "may stand, and it is not run again. Remove that COMMIT, put the data right, and "
                f"call redo({self._step.id!r})."
            )
        )

    async def run(self) -> Ending:
        work = partial(self._in_turn, self._transact)
        ended, error = await self._step.run(work if self._database.is_async else _blocking(work))
        return ended if error is None else Ending(error=error)

    async def _in_turn(self, work: Callable[[], Awaitable[T]]) -> T:
        if (file := self._database.file) is None:
            return await work()
        from flowfn._transactions.sharing import on_own_loop, queues

        async with queues.turn(file, self._step.host):
            is_apart = self._database.is_async and self._locks_out(self._effect.saver)
            return await (on_own_loop(work) if is_apart else work())

    def _locks_out(self, saver: Saver | None) -> bool:
        path = getattr(saver, "path", None)
        return path is not None and os.path.realpath(path) == self._database.file

    async def _transact(self) -> Ending:
        step, effect, host = self._step, self._effect, ledger.host_for(self._database)
        await host.wait(effect.announce())
        while step.is_going_on:
            async with ledger.claimed(self._database, self._row) as claim:
                if isinstance(claim, Committed):
                    self._found = claim
                    return Ending()
                # A successor that comes later waits for this row. One that came before may have
                # seen the step fail, and gone on.
                if step.is_going_on and not effect.may_have_successor:
                    return await self._run_body(claim)
            if effect.may_have_successor:
                await host.wait(effect.renew_lease())
        raise Pause

    async def _run_body(self, opened: Open) -> Ending:
        step = self._step
        self._effect.begin_body(_NO_STEPS, self._check_write)
        self.opened, opened.may_commit = opened, False
        try:
            ending = await self._call()
        finally:
            self.opened = None
        if opened.has_refused_commit or _is_psycopgs_refusal(ending.error):
            raise self._has_ended_it() from ending.error
        if ending.error is not None:
            return ending
        await self._complete(opened, ending.value)
        # In this order, a timeout either stops the commit or knows that it may happen.
        self._committing = ending
        if not step.is_going_on:
            raise Pause
        opened.may_commit = True
        await opened.commit()
        return ending

    async def _call(self) -> Ending:
        step = self._step
        if not step.spec.is_async:
            return step.run_here()
        try:
            return Ending(await step.spec.fn(*step.args, **step.kwargs))
        except Exception as error:
            return Ending(error=error)

    async def _complete(self, opened: Open, result: Any) -> None:
        about = self._step.about
        try:
            await done(opened.flush())  # So that the rows in the result have their keys.
            await ledger.complete(opened.link, self._row, self._effect.seal(result))
        except SerializationError as error:
            raise SerializationError(
                f"{about()} was rolled back, as its result cannot be stored: {error}. Return plain "
                "data."
            ) from None
        except Exception as fault:
            if code_of(fault).startswith(_WAS_ENDED):
                raise self._has_ended_it() from None
            if code_of(fault) == _WAS_ABORTED:
                raise UsageError(
                    f"{about()} was rolled back: it caught an error of the database's, after which "
                    "PostgreSQL commits nothing. Let that error pass, or put the statement into a "
                    "savepoint: psycopg's transaction(), or SQLAlchemy's begin_nested()."
                ) from None
            raise

    def _has_ended_it(self) -> UsageError:
        return UsageError(
            f"{self._step.about()} committed or rolled back its own transaction, or tried to. "
            "Leave that to flowfn, which commits when the task returns and rolls back when it "
            "raises. To undo a part, use a savepoint."
        )

    def _check_write(self, saver: Saver) -> None:
        if self.opened is not None and self._locks_out(saver):
            raise UsageError(
                f"{self._step.about()} has the file {self._database.file!r} locked, so this write "
                "to it would wait for good. Open the thread with connection=current_transaction(), "
                "or make the write in another task."
            )


def _is_psycopgs_refusal(error: BaseException | None) -> bool:
    return is_from("psycopg", error, "ProgrammingError") and "Transaction context" in str(error)


def _blocking(work: Callable[[], Coroutine[Any, Any, T]]) -> Callable[[], T]:
    return lambda: run_now(work())
