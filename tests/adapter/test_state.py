import pytest

from flowfn import (
    Command,
    InMemorySaver,
    InterruptClosed,
    InvalidAnswer,
    SerializationError,
    ThreadBusy,
    ThreadConflict,
    UsageError,
    continue_as_new,
    entrypoint,
    interrupt,
    task,
)
from flowfn._savers import memory, results
from tests.trials.chat_size import make_chat, text

THREAD = {"configurable": {"thread_id": "t"}}


def history(flow, config=THREAD):
    return list(flow.get_state_history(config))[::-1]


def outline(flow):
    return [(s.metadata["step"], s.metadata["source"], s.values) for s in history(flow)]


@pytest.fixture
def add(saver):
    @entrypoint(checkpointer=saver)
    def add(x, *, previous=0):
        return previous + (interrupt("How much?", response_schema=int) if x == "ask" else x)

    return add


def test_runs_of_a_thread_are_checkpoints(add):
    thread = add.thread("t")
    thread.start(1)
    thread.start("ask")
    thread.enqueue(10)
    assert outline(add) == [(-1, "input", None), (0, "loop", 1), (1, "input", 1)]
    thread.resume(2)
    thread.resume()
    assert outline(add)[3:] == [(2, "loop", 3), (3, "input", 3), (4, "loop", 13)]
    assert [s.parent_config for s in history(add)[1:]] == [s.config for s in history(add)[:-1]]


def test_a_thread_sees_updates_and_branches(add):
    thread = add.thread("t", labels={"team": "a"})
    thread.start(1)
    add.update_state(THREAD, 10)
    assert (thread.outcome().value, thread.outcome().labels) == (10, {"team": "a"})
    with pytest.raises(ThreadConflict):
        thread.run(1)
    add.invoke("ask", history(add)[1].config)
    assert thread.resume(5).value == 6


def test_a_run_that_continues_as_new_has_no_end(saver):
    @entrypoint(checkpointer=saver)
    def down(n):
        return continue_as_new(n - 1) if n else "end"

    down.invoke(1, THREAD)
    assert down.invoke(None, history(down)[0].config) == "end"
    assert [(step, source) for step, source, _ in outline(down)] == [
        *[(-1, "input"), (0, "input"), (1, "loop")],
        *[(0, "fork"), (1, "input"), (2, "loop")],
    ]


def test_a_branch_changes_no_earlier_checkpoint(add):
    for given in (1, "ask", Command(resume=2), "ask"):
        add.invoke(given, THREAD)
    before = history(add)
    assert add.invoke(Command(resume=7), before[2].config) == 8
    assert add.invoke(Command(resume=9), before[4].config) == 12
    assert add.invoke(100, before[1].config) == 101
    assert history(add)[:5] == before


def test_a_refused_answer_makes_no_branch(add):
    for given in ("ask", Command(resume=2), "ask"):
        add.invoke(given, THREAD)
    before = history(add)
    with pytest.raises(InvalidAnswer):
        add.invoke(Command(resume="many"), before[0].config)
    with pytest.raises(InterruptClosed, match="no interrupt waiting"):
        add.invoke(Command(resume=1), before[1].config)
    assert history(add) == before
    assert add.invoke(Command(resume=3), THREAD) == 5


def test_a_branch_keeps_earlier_answers_and_reopens_parallel_questions(saver):
    ran = []

    @task
    def ask(question):
        return interrupt(question)

    @task
    def note(what):
        ran.append(what)

    @entrypoint(checkpointer=saver)
    def form(_):
        name = interrupt("name")
        note("before").result()
        asked = [ask("a"), ask("b")]
        answers = [name, *(each.result() for each in asked)]
        note("after").result()
        return answers

    def answers(suffix):
        asked = history(form)[0].interrupts
        return Command(resume={each.id: each.value + suffix for each in asked})

    form.invoke(1, THREAD)
    form.invoke(Command(resume="Ada"), THREAD)
    assert form.invoke(answers("1"), THREAD) == ["Ada", "a1", "b1"]
    assert form.invoke(answers("2"), history(form)[0].config) == ["Ada", "a2", "b2"]
    assert ran == ["before", "after", "after"]


