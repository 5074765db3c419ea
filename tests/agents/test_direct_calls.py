"""Hooks that a unit test or a subclass calls itself."""

import asyncio

import pytest
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage

from flowfn import Command, InMemorySaver, UsageError
from flowfn.agents import ScriptedModel, create_agent
from flowfn.agents.middleware import (
    HumanInTheLoopMiddleware,
    PIIDetectionError,
    PIIMiddleware,
    SummarizationMiddleware,
    TodoListMiddleware,
    ToolCallRequest,
    ToolRetryMiddleware,
    before_model,
    dynamic_prompt,
)
from flowfn.testing import FakeClock

SIZES = {"trigger": ("messages", 3), "keep": ("messages", 1)}


def chat():
    return {"messages": [HumanMessage("a"), AIMessage("b"), HumanMessage("c")]}


def asking(*names):
    calls = [{"name": name, "args": {}, "id": str(i)} for i, name in enumerate(names)]
    return {"messages": [AIMessage("", tool_calls=calls)]}


def summary_in(update):
    return update["messages"][1].text.splitlines()[-1]


class TwoSided(ScriptedModel):
    async def _agenerate(self, messages, stop=None, run_manager=None, **more):
        await asyncio.sleep(0)
        return ScriptedModel(["async"])._generate(messages)


async def test_a_summary_is_written_in_the_way_of_the_hook_that_was_called():
    summaries = SummarizationMiddleware(TwoSided(["sync"]), **SIZES)
    assert summary_in(await summaries.abefore_model(chat(), None)) == "async"
    assert summary_in(summaries.before_model(chat(), None)) == "sync"
    assert summary_in(await summaries.abefore_model(chat(), None)) == "async"


async def test_an_async_summarizer_runs_on_the_loop_that_awaits_the_hook():
    loop = asyncio.get_running_loop()

    async def write(messages):
        return str(asyncio.get_running_loop() is loop)

    summaries = SummarizationMiddleware(ScriptedModel([]), summarizer=write, **SIZES)
    assert summary_in(await summaries.abefore_model(chat(), None)) == "True"


@pytest.mark.parametrize("in_thread", [False, True])
async def test_an_async_hook_of_a_subclass_may_call_its_sync_one(in_thread):
    async def by_sync(hook, *args):
        return await asyncio.to_thread(hook, *args) if in_thread else hook(*args)

    class Summaries(SummarizationMiddleware):
        def before_model(self, state, runtime):
            return super().before_model(state, runtime)

        async def abefore_model(self, state, runtime):
            return await by_sync(self.before_model, state, runtime)

    class Review(HumanInTheLoopMiddleware):
        def after_model(self, state, runtime):
            return super().after_model(state, runtime)

        async def aafter_model(self, state, runtime):
            return await by_sync(self.after_model, state, runtime)

    def pay():
        """Pay."""
        return "Paid"

    writer, config = TwoSided(["sync"]), {"configurable": {"thread_id": "1"}}
    stack = [
        Summaries(writer, trigger=("messages", 4), keep=("messages", 3)),
        Review({"pay": True}),
    ]
    model = ScriptedModel(lambda seen: "Done" if seen[-1].type == "tool" else ("pay", {}))
    agent = create_agent(model, [pay], middleware=stack, checkpointer=InMemorySaver())
    asked = await agent.ainvoke({"messages": ["a", "b", "c", "d"]}, config)
    assert asked["messages"][0].text.endswith("\nsync") and asked["__interrupt__"]
    state = await agent.ainvoke(Command(resume={"decisions": [{"type": "approve"}]}), config)
    assert [each.text for each in state["messages"][-2:]] == ["Paid", "Done"]


async def test_an_awaited_retry_leaves_the_loop_free_while_it_waits():
    has_turned, seen = asyncio.Event(), []

    async def handler(request):
        seen.append(has_turned.is_set())
        asyncio.get_running_loop().call_soon(has_turned.set)
        raise OSError("down")

    request = ToolCallRequest({"name": "fetch", "args": {}, "id": "1"}, None, {}, None)
    with FakeClock():
        result = await ToolRetryMiddleware(max_retries=1).awrap_tool_call(request, handler)
    assert (seen, result.status) == ([False, True], "error")


def test_a_sync_hook_takes_its_arguments_by_name():
    guard, state = PIIMiddleware("email"), {"messages": [HumanMessage("a@b.com", id="1")]}
    expected = guard.before_model(state, None)
    assert guard.before_model(state, runtime=None) == expected
    assert guard.before_model(runtime=None, state=state) == expected
    assert guard.before_model(first=state, second=None) == expected
    assert guard.wrap_model_call(request="asked", handler=str.upper) == "ASKED"
    with pytest.raises(TypeError, match="state, runtime"):
        guard.before_model(state, run=None)


async def test_after_model_cleans_the_last_reply():
    state = {"messages": [HumanMessage("a@b.com"), AIMessage("Ask c@d.com", id="1")]}
    guard = PIIMiddleware("email", apply_to_output=True)
    update = guard.after_model(state, None)
    assert update == {"messages": [AIMessage("Ask [REDACTED_EMAIL]", id="1")]}
    assert await guard.aafter_model(state, None) == update
    assert guard.after_model(update, None) is None
    assert PIIMiddleware("email").after_model(state, None) is None
    with pytest.raises(PIIDetectionError):
        PIIMiddleware("email", strategy="block", apply_to_output=True).after_model(state, None)


async def test_after_model_refuses_parallel_writes_of_the_list():
    todos, state = TodoListMiddleware(), asking("write_todos", "look", "write_todos")
    for update in todos.after_model(state, None), await todos.aafter_model(state, None):
        assert all(isinstance(each, ToolMessage) for each in update["messages"])
        found = [(each.tool_call_id, each.status) for each in update["messages"]]
        assert found == [("0", "error"), ("2", "error")]
    assert todos.after_model(asking("write_todos", "look"), None) is None


def hooks_run(*middleware):
    agent = create_agent(ScriptedModel(["a@b.com"]), middleware=middleware)
    chunks = list(agent.stream({"messages": "Hi"}, stream_mode="updates"))
    assert "a@b.com" not in repr(chunks)
    return [name for chunk in chunks for name in chunk if "after_model" in name]


@pytest.mark.parametrize("strategy", ["redact", "mask", "hash"])
def test_those_hooks_are_steps_only_where_a_subclass_overrides_them(strategy):
    class Mine(PIIMiddleware):
        async def aafter_model(self, state, runtime):
            assert await super().aafter_model(state, runtime) is None

    options = {"strategy": strategy, "apply_to_output": True}
    assert hooks_run(PIIMiddleware("email", **options), TodoListMiddleware()) == []
    assert hooks_run(Mine("email", **options)) == ["Mine[email].after_model"]


def test_a_review_needs_a_run():
    with pytest.raises(UsageError, match="outside a flow"):
        HumanInTheLoopMiddleware({"pay": True}).after_model(asking("pay"), None)


def test_each_decorated_function_has_a_list_of_tools_of_its_own():
    first, second = (before_model(lambda state, runtime: None) for _ in range(2))
    first.tools.append(print)
    assert second.tools == dynamic_prompt(lambda request: "Be brief.").tools == []
