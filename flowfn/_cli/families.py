"""A run's parent and children, as lines of text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

from flowfn._cli import showing
from flowfn._cli.terminal import Line, status
from flowfn._model.outcome import Outcome

_MOST_LISTED = 10
# Those that need someone come first.
_ORDER = ("failed", "paused", "crashed", "running", "sleeping", "queued", "cancelled", "done")


def first_asking(outcome: Outcome[Any]) -> Outcome[Any] | None:
    """The run itself if it has a question, or else the nearest below it that has."""
    family = [outcome]
    for member in family:
        if member.status == "paused":
            if member.interrupts:
                return member
            family += member.children
    return None


def family_lines(outcome: Outcome[Any], db: str | None, *, in_full: bool = False) -> Iterator[Line]:
    if outcome.parent is not None:
        yield [f"Parent: {outcome.parent}"]
    if not outcome.children:
        return
    children = sorted(outcome.children, key=lambda child: _ORDER.index(child.status))
    counts = Counter(child.status for child in children)
    yield ["Children: ", ", ".join(f"{count:,} {name}" for name, count in counts.items())]
    listed = children if in_full else children[:_MOST_LISTED]
    for child in listed:
        detail = showing.summary(child)
        yield [
            f"  {child.thread_id}  {child.flow}  ",
            status(child.status),
            detail and f": {detail}",
        ]
    if left := len(children) - len(listed):
        command = showing.command("ls", options=[f"--parent={outcome.thread_id}"], db=db)
        yield [(f"  and {left:,} more: {command}", "dim")]
