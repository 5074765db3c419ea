"""LangGraph's Functional API, with its own savers."""

import sqlite3
from contextlib import asynccontextmanager, closing, contextmanager

import aiosqlite
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.func import entrypoint, task
from langgraph.types import Command, interrupt

from benchmarks.engines import PRAGMAS

__all__ = ["Command", "asaver", "entrypoint", "interrupt", "saver", "task"]


@contextmanager
def saver(path):
    if path is None:
        yield InMemorySaver()
        return
    with closing(sqlite3.connect(path, check_same_thread=False)) as connection:
        connection.executescript(PRAGMAS)
        yield SqliteSaver(connection)


@asynccontextmanager
async def asaver(path):
    if path is None:
        yield InMemorySaver()
        return
    async with aiosqlite.connect(path) as connection:
        await connection.executescript(PRAGMAS)
        yield AsyncSqliteSaver(connection)
