"""Find the user's code: `app.py`, `app.py:flow`, `pkg.mod` or `pkg.mod:flow`."""

from __future__ import annotations

import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from flowfn._api.flow import AnyFlow, BaseFlow
from flowfn._checkpointers.opening import to_checkpointer
from flowfn._cli import terminal
from flowfn._cli.options import Refusal
from flowfn._model.typevars import T


@dataclass(frozen=True)
class Target:
    typed: str
    module: ModuleType
    flows: list[AnyFlow]
    is_whole_module: bool

    def only_flow(self) -> AnyFlow:
        if len(self.flows) > 1:
            names = _flow_names(self.module)
            raise Refusal(
                f"{self.typed} has several flows: {', '.join(names)}. Name one, as in "
                f"{self.typed}:{names[0]}."
            )
        return self.flows[0]


def load(typed: str, db: str | None) -> Target:
    """Import a target. `db` becomes the checkpointer of the flows that name none."""
    if db is not None:
        os.environ["FLOWFN_CHECKPOINTER"] = getattr(to_checkpointer(db), "path", db)
    # The colon of a Windows drive is followed by a slash.
    found = re.fullmatch(r"(.+):([\w.]+)", typed)
    place, name = found.groups() if found else (typed, None)
    module = _import(place)
    flows = every(module, BaseFlow) if name is None else [_named(module, place, name)]
    if not flows:
        raise Refusal(f"{place} has no flow at its top level. Put @entrypoint on a function.")
    if db is not None:
        flows = _kept_in(db, flows)
    return Target(typed, module, flows, name is None)


def every(module: ModuleType, kind: type[T]) -> list[T]:
    """A module's objects of a kind, with those in its collections, where schedules tend to be."""
    found = [
        each
        for value in vars(module).values()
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
    found: Any = module
    for part in name.split("."):
        found = getattr(found, part, None)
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


def _import(place: str) -> ModuleType:
    is_file = place.endswith(".py") or "/" in place or os.sep in place
    if is_file and not os.path.isfile(place):
        raise Refusal(f"There is no file {place!r}.")
    if not is_file and not all(map(str.isidentifier, place.split("."))):
        raise Refusal(f"{place!r} is not of the form app.py, app.py:flow or package.module:flow.")
    sys.path.insert(0, os.getcwd())
    sys.argv[:] = [place]  # The code may parse them, and ours are not meant for it.
    try:
        return _import_file(Path(place).absolute()) if is_file else importlib.import_module(place)
    except Refusal:
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{place}.".startswith(f"{error.name}."):
            raise Refusal(f"There is no module {place!r}. For a file, write its .py.") from None
        terminal.show_traceback(_from_users_frame(error))
        advice = ' Put its script part under `if __name__ == "__main__":`.'
        raise Refusal(
            f"{place} cannot be imported." + advice * isinstance(error, SystemExit)
        ) from None


def _from_users_frame(error: BaseException) -> BaseException:
    entry = error.__traceback__
    while entry and re.match(r"flowfn\.|.*importlib", entry.tb_frame.f_globals["__name__"]):
        entry = entry.tb_next
    return error.with_traceback(entry)


def _import_file(path: Path) -> ModuleType:
    """Import a file under the name that `import` would give it, which its stored classes have."""
    names, root = [] if path.stem == "__init__" else [path.stem], path.parent
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        names, root = [root.name, *names], root.parent
    name = ".".join(names)
    sys.path.insert(0, str(root))
    sys.path.append(str(path.parent))  # As a script, it could import its neighbours.
    if root != path.parent:
        return importlib.import_module(name)
    if (known := sys.modules.get(name)) is not None:
        if getattr(known, "__file__", None) == str(path):
            return known
        raise Refusal(f"{path.name} has the name of the module {name!r}. Rename the file.")
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise Refusal(f"{path.name} is not a Python file. Its name must end in .py.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
