"""The least that a durable task can do: one pickled row and one synced commit.

It matches rows to calls by position, runs one task at a time, and records nothing about runs.
"""

import inspect
import pickle
import sqlite3
from contextlib import asynccontextmanager, closing, contextmanager
from dataclasses import dataclass
from typing import Any

from benchmarks.engines import PRAGMAS

IMPORT = "pickle, sqlite3"
TABLE = "CREATE TABLE IF NOT EXISTS steps (thread, place, value)"  # An index would slow it.


@dataclass
class Command:
    resume: Any


class Paused(Exception):
    pass


class Done:
    def __init__(self, value):
        self.value = value

    def result(self):
        return self.value


class Journal:
    current: "Journal"

    def __init__(self, connection, thread, command):
        self.connection, self.thread, self.command = connection, thread, command
        self.place = 0
        query = "SELECT value FROM steps WHERE thread = ? ORDER BY place"
        self.rows = connection.execute(query, [thread]).fetchall() if command else []

    def has_next(self):
        return self.place < len(self.rows)

    def load(self):
        self.place += 1
        return pickle.loads(self.rows[self.place - 1][0])

    def store(self, value):
        self.place += 1
        row = self.thread, self.place, pickle.dumps(value)
        self.connection.execute("INSERT INTO steps VALUES (?, ?, ?)", row)
        return value


def task(fn):
    def call(argument):
        journal = Journal.current
        return Done(journal.load() if journal.has_next() else journal.store(fn(argument)))

    async def acall(argument):
        journal = Journal.current
        return journal.load() if journal.has_next() else journal.store(await fn(argument))

    return acall if inspect.iscoroutinefunction(fn) else call


def interrupt(question):
    journal = Journal.current
    if journal.command is None:
        raise Paused(question)
    return journal.store(journal.command.resume)


class Flow:
    def __init__(self, fn, connection):
        self.fn, self.connection, self.inputs = fn, connection, {}

    def invoke(self, given, config, durability):
        thread = config["configurable"]["thread_id"]
        command = given if isinstance(given, Command) else None
        Journal.current = Journal(self.connection, thread, command)
        try:
            return self.fn(self.inputs.setdefault(thread, given))
        except Paused as pause:
            return {"__interrupt__": pause.args}

    ainvoke = invoke  # An async flow's coroutine is passed on for the caller to await.


def entrypoint(checkpointer):
    return lambda fn: Flow(fn, checkpointer)


MessagesState = dict


class StateGraph:
    """One node, which may repeat. Each update is a row, and the state stays in memory."""

    def __init__(self, schema):
        self.states, self.route = {}, lambda state: "__end__"

    def add_node(self, name, node):
        self.node = node

    def set_entry_point(self, name):
        pass

    def add_conditional_edges(self, name, route):
        self.route = route

    def compile(self, checkpointer):
        self.connection = checkpointer
        return self

    def invoke(self, given, config, durability):
        thread = config["configurable"]["thread_id"]
        journal, state = Journal(self.connection, thread, None), self.states.setdefault(thread, {})

        def apply(update):
            for key, value in journal.store(update).items():
                state[key] = state.get(key, []) + value if key == "messages" else value

        apply(given)
        apply(self.node(state))
        while self.route(state) != "__end__":
            apply(self.node(state))
        return state


@contextmanager
def saver(path):
    with closing(sqlite3.connect(path or ":memory:", isolation_level=None)) as connection:
        connection.executescript(PRAGMAS + TABLE)
        yield connection


@asynccontextmanager
async def asaver(path):
    with saver(path) as connection:
        yield connection
