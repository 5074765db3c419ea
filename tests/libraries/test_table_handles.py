"""Connections, clients, locks and the like, which count by their type and their target."""

import asyncio
import concurrent.futures
import csv
import ftplib
import io
import logging
import multiprocessing
import queue
import shelve
import smtplib
import socket
import sqlite3
import subprocess
import sys
import tarfile
import threading
import urllib.request
import zipfile
from contextlib import ExitStack, closing

import aiohttp
import aiosqlite
import anthropic
import asyncpg
import botocore.session
import click
import httpx
import httpx2
import openai
import psycopg
import psycopg2.pool
import psycopg_pool
import pymongo
import pytest
import redis.asyncio
import requests
import rich.console
import rich.progress
import sqlalchemy as sa
import tqdm
import urllib3
from langchain_core.language_models import FakeListChatModel
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from sqlalchemy import orm
from sqlalchemy.ext import asyncio as sa_asyncio

import flowfn
from flowfn._codec.identity.entries import UnreadableError
from tests.libraries.table_views import is_cacheable, target


def boto_client(host, secret):
    keys = {"aws_access_key_id": secret, "aws_secret_access_key": secret}
    session = botocore.session.get_session()
    return session.create_client("sts", "eu-west-1", endpoint_url=f"http://{host}", **keys)


def engine(host, secret):
    return sa.create_engine(f"postgresql+psycopg://me:{secret}@{host}/shop?password={secret}")


def async_engine(host, secret):
    return sa_asyncio.create_async_engine(f"postgresql+asyncpg://me:{secret}@{host}/shop")


def mongo(host, secret):
    with pymongo.MongoClient(f"mongodb://me:{secret}@{host}", connect=False) as client:
        return client


# None of these connects when it is made.
CLIENTS = {
    "engine": engine,
    "session": lambda *given: orm.Session(engine(*given)),
    "sessionmaker": lambda *given: orm.sessionmaker(engine(*given)),
    "scoped session": lambda *given: orm.scoped_session(orm.sessionmaker(engine(*given))),
    "async engine": async_engine,
    "async connection": lambda *given: async_engine(*given).connect(),
    "async session": lambda *given: sa_asyncio.AsyncSession(async_engine(*given)),
    "async sessionmaker": lambda *given: sa_asyncio.async_sessionmaker(async_engine(*given)),
    "psycopg pool": lambda host, secret: psycopg_pool.ConnectionPool(
        f"host={host} password='a {secret}'", open=False
    ),
    "psycopg2 pool": lambda host, secret: psycopg2.pool.SimpleConnectionPool(
        0, 1, host=host, password=secret
    ),
    "redis": lambda host, secret: redis.Redis(host, password=secret),
    "async redis": lambda host, secret: redis.asyncio.from_url(f"redis://:{secret}@{host}/2"),
    "mongo": mongo,
    "mongo collection": lambda *given: mongo(*given).shop.bills,
    "botocore": boto_client,
    "httpx": lambda host, secret: httpx.Client(base_url=f"http://me:{secret}@{host}", verify=False),
    "httpx2": lambda host, secret: httpx2.AsyncClient(
        base_url=f"http://{host}?key={secret}", verify=False
    ),
    "urllib3": lambda host, secret: urllib3.HTTPConnectionPool(host, headers={"key": secret}),
    "openai": lambda host, secret: openai.OpenAI(base_url=f"http://{host}", api_key=secret),
    "openai resource": lambda host, secret: (
        openai.AsyncOpenAI(base_url=f"http://{host}", api_key=secret).embeddings
    ),
    "anthropic resource": lambda host, secret: (
        anthropic.Anthropic(base_url=f"http://{host}", api_key=secret).messages
    ),
    "chat model": lambda host, secret: ChatOpenAI(base_url=f"http://{host}", api_key=secret),
    "embeddings": lambda host, secret: OpenAIEmbeddings(base_url=f"http://{host}", api_key=secret),
}


@pytest.mark.parametrize("kind", CLIENTS)
def test_a_client_counts_by_its_server_and_never_by_its_credentials(kind):
    client = CLIENTS[kind]("east.test", "hunter2")
    said = repr(target(client))
    assert "east.test" in said and "hunter2" not in said and not is_cacheable(client)


def test_only_a_port_that_was_picked_at_random_does_not_count():
    def at(address):
        return target(httpx.Client(base_url=f"http://{address}", verify=False))

    assert at("127.0.0.1:41234") == at("127.0.0.1:52345")
    assert at("127.0.0.1:8000") != at("127.0.0.1:8001")
    assert at("east.test:41234") != at("east.test:52345")


