"""What an encrypted database gives away, and that all else works on it as usual."""

import operator
import re
from concurrent.futures import ProcessPoolExecutor
from typing import Annotated, Literal, TypedDict

import pytest

from flowfn import (
    CachePolicy,
    DatabaseCache,
    DatabaseStore,
    FlowWarning,
    InMemorySaver,
    RetryPolicy,
    SqliteSaver,
    StorageError,
    check_runs,
    entrypoint,
    interrupt,
    prune,
    receive,
    task,
)
from flowfn._encryption.columns import TABLES, plan_of
from flowfn._savers import schema
from flowfn.graph import START, StateGraph
from tests.cli.support import copy
from tests.encryption.support import MARKER, NEW, OLD, order_on, quote, ran
from tests.trials.chat_size import text

RETRY = RetryPolicy(max_attempts=2, initial_interval=0, jitter=False, retry_on=ValueError)


class State(TypedDict):
    lines: Annotated[list, operator.add]


def put_the_marker_everywhere(saver):
    store = DatabaseStore(saver, index={"embed": lambda texts: [[1.0, 2.0] for _ in texts]})

    @task(changes="rows")
    def add(rows, row=MARKER):
        rows.append(row)

    @task(on_mismatch="reuse")
    def add_unannounced(rows):
        rows.append(MARKER)

    @task(cache_policy=CachePolicy())
    def cached(word):
        return word * 2

    @task(retry_policy=RETRY)
    def fail(word):
        raise ValueError(word)

    @entrypoint(checkpointer=saver, cache=DatabaseCache(saver))
    def flow(word, default=MARKER):
        add(rows := []).result()
        add_unannounced([]).result()
        assert cached(word).result() == word * 2
        answer = interrupt(f"{word}?", response_schema=Literal[MARKER, "no"])
        assert (rows, answer, receive("mail")) == ([MARKER], MARKER, MARKER)
        fail(word).result()

    thread = flow.thread("everything")
    with pytest.warns(FlowWarning):
        assert thread.run(MARKER).interrupts[0].value == f"{MARKER}?"
    thread.send("mail", MARKER)
    thread.send("unread", MARKER)
    with pytest.raises(ValueError, match=MARKER):
        thread.resume(MARKER, by=MARKER)
    assert MARKER in thread.outcome().summary and thread.doubts()
    assert thread.fork("forked", before="fail").steps()[0].args == thread.steps()[0].args

    store.put(("users",), "ada", {"word": MARKER})
    [found] = store.search(("users",), query="word", filter={"word": MARKER})
    assert found.score == pytest.approx(1)

    graph = StateGraph(State).add_node("say", lambda state: {"lines": [MARKER]})
    graph = graph.add_edge(START, "say").compile(checkpointer=saver)
    config = {"configurable": {"thread_id": "graph"}, "metadata": {"word": MARKER}}
    graph.invoke({"lines": [MARKER]}, config)
    graph.update_state(config, {"lines": [MARKER]})
    assert graph.get_state(config).values == {"lines": [MARKER] * 3}


def test_a_marker_is_found_nowhere(database, cli):
    put_the_marker_everywhere(database.open(OLD))
    assert database.shows("everything")
    assert not database.shows(MARKER) and not database.shows(OLD)
    assert not database.shows("test_secrecy.py")  # As tracebacks and doubts name it.
    shown = cli([OLD], "show", "everything", "--db", database.location).out
    assert f"ValueError: {MARKER}" in shown and "test_secrecy.py" in shown
    assert MARKER in cli([OLD], "ls", "--db", database.location).out


def test_a_plain_database_loses_the_marker_when_it_is_encrypted(database, cli):
    put_the_marker_everywhere(plain := database.open())
    order_on(plain).thread("deleted").run(MARKER * 2000)
    plain.delete_thread("deleted")
    before = cli([], "show", "everything", "--json", "--db", database.location).json
    assert database.shows(MARKER)
    assert cli([OLD], "encrypt", "--db", database.location).code == 0
    assert not database.shows(MARKER)
    assert cli([OLD], "show", "everything", "--json", "--db", database.location).json == before


@pytest.mark.slow
def test_an_agent_leaves_no_marker(tmp_path):
    from flowfn.agents import ScriptedModel, create_agent

    def echo(word: str) -> str:
        """Repeat a word."""
        return word

    with SqliteSaver(tmp_path / "runs.db", encrypt=OLD) as saver:
        model = ScriptedModel([("echo", {"word": MARKER}), MARKER])
        agent = create_agent(model, [echo], checkpointer=saver)
        config = {"configurable": {"thread_id": "t"}}
        agent.invoke({"messages": [MARKER]}, config)
        assert [m.text for m in agent.get_state(config).values["messages"]].count(MARKER) == 3
        assert not any(MARKER.encode() in file.read_bytes() for file in tmp_path.iterdir())


async def test_async_callers(database):
    @entrypoint(checkpointer=database.open(OLD))
    async def flow(item):
        return await quote(item), interrupt(item)

    thread = flow.thread("t", durability="async")
    await thread.arun(MARKER)
    assert (await thread.aoutcome()).interrupts[0].value == MARKER
    assert (await thread.aresume("a\0b")).value == (f"price of {MARKER}", "a\0b")
    assert MARKER in (await thread.asteps())[0].args
    assert not database.shows(MARKER)


def test_in_memory():
    thread = order_on(InMemorySaver(encrypt=OLD, secret="signed too")).thread("t")
    thread.run("pen")
    assert thread.resume(1).value == ("price of pen", 1)


