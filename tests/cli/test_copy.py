"""`flowfn copy`, in each direction."""

import random
from functools import partial

import pytest

from flowfn import (
    DatabaseCache,
    DatabaseStore,
    StorageError,
    Worker,
    entrypoint,
    interrupt,
    receive,
    task,
)
from flowfn._api.copying import copy
from flowfn._savers import copying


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
