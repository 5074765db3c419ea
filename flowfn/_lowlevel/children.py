"""What a step that stands for a child run needs of the engine."""

from __future__ import annotations

from flowfn._engine import waits
from flowfn._engine.journal import detail_of
from flowfn._engine.spec import UNDO
from flowfn._engine.step import RUNNING
from flowfn._lowlevel.handles import CalledStep, RunningStep
from flowfn._model.records import FOR_UNDO, Wait


class SpawnStep:
    """Such a step, for its caller and for its body."""

    def __init__(self, view: CalledStep | RunningStep) -> None:
        self._step = step = view._step
        self._attempt = step.scope.attempt
        self.number = step.number  # Its place among the calls of the attempt.
        ended = step.entry.end if step.entry else None
        self.was_replayed = ended is not None
        # A fork's steps have other ids, but those that it copied had the source's children.
        self.thread: str = detail_of(ended).get("child") or step.id
        self.failures = step.entry.failures if step.entry else 0

    @property
    def is_to_run(self) -> bool:
        """False if it replays or is held for a mismatch, or if the attempt is stopping."""
        return self._step.state is RUNNING and not self._attempt.draining

    @property
    def row(self) -> Wait | None:
        """Its row among the run's waits, once its child has been started."""
        return self._attempt.mail.waits.get(self._step.key)

    def add_row(self, shown: str) -> Wait:
        """From now on, to cancel it or a task around it cancels the child."""
        around = self._step
        while not around.is_root and around.spec.name != UNDO:
            around = around.scope.step
        key = self.thread if around.is_root else FOR_UNDO
        wait = waits.wait_of(self._step, "child", key, None, shown)
        self._attempt.add_child(wait)
        return wait

    def note_child(self, moment: float) -> None:
        """The child ended at this moment, or will end after it. That decides races."""
        self._step.note("child", self.thread)
        self._step.note_moment(moment)
