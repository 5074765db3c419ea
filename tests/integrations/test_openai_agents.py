"""The OpenAI Agents SDK, with the real client against a local server."""

import ast
import asyncio
import pickle
import sys
import threading
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

import agents
import pytest
from agents import (
    Agent,
    GuardrailFunctionOutput,
    InputGuardrailTripwireTriggered,
    OpenAIChatCompletionsModel,
    OpenAIProvider,
    OpenAIResponsesModel,
    RunConfig,
    RunContextWrapper,
    RunHooks,
    Runner,
    SQLiteSession,
    function_tool,
    handoff,
    input_guardrail,
)
from agents.mcp import MCPServerStdio
from openai import AsyncOpenAI, RateLimitError
from pydantic import BaseModel

from flowfn import FlowWarning, InMemorySaver, ReplayMismatch, UsageError, entrypoint, interrupt
from flowfn.evals import backtest
from flowfn.integrations import openai_agents
from flowfn.integrations.openai_agents import durable
from flowfn.ui._reviews import calls_in
from tests.models.every_step import kill_at_every_step
from tests.models.openai_server import Call, OpenAIServer, note

pytestmark = pytest.mark.slow
agents.set_tracing_disabled(True)

YES = {"decisions": [{"type": "approve"}]}
NO = {"decisions": [{"type": "reject", "message": "Too dear."}]}


@pytest.fixture
def server(monkeypatch):
    """It makes the calls in `plans` for the agent with that prompt, then repeats the results."""

    def script(request):
        plan = server.plans.get("".join(request.texts("system")), [])
        said = " ".join(request.texts("tool") or request.texts("user"))
        return (plan[request.turn] if request.turn < len(plan) else None) or said

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with OpenAIServer(script) as server:
        server.plans = {}
        server.client = AsyncOpenAI(base_url=server.url, api_key="dummy", max_retries=0)
        server.agent = lambda name, *plan, **options: agent_on(server, name, plan, options)
        yield server


def agent_on(server, name, plan, options):
    server.plans[name] = plan
    options = {"model": OpenAIChatCompletionsModel("m", server.client), **options}
    return Agent(name, instructions=name, **options)


async def plainly(agent, text, **options):
    return await Runner.run(agent, text, **options)


async def streamed(agent, text, **options):
    result = Runner.run_streamed(agent, text, **options)
    events = [event async for event in result.stream_events()]
    pieces = [e.data for e in events if e.type == "raw_response_event"]
    said = "".join(e.delta for e in pieces if e.type == "response.output_text.delta")
    assert result.is_complete and said == result.final_output
    return result


both = pytest.mark.parametrize("run", [plainly, streamed])


def thread_of(body, saver=None):
    return entrypoint(body, checkpointer=saver or InMemorySaver(), name="flow").thread("1")


def replayed(server, body):
    """The value of a flow, which a second attempt also reaches, with no call made again."""
    values = []

    async def twice():
        values.append(await body())
        interrupt("Go on?")

    thread = thread_of(twice)
    outcome = thread.run()
    while outcome.interrupts[0].value != "Go on?":
        outcome = thread.resume(YES, to=outcome.interrupts[0].id)
    calls = list(server.calls)
    assert thread.resume(True).status == "done"
    assert server.calls == calls and values[0] == values[1]
    return values[0]


def shop(server, needs_approval=True, **options):
    @function_tool
    async def price(item: str) -> int:
        note(server.url, f"price {item}")
        return len(item)

    @function_tool(needs_approval=needs_approval)
    def pay(total: int) -> str:
        note(server.url, f"pay {total}")
        return "paid"

    prices = [Call("price", item="lamp"), Call("price", item="table")]
    return durable(
        server.agent("Shop", prices, Call("pay", total=9), tools=[price, pay], **options)
    )


def buyer(agent, run=plainly, saver=None, **options):
    async def buy(text="Buy"):
        return (await run(agent, text, **options)).final_output

    return thread_of(buy, saver)


