"""Calling, pausing, resuming, and what is injected."""

import asyncio
import sqlite3
import threading
from contextlib import closing
from dataclasses import dataclass

import aiosqlite
import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from pydantic import BaseModel

from tests.differential.harness import allows_late_task_result, differs, on, raised, same


@dataclass
class Shop:
    currency: str = "EUR"


class Verdict(BaseModel):
    approved: bool


def stored(lib, **options):
    return lib.entrypoint(checkpointer=lib.InMemorySaver(), **options)


def approval(lib, ran, saver=None):
    @lib.task
    def draft(topic):
        ran.append(topic)
        return f"On {topic}"

    @lib.entrypoint(checkpointer=saver or lib.InMemorySaver())
    def publish(topic):
        text = draft(topic).result()
        return {"text": text, "answer": lib.interrupt({"publish": text})}

    return publish


def quickly(lib, **options):
    return lib.RetryPolicy(initial_interval=0, jitter=False, **options)


@same
def test_tasks_in_parallel_and_nested(lib):
    @lib.task
    def square(n):
        return n * n

    @lib.task
    def total(numbers):
        return sum(future.result() for future in [square(n) for n in numbers])

    return lib.entrypoint()(lambda numbers: total(numbers).result()).invoke([1, 2, 3])


@same
async def test_async_tasks_are_gathered(lib):
    @lib.task
    async def square(n):
        return n * n

    @lib.entrypoint()
    async def squares(numbers):
        return await asyncio.gather(*map(square, numbers))

    return await squares.ainvoke([1, 2, 3])


@same
def test_pause_and_resume(lib):
    flow = approval(lib, ran := [])
    return flow.invoke("owls", on(1)), flow.invoke(lib.Command(resume="yes"), on(1)), ran


@same
async def test_a_sync_flow_under_ainvoke(lib):
    flow = approval(lib, ran := [])
    paused = await flow.ainvoke("owls", on("a"))
    return paused, await flow.ainvoke(lib.Command(resume={"edit": 1}), on("a")), ran


@same
def test_resume_by_id(lib):
    flow = approval(lib, [])
    (question,) = flow.invoke("owls", on("a"))["__interrupt__"]
    return flow.invoke(lib.Command(resume={question.id: 0}), on("a"))


@same
def test_questions_in_a_loop(lib):
    @stored(lib)
    def age(prompt):
        while not isinstance(answer := lib.interrupt(prompt), int):
            prompt = f"{answer!r} is no number"
        return answer

    inputs = ["Age?", lib.Command(resume="ten"), lib.Command(resume=10)]
    results = [age.invoke(each, on("a")) for each in inputs]
    return [each["__interrupt__"][0].value for each in results[:2]], results[2]


@same
def test_a_typed_answer(lib):
    flow = stored(lib)(lambda _: lib.interrupt("Go?", response_schema=Verdict))
    return flow.invoke(1, on("a")), flow.invoke(lib.Command(resume={"approved": True}), on("a"))


@same
def test_new_input_supersedes_a_pause(lib):
    flow = approval(lib, ran := [])
    flow.invoke("owls", on("a"))
    return flow.invoke("bats", on("a")), flow.invoke(lib.Command(resume=1), on("a")), ran


@same
def test_none_repeats_a_question_and_then_the_result(lib):
    flow = approval(lib, ran := [])
    inputs = ["owls", None, lib.Command(resume=1), None]
    return [flow.invoke(each, on("a")) for each in inputs], ran


@same
@allows_late_task_result
def test_none_continues_after_a_failure(lib):
    ran = []

    @lib.task
    def work(name):
        ran.append(name)
        if ran == ["first", "second"]:
            raise KeyError(name)
        return name

    flow = stored(lib)(lambda _: [work("first").result(), work("second").result()])
    return raised(flow.invoke, 1, on("a")), flow.invoke(None, on("a")), ran


@same
def test_none_with_nothing_to_continue(lib):
    flows = lib.entrypoint()(lambda x: x), stored(lib)(lambda x: x)
    return [isinstance(raised(f.invoke, None, on("a")), lib.EmptyInputError) for f in flows]


