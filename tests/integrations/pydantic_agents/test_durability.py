"""Pydantic AI agents inside flows."""

import ast
import asyncio
import sys
import threading
from pathlib import Path
from uuid import uuid4

import pytest
from pydantic import Field
from pydantic_ai import (
    AbstractToolset,
    Agent,
    DeferredToolRequests,
    FunctionToolset,
    ModelResponse,
    ModelRetry,
    RunContext,
    TextPart,
    Tool,
    ToolCallPart,
    UserError,
)
from pydantic_ai.capabilities import HandleDeferredToolCalls
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.test import TestModel as AnyModel

from flowfn import ReplayMismatch, RetryPolicy, UsageError, entrypoint, interrupt, task
from flowfn.evals import backtest
from flowfn.integrations import pydantic_ai as integration
from flowfn.integrations.pydantic_ai import FlowfnDurability
from tests.models.every_step import kill_at_every_step
from tests.models.openai_server import Call, OpenAIServer, note
from tests.ui.conftest import Client, anyone, mounted
from tests.ui.test_inbox import form_on

APPROVE = {"decisions": [{"type": "approve"}]}


@pytest.fixture
def calls():
    return []


@pytest.fixture
def agent_of(calls):
    """An agent whose model makes each turn's calls, and then says all that it was told."""

    def make(*turns, name="shop", durability=None, capabilities=(), **options):
        async def reply(messages, info):
            calls.append("model")
            turn = sum(message.kind == "response" for message in messages)
            if turn < len(turns):
                return ModelResponse([ToolCallPart(*call) for call in turns[turn]])
            parts = [part for each in messages if each.kind == "request" for part in each.parts]
            return ModelResponse([TextPart(" ".join(str(part.content) for part in parts))])

        capabilities = [*capabilities, FlowfnDurability(**durability or {})]
        return Agent(FunctionModel(reply), name=name, capabilities=capabilities, **options)

    return make


@pytest.fixture(params=["async", "sync"])
def thread_of(request, tmp_path):
    """A thread whose flow runs the agent that a function gives, with `run` or `run_sync`."""

    def make(get_agent):
        async def awaiting(prompt):
            return (await get_agent().run(prompt)).output

        def blocking(prompt):
            return get_agent().run_sync(prompt).output

        body = awaiting if request.param == "async" else blocking
        return entrypoint(checkpointer=tmp_path / "runs.db")(body).thread("1")

    with asyncio.Runner():  # `run_sync` takes the thread's loop, and never closes it.
        yield make


@pytest.fixture
def pay(calls):
    def pay(total: int) -> str:
        calls.append(total)
        return f"paid {total}"

    return Tool(pay, requires_approval=True)


def test_a_tool_that_asks_leaves_its_siblings_their_results(agent_of, thread_of, calls):
    both = threading.Barrier(2, timeout=30)

    def look(item: str) -> int:
        both.wait()
        calls.append(item)
        return len(item)

    def ask() -> str:
        return interrupt("Which colour?")

    turn = [("ask", {}), ("look", {"item": "lamp"}), ("look", {"item": "table"})]
    agent = agent_of(turn, tools=[look, ask])
    thread = thread_of(lambda: agent)
    assert [each.value for each in thread.run("Buy").interrupts] == ["Which colour?"]
    assert thread.resume("red").value == "Buy red 4 5"
    assert sorted(calls) == ["lamp", "model", "model", "table"]
    names = {step.name for step in thread.steps()}
    assert names >= {"shop", "shop.model", "shop.look", "shop.ask"}


def test_each_answer_goes_to_its_own_call_though_the_prompt_is_edited(
    agent_of, thread_of, calls, pay
):
    def edited():
        turn = [("pay", {"total": total}) for total in (1, 1, 2, 3)]
        return agent_of(turn, tools=[pay], instructions=str(uuid4()))

    def edit(name):
        return {"type": "edit", "edited_action": {"name": name, "args": {"total": 9}}}

    thread = thread_of(edited)
    outcome, shown = thread.run("Buy"), []
    for decision in (
        {"type": "reject", "message": "no"},
        {"type": "approve"},
        edit("pay"),
        edit("x"),
    ):
        [question] = outcome.interrupts
        shown.append(question.value["action_requests"][0]["args"]["total"])
        outcome = thread.resume({"decisions": [decision]})
    assert shown == [1, 1, 2, 3]
    assert outcome.value.startswith("Buy no paid 1 paid 9 A reviewer wants x")
    assert sorted(calls, key=str) == [1, 9, "model", "model"]