@pytest.mark.parametrize(
    ("run", "api"), [(plainly, OpenAIChatCompletionsModel), (streamed, OpenAIResponsesModel)]
)
def test_a_kill_at_any_step_repeats_no_finished_call(server, tmp_path, run, api):
    agent = shop(server, model=api("m", server.client))

    def make_flow(path):
        async def buy():
            if run is plainly:
                return (await run(agent, "Buy")).final_output, None
            with closing(SQLiteSession("s", path.with_suffix(".chat"))) as session:
                result = await run(agent, "Buy", session=session)
                return result.final_output, len(await session.get_items())

        return entrypoint(buy, checkpointer=path)

    report = kill_at_every_step(server, tmp_path, make_flow, answer=lambda question: YES)
    assert report.result == ("4 5 paid", None if run is plainly else 8)
    assert len(report.calls) == 6 and len(report.questions) == 1 and report.kills >= 11


def test_run_sync_pauses_and_resumes(server):
    agent = shop(server)
    thread = thread_of(lambda: Runner.run_sync(agent, "Buy").final_output)
    try:
        assert thread.run().status == "paused"
        assert thread.resume(YES).value == "4 5 paid" and len(server.calls) == 6
    finally:
        asyncio.get_event_loop().close()
        asyncio.set_event_loop(None)
    assert {"Shop:run", "Shop:model", "Shop:price", "Shop:pay"} <= {s.name for s in thread.steps()}


async def test_outside_a_flow_it_works_as_before(server):
    model = OpenAIChatCompletionsModel("m", server.client)
    agent = shop(server, model=model)
    result = await Runner.run(agent, "Buy")
    (state := result.to_state()).approve(result.interruptions[0])
    assert (await Runner.run(agent, state)).final_output == "4 5 paid" and agent.model is model


@both
def test_a_rejection_holds_though_the_prompt_and_the_rule_are_edited(server, run):
    saver = InMemorySaver()
    (question,) = buyer(shop(server), run, saver).run().interrupts
    (call,) = calls_in(question.value, question.response_schema)
    assert (call["name"], call["args"]) == ("pay", {"total": 9})
    edited = shop(server, needs_approval=False).clone(instructions="Be brief.")
    assert buyer(edited, run, saver).resume(NO).value.endswith("They said: Too dear.")
    assert "pay 9" not in server.calls and len(server.calls) == 5


def test_each_answer_goes_to_its_own_call_and_a_rule_is_asked_once(server):
    asked = []

    async def is_dear(context, arguments, call_id):
        asked.append(arguments["total"])
        return arguments["total"] > 5

    agent = shop(server, is_dear)
    # The SDK asks about arguments that it had to convert, whatever the rule would say.
    server.plans["Shop"] = [[Call("pay", total=total) for total in (1, 7, 8, "2")]]
    thread = buyer(agent)
    ids = {q.value["action_requests"][0]["args"]["total"]: q.id for q in thread.run().interrupts}
    assert ids.keys() == {7, 8, "2"}
    for total, answer in (8, YES), ("2", NO), (7, NO):
        outcome = thread.resume(answer, to=ids[total])
    assert outcome.status == "done" and sorted(asked) == [1, 7, 8]
    assert server.calls == ["model 0", "pay 1", "pay 8", "model 1"]


@both
@pytest.mark.parametrize("is_async", [False, True])
def test_a_tool_may_interrupt_beside_parallel_tools(server, run, is_async):
    together, failures = threading.Barrier(2), []

    def colour() -> str:
        return interrupt("Which colour?")

    async def acolour() -> str:
        return colour()

    @function_tool
    def meet(name: str) -> str:
        together.wait(30)
        note(server.url, name)
        return name

    ask = function_tool(
        acolour if is_async else colour,
        name_override="ask",
        failure_error_function=lambda context, error: failures.append(error) or "failed",
    )
    calls = [Call("ask"), Call("meet", name="a"), Call("meet", name="b")]
    thread = buyer(durable(server.agent("A", calls, tools=[ask, meet])), run)
    assert thread.run().interrupts[0].value == "Which colour?"
    assert thread.resume("red").value == "red a b" and not failures
    assert sorted(server.calls) == ["a", "b", "model 0", "model 1"]


