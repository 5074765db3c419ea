"""The state's `files`, and how changes that were made side by side are folded into them.

A change says which version it replaces. If another has replaced that version first, both are kept.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from itertools import count
from typing import Annotated, Any

from typing_extensions import NotRequired

from flowfn.agents._deep.paths import normal
from flowfn.agents._state import AgentState

REPLACES = "replaces"
CONFLICT = "conflicts_with"
"""Marks a version that was set aside, until the model has been told."""
DELETES = "deletes"


def digest(text: object) -> str:
    return hashlib.sha256(ascii(text).encode()).hexdigest()


def file_of(text: object) -> dict[str, Any]:
    return {"content": text, "encoding": "utf-8"}


def _version(file: Mapping[str, Any] | None) -> str | None:
    return None if file is None else digest(file["content"])


def replacing(old: Mapping[str, Any] | None, text: str) -> dict[str, Any]:
    return {**file_of(text), REPLACES: _version(old)}


def deleting(old: Mapping[str, Any]) -> dict[str, Any]:
    return {DELETES: _version(old)}


def merge_files(files: Mapping[str, Any], changes: Mapping[str, Any] | None) -> dict[str, Any]:
    """A change is text, a dict with `content`, or None to delete the file."""
    merged = dict(files)
    for name, change in (changes or {}).items():
        path = normal(str(name))
        if change is None:
            merged.pop(path, None)
            continue
        if isinstance(change, Mapping) and DELETES in change:
            if (gone := merged.pop(path, None)) and _version(gone) != change[DELETES]:
                merged[path] = {**gone, CONFLICT: path}  # A change outlasts a deletion.
            continue
        file = {"content": "", **change} if isinstance(change, Mapping) else file_of(change)
        now = _version(merged.get(path))
        if file.pop(REPLACES, now) != now and now != _version(file):
            file[CONFLICT] = path
            if now is not None:
                path = next(p for n in count(1) if (p := f"{path}.conflict-{n}") not in merged)
        merged[path] = file
    return merged


class FilesState(AgentState):
    files: NotRequired[Annotated[dict[str, Any], merge_files]]
