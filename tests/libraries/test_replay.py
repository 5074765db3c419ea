"""The objects of libraries in flows that pause and resume.

One that is made again raises no alarm, though a task has used it. Another is a mismatch, or for an
only object a doubt, that names the part which differs.
"""

import io
import re
import sqlite3
import threading
from contextlib import ExitStack, closing
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import count, pairwise

import httpx
import openpyxl
import pytest
import requests
import sqlalchemy as sa
from sklearn.feature_extraction import text
from sqlalchemy import orm

from flowfn import InMemorySaver, entrypoint, interrupt, task
from tests.engine.replays import replay
from tests.libraries.table_samples import KINDS, NOT_PICKLED, book
from tests.libraries.table_views import in_new_process

# What differs between the first two samples of a kind, where that is not their markup.
PARTS = {
    **{kind: "indices" for kind in KINDS if kind.endswith(("_matrix", "_array"))},
    "images": "pixels",
    "opened images": "pixels",
    "lazy frames": "plan",
    "matches": "groups",
    "workbooks": "sheets",
    "sheets": "title",
    "cells": "sheet",
    "statements": "parameters",
    "buffers": "content",
}


def named(said, alarm="mismatch"):
    """The parts that an alarm of this kind names."""
    assert said.startswith(alarm), said
    return re.findall(r"`(?:item|value)\.(\w+)", said)


@pytest.mark.parametrize("kind", KINDS)
def test_data_that_is_made_again_replays(kind):
    make, use = KINDS[kind]
    assert replay(make, make, use) == ""


@pytest.mark.parametrize("kind", KINDS)
def test_other_data_is_a_mismatch_that_names_the_part(kind):
    make, use = KINDS[kind]
    found = [named(replay([a].copy, [b].copy, use)) for a, b in pairwise(make())]
    assert all(found) and PARTS.get(kind, "markup") in found[0]


@pytest.mark.parametrize("kind", sorted(KINDS.keys() - NOT_PICKLED))
def test_data_that_a_task_returned_can_be_passed_on(kind):
    make, use = KINDS[kind]
    ran = []

    @task
    def work(item):
        ran.append(use(item))

    @entrypoint(checkpointer=InMemorySaver())
    def flow():
        for item in task(lambda: make(), name="make")().result():
            work(item).result()
        interrupt("Go on?")

    flow.thread("t").run()
    assert flow.thread("t").resume(True).status == "done"
    assert len(ran) == len(make())


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.mark.parametrize("read_only", [False, True])
def test_a_workbook_that_is_saved_and_loaded_again(stack, read_only):
    def loaded(value):
        book(value=value).save(file := io.BytesIO())
        return [stack.enter_context(closing(openpyxl.load_workbook(file, read_only))).active]

    def use(sheet):
        return list(sheet.values)

    assert replay(lambda: loaded(1), lambda: loaded(1), use) == ""
    assert named(replay(lambda: loaded(1), lambda: loaded(2), use)) == ["cells"]


@pytest.mark.parametrize("cls", [text.CountVectorizer, text.TfidfVectorizer])
def test_fitted_vectorizers(cls):
    def fitted(*words):
        return lambda: [cls(stop_words=["the"]).fit([f"the {word}", "owl"]) for word in words]

    def use(vectorizer):
        return vectorizer.transform(["the owl"]), vectorizer.get_feature_names_out()

    assert replay(fitted("cat", "dog"), fitted("cat", "dog"), use) == ""
    assert named(replay(fitted("cat", "dog"), fitted("cat", "elk"), use)) == ["vocabulary_"]
    assert named(replay(fitted("cat"), fitted("elk"), use), "doubt") == ["vocabulary_"]


# HTTP


@pytest.fixture(scope="module")
def site():
    """Every reply has other headers. That of `/news` has another body too."""
    numbers = count()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            number = next(numbers)
            self.send_response(200)
            self.send_header("Set-Cookie", f"visit={number}")
            self.end_headers()
            self.wfile.write(b"%d" % (number if self.path == "/news" else 0))

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
        thread.join()