@both
def test_handoffs_in_a_cycle_that_is_closed_later(server, run):
    first = durable(server.agent("A", Call("transfer_to_b"), None, Call("transfer_to_c")))
    second = server.agent("B", None, Call("transfer_to_a"), handoffs=[first])
    third, seen = server.agent("C", None, None, None, "Done"), []
    first.handoffs = [second, handoff(third)]

    class Hooks(RunHooks):
        async def on_handoff(self, context, from_agent, to_agent):
            seen.append(to_agent.name)

    async def chat():
        result = await run(first, "Hi", hooks=Hooks())
        assert result.last_agent is third
        return result.final_output, (await run(result.last_agent, "Bye")).final_output

    assert replayed(server, chat) == ("Done", "Bye") and seen == [*"BAC", *"BAC"]


@pytest.mark.parametrize("on_stream", [None, lambda event: None])
def test_an_agent_as_a_tool_has_steps_approvals_and_usage(server, on_stream):
    inner = Agent(
        "Shop", **{k: getattr(shop(server), k) for k in ("instructions", "tools", "model")}
    )
    tool = inner.as_tool("shop", "Buy things.", on_stream=on_stream)
    agent = durable(server.agent("Boss", Call("shop", input="Buy"), tools=[tool]))

    async def delegate():
        result = await Runner.run(agent, "Go")
        usage = result.context_wrapper.usage
        return result.final_output, usage.requests, usage.total_tokens

    assert replayed(server, delegate) == ("4 5 paid", 5, 75) and len(server.calls) == 8


class Verdict(BaseModel):
    is_rude: bool


@pytest.mark.parametrize("is_rude", ["false", "true"])
def test_a_guardrail_may_run_an_agent_with_a_structured_output(server, is_rude):
    judge = server.agent("Judge", f'{{"is_rude": {is_rude}}}', output_type=Verdict)

    @input_guardrail
    async def polite(context, agent, text):
        verdict = (await Runner.run(judge, text)).final_output
        return GuardrailFunctionOutput(verdict, verdict.is_rude)

    agent = durable(server.agent("A", input_guardrails=[polite]))

    async def guarded():
        try:
            return (await Runner.run(agent, "Hi")).final_output
        except InputGuardrailTripwireTriggered as error:
            return error.guardrail_result.output.output_info

    assert replayed(server, guarded) == {"false": "Hi", "true": Verdict(is_rude=True)}[is_rude]


@pytest.mark.parametrize("where", ["agent", "config", "object"])
def test_models_by_name_and_by_config(server, where):
    model = {"config": "m", "object": OpenAIResponsesModel("m", server.client)}.get(where)
    config = RunConfig(model=model, model_provider=OpenAIProvider(openai_client=server.client))
    agent = durable(server.agent("A", model="m" if where == "agent" else "other"))

    async def ask():
        return (await Runner.run(agent, "Hi", run_config=config)).final_output

    assert replayed(server, ask) == "Hi" and server.requests[0].body["model"] == "m"


MCP_SERVER = """
import sys
from mcp.server.mcpserver import MCPServer

server = MCPServer("files")

@server.tool()
def write(text: str) -> str:
    with open(sys.argv[1], "a") as file:
        file.write(text)
    return "written"

server.run()
"""


async def test_an_mcp_tool_is_approved_and_called_once(server, tmp_path):
    command = {"command": sys.executable, "args": ["-c", MCP_SERVER, str(tmp_path / "out")]}
    options = {"require_approval": "always", "client_session_timeout_seconds": 90}
    async with MCPServerStdio(command, **options) as files:
        calls = Call("write", text="a"), Call("write", text="b")
        thread = buyer(durable(server.agent("A", *calls, mcp_servers=[files])))
        assert (await thread.arun()).status == (await thread.aresume(YES)).status == "paused"
        assert "Too dear" in (await thread.aresume(NO)).value
    assert (tmp_path / "out").read_text() == "a" and len(server.calls) == 3


