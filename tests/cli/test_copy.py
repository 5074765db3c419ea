"""`flowfn copy`, in each direction."""

import random
from functools import partial

import pytest

from flowfn import (
    Command,
    DatabaseCache,
    DatabaseStore,
    StorageError,
    Worker,
    entrypoint,
    interrupt,
    receive,
    task,
)
from flowfn._checkpointers.opening import to_checkpointer
from flowfn._savers import copying, due
from tests.cli.support import copy
from tests.savers.servers import quoted
from tests.savers.test_contract import Database
from tests.trials.processes import open_saver


@pytest.fixture(params=["sqlite-postgres", "postgres-sqlite", "sqlite-sqlite", "postgres-postgres"])
def places(request, tmp_path, monkeypatch):
    monkeypatch.setattr(copying, "_ROWS_PER_PAGE", 3)
    monkeypatch.setattr(copying, "_BYTES_PER_PAGE", 1000)

    def place(kind, name):
        if kind == "sqlite":
            return str(tmp_path / f"{name}.db")
        return request.getfixturevalue("postgres_url") + name

    return list(map(place, request.param.split("-"), ["old", "new"]))


ran = []


@task
def reply(turn):
    ran.append(turn)
    return random.Random(turn).randbytes(300)


def chat(turn, *, previous=None):
    history = [*(previous or []), reply(turn).result()]
    return [*history, interrupt("?"), receive("news")] if turn == 5 else history


def chat_in(place):
    return entrypoint(checkpointer=place)(chat)


def test_paused_runs_move_and_resume(cli, places):
    old, new = map(chat_in, places)
    new.thread("resident").run(9)
    for turn in range(6):
        paused = old.thread("t").start(turn)
    old.thread("t").send("news", "message", id="once")
    old.thread("t").enqueue(6)
    DatabaseStore(places[0]).put(("users",), "k", {"v": 1})
    DatabaseCache(places[0]).set({(("n",), "k"): (1, None)})
    history = [run.value for run in old.thread("t").runs()[:5]]

    assert cli("copy", *places) == (0, "Copied 7 runs, 1 message and 1 store item.\n", "")

    ran.clear()
    thread = new.thread("t")
    assert [run.value for run in thread.runs()[:5]] == history
    assert thread.steps() == old.thread("t").steps()
    thread.send("news", "again", id="once")
    thread.answer("yes", to=paused.interrupts[0].id)
    Worker(new).run(until_idle=True)
    value = thread.outcome().value
    assert (value[:5], value[6:8], len(value), ran) == (history[-1], ["yes", "message"], 9, [6])
    assert DatabaseStore(places[1]).get(("users",), "k").value == {"v": 1}
    assert DatabaseCache(places[1]).get([(("n",), "k")]) == {(("n",), "k"): 1}
    assert [len(new.thread(id).start(8).value) for id in ("resident", "newcomer")] == [2, 1]
    assert old.thread("t").outcome().status == "paused"


def test_signed_runs_keep_their_checkpoints_in_a_target_without_runs(places):
    with open_saver(places[0], secret="k") as source, open_saver(places[1], secret="k") as target:
        old, new = (entrypoint(lambda x: interrupt(x), checkpointer=c) for c in (source, target))
        config = {"configurable": {"thread_id": "t"}}
        new.invoke(0, config)
        new.thread("t").delete()
        for turn in range(3):
            old.invoke(turn, config)
            old.invoke(Command(resume=turn), config)
        old.invoke(9, list(old.get_state_history(config))[2].config)
        copy(*places)
        assert list(new.get_state_history(config)) == list(old.get_state_history(config))
        assert new.invoke(Command(resume="yes"), config) == "yes"
        assert new.thread("newcomer").run(1).status == "paused"


