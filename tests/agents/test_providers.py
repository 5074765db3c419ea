"""What providers need of a request for structured output. OpenAI's client is the real one."""

import json
from dataclasses import dataclass

import httpx
import pytest

from flowfn.agents import ScriptedModel, create_agent
from flowfn.agents.middleware import wrap_model_call
from flowfn.agents.structured_output import ProviderStrategy, ToolStrategy
from tests.agents.provider import client

HI = {"messages": "Hi"}


@dataclass
class Total:
    value: int


def add(a: int, b: int = 1) -> int:
    """Add."""
    return a + b


def openai(bodies):
    def answer(request):
        bodies.append(body := json.loads(request.content))
        message = {"role": "assistant", "content": '{"value": 3}'}
        if body.get("tools") and len(bodies) == 1:
            function = {"name": "add", "arguments": '{"a": 2, "b": 1}'}
            call = {"id": "c", "type": "function", "function": function}
            message = {"role": "assistant", "content": None, "tool_calls": [call]}
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        return httpx.Response(200, json={"id": f"r{len(bodies)}", "choices": [choice]})

    http = httpx.Client(transport=httpx.MockTransport(answer))
    return client("http://127.0.0.1/v1", http_client=http, max_retries=0)


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: model.bind(seed=1)])
def test_openai_gets_strict_tools_beside_a_response_format(wrap):
    bodies = []
    agent = create_agent(wrap(openai(bodies)), [add], response_format=ProviderStrategy(Total))
    state = agent.invoke(HI)
    assert (state["messages"][2].text, state["structured_response"]) == ("3", Total(3))
    assert [body["tools"][0]["function"]["strict"] for body in bodies] == [True, True]


def test_tools_are_not_strict_without_a_response_format():
    bodies = []
    create_agent(openai(bodies), [add]).invoke(HI)
    assert "strict" not in bodies[0]["tools"][0]["function"]


class Named(ScriptedModel):
    model: str


@pytest.mark.parametrize(
    ("name", "tools", "is_native"),
    [
        ("gemini-2.5-flash", [add], False),
        ("models/gemini-1.5-pro", [add], False),
        ("gemini-flash-latest", [add], False),
        ("gemini-2.5-flash", [], True),
        ("google/gemini-3.1-pro-preview", [add], True),
        ("gemini-10-pro", [add], True),
        ("claude-sonnet-4-5", [add], True),
    ],
)
def test_gemini_before_3_responds_by_a_tool_if_it_has_tools(name, tools, is_native):
    reply = '{"value": 3}' if is_native else ("Total", {"value": 3})
    model = Named([reply], model=name, profile={"structured_output": True})
    state = create_agent(model, tools, response_format=Total).invoke(HI)
    assert state["structured_response"] == Total(3)
    assert ("response_format" in model.bindings[0]) == is_native
    assert "strict" not in model.bindings[0]


@pytest.mark.parametrize(("uses_responses", "strict"), [(None, True), (False, True), (True, None)])
def test_strict_is_asked_for_as_older_clients_do_not_assume_it(uses_responses, strict):
    class Client(ScriptedModel):
        use_responses_api: bool | None

    model = Client(['{"value": 3}'], use_responses_api=uses_responses)
    create_agent(model, [add], response_format=ProviderStrategy(Total)).invoke(HI)
    assert model.bindings[0].get("strict") == strict


def test_a_wrapper_narrows_a_union_by_its_specs():
    @dataclass
    class Refusal:
        why: str

    @wrap_model_call
    def narrow(request, handler):
        (spec,) = (each for each in request.response_format.schema_specs if each.name == "Total")
        return handler(request.override(response_format=ProviderStrategy(spec.schema)))

    model, either = ScriptedModel(['{"value": 3}']), ToolStrategy(Refusal | Total)
    state = create_agent(model, response_format=either, middleware=[narrow]).invoke(HI)
    assert state["structured_response"] == Total(3)
    assert model.bindings[0] == {"tools": [], **ProviderStrategy(Total).to_model_kwargs()}