def test_concurrent_runs_keep_their_records_in_another_order(agent_of, tmp_path, calls):
    def whose(ctx: RunContext[str]) -> str:
        return f"{ctx.agent.name} {ctx.deps} {interrupt(ctx.agent.name + ctx.deps)}"

    a, b = (agent_of([("whose", {})], name=name, tools=[whose]) for name in "ab")
    runs = [(a, "x"), (a, "y"), (b, "x")]

    @entrypoint(checkpointer=tmp_path / "runs.db")
    async def flow():
        runs.reverse()
        results = await asyncio.gather(*(agent.run("Hi", deps=deps) for agent, deps in runs))
        return sorted(result.output for result in results)

    thread = flow.thread("1")
    outcome = thread.run()
    assert len(outcome.interrupts) == 3
    while outcome.interrupts:
        question = outcome.interrupts[0]
        outcome = thread.resume(question.value, to=question.id)
    assert outcome.value == ["Hi a x ax", "Hi a y ay", "Hi b x bx"]
    assert calls == ["model"] * 6


@pytest.mark.parametrize("changed", ["user_prompt", "deps"])
def test_other_input_is_a_mismatch(agent_of, tmp_path, calls, pay, changed):
    agent = agent_of([("pay", {"total": 1})], tools=[pay])
    given = {"user_prompt": "Buy", "deps": "Ann"}

    @entrypoint(checkpointer=tmp_path / "runs.db", quiet_seconds=0.01)
    async def flow():
        return (await agent.run(**given)).output

    flow.thread("1").run()
    before, given[changed] = given[changed], "other"
    with pytest.raises(ReplayMismatch, match="other"):
        flow.thread("1").resume(APPROVE)
    given[changed] = before
    assert flow.thread("1").resume().value == "Buy paid 1"
    assert calls == ["model", 1, "model"]


def test_runs_on_other_models_keep_their_records_in_another_order(tmp_path):
    models = {name: AnyModel(custom_output_text=name, model_name=name) for name in "ab"}
    order, seen = list(models), []

    @entrypoint(checkpointer=tmp_path / "runs.db")
    async def flow():
        order.reverse()
        own = AnyModel(model_name=str(uuid4()))
        agent = Agent(own, name="shop", capabilities=[FlowfnDurability(models=models)])
        await agent.run("Hi")
        results = await asyncio.gather(*(agent.run("Hi", model=name) for name in order))
        seen.append([result.output for result in results])
        interrupt("Done?")

    flow.thread("1").run()
    flow.thread("1").resume(True)
    assert seen == [["b", "a"], ["a", "b"]]


def test_what_a_tool_changes_in_the_deps_is_put_back(agent_of, tmp_path, calls, pay):
    def add(ctx: RunContext[list], item: str) -> None:
        calls.append(item)
        ctx.deps.append(item)

    agent = agent_of([("add", {"item": "lamp"})], [("pay", {"total": 1})], tools=[add, pay])

    @entrypoint(checkpointer=tmp_path / "runs.db")
    async def flow():
        await agent.run("Buy", deps=(cart := []))
        return cart

    flow.thread("1").run()
    assert flow.thread("1").resume(APPROVE).value == ["lamp"]
    assert calls.count("lamp") == 1


def test_times_ids_and_usage_replay(agent_of, tmp_path, calls):
    helper, seen = agent_of(name="helper"), []

    async def delegate(ctx: RunContext, id: str = Field(default_factory=lambda: str(uuid4()))):
        return (await helper.run("Help", usage=ctx.usage)).output

    agent = agent_of([("delegate", {})], tools=[delegate])

    @task
    def save(messages):
        calls.append("save")

    @entrypoint(checkpointer=tmp_path / "runs.db")
    async def flow():
        first = await agent.run("One")
        second = await agent.run("Two", message_history=first.all_messages())
        await save(second.all_messages())
        seen.append((first.usage.requests, first.run_id, second.run_id, second.output))
        interrupt("Done?")

    flow.thread("1").run()
    assert flow.thread("1").resume(True).status == "done"
    assert seen[0] == seen[1] and seen[0][0] == 3 and seen[0][1] != seen[0][2]
    assert calls == ["model"] * 4 + ["save"]


def test_a_failed_tool_is_retried_by_its_options_and_then_by_a_resume(agent_of, thread_of, calls):
    errors = [ConnectionError(), ConnectionError(), ConnectionError()]

    def flaky() -> str:
        if errors:
            raise errors.pop()
        return "fine"

    policy = RetryPolicy(max_attempts=2, initial_interval=0, jitter=False)
    tool = Tool(flaky, metadata={"flowfn": {"retry_policy": policy}})
    thread = thread_of(lambda: agent_of([("flaky", {})], tools=[tool]))
    with pytest.raises(ConnectionError):
        thread.run("Go")
    assert len(errors) == 1
    assert thread.resume().value == "Go fine"
    assert calls == ["model"] * 2