@both
async def test_a_session_gets_each_item_once_even_if_a_write_is_cut_off(server, run):
    class Crashing(SQLiteSession):
        async def add_items(self, items):
            await super().add_items(items)
            raise ConnectionError

    agent, session, plain = shop(server), Crashing("s"), SQLiteSession("s")
    result = await Runner.run(agent, "Buy", session=plain)
    (state := result.to_state()).approve(result.interruptions[0])
    await Runner.run(agent, state, session=plain)
    server.calls.clear()
    thread, outcome, failures = buyer(agent, run, session=session), None, 0
    while outcome is None or outcome.status != "done":
        try:
            is_asked = outcome is not None and outcome.interrupts
            outcome = await (thread.aresume(YES) if is_asked else thread.arun())
        except ConnectionError:
            outcome, failures = None, failures + 1
            assert failures < 10

    async def shape(session):
        return [(i.get("type"), i.get("role"), i.get("output")) for i in await session.get_items()]

    assert await shape(session) == await shape(plain) and failures >= 3
    assert outcome.value == "4 5 paid" and len(server.calls) == 6
    session.close(), plain.close()


@dataclass
class Basket:
    items: list = field(default_factory=list)
    lock: object = field(default_factory=threading.Lock)


@function_tool
async def put(context: RunContextWrapper[Basket], item: str) -> int:
    context.context.items.append(item)
    return len(context.context.items)


def test_what_tools_change_in_the_context_is_replayed(server):
    guarded = replace(put, name="ask", needs_approval=True)
    calls = Call("put", item="a"), Call("ask", item="b")
    agent = durable(server.agent("A", *calls, tools=[put, guarded]))

    async def fill():
        basket = Basket()
        await Runner.run(agent, "Fill", context=basket)
        return (await Runner.run(agent, "Fill", context=basket)).final_output, basket.items

    assert replayed(server, fill) == ("3 4", [*"abab"])


def test_a_change_of_the_context_by_parallel_tools_is_a_doubt(server):
    agent = durable(server.agent("A", [Call("put", item="a"), Call("put", item="b")], tools=[put]))
    with pytest.warns(FlowWarning, match="other tools were running"):
        buyer(agent, context=Basket()).run()


def test_concurrent_runs_keep_their_own_records_in_any_order(server):
    first, second = durable(server.agent("A")), durable(server.agent("B", "b"))
    runs = [(first, "x"), (first, "y"), (second, "x")]

    async def together():
        runs.reverse()
        results = await asyncio.gather(*(Runner.run(*each) for each in runs))
        return sorted((r.last_agent.name, r.input, r.final_output) for r in results)

    assert replayed(server, together) == [("A", "x", "x"), ("A", "y", "y"), ("B", "x", "b")]
    runs[:] = [(first, "x"), (first.clone(instructions="B"), "x")]
    with pytest.warns(FlowWarning, match="a name of its own"):
        thread_of(together).run()


@pytest.mark.parametrize("cancels", [False, True])
def test_the_same_run_wins_a_race_in_every_attempt(server, cancels):
    """The winner has more steps, so it would be the slower one to replay."""
    gates = []

    @function_tool
    async def wait(is_loser: bool) -> str:
        if is_loser:
            note(server.url, "waits")
            gates[-1][0].set()
        await gates[-1][is_loser].wait()
        return "over"

    winner = durable(server.agent("W", *[Call("wait", is_loser=False)] * 4, tools=[wait]))
    loser = durable(server.agent("L", Call("wait", is_loser=True), tools=[wait]))

    async def compete():
        gates.append((asyncio.Event(), asyncio.Event()))
        runs = [asyncio.ensure_future(Runner.run(each, "Go")) for each in (loser, winner)]
        done, (late,) = await asyncio.wait(runs, return_when=asyncio.FIRST_COMPLETED)
        late.cancel() if cancels else gates[-1][1].set()
        await asyncio.wait(runs)
        return done.pop().result().last_agent.name, late.cancelled()

    assert replayed(server, compete) == ("W", cancels)


def test_another_input_is_a_mismatch(server):
    agent, texts = shop(server), iter(["Buy", "Sell"])

    async def trade():
        await Runner.run(agent, next(texts))

    thread = entrypoint(trade, checkpointer=InMemorySaver(), quiet_seconds=0.05).thread("1")
    thread.run()
    with pytest.raises(ReplayMismatch, match="Sell"):
        thread.resume(YES)
    assert len(server.calls) == 4


