import asyncio
import subprocess
import sys
import threading
from contextlib import aclosing
from itertools import islice

import pytest
import trio

from flowfn import (
    InMemorySaver,
    RetryPolicy,
    UnknownThread,
    UsageError,
    entrypoint,
    interrupt,
    task,
)
from flowfn._api.waits import continue_as_new, receive, sleep
from flowfn._runs import watching
from flowfn._savers.journal_reader import JournalReader


@task(inline=True)
def leaf(n):
    return n


@task(inline=True)
def branch(n):
    return leaf(n) + leaf(n + 1)


def ask(n):
    return branch(n), interrupt("ok?"), leaf(9)


def thread_of(saver, body, **options):
    return entrypoint(checkpointer=saver)(body).thread("t", **options)


def told(events):
    return [
        e.status if e.kind == "status" else f"{e.step.name.rpartition('.')[2]} {e.kind}"
        for e in events
    ]


def assert_any_cursor_goes_on(thread, events, **options):
    for at, event in enumerate(events):
        rest = thread.watch(after=event.cursor, timeout=10, **options)
        wanted = len(events) - at - 1 if options else None
        assert list(islice(rest, wanted)) == events[at + 1 :]


@pytest.mark.parametrize("page", [1, 2, 500])
@pytest.mark.parametrize("durability", ["sync", "exit"])
def test_events_come_in_order_however_they_were_committed(saver, durability, page, monkeypatch):
    monkeypatch.setattr(watching, "_PAGE", page)
    thread = thread_of(saver, ask, durability=durability)
    thread.run(1)
    first = list(thread.watch())
    assert told(first) == [
        *("running", "branch started", "leaf started", "leaf ended", "leaf started", "leaf ended"),
        *("branch ended", "interrupt started", "interrupt waiting", "paused"),
    ]
    assert first[-1].summary == "'ok?'"
    assert first[-2].step.id == thread.outcome().interrupts[0].id
    assert_any_cursor_goes_on(thread, first)
    thread.resume(True, by="ops")
    rest = list(thread.watch(after=first[-1].cursor))
    assert told(rest) == ["running", "interrupt ended", "leaf started", "leaf ended", "done"]
    ended = {e.step.id: e.step for e in first + rest if e.kind == "ended"}
    assert ended == {step.id: step for step in thread.steps()}


def test_a_second_pause_is_told_though_the_status_is_the_same(saver):
    thread = thread_of(saver, lambda: [interrupt("a"), interrupt("b")])
    thread.run()
    *_, paused = thread.watch()
    thread.resume(1)
    assert told(thread.watch(after=paused.cursor))[-2:] == ["interrupt waiting", "paused"]


@pytest.mark.parametrize(
    ("body", "last"),
    [
        (lambda: sleep(3600), ["sleep waiting", "sleeping"]),
        (lambda: receive("mail"), ["receive waiting", "paused"]),
    ],
)
def test_other_waits(saver, body, last):
    thread = thread_of(saver, body)
    thread.run()
    assert told(thread.watch())[-2:] == last


def test_retries_and_failures(saver):
    errors = [KeyError("first"), KeyError("second")]

    @task(
        retry_policy=RetryPolicy(
            max_attempts=2, initial_interval=0, jitter=False, retry_on=KeyError
        )
    )
    def flaky():
        if errors:
            raise errors.pop(0)

    thread = thread_of(saver, lambda: flaky().result())
    with pytest.raises(KeyError):
        thread.run()
    events = list(thread.watch())
    assert told(events) == [
        *("running", "flaky started", "flaky retried", "flaky ended", "flaky reopened", "failed")
    ]
    assert (events[2].step.result, events[2].step.attempts) == ("KeyError: 'first'", 2)
    assert events[3].step.status == "failed"
    assert_any_cursor_goes_on(thread, events)
    thread.resume()
    assert told(thread.watch(after=events[-1].cursor)) == ["running", "flaky ended", "done"]


@pytest.mark.parametrize("page", [1, 500])
def test_voided_steps_have_their_old_ids_and_redone_ones_their_new(saver, page, monkeypatch):
    monkeypatch.setattr(watching, "_PAGE", page)
    thread = thread_of(saver, lambda: branch(1))
    for _ in range(2):
        thread.run()
        old = thread.steps()
        thread.redo("branch")
    thread.run()
    events = list(thread.watch())

    def last_three(kind):
        return [(e.step.id, e.step.parent_id) for e in events if e.kind == kind][-3:]

    assert last_three("voided") == [(step.id, step.parent_id) for step in old]
    assert last_three("started") == [(step.id, step.parent_id) for step in thread.steps()]
    assert_any_cursor_goes_on(thread, events)


def test_follow_goes_through_runs_in_the_order_in_which_they_ran(saver):
    def body(n):
        if n == 0:
            interrupt("go?")
        if n in (0, 1):
            continue_as_new(n + 1)
        return leaf(n)

    thread = thread_of(saver, body)
    thread.run(0)
    thread.enqueue(10)
    events = thread.watch(follow=True, timeout=10)
    seen = list(islice(events, 4))
    assert seen[-1].status == "paused"
    thread.resume(True)
    thread.resume()
    thread.start(20)
    for event in events:
        seen.append(event)
        if event.kind == "status" and event.summary == "20":
            break
    ends = [e.summary for e in seen if e.kind == "status" and e.status == "done"]
    assert ends == ["continued as new", "continued as new", "2", "10", "20"]
    assert_any_cursor_goes_on(thread, seen[4:], follow=True)


