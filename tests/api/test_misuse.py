"""Each error names what is wrong, and shows the fix."""

import threading

import pytest

from flowfn import (
    Command,
    FlowError,
    InMemorySaver,
    LimitExceeded,
    RetryPolicy,
    SerializationError,
    ThreadConflict,
    UnknownThread,
    UsageError,
    current_step,
    entrypoint,
    interrupt,
    task,
)
from tests.hosts.support import LOOPS, call, on_loop

CONFIG = {"configurable": {"thread_id": "t"}}


def generator():
    yield


async def agenerator():
    yield


@task
async def fetch():
    return 1


@entrypoint
def plain(x):
    return x


@entrypoint(checkpointer=InMemorySaver())
def stored(x):
    return x


@pytest.mark.parametrize(
    ("misuse", "fix"),
    [
        (lambda: interrupt("Sure?"), "outside a flow.*@entrypoint"),
        (lambda: task(lambda: interrupt("Sure?"))().result(), "outside a flow.*@entrypoint"),
        (lambda: current_step(), "inside one"),
        (lambda: task(generator), r"generator\(\).*Return a list"),
        (lambda: task(agenerator), r"agenerator\(\).*Return a list"),
        (lambda: entrypoint(generator), r"@entrypoint.*Return a list"),
        (lambda: entrypoint()(agenerator), r"@entrypoint.*Return a list"),
        (lambda: task("quote"), r"@task\(name='quote'\)"),
        (lambda: entrypoint("runs.db"), r"@entrypoint\(checkpointer='runs.db'\)"),
        (lambda: task(abs, name=""), "name="),
        (lambda: task(abs, timeout="1s"), "seconds or a timedelta"),
        (lambda: task(abs, timeout=-1), "not negative"),
        (lambda: task(abs, timeout=1, inline=True), "Drop one"),
        (lambda: task(abs, retry_policy=True), "RetryPolicy"),
        (lambda: task(abs, retry_policy=RetryPolicy), "RetryPolicy"),
        (lambda: task(abs, retry_policy=0), "at least 1"),
        (lambda: task(abs, retry_policy=RetryPolicy(retry_on="KeyError")), "retry_on"),
        (lambda: task(abs, ignore=["y"]), "y"),
        (lambda: task(lambda: fetch.fn())().result(), "async def"),
        (lambda: entrypoint(abs, checkpointer=InMemorySaver), r"InMemorySaver\(\), not the class"),
        (lambda: entrypoint(abs, checkpointer="mysql://db"), "sqlite:///"),
        (lambda: plain.thread(None), "thread id"),
        (lambda: plain.thread(""), "thread id"),
        (lambda: plain.thread("a\0"), "NUL"),
        (lambda: plain.thread("t", durability="fast"), "'sync', 'async', 'exit'"),
        (lambda: plain.thread("t", if_unfinished="ignore"), "'continue'"),
        (lambda: plain.thread("t", labels={"n": 1}), "text to text"),
        (lambda: plain.thread("t").resume(to="key"), "Pass the value"),
        (lambda: plain.threads(status="waiting"), "'paused'"),
        (lambda: plain.threads(limit=-1), "limit="),
        (lambda: plain.invoke(Command(resume=1), CONFIG), "checkpointer="),
        (lambda: stored.invoke(1), "'thread_id'"),
        (lambda: stored.invoke(1, "t"), "'thread_id'"),
    ],
)
def test_usage_errors(misuse, fix):
    with pytest.raises(UsageError, match=fix):
        misuse()


@pytest.mark.parametrize("decorator", [task, entrypoint])
def test_an_unknown_option_lists_the_known_ones(decorator):
    with pytest.raises(TypeError, match=r"retries=.*retry_policy"):
        decorator(retries=3)


def test_a_thread_id_has_at_most_1024_bytes():
    with pytest.raises(LimitExceeded, match=r"1,024.*hash"):
        plain.thread("é" * 513)


def test_wrong_arguments_store_no_run():
    with pytest.raises(TypeError, match="'x'"):
        plain.thread("t").run()
    assert plain.threads() == []


def test_pausing_without_a_checkpointer():
    with pytest.raises(FlowError, match=r"no checkpointer.*\.thread\(id\)\.run"):
        entrypoint(lambda: interrupt("Sure?"))()


@pytest.mark.parametrize("method", ["resume", "answer", "outcome", "steps", "runs"])
def test_an_unknown_thread(saver, method):
    flow = entrypoint(abs, checkpointer=saver)
    with pytest.raises(UnknownThread, match=r"'typo'.*run\("):
        call("sync", flow.thread("typo"), method, *[True] * (method in ("resume", "answer")))
    assert flow.threads() == []


@pytest.mark.parametrize("answer", [[], [True]])
def test_resuming_a_finished_thread(saver, answer):
    thread = entrypoint(abs, checkpointer=saver).thread("t")
    thread.run(-1)
    with pytest.raises(FlowError, match=r"'t'.*(done|finished).*start\("):
        thread.resume(*answer)
    assert thread.outcome().value == 1


@pytest.mark.parametrize("method", ["run", "start", "resume", "answer", "outcome", "delete"])
def test_a_thread_of_another_flow(saver, method):
    mine = entrypoint(lambda x: interrupt(x), checkpointer=saver, name="mine").thread("t")
    other = entrypoint(abs, checkpointer=saver, name="other").thread("t", if_unfinished="cancel")
    mine.run(1)
    with pytest.raises(ThreadConflict, match=r"mine.*other"):
        call("sync", other, method, *[1] * (method not in ("outcome", "delete")))
    assert mine.resume("yes").value == "yes"


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("where", ["flow", "inline task", "outside"])
def test_a_result_that_would_block_the_loop_for_good(where, loop):
    def block():
        return fetch().result()

    async def main():
        if where == "inline task":
            future = fetch()
            return task(lambda: future.result(), inline=True)()
        return block()

    with pytest.raises(UsageError, match=r"await fetch\("):
        on_loop(loop, main if where == "outside" else entrypoint(main))


def test_a_result_that_cannot_be_stored_fails_its_step_with_no_retry(saver):
    ran = []

    @task(retry_policy=3)
    def connect():
        ran.append(1)
        return threading.Lock()

    with pytest.raises(SerializationError, match=r"connect\(\).*lock"):
        entrypoint(lambda: connect().result(), checkpointer=saver)()
    assert ran == [1]


def test_returning_a_future_from_a_stored_flow(saver):
    with pytest.raises(SerializationError, match="result"):
        entrypoint(lambda: fetch(), checkpointer=saver)()


def test_an_unknown_option_is_told_all_the_known_ones():
    with pytest.raises(TypeError, match=r"no option inlined=\. It has inline, name,"):
        task(inlined=True)
    with pytest.raises(TypeError, match=r"no option workers=\. It has return_exceptions, shared,"):
        task(abs).map([1], workers=2)


@pytest.mark.parametrize("address", ["host=h password=hunter2", "postgresql:/u:hunter2@h/d"])
def test_a_mistyped_address_does_not_become_a_file(address):
    with pytest.raises(UsageError, match="takes a file's path, or a URL") as refusal:
        entrypoint(lambda: 1, checkpointer=address)
    assert "hunter2" not in str(refusal.value)


def test_deleting_a_thread_checks_its_id():
    with pytest.raises(UsageError, match="lone surrogate"):
        InMemorySaver().delete_thread("a\udc80")
