"""What the built-in middleware does beyond LangChain's: in replay, in streams and on bad input."""

from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.exceptions import ContextOverflowError
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage, ToolMessage

from flowfn import Command, FlowError, InMemorySaver, UsageError, interrupt
from flowfn.agents import ScriptedModel, create_agent
from flowfn.agents.middleware import (
    ModelCallLimitMiddleware,
    ModelFallbackMiddleware,
    PIIDetectionError,
    PIIMiddleware,
    SummarizationMiddleware,
    ToolCallLimitMiddleware,
    ToolRetryMiddleware,
)
from flowfn.agents.middleware._builtin import detectors, summarization
from flowfn.testing import FakeClock

HI = {"messages": "Hi"}
ON = {"configurable": {"thread_id": "1"}}


def texts(state):
    return [message.text for message in state["messages"]]


def always(reply):
    return ScriptedModel(lambda messages: reply)


def failing(clock, times):
    def fetch():
        """Fail."""
        times.append(clock.now())
        raise OSError("down")

    return fetch


def gaps(times):
    return [round((b - a).total_seconds(), 3) for a, b in pairwise(times)]


@pytest.mark.parametrize("factor, waits", [(3, [1, 3, 5]), (0, [1, 1, 1])])
async def test_retries_wait_by_the_clock(factor, waits):
    retry = ToolRetryMiddleware(max_retries=3, backoff_factor=factor, max_delay=5, jitter=False)
    with FakeClock() as clock:
        tool = failing(clock, times := [])
        agent = create_agent(ScriptedModel([("fetch", {}), "x"]), [tool], middleware=[retry])
        agent.invoke(HI)
        await agent.ainvoke(HI)
    assert gaps(times) == [*waits, 0, *waits]


def test_a_long_wait_parks_the_run_and_repeats_no_try(saver):
    retry = ToolRetryMiddleware(initial_delay=100, max_delay=1000)
    with FakeClock() as clock:
        model, tool = ScriptedModel([("fetch", {}), "x"]), failing(clock, times := [])
        thread = create_agent(model, [tool], middleware=[retry], checkpointer=saver).thread("1")
        outcome, parked = thread.run(HI), 0
        while outcome.status == "sleeping":
            clock.advance((outcome.wake_at - clock.now()).total_seconds() + 0.001)
            outcome, parked = thread.resume(), parked + 1
    first, second = gaps(times)
    assert parked == 2 and 75 <= first <= 126 and 150 <= second <= 251
    assert "after 3 attempts" in texts(outcome.value)[2]


def test_pauses_change_nothing_and_repeat_nothing(saver):
    def converse(thread_id, pause):
        tries = []

        def lookup(n: int):
            """Look up."""
            pause(n)
            tries.append(n)
            if tries.count(n) == 1:
                raise OSError
            return f"{n}@example.com"

        first, writer = always(OSError()), always("Notes")
        second = ScriptedModel(lambda _: ("lookup", {"n": len(second.requests)}))
        middleware = [
            PIIMiddleware("email", strategy="hash", apply_to_tool_results=True),
            SummarizationMiddleware(writer, trigger=("messages", 5), keep=("messages", 4)),
            ModelCallLimitMiddleware(run_limit=4),
            ToolCallLimitMiddleware(run_limit=3),
            ModelFallbackMiddleware(second),
            ToolRetryMiddleware(),
        ]
        agent = create_agent(first, [lookup], middleware=middleware, checkpointer=saver)
        outcome, pauses = agent.thread(thread_id).run({"messages": "me@example.com"}), 0
        while outcome.status == "paused":
            outcome, pauses = agent.thread(thread_id).resume(True), pauses + 1
        calls = [len(model.requests) for model in (first, second, writer)]
        return pauses, texts(outcome.value), tries, calls

    with FakeClock():
        plain, paused = converse("plain", str), converse("paused", interrupt)
    assert (plain[0], paused[0]) == (0, 6)
    assert plain[1:] == paused[1:]
    assert plain[2:] == ([1, 1, 2, 2, 3, 3], [4, 4, 3])


