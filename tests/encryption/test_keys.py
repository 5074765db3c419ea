"""Which keys are taken, what a wrong one can do, and how one replaces another."""

import base64
import pickle
import shutil
import signal
import sys
from datetime import timedelta

import pytest

from flowfn import (
    InMemorySaver,
    SqliteSaver,
    SqliteStore,
    StorageError,
    UsageError,
    Worker,
    entrypoint,
    task,
)
from flowfn._encryption import rewriting
from flowfn.testing import FakeClock
from tests.compatibility import stored_programs
from tests.encryption.support import MARKER, NEW, OLD, WRONG, order_on, quote, ran
from tests.hosts.support import PATIENCE, ROOT, script
from tests.trials.encryption import rotate_under_load

RAW = bytes.fromhex(OLD)


def rotate(saver):
    return rewriting.rewrite(saver._saver, saver._saver.encryption)


def runs_in(database):
    return database.sql("SELECT * FROM flowfn_runs ORDER BY id")


def test_each_way_to_write_a_key_is_the_same_key(tmp_path, cli):
    order_on(SqliteSaver(tmp_path / "runs.db", encrypt=RAW)).thread("t").run("pen")
    safe = base64.urlsafe_b64encode(RAW)
    for key in f"{OLD.upper()}\n", base64.b64encode(RAW).decode(), safe, (safe.rstrip(b"="),):
        with SqliteSaver(tmp_path / "runs.db", encrypt=key) as saver:
            assert order_on(saver).thread("t").outcome().status == "paused"
    InMemorySaver(encrypt=cli([], "key").out)
    assert cli([], "key").out != cli([], "key").out


@pytest.mark.parametrize(
    ("given", "says"),
    [
        ("hunter2", "is malformed"),
        ("", "is malformed"),
        (b"correct horse battery staple 123", "is malformed"),
        ("thequickbrownfoxjumpsoverthelazydogandruns0", "is malformed"),
        (OLD[:-1], "is malformed"),
        (RAW + b"\xff", "is malformed"),
        ([OLD, None], "Key 2 in encrypt= is malformed"),
        ("ab" * 32, "too regular"),
        ([], "not an empty list"),
        (True, "not a bool"),
        (False, "not a bool"),
    ],
    ids=range(11),
)
def test_a_bad_key_is_refused_and_not_repeated(given, says, tmp_path):
    with pytest.raises(UsageError, match=f"{says}.*`flowfn key`") as raised:
        SqliteSaver(tmp_path / "runs.db", encrypt=given)
    assert "hunter2" not in str(raised.value) and OLD[:16] not in str(raised.value)
    assert list(tmp_path.iterdir()) == []


def test_without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cryptography", None)
    with pytest.raises(UsageError, match=r"needs the package cryptography.*\[encryption\]"):
        InMemorySaver(encrypt=OLD)


def test_a_key_is_neither_shown_nor_pickled():
    saver = InMemorySaver(encrypt=OLD)
    keyring = saver._saver.encryption
    shown = repr([saver, vars(saver), vars(keyring), vars(keyring.keys[0])])
    assert OLD not in shown and repr(RAW) not in shown
    with pytest.raises(TypeError, match="never pickled"):
        pickle.dumps(keyring)


@pytest.mark.parametrize(
    ("keys", "says"), [([], "was given no key"), ([WRONG], "needs the key")], ids=["none", "wrong"]
)
def test_a_process_without_the_key_changes_nothing(database, cli, keys, says):
    order_on(database.open(OLD)).thread("t").enqueue("pen")
    before, order = runs_in(database), order_on(database.open(keys or None))
    for attempt in (
        lambda: order.thread("new").run(MARKER),
        lambda: order.thread("t").send("mail", MARKER),
        lambda: Worker(order).run(until_idle=True),
        order.thread("t").outcome,
        order.thread("t").cancel,
        order.thread("t").delete,
    ):
        with pytest.raises(StorageError, match=says) as raised:
            attempt()
        assert WRONG not in str(raised.value)
    refused = cli(keys, "ls", "--db", database.location)
    assert refused.code == 1 and says in refused.err
    assert cli(keys, "encrypt", "--db", database.location).code != 0
    assert runs_in(database) == before and not database.shows(MARKER)


def test_a_process_from_before_the_encryption_is_kept_out(database):
    order = order_on(database.open())
    order.thread("t").enqueue("pen")
    rotate(database.open(OLD))
    before = runs_in(database)
    for attempt in (
        lambda: order.thread("new").run(MARKER),
        lambda: order.thread("t").send("mail", MARKER),
        order.thread("t").resume,
        order.thread("t").cancel,
    ):
        with pytest.raises(StorageError, match="lacks its key"):
            attempt()
    assert runs_in(database) == before and not database.shows(MARKER)


def test_a_key_does_not_write_to_a_plain_database(database):
    order_on(database.open()).thread("t").run("pen")
    thread = order_on(database.open(OLD)).thread("t")
    assert thread.outcome().status == "paused"
    with pytest.raises(StorageError, match=r"not encrypted.*`flowfn encrypt`"):
        thread.resume(1)
    with pytest.raises(StorageError, match=r"not encrypted.*`flowfn encrypt`"):
        Worker(order_on(database.open(OLD))).run(until_idle=True)
    assert order_on(database.open()).thread("t").resume(2).value == ("price of pen", 2)


