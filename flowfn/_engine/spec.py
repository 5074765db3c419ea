"""What the engine is told about a task, and about an attempt."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from flowfn._codec.calls import Binder
from flowfn._model.events import Listener
from flowfn._model.policies import Durability, OnMismatch, RetryPolicy

if TYPE_CHECKING:
    from flowfn._engine.host import Ending, Host
    from flowfn._engine.scope import Scope

BUILT_IN = "flowfn."
"""The start of the names of our own steps."""

task_names: set[str] = set()
"""The names that tasks have in this process. A record under any other may be of a renamed task."""

Body = Callable[["Scope", "Host"], Awaitable["Ending"]]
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
    retries: tuple[RetryPolicy, ...] = ()
    timeout: float | None = None
    on_mismatch: OnMismatch | None = None
    at_most_once: bool = False
    body: Body = call_function
    """Runs the function, for one try. An executor goes here."""
    around: tuple[Around, ...] = ()
    """These wrap each try, the wait for its inner steps included. The first is the outermost."""
    pace: Callable[[], float] | None = None
    """Gives the seconds to wait before a try."""
    tag: Any = None

    def __post_init__(self) -> None:
        task_names.add(self.name)


@dataclass(frozen=True, slots=True)
class Settings:
    durability: Durability = "sync"
    on_mismatch: OnMismatch | None = None
    quiet_seconds: float = 3.0
    max_concurrency: int | None = None
    listeners: tuple[Listener, ...] = ()
    resources: Any = None
    """What the layers above offer to the flow's code: its context, store and config."""
