"""The chunks of each stream mode."""

import re

import pytest
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, HumanMessage

from tests.differential.harness import allows_late_task_result, differs, on, raised, same


def pipeline(lib, *, asks=False):
    @lib.task
    def clean(text):
        lib.get_stream_writer()({"cleaning": text})
        return text.strip()

    @lib.task(name="shout")
    def louder(text, mark="."):
        return clean(text).result().upper() + mark

    @lib.entrypoint(checkpointer=lib.InMemorySaver())
    def announce(text, writer: lib.StreamWriter):
        writer("begun")
        loud = louder(text, mark="!").result()
        return lib.entrypoint.final(value=[loud, asks and lib.interrupt("Send?")], save=0)

    return announce


def with_inner_flows(lib):
    @lib.task
    def double(n):
        lib.get_stream_writer()(f"doubling {n}")
        return 2 * n

    @lib.entrypoint()
    def inner(n):
        lib.get_stream_writer()("inner")
        return double(n).result()

    @lib.task
    def delegate(n):
        return inner.invoke(n)

    @lib.entrypoint(checkpointer=lib.InMemorySaver())
    def outer(n):
        return [inner.invoke(n), inner.invoke(n + 1), delegate(n + 2).result()]

    return outer


def model(*replies, **options):
    return GenericFakeChatModel(messages=iter(replies), **options)


def tokens(chunks):
    keys = "langgraph_node langgraph_step langgraph_checkpoint_ns thread_id ls_provider tags team"
    return [
        (type(m).__name__, m.content, {key: metadata.get(key) for key in keys.split()})
        for m, metadata in chunks
    ]


@pytest.mark.parametrize("mode", [None, "values", "custom", "tasks", ["values"]])
@same
@allows_late_task_result
def test_one_mode(lib, mode):
    return list(pipeline(lib).stream(" hi ", on("a"), stream_mode=mode))


@pytest.mark.parametrize("subgraphs", [False, True])
@pytest.mark.parametrize(
    ("version", "modes"),
    [("v1", ["updates", "values", "custom"]), ("v2", ["values", "custom"]), ("v2", "updates")],
)
@same
@allows_late_task_result
def test_several_modes_over_a_pause(lib, subgraphs, version, modes):
    flow = pipeline(lib, asks=True)
    return [
        list(flow.stream(each, on("a"), stream_mode=modes, subgraphs=subgraphs, version=version))
        for each in (" hi ", lib.Command(resume=1), None, "again")
    ]


@same
@allows_late_task_result
def test_tasks_over_a_pause(lib):
    flow, config = pipeline(lib, asks=True), {**on("a"), "tags": ["t"], "metadata": {"m": 1}}
    inputs = " hi ", lib.Command(resume=1)
    return [list(flow.stream(each, config, stream_mode="tasks")) for each in inputs]


@pytest.mark.parametrize("mode", ["checkpoints", "debug"])
@same
@allows_late_task_result
def test_checkpoints_over_two_turns(lib, mode):
    flow = pipeline(lib)
    return [list(flow.stream(each, on("a"), stream_mode=mode)) for each in ("one", "two")]


@same
def test_checkpoints_of_a_paused_and_of_a_finished_run(lib):
    flow, inputs = pipeline(lib, asks=True), ("one", None, lib.Command(resume=1), None)
    streams = [list(flow.stream(each, on("a"), stream_mode="checkpoints")) for each in inputs]
    del streams[2][0]  # The next test has this one.
    return streams


@differs("Every interrupt is reported", flowfn=0, langgraph=1)
def test_an_answered_interrupt_in_a_checkpoint(lib):
    flow = pipeline(lib, asks=True)
    flow.invoke("one", on("a"))
    first, _ = flow.stream(lib.Command(resume=1), on("a"), stream_mode="checkpoints")
    return len(first["tasks"][0]["interrupts"])


@differs("Every interrupt is reported", flowfn=["__interrupt__"], langgraph=[])
@allows_late_task_result
def test_a_pause_in_updates_beside_values_in_version_2(lib):
    flow, modes = pipeline(lib, asks=True), ["updates", "values"]
    *_, update, _ = flow.stream("one", on("a"), stream_mode=modes, version="v2")
    return list(update["data"])


@same
def test_without_a_checkpointer(lib):
    flow = lib.entrypoint()(lambda _: None)
    return list(flow.stream(1, stream_mode=["updates", "tasks", "values", "checkpoints"]))


@pytest.mark.parametrize("mode", ["updates", "custom", "values", "tasks"])
@same
async def test_astream(lib, mode):
    @lib.task
    async def fetch(n):
        lib.get_stream_writer()(n)
        return n

    @lib.entrypoint(checkpointer=lib.InMemorySaver())
    async def flow(n, runtime):
        runtime.stream_writer("begun")
        return await fetch(n) + await fetch(n + 1)

    return [chunk async for chunk in flow.astream(1, on("a"), stream_mode=mode)]


@same
@allows_late_task_result
def test_invoke_with_a_mode_gives_a_list(lib):
    return pipeline(lib, asks=True).invoke("hi", on("a"), stream_mode="updates")


