"""Structured output: by the provider's own means, or by a tool that the model calls."""

from __future__ import annotations

import inspect
import json
import re
from collections.abc import Callable
from copy import copy, deepcopy
from types import UnionType
from typing import Any, Generic, Union, get_args, get_origin

from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import StructuredTool
from pydantic import TypeAdapter

from flowfn._codec.annotations import annotations_of, resolved, signature
from flowfn._codec.answers.schema import conform
from flowfn._codec.classes import is_a
from flowfn._model.errors import FlowError, InvalidAnswer, UsageError
from flowfn.agents._state import invalid
from flowfn.agents.middleware._requests import ModelResponse, ResponseT

Errors = type[Exception] | tuple[type[Exception], ...]
ErrorHandling = bool | str | Errors | Callable[[Any], str]

_NO_OBJECTS = ("array", "string", "number", "integer", "boolean")


class StructuredOutputError(FlowError):
    """The model's structured output cannot be used. `ai_message` is what it said."""

    ai_message: AIMessage


class StructuredOutputValidationError(StructuredOutputError):
    def __init__(self, tool_name: str, source: Exception, ai_message: AIMessage) -> None:
        why = f"it is not JSON ({source})" if isinstance(source, json.JSONDecodeError) else source
        super().__init__(f"The response is no valid {tool_name}: {why}")
        self.tool_name, self.source, self.ai_message = tool_name, source, ai_message


class MultipleStructuredOutputsError(StructuredOutputError):
    def __init__(self, tool_names: list[str], ai_message: AIMessage) -> None:
        super().__init__(f"One response is wanted, and there are several: {', '.join(tool_names)}")
        self.tool_names, self.ai_message = tool_names, ai_message


def error_text(handling: ErrorHandling, error: Exception, told: str = "") -> str | None:
    """What to tell the model of an error. None if it is to be raised. `told` describes it."""
    if isinstance(handling, str):
        return handling
    if isinstance(handling, bool | type | tuple):
        is_handled = handling if isinstance(handling, bool) else isinstance(error, handling)
        told = told or str(error) or type(error).__name__
        return f"Error: {told}\nTry again." if is_handled else None
    return handling(error) if isinstance(error, _errors_taken_by(handling)) else None


def _errors_taken_by(handler: Callable[..., Any]) -> Any:
    first = next(iter(signature(handler).parameters), "")
    hint = annotations_of(handler).get(first, Any) if inspect.isroutine(handler) else Any
    hint = resolved(hint, handler, Any)
    return Exception if hint is Any else get_args(hint) or hint


class _Shape:
    """One schema: a pydantic model, a dataclass, a TypedDict or a JSON Schema."""

    def __init__(self, schema: Any, strict: bool | None = None) -> None:
        self.schema, self.strict = schema, strict
        self._adapter = None if isinstance(schema, dict) else TypeAdapter(schema)
        self.json = schema if self._adapter is None else self._adapter.json_schema()
        self.name = getattr(schema, "__name__", None) or self.json.get("title", "response_format")
        if self.json.get("type", "object") != "object" and not _is_no_object(schema):
            raise UsageError(
                f"response_format takes a class with fields or a JSON Schema, not {schema!r}."
            )

    def parse(self, read: Callable[[], Any], message: AIMessage) -> Any:
        try:
            if self._adapter is None:
                return conform(read(), self.json)
            return self._adapter.validate_python(read())
        except (ValueError, InvalidAnswer) as error:
            raise StructuredOutputValidationError(self.name, error, message) from error


def _is_no_object(schema: Any) -> bool:
    """Whether it is the JSON Schema of a list or a single value, which no tool call can hold."""
    return isinstance(schema, dict) and schema.get("type") in _NO_OBJECTS


def _variants(schema: Any) -> list[Any]:
    if isinstance(schema, dict):
        return list(schema.get("oneOf", [schema]))
    return list(get_args(schema)) if get_origin(schema) in (Union, UnionType) else [schema]


