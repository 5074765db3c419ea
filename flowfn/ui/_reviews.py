"""An agent's tool calls as a question: what `HumanInTheLoopMiddleware` asks, and a form for it."""

from __future__ import annotations

from typing import Any

from flowfn.ui._schemas import Schema

_TYPES = {str: "string", bool: "boolean", int: "number", float: "number"}


def calls_in(question: Any) -> list[dict[str, Any]]:
    """Each call that a question is about, with its review's settings. Most questions have none."""
    try:
        pairs = zip(question["action_requests"], question["review_configs"], strict=True)
        calls = [{**review, **action} for action, review in pairs]
        shape = {"name": str, "args": dict, "allowed_decisions": list}
        fits = all(isinstance(call[key], kind) for call in calls for key, kind in shape.items())
    except (KeyError, TypeError, ValueError):
        return []
    return calls if fits else []


def remark_on(call: dict[str, Any]) -> str:
    """The call's description, unless that is the default, which only repeats the call."""
    text = str(call.get("description", "")).partition(f"\n\nTool: {call['name']}\nArgs: ")[0]
    return "" if text == "Tool execution requires approval" else text


def schema_for(calls: list[dict[str, Any]], is_whole: bool) -> Schema:
    """Calls that are not shown whole cannot be edited: the edit would send the shortened ones."""
    each = []
    definitions: Schema = {}
    for call in calls:
        own = call.get("args_schema")
        own = own if isinstance(own, dict) else {}
        definitions |= own.get("$defs", {})
        forms = _decisions(call, own)
        kinds = [kind for kind in forms if kind in call["allowed_decisions"]]
        options = [forms[kind] for kind in kinds if is_whole or kind != "edit"]
        each.append({"anyOf": options, "title": f"What should happen to {call['name']}?"})
    decisions = {"type": "array", "prefixItems": each, "maxItems": len(each)}
    return {**_object(decisions=decisions), "$defs": definitions}


def _object(**properties: Any) -> Schema:
    return {"properties": properties, "required": list(properties)}


def _decisions(call: dict[str, Any], own: Schema) -> dict[str, Schema]:
    def decision(kind: str, title: str, description: str, **more: Any) -> Schema:
        return {**_object(type={"const": kind}, **more), "title": title, "description": description}

    args = call["args"]
    guessed = {k: {"type": _TYPES[type(v)]} if type(v) in _TYPES else {} for k, v in args.items()}
    fields = {
        "properties": guessed | own.get("properties", {}),
        "required": own.get("required", [] if own else list(args)),
    }
    action = _object(name={"const": call["name"]}, args={**fields, "default": args})
    reason = {"type": "string", "title": "Reason, for the agent"}
    reply = {"type": "string", "title": "Reply", "minLength": 1}
    reject = decision("reject", "Reject", "It does not run.", message=reason)
    return {
        "approve": decision("approve", "Approve", "It runs as shown."),
        "edit": decision("edit", "Edit", "It runs with your changes.", edited_action=action),
        "reject": {**reject, "required": ["type"]},
        "respond": decision(
            "respond", "Reply", "It does not run, and your text is its result.", message=reply
        ),
    }
