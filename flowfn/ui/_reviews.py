"""Questions that ask for a review of what an agent is about to do, and the forms for them.

They have two shapes: the tool calls of `HumanInTheLoopMiddleware`, and a list of requests as
LangGraph's `HumanInterrupt` has them, which comes with no schema.
"""

from __future__ import annotations

from typing import Any

from flowfn.ui._schemas import Schema

_TYPES = {str: "string", bool: "boolean", int: "number", float: "number"}
_REPLY = {"type": "string", "title": "Reply", "minLength": 1}
_ALLOWS = ("allow_accept", "allow_edit", "allow_respond", "allow_ignore")


def calls_in(question: Any, schema: Schema) -> list[dict[str, Any]]:
    """Each call that a question is about, with its review's settings. Most questions have none."""
    try:
        if list(schema["properties"]) != ["decisions"]:
            return []
        pairs = zip(question["action_requests"], question["review_configs"], strict=True)
        calls = [{**review, **action} for action, review in pairs]
        shape = {"name": str, "args": dict, "allowed_decisions": list}
        fits = all(isinstance(call[key], kind) for call in calls for key, kind in shape.items())
    except (KeyError, TypeError, ValueError):
        return []
    return calls if fits else []


def requests_in(question: Any) -> list[dict[str, Any]]:
    """Each request of a list of them. With anything more in it, it is shown as any other value."""
    requests = []
    for each in question if isinstance(question, list) else ():
        match each:
            case {
                "action_request": {"action": str(name), "args": dict(args), **unknown},
                "config": dict(config),
                **rest,
            } if not unknown and rest.keys() <= {"description"} and any(map(config.get, _ALLOWS)):
                about = rest.get("description") or ""
                requests.append({**config, "name": name, "args": args, "description": about})
            case _:
                return []
    return requests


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


def schema_for_requests(requests: list[dict[str, Any]], is_whole: bool) -> Schema:
    """One `HumanResponse` for each. Arguments that are not shown whole are not sent back."""
    each = []
    for request in requests:
        name, args = request["name"], request["args"]
        same = {"const": {"action": name, "args": args} if is_whole else None}
        edited = _object(action={"const": name}, args=_arguments(args, {}))
        forms = [
            _decision("accept", "Accept", "It goes on as shown.", args=same),
            _decision("edit", "Edit", "It goes on with your changes.", args=edited),
            _decision("response", "Reply", "The agent gets your text.", args=_REPLY),
            _decision("ignore", "Ignore", "The agent is told to skip it.", args={"const": None}),
        ]
        allowed = {**request, "allow_edit": is_whole and request.get("allow_edit")}
        options = [form for key, form in zip(_ALLOWS, forms, strict=True) if allowed.get(key)]
        each.append({"anyOf": options, "title": "What should happen?"})
    return {"type": "array", "prefixItems": each, "maxItems": len(each)}


def _object(**properties: Any) -> Schema:
    return {"properties": properties, "required": list(properties)}


def _decision(kind: str, title: str, description: str, **more: Any) -> Schema:
    return {**_object(type={"const": kind}, **more), "title": title, "description": description}


def _arguments(args: dict[str, Any], own: Schema) -> Schema:
    guessed = {k: {"type": _TYPES[type(v)]} if type(v) in _TYPES else {} for k, v in args.items()}
    return {
        "properties": guessed | own.get("properties", {}),
        "required": own.get("required", [] if own else list(args)),
        "default": args,
    }


def _decisions(call: dict[str, Any], own: Schema) -> dict[str, Schema]:
    action = _object(name={"const": call["name"]}, args=_arguments(call["args"], own))
    reason = {"type": "string", "title": "Reason, for the agent"}
    reject = _decision("reject", "Reject", "It does not run.", message=reason)
    return {
        "approve": _decision("approve", "Approve", "It runs as shown."),
        "edit": _decision("edit", "Edit", "It runs with your changes.", edited_action=action),
        "reject": {**reject, "required": ["type"]},
        "respond": _decision(
            "respond", "Reply", "It does not run, and your text is its result.", message=_REPLY
        ),
    }
