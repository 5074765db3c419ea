"""What asks one provider to cache a prompt, which other providers may refuse."""

from __future__ import annotations

from typing import Any

from flowfn.agents.middleware._requests import ModelRequest

_MARK = "cache_control"
_HOLDERS = ("extras", "metadata")
_KEY, _TAKERS_OF_KEY = "prompt_cache_key", ("openai", "fireworks")


def for_model(request: ModelRequest[Any], model: Any) -> ModelRequest[Any]:
    """The request for another model, without the marks and the key that are not its provider's."""
    kind = _kind_of(model)
    if kind != _kind_of(request.model) and not any(each in kind for each in _TAKERS_OF_KEY):
        request = request.override(model_settings=_without(_KEY, request.model_settings))
    if "anthropic" in kind:
        return request.override(model=model)
    system = request.system_message
    return request.override(
        model=model,
        model_settings=_without(_MARK, request.model_settings),
        system_message=system and _with_plain(system, "content"),
        messages=[_with_plain(message, "content") for message in request.messages],
        tools=[
            _plain(t) if isinstance(t, dict) else _with_plain(t, "extras") for t in request.tools
        ],
    )


def _kind_of(model: Any) -> str:
    return str(getattr(model, "_llm_type", ""))


def _without(name: str, settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key != name}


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
