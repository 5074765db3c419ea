"""Branches: work on another thread that is part of the body which began it.

Each branch is a step with a scope of its own, so the tasks that it calls are found again whatever
the order of the threads. It is no task, though: like the body, it runs again in every attempt.
"""

from __future__ import annotations

import concurrent.futures
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from dataclasses import replace
from typing import Any

from flowfn._engine.host import Ending, Host, Pause
from flowfn._engine.identity import Identity, identity_of
from flowfn._engine.journal import Entry
from flowfn._engine.scope import Scope, feeding
from flowfn._engine.step import Step
from flowfn._engine.tracking.tracker import Leniency
from flowfn._hosts.loops import keep_pause_quiet, running_asyncio
from flowfn._lowlevel import steps
from flowfn._lowlevel.handles import RunningStep
from flowfn._model.typevars import T

# Like the items of a map, branches may come and go between attempts.
_SPEC = steps.built_in(
    "submit",
    lambda function, arguments, repeat: None,
    on_mismatch="run",
    has_effects=False,
    is_branch=True,
)


class Branches:
    """The branches of one try of a step. Get it with `step.local(Branches)`."""

    def __init__(self, step: RunningStep) -> None:
        self._scope = step._scope
        self._has_paused = self._has_new = False

    @property
    def are_allowed(self) -> bool:
        return self._scope.attempt.in_flow and not self._scope.closed

    def start(
        self, identity: tuple[str, str, int], work: Callable[[], Any], submit: Callable[..., Any]
    ) -> concurrent.futures.Future[Any]:
        """Have an executor's `submit` run the work. The step does not end before that has."""
        branch = _Branch(self, identity, work)
        future: _BranchFuture[Any] = submit(copy_context().run, branch.run)
        future.__class__, future._branch = _BranchFuture, branch
        future.add_done_callback(lambda _: None)  # The scope then waits for it.
        return future

    def match_owner(self, kind: str, fingerprint: Callable[[], str]) -> str:
        """What a method's `self` counts as. The only one of its kind stays the recorded one."""
        identity = identity_of(self._scope)
        if not isinstance(identity, Identity):
            return ""
        # The tasks that it calls raise the doubt, as they can name the attribute.
        return identity.tracker.match(
            kind, {"self": fingerprint()}, Leniency(if_only=True), lambda *_: None, may_be_only=True
        )["self"]

    def pass_on_pause(self) -> None:
        """Pause whoever has waited for them all, if one of them has paused."""
        if self._has_paused and self._scope.paused:
            keep_pause_quiet()
            raise Pause

    def replaced(self) -> Entry | None:
        """A recorded branch that was not begun again, while a new one was."""
        scope = self._scope
        if not self._has_new or scope.paused:
            return None
        left = filter(scope.claims.holds_something, scope.unclaimed_records())
        return next((each for each in left if each.first.name == _SPEC.name), None)


class _Branch:
    """One branch. Its step records only that it has ended, and never fails."""

    def __init__(self, group: Branches, identity: tuple[Any, ...], work: Callable[[], Any]) -> None:
        self.scope = group._scope
        self.failed_steps: list[Step] = []
        self._group, self._identity, self._work = group, identity, work
        self._ending = Ending()

    def run(self) -> Any:
        feeding.set(None)
        try:
            steps.call(replace(_SPEC, body=self._body), self._identity, {})
        except Pause:
            self._group._has_paused = True
            raise
        finally:
            del self._work  # Its future outlives its arguments.
        if self._ending.error is not None:
            raise self._ending.error
        return self._ending.value

    async def _body(self, inner: Scope, host: Host) -> Ending:
        self._group._has_new |= inner.step.entry is None
        self._ending = ending = await host.call(inner, self._work)
        if isinstance(ending.error, Pause):
            return ending
        if ending.error is not None:
            # The submitter gets the error, so what it does next decides if a resume tries again.
            self.failed_steps = inner.pass_on_failures()
        return Ending()


class _BranchFuture(concurrent.futures.Future[T]):
    """A plain future that tells its scope when a failure is seen, and takes no pause for one."""

    _branch: _Branch

    def result(self, timeout: float | None = None) -> T:
        if isinstance(self.exception(timeout), Pause):
            keep_pause_quiet()
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        # asyncio asks in a callback of its loop, and hands the answer to whoever awaits.
        if isinstance(error, Pause) and running_asyncio() is None:
            raise error
        for step in self._branch.failed_steps:
            if step.seen_at is None:
                step.note_seen(self._branch.scope.calls)
        return error

    def add_done_callback(self, fn: Callable[[concurrent.futures.Future[T]], object]) -> None:
        scope, context = self._branch.scope, copy_context()

        def call_back(future: concurrent.futures.Future[T]) -> None:
            try:
                with suppress(Pause):
                    context.run(fn, future)
            finally:
                scope.count_cleanups(-1)

        scope.count_cleanups(1)
        super().add_done_callback(call_back)
