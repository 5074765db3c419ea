"""The built-in middleware, against LangChain's."""

import importlib

import pytest
from langchain_core.messages import HumanMessage

from flowfn.agents import ScriptedModel
from tests.differential.harness import FLOWFN, LANGGRAPH, on, raised, run, same

A, B, BAD = ("a", {}), ("b", {}), ("bad", {})
QUICK = {"initial_delay": 0}


def a():
    """A."""
    return "Write to bob@example.com"


def b():
    """B."""
    return "B"


def bad():
    """Fail."""
    raise ValueError("boom")


def agents(lib, module=""):
    return importlib.import_module(
        ("flowfn" if lib is FLOWFN else "langchain") + ".agents" + module
    )


def built_in(lib, name, *args, **options):
    return getattr(agents(lib, ".middleware"), name + "Middleware")(*args, **options)


def in_order(*replies):
    """It counts its calls, as middleware adds and removes the messages that a script goes by."""
    left = list(replies)
    return ScriptedModel(lambda messages: left.pop(0))


def make(lib, model, *middleware, tools=(a, b, bad)):
    create = agents(lib).create_agent
    return create(model, list(tools), middleware=middleware, checkpointer=lib.InMemorySaver())


def shown(state):
    fields = "type", "content", "name", "tool_calls", "tool_call_id", "status", "additional_kwargs"
    messages = [[getattr(each, name, None) for name in fields] for each in state["messages"]]
    return {**state, "messages": messages}


def talk(agent, *turns):
    return [shown(agent.invoke({"messages": [HumanMessage(t)]}, on("1"))) for t in turns or ["Hi"]]


@same
def test_model_calls_are_counted_by_run_and_by_thread(lib):
    limit = built_in(lib, "ModelCallLimit", run_limit=2, thread_limit=4)
    return talk(make(lib, in_order(A, B, A, B), limit), "1", "2", "3")


@same
def test_too_many_model_calls_raise(lib):
    limit = built_in(lib, "ModelCallLimit", run_limit=1, exit_behavior="error")
    error = raised(talk, make(lib, in_order(A), limit))
    return error, error.thread_count, error.run_count, error.thread_limit, error.run_limit


@same
def test_tool_calls_past_a_limit_are_refused(lib):
    limit = built_in(lib, "ToolCallLimit", run_limit=2, thread_limit=3)
    return talk(make(lib, in_order([A, B, A], A, "x", [A, A], "y"), limit), "1", "2")


@same
def test_each_tool_has_its_own_limit(lib):
    limits = [built_in(lib, "ToolCallLimit", tool_name=name, run_limit=1) for name in "ab"]
    return talk(make(lib, in_order([A, B, A], [B], "x", [B, A], "y"), *limits), "1", "2")


@same
def test_a_tool_limit_ends_the_run_with_every_call_answered(lib):
    options = {"tool_name": "a", "run_limit": 1, "thread_limit": 1, "exit_behavior": "end"}
    agent = make(lib, in_order([A, B, A, A], A, "x"), built_in(lib, "ToolCallLimit", **options))
    return talk(agent, "1", "2")


@same
def test_too_many_tool_calls_raise(lib):
    limit = built_in(lib, "ToolCallLimit", thread_limit=1, exit_behavior="error")
    error = raised(talk, make(lib, in_order(A, [B, A]), limit))
    return error, error.thread_count, error.run_count, error.tool_name


def after_an_approval(lib, **limit):
    review = built_in(lib, "HumanInTheLoop", {"b": True})
    limits = [built_in(lib, name, **limit) for name in ("ModelCallLimit", "ToolCallLimit")]
    agent = make(lib, in_order(A, B, A, "x"), review, *limits)
    agent.invoke({"messages": "Hi"}, on("1"))
    return shown(agent.invoke(lib.Command(resume={"decisions": [{"type": "approve"}]}), on("1")))


@same
def test_a_threads_limit_holds_across_an_approval(lib):
    return after_an_approval(lib, thread_limit=3)


def test_a_runs_limit_holds_across_an_approval_only_in_flowfn():
    ends = [after_an_approval(lib, run_limit=3)["messages"][-1][1] for lib in (FLOWFN, LANGGRAPH)]
    assert ends == ["Model call limits exceeded: run limit (3/3)", "x"]


@same
def test_fallbacks_are_tried_in_order_at_each_turn(lib):
    first = in_order(OSError(1), OSError(2))
    fallback = built_in(lib, "ModelFallback", in_order(KeyError(1), "second"), in_order(A))
    return talk(make(lib, first, fallback))


@same
def test_the_last_fallbacks_error_is_raised(lib):
    fallback = built_in(lib, "ModelFallback", in_order(KeyError(2)))
    return raised(talk, make(lib, in_order(OSError(1)), fallback))


@same
def test_only_chosen_errors_fall_back(lib):
    fallback = built_in(lib, "ModelFallback", in_order(A), fallback_on=(OSError,))
    return raised(talk, make(lib, in_order(OSError(1), KeyError(2)), fallback))


