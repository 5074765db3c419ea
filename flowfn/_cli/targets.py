"""Find the user's code: `app.py`, `app.py:flow`, `pkg.mod:flow` or `langgraph.json:id`."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from flowfn._api.flow import AnyFlow, BaseFlow
from flowfn._checkpointers.opening import to_checkpointer
from flowfn._cli.importing import import_code, member
from flowfn._cli.options import Refusal
from flowfn._model.typevars import T

MANIFEST = "langgraph.json"


@dataclass(frozen=True)
class Target:
    typed: str
    module: ModuleType | None
    """None for the graphs of a manifest."""
    flows: list[AnyFlow]
    is_whole_module: bool
    names: Sequence[str]
    """What may follow the colon."""

    def only_flow(self) -> AnyFlow:
        if len(self.flows) > 1:
            raise Refusal(
                f"{self.typed} has several flows: {', '.join(self.names)}. Name one, as in "
                f"{self.typed}:{self.names[0]}."
            )
        return self.flows[0]


def load(typed: str, db: str | None) -> Target:
    """Import a target. `db` becomes the checkpointer of the flows that name none."""
    if db is not None:
        os.environ["FLOWFN_CHECKPOINTER"] = getattr(to_checkpointer(db), "path", db)
    if found := re.fullmatch(r"(?i)(.+?\.json)(?::(.+))?", typed):
        is_module = not (os.path.isfile(found[1]) or found[1].endswith(MANIFEST))
        target = _in_module(typed) if is_module else _in_manifest(typed, found[1], found[2])
    else:
        target = _in_manifest(typed, MANIFEST, typed) if _is_graph_id(typed) else _in_module(typed)
    return target if db is None else replace(target, flows=_kept_in(db, target.flows))


def load_all(typed: Sequence[str], db: str | None) -> list[Target]:
    """The targets, or if none is given, the graphs of this folder's manifest."""
    if not (typed or os.path.isfile(MANIFEST)):
        raise Refusal(f"Name a TARGET, such as app.py. This folder has no {MANIFEST} to name one.")
    return [load(each, db) for each in typed or [MANIFEST]]


def _in_module(typed: str) -> Target:
    # The colon of a Windows drive is followed by a slash.
    found = re.fullmatch(r"(.+):([\w.]+)", typed)
    place, name = found.groups() if found else (typed, None)
    module = import_code(place)
    flows = every(module, BaseFlow) if name is None else [_named(module, place, name)]
    if not flows:
        hint = f" For a graph of {MANIFEST}, write {MANIFEST}:ID." * os.path.isfile(MANIFEST)
        raise Refusal(f"{place} has no flow at its top level. Put @entrypoint on a function.{hint}")
    return Target(typed, module, flows, name is None, _flow_names(module))


def _in_manifest(typed: str, file: str, id: str | None) -> Target:
    from flowfn._cli.manifest import Manifest

    flows = Manifest(file).load(id)
    return Target(typed, None, list(flows.values()), id is None, list(flows))


def _is_graph_id(typed: str) -> bool:
    """Whether this folder's manifest has a graph of that id, and no module of yours that name."""
    if not (re.fullmatch(r"[\w -]+", typed) and os.path.isfile(MANIFEST)) or _is_module(typed):
        return False
    from flowfn._cli.manifest import Manifest

    return typed in Manifest(MANIFEST).graphs


def _is_module(name: str) -> bool:
    """Whether importing it may give a flow. It is not imported: a manifest's `env` comes first."""
    spec = PathFinder.find_spec(name, [os.getcwd()])
    if not (spec and spec.origin) and name not in sys.stdlib_module_names:
        spec = find_spec(name) if name != "__main__" else None
    return bool(spec and spec.origin and not _is_empty(spec.origin))


def _is_empty(file: str) -> bool:
    with suppress(OSError):
        return not Path(file).read_bytes().strip()
    return False


def every(module: ModuleType | None, kind: type[T]) -> list[T]:
    """A module's objects of a kind, with those in its collections, where schedules tend to be."""
    found = [
        each
        for value in (vars(module) if module else {}).values()
        for each in _members(value)
        if issubclass(type(each), kind)
    ]
    return list({id(each): each for each in found}.values())


def _members(value: Any) -> Iterable[Any]:
    if type(value) is dict:
        return list(value.values())
    return list(value) if type(value) in (list, tuple, set) else [value]


def _flow_names(module: ModuleType) -> list[str]:
    return [name for name, value in vars(module).items() if issubclass(type(value), BaseFlow)]


def _named(module: ModuleType, place: str, name: str) -> AnyFlow:
    found = member(module, name)
    if not isinstance(found, BaseFlow):
        problem = "does not exist" if found is None else "is not under @entrypoint"
        flows = ", ".join(_flow_names(module)) or "none"
        raise Refusal(f"{place}:{name} {problem}. The flows there: {flows}.")
    return found


def _kept_in(db: str, flows: list[AnyFlow]) -> list[AnyFlow]:
    wanted = to_checkpointer(db)._saver.description
    kept = [flow for flow in flows if flow._storage()._saver.description == wanted]
    if not kept:
        raise Refusal(
            f"{flows[0].name} names its own checkpointer, {flows[0].checkpointer!r}, so leave out "
            "--db. It is for flows that name none."
        )
    return kept
