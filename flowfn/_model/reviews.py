"""The question about tool calls that the inbox shows as a review, and what answers it."""

from __future__ import annotations

from typing import Any

_TEXT = {"type": "string"}
_ACTION = {
    "type": "object",
    "properties": {"name": _TEXT, "args": {"type": "object"}},
    "required": ["name", "args"],
}
# What each type of decision may have besides its type, and what it must.
_FIELDS: dict[str, tuple[dict[str, Any], list[str]]] = {
    "approve": ({}, []),
    "edit": ({"edited_action": _ACTION}, ["edited_action"]),
    "reject": ({"message": {"type": ["string", "null"]}}, []),
    "respond": ({"message": _TEXT}, ["message"]),
}


def question_of(actions: list[Any], configs: list[Any]) -> dict[str, Any]:
    return {"action_requests": actions, "review_configs": configs}


def answer_schema(configs: list[Any]) -> dict[str, Any]:
    def of_type(kind: str) -> dict[str, Any]:
        fields, required = _FIELDS[kind]
        # An approval that also has an edit must not run the call as it was.
        properties = {"type": {"const": kind}, **fields}
        return {"properties": properties, "required": required, "additionalProperties": False}

    def decision(kinds: list[str]) -> dict[str, Any]:
        shape = {"type": "object", "properties": {"type": {"enum": kinds}}, "required": ["type"]}
        return {**shape, "anyOf": list(map(of_type, kinds))}

    each = [decision(config["allowed_decisions"]) for config in configs]
    decisions = {"type": "array", "prefixItems": each, "minItems": len(each), "maxItems": len(each)}
    return {"type": "object", "properties": {"decisions": decisions}, "required": ["decisions"]}
