"""Requests and results, from our classes to LangChain's and back."""

from __future__ import annotations

import copy
from dataclasses import fields
from typing import Any
from weakref import WeakKeyDictionary

from langchain.agents import middleware as theirs
from langchain.agents import structured_output
from langchain.tools import ToolRuntime as TheirToolRuntime
from langgraph.prebuilt.tool_node import ToolCallRequest as TheirToolCallRequest
from langgraph.types import Command as TheirCommand

from flowfn._adapter.command import Command
from flowfn._codec.classes import is_a
from flowfn.agents._structured import AutoStrategy, ProviderStrategy, ToolStrategy
from flowfn.agents.middleware._langchain.context import lent, made_from, runtime_in
from flowfn.agents.middleware._requests import (
    ExtendedModelResponse,
    ModelRequest,
    ModelResponse,
    ToolCallRequest,
)

_TOOL_RUNTIME = ("state", "context", "config", "stream_writer", "tool_call_id", "store", "tools")

# Making a strategy works out its JSON Schema, which is too slow for each call of the model.
_strategies: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def their_request(request: ModelRequest[Any] | ToolCallRequest, runtime: Any) -> Any:
    if isinstance(request, ModelRequest):
        return _their_model_request(request, runtime)
    return _their_tool_request(request)


def our_request(given: Any, first: ModelRequest[Any] | ToolCallRequest) -> Any:
    """`given` is what a hook has made of the request that it got for `first`."""
    if isinstance(first, ModelRequest):
        return _our_model_request(given, first)
    return _our_tool_request(given, first)


def _their_model_request(request: ModelRequest[Any], runtime: Any) -> Any:
    values = vars(request) | {"system_prompt": request.system_prompt, "runtime": runtime}
    values["response_format"] = _their_strategy(request.response_format)
    return made_from(theirs.ModelRequest, values)


def _our_model_request(given: Any, first: ModelRequest[Any]) -> ModelRequest[Any]:
    values = {each.name: getattr(given, each.name) for each in fields(given)}
    if given.response_format is _their_strategy(first.response_format):
        del values["response_format"]  # Ours has options that theirs lacks.
    return first.override(**values)


def _their_strategy(given: Any) -> Any:
    if not isinstance(given, ToolStrategy | ProviderStrategy | AutoStrategy):
        return given
    if given not in _strategies:
        made: Any
        if isinstance(given, ToolStrategy):
            text, errors = given.tool_message_content, given.handle_errors
            options: Any = {"tool_message_content": text, "handle_errors": errors}
            made = structured_output.ToolStrategy(given.schema, **options)
        elif isinstance(given, ProviderStrategy):
            made = structured_output.ProviderStrategy(given.schema)
        else:
            made = structured_output.AutoStrategy(given.schema)
        _strategies[given] = made
    return _strategies[given]


def _their_tool_request(request: ToolCallRequest) -> Any:
    config = lent(request.runtime.config)
    info = getattr(runtime_in(config), "execution_info", None)
    values = vars(request.runtime) | {"config": config, "execution_info": info}
    runtime = made_from(TheirToolRuntime, values)
    return TheirToolCallRequest(request.tool_call, request.tool, request.state, runtime)


def _our_tool_request(given: Any, first: ToolCallRequest) -> ToolCallRequest:
    values = {name: value for name, value in vars(given.runtime).items() if name in _TOOL_RUNTIME}
    runtime = copy.copy(first.runtime)
    vars(runtime).update(values)
    return first.override(
        tool_call=given.tool_call, tool=given.tool, state=given.state, runtime=runtime
    )


def their_result(given: Any) -> Any:
    """Their hooks tell results apart with `isinstance`, and would pass over one of our classes."""
    if isinstance(given, ModelResponse):
        return theirs.ModelResponse(given.result, given.structured_response)
    if isinstance(given, Command):
        return TheirCommand(update=given.update, goto=given.goto, graph=given.graph)
    return given


def our_result(given: Any) -> Any:
    if isinstance(given, theirs.ModelResponse):
        return ModelResponse(given.result, given.structured_response)
    # By name, as LangChain 1.0 has no such class.
    if is_a(given, "langchain.ExtendedModelResponse", "flowfn.ExtendedModelResponse"):
        return ExtendedModelResponse(our_result(given.model_response), given.command)
    if isinstance(given, TheirCommand):
        return Command(update=given.update, goto=given.goto, graph=given.graph)
    return given
