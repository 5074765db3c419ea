"""Finding a class or function again by its name, in a process that may have begun differently.

Stored pickles call `from_script` by name, so it cannot be moved or renamed.
"""

from __future__ import annotations

import os
import sys
from typing import Any

from flowfn._model.errors import SerializationError

# multiprocessing gives the script the second name in the processes that it spawns.
SCRIPT_MODULES = ("__main__", "__mp_main__")


def look_up(module: object, qualname: str) -> Any:
    """Follow a dotted name, or return None. It runs no `__getattr__`, so it imports nothing."""
    found: Any = module
    for name in qualname.split("."):
        found = getattr(found, "__dict__", {}).get(name)
        if isinstance(found, staticmethod):
            found = found.__func__
    return found


def script_name() -> str:
    """The name that the running script would have as a module. A prompt or notebook has none."""
    main = sys.modules.get("__main__")
    if spec := getattr(main, "__spec__", None):
        return str(spec.name)
    return os.path.splitext(os.path.basename(getattr(main, "__file__", None) or ""))[0]


def is_running_script(module: str) -> bool:
    """Whether importing this module would run the script a second time."""
    path = os.path.abspath(getattr(sys.modules.get("__main__"), "__file__", None) or "")
    return module == script_name() or path.endswith(os.sep + module.replace(".", os.sep) + ".py")


def from_script(script: str, qualname: str) -> Any:
    """Find what `script` defined when it was `__main__`.

    The script is never imported for this, since importing a script may run it.
    """
    found = None
    if script and not is_running_script(script):
        found = look_up(sys.modules.get(script), qualname) or _from_package(script, qualname)
    if found is None:
        found = look_up(sys.modules.get("__main__"), qualname)
    if found is None:
        raise SerializationError(
            f"the stored value needs {qualname} of the script {script or '__main__'}, which is not "
            f"defined here; import the script, or restore the name if it was changed"
        )
    return found


def _from_package(script: str, qualname: str) -> Any:
    """Look in `jobs.sync`, say, for what a script defined when it ran as `python jobs/sync.py`."""
    modules = [module for name, module in sys.modules.copy().items() if name.endswith("." + script)]
    found = [thing for module in modules if (thing := look_up(module, qualname)) is not None]
    return found[0] if len(found) == 1 else None


def redefined_class(qualname: str, *, anywhere: bool) -> type | None:
    """The class of this name that the calling code now means.

    A function that is replayed defines its local classes again. After a restart, so has any other.
    """
    definer = qualname.rpartition(".<locals>.")[0].rpartition(".")[2]
    frame = sys._getframe(1).f_back
    while frame is not None:
        is_ours = str(frame.f_globals.get("__name__")).startswith("flowfn.")
        if not is_ours and (anywhere or frame.f_code.co_name == definer):
            found = {
                value
                for value in list(frame.f_locals.values())
                if issubclass(type(value), type) and value.__qualname__ == qualname
            }
            if found:
                return found.pop() if len(found) == 1 else None
        frame = frame.f_back
    return None
