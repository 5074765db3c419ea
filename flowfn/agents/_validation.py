"""A node that checks tool calls, and runs none."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.runnables import Runnable
from langchain_core.tools import BaseTool, create_schema_from_function

from flowfn._adapter.request import Config
from flowfn._model.errors import UsageError
from flowfn.agents._state import feedback
from flowfn.agents._tool_node import calls_in


class ValidationNode(Runnable[Any, Any]):
    """Answers each tool call of the model's last message with its valid arguments, as JSON.

    The answer to an invalid call has `is_error` in its `additional_kwargs`.

    Args:
        schemas: Pydantic models, tools or functions.
        format_error: Makes that answer's text of the error, the call and the schema.
    """

    def __init__(
        self,
        schemas: Sequence[Any],
        *,
        format_error: Callable[[BaseException, Any, Any], str] | None = None,
        name: str = "validation",
        tags: Sequence[str] | None = None,
    ) -> None:
        self.schemas_by_name = dict(map(_named_schema, schemas))
        self._format_error = format_error or (lambda error, *_: f"Error: {error}\nCorrect that.")
        self.name = name
        self.tags = tags

    def invoke(self, input: Any, config: Config | None = None, **options: Any) -> Any:
        """Takes a state or a list of messages."""
        results = [self._answer(call) for call in calls_in(input, "messages")]
        return results if isinstance(input, list) else {"messages": results}

    def _answer(self, call: Any) -> ToolMessage:
        if (schema := self.schemas_by_name.get(call["name"])) is None:
            return _refusal(call, f"Error: call one of {', '.join(self.schemas_by_name)}.")
        try:
            if hasattr(schema, "model_validate"):
                text = schema.model_validate(call["args"]).model_dump_json()
            else:  # It is of pydantic 1.
                text = schema.parse_obj(call["args"]).json()
        except ValueError as error:
            return _refusal(call, self._format_error(error, call, schema))
        return ToolMessage(text, name=call["name"], tool_call_id=call["id"])


def _refusal(call: Any, text: str) -> ToolMessage:
    return feedback(call, text).model_copy(update={"additional_kwargs": {"is_error": True}})


def _named_schema(given: Any) -> tuple[str, Any]:
    if isinstance(given, BaseTool) and isinstance(given.args_schema, type):
        return given.name, given.args_schema
    if isinstance(given, type) and hasattr(given, "parse_obj"):
        return given.__name__, given
    if callable(given) and not isinstance(given, type | BaseTool):
        return given.__name__, create_schema_from_function(given.__name__, given)
    raise UsageError(f"ValidationNode takes pydantic models, tools and functions, not {given!r}.")
