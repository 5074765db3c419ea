"""Stop a run whose reader has left, and leave it resumable."""

from __future__ import annotations

from flowfn._concurrency import background
from flowfn._lowlevel import AttemptHandle, running_step
from flowfn._lowlevel.stopping import Stopper

GRACE_SECONDS = 1.0


class StreamCanceller(Stopper):
    """Stops a streamed run. Its steps in flight get a moment to finish, and are then paused."""

    _is_out_of_grace = False

    def check(self) -> None:
        """Called by a body that writes to the stream: the one place to stop a sync one."""
        is_due = self._is_out_of_grace or self.error is not None
        if is_due and (step := running_step()) is not None and step.may_run_again:
            step.pause()

    def _drain(self, attempt: AttemptHandle) -> None:
        super()._drain(attempt)
        background.after(GRACE_SECONDS, lambda: self._cut_short(attempt))

    def _cut_short(self, attempt: AttemptHandle) -> None:
        self._is_out_of_grace = True
        attempt.pause_async_bodies()
