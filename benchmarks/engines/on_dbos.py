"""DBOS's workflows and steps on its system database, in the workloads' dialect."""

import inspect
import sqlite3
import threading
import time
from contextlib import asynccontextmanager, contextmanager
from functools import wraps

from dbos import DBOS, SetWorkflowID
from sqlalchemy import URL, Pool, event

from benchmarks.engines import PRAGMAS
from benchmarks.engines.floor import Command, Done

__all__ = ["Command", "asaver", "entrypoint", "interrupt", "saver", "task"]

IMPORT = "dbos"
ANSWERS = {}


class Paused(BaseException):
    """Leaves a workflow pending, as a crash would: DBOS replays only on recovery."""


def task(fn):
    step = DBOS.step()(fn)
    if inspect.iscoroutinefunction(fn):
        return step
    return lambda argument: Done(step(argument))


def interrupt(question):
    if DBOS.workflow_id not in ANSWERS:
        raise Paused(question)
    return ANSWERS.pop(DBOS.workflow_id)


class Flow:
    def __init__(self, fn):
        @wraps(fn)
        def watched(given):
            self.began = time.perf_counter()
            try:
                return fn(given)
            finally:
                self.ended.set()

        self.ended = threading.Event()
        self.workflow = DBOS.workflow()(fn if inspect.iscoroutinefunction(fn) else watched)

    def invoke(self, given, config, durability):
        thread = config["configurable"]["thread_id"]
        if isinstance(given, Command):
            return self.resume(thread, given.resume)
        try:
            with SetWorkflowID(thread):
                return self.workflow(given)
        except Paused as pause:
            return {"__interrupt__": pause.args}

    def resume(self, thread, answer):
        ANSWERS[thread] = answer
        self.ended.clear()
        handle = DBOS.resume_workflow(thread)
        queued = time.perf_counter()
        self.ended.wait()  # Polling all the while would slow the replay.
        self.queued_ms = 1000 * max(0, self.began - queued)
        return handle.get_result(polling_interval_sec=0.001)

    async def ainvoke(self, given, config, durability):
        with SetWorkflowID(config["configurable"]["thread_id"]):
            return await self.workflow(given)


def entrypoint(checkpointer):
    return Flow


def set_pragmas(connection, _):
    # Left alone, DBOS uses a rollback journal, which takes four syncs for a commit.
    if isinstance(connection, sqlite3.Connection):
        connection.executescript(PRAGMAS)


def url_of(path):
    is_url = "://" in str(path)
    return path if is_url else URL.create("sqlite", database=str(path)).render_as_string()


@contextmanager
def saver(path):
    url = url_of(path)
    config = {"name": "bench", "application_version": "1", "log_level": "ERROR"}
    event.listen(Pool, "connect", set_pragmas)
    try:
        DBOS(config={**config, "system_database_url": url, "enable_otlp": False})
        DBOS.launch()
        yield None
    finally:
        DBOS.destroy(destroy_registry=True)
        event.remove(Pool, "connect", set_pragmas)


@asynccontextmanager
async def asaver(path):
    with saver(path):
        yield None