def test_a_chat_model_counts_by_its_name_and_settings_and_not_by_its_use():
    settings = [{"model": "a"}, {"model": "b"}, {"model": "a", "temperature": 0.5}]
    assert len({repr(target(ChatOpenAI(api_key="k", **given))) for given in settings}) == 3
    model = FakeListChatModel(responses=["a", "b"])
    before = target(model)
    model.invoke("Hello")
    assert target(model) == before


async def test_sqlite_counts_by_its_file_and_begins_no_transaction(tmp_path):
    with closing(sqlite3.connect(tmp_path / "east.db")) as connection:
        connection.row_factory, connection.text_factory = lambda *_: None, bytes
        before = target(connection)
        assert before["name"] == "east.db" and not connection.in_transaction
        connection.execute("CREATE TABLE bills (n)")
        assert target(connection.execute("INSERT INTO bills VALUES (1)")) == before
        assert connection.in_transaction
    assert target(connection) is None
    async with aiosqlite.connect(tmp_path / "east.db") as connection:
        assert target(connection) == before
    bound = sa.create_engine(f"sqlite:///{tmp_path}/east.db", poolclass=sa.NullPool)
    with bound.connect() as connection:
        assert target(connection) == before
    assert target(connection) == before


async def test_postgres_connections_count_by_their_database(postgres):
    url = postgres.url()
    with psycopg.connect(url) as new, closing(psycopg2.connect(url)) as old:
        handles = [new, new.cursor(), old, old.cursor()]
        before = [target(handle) for handle in handles]
        new.execute("SELECT 1")
        assert [target(handle) for handle in handles] == before
    async with asyncpg.create_pool(url, min_size=1) as pool, pool.acquire() as connection:
        before += [target(pool), target(connection)]
    assert {found["database"] for found in before} == {"postgres"}
    assert "hunter2" not in repr(before)


async def test_other_handles_are_known_and_not_cacheable(tmp_path):
    with ExitStack() as stack:
        enter = stack.enter_context
        handles = [
            *(threading.Lock(), threading.RLock(), threading.Event(), threading.Semaphore()),
            *(threading.Condition(), threading.Thread(), queue.Queue(), queue.SimpleQueue()),
            *(asyncio.Lock(), asyncio.Event(), asyncio.BoundedSemaphore(), asyncio.Queue()),
            *(multiprocessing.Lock(), multiprocessing.Event(), multiprocessing.SimpleQueue()),
            *(asyncio.get_running_loop(), multiprocessing.Process()),
            enter(concurrent.futures.ThreadPoolExecutor()),
            enter(subprocess.Popen([sys.executable, "-S", "-c", ""])),
            *(enter(socket.socket()), smtplib.SMTP(local_hostname="a.test"), ftplib.FTP()),
            *(requests.Session(), urllib3.PoolManager(), urllib.request.build_opener()),
            *(csv.writer(io.StringIO()), csv.DictWriter(io.StringIO(), ["a"]), shelve.Shelf({})),
            click.Context(click.Command("main")),
            *(flowfn.InMemorySaver(), flowfn.InMemoryStore(), flowfn.InMemoryCache()),
        ]
        for handle in handles:
            target(handle)
            assert not is_cacheable(handle)
        assert target(enter(zipfile.ZipFile(tmp_path / "a.zip", "w")))["name"] == "a.zip"
        assert target(enter(tarfile.open(tmp_path / "a.tar", "w")))["name"] == "a.tar"  # noqa: SIM115
    async with aiohttp.ClientSession("http://east.test") as session:
        before = target(session)
    assert target(session) == before == {"url": "http://east.test"}


def test_loggers_and_bars_are_cacheable():
    logger = logging.getLogger("shop")
    for handle in (
        *(logger, logging.LoggerAdapter(logger), logging.NullHandler()),
        *(tqdm.tqdm(disable=True), click.progressbar(length=1)),
        *(rich.console.Console(), rich.progress.Progress()),
    ):
        assert target(handle) is None and is_cacheable(handle)


def test_a_subclass_of_a_handle_also_counts_by_what_it_was_given():
    class Api(requests.Session):
        def __init__(self, region, token):
            super().__init__()
            self.region, self.token, self.calls = region, token, 0

    east = Api("east", "one")
    east.calls += 1
    assert target(east) == target(Api("east", "two")) != target(Api("west", "one"))


def test_a_handle_that_is_half_made_is_unreadable():
    with pytest.raises(UnreadableError, match="AttributeError"):
        target(object.__new__(urllib3.HTTPConnectionPool))