def test_old_checkpoint_ids_find_runs_that_the_copy_renumbered(places):
    old, new = (entrypoint(lambda x: x, checkpointer=place) for place in places)
    config = {"configurable": {"thread_id": "t"}}
    for turn in range(3):
        old.invoke(turn, config)
        new.thread("resident").start(turn)
    middle = list(old.get_state_history(config))[2].config
    copy(*places)
    assert new.get_state(middle).values == 1
    assert new.get_state(middle).config != middle
    assert [state.values for state in new.get_state_history(middle)] == [1]
    assert len(list(new.get_state_history(config, before=middle))) == 3


def test_the_later_tick_of_a_schedule_stays(places):
    old, new = (Database(to_checkpointer(place)._saver) for place in places)

    def tick(db, name, default):
        return db.write(lambda tables: due.last_tick(tables, name, default))

    for db, name, at in [(old, "a", 2), (new, "a", 1), (old, "b", 3), (new, "b", 4)]:
        tick(db, name, at)
    copy(*places)
    assert [tick(new, name, 0) for name in "ab"] == [2, 4]


def test_a_key_that_has_expired_in_the_target_is_free(places):
    old, new = map(DatabaseStore, places)
    old.put(("users",), "k", {"v": 1})
    new.put(("users",), "k", {"v": 2}, ttl=1e-9)
    copy(*places)
    assert new.get(("users",), "k").value == {"v": 1}


def test_a_role_that_may_not_copy_is_told_which_may(postgres, schema, postgres_url, tmp_path):
    chat_in(tmp_path / "old.db").thread("t").run(1)
    to_checkpointer(postgres_url).setup()
    postgres.sql(
        f"CREATE ROLE copier LOGIN PASSWORD 'x'; GRANT USAGE ON SCHEMA {quoted(schema)} TO copier; "
        f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {quoted(schema)} TO copier"
    )
    with pytest.raises(StorageError, match=r"Nothing was copied.*role that owns"):
        copy(tmp_path / "old.db", postgres.url(schema, "copier", "x"))


@pytest.mark.parametrize(
    "place", ["host=h password=hunter2", "postgresql:/u:hunter2@h/d", ":memory:"]
)
def test_what_only_passes_for_a_file_is_refused(cli, tmp_path, monkeypatch, place):
    monkeypatch.chdir(tmp_path)
    chat_in("old.db").thread("t").run(1)
    for sides in [("old.db", place), (place, "old.db")]:
        code, _, error = cli("copy", *sides)
        assert (code, "takes a file's path" in error, "hunter2" in error) == (2, True, False)


@pytest.mark.parametrize("clash", ["run", "message", "item"])
def test_nothing_is_copied_if_the_target_has_some_of_it(cli, places, clash):
    old, new = map(chat_in, places)
    for id in "abcde":
        old.thread(id).run(1)
    DatabaseStore(places[0]).put(("users",), "k", {"v": 1})
    {
        "run": partial(new.thread("e").run, 2),
        "message": partial(new.thread("e").send, "news", 1),
        "item": partial(DatabaseStore(places[1]).put, ("users",), "k", {"v": 2}),
    }[clash]()
    code, _, error = cli("copy", *places)
    assert (code, "Nothing was copied" in error) == (2, True)
    assert len(new.threads()) == (clash == "run")


def test_a_thread_that_is_executing_is_refused(cli, places):
    flow = entrypoint(checkpointer=places[0])(lambda: tuple(cli("copy", *places)))
    code, _, error = flow.thread("busy").run().value
    assert (code, "being executed: 'busy'" in error) == (2, True)


def test_a_fault_late_in_the_source_leaves_the_target_empty(places):
    old, new = map(chat_in, places)
    old.thread("t").run(1)
    saver = DatabaseCache(places[0])._saver
    saver.write(lambda tables: tables.change("DROP TABLE flowfn_cache"), may_block=True).result()
    with pytest.raises(StorageError, match=r"old.* could not be read"):
        copy(*places)
    assert new.threads() == []


def test_a_mistyped_source_is_not_created(cli, places):
    for _ in range(2):
        code, _, error = cli("copy", *places)
        assert (code, "There is no checkpointer" in error, "hunter2" in error) == (2, True, False)