def test_equal_values_and_their_fingerprints_are_stored_unalike(database):
    order = order_on(database.open(OLD))
    for name in "ab":
        order.thread(name).run(1234)
    [one, other] = database.sql("SELECT call, args, summary FROM flowfn_runs")
    assert all(map(operator.ne, one, other))


def test_a_chat_is_stored_once_and_survives_pruning(database):
    saver = database.open(OLD)

    @entrypoint(checkpointer=saver)
    def chat(line, *, previous=None):
        return [*(previous or []), line]

    lines = [text(n) for n in range(40)]
    for line in lines:
        chat.thread("t").start(line)
    [(size,)] = database.sql("SELECT sum(length(value)) FROM flowfn_results")
    assert size < 3 * len("".join(lines))  # Whole results would take 20 times as much.
    assert [run.value for run in chat.thread("t").runs()] == [lines[: n + 1] for n in range(40)]
    assert prune(saver, older_than=0).runs == 40


def test_a_copy_takes_the_key_of_its_target(database, tmp_path):
    with SqliteSaver(tmp_path / "old.db", encrypt=OLD) as old:
        put_the_marker_everywhere(old)
        order_on(old).thread("t").run(MARKER)
        copy(old, new := database.open(NEW))
    assert not database.shows(MARKER)
    assert "ok" in [found.verdict for found in check_runs(order_on(new))]
    copy(new, plain := InMemorySaver())
    ran.clear()
    for saver in new, plain:
        assert order_on(saver).thread("t").resume(1).value == (f"price of {MARKER}", 1)
        assert DatabaseStore(saver).get(("users",), "ada").value == {"word": MARKER}
    assert ran == []


def test_the_command_copies_a_plain_database_into_an_encrypted_one(database, cli, tmp_path):
    with SqliteSaver(tmp_path / "plain.db") as plain:
        order_on(plain).thread("t").run(MARKER)
        assert cli([NEW], "copy", plain.path, database.location).code == 0
        assert order_on(plain).thread("t").resume(1).status == "done"
    assert not database.shows(MARKER)
    assert cli([NEW], "answer", "t", MARKER, "--db", database.location).code == 0
    assert not database.shows(MARKER)
    assert order_on(database.open(NEW)).thread("t").resume().value[1] == MARKER


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_task_in_another_process(tmp_path):
    with SqliteSaver(tmp_path / "runs.db", encrypt=OLD) as saver, ProcessPoolExecutor(1) as pool:
        double = task(lambda word: word * 2, executor=pool)
        flow = entrypoint(lambda word: double(word).result(), checkpointer=saver)
        assert flow.thread("t").run(MARKER).value == MARKER * 2
        assert not any(MARKER.encode() in file.read_bytes() for file in tmp_path.iterdir())


def test_a_resumable_call_is_still_compared_with_others(tmp_path, monkeypatch):
    monkeypatch.setenv("FLOWFN_KEY", OLD)
    tries = iter([0, 1])

    @entrypoint(resumable=True)
    def job(word):
        return quote(word).result(), 1 / next(tries)

    class Job:
        size = 1

        @entrypoint(resumable=True)
        def run(self):
            raise ValueError

    ran.clear()
    with pytest.raises(ZeroDivisionError):
        job(MARKER)
    assert job(MARKER) == (f"price of {MARKER}", 1) and ran == [MARKER]
    one, other = Job(), Job()
    one.size, other.size = 1, 2
    with pytest.raises(ValueError):
        one.run()
    with pytest.raises(ValueError), pytest.warns(FlowWarning, match="Nothing was resumed"):
        other.run()
    assert not any(MARKER.encode() in file.read_bytes() for file in tmp_path.iterdir())


@pytest.mark.parametrize("value", ["substr(args, 1, 40)", "summary"])
def test_an_altered_cell_is_refused(database, value):
    thread = order_on(database.open(OLD)).thread("t")
    thread.run("pen")
    database.sql(f"UPDATE flowfn_runs SET args = {value}")
    with pytest.raises(StorageError, match="damaged value in a column `args`"):
        thread.resume(1)


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT id FROM flowfn_runs WHERE notes LIKE ?",
        "SELECT id FROM flowfn_runs WHERE id = ? AND call = ?",
        "SELECT id FROM flowfn_runs WHERE summary IS NULL",
        "SELECT * FROM flowfn_runs",
        "SELECT coalesce(preview, '') FROM flowfn_journal",
        "UPDATE flowfn_runs SET summary = 'text'",
        "UPDATE flowfn_runs SET notes = ? || notes",
        "INSERT INTO flowfn_results VALUES (?, lower(?), NULL, NULL)",
        "INSERT INTO flowfn_results SELECT place, ?, NULL, NULL FROM flowfn_journal",
    ],
)
def test_sql_that_looks_inside_a_sealed_column_is_refused(sql):
    with pytest.raises(AssertionError, match="is sealed"):
        plan_of(sql)


def test_each_table_is_sealed_or_known_to_hold_no_values():
    made = re.findall(r"CREATE TABLE (\w+)", " ".join(schema.FIRST_TABLES + schema.MIGRATION))
    has_text = {t for t in made if any(c.type in ("{text}", "{blob}") for c in schema.columns(t))}
    names_and_hashes = "meta ticks limits tickets starts workers"
    assert has_text - TABLES.keys() <= {f"flowfn_{name}" for name in names_and_hashes.split()}