@pytest.mark.postgres
def test_setup_encrypts_a_new_database(postgres_url, cli):
    from flowfn import PostgresSaver

    with PostgresSaver(postgres_url, encrypt=OLD) as saver:
        saver.setup()
    assert "was given no key" in cli([], "ls", "--db", postgres_url).err


def test_paths_take_their_key_from_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("FLOWFN_KEY", f"{NEW}, {OLD}")
    order_on(None).thread("t").run(MARKER)
    SqliteStore(tmp_path / "default.db").put(("users",), "ada", {"word": MARKER})
    with SqliteSaver(tmp_path / "default.db", encrypt=NEW) as saver:
        assert order_on(saver).thread("t").resume(1).status == "done"
    monkeypatch.setenv("FLOWFN_KEY", "hunter2")
    with pytest.raises(UsageError, match=r"key in \$FLOWFN_KEY is malformed"):
        order_on(None).thread("t").outcome()


def test_a_database_of_format_1_is_encrypted(tmp_path, cli):
    path = shutil.copyfile(ROOT / "tests/compatibility/format_1/flows.db", tmp_path / "flows.db")
    listed = cli([OLD], "ls", "--json", "--db", path).json
    assert b"Go on?" in path.read_bytes()
    assert cli([OLD], "encrypt", "--db", path).code == 0
    assert not any(b"Go on?" in file.read_bytes() for file in tmp_path.iterdir())
    assert cli([OLD], "ls", "--json", "--db", path).json == listed
    stored_programs.ran.clear()
    with SqliteSaver(path, encrypt=OLD) as saver:
        with FakeClock(stored_programs.WRITTEN_AT + timedelta(days=2)):
            assert stored_programs.flows(saver)[0].thread("paused").resume(True).status == "done"
        assert stored_programs.ran == ["dispatch"]


def test_a_key_is_replaced_one_process_at_a_time(database, cli):
    old, both = order_on(database.open(OLD)), order_on(database.open([NEW, OLD]))
    old.thread("a").run("pen")
    both.thread("b").run("ink")
    both.thread("c").run("nib")
    assert old.thread("b").resume(1).value == ("price of ink", 1)
    new = order_on(database.open(NEW))
    with pytest.raises(StorageError, match="needs the key"):
        new.thread("a").resume(1)

    assert cli([NEW, OLD], "encrypt", "--json", "--db", database.location).json["rows"] > 0
    assert cli([NEW], "encrypt", "--json", "--db", database.location).json["rows"] == 0
    with pytest.raises(StorageError, match="needs the key"):
        old.thread("a").resume(1)
    ran.clear()
    assert both.thread("a").resume(2).value == ("price of pen", 2)
    assert new.thread("c").resume(3).value == ("price of nib", 3)
    assert [new.thread(name).outcome().value[1] for name in "ab"] == [2, 1] and ran == []


@pytest.mark.parametrize("has_new_key", [True, False])
def test_a_key_is_replaced_between_two_steps(database, has_new_key):
    def flow():
        quote("pen").result()
        task(lambda: rotate(database.open([NEW, OLD])).rows, name="rotate")().result()
        return quote("ink").result()

    def thread(keys):
        return entrypoint(flow, checkpointer=database.open(keys)).thread("t")

    ran.clear()
    if has_new_key:
        thread([NEW, OLD]).run()
    else:
        with pytest.raises(StorageError, match="needs the key"):
            thread(OLD).run()
        assert thread(NEW).outcome().status == "crashed"
    assert thread(NEW).run().value == "price of ink" and ran == ["pen", "ink"]
    assert [step.status for step in thread(NEW).steps()] == ["done"] * 3


@pytest.mark.slow
def test_workers_go_on_while_keys_are_replaced(database):
    rotate_under_load(database.open, runs=12)


KILLED = """
    import os, signal, sys
    from flowfn._cli import main
    from flowfn._encryption import rewriting

    batch, count = rewriting._batch, iter(range(5))

    async def dying(*arguments):
        done = await batch(*arguments)
        if next(count, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)
        return done

    rewriting._ROWS_PER_BATCH, rewriting._batch = 3, dying
    main()
"""


@pytest.mark.slow
@pytest.mark.parametrize("before", [[], [OLD]], ids=["plain", "old"])
def test_the_command_may_be_killed(database, before, cli, tmp_path, monkeypatch):
    order = order_on(database.open(before or None))
    for number in range(6):
        order.thread(number).run(f"{MARKER}{number}")
    monkeypatch.setenv("FLOWFN_KEY", ",".join([NEW, *before]))
    with script(tmp_path, KILLED, "encrypt", "--db", database.location) as process:
        assert process.wait(PATIENCE) == -signal.SIGKILL
    if before:
        assert "needs the key" in cli([NEW], "ls", "--db", database.location).err
    ran.clear()
    for number in 0, 5:  # One has been rewritten, and the other only in part.
        assert order_on(database.open([NEW, *before])).thread(number).resume(1).status == "done"
    assert cli([NEW, *before], "encrypt", "--json", "--db", database.location).json["rows"] > 0
    order = order_on(database.open(NEW))
    values = [order.thread(number).resume(1).value for number in range(1, 5)]
    assert values == [(f"price of {MARKER}{number}", 1) for number in range(1, 5)]
    assert ran == [] and not database.shows(MARKER)
