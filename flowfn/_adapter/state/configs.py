"""What every flow and every `invoke` needs of checkpoints: what a config and a run say of them."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from flowfn._adapter.request import Config
from flowfn._model.errors import UsageError
from flowfn._model.step_config import without_namespace

_NOT_METADATA = {"thread_id", "checkpoint_id", "checkpoint_ns", "checkpoint_map"}

flow_labels: dict[str | None, str] = {}
"""The flows of this process, by their names in journals, where they look like tasks."""


def configurable(config: Config | None) -> Mapping[str, Any]:
    found = config.get("configurable") or {} if isinstance(config, Mapping) else None
    if not isinstance(found, Mapping):
        raise UsageError(
            f"A config is a dict like {{'configurable': {{'thread_id': ...}}}}, not {config!r}."
        )
    return without_namespace(found)


def wanted_checkpoint(config: Config) -> str | None:
    found = configurable(config).get("checkpoint_id")
    return str(found) if found else None


class Origin(NamedTuple):
    """Where a run that branches or edits its thread came from."""

    uid: str
    """The run's own. Its notes pass to its continuations and copies, but its origin does not."""
    source: str
    parent: str | None
    position: int = 0
    """That of the run's first checkpoint. Any before it are copies of its source's."""


def notes_of(config: Config, origin: Origin | None = None) -> str | None:
    """What a run keeps of its config: as in LangGraph, the text and numbers."""
    metadata = {
        key: value
        for key, value in {**configurable(config), **(config.get("metadata") or {})}.items()
        if isinstance(key, str) and isinstance(value, str | int | float)
        if not key.startswith("__") and key not in _NOT_METADATA
    }
    notes = {"metadata": metadata, "origin": origin}
    return json.dumps(notes) if metadata or origin else None
