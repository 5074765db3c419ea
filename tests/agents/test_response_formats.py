"""Schemas that are no objects, refusals, and what a fallback model is sent."""

import pytest
from langchain_core.messages import AIMessage

from flowfn import UsageError
from flowfn.agents import ScriptedModel, create_agent, middleware
from flowfn.agents.structured_output import ProviderStrategy, ToolStrategy

HI = {"messages": "Hi"}
NUMBERS = {"type": "array", "items": {"type": "integer"}}
ANYTHING = {"type": "object"}


@pytest.mark.parametrize("given", [NUMBERS, ProviderStrategy(NUMBERS)])
def test_the_provider_is_asked_for_a_schema_that_is_no_object(given):
    model = ScriptedModel(['["one"]', "[]"])
    assert create_agent(model, response_format=given).invoke(HI)["structured_response"] == []
    assert model.bindings[0]["response_format"]["json_schema"]["schema"] == NUMBERS


def test_what_cannot_be_asked_for_is_refused():
    with pytest.raises(UsageError, match="use ProviderStrategy"):
        ToolStrategy(NUMBERS)
    with pytest.raises(UsageError, match="or a JSON Schema"):
        ProviderStrategy({"type": "json_schema", "schema": ANYTHING})


@pytest.mark.parametrize("given", [ANYTHING, ProviderStrategy(ANYTHING)])
def test_a_refusal_reaches_its_guard_and_is_not_asked_again(given):
    try:
        guard = middleware.ModelRefusalMiddleware()
    except ImportError:
        pytest.skip("This version of langchain has no such middleware.")
    marks = {"stop_reason": "refusal", "model_provider": "anthropic"}
    script = [AIMessage("No.", response_metadata=marks), "{}"]
    model = ScriptedModel(script, profile={"structured_output": True})
    with pytest.raises(Exception, match="refus") as caught:
        create_agent(model, response_format=given, middleware=[guard]).invoke(HI)
    assert (caught.typename, len(model.requests)) == ("ModelRefusalError", 1)
    assert create_agent(model, response_format=given).invoke(HI)["structured_response"] == {}


class OfKind(ScriptedModel):
    kind: str

    @property
    def _llm_type(self):
        return self.kind


@pytest.mark.parametrize(
    ("first", "second", "is_kept"),
    [
        ("openai-chat", "anthropic-chat", False),
        ("openai-chat", "chat-ollama", False),
        ("fireworks-chat", "azure-openai-chat", True),
        ("xai-chat", "xai-chat", True),
    ],
)
def test_a_fallback_gets_a_cache_key_only_if_its_provider_takes_one(first, second, is_kept):
    settings = {"temperature": 0, "prompt_cache_key": "chat-1"}

    @middleware.wrap_model_call
    def cached(request, handler):
        return handler(request.override(model_settings=settings))

    spare = OfKind(["Here."], kind=second)
    stack = [cached, middleware.ModelFallbackMiddleware(spare)]
    create_agent(OfKind([OSError()], kind=first), middleware=stack).invoke(HI)
    assert spare.bindings == [settings if is_kept else {"temperature": 0}]