@both
def test_a_failed_model_call_is_made_again_at_the_resume(server, run):
    server.faults, thread = {1: ["429"]}, buyer(shop(server, needs_approval=False), run)
    with pytest.raises(RateLimitError):
        thread.run()
    assert thread.resume().value == "4 5 paid" and len(server.calls) == 7


def test_text_reaches_the_stream_of_the_flow(server):
    agent = durable(server.agent("A"))

    async def talk(text):
        await streamed(agent, text)

    chunks = entrypoint(talk).stream("Good day", stream_mode="custom")
    assert list(chunks) == [{"agent": "A", "text": "Good "}, {"agent": "A", "text": "day"}]


def test_a_backtest_calls_only_what_is_named(server):
    agent, saver = shop(server), InMemorySaver()

    @entrypoint(checkpointer=saver)
    async def buy():
        return (await Runner.run(agent, "Buy")).final_output

    buy.thread("1").run()
    buy.thread("1").resume(YES)
    server.calls.clear()
    assert backtest(buy).counts == {"same": 1} and not server.calls
    assert backtest(buy, rerun="pay").counts == {"same": 1} and server.calls == ["pay 9"]
    server.calls.clear()
    assert "diverged" not in backtest(buy, rerun="model").counts
    assert server.calls == ["model 0", "model 1", "model 2"]
    server.calls.clear()
    agent.tools[1] = function_tool(lambda total: "refused", name_override="pay")
    assert backtest(buy, rerun="pay").counts == {"diverged": 1} and not server.calls


def test_what_cannot_be_recorded_is_refused(server):
    agent = durable(server.agent("A"))

    async def cancel(agent, text):
        result = Runner.run_streamed(agent, text)
        try:
            result.cancel()
        finally:
            [event async for event in result.stream_events()]

    hosted = agents.OpenAIConversationsSession(openai_client=server.client)
    shell = agent.clone(tools=[agents.LocalShellTool(executor=print)])
    for thread, words in [
        (buyer(agent, session=hosted), "SQLiteSession"),
        (buyer(shell), "@function_tool"),
        (buyer(agent, cancel), "cannot be cancelled"),
    ]:
        with pytest.raises(UsageError, match=words):
            thread.run()
    with pytest.raises(UsageError, match="not str"):
        durable("agent")


def test_a_run_that_starts_with_a_plain_agent_draws_a_warning(server):
    agent = server.agent("A", Call("transfer_to_b"), handoffs=[durable(server.agent("B"))])
    with pytest.warns(FlowWarning, match="the run starts with"):
        buyer(agent).run()


def test_a_tool_that_timed_out_does_so_again_in_replay(server):
    @function_tool(timeout=0.05)
    async def wait() -> str:
        started.append(1)
        await asyncio.Event().wait()

    agent, started = durable(server.agent("A", Call("wait"), tools=[wait])), []

    async def ask():
        return (await Runner.run(agent, "Hi")).final_output

    assert "timed out" in replayed(server, ask) and len(started) <= 1


def test_a_failure_of_a_tool_with_an_output_schema_replays(server):
    @function_tool(output_type=Verdict)
    def judge() -> Verdict:
        note(server.url, "judge")
        raise ValueError

    model = OpenAIResponsesModel("m", server.client)
    agent = durable(server.agent("A", Call("judge"), tools=[judge], model=model))

    async def ask():
        return (await Runner.run(agent, "Hi")).final_output

    assert "error" in replayed(server, ask) and server.calls.count("judge") == 1


def test_a_durable_agent_can_be_pickled():
    agent = durable(Agent("A", model="m"))
    assert pickle.loads(pickle.dumps(agent)) == agent


def test_no_private_name_of_the_sdk_is_used():
    face = Path(openai_agents.__file__)
    for path in face, *face.with_name("_openai").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "agents":
                assert node.module == "agents" and {n.name for n in node.names} <= {*agents.__all__}
            elif isinstance(node, ast.Attribute) and node.attr[0] == "_" != node.attr[1]:
                assert ast.unparse(node.value) == "self", f"{path.name}: {node.attr}"