@same
def test_a_tool_is_retried_until_it_works(lib):
    tries = []

    def flaky():
        """Fail twice."""
        tries.append(1)
        return "fine" if len(tries) == 3 else bad()

    retry = built_in(lib, "ToolRetry", **QUICK)
    return talk(make(lib, in_order(("flaky", {}), "x"), retry, tools=[flaky])), tries


@same
def test_the_model_hears_of_a_tool_that_keeps_failing(lib):
    choices = {}, {"max_retries": 0}, {"on_failure": lambda error: f"No: {error}"}
    retries = [built_in(lib, "ToolRetry", **QUICK, **each) for each in choices]
    return [talk(make(lib, in_order([BAD, B], "x"), retry)) for retry in retries]


@same
def test_failures_that_the_retry_lets_through(lib):
    choices = {"on_failure": "error"}, {"retry_on": (KeyError,)}, {"tools": ["a"]}
    retries = [built_in(lib, "ToolRetry", **QUICK, **each) for each in choices]
    return [raised(talk, make(lib, in_order(BAD, "x"), retry)) for retry in retries]


@pytest.mark.parametrize("strategy", ["redact", "mask", "hash"])
def test_each_kind_of_pii(strategy):
    text = (
        "a.b+c@ex.co.uk, x@localhost (q@w.io). 4111 1111 1111 1111 or 4111-1111-1111-1111, "
        "4111111111111111, 4111111111111112. 10.0.0.1, 999.1.1.1 ::1 2001:db8::1. 12:30:45 "
        "8.8.8.8:80 00:1A:2b:3C:4D:5E 00-1A-2B-3C-4D-5E see https://a.example/x?y=1 "
        "www.b.example, c.example/p and file.txt sk-abcdefg sk-1"
    )

    def program(lib):
        kinds = "email", "credit_card", "ip", "mac_address", "url"
        each = [built_in(lib, "PII", kind, strategy=strategy) for kind in kinds]
        each.append(built_in(lib, "PII", "key", strategy=strategy, detector=r"sk-\S+"))
        return talk(make(lib, in_order("x"), *each), text)

    assert run(program, FLOWFN) == run(program, LANGGRAPH)


@same
def test_pii_in_blocks_results_and_replies(lib):
    pii = built_in(lib, "PII", "email", apply_to_output=True, apply_to_tool_results=True)
    model = in_order(A, "Ask ann@example.com")
    state = talk(make(lib, model, pii), ["me@example.com", {"type": "text", "text": "x@y.org"}])
    return state, [[message.content for message in request] for request in model.requests]


@same
def test_blocked_pii(lib):
    agent = make(lib, in_order("x"), built_in(lib, "PII", "email", strategy="block"))
    error = raised(talk, agent, "a@example.com c@example.com")
    return error, error.pii_type, error.matches


@same
def test_a_summary_keeps_calls_with_their_results(lib):
    def with_keep(keep):
        options = {"trigger": ("messages", 5), "keep": keep}
        summary = built_in(lib, "Summarization", in_order(" S1 ", "S2"), **options)
        return talk(make(lib, in_order(A, [A, B], "x"), summary))

    return list(map(with_keep, [("messages", 1), ("messages", 3), ("tokens", 1), ("tokens", 30)]))


@same
def test_triggers_of_a_summary(lib):
    def with_trigger(trigger):
        writer = ScriptedModel(lambda messages: "S", profile={"max_input_tokens": 100})
        options = {"keep": ("messages", 2), "token_counter": lambda messages: 10 * len(messages)}
        summary = built_in(lib, "Summarization", writer, trigger=trigger, **options)
        return talk(make(lib, in_order(*"abcde"), summary), *"12345")

    both = {"tokens": 30, "messages": 7}
    return list(map(with_trigger, [None, ("fraction", 0.5), both, [both, ("tokens", 50)]]))


@same
def test_a_function_writes_the_summary(lib):
    options = {"trigger": ("messages", 3), "keep": ("messages", 1)}
    options["summarizer"] = lambda messages: "+".join(each.text for each in messages)
    return talk(
        make(lib, in_order(*"abc"), built_in(lib, "Summarization", in_order(), **options)), *"123"
    )


@same
def test_a_to_do_list(lib):
    plan = ("write_todos", {"todos": [{"content": "Read", "status": "pending"}]})
    return talk(make(lib, in_order(plan, "x"), built_in(lib, "TodoList")))


@same
async def test_all_of_them_for_an_async_caller(lib):
    sizes = {"trigger": ("messages", 5), "keep": ("messages", 4)}
    middleware = [
        built_in(lib, "PII", "email", apply_to_tool_results=True),
        built_in(lib, "Summarization", in_order("S1", "S2"), **sizes),
        built_in(lib, "ModelCallLimit", run_limit=3),
        built_in(lib, "ToolCallLimit", tool_name="b", run_limit=1),
        built_in(lib, "ModelFallback", in_order([A, BAD])),
        built_in(lib, "ToolRetry", **QUICK),
    ]
    agent = make(lib, in_order(B, B, OSError()), *middleware)
    return shown(await agent.ainvoke({"messages": "I am me@example.com"}, on("1")))