class ToolStrategy(Generic[ResponseT]):
    """The model gives its response by calling a tool. A union has a tool for each member.

    Args:
        tool_message_content: The result of that call, as the conversation keeps it.
        handle_errors: Which invalid responses go back to the model: all, none, or those of some
            classes. Text, or a function of the error, says what it is told.
    """

    def __init__(
        self,
        schema: Any,
        *,
        tool_message_content: str | None = None,
        handle_errors: ErrorHandling = True,
    ) -> None:
        if any(map(_is_no_object, _variants(schema))):
            raise UsageError(
                f"A tool's arguments are an object, so ToolStrategy cannot ask for {schema!r}. "
                "Make it a property of an object, or use ProviderStrategy."
            )
        self.schema = schema
        self.tool_message_content = tool_message_content
        self.handle_errors = handle_errors
        self._shapes = {shape.name: shape for shape in map(_Shape, _variants(schema))}
        self._tools = [
            StructuredTool(name=name, description=s.json.get("description", ""), args_schema=s.json)
            for name, s in self._shapes.items()
        ]

    @property
    def schema_specs(self) -> list[Any]:
        """The `name` and `schema` of each tool, as a wrapper needs them to narrow a union."""
        return list(self._shapes.values())

    def _read(self, message: AIMessage) -> ModelResponse[Any]:
        calls = [call for call in message.tool_calls if call["name"] in self._shapes]
        if not calls:
            return ModelResponse([message])
        value, text = None, self.tool_message_content
        try:
            if len(calls) > 1:
                raise MultipleStructuredOutputsError([call["name"] for call in calls], message)
            value = self._shapes[calls[0]["name"]].parse(lambda: calls[0]["args"], message)
            text = text or f"Returning structured response: {value}"
        except StructuredOutputError as error:
            if (text := error_text(self.handle_errors, error)) is None:
                raise
        results = [ToolMessage(text, name=call["name"], tool_call_id=call["id"]) for call in calls]
        return ModelResponse(
            [message, *(map(invalid, results) if value is None else results)], value
        )


class ProviderStrategy(Generic[ResponseT]):
    """The provider holds the model's text to the schema.

    Args:
        max_retries: How often to show the model an invalid response and ask again, before
            `StructuredOutputValidationError` is raised.
    """

    def __init__(self, schema: Any, *, strict: bool | None = None, max_retries: int = 2) -> None:
        self.schema = schema
        self.max_retries = max_retries
        self._shape = shape = _Shape(schema, strict)
        described = {"name": shape.name, "schema": shape.json}
        described |= {"strict": True} if strict else {}
        self._settings = {"response_format": {"type": "json_schema", "json_schema": described}}

    @property
    def schema_spec(self) -> Any:
        """The response's `name`, `schema` and `strict`."""
        return self._shape

    def to_model_kwargs(self) -> dict[str, Any]:
        """The settings that ask a model for this response."""
        return deepcopy(self._settings)

    def _read(self, message: AIMessage) -> ModelResponse[Any]:
        if message.tool_calls or message.invalid_tool_calls:
            return ModelResponse([message])
        value = self._shape.parse(lambda: json.loads(message.text), message)
        return ModelResponse([message], value)


class AutoStrategy(Generic[ResponseT]):
    """`ProviderStrategy` if the model's profile says that it can, and else `ToolStrategy`."""

    def __init__(self, schema: Any) -> None:
        self.schema = schema
        self._by_tool: ToolStrategy | None = None if _is_no_object(schema) else ToolStrategy(schema)
        is_single = self._by_tool is None or len(_variants(schema)) == 1
        self._native = ProviderStrategy(schema) if is_single else None


def to_strategy(given: Any) -> ToolStrategy | ProviderStrategy | AutoStrategy | None:
    if given is None or isinstance(given, ToolStrategy | ProviderStrategy | AutoStrategy):
        return given
    if is_a(given, "langchain.ToolStrategy"):
        text, errors = given.tool_message_content, given.handle_errors
        return ToolStrategy(given.schema, tool_message_content=text, handle_errors=errors)
    if is_a(given, "langchain.ProviderStrategy"):
        return ProviderStrategy(given.schema, strict=getattr(given.schema_spec, "strict", None))
    if is_a(given, "langchain.AutoStrategy"):
        return AutoStrategy(given.schema)
    return AutoStrategy(given)


def strategy_for(
    given: Any, model: Any, *, has_tools: bool = False
) -> ToolStrategy | ProviderStrategy | None:
    strategy = to_strategy(given)
    if not isinstance(strategy, AutoStrategy):
        return strategy
    is_able = (getattr(model, "profile", None) or {}).get("structured_output")
    if not is_able or (has_tools and _is_early_gemini(model)):
        return strategy._by_tool or strategy._native
    return strategy._native or strategy._by_tool


def without_retries(given: Any) -> Any:
    """The same response format, but one that raises at the provider's first invalid reply."""
    strategy = copy(to_strategy(given))
    if isinstance(strategy, AutoStrategy):
        strategy._native = without_retries(strategy._native)
    elif isinstance(strategy, ProviderStrategy):
        strategy.max_retries = 0
    return strategy


def _is_early_gemini(model: Any) -> bool:
    """Before version 3 it refuses a schema beside tools. An alias may stand for such a version."""
    names = (getattr(model, key, None) for key in ("model_name", "model", "model_id"))
    name = next((each for each in names if isinstance(each, str)), "")
    found = re.search(r"gemini(?:-(\d+)\b)?", name.lower())
    return found is not None and int(found[1] or 0) < 3
