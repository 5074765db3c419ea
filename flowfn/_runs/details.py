"""The part of an outcome's JSON form that a list leaves out. No stored value is loaded for it."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

from flowfn._codec.views import View
from flowfn._model.outcome import iso, to_datetime
from flowfn._model.records import Run, Wait


def details_of(run: Run, waits: Iterable[Wait], value: View | None) -> dict[str, Any]:
    details = {"args": run.args, "waits": list(map(wait_json, waits))}
    return details if run.status != "done" else details | shown_as("value", value)


def stored_view(stored: str | None) -> View | None:
    return None if stored is None else View.loads(stored)


def shown_as(name: str, view: View | None) -> dict[str, Any]:
    """With no view, as for a run of the first release, it is None and not whole."""
    value, is_whole = view or (None, False)
    return {name: value, f"{name}_is_whole": is_whole}


def wait_json(wait: Wait) -> dict[str, Any]:
    is_question = wait.kind == "interrupt"
    return {
        "id": wait.id,
        "kind": wait.kind,
        "key": wait.key,
        "preview": wait.preview,
        "schema": None if wait.schema is None else json.loads(wait.schema),
        "deadline": None if wait.deadline is None else iso(to_datetime(wait.deadline)),
        **(shown_as("value", stored_view(wait.shown)) if is_question else {}),
    }