@pytest.fixture(params=[requests.Session, lambda: httpx.Client(trust_env=False, verify=False)])
def connect(request, stack):
    def connect():
        client = stack.enter_context(request.param())
        if isinstance(client, requests.Session):
            client.trust_env = False
        return client

    return connect


def test_responses(site, connect):
    def get(path):
        return lambda: [connect().get(site + path)]

    def use(response):
        return response.json(), response.text

    assert replay(get("/a"), get("/a"), use) == ""
    assert named(replay(get("/a"), get("/b"), use)) == ["url"]
    assert named(replay(get("/a?page=1"), get("/a?page=2"), use)) == ["query"]
    assert named(replay(get("/news"), get("/news"), use)) == ["body"]


def test_a_fresh_session_with_another_token_is_the_same(site, connect):
    def signed_in(token):
        (client := connect()).headers["Authorization"] = token
        return [client]

    assert replay(lambda: signed_in("a"), lambda: signed_in("b"), lambda it: it.get(site)) == ""


def test_a_client_of_another_site(site, stack):
    def client(path):
        return lambda: [stack.enter_context(httpx.Client(base_url=site + path, verify=False))]

    assert named(replay(client("/test"), client("/live")), "doubt")


# Databases


class Base(orm.DeclarativeBase):
    pass


class Bill(Base):
    __tablename__ = "bills"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    total: orm.Mapped[int] = orm.mapped_column(default=10)
    is_paid: orm.Mapped[bool] = orm.mapped_column(default=False)


@pytest.fixture
def session(tmp_path, stack):
    def session(name="a"):
        engine = sa.create_engine(f"sqlite:///{tmp_path / name}")
        stack.callback(engine.dispose)
        Base.metadata.create_all(engine)
        return stack.enter_context(orm.Session(engine))

    with session() as first, first.begin():
        first.add_all([Bill(), Bill()])
    return session


def pay(bill):
    bill.is_paid = True
    orm.object_session(bill).commit()


def test_rows_that_a_task_has_saved_replay(session):
    def bills():
        return session().query(Bill).all()

    assert replay(bills, bills, pay) == ""


def test_the_next_pending_row_is_not_taken_for_the_only_recorded_one(session):
    def pending():
        return session().query(Bill).filter_by(is_paid=False).limit(1).all()

    said = replay(pending, pending, pay)
    assert named(said) == ["id"] and "work.map(items)" in said


def test_an_answer_goes_only_to_the_columns_that_were_shown(session):
    def bill(total):
        with session() as writer, writer.begin():
            writer.get(Bill, 1).total = total
        return [session().get(Bill, 1)]

    assert replay(lambda: bill(10), lambda: bill(10), asks=True) == ""
    assert named(replay(lambda: bill(10), lambda: bill(99_999), asks=True)) == ["total"]


@pytest.mark.parametrize("make", [lambda session: sa.select(Bill), lambda it: it.query(Bill)])
def test_queries_of_mapped_classes(session, make):
    def above(total):
        return lambda: [make(session()).filter(Bill.total > total)]

    def use(query):
        return session().execute(getattr(query, "statement", query)).all()

    assert replay(above(1), above(1), use) == ""
    assert named(replay(above(1), above(2), use)) == ["parameters"]


def test_database_sessions(session):
    def use(it):
        it.add(Bill())
        it.commit()

    assert replay(lambda: [session()], lambda: [session()], use) == ""
    assert named(replay(lambda: [session()], lambda: [session("b")], use), "doubt")
    several = [lambda name=name: [session(), session(name)] for name in "bc"]
    assert named(replay(*several, use))


def test_connections(tmp_path, stack):
    def to(name):
        path = tmp_path / name
        return lambda: [
            stack.enter_context(closing(sqlite3.connect(path, check_same_thread=False)))
        ]

    def use(connection):
        connection.execute("CREATE TABLE IF NOT EXISTS t (n)")

    assert replay(to("a"), to("a"), use) == ""
    assert named(replay(to("a"), to("b"), use), "doubt")


def test_django():
    """Its settings hold for a whole process."""
    in_new_process("import tests.libraries.replay_django")
