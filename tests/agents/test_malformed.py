"""What a small model really writes, through OpenAI's client. Streaming changes none of it."""

import pytest
from pydantic import BaseModel

from flowfn.agents import ScriptedModel, create_agent, create_react_agent
from flowfn.agents.structured_output import (
    ProviderStrategy,
    StructuredOutputValidationError,
    ToolStrategy,
)
from tests.agents.provider import THREAD, client
from tests.models.openai_server import OUT_OF_TOKENS, Call, OpenAIServer

pytestmark = pytest.mark.slow

HI = {"messages": "Hi"}
NO_JSON = "Error: the arguments were not valid JSON. Make the call again."
UNFINISHED = Call("pay", '{"total": 12')
STREAMED = {"streaming": True}
CLIENTS = [{}, STREAMED, {**STREAMED, "use_responses_api": True}]


class City(BaseModel):
    name: str


def pay(total: int = 0) -> str:
    """Pay."""
    return f"Paid {total}"


@pytest.fixture(autouse=True)
def only_the_local_server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")


def results(state):
    return [message.text for message in state["messages"] if message.type == "tool"]


@pytest.mark.parametrize("options", CLIENTS, ids=str)
async def test_an_unfinished_call_does_not_run(options):
    script = [[Call("pay", total=5), UNFINISHED], Call("pay", total=1200), "Done"]
    with OpenAIServer(script) as server:
        agent = create_agent(client(server.url, **options), [pay])
        for state in (agent.invoke(HI), await agent.ainvoke(HI)):
            assert results(state) == ["Paid 5", NO_JSON, "Paid 1200"]


def test_nor_does_it_when_only_the_caller_streams():
    with OpenAIServer([UNFINISHED, "Done"]) as server:
        agent = create_agent(client(server.url), [pay])
        *_, (_, state) = agent.stream(HI, stream_mode=["messages", "values"])
    assert server.requests[0].body["stream"]
    assert results(state) == [NO_JSON]


def test_nor_in_the_agent_that_is_a_graph():
    with OpenAIServer([UNFINISHED, "Done"]) as server:
        state = create_react_agent(client(server.url, **STREAMED), [pay]).invoke(HI)
    assert "Paid 12" not in results(state)
    assert state["messages"][1].invalid_tool_calls[0]["args"] == UNFINISHED.arguments


def test_a_call_with_no_arguments_runs_unless_the_tokens_ran_out_there():
    bare = Call("pay", "")
    with OpenAIServer([bare, [bare, bare, OUT_OF_TOKENS], "Done"]) as server:
        state = create_agent(client(server.url, **STREAMED), [pay]).invoke(HI)
    assert results(state) == ["Paid 0", "Paid 0", NO_JSON]


@pytest.mark.parametrize(
    "reply",
    [Call("City", '{"name": "Par'), Call("City", price=100000), Call("toyofun", item="Tokyo")],
    ids=["unfinished", "other fields", "unknown tool"],
)
def test_a_model_that_never_gets_its_response_right_is_stopped(reply):
    with OpenAIServer(lambda request: reply) as server:
        model = client(server.url, **STREAMED)
        state = create_agent(model, response_format=ToolStrategy(City)).invoke(HI)
    assert (len(server.requests), state["structured_response"]) == (3, None)
    assert state["messages"][-1].response_metadata == {"stop_reason": "invalid_calls"}


@pytest.mark.parametrize("text", ['{"name": "Par', "The capital of France is Paris."])
def test_a_response_that_is_no_json_is_called_that(text):
    model = ScriptedModel(lambda messages: text)
    with pytest.raises(StructuredOutputValidationError, match="City: it is not JSON") as caught:
        create_agent(model, response_format=ProviderStrategy(City)).invoke(HI)
    assert (len(model.requests), caught.value.ai_message.text) == (3, text)
    assert "it is not JSON" in model.requests[1][-1].text


def test_plain_text_in_place_of_a_response_ends_the_run():
    state = create_agent(ScriptedModel(["It is Paris."]), response_format=City).invoke(HI)
    assert (state["messages"][-1].text, state["structured_response"]) == ("It is Paris.", None)


def test_a_reply_that_the_client_cannot_read_is_asked_for_again_on_resume(tmp_path):
    replies = iter([Call("pay", "[1]"), Call("pay", total=1), "Done"])
    with OpenAIServer(lambda request: next(replies)) as server:
        agent = create_agent(client(server.url), [pay], checkpointer=tmp_path / "runs.db")
        with pytest.raises(ValueError, match="valid dictionary"):
            agent.invoke(HI, THREAD)
        assert results(agent.invoke(None, THREAD)) == ["Paid 1"]


@pytest.mark.parametrize("options", CLIENTS, ids=str)
def test_a_lone_surrogate_does_not_block_the_thread(options):
    def echo(text: str) -> str:
        """Echo."""
        return text

    with OpenAIServer([Call("echo", '{"text": "a\\ud83d"}'), "Done"]) as server:
        state = create_agent(client(server.url, **options), [echo]).invoke(HI)
    assert (results(state), state["messages"][-1].text) == (["a\ud83d"], "Done")
    assert [each.texts("tool") for each in server.requests] == [[], ["a\ufffd"]]


def test_watching_for_unfinished_calls_does_not_write_out_the_conversation(monkeypatch):
    written = []
    monkeypatch.setattr("langchain_core.callbacks.manager.get_buffer_string", written.append)
    create_agent(ScriptedModel([("pay", {}), "Done"]), [pay]).invoke(HI)
    assert written == []
