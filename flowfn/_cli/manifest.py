"""A `langgraph.json`: the graphs that it names, and the folders and environment that they need."""

from __future__ import annotations

import asyncio
import atexit
import inspect
import json
import os
import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any

from flowfn._adapter.flow import Flow
from flowfn._api.flow import AnyFlow
from flowfn._cli import terminal
from flowfn._cli.importing import from_users_frame, import_code, member
from flowfn._cli.options import Refusal
from flowfn._model.extras import how_to_install
from flowfn._store.kinds import DatabaseStore


class Manifest:
    def __init__(self, file: str) -> None:
        self.file, self._folder = file, Path(file).absolute().parent
        try:
            self._settings = json.loads(Path(file).read_bytes(), object_pairs_hook=self._unique)
        except FileNotFoundError:
            raise Refusal(f"There is no file {file!r}.") from None
        except (OSError, ValueError, RecursionError) as error:
            raise Refusal(f"{file} cannot be read as JSON: {error}.") from None
        graphs = self._settings.get("graphs") if isinstance(self._settings, dict) else None
        if not (isinstance(graphs, dict) and graphs):
            raise Refusal(
                f'{file} names no graph. It needs, say, {{"graphs": {{"agent": "app.py:graph"}}}}.'
            )
        self.graphs: dict[str, Any] = graphs

    def _unique(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if found.setdefault(key, value) != value:
                raise Refusal(f"{self.file} gives {key!r} two values. Remove or rename one.")
        return found

    def load(self, wanted: str | None) -> dict[str, AnyFlow]:
        """The graph of that id, or all of them, by their ids."""
        if wanted is not None and wanted not in self.graphs:
            raise Refusal(f"{self.file} has no graph {wanted!r}. It has {', '.join(self.graphs)}.")
        self._set_environment()
        roots = self._roots()
        sys.path[:0] = map(str, roots)
        return {id: self._flow(id, roots) for id in self.graphs if wanted in (None, id)}

    def _path(self, written: str) -> Path:
        return Path(os.path.normpath(self._folder / written.replace("\\", "/")))

    def _set_environment(self) -> None:
        """What is set already stays. A missing file is no fault, as it is seldom committed."""
        given = self._settings.get("env") or {}
        if isinstance(given, str):
            given = _variables_in(path) if (path := self._path(given)).is_file() else {}
        if not isinstance(given, dict):
            raise Refusal(f'"env" in {self.file} takes a file\'s path or an object of variables.')
        for name, value in given.items():
            try:
                if value is not None:
                    text = value if isinstance(value, str) else json.dumps(value)
                    os.environ.setdefault(name, text)
            except (ValueError, OSError) as error:
                raise Refusal(f"{self.file} cannot set the variable {name!r}: {error}.") from None

    def _roots(self) -> list[Path]:
        """The folders that installing its local dependencies would make importable."""
        given = self._settings.get("dependencies") or []
        if not (isinstance(given, list) and all(isinstance(each, str) for each in given)):
            raise Refusal(f'"dependencies" in {self.file} takes a list, such as ["."].')
        roots = []
        for folder in (self._path(each) for each in [*given, "."] if each.startswith(".")):
            is_package = (folder / "__init__.py").is_file()
            roots += [folder / "src", folder.parent if is_package else folder]
        return [root for root in dict.fromkeys(roots) if root.is_dir()]

    def _flow(self, id: str, roots: list[Path]) -> AnyFlow:
        entry, about = self.graphs[id], f"The graph {id!r} of {self.file}"
        written = entry.get("path") if isinstance(entry, dict) else entry
        parts = isinstance(written, str) and re.fullmatch(r"(.+):([\w.]+)", written.strip())
        if not parts:
            raise Refusal(f'{about} is {entry!r}, which is not of the form "./app.py:graph".')
        place, name = parts.groups()
        is_file = place.endswith(".py") or "/" in place or "\\" in place
        module = import_code(str(self._path(place)) if is_file else place, roots)
        found = _built(member(module, name), about)
        if not isinstance(found, Flow):
            raise Refusal(f"{about}, {written}, {_what_is_wrong(found)}")
        return _as_served(found, id)


def _variables_in(path: Path) -> dict[str, str | None]:
    try:
        from dotenv import dotenv_values
    except ImportError:
        raise Refusal(f"Reading {path} needs python-dotenv. {how_to_install('agents')}") from None
    try:
        return dict(dotenv_values(path, encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise Refusal(f"{path} cannot be read as UTF-8 text: {error}.") from None


def _built(found: Any, about: str) -> Any:
    """The graph that a function makes or a builder compiles to. A graph is left as it is."""
    try:
        if callable(found) and not isinstance(found, Flow | type):
            found = _called(found)
        graphs = sys.modules.get("flowfn.graph")
        return found.compile() if graphs and isinstance(found, graphs.StateGraph) else found
    except Exception as error:
        terminal.show_traceback(from_users_frame(error))
        raise Refusal(f"{about} cannot be made.") from None


def _called(factory: Callable[..., Any]) -> Any:
    parameters = list(inspect.signature(factory).parameters.values())
    takes_config = any(p.default is p.empty or p.name == "config" for p in parameters[:1])
    made = factory({"configurable": {}}) if takes_config else factory()
    if inspect.iscoroutine(made):
        made = asyncio.run(made)
    if isinstance(made, AbstractContextManager):
        stack = ExitStack()
        atexit.register(stack.close)
        made = stack.enter_context(made)
    return made


def _what_is_wrong(found: Any) -> str:
    if found is None:
        return "does not exist, or returns nothing."
    if type(found).__module__.partition(".")[0] == "langgraph":
        return "is LangGraph's own. Import StateGraph from flowfn.graph instead."
    if hasattr(found, "__aenter__"):
        return "is an async context manager. Name the graph, and open its clients with context=."
    return f"is a {type(found).__name__}, and not a graph, a flow or a function that makes one."


def _as_served(flow: Flow[..., Any, Any], id: str) -> AnyFlow:
    """A graph that leaves storage to its server gets its id as its name, and a store."""
    if flow.checkpointer is not None:
        return flow
    flow = flow.with_config()  # A copy, as it may be another's subgraph too.
    flow.name = id
    if flow.store is None:
        flow.store = DatabaseStore(flow._storage())
    return flow
