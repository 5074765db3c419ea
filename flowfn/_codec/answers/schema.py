"""What an interrupt's `response_schema` means: its JSON Schema, and which answers fit it.

What does the work is slow to import, so it waits for the first schema.
"""

from __future__ import annotations

from typing import Any

from flowfn._model.errors import InvalidAnswer, UsageError

_ROOT = "answer"


def describe(schema: Any) -> dict[str, Any]:
    """The JSON Schema of a type. A dict is taken to be one already."""
    import json

    from flowfn._codec.answers.type_schema import schema_of

    if not isinstance(schema, dict):
        return schema_of(schema)
    try:
        json.dumps(schema)
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"A dict given as response_schema must be a JSON Schema: {error}. To name fields by "
            f"their types, use a dataclass or a TypedDict."
        ) from None
    return schema


def conform(value: Any, schema: Any) -> Any:
    """Return an answer as the type that the schema names, or raise `InvalidAnswer`.

    A type is checked through its JSON Schema, so that a process that has only that agrees.
    """
    from flowfn._codec.answers.conversion import convert
    from flowfn._codec.answers.validation import problem

    described = describe(schema)
    try:
        if refused := problem(value, described, _ROOT):
            raise refused
        return value if described is schema else convert(value, schema, _ROOT)
    except RecursionError:
        raise InvalidAnswer(f"{_ROOT} contains itself or is nested too deeply") from None
