"""What the engine is told about a task, and about an attempt."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from flowfn._codec import modules
from flowfn._codec.calls import Binder
from flowfn._model.events import Listener
from flowfn._model.policies import Durability, OnMismatch, RetryPolicy

if TYPE_CHECKING:
    from flowfn._engine.changes import Changes
    from flowfn._engine.host import Ending, Host
    from flowfn._engine.scope import Scope
    from flowfn._engine.step import Step

BUILT_IN = "flowfn."
"""The start of the names of our own steps."""

task_names: set[str] = set()
"""The names that tasks have in this process. A record under any other may be of a renamed task."""

Body = Callable[["Scope", "Host"], Awaitable["Ending"]]
Width = Callable[["Host"], Awaitable[int]]
Around = Callable[["Scope", Callable[[], Awaitable["Ending"]]], Awaitable["Ending"]]


def call_function(scope: Scope, host: Host) -> Awaitable[Ending]:
    return host.call(scope, scope.step.invoke)


@dataclass(frozen=True, slots=True)
class Spec:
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
    at_most_once: bool = False
    changes: frozenset[str] = frozenset()
    """The parameters whose arguments it changes in place. Replay puts those changes back."""
    is_branch: bool = False
    """Its body is part of its caller's. It runs in every attempt, and only its own steps replay."""
    claim: Callable[[Step], Changes] | None = None
    """Claims those arguments for a step."""
    has_effects: bool = True
    """If not, calling it after a failure is not acting on that failure."""
    body: Body = call_function
    """Runs the function, for one try. An executor goes here."""
    width: Width | None = None
    """Gives how many tries at once keep its executor busy. Asking may start that executor."""
    around: tuple[Around, ...] = ()
    """These wrap each try, the wait for its inner steps included. The first is the outermost."""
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

    def has_same_function(self, other: Spec) -> bool:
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


@dataclass(frozen=True, slots=True)
class Settings:
    durability: Durability = "sync"
    on_mismatch: OnMismatch | None = None
    quiet_seconds: float = 3.0
    max_concurrency: int | None = None
    listeners: tuple[Listener, ...] = ()
    resources: Any = None
    """What the layers above offer to the flow's code: its context, store and config."""
    is_worker: bool = False
    """No caller waits for the result."""
