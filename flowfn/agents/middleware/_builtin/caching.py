"""The marks that ask Anthropic to cache a prompt, which other providers may refuse."""

from __future__ import annotations

from typing import Any

from flowfn.agents.middleware._requests import ModelRequest

_MARK = "cache_control"
_HOLDERS = ("extras", "metadata")


def for_model(request: ModelRequest[Any], model: Any) -> ModelRequest[Any]:
    """The request for another model, without the marks unless that is Anthropic's too."""
    if "anthropic" in str(getattr(model, "_llm_type", "")):
        return request.override(model=model)
    system = request.system_message
    return request.override(
        model=model,
        model_settings={k: v for k, v in request.model_settings.items() if k != _MARK},
        system_message=system and _with_plain(system, "content"),
        messages=[_with_plain(message, "content") for message in request.messages],
        tools=[
            _plain(t) if isinstance(t, dict) else _with_plain(t, "extras") for t in request.tools
        ],
    )


def _with_plain(owner: Any, field: str) -> Any:
    old = getattr(owner, field, None)
    return owner if (new := _plain(old)) == old else owner.model_copy(update={field: new})


def _plain(value: Any) -> Any:
    """It looks only where marks go, as a tool's argument may have the same name."""
    if isinstance(value, list):
        return list(map(_plain, value))
    if not isinstance(value, dict):
        return value
    return {k: _plain(v) if k in _HOLDERS else v for k, v in value.items() if k != _MARK}