def test_a_failure_cancels_a_sibling_and_both_run_again(agent_of, thread_of, calls):
    began, errors = threading.Event(), [ConnectionError()]

    async def slow() -> str:
        if errors:
            began.set()
            try:
                await asyncio.Event().wait()
            finally:
                for _ in range(100):
                    await asyncio.sleep(0)
        return "slow"

    def flaky() -> str:
        assert began.wait(30)
        if errors:
            raise errors.pop()
        return "fine"

    thread = thread_of(lambda: agent_of([("slow", {}), ("flaky", {})], tools=[slow, flaky]))
    with pytest.raises(ConnectionError):
        thread.run("Go")
    assert thread.resume().value == "Go slow fine"
    assert calls == ["model"] * 2


def test_a_toolset_of_the_users_own_class_is_recorded(agent_of, thread_of, calls, pay):
    def find(item: str) -> str:
        calls.append(item)
        if item == "x":
            raise ModelRetry("again")
        return "found"

    class Own(AbstractToolset):
        id, inner = "own", FunctionToolset([find])

        async def get_tools(self, ctx):
            return await self.inner.get_tools(ctx)

        async def call_tool(self, *given):
            return await self.inner.call_tool(*given)

    turns = [("find", {"item": "x"})], [("find", {"item": "y"})], [("pay", {"total": 1})]
    thread = thread_of(lambda: agent_of(*turns, tools=[pay], toolsets=[Own()]))
    thread.run("Go")
    assert thread.resume(APPROVE).value.endswith("found paid 1")
    assert calls == ["model", "x", "model", "y", "model", 1, "model"]


def test_a_handler_with_a_token_is_answered_by_that_token(agent_of, thread_of, calls, pay):
    handed = []

    def post(ctx, requests, token):
        handed.append((token, requests.build_results(approve_all=True)))

    capabilities = [HandleDeferredToolCalls(post, id="desk")]
    agent = agent_of([("pay", {"total": 1})], tools=[pay], capabilities=capabilities)
    thread = thread_of(lambda: agent)
    thread.run("Buy")
    [(token, results)] = handed
    assert thread.resume({"approvals": results.approvals}, to=token).value == "Buy paid 1"
    assert len(handed) == 1


def test_approvals_are_left_alone_outside_a_flow_or_when_asked(agent_of, thread_of, pay):
    options = {"tools": [pay], "output_type": [str, DeferredToolRequests]}
    turn = [("pay", {"total": 1})]
    assert agent_of(turn, **options).run_sync("Buy").output.approvals
    agent = agent_of(turn, durability={"ask_approvals": False}, **options)
    assert thread_of(lambda: agent).run("Buy").value.approvals


def test_what_could_not_be_recorded_is_refused(agent_of, tmp_path, calls, pay):
    with pytest.raises(UsageError, match="retry_policy, timeout, limit"):
        FlowfnDurability(tool_options={"retries": 3})

    @entrypoint(checkpointer=tmp_path / "runs.db")
    async def flow():
        await agent_of().run("Hi", toolsets=[FunctionToolset([pay])])

    with pytest.raises(UserError, match="FunctionToolset"):
        flow.thread("1").run()
    assert not calls


@pytest.mark.parametrize("how", ["option", "run_stream", "handler"])
async def test_text_is_streamed_once(tmp_path, how):
    events = []

    async def handler(ctx, stream):
        events.extend([event.event_kind async for event in stream])

    def ask() -> str:
        return interrupt("Go on?")

    options = {"option": {"stream": True}, "handler": {"event_stream_handler": handler}}
    agent = Agent(
        AnyModel(custom_output_text="It is done."),
        name="shop",
        tools=[ask],
        capabilities=[FlowfnDurability(**options.get(how, {}))],
    )

    @entrypoint(checkpointer=tmp_path / "runs.db")
    async def flow(prompt):
        if how == "run_stream":
            async with agent.run_stream(prompt) as result:
                output = await result.get_output()
        else:
            output = (await agent.run(prompt)).output
        interrupt("Good?")
        return output

    async def texts(given):
        config = {"configurable": {"thread_id": "1"}}
        return [each["text"] async for each in flow.astream(given, config, stream_mode="custom")]

    assert await texts("Hi") == []
    await flow.thread("1").aanswer("yes")
    assert await texts(None) == ["It ", "is ", "done."]
    await flow.thread("1").aanswer("yes")
    assert await texts(None) == []
    assert (await flow.thread("1").aoutcome()).value == "It is done."
    if how == "handler":
        assert events.count("function_tool_call") == events.count("function_tool_result") == 1


