"""Which module a function or class belongs to, however the program was started."""

from __future__ import annotations

import contextlib
import enum
import functools
import itertools
import os
import re
import sys
import weakref
from typing import Any

from flowfn._codec.references import SCRIPT_MODULES, script_name


def module_of(thing: Any) -> str:
    """The name of its module. A script counts as its file's module, and a prompt as `__main__`."""
    while isinstance(thing, functools.partial):
        thing = thing.func
    module = str(getattr(thing, "__module__", None) or "")
    if module not in SCRIPT_MODULES:
        return module
    # Under runpy, a debugger or a profiler, the script is not the process's own `__main__`.
    file = getattr(thing, "__globals__", {}).get("__file__")
    if file and file != getattr(sys.modules.get("__main__"), "__file__", None):
        return os.path.splitext(os.path.basename(str(file)))[0]
    return script_name() or "__main__"


def is_same_module(first: str, second: str) -> bool:
    """Whether two names may be one module's: a script `sync` may be imported as `jobs.sync`."""
    return first == second or first.endswith("." + second) or second.endswith("." + first)


class Fate(enum.Enum):
    """What became of a definition that a run recorded in one module, and now meets in another."""

    MOVED = enum.auto()
    STAYED = enum.auto()  # So the other is a namesake.
    UNKNOWN = enum.auto()  # The first module still defines the name, and is not imported.


tasks: weakref.WeakValueDictionary[tuple[str, str], Any] = weakref.WeakValueDictionary()
"""The tasks of this process, by name and module. They need not be reachable from a module."""


def fate_of(name: str, first: str) -> Fate:
    """Find out whether a definition is still in the module `first`, without importing that."""
    if (name, first) in tasks:
        return Fate.STAYED
    outermost = name.partition(".")[0]
    script = sys.modules.get("__main__") if script_name() == first else None
    if (module := sys.modules.get(first, script)) is not None:
        found = vars(module).get(outermost)
        has_stayed = found is not None and is_same_module(module_of(found), first)
        return Fate.STAYED if has_stayed else Fate.MOVED
    definition = re.compile(rb"^(?:async def|def|class) %b\b" % re.escape(outermost.encode()), re.M)
    for folder, ending in itertools.product(sys.path, (".py", "/__init__.py")):
        path = os.path.join(folder, *first.split(".")) + ending
        with contextlib.suppress(OSError), open(path, "rb") as source:
            return Fate.UNKNOWN if definition.search(source.read()) else Fate.MOVED
    return Fate.MOVED
