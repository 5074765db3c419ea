"""The real OpenAI client, against a local server."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

from flowfn.agents import create_agent
from flowfn.agents.middleware import HumanInTheLoopMiddleware
from tests.agents.provider import ANSWER, SCRIPT, THREAD, adder, client
from tests.models.every_step import kill_at_every_step
from tests.models.openai_server import Call, OpenAIServer, note

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def only_the_local_server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")


def words(chunks):
    return [message.text for message, _ in chunks if message.type != "tool" and message.text]


def test_no_completed_request_is_repeated_after_faults_and_a_kill(tmp_path):
    with OpenAIServer(SCRIPT, {0: ["429"], 1: ["dropped"], 2: ["stalled"]}) as server:
        command = [sys.executable, "-m", "tests.agents.provider", server.url, tmp_path]
        with subprocess.Popen(command, cwd=ROOT) as child:
            try:
                agent = adder(client(server.url), tmp_path)
                assert server.is_stalling.wait(90)
            finally:
                child.kill()
        assert child.returncode == -signal.SIGKILL
        assert words(agent.stream(None, THREAD, stream_mode="messages")) == ANSWER

    faults = [(0, "429"), (1, "dropped"), (2, "stalled")]
    in_order = [each for fault in faults for each in (fault, (fault[0], "completed"))]
    assert server.log == [*in_order, (3, "completed")]
    assert server.requests[4].body == server.requests[5].body
    assert (tmp_path / "calls").read_text() == "012"
    said = [message.text for message in agent.get_state(THREAD).values["messages"]]
    assert said == ["Add", "", "1", "", "2", "", "3", "".join(ANSWER)]


async def test_errors_that_the_client_raises_leave_the_run_resumable(tmp_path):
    with OpenAIServer(SCRIPT, {1: ["429"], 3: ["cut off"]}) as server:
        agent = adder(client(server.url, max_retries=0), tmp_path)

        async def go_on(given=None):
            return [each async for each in agent.astream(given, THREAD, stream_mode="messages")]

        with pytest.raises(Exception, match="Slow down"):
            await go_on({"messages": "Add"})
        with pytest.raises(Exception, match=r"peer closed|Connection error"):
            await go_on()
        assert words(await go_on()) == ANSWER

    assert [turn for turn, fate in server.log if fate == "completed"] == [0, 1, 2, 3]
    assert (tmp_path / "calls").read_text() == "012"


def test_a_model_by_name(tmp_path, monkeypatch):
    with OpenAIServer(SCRIPT) as server:
        for name in ("OPENAI_BASE_URL", "OPENAI_API_BASE"):
            monkeypatch.setenv(name, server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "dummy")
        agent = adder("openai:m", tmp_path)
        assert agent._plan.request.model.openai_api_base == server.url
        assert words(agent.stream({"messages": "Add"}, THREAD, stream_mode="messages")) == ANSWER


@pytest.mark.parametrize(
    "options", [{"streaming": False}, {"streaming": True, "use_responses_api": True}], ids=str
)
def test_a_kill_at_any_step_repeats_no_finished_call(tmp_path, options):
    def price(item: str) -> int:
        """Look up a price."""
        note(server.url, f"price {item}")
        return len(item)

    def pay(total: int) -> str:
        """Pay for the order."""
        note(server.url, f"pay {total}")
        return "paid"

    def script(request):
        results = request.texts("tool")
        total = sum(map(int, results[:2]))
        prices = [Call("price", item="lamp"), Call("price", item="table")]
        return [prices, Call("pay", total=total), " ".join(results)][request.turn]

    def shopper(path):
        review = HumanInTheLoopMiddleware({"pay": True})
        return create_agent(model, [price, pay], middleware=[review], checkpointer=path)

    with OpenAIServer(script) as server:
        model = client(server.url, **options)
        report = kill_at_every_step(
            server,
            tmp_path,
            shopper,
            {"messages": "Buy"},
            answer=lambda question: {"decisions": [{"type": "approve"}]},
            view=lambda state: [message.text for message in state["messages"]],
        )

    assert report.result == ["Buy", "", "4", "5", "", "paid", "4 5 paid"]
    assert len(report.calls) == 6 and len(report.questions) == 1 and report.kills >= 11
