"""What a run keeps when its process ends, and what another process can do to it."""

import asyncio
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

import flowfn
from flowfn import InvalidAnswer, RetryPolicy, current_step, entrypoint, interrupt, task
from tests.trials.processes import Child, Log, call_in_child, open_saver, wait_until
from tests.trials.stopped_executors import status_or_error

each_durability = pytest.mark.parametrize("durability", ["sync", "async", "exit"])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs.db"


@pytest.fixture
def saver(path):
    with open_saver(path) as saver:
        yield saver


@pytest.fixture
def log(tmp_path):
    return Log(tmp_path)


def run_until_hang(parent, make, path, log, durability):
    def hang():
        parent.send("hanging")
        parent.recv()

    make(path, log, hang).thread("t", durability=durability).run()


def kill_at_hang(make, path, log, durability="sync"):
    with Child(run_until_hang, make, path, log, durability) as child:
        assert child.receive() == "hanging"
        assert child.kill()


def payment(checkpointer, log, hang=lambda: None):
    @task(at_most_once=True)
    def charge():
        log.add(current_step().id)
        hang()
        return "charged"

    return entrypoint(checkpointer=checkpointer, name="payment")(lambda: charge().result())


@each_durability
def test_at_most_once_asks_after_a_kill_and_takes_the_result(path, saver, log, durability):
    kill_at_hang(payment, path, log, durability)
    thread = payment(saver, log).thread("t")
    [question] = thread.run().interrupts
    assert thread.resume().interrupts == (question,)
    with pytest.raises(InvalidAnswer):
        thread.resume("perhaps")
    assert thread.resume({"result": "by hand"}).value == "by hand"
    assert log.lines() == [question.value["step_id"]]


def test_an_answer_of_retry_allows_one_more_try_only(path, saver, log):
    thread = payment(saver, log).thread("t")
    for kills in (1, 2):
        kill_at_hang(payment, path, log)
        assert thread.run().status == "paused"
        assert len(log.lines()) == kills
        thread.answer("retry")
    assert thread.run().value == "charged"
    assert log.lines() == log.lines()[:1] * 3


THREE_TRIES = RetryPolicy(initial_interval=0, jitter=False, max_attempts=3)


def failing_task(checkpointer, log, hang=lambda: None):
    @task(retry_policy=THREE_TRIES)
    def fetch():
        log.add(current_step().attempt)
        if current_step().attempt == 2:
            hang()
        raise ConnectionError

    return entrypoint(checkpointer=checkpointer, name="fetching")(lambda: fetch().result())


def failing_flow(checkpointer, log, hang=lambda: None):
    @entrypoint(checkpointer=checkpointer, retry_policy=THREE_TRIES)
    async def fetching():
        log.add(current_step().attempt)
        if current_step().attempt == 2:
            hang()
        raise ConnectionError

    return fetching


@pytest.mark.parametrize("make", [failing_task, failing_flow])
def test_retry_counts_survive_a_kill(path, saver, log, make):
    kill_at_hang(make, path, log)
    kill_at_hang(make, path, log)
    thread = make(saver, log).thread("t")
    with pytest.raises(ConnectionError):
        thread.resume()
    assert log.lines() == ["1", "2", "2", "2", "3"]
    with pytest.raises(ConnectionError):
        thread.resume()
    assert log.lines()[5:] == ["1", "2", "3"]


def endless(checkpointer, log, hang=lambda: None):
    @task
    async def wait_for_ever():
        log.add("waiting")
        try:
            await asyncio.Event().wait()
        finally:
            log.add("unwound")

    @entrypoint(checkpointer=checkpointer)
    async def waiting():
        await wait_for_ever()

    return waiting


def run_endless(parent, path, log):
    return status_or_error(endless(path, log).thread("t").run)


@pytest.mark.parametrize(("stop", "ending"), [("cancel", "cancelled"), ("delete", "LeaseLost")])
def test_an_executor_with_nothing_to_write_is_stopped_too(path, saver, log, stop, ending):
    with Child(run_endless, path, log) as child:
        wait_until(log.lines, "the task has begun")
        getattr(endless(saver, log).thread("t"), stop)()
        assert child.receive() == ending
    assert log.lines() == ["waiting", "unwound"]


SCRIPT = """
import dataclasses, enum, sys, typing
from flowfn import entrypoint, interrupt, task

class Size(enum.Enum):
    BIG = 1

@dataclasses.dataclass
class Box:
    size: Size
    {new_field}

class Pair(typing.NamedTuple):
    box: Box

class Refused(Exception):
    def __init__(self, *, box):
        self.box = box

@task
def pack(box):
    print("packing")
    return Pair(box)

@task
def send(pair):
    print("sending")
    raise Refused(box=pair.box)

@entrypoint(checkpointer="runs.db")
def ship(box):
    pair = pack(box).result()
    try:
        send(pair).result()
    except Refused as refusal:
        boxes = box, pair.box, refusal.box, interrupt("Which?", response_schema=Box)
    assert type(pair) is Pair and all(type(b) is Box and b.size is Size.BIG for b in boxes)
    return pair

thread = ship.thread("t")
print({call})
"""


def test_classes_of_a_script_keep_their_identity_in_later_processes(tmp_path):
    def run(call, new_field=""):
        (tmp_path / "job.py").write_text(SCRIPT.format(call=call, new_field=new_field))
        environment = {"PYTHONPATH": str(Path(flowfn.__file__).parents[1])}
        command = [sys.executable, "job.py"]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True)
        assert (done.returncode, done.stderr.decode()) == (0, "")
        return done.stdout.decode().split()

    assert run("thread.run(Box(Size.BIG)).status") == ["packing", "sending", "paused"]
    assert run("thread.resume(Box(Size.BIG)).value.box.tag", "tag: str = 'new'") == ["new"]
    assert run("type(thread.run(Box(Size.BIG)).value.box) is Box", "tag: str = 'new'") == ["True"]


def signup(path):
    @task
    def add_user(name):
        with closing(sqlite3.connect(path)) as connection, connection:
            return connection.execute("INSERT INTO users VALUES (?)", [name]).lastrowid

    @entrypoint(checkpointer=path)
    def signing_up():
        return [add_user("first").result(), add_user(interrupt("Who else?")).result()]

    return signing_up.thread("t")


def begin_signup(parent, path):
    return signup(path).run().status


def finish_signup(parent, path):
    value = signup(path).resume("second").value
    signup(path).delete()
    return value


def test_one_file_holds_the_tables_of_an_application_too(path):
    with closing(sqlite3.connect(path)) as app:
        app.executescript("CREATE TABLE users (name); CREATE TABLE runs (id);")
        app.execute("PRAGMA user_version = 41")
        assert call_in_child(begin_signup, path) == "paused"
        with app:
            app.execute("INSERT INTO users VALUES ('own')")
        app.execute("VACUUM")
        assert call_in_child(finish_signup, path) == [1, 3]
        assert app.execute("SELECT * FROM users").fetchall() == [("first",), ("own",), ("second",)]
        assert app.execute("PRAGMA user_version").fetchall() == [(41,)]
        names = {name for (name,) in app.execute("SELECT name FROM sqlite_master")}
    assert {name for name in names if not name.startswith(("flowfn_", "sqlite_"))} == {
        "users",
        "runs",
    }