def test_a_backtest_calls_only_what_is_named(agent_of, tmp_path, calls, pay):
    prices = [4]

    def look() -> int:
        calls.append("look")
        return prices[-1]

    agent = agent_of([("look", {})], [("pay", {"total": 1})], tools=[look, pay])

    @entrypoint(checkpointer=tmp_path / "runs.db")
    async def flow():
        return (await agent.run("Buy")).output

    flow.thread("1").run()
    flow.thread("1").resume(APPROVE)
    calls.clear()
    prices.append(5)
    assert backtest(flow).results[0].status == "same" and calls == []
    assert backtest(flow, rerun=["shop.look"]).results[0].status == "diverged"
    assert calls == ["look"]
    assert backtest(flow, rerun=["shop.model"]).results[0].status in ("same", "changed")
    assert calls == ["look", "model", "model", "model"]


@pytest.mark.slow
def test_a_replay_neither_calls_nor_starts_an_mcp_server(agent_of, tmp_path):
    from fastmcp.client.transports import StdioTransport
    from pydantic_ai.mcp import MCPToolset

    command = [str(Path(__file__).with_name("shop_server.py")), str(log := tmp_path / "log")]

    @entrypoint(checkpointer=tmp_path / "runs.db")
    async def flow():
        transport = StdioTransport(sys.executable, command, keep_alive=False)
        turns = [("stock", {"item": "lamp"})], [("stock", {"item": "table"})]
        result = await agent_of(*turns, toolsets=[MCPToolset(transport, id="mcp")]).run("Count")
        interrupt("Good?")
        return result.output

    flow.thread("1").run()
    assert flow.thread("1").resume(True).value == "Count 4 5"
    assert log.read_text().split() == ["started", "lamp", "table"]


@pytest.mark.slow
@pytest.mark.parametrize("is_streamed_and_sync", [False, True])
def test_a_kill_at_any_step_repeats_no_finished_call(tmp_path, monkeypatch, is_streamed_and_sync):
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def price(item: str) -> int:
        note(server.url, f"price {item}")
        return len(item)

    def pay(total: int) -> str:
        note(server.url, f"pay {total}")
        return "paid"

    def script(request):
        results = request.texts("tool")
        prices = [Call("price", item="lamp"), Call("price", item="table")]
        total = sum(map(int, results[:2]))
        return [prices, Call("pay", total=total), " ".join(results)][request.turn]

    async def awaiting(prompt):
        return (await agent.run(prompt)).output

    def blocking(prompt):
        with asyncio.Runner():
            return agent.run_sync(prompt).output

    def shopper(path):
        return entrypoint(checkpointer=path)(blocking if is_streamed_and_sync else awaiting)

    with OpenAIServer(script) as server:
        agent = Agent(
            OpenAIChatModel("m", provider=OpenAIProvider(base_url=server.url, api_key="dummy")),
            name="shop",
            tools=[price, Tool(pay, requires_approval=True)],
            capabilities=[FlowfnDurability(stream=is_streamed_and_sync)],
        )
        report = kill_at_every_step(server, tmp_path, shopper, "Buy", answer=lambda _: APPROVE)

    assert report.result == "4 5 paid"
    assert len(report.calls) == 6 and len(report.questions) == 1 and report.kills >= 12


def test_no_private_name_of_pydantic_ai_is_used():
    nodes = list(ast.walk(ast.parse(Path(integration.__file__).read_text())))
    names = set()
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("pydantic"):
            names |= {*node.module.split("."), *(each.name for each in node.names)}
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) != "self":
            names.add(node.attr)
    assert not {name for name in names if name.startswith("_") and not name.endswith("__")}

    # Nor does the subclass read, set or override one of its base's.
    base = FlowfnDurability.__base__
    theirs = {*dir(base), *base.__init__.__code__.co_names}
    [ours] = [node for node in nodes if getattr(node, "name", None) == "FlowfnDurability"]
    used = {getattr(node, "attr", None) or getattr(node, "name", "") for node in ast.walk(ours)}
    assert not {name for name in used & theirs if name.startswith("_") and name[-2:] != "__"}


def test_an_approval_is_edited_in_the_inbox(agent_of, tmp_path, pay):
    agent = agent_of([("pay", {"total": 1})], tools=[pay])

    @entrypoint(checkpointer=tmp_path / "runs.db")
    async def flow():
        return (await agent.run("Buy")).output

    flow.thread("t").run()
    with Client(mounted(tmp_path / "runs.db", anyone)) as client:
        assert "shop wants to call pay" in client.get("/inbox/question?thread=t").text
        form_on(client)({"a.0.0": "1", "a.0.0.1.1.1.0": "7"})
    assert flow.thread("t").resume().value == "Buy paid 7"
