"""Import the user's code, by a file's path or a module's name."""

from __future__ import annotations

import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from flowfn._cli import terminal
from flowfn._cli.options import Refusal


def member(module: ModuleType, name: str) -> Any:
    """What a name with dots stands for, or None."""
    found: Any = module
    for part in name.split("."):
        found = getattr(found, part, None)
    return found


def import_code(place: str, roots: Sequence[Path] = ()) -> ModuleType:
    """Under one of `roots`, a folder is a package even if it has no `__init__.py`."""
    is_file = place.endswith(".py") or "/" in place or os.sep in place
    if is_file and not os.path.isfile(place):
        raise Refusal(f"There is no file {place!r}.")
    if not is_file and not all(map(str.isidentifier, place.split("."))):
        raise Refusal(f"{place!r} is not of the form app.py, app.py:flow or package.module:flow.")
    sys.path.insert(0, os.getcwd())
    sys.argv[:] = [place]  # The code may parse them, and ours are not meant for it.
    try:
        if is_file:
            return _import_file(Path(place).absolute(), roots)
        return importlib.import_module(place)
    except Refusal:
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{place}.".startswith(f"{error.name}."):
            raise Refusal(f"There is no module {place!r}. For a file, write its .py.") from None
        terminal.show_traceback(from_users_frame(error))
        advice = ' Put its script part under `if __name__ == "__main__":`.'
        raise Refusal(
            f"{place} cannot be imported." + advice * isinstance(error, SystemExit)
        ) from None


def from_users_frame(error: BaseException) -> BaseException:
    entry = error.__traceback__
    while entry and re.match(r"flowfn\.|.*importlib", entry.tb_frame.f_globals["__name__"]):
        entry = entry.tb_next
    return error.with_traceback(entry)


def _import_file(path: Path, roots: Sequence[Path]) -> ModuleType:
    """Import a file under the name that `import` would give it, which its stored classes have."""
    names, root = [] if path.stem == "__init__" else [path.stem], path.parent
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        names, root = [root.name, *names], root.parent
    top = next((each for each in (root, *root.parents) if each in roots), root)
    if all(map(str.isidentifier, folders := root.relative_to(top).parts)):
        names, root = [*folders, *names], top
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