@same
def test_previous(lib):
    @stored(lib)
    def add(n, *, previous=None):
        return n + (previous or 0)

    return [add.invoke(n, on(thread)) for thread, n in [("a", 1), ("b", 5), ("a", 2), ("a", 0)]]


@same
def test_final_saves_another_value(lib):
    @stored(lib)
    def last(n, *, previous=None) -> lib.entrypoint.final[int, int]:
        return lib.entrypoint.final(value=previous, save=2 * n)

    return [last.invoke(n, on("a")) for n in (1, 2, 3)]


@same
def test_previous_through_the_runtime(lib):
    @lib.task
    def peek():
        return lib.get_runtime().previous

    flow = stored(lib)(lambda n: [n, lib.get_runtime().previous, peek().result()])
    return flow.invoke(1, on("a")), flow.invoke(2, on("a"))


@same
def test_config_reaches_flow_and_task(lib):
    def view(config):
        settings, metadata = config["configurable"], config["metadata"]
        shown = [metadata[key] for key in ("team", "thread_id", "langgraph_node")]
        return settings["thread_id"], settings["user"], config["tags"], shown

    @lib.task
    def inner():
        return view(lib.get_config())

    @stored(lib)
    def outer(_, config):
        return view(config), inner().result()

    return outer.invoke(1, {**on("a", user="ann"), "tags": ["t"], "metadata": {"team": "x"}})


@same
def test_with_config(lib):
    @lib.entrypoint()
    def show(_, config):
        return [config["configurable"].get(key) for key in "abc"], config.get("tags")

    bound = show.with_config({"configurable": {"a": 1, "b": 1}}, tags=["x"])
    return bound.invoke(0, {"configurable": {"b": 2}, "c": 3}), show.invoke(0)[0]


@same
def test_a_bound_thread(lib):
    flow = stored(lib)(lambda n: n).with_config(on("a"))
    return flow.invoke(1), flow.get_state({"configurable": {}}).values


@same
def test_context(lib):
    @lib.task
    def price(n):
        return f"{n} {lib.get_runtime(Shop).context.currency}"

    @lib.entrypoint(context_schema=Shop)
    def quote(n, runtime: lib.Runtime[Shop]):
        return runtime.context, price(n).result()

    return quote.invoke(1, context=Shop()), quote.invoke(2, context={"currency": "NOK"})


@same
def test_a_resume_brings_its_own_context(lib):
    flow = stored(lib)(lambda _: [lib.interrupt("?"), lib.get_runtime().context])
    flow.invoke(1, on("a"), context="first")
    return flow.invoke(lib.Command(resume=1), on("a"), context="second")


@same
def test_the_store_is_at_hand_in_three_ways(lib):
    @lib.task
    def read():
        return lib.get_store().get(("n",), "k").value

    @lib.entrypoint(store=lib.InMemoryStore())
    def flow(n, store: lib.BaseStore, runtime):
        store.put(("n",), "k", {"n": n})
        return read().result(), runtime.store.get(("n",), "k").value

    return flow.invoke(7)


@same
def test_the_getters_fail_outside_a_run(lib):
    getters = lib.get_config, lib.get_runtime, lib.get_store
    return [isinstance(raised(getter), RuntimeError) for getter in getters]


@same
def test_callbacks_reach_a_model(lib):
    seen = []

    class Spy(BaseCallbackHandler):
        def on_chat_model_start(self, *_, tags, metadata, **__):
            seen.append(("t" in tags, metadata["team"]))

    @lib.task
    def ask():
        return GenericFakeChatModel(messages=iter(["hi"])).invoke("?").content

    config = {"callbacks": [Spy()], "tags": ["t"], "metadata": {"team": "x"}}
    return lib.entrypoint()(lambda _: ask().result()).invoke(1, config), seen


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
@same
def test_durability(lib, durability):
    flow = approval(lib, ran := [])
    inputs = "owls", lib.Command(resume=1)
    return [flow.invoke(each, on("a"), durability=durability) for each in inputs], ran


@same
async def test_max_concurrency(lib):
    running, peaks = set(), []

    @lib.task
    async def work(n):
        running.add(n)
        for _ in range(20):
            await asyncio.sleep(0)
        peaks.append(len(running))
        running.remove(n)

    @lib.entrypoint()
    async def flow(n):
        await asyncio.gather(*map(work, range(n)))

    await flow.ainvoke(9, {"max_concurrency": 3})
    return len(peaks), max(peaks) <= 3


