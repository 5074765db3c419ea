"""Notice when twins, which are runs of one agent on the same input, have changed places.

Only their order tells twins apart. Their setup, such as their instructions, may be edited while a
run waits, and so cannot identify them. But it can show that one has been given another's records.
"""

from __future__ import annotations

import re

from flowfn._lowlevel import RunningStep
from flowfn._model.errors import ReplayMismatch
from flowfn.integrations._calls import digest

_CURE = "Start them in a fixed order. In new code, you can also put each in a task of its own."


def mark_of(key: bytes) -> str:
    """What stands for the run whose step has this key."""
    return key.hex()[:12]


class Twins:
    """The runs of agents that one step has recorded. Get it with `step.local(Twins)`."""

    def __init__(self, step: RunningStep) -> None:
        self._step, self._checked = step, set[str]()
        self._recorded: dict[str, tuple[str, set[str]]] = {}
        """By mark, a run's own setup and those of all its twins."""
        journal, groups = step.attempt.journal, dict[object, set[str]]()
        for key, entry in journal.scopes.get(step.key, {}).items():
            if setup := journal.notes.get(f"agent {mark_of(key)}"):
                group = groups.setdefault((entry.first.name, entry.digest), set())
                group.add(setup)
                self._recorded[mark_of(key)] = setup, group

    def check(self, agent: str, mark: str, *setup: object) -> None:
        """Call it before the run takes any record of its model's."""
        step = self._step
        if mark in self._checked or not step.attempt.stores:
            return
        self._checked.add(mark)
        now = digest(re.sub(" at 0x[0-9a-fA-F]+", "", repr(setup)))
        if mark not in self._recorded:
            step.attempt.note(f"agent {mark}", now)
            return
        own, group = self._recorded[mark]
        if now == own or len(group) == 1 or step.on_mismatch == "reuse":
            return
        about = (
            f"{step.about()} has runs of the agent {agent!r} with the same input and other "
            "instructions or settings. Only their order tells them apart"
        )
        if now in group:
            step.halt(
                ReplayMismatch(f"{about}, and that has changed. The run is unharmed. {_CURE}")
            )
        told = f"{about}, and after an edit that order cannot be checked. {_CURE}"
        step.attempt.doubt(f"twins:{agent}", told, None)
