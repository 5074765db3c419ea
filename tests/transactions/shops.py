"""A database with a table of notes, on each driver. A test's body is written once, as async."""

import sqlite3
from contextlib import AsyncExitStack, asynccontextmanager, closing
from functools import wraps
from uuid import uuid4

import aiosqlite
import psycopg
import sqlalchemy as sa
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool, ConnectionPool
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import sessionmaker

from flowfn import PostgresSaver, SqliteSaver, current_transaction, task
from flowfn._concurrency.signal import run_now
from flowfn._transactions.links import done

KINDS = [
    "sqlite-raw",
    "sqlite-raw-async",
    "sqlite-engine",
    "sqlite-session-async",
    "postgres-raw",
    "postgres-raw-async",
    "postgres-session-psycopg2",
    "postgres-engine-async-asyncpg",
]
AUTOCOMMIT = [
    "sqlite-session-autocommit",
    "sqlite-engine-async-autocommit",
    "postgres-raw-autocommit",
    "postgres-engine-autocommit",
    "postgres-session-async-asyncpg-autocommit",
]


async def execute(sql, connection=None):
    connection = connection or current_transaction()
    is_alchemy = type(connection).__module__.startswith("sqlalchemy")
    return await done(connection.execute(sa.text(sql) if is_alchemy else sql))


async def note(text, connection=None):
    await execute(f"INSERT INTO notes VALUES ('{text}')", connection)


class Shop:
    def __init__(self, kind, folder, postgres, schema):
        self.words = set(kind.split("-"))
        self.is_async, self.autocommit = "async" in self.words, "autocommit" in self.words
        self.path, self.postgres, self.schema = folder / "shop.db", postgres, schema
        self.url = postgres and f"{postgres.url()}?options=-csearch_path%3D{schema}"

    def sql(self, query):
        if self.postgres:
            with psycopg.connect(self.url, autocommit=True) as connection:
                cursor = connection.execute(query)
                return cursor.fetchall() if cursor.description else None
        with closing(sqlite3.connect(self.path, isolation_level=None, timeout=60)) as connection:
            return connection.execute(query).fetchall()

    def notes(self):
        return sorted(text for (text,) in self.sql("SELECT text FROM notes"))

    def saver(self, schema=None, **options):
        """A checkpointer in this very database."""
        if self.postgres:
            return PostgresSaver(self.postgres.url(schema or self.schema), **options)
        return SqliteSaver(self.path, fsync=False, **options)

    def task(self, **options):
        def decorate(body):
            @wraps(body, assigned=["__name__", "__qualname__"])
            def blocking(*args):
                return run_now(body(*args))

            del blocking.__wrapped__
            return task(transaction=self.db, **options)(body if self.is_async else blocking)

        return decorate

    async def open(self, stack):
        if "raw" not in self.words:
            self.db = self._engine()
            stack.push_async_callback(lambda engine=self.db: done(engine.dispose()))
            if "session" in self.words:
                self.db = (async_sessionmaker if self.is_async else sessionmaker)(self.db)
        elif self.postgres:
            options = {"autocommit": self.autocommit, "row_factory": dict_row}
            make = AsyncConnectionPool if self.is_async else ConnectionPool
            self.db = make(self.url, min_size=1, max_size=4, kwargs=options, open=False)
            await done(self.db.open())
            stack.push_async_callback(lambda pool=self.db: done(pool.close()))
        else:
            self.db = self.path

    def _engine(self):
        options = {"isolation_level": "AUTOCOMMIT"} if self.autocommit else {}
        url = f"sqlite{'+aiosqlite' * self.is_async}:///{self.path}"
        if self.postgres:
            [driver] = self.words & {"asyncpg", "psycopg2"} or ["psycopg"]
            user = self.postgres.url().partition("://")[2].partition("@")[0]
            url = f"postgresql+{driver}://{user}@/postgres?host={self.postgres.folder}"
            options["connect_args"] = (
                {"server_settings": {"search_path": self.schema}}
                if driver == "asyncpg"
                else {"options": f"-csearch_path={self.schema}"}
            )
        return (create_async_engine if self.is_async else sa.create_engine)(url, **options)

    @asynccontextmanager
    async def connect(self):
        """A connection or a session of the application's own, with rows of its own kind."""
        if "session" in self.words:
            connection = self.db()
        elif "engine" in self.words:
            connection = await done(self.db.connect())
        elif self.postgres:
            kind = psycopg.AsyncConnection if self.is_async else psycopg.Connection
            options = {"autocommit": self.autocommit, "row_factory": dict_row}
            connection = await done(kind.connect(self.url, **options))
        else:
            connect = aiosqlite.connect if self.is_async else sqlite3.connect
            level = None if self.autocommit else ""
            connection = await done(connect(self.path, isolation_level=level))
            connection.row_factory, connection.text_factory = lambda *_: "a row", bytes
        try:
            yield connection
        finally:
            await done(connection.close())


@asynccontextmanager
async def open_shop(kind, folder, postgres):
    shop = Shop(kind, folder, postgres, f"shop_{uuid4().hex}")
    async with AsyncExitStack() as stack:
        if postgres:
            postgres.sql(f"CREATE SCHEMA {shop.schema}")
            stack.callback(postgres.sql, f"DROP SCHEMA {shop.schema} CASCADE")
        shop.sql("CREATE TABLE notes (text TEXT)")
        await shop.open(stack)
        yield shop
