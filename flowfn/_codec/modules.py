"""Which module a function or class belongs to, however the program was started."""

from __future__ import annotations

import functools
import os
import sys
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
        return os.path.splitext(os.path.basename(file))[0]
    return script_name() or "__main__"


def is_same_module(first: str, second: str) -> bool:
    """What ran as `python jobs/sync.py` is `sync`, and may later be imported as `jobs.sync`."""
    return first == second or first.endswith("." + second) or second.endswith("." + first)
