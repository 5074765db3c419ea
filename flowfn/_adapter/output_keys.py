"""`output_keys=`: the part of the state that a caller wants to see. The run is the same for all."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from flowfn._model.errors import UsageError

Keys = str | Sequence[str]


def checked(wanted: Keys, offered: Keys, flow_name: str) -> Keys | None:
    """None if the output has no keys, and so is wanted whole. `offered` is one name then."""
    names = wanted if isinstance(wanted, list | tuple) else [wanted]
    known = [offered] if isinstance(offered, str) else list(offered)
    if unknown := [name for name in names if name not in known]:
        raise UsageError(f"output_keys= has {unknown[0]!r}, but {flow_name} puts out {known}.")
    return None if isinstance(offered, str) else wanted


def of_state(keys: Keys | None, state: Any) -> Any:
    """One name gives its value, and a list of names gives a dict."""
    if keys is None:
        return state
    values = state if isinstance(state, Mapping) else getattr(state, "__dict__", {})
    if isinstance(keys, str):
        return values.get(keys)
    return {key: values[key] for key in keys if key in values}


def of_updates(keys: Keys, chunk: Mapping[str, Any]) -> dict[str, Any]:
    """A node that wrote none of the keys has None. Interrupts and metadata stay whole."""

    def narrowed(update: Any) -> Any:
        if isinstance(update, list):
            return [part for part in map(narrowed, update) if part is not None] or None
        part = of_state(keys, update)
        return part if isinstance(keys, str) else part or None

    return {node: each if node[:2] == "__" else narrowed(each) for node, each in chunk.items()}