def test_a_resume_asks_again_when_every_model_failed(saver):
    first = ScriptedModel(lambda _: OSError() if len(first.requests) == 1 else "Back")
    fallback = ModelFallbackMiddleware(always(KeyError()))
    thread = create_agent(first, middleware=[fallback], checkpointer=saver).thread("1")
    with pytest.raises(KeyError):
        thread.run(HI)
    assert texts(thread.resume().value) == ["Hi", "Back"]


@pytest.mark.parametrize("is_async", [False, True])
async def test_no_stream_shows_a_raw_reply_or_the_writing_of_a_summary(is_async):
    def ask():
        """Ask another model."""
        return always("Try bob@example.com").invoke("Who?").text

    middleware = [
        PIIMiddleware("email", apply_to_output=True, apply_to_tool_results=True),
        SummarizationMiddleware(always("Notes"), trigger=("messages", 3), keep=("messages", 2)),
        ModelFallbackMiddleware(ScriptedModel([("ask", {}), "Mail ann@example.com now"])),
    ]
    agent = create_agent(always(OSError()), [ask], middleware=middleware)
    modes = {"stream_mode": ["messages", "updates", "values", "tasks"]}
    if is_async:
        chunks = [chunk async for chunk in agent.astream(HI, **modes)]
    else:
        chunks = list(agent.stream(HI, **modes))
    said = [chunk[0] for mode, chunk in chunks if mode == "messages"]
    assert [m.text for m in said if isinstance(m, AIMessage)] == ["", "Mail [REDACTED_EMAIL] now"]
    assert "example" not in repr(chunks)


def test_a_stand_in_is_not_replaced_again():
    pii = PIIMiddleware("word", detector=r"\w{8}", strategy="hash")
    agent = create_agent(always("x"), middleware=[pii], checkpointer=InMemorySaver())
    first = texts(agent.invoke({"messages": "password"}, ON))[0]
    assert first == texts(agent.invoke(HI, ON))[0] == "<word_hash:5e884898>"


def test_a_blocked_message_can_be_removed():
    pii = PIIMiddleware("email", strategy="block")
    agent = create_agent(always("x"), middleware=[pii], checkpointer=InMemorySaver())
    with pytest.raises(PIIDetectionError):
        agent.invoke({"messages": [HumanMessage("a@example.com", id="m")]}, ON)
    assert texts(agent.invoke({"messages": [RemoveMessage("m"), "Hi"]}, ON)) == ["Hi", "x"]


@pytest.mark.parametrize(
    "kind, text, clean",
    [
        ("credit_card", "in 2027 4111 1111 1111 1111", "in 2027 _"),
        ("credit_card", "3782 822463 10005.", "_."),
        ("email", "连a@example.com。", "连_。"),
        ("ip", "::ffff:10.0.0.1, fe80::1: x :: y", "_, _: x :: y"),
        ("ip", "addr:fe80::1", "addr:_"),
        ("url", "(https://example.com/a).", "(_)."),
    ],
)
def test_detectors(kind, text, clean):
    found = detectors.matches(kind, text, detectors.BUILT_IN[kind](text))
    assert detectors.replaced(text, found, "redact") == clean.replace(
        "_", f"[REDACTED_{kind.upper()}]"
    )


