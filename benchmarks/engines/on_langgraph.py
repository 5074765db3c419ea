"""LangGraph's Functional API, with its own savers."""

import sqlite3
from contextlib import asynccontextmanager, closing, contextmanager

import aiosqlite
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.func import entrypoint, task
from langgraph.graph import MessagesState, StateGraph
from langgraph.types import Command, interrupt

from benchmarks.engines import PRAGMAS

__all__ = [
    "Command",
    "MessagesState",
    "StateGraph",
    "asaver",
    "entrypoint",
    "interrupt",
    "saver",
    "task",
]

IMPORT = "langgraph.func"
SERIALIZER = JsonPlusSerializer(pickle_fallback=True)  # Its default refuses a data frame.


@contextmanager
def saver(path):
    if path is None:
        yield InMemorySaver()
        return
    with closing(sqlite3.connect(path, check_same_thread=False)) as connection:
        connection.executescript(PRAGMAS)
        yield SqliteSaver(connection, serde=SERIALIZER)


@asynccontextmanager
async def asaver(path):
    if path is None:
        yield InMemorySaver()
        return
    async with aiosqlite.connect(path) as connection:
        await connection.executescript(PRAGMAS)
        yield AsyncSqliteSaver(connection)
