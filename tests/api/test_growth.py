"""Large journals and long backlogs are read in pages, and a slow loop is warned of."""

import asyncio

import pytest

from flowfn import InMemorySaver, StorageError, entrypoint, interrupt, receive, task
from flowfn._savers import paging
from flowfn._savers.tables import Tables
from flowfn.testing import FakeClock


@pytest.fixture
def small_pages(monkeypatch):
    monkeypatch.setattr(paging, "MOST_AT_ONCE", 100)
    monkeypatch.setattr(paging, "_PAGE_BYTES", 200)


async def unreadable(*args, **kwargs):
    raise StorageError("The disk is gone.")


def test_paged_values_replay_in_any_order_and_in_a_fork(saver, small_pages):
    ran, order = [], list(range(12))

    @task
    def text(number):
        ran.append(number)
        if number == 5:
            raise ValueError("five")
        return str(number) * 40

    @entrypoint(checkpointer=saver)
    def flow():
        first = interrupt("first")
        found = dict(zip(order, text.map(order, return_exceptions=True), strict=True))
        return first, [str(found[number]) for number in range(12)], interrupt("second")

    thread = flow.thread("t")
    thread.run()
    thread.resume("a")
    order.reverse()
    fork = thread.fork("f")
    fork.resume()
    texts = ["five" if number == 5 else str(number) * 40 for number in range(12)]
    assert thread.resume("b").value == ("a", texts, "b")
    assert fork.resume("c").value == ("a", texts, "c")
    assert sorted(ran) == list(range(12))


@pytest.mark.parametrize("what", ["value", "message"])
def test_a_page_that_cannot_be_read_stops_the_attempt_and_loses_nothing(
    saver, small_pages, monkeypatch, what
):
    @entrypoint(checkpointer=saver)
    def flow():
        try:
            text = task(str.upper)("a" * 200).result()
            interrupt("go on?")
            return text, [receive("job") for _ in range(20)]
        except Exception:
            return "the flow caught it"

    thread, front = flow.thread("t"), Tables.waiting_messages
    thread.run()
    for number in range(20):
        thread.send("job", number)

    def only_the_front(tables, thread, limit, topic=None, after=0):
        return unreadable() if after else front(tables, thread, limit, topic)

    with monkeypatch.context() as patch, pytest.raises(StorageError, match="disk is gone"):
        if what == "value":
            patch.setattr(paging, "values_at", unreadable)
        else:
            patch.setattr(Tables, "waiting_messages", only_the_front)
        thread.resume(True)
    assert thread.outcome().status == "crashed"
    assert thread.resume().value == ("A" * 200, list(range(20)))


def test_a_topic_is_found_behind_the_backlog_of_another(saver):
    @entrypoint(checkpointer=saver)
    def flow():
        return receive("stop"), receive("stop"), [receive("job") for _ in range(70)]

    thread = flow.thread("t")
    for number in range(70):
        thread.send("job", number)
    thread.send("stop", "a")
    assert thread.run().status == "paused"
    thread.send("stop", "b")
    assert thread.outcome().status == "queued"
    assert thread.resume().value == ("a", "b", list(range(70)))


def test_a_message_sent_during_an_attempt_is_found_behind_a_backlog(saver):
    @task
    def post():
        flow.thread("t").send("stop", "now")

    @entrypoint(checkpointer=saver)
    def flow():
        post().result()
        return receive("stop")

    for number in range(30):
        flow.thread("t").send("job", number)
    assert flow.thread("t").run().value == "now"


def test_messages_that_are_given_back_beyond_the_front_are_received_once(saver):
    @task
    async def hoard():
        return [receive("job") for _ in range(12)], interrupt("never answered")

    @task
    async def question():
        return interrupt("enough?", key="enough")

    @task
    async def commit():
        pass

    @entrypoint(checkpointer=saver)
    async def flow():
        hoarding = hoard()
        await question()
        hoarding.cancel()
        await commit()
        return [receive("job") for _ in range(60)], receive("job", timeout=0, default=None)

    thread = flow.thread("t")
    for number in range(60):
        thread.send("job", number)
    asyncio.run(thread.arun())
    assert asyncio.run(thread.aresume(True, to="enough")).value == (list(range(60)), None)


@pytest.mark.parametrize(
    ("seconds_a_turn", "turns", "warnings"), [(0.05, 25, 1), (0.001, 25, 0), (10, 3, 0)]
)
def test_a_loop_whose_replay_gets_slow_is_warned_of_once(caplog, seconds_a_turn, turns, warnings):
    @task
    def slow_when_live(seconds):
        clock.advance(seconds)

    @entrypoint(checkpointer=InMemorySaver())
    def flow():
        while True:
            clock.advance(seconds_a_turn)
            slow_when_live(interrupt("how long?")).result()

    with FakeClock() as clock:
        thread = flow.thread("t")
        thread.run()
        for _ in range(turns):
            thread.resume(60)
            thread.resume()  # It gets no further, which does not count.
    assert caplog.text.count("continue_as_new()") == warnings
    assert thread.doubts() == []