@pytest.mark.parametrize("unit", ["a", "a.", "a@", "1", "1 ", "a:", "-", "www.", "a@a."])
def test_detectors_end_on_hostile_text(unit):
    """A quadratic one would take far longer than pytest's timeout."""
    text = unit * (400_000 // len(unit))
    for kind, find in detectors.BUILT_IN.items():
        assert len(detectors.matches(kind, text, find(text))) <= 1


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.permutations([0, 0, 1, 1, 2, 2, 3, 3, None, None, None]), st.integers(0, 10))
def test_a_cut_is_the_latest_that_splits_no_call_from_its_result(order, wanted):
    def message(place, n):
        if n is None:
            return HumanMessage("")
        if n in order[:place]:
            return ToolMessage("", tool_call_id=str(n))
        return AIMessage("", tool_calls=[{"name": "t", "args": {}, "id": str(n)}])

    safe = [cut for cut in range(wanted + 1) if set(order[:cut]) & set(order[cut:]) <= {None}]
    assert summarization.safe_cut([message(*each) for each in enumerate(order)], wanted) == max(
        safe
    )


def summarizing(writer, **options):
    summary = SummarizationMiddleware(
        writer, trigger=("messages", 3), keep=("messages", 1), **options
    )
    return create_agent(always("x"), middleware=[summary], checkpointer=InMemorySaver())


def test_a_trimmed_history_keeps_the_request_and_the_newest():
    writer = always("Notes")
    messages = ["The request", *(f"note {n} " + "x" * 400 for n in range(50)), "Last"]
    summarizing(writer, trim_tokens_to_summarize=500).invoke({"messages": messages}, ON)
    prompt = writer.requests[0][0].text
    assert "The request" in prompt and "note 49" in prompt and "note 40" not in prompt


def test_a_summary_is_retried_and_shortened_if_it_overflows():
    replies = [ConnectionError(), ContextOverflowError("long"), "Notes"]
    writer = ScriptedModel(lambda _: replies.pop(0))
    with FakeClock():
        state = summarizing(writer).invoke({"messages": ["x" * 400] * 9}, ON)
    first, second, third = (len(request[0].text) for request in writer.requests)
    assert first == second > third and texts(state)[0].endswith("Notes")


def test_an_empty_summary_deletes_nothing():
    agent = summarizing(always(" "))
    with FakeClock(), pytest.raises(FlowError, match="empty"):
        agent.invoke({"messages": list("abc")}, ON)
    assert texts(agent.get_state(ON).values) == list("abc")


def test_an_async_summarizer_serves_a_sync_caller():
    async def write(messages):
        return str(len(messages))

    state = summarizing(always("x"), summarizer=write).invoke({"messages": list("abc")}, ON)
    assert texts(state)[0].endswith("\n2")


@pytest.mark.parametrize(
    "make, advice",
    [
        (ModelCallLimitMiddleware, "Give thread_limit"),
        (lambda: ModelCallLimitMiddleware(run_limit="3"), "whole number"),
        (lambda: ToolCallLimitMiddleware(run_limit=2, thread_limit=1), "Lower it"),
        (lambda: ToolRetryMiddleware(tools="search"), "takes a list"),
        (lambda: ToolRetryMiddleware(retry_on="OSError"), "exception classes"),
        (lambda: PIIMiddleware("phone"), "Pass detector="),
        (lambda: PIIMiddleware("phone", detector="("), "no regular expression"),
        (lambda: SummarizationMiddleware(always(""), trigger=100), "is no size"),
        (lambda: SummarizationMiddleware(always(""), keep=("fraction", 0.5)), "profile="),
        (lambda: SummarizationMiddleware(always(""), summary_prompt="Sum up"), "must hold"),
    ],
)
def test_bad_options_are_refused(make, advice):
    with pytest.raises(UsageError, match=advice):
        make()


def test_pii_is_found_in_a_commands_message_of_any_form():
    def find() -> Command:
        """Find."""
        message = {"role": "tool", "content": "ada@example.com", "tool_call_id": "call_0_0"}
        return Command(update={"messages": [message]})

    guard = PIIMiddleware("email", apply_to_tool_results=True)
    agent = create_agent(ScriptedModel([("find", {}), "Done"]), [find], middleware=[guard])
    assert agent.invoke({"messages": "Go"})["messages"][2].text == "[REDACTED_EMAIL]"
