"""The one feed of events that streams, logs, progress bars and traces listen to."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from flowfn._model.outcome import Interrupt
from flowfn._model.structs import struct

EventKind = Literal["started", "retrying", "ended", "replayed", "paused", "cancelled", "custom"]


class Frame(NamedTuple):
    """One task in the chain of calls that leads to an event."""

    name: str
    id: str
    tag: Any = None  # Whatever the layer that made the task wants to know it by.


@struct(slots=True)
class Event:
    """Something that happened to a step.

    "started" (once for each try) and "custom" are sent from the step's own thread and context,
    where a listener may block or set context variables. The others are sent under the engine's
    lock, so a listener must only take note of them.
    """

    kind: EventKind
    path: tuple[Frame, ...]  # Ends with the step itself. Empty for the flow.
    attempt: int
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    value: Any = None
    error: BaseException | None = None
    interrupts: tuple[Interrupt, ...] = ()
    site: tuple[str, int] | None = None  # The file and line of the call.
    cached: bool = False


Listener = Callable[[Event], None]
