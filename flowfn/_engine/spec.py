"""What the engine is told about a task, and about an attempt."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from flowfn._codec import modules
from flowfn._codec.calls import Binder
from flowfn._engine.host import Host
from flowfn._model.events import Listener
from flowfn._model.policies import Durability, OnMismatch, RetryPolicy
from flowfn._model.structs import struct

BUILT_IN = "flowfn."
"""The start of the names of our own steps."""

AT_MOST_ONCE = BUILT_IN + "at_most_once"
"""The name of the question that is asked about such a step when it was cut off."""

UNDO = BUILT_IN + "undo"
"""The name of the step that makes the calls of a rollback block."""

task_names: set[str] = set()
"""The names that tasks have in this process. A record under any other may be of a renamed task."""

Width = Callable[[Host], Awaitable[int]]


@struct(slots=True)
class Declaration:
    """What is known of a task as plain data. `step.Spec` adds the hooks."""

    fn: Callable[..., Any]
    name: str
    """Its name in the journal."""
    label: str
    """Its name in events."""
    binder: Binder
    is_async: bool = False
    inline: bool = False
    module: str = ""
    """Where the user defined it. It tells apart the tasks of one name."""
    retries: tuple[RetryPolicy, ...] = ()
    timeout: float | None = None
    on_mismatch: OnMismatch | None = None
    must_find_record: bool = False
    """Under "reuse" too, it is a mismatch if it gets no record while one of its name is left."""
    at_most_once: bool = False
    changes: frozenset[str] = frozenset()
    """The parameters whose arguments it changes in place. Replay puts those changes back."""
    is_branch: bool = False
    """Its body is part of its caller's. It runs in every attempt, and only its own steps replay."""
    has_effects: bool = True
    """If not, calling it after a failure is not acting on that failure."""
    width: Width | None = None
    """Gives how many tries at once keep its executor busy. Asking may start that executor."""
    pace: Callable[[], float] | None = None
    """Gives the seconds to wait before a try."""
    tag: Any = None
    _parts: tuple[object, ...] = ()

    def __post_init__(self) -> None:
        task_names.add(self.name)
        if self.module:
            task_names.add(f"{self.module}:{self.name}")
            modules.tasks[self.name, self.module] = self.binder
        if not self._parts:
            object.__setattr__(self, "_parts", _parts_of(self.fn))

    @property
    def site(self) -> tuple[str, int] | None:
        """Where its function begins."""
        code = getattr(self.fn, "__code__", None)
        return code and (code.co_filename, code.co_firstlineno)

    def has_same_function(self, other: Declaration) -> bool:
        """A task may be made anew for each call, and then closes over the same things."""
        return len(self._parts) == len(other._parts) and all(
            ours is theirs
            or (type(ours) in (int, float, str, bytes) and repr(ours) == repr(theirs))
            for ours, theirs in zip(self._parts, other._parts, strict=True)
        )


def _parts_of(fn: Any) -> tuple[object, ...]:
    """Its code and its closure as it is now. What a partial or a method binds is fingerprinted."""
    fn = getattr(fn, "func", fn)
    fn = getattr(fn, "__func__", fn)
    parts = [getattr(fn, "__code__", fn if hasattr(fn, "__name__") else type(fn))]
    for cell in getattr(fn, "__closure__", None) or ():
        with suppress(ValueError):  # The variable is not bound yet.
            parts.append(cell.cell_contents)
    return tuple(parts)


@struct(slots=True)
class Settings:
    """The options of one attempt."""

    durability: Durability = "sync"
    on_mismatch: OnMismatch | None = None
    quiet_seconds: float = 3.0
    max_concurrency: int | None = None
    listeners: tuple[Listener, ...] = ()
    resources: Any = None
    """What the layers above offer to the flow's code: its context, store and config."""
    is_worker: bool = False
    """No caller waits for the result."""
