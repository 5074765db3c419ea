"""What flowfn says of an object that it cannot be sure of, and how the user can settle it."""

from __future__ import annotations

import types
from collections.abc import Iterator

from flowfn._codec.format1.kinds import BUILTINS
from flowfn._codec.identity.entries import Data
from flowfn._codec.identity.parts import WHOLE
from flowfn._codec.identity.table import entry_of
from flowfn._model.errors import ReplayMismatch
from flowfn._model.file import File

_MOST_NAMED = 4


def path_to(parameter: str, obj: object, label: str, *, is_whole: bool) -> str:
    if label:
        return f"the variable `{label.rpartition(':')[2]}` that `{parameter}` closes over"
    return f"`{parameter}`" if is_whole else f"the {type(obj).__name__} in `{parameter}`"


def _parts(path: str, names: list[str]) -> str:
    """Such as "`self.rows` and `self.count`"."""
    named = [name for name in names if name != WHOLE][:_MOST_NAMED]
    if not named:
        return path
    if path.startswith("`"):
        return " and ".join(f"{path[:-1]}.{name}`" for name in named)
    return " and ".join(f"`{name}`" for name in named) + f" of {path}"


def _how_to_ignore(obj: object, names: list[str]) -> str:
    cls, entry = type(obj), entry_of(obj)
    by_parameter = "name the parameter in @task(ignore=[...])"
    if WHOLE in names or cls in BUILTINS or cls is types.CellType or isinstance(obj, Iterator):
        return by_parameter
    if entry is None or hasattr(entry, "names"):
        return f"say so with flowfn.identify({cls.__name__}, ignore={names!r})"
    return f"{by_parameter}, or give the task a key=" if isinstance(entry, Data) else by_parameter


def taken_for_recorded(path: str, obj: object, names: list[str], *, is_only: bool) -> str:
    why = "it is the only one of its kind" if is_only else "nothing public differs"
    return (
        f"{_parts(path, names)} is not what the run recorded. As {why}, this is taken for the "
        "recorded object, and finished calls keep their results. If the difference does not "
        f"matter, {_how_to_ignore(obj, names)}. If it does, redo those steps, and say what tells "
        "such objects apart with flowfn.identify(cls, key) or @task(key=...)."
    )


def drifted(path: str, obj: object, name: str) -> str:
    return (
        f"the flow has changed {_parts(path, [name])} otherwise than when this call was recorded, "
        "and the call keeps its recorded result. If the task does not depend on that, "
        f"{_how_to_ignore(obj, [name])}. If it does, pass the value as an argument of its own."
    )


def changed(parameter: str, path: str, obj: object, names: list[str]) -> str:
    if isinstance(obj, File):
        return (
            f"the task changed the file of {path}, which counts by its content, so a resume will "
            "not find this call. Pass a plain path for a file that a task writes."
        )
    did = f"advanced {path}" if isinstance(obj, Iterator) else f"changed {_parts(path, names)}"
    return (
        f"the task {did}. Replay skips the task, so after a resume that change is lost. To have it "
        f"recorded and put back, write @task(changes={parameter!r}). If nothing depends on it, "
        f"{_how_to_ignore(obj, names)}."
    )


def changed_global(name: str) -> str:
    return (
        f"the task changed the global `{name}`, which its caller reads. Replay skips the task, so "
        "after a resume that change is lost. Return the value and keep it in the caller, or pass "
        "an object that holds it and name that parameter in @task(changes=...)."
    )


def changed_class(parameter: str, name: str) -> str:
    return (
        f"the task changed `{parameter}.{name}`, which belongs to the class. Replay skips the "
        "task, so after a resume that change is lost, even with changes=. Set the attribute in "
        "__init__, and name the object in @task(changes=...). If nothing depends on it, say so "
        f"with flowfn.identify(cls, ignore=[{name!r}])."
    )


def unsaved(path: str, names: list[str]) -> str:
    return (
        f"the task set {_parts(path, names)} and did not save it. Replay skips the task, so after "
        "a resume that change is lost. Save and commit in the task, or return the new value. If "
        "nothing depends on it, name the parameter in @task(ignore=[...])."
    )


def erased(file: str, size: int, recorded: int) -> str:
    return (
        f"{file!r} had {recorded} bytes when the task ended, and has {size} now. Replay skips the "
        'task, so what it wrote is lost. A flow that opens a file with "w" empties it at each '
        "resume: have the tasks return their rows and write those in the flow, or empty the file "
        'in a task and open it with "a". To write it all again, cancel this run and begin anew.'
    )


def attached(row: object) -> str:
    return (
        f"the task returned a {type(row).__name__} that belongs to a session. Replay returns a "
        "detached copy, whose changes no commit saves and whose relations do not load. Return "
        "primary keys or plain data, or query in the flow's body. If the rows are only read, "
        "detach them first with session.expunge_all()."
    )


def mistaken(run: str, kind: str, names: list[str]) -> ReplayMismatch:
    name = kind.rpartition("<locals>.")[2]
    differs = " and ".join(f"`{each}`" for each in names[:_MOST_NAMED] if each) or "its content"
    return ReplayMismatch(
        f"{run} recorded one {name}. Another was passed first this time and taken for "
        f"it, though they differ in {differs}. Now a second is passed, so the first may have got "
        "results that are not its own. The run is unharmed, and from now on it tells them apart. "
        "If this is a loop over work that shrinks as it is done, call the task with .map(items), "
        'or give it on_mismatch="run".'
    )