WORKER = """
import sys
from flowfn import entrypoint, task

@task(inline=True)
def tick(n):
    return n

@entrypoint(checkpointer=sys.argv[1], name="ticks")
def ticks():
    print(flush=True)
    for line in sys.stdin:
        tick(int(line))

ticks.thread("t").run()
"""


@pytest.mark.slow
def test_another_process_is_followed_live_until_it_is_killed(tmp_path):
    path = str(tmp_path / "runs.db")
    thread = entrypoint(checkpointer=path, name="ticks")(lambda: None).thread("t")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", WORKER, path], **pipes) as worker:
        worker.stdout.readline()
        events = thread.watch(timeout=30)
        assert next(events).status == "running"
        for n in range(3):
            print(n, file=worker.stdin, flush=True)
            assert [next(events).step.result for _ in range(2)] == [None, str(n)]
        worker.kill()
    assert next(events).status == "crashed"
    thread.cancel()
    assert told(events) == ["cancelled"]


@pytest.mark.parametrize("run", [lambda main: asyncio.run(main()), trio.run])
def test_async_readers_get_the_same_and_may_leave_early(saver, run):
    thread = thread_of(saver, ask)
    thread.run(1)

    async def main():
        async for _ in thread.awatch(follow=True):
            break
        async with aclosing(thread.awatch()) as events:
            return [event async for event in events]

    assert run(main) == list(thread.watch())


def test_a_cancelled_wait_loses_nothing(saver):
    thread = thread_of(saver, ask)
    thread.run(1)
    *_, paused = thread.watch()

    async def main():
        events = thread.awatch(after=paused.cursor, follow=True)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(anext(events), 0.02)
        await thread.aresume(True)
        return [await anext(events) for _ in range(5)]

    assert asyncio.run(main()) == list(thread.watch(after=paused.cursor))


def test_a_reader_holds_no_thread_between_events():
    thread = thread_of(InMemorySaver(), ask)
    thread.run(1)
    events = thread.watch(follow=True)
    next(events)
    for other in threading.enumerate():
        if other.name == "flowfn":
            other.join(10)
            assert not other.is_alive()


def test_a_poll_reads_one_page_of_what_is_new(monkeypatch):
    thread = thread_of(InMemorySaver(), lambda: [[leaf(n) for n in range(2000)], interrupt("ok?")])
    thread.run()
    *_, paused = thread.watch()
    thread.resume(True)
    counts, select = [], JournalReader._select

    async def counting(*query):
        counts.append(len(found := await select(*query)))
        return found

    monkeypatch.setattr(JournalReader, "_select", counting)
    assert len(list(thread.watch(after=paused.cursor))) == 3
    assert 0 < sum(counts) < 10
    assert sum(1 for _ in thread.watch()) == 4005
    assert max(counts) <= watching._PAGE


@pytest.mark.parametrize("cursor", ["", "abc", 7, "a-1-1-1-nope", f"a-1-1-{'9' * 30}-done"])
def test_what_is_no_cursor_is_refused_at_once(saver, cursor):
    with pytest.raises(UsageError, match="`cursor` of an event"):
        thread_of(saver, ask).watch(after=cursor)


def test_a_cursor_from_elsewhere_is_refused(saver):
    flow = entrypoint(checkpointer=saver)(ask)
    for id in "ab":
        flow.thread(id).run(1)
    cursor = next(flow.thread("a").watch()).cursor
    for id, wrong in [("b", cursor), ("a", cursor.replace("-1-running", "-999-running"))]:
        with pytest.raises(UsageError, match="is no place in thread"):
            next(flow.thread(id).watch(after=wrong))


def test_a_missing_a_silent_and_a_deleted_thread(saver):
    thread = thread_of(saver, ask)
    with pytest.raises(UnknownThread):
        next(thread.watch())
    thread.enqueue(1)
    silent, deleted = thread.watch(timeout=0), thread.watch()
    assert next(silent).status == next(deleted).status == "queued"
    with pytest.raises(TimeoutError, match="is queued"):
        next(silent)
    thread.delete()
    thread.enqueue(1)
    with pytest.raises(UnknownThread, match="was deleted"):
        next(deleted)


@pytest.mark.parametrize("durability", ["sync", "async"])
def test_a_reader_that_keeps_reconnecting_to_parallel_work_misses_nothing(saver, durability):
    spread = task(lambda n: branch(n))
    thread = thread_of(saver, lambda: spread.map(range(40), concurrency=8), durability=durability)
    thread.enqueue()
    seen = [next(thread.watch())]
    worker = threading.Thread(target=thread.resume)
    worker.start()
    while more := list(islice(thread.watch(after=seen[-1].cursor, timeout=30), 7)):
        seen += more
    worker.join()
    assert told(seen).count("running") == 1
    assert [e for e in seen if e.kind != "status"] == list(thread.watch())[1:-1]
    assert [e.step.id for e in seen if e.kind == "started"] == [s.id for s in thread.steps()]
