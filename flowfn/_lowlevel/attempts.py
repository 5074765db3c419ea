"""The view of an attempt that the layers above get."""

from __future__ import annotations

from collections.abc import Callable
from typing import Final

from flowfn._engine.attempt import Attempt
from flowfn._engine.host import Ending, Pause
from flowfn._engine.journal import Entry
from flowfn._engine.step import Step
from flowfn._model.records import Record
from flowfn._model.typevars import T
from flowfn._runs import scratch
from flowfn._runs.execution import Arguments, stored_arguments


class AttemptHandle:
    """One attempt of a run: what it knows of the run, and the ways to watch it and to stop it."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self.run_id: Final = attempt.run_id
        self.thread_id: Final = attempt.thread_id
        self.about: Final = attempt.about  # How a message about it begins.
        self.in_flow: Final = attempt.in_flow  # False for a task called outside any flow.
        self.on_loop: Final = attempt.top.host.loop is not None  # Whether its caller awaits it.
        self.stores: Final = attempt.stores  # Whether the run has a checkpointer.
        self.is_dry: Final = attempt.is_dry  # Whether it only checks that the run replays.
        self.held_run: Final = None if attempt.lease is None else attempt.lease.run
        self.run_notes: Final = None if attempt.run is None else attempt.run.notes
        self.has_stored_input: Final = attempt.input is not None
        self.stored_previous: Final = attempt.previous  # The last run's saved value, as bytes.
        self.codec: Final = attempt.codec
        self.journal: Final = attempt.journal
        self.execution: object = None  # The `Execution` of `_api` that it belongs to, if any.
        self.revision: object = None  # The `Revision` that it belongs to, in a backtest.
        self._has_begun = False
        # These are the engine's own methods, and are documented there.
        self.drain: Final = attempt.drain
        self.abort: Final = attempt.abort
        self.commit_with: Final = attempt.commit_with
        self.commit_in_batch: Final = attempt.commit_in_batch
        self.commit_all: Final = attempt.commit_all
        self.wrap_steps: Final = attempt.wrap_steps
        self.listen: Final = attempt.listen
        self.listening: Final = attempt.listening
        self.witnessing: Final = attempt.witnessing
        self.note: Final = attempt.note
        self.doubt: Final = attempt.doubt
        self.recorded_under: Final = attempt.recorded_under

    def local(self, kind: Callable[[AttemptHandle], T]) -> T:
        """This attempt's own `kind(attempt)`, which is made when it is first asked for."""
        return self._attempt.top.local(kind, self)

    @property
    def is_draining(self) -> bool:
        """Whether it was drained or aborted, even after it had ended."""
        return self._attempt.draining

    @property
    def is_aborted(self) -> bool:
        return self._attempt.is_aborted

    @property
    def format(self) -> int:
        """The storage format that its run began under."""
        return self._attempt.format

    @property
    def has_listeners(self) -> bool:
        return bool(self._attempt.listeners)

    def value_of(self, record: Record) -> bytes:
        """The stored value of one of the journal's records, which may have come without it."""
        return self._attempt.with_value(record).value or b""

    @property
    def messages_taken(self) -> int:
        return self._attempt.mail.count_taken

    @property
    def left_unclaimed(self) -> list[Entry]:
        """The recorded steps that the bodies which have ended did not call again."""
        return list(self._attempt.unclaimed)

    def stored_arguments(self) -> Arguments:
        """A new copy of the flow's arguments, if it `has_stored_input`."""
        return stored_arguments(self._attempt)

    def arguments_for_try(self, given: Arguments) -> Arguments:
        """A retry of the flow gets its stored arguments, as a try may change the given ones."""
        is_retry, self._has_begun = self._has_begun, True
        return self.stored_arguments() if is_retry and self.has_stored_input else given

    def scratch_folder(self) -> str:
        """The path of the run's scratch folder, which is made when it is first asked for."""
        return self._attempt.scratch_folder(lambda: scratch.new_folder(self._attempt))

    def result_of(self, ending: Ending) -> tuple[str, BaseException | None]:
        """The status that this ending of the root step leads to, and the failure if it is one."""
        attempt = self._attempt
        failure = attempt.error or (None if isinstance(ending.error, Pause) else ending.error)
        if ending.error is None:
            return "done", failure
        if attempt.draining:
            return "queued", failure
        kinds = {ask.wait.kind for ask in attempt.root.asks or ()}
        if not kinds and attempt.next_arguments is not None:
            return "continued", failure
        return "sleeping" if kinds == {"sleep"} else "paused", failure

    def pause_async_bodies(self) -> None:
        """Cancel the async bodies that may run again, so that their steps pause."""
        self._attempt.pause_bodies(
            where=lambda scope: scope.step.spec.is_async and may_run_again(scope.step)
        )


def handle_of(attempt: Attempt) -> AttemptHandle:
    """An attempt has one handle, so `is` tells attempts apart."""
    return attempt.top.local(AttemptHandle, attempt)


def as_hook(hook: Callable[[AttemptHandle], object]) -> Callable[[Attempt], object]:
    """Make a `FlowCall.on_attempt`, which gets each attempt before it starts."""
    return lambda attempt: hook(handle_of(attempt))


def may_run_again(step: Step) -> bool:
    return not step.spec.at_most_once and (step.is_root or may_run_again(step.scope.step))
