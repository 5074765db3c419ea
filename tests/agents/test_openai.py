"""The real OpenAI client, against a local server."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.agents.provider import ANSWER, THREAD, Provider, adder, client

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def only_the_local_server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")


def words(chunks):
    return [message.text for message, _ in chunks if message.type != "tool" and message.text]


def test_no_completed_request_is_repeated_after_faults_and_a_kill(tmp_path):
    with Provider({0: ["429"], 1: ["dropped"], 2: ["stalled"]}) as server:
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
    assert server.bodies[4] == server.bodies[5]
    assert (tmp_path / "calls").read_text() == "012"
    said = [message.text for message in agent.get_state(THREAD).values["messages"]]
    assert said == ["Add", "", "1", "", "2", "", "3", "".join(ANSWER)]


async def test_errors_that_the_client_raises_leave_the_run_resumable(tmp_path):
    with Provider({1: ["429"], 3: ["cut off"]}) as server:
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
    with Provider({}) as server:
        for name in ("OPENAI_BASE_URL", "OPENAI_API_BASE"):
            monkeypatch.setenv(name, server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "dummy")
        agent = adder("openai:m", tmp_path)
        assert agent._plan.request.model.openai_api_base == server.url
        assert words(agent.stream({"messages": "Add"}, THREAD, stream_mode="messages")) == ANSWER