@same
@allows_late_task_result
def test_print_mode(lib, capsys):
    result = pipeline(lib).invoke("hi", on("a"), print_mode="updates")
    return result, re.sub(r"\x1b\[\dm", "", capsys.readouterr().out)


@same
@allows_late_task_result
def test_a_failure_comes_after_the_chunks_before_it(lib):
    fine, chunks = lib.task(name="fine")(lambda: 1), []

    @lib.task
    def broken():
        raise KeyError("gone")

    @lib.entrypoint()
    def flow(_):
        return fine().result(), broken().result()

    return raised(chunks.extend, flow.stream(1, stream_mode=["updates", "tasks"])), chunks


@same
@allows_late_task_result
def test_a_retried_task_starts_once(lib):
    errors = [ConnectionError()]

    @lib.task(retry_policy=lib.RetryPolicy(initial_interval=0, jitter=False))
    def flaky():
        lib.get_stream_writer()("trying")
        if errors:
            raise errors.pop()

    flow = lib.entrypoint()(lambda _: flaky().result())
    return list(flow.stream(1, stream_mode=["tasks", "custom", "updates"]))


@same
@allows_late_task_result
def test_a_cached_result_is_marked(lib):
    step = lib.task(name="step", cache_policy=lib.CachePolicy())(lambda n: n)
    flow = lib.entrypoint(cache=lib.InMemoryCache())(lambda n: step(n).result())
    return list(flow.stream(1)), list(flow.stream(1))


@pytest.mark.parametrize("subgraphs", [False, True])
@pytest.mark.parametrize("mode", ["updates", "custom", "values", "tasks"])
@same
@allows_late_task_result
def test_inner_flows(lib, mode, subgraphs):
    return list(with_inner_flows(lib).stream(1, on("a"), stream_mode=mode, subgraphs=subgraphs))


@same
@allows_late_task_result
def test_a_stream_inside_a_flow(lib):
    inner = pipeline(lib)
    outer = lib.entrypoint()(lambda x: list(inner.stream(x, stream_mode=["custom", "updates"])))
    return outer.invoke(" hi ")


@same
async def test_an_astream_inside_a_flow_pauses_it(lib):
    @lib.entrypoint()
    async def inner(n):
        return n + lib.interrupt("More?")

    @lib.entrypoint(checkpointer=lib.InMemorySaver())
    async def outer(n):
        return [chunk async for chunk in inner.astream(n)]

    paused = await outer.ainvoke(1, on("a"))
    return paused["__interrupt__"][0], await outer.ainvoke(lib.Command(resume=2), on("a"))


@same
def test_tokens_of_a_model_in_a_task(lib):
    @lib.task
    def reply(question):
        return model("Owls hunt mice", tags=["answer"]).invoke(question)

    @lib.entrypoint(checkpointer=lib.InMemorySaver())
    def chat(question):
        return reply(question).result()

    config = {**on("a"), "metadata": {"team": "x"}}
    return [tokens(chat.stream(turn, config, stream_mode="messages")) for turn in "12"]


@same
async def test_tokens_of_an_async_model_that_is_given_the_config(lib):
    @lib.entrypoint()
    async def chat(question, config):
        first = await model("a b").ainvoke(question, config)
        return [first.content, [chunk.content async for chunk in model("c d").astream(question)]]

    return tokens([chunk async for chunk in chat.astream("?", stream_mode="messages")])


@same
def test_models_that_do_not_stream(lib):
    @lib.entrypoint()
    def chat(question):
        model("hidden away", tags=["nostream"]).invoke(question)
        return model("in one piece", disable_streaming=True).invoke(question)

    return tokens(chat.stream("?", stream_mode="messages"))


@same
def test_returned_messages_come_once_and_the_input_never(lib):
    @lib.task
    def canned():
        return [AIMessage("made")]

    @lib.entrypoint()
    def chat(state):
        return {"messages": [*state["messages"], *canned().result(), AIMessage("end")]}

    state = {"messages": [HumanMessage("hi", id="1")]}
    return tokens(chat.stream(state, stream_mode="messages"))


@same
def test_tokens_of_an_inner_flow(lib):
    @lib.task
    def reply():
        return model("a b").invoke("?").content

    inner = lib.entrypoint()(lambda _: reply().result())
    outer = lib.entrypoint()(lambda x: inner.invoke(x))
    named = outer.stream(1, stream_mode="messages", subgraphs=True)
    return list(outer.stream(1, stream_mode="messages")), [(ns, tokens([c])) for ns, c in named]


@differs("Streams", flowfn=["a", "", "b"], langgraph=["a", "b"])
def test_the_mark_of_a_retry(lib):
    replies = model("a", "b")

    @lib.task(retry_policy=lib.RetryPolicy(initial_interval=0, jitter=False))
    def reply():
        if replies.invoke("?").content == "a":
            raise ConnectionError

    flow = lib.entrypoint()(lambda _: reply().result())
    return [message.content for message, _ in flow.stream(1, stream_mode="messages")]


@differs("Streams", flowfn=2, langgraph=8)
def test_checkpoints_of_inner_flows(lib):
    chunks = with_inner_flows(lib).stream(1, on("a"), stream_mode="checkpoints", subgraphs=True)
    return len(list(chunks))
