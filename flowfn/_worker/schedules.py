"""Cron schedules: when they tick, and what a tick does."""

from __future__ import annotations

import hashlib
import json
import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime, tzinfo
from datetime import timezone as fixed_zone
from typing import Any

from flowfn._api.flow import BaseFlow
from flowfn._checkpointers.base import Checkpointer
from flowfn._model import clock
from flowfn._model.errors import ThreadConflict, UsageError
from flowfn._model.log import log
from flowfn._model.options import to_thread_id
from flowfn._runs import runs
from flowfn._runs.namesakes import COMMON_NAME
from flowfn._runs.runs import Address, NewRun
from flowfn._savers import due
from flowfn._savers.tables import Tables
from flowfn._worker.zones import RegularZone, to_zone

# A last tick up to this far ahead is waited out, as workers' clocks differ. A later one is a fault.
_LONGEST_LEAD = 3 * 3600.0


class Schedule:
    """Has a `Worker` enqueue `flow(*args, **kwargs)` at each tick, once for all workers.

    Ticks that pass while no worker runs are made up for by one run.

    Args:
        cron: Five fields, such as "30 2 * * mon-fri", or six with the seconds first.
        timezone: The zone that `cron` is read in, such as "Europe/Paris".
        thread_id: Put all runs on this thread, so that none overlap and each gets the last one's
            value as `previous`. A tick then continues a failed run in place of a new one, and is
            skipped if the last run is unfinished otherwise. By default each tick has a new thread.
    """

    def __init__(
        self,
        flow: BaseFlow[..., Any, Any],
        cron: str,
        /,
        *args: Any,
        timezone: str | tzinfo = fixed_zone.utc,
        thread_id: str | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(flow, BaseFlow):
            raise UsageError(f"Schedule takes a function under @entrypoint first, not {flow!r}.")
        self.flow = flow
        self.cron = cron
        self.timezone = zone = to_zone(timezone)
        is_regular = type(zone).__module__ in ("datetime", "zoneinfo")
        self._zone = zone if is_regular else RegularZone(zone)
        self.thread_id = None if thread_id is None else to_thread_id(thread_id)
        self._check_cron()
        self._arguments = args, kwargs
        self._call = flow._program.run_call(flow._receiver, self._arguments)
        digest = flow._program.identify(flow._receiver, self._arguments).digest
        identity = flow.name, cron.split(), str(self.timezone), self.thread_id
        self._key = hashlib.sha256(json.dumps(identity).encode() + digest).hexdigest()

    def __repr__(self) -> str:
        return f"<Schedule of {self.flow.name} at {self.cron!r} in {self.timezone}>"

    def _check_cron(self) -> None:
        from cronsim import CronSimError

        problem = "it never ticks" if isinstance(self.cron, str) else "it is not text"
        try:
            if isinstance(self.cron, str) and self._after(clock.current.now()) < math.inf:
                return
        except CronSimError as error:
            problem = str(error).lower()
        raise UsageError(
            f"{self.cron!r} is no cron expression: {problem}. Give the minute, hour, day, month "
            'and weekday, as in "30 2 * * mon-fri".'
        )

    def _show(self, moment: float) -> str:
        return datetime.fromtimestamp(moment, self.timezone).isoformat()

    def _ticks(self, start: float, *, reverse: bool = False) -> Iterator[float]:
        from cronsim import CronSim

        found = CronSim(self.cron, datetime.fromtimestamp(start, self._zone), reverse=reverse)
        return (tick.timestamp() for tick in found)

    def _after(self, moment: float) -> float:
        # In an hour that the clocks repeat, a later time of day can be an earlier moment.
        return next((tick for tick in self._ticks(moment) if tick > moment), math.inf)

    def _latest(self, since: float, now: float) -> float | None:
        """The last tick after `since` that has come."""
        tick = self._after(since)
        if tick > now:
            return None
        tick = max(tick, next((t for t in self._ticks(now, reverse=True) if t <= now), tick))
        while (following := self._after(tick)) <= now:
            tick = following
        return tick


class Ticker:
    """A schedule at work in one worker. Between ticks it leaves the database alone."""

    def __init__(self, schedule: Schedule, checkpointer: Checkpointer) -> None:
        self.schedule = schedule
        self.checkpointer = checkpointer
        self.next_tick = -math.inf
        self._looked = clock.current.now()
        self._new_run()  # Arguments that cannot be stored are refused now, not at the first tick.

    def _new_run(self) -> NewRun:
        schedule, codec = self.schedule, self.checkpointer._codec
        program = schedule.flow._program
        return program.new_run(codec, schedule._call, schedule._arguments, must_store=True)

    def advance(self) -> None:
        now, schedule = clock.current.now(), self.schedule
        if now < self._looked:  # The clock was set back.
            self._looked, self.next_tick = now, -math.inf
        if now < self.next_tick:
            return
        new = self._new_run()

        async def transaction(tables: Tables) -> list[tuple[int, str]]:
            key, news = await self._key(tables), []
            last = await due.last_tick(tables, key, self._looked)
            if last > clock.current.now() + _LONGEST_LEAD:
                await due.rewind_ticks(tables, key, last, self._looked)
                ahead = f"had got as far as {schedule._show(last)}, so a clock was or is wrong."
                news.append((logging.WARNING, f"{ahead} It goes on by this worker's."))
                last = self._looked
            tick = schedule._latest(last, now)
            if tick is not None and await due.claim_tick(tables, key, tick):
                news.append(await self._fire(tables, new, key, tick))
            return news

        written = self.checkpointer._saver.write(transaction, may_block=True)
        written.block()
        for level, text in written.result():
            log.log(level, "%r %s", schedule, text)
        self._looked, self.next_tick = now, schedule._after(now)

    async def _key(self, tables: Tables) -> str:
        """What its ticks are stored under. Where a flow's name is not enough, its module counts."""
        key, origin = self.schedule._key, self.schedule.flow._program.origin
        # A lone `main` that already has ticks under its name alone goes on with them.
        if origin.namesakes() or (
            origin.name == COMMON_NAME and not await due.has_ticks(tables, key)
        ):
            return hashlib.sha256(f"{key} {origin.module}".encode()).hexdigest()
        return key

    async def _fire(self, tables: Tables, new: NewRun, key: str, tick: float) -> tuple[int, str]:
        """Returns what to log, and at which level."""
        schedule, flow = self.schedule, self.schedule.flow.name
        when = schedule._show(tick)
        thread = schedule.thread_id or f"{flow}-{when}-{key[:8]}"
        address = Address(thread, flow, schedule.flow._program.origin)
        try:
            last = runs.check_flow(address, await tables.lock(address.thread))
        except ThreadConflict as error:
            return logging.ERROR, f"skipped its tick of {when}. {error}"
        if (last and not schedule.thread_id) or await due.was_rewound_from(tables, key, tick):
            return logging.WARNING, f"skipped its tick of {when}: a clock has shown that before."
        if last is None or last.finished:
            labels = {"schedule": schedule.cron, "tick": when}
            await runs.enqueue(tables, address, replace(new, labels=labels))
            return logging.INFO, f"enqueued thread {address.thread!r}."
        if last.status == "failed":
            await runs.wake(tables, last)
            return logging.WARNING, f"continues the failed run of thread {address.thread!r}."
        return logging.WARNING, f"skipped its tick of {when}: the last run is {last.status}."