def test_a_running_thread_can_be_read_but_not_edited(saver):
    @entrypoint(checkpointer=saver)
    def busy(_):
        state = busy.get_state(THREAD)
        with pytest.raises(ThreadBusy):
            busy.update_state(THREAD, 1)
        return state.next

    assert busy.invoke(1, THREAD) == ("busy",)


def test_a_cancelled_run_waits_for_nothing(add):
    add.invoke("ask", THREAD)
    add.thread("t").cancel()
    assert add.get_state(THREAD).interrupts == ()


def test_a_checkpoint_belongs_to_its_thread(add):
    add.invoke(1, THREAD)
    add.thread("other").start(2)
    config = {"configurable": {**history(add)[1].config["configurable"], "thread_id": "other"}}
    assert add.get_state(config).metadata is None
    assert history(add, config) == []
    for call in (lambda: add.invoke(None, config), lambda: add.update_state(config, 1)):
        with pytest.raises(UsageError, match="has no checkpoint"):
            call()


def test_misuse(add):
    def page(**options):
        return list(add.get_state_history(THREAD, **options))

    for call, message in [
        (lambda: add.get_state({}), "thread_id"),
        (lambda: add.get_state("t"), "A config is a dict"),
        (lambda: entrypoint(lambda x: x).get_state(THREAD), "no checkpointer"),
        (lambda: add.update_state(THREAD, 1, as_node="other"), "one node, 'add'"),
        (lambda: page(limit=-1), "limit="),
        (lambda: page(filter="loop"), "filter="),
        (lambda: page(before={"configurable": {"checkpoint_id": "x"}}), "before="),
    ]:
        with pytest.raises(UsageError, match=message):
            call()
    with pytest.raises(SerializationError, match="changed nothing"):
        add.update_state(THREAD, (x for x in ()))
    assert history(add) == []


def test_reading_takes_no_more_work_as_a_thread_grows(monkeypatch):
    opened, open_raw = [], memory.open_database
    monkeypatch.setattr(
        memory, "open_database", lambda *a, **k: opened.append(open_raw(*a, **k)) or opened[-1]
    )
    # Otherwise the runs' random ids decide whether a recent result takes one delta or two.
    monkeypatch.setattr(results, "_LEVELS", results._LEVELS[:1])
    chat = make_chat(InMemorySaver())

    def instructions_after(turns):
        for turn in range(turns):
            chat.thread("t").start(text(turn))
        count = []
        opened[0].set_progress_handler(lambda: count.append(1), 1)
        chat.get_state(THREAD)
        assert len(list(chat.get_state_history(THREAD, limit=2))) == 2
        next(chat.get_state_history(THREAD))
        opened[0].set_progress_handler(None, 1)
        return len(count)

    assert 0 < instructions_after(5) == instructions_after(100)


def test_a_chat_that_branches_at_each_turn_is_stored_once():
    chat = make_chat(saver := InMemorySaver())
    for turn in range(30):
        chat.invoke(text(turn), THREAD)
        chat.invoke(text(-turn - 100), chat.get_state(THREAD).parent_config)
    sql = "SELECT sum(length(value)) FROM flowfn_results"
    [(size,)] = saver._saver.read(lambda tables: tables.rows(sql), may_block=True).result()
    assert size < 30 * 2000
    assert [len(s.values) for s in history(chat)[1::2]] == [n // 2 * 2 + 2 for n in range(60)]


def test_a_fork_of_an_edited_thread_has_the_edit(add):
    add.invoke(1, THREAD)
    add.update_state(THREAD, 10)
    fork = add.thread("t").fork("copy")
    assert fork.outcome().value == 10
    assert fork.start(5).value == 15


def test_streamed_checkpoints_are_those_of_the_history(add):
    streamed = list(add.stream(1, THREAD, stream_mode="checkpoints"))
    streamed += add.stream(2, THREAD, stream_mode="checkpoints")
    streamed += add.stream(3, history(add)[1].config, stream_mode="checkpoints")
    streamed += add.stream(None, history(add)[2].config, stream_mode="checkpoints")
    assert [(each["config"], each["metadata"]) for each in streamed] == [
        (each.config, each.metadata) for each in history(add)
    ]
