"""Stop a run whose reader has left, and leave it resumable."""

from __future__ import annotations

from flowfn._concurrency import crew
from flowfn._engine.attempt import Attempt
from flowfn._engine.host import Pause
from flowfn._engine.scope import Scope, current_scope
from flowfn._lowlevel.stopping import Stopper

GRACE_SECONDS = 1.0


class Brake(Stopper):
    """When it drains, the steps in flight get a moment to finish, and are then cut short."""

    _is_out_of_grace = False

    def check(self) -> None:
        """Called by a body that writes to the stream: the one place to stop a sync one."""
        scope = current_scope.get()
        is_due = self._is_out_of_grace or self.error is not None
        if is_due and scope is not None and _may_cut(scope):
            scope.pause()
            raise Pause

    def _drain(self, attempt: Attempt) -> None:
        super()._drain(attempt)
        crew.after(GRACE_SECONDS, lambda: self._cut_short(attempt))

    def _cut_short(self, attempt: Attempt) -> None:
        self._is_out_of_grace = True
        with attempt.lock:
            scopes = [attempt.top]
            for scope in scopes:
                scopes += [step.inner for step in scope.active if step.inner is not None]
            for scope in scopes[1:]:
                if scope.step.spec.is_async and _may_cut(scope):
                    scope.pause()
                    scope.stop.set()


def _may_cut(scope: Scope) -> bool:
    """A body that must not run twice is left to finish."""
    while scope is not scope.attempt.top:
        if scope.step.spec.at_most_once:
            return False
        scope = scope.step.scope
    return True