@same
def test_retries_end_at_max_attempts(lib):
    tries = []

    @lib.task(retry_policy=quickly(lib, max_attempts=4))
    def flaky():
        tries.append(lib.get_runtime().execution_info.node_attempt)
        raise ConnectionError("down")

    return raised(lib.entrypoint()(lambda _: flaky().result()).invoke, 1), tries


@same
def test_the_first_policy_that_fits_decides(lib):
    errors = [ValueError("c"), KeyError("b"), KeyError("a")]
    policies = [quickly(lib, retry_on=KeyError, max_attempts=9), quickly(lib, max_attempts=9)]

    @lib.task(retry_policy=policies)
    def flaky():
        raise errors.pop()

    return raised(lib.entrypoint()(lambda _: flaky().result()).invoke, 1), errors


@same
def test_a_flow_is_retried(lib):
    errors = [ConnectionError()]

    @lib.entrypoint(retry_policy=quickly(lib))
    def flow(n):
        if errors:
            raise errors.pop()
        return n

    return flow.invoke(3), errors


@same
def test_deprecated_spellings(lib):
    errors = [ConnectionError()]

    def flaky():
        if errors:
            raise errors.pop()
        return lib.get_runtime().context

    with pytest.warns(DeprecationWarning) as caught:
        step = lib.task(retry=quickly(lib))(flaky)
        flow = stored(lib, config_schema=Shop)(lambda _: step().result())
        result = flow.invoke(1, on("a"), context={"currency": "X"}, checkpoint_during=False)
    return result, len(caught)


@pytest.mark.parametrize("kind", [None, "run_timeout", "idle_timeout"])
@same
async def test_a_timeout_is_retried_and_then_raised(lib, kind):
    tries = []
    timeout = lib.TimeoutPolicy(**{kind: 0.03}) if kind else 0.03

    @lib.task(timeout=timeout, retry_policy=quickly(lib, max_attempts=2))
    async def hang():
        tries.append(1)
        await asyncio.Event().wait()

    @lib.entrypoint()
    async def flow(_):
        try:
            await hang()
        except lib.NodeTimeoutError:
            return "timed out", tries

    return await flow.ainvoke(1)


@same
def test_batch_runs_its_inputs_at_once(lib):
    together = threading.Barrier(3, timeout=10)

    @lib.entrypoint()
    def invert(n):
        together.wait()
        return 1 / n

    return invert.batch([1, 0, 4], return_exceptions=True), raised(invert.batch, [1, 0, 2])


@same
async def test_abatch_with_a_thread_each(lib):
    flow, configs = approval(lib, []), [on("a"), on("b")]
    paused = await flow.abatch(["owls", "bats"], configs)
    answers = [lib.Command(resume=1), lib.Command(resume=2)]
    return paused, await flow.abatch(answers, configs), await flow.abatch([])


@same
def test_version_2_of_invoke(lib):
    flow = approval(lib, [])
    return [flow.invoke(each, on("a"), version="v2") for each in ("owls", lib.Command(resume=1))]


@same
def test_sqlite_from_a_string_and_from_a_connection(lib, tmp_path):
    path, ran = str(tmp_path / "runs.db"), []
    with lib.SqliteSaver.from_conn_string(path) as saver:
        saver.setup()
        approval(lib, ran, saver).invoke("owls", on("a"))
    with closing(sqlite3.connect(path, check_same_thread=False)) as connection:
        flow = approval(lib, ran, lib.SqliteSaver(connection))
        return flow.invoke(lib.Command(resume=1), on("a")), ran


@same
async def test_async_sqlite(lib, tmp_path):
    path, ran = str(tmp_path / "runs.db"), []
    async with lib.AsyncSqliteSaver.from_conn_string(path) as saver:
        await saver.setup()
        await approval(lib, ran, saver).ainvoke("owls", on("a"))
    async with aiosqlite.connect(path) as connection:
        flow = approval(lib, ran, lib.AsyncSqliteSaver(connection))
        return await flow.ainvoke(lib.Command(resume=1), on("a")), ran


