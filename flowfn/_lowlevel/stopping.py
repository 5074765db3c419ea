"""Stop an execution from outside, whichever of its attempts is under way or comes next."""

from __future__ import annotations

from flowfn._lowlevel.attempts import AttemptHandle


class Aborted(BaseException):
    """Whoever executed the run, a worker or its parent's caller, could not wait any longer."""


class Stopper:
    """A request to drain or to abort, which is passed on to each attempt that is attached."""

    def __init__(self) -> None:
        self.error: BaseException | None = None
        self._attempt: AttemptHandle | None = None
        self._is_draining = False

    def attach(self, attempt: AttemptHandle) -> None:
        """Follow this attempt from now on. Give this method as a run's `on_attempt`."""
        self._attempt = attempt
        self._pass_on()

    def drain(self) -> None:
        """Let the steps in flight finish, and start no other."""
        self._is_draining = True
        self._pass_on()

    def abort(self, error: BaseException) -> None:
        """Stop as Ctrl-C stops a plain call."""
        self.error = error
        self._pass_on()

    def _pass_on(self) -> None:
        if (attempt := self._attempt) is None:
            return
        if self.error is not None:
            attempt.abort(self.error)
        elif self._is_draining:
            self._drain(attempt)

    def _drain(self, attempt: AttemptHandle) -> None:
        attempt.drain()
