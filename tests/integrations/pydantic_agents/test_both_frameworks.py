"""What must hold for Pydantic AI and for the OpenAI Agents SDK alike."""

import asyncio

import agents
import pydantic_ai
import pytest
from agents.testing import ScriptedModel, assistant_message, function_call
from openai import AsyncOpenAI
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from flowfn import (
    FlowWarning,
    JsonSerializer,
    ReplayMismatch,
    SqliteSaver,
    UsageError,
    Worker,
    entrypoint,
    interrupt,
)
from flowfn.evals import backtest
from flowfn.integrations.openai_agents import durable
from flowfn.integrations.pydantic_ai import FlowfnDurability
from tests.models.openai_server import Call, OpenAIServer
from tests.ui.conftest import Client, anyone, mounted
from tests.ui.test_inbox import PAGE, form_on

pytestmark = pytest.mark.slow
agents.set_tracing_disabled(True)

YES = {"decisions": [{"type": "approve"}]}
NO = {"decisions": [{"type": "reject", "message": "Too dear"}]}


class Crash(BaseException):
    """It ends the attempt, and leaves the step with no ending."""


class Shop:
    """An agent that pays each of `totals` in turn, and then repeats its prompt and its results."""

    def __init__(self, framework):
        self.framework, self.totals, self.paid = framework, [9], []
        self.needs_approval, self.crashes = True, 0
        self.server = OpenAIServer(self.reply)

    def reply(self, request):
        if request.turn < len(self.totals):
            return Call("pay", total=self.totals[request.turn])
        return " ".join(request.texts("system") + request.texts("tool"))

    async def ask(self, instructions="Shop"):
        async def pay(total: int) -> str:
            self.paid.append(total)
            if len(self.paid) <= self.crashes:
                await self.crash()
            return f"paid {total}"

        async with AsyncOpenAI(base_url=self.server.url, api_key="dummy") as client:
            if self.framework == "openai":
                tools = [agents.function_tool(pay, needs_approval=self.needs_approval)]
                model = agents.OpenAIChatCompletionsModel("m", client)
                agent = agents.Agent("shop", instructions=instructions, model=model, tools=tools)
                return (await agents.Runner.run(durable(agent), "Buy")).final_output
            agent = pydantic_ai.Agent(
                OpenAIChatModel("m", provider=OpenAIProvider(openai_client=client)),
                name="shop",
                tools=[pydantic_ai.Tool(pay, requires_approval=self.needs_approval)],
                capabilities=[FlowfnDurability()],
            )
            return (await agent.run("Buy", instructions=instructions)).output

    async def crash(self):
        raise Crash

    def flow(self, checkpointer):
        @entrypoint(checkpointer=checkpointer, name="buy")
        async def buy():
            return await self.ask()

        return buy


@pytest.fixture(params=["pydantic", "openai"])
def shop(request, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    shop = Shop(request.param)
    with shop.server:
        yield shop


def test_approvals_are_answered_on_the_page_and_by_the_api_for_a_worker(shop, saver):
    shop.totals, flow = [1, 2, 3, 4, 5], shop.flow(saver)
    can_edit = shop.framework == "pydantic"
    action = {"name": "pay", "args": {"total": 50}}
    edit = {"decisions": [{"type": "edit", "edited_action": action}]}
    flow.thread("t").run()
    with Client(mounted(saver, anyone)) as client:

        def post(value):
            [question] = client.get("/api/questions").json()["questions"]
            body = {"thread": "t", "id": question["id"], "value": value}
            return client.post("/api/questions/answer", json=body).is_success

        assert "shop wants to call pay" in client.get(PAGE).text
        no = "2" if can_edit else "1"
        for fields in ({"a.0.0": "0"}, {"a.0.0": no, f"a.0.0.{no}.1": "Not now"}):
            form_on(client)(fields)
            Worker(flow).run(until_idle=True)
        for answer in (YES, NO):
            assert not post(True) and post(answer)
            Worker(flow).run(until_idle=True)
        assert post(edit) == can_edit
        assert can_edit or post(NO)
        Worker(flow).run(until_idle=True)
    said = flow.thread("t").outcome().value
    assert "Not now" in said and "Too dear" in said
    assert backtest(flow).results[0].status == "same"
    assert shop.paid == [1, 3, *[50] * can_edit] and len(shop.server.requests) == 6


@pytest.mark.parametrize("answer", ["retry", {"result": "paid by hand"}], ids=str)
def test_an_approved_call_that_is_cut_off_does_not_run_again_unasked(shop, tmp_path, answer):
    shop.crashes, thread = 1, shop.flow(tmp_path / "runs.db").thread("t")
    thread.run()
    with pytest.raises(Crash):
        thread.resume(YES)
    [question] = thread.resume().interrupts
    assert "cut off" in question.value["question"] and shop.paid == [9]
    expected = ("Shop paid 9", [9, 9]) if answer == "retry" else ("Shop paid by hand", [9])
    assert (thread.resume(answer).value, shop.paid) == expected


@pytest.mark.parametrize("answer", [NO, None], ids=["rejected", "unanswered"])
def test_a_call_that_waits_does_not_run_when_its_tool_stops_needing_approval(
    shop, tmp_path, answer
):
    thread = shop.flow(tmp_path / "runs.db").thread("t")
    thread.run()
    shop.needs_approval = False
    outcome = thread.resume(answer) if answer else thread.resume()
    assert shop.paid == [] and outcome.status == ("done" if answer else "paused")


@pytest.mark.filterwarnings("ignore:.*Two different agents are named")
def test_runs_that_differ_only_in_their_instructions_never_swap_silently(shop, tmp_path):
    shop.totals, order = [], ["Praise", "Blame"]

    @entrypoint(checkpointer=tmp_path / "runs.db")
    async def flow():
        said = await asyncio.gather(*map(shop.ask, order))
        interrupt("Good?")
        interrupt("Sure?")
        return said

    thread = flow.thread("t")
    thread.run()
    order.reverse()
    with pytest.raises(ReplayMismatch, match="Only their order"):
        thread.resume(True)
    order.reverse()
    assert thread.resume().status == "paused"
    order[0] = "Praise kindly"
    with pytest.warns(FlowWarning, match="cannot be checked"):
        assert thread.resume(True).value == ["Praise", "Blame"]
    assert len(shop.server.requests) == 2


def test_json_is_refused_before_a_call_is_paid_for(shop, tmp_path):
    saver = SqliteSaver(tmp_path / "runs.db", serializer=JsonSerializer())
    with saver, pytest.raises(UsageError, match="default serializer"):
        shop.flow(saver).thread("t").run()
    assert not shop.server.requests


def test_a_plain_agent_in_a_flow_is_left_alone(tmp_path):
    tools = [agents.function_tool(lambda: "paid", name_override="pay", needs_approval=True)]
    replies = [function_call("pay", {}, call_id="1")], [assistant_message("Done")]
    agent = agents.Agent("plain", model=ScriptedModel(replies), tools=tools)

    @entrypoint(checkpointer=tmp_path / "runs.db")
    async def flow():
        result = await agents.Runner.run(agent, "Buy")
        (state := result.to_state()).approve(result.interruptions[0])
        return (await agents.Runner.run(agent, state)).final_output

    assert flow.thread("t").run().value == "Done"
    assert type(agent) is agents.Agent and not list(flow.thread("t").steps())