@same
def test_a_deleted_thread_begins_anew(lib):
    saver = lib.MemorySaver()
    flow = lib.entrypoint(checkpointer=saver)(lambda n, previous=None: [n, previous])
    flow.invoke(1, on("a"))
    saver.delete_thread("a")
    return flow.invoke(2, on("a"))


@same
def test_an_inner_flow_pauses_the_outer(lib):
    ran = []

    @lib.task
    def note(text):
        ran.append(text)

    @lib.entrypoint()
    def inner(n):
        note("inner").result()
        return n + lib.interrupt("More?")

    @lib.task
    def through_a_task(n):
        return inner.invoke(n)

    flow = stored(lib)(lambda n: [inner.invoke(n), through_a_task(10 * n).result()])
    inputs = 1, lib.Command(resume=2), lib.Command(resume=3)
    results = [flow.invoke(each, on("a")) for each in inputs]
    return [each["__interrupt__"][0].value for each in results[:2]], results[2], ran


@same
async def test_an_inner_flow_gets_the_config_and_context(lib):
    @lib.entrypoint()
    async def inner(n, config, runtime):
        return n, config["configurable"]["user"], runtime.context

    @lib.entrypoint()
    async def outer(n, config):
        return await inner.ainvoke(n), await inner.ainvoke(2, config, context="own")

    return await outer.ainvoke(1, {"configurable": {"user": "ann"}}, context="outer")


@same
def test_an_inner_flow_on_a_thread_of_its_own(lib):
    count = stored(lib)(lambda n, previous=None: n + (previous or 0))
    outer = stored(lib)(lambda n: [count.invoke(n), count.invoke(n, on("counter"))])
    return [outer.invoke(1, on("a")) for _ in range(3)]


@same
def test_batch_inside_a_flow(lib):
    double = lib.entrypoint()(lambda n: 2 * n)
    return stored(lib)(lambda numbers: double.batch(numbers)).invoke([1, 2, 2], on("a"))


@differs("Answers", flowfn="ThreadConflict", langgraph="first")
def test_an_answer_to_a_finished_run(lib):
    flow = stored(lib)(lambda _: lib.interrupt("?"))
    flow.invoke(1, on("a"))
    flow.invoke(lib.Command(resume="first"), on("a"))
    try:
        return flow.invoke(lib.Command(resume="second"), on("a"))
    except Exception as error:
        return type(error).__name__


@differs("Every interrupt is reported", flowfn=2, langgraph=1)
def test_questions_of_parallel_tasks(lib):
    ask = lib.task(lambda n: lib.interrupt(n))
    flow = stored(lib)(lambda _: [future.result() for future in [ask(1), ask(2)]])
    return len(flow.invoke(1, on("a"))["__interrupt__"])


@differs("Replay goes by arguments", flowfn="ReplayMismatch", langgraph=0)
def test_a_changed_argument(lib):
    clock, echo = iter(range(9)), lib.task(lambda n: n)
    flow = stored(lib)(lambda _: [echo(next(clock)).result(), lib.interrupt("?")][0])
    flow.invoke(1, on("a"))
    try:
        return flow.invoke(lib.Command(resume=1), on("a"))
    except Exception as error:
        return type(error).__name__


@differs("Errors", flowfn=["MissingThread", "UsageError"], langgraph=["ValueError", None])
def test_wrong_calls(lib):
    flow = stored(lib)(lambda n: n)

    def kind(call):
        try:
            call()
        except Exception as error:
            return type(error).__name__

    return [
        kind(lambda: flow.invoke(1)),
        kind(lambda: list(flow.stream(1, on("a"), stream_mode="value"))),
    ]


@differs("Signatures", flowfn=0, langgraph=None)
def test_the_default_of_previous(lib):
    return stored(lib)(lambda _, previous=0: previous).invoke(1, on("a"))


@differs("Timeouts", flowfn=1, langgraph="ValueError")
def test_a_timeout_on_a_sync_task(lib):
    try:
        step = lib.task(timeout=60)(lambda: 1)
    except ValueError:
        return "ValueError"
    return lib.entrypoint()(lambda _: step().result()).invoke(0)
