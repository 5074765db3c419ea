"""`transaction=`: a try whose effect is committed, with its result, outside the journal."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from flowfn._codec.changes.delta import make_delta
from flowfn._codec.changes.kind import MisfitError
from flowfn._codec.changes.patch import Patch
from flowfn._codec.changes.snapshot import Snapshot
from flowfn._codec.classes import MISSING
from flowfn._concurrency.signal import Signal
from flowfn._engine import once, replay
from flowfn._engine.host import Ending, Pause, before_commit
from flowfn._engine.step import RUNNING
from flowfn._lowlevel.changes import Claim
from flowfn._lowlevel.handles import RunningStep
from flowfn._model.errors import ReplayMismatch, SerializationError, StorageError
from flowfn._savers.saver import Saver

_SEAL = b"effect's changes"


class Sealed(NamedTuple):
    """A try's result and what it changed in its arguments, as the run's codec stores them."""

    value: bytes
    changes: bytes | None = None

    def through(self, change: Callable[[bytes], bytes]) -> Sealed:
        return Sealed(change(self.value), self.changes and change(self.changes))


class Effect:
    """What the journal knows of one try's effect. Any thread may use it."""

    def __init__(self, step: RunningStep) -> None:
        self._scope = scope = step._scope
        self._step, self._attempt = scope.step, scope.attempt
        self._lease = scope.attempt.lease
        self._snapshot: Snapshot | None = None
        self.saver = None if self._lease is None else self._lease.saver
        self._encryption = None if self.saver is None else self.saver.encryption
        self.may_have_happened = step.entry is not None and step.entry.armed is not None
        """Whether an earlier attempt was cut off in this step."""

    @property
    def is_wanted(self) -> bool:
        """False once the step was cancelled or has lost its attempt. A timeout is neither."""
        return self._step.state is RUNNING

    @property
    def may_have_successor(self) -> bool:
        """Whether the lease may have run out, so that another executor may have the run."""
        return self._lease is not None and self._lease.is_stale()

    def announce(self) -> Signal:
        """Commit that the effect may happen, and all before it, whatever the durability.

        A later attempt then makes this very call, with this id, or stops with a mismatch.
        """
        return once.announce(self._scope)

    def renew_lease(self) -> Signal:
        return self._attempt.tend_lease()

    def note_known(self) -> None:
        """The step's next record says truly whether the effect has happened."""
        self._step.disarm()

    def halt(self, error: Exception) -> Ending:
        """Stop the attempt with an error that the flow cannot catch, and record no ending."""
        self._attempt.drain(error, self._scope)
        return Ending(error=Pause())

    def begin_body(self, no_steps: str, check_write: Callable[[Saver], None]) -> None:
        """From here on it may call no step, and its writes to a checkpointer are checked first."""
        self._scope.bar_calls(no_steps)
        before_commit.set(check_write)
        if self._attempt.stores and isinstance(claim := self._step.spec.claim, Claim):
            # The step's own snapshot is from before its first try, and so may not fit later.
            self._snapshot = Snapshot(claim.find(self._step.args, self._step.kwargs))

    def seal(self, result: Any) -> Sealed:
        dumped = self._dump(result)
        return dumped if self._encryption is None else dumped.through(self._encryption.seal)

    def _dump(self, result: Any) -> Sealed:
        step, codec = self._step, self._attempt.codec
        if not self._attempt.stores:  # No other attempt will come.
            return Sealed(b"")
        if self._snapshot is None or not isinstance(step.spec.claim, Claim):
            return Sealed(codec.dump(result, step.key))
        others = step.spec.claim.others(step.args, step.kwargs)
        delta = make_delta(
            self._snapshot, result, lambda d: codec.dump(d, step.key + _SEAL), others
        )
        return Sealed(codec.dump(None if delta.has_result else result, step.key), delta.data)

    def restore(self, sealed: Sealed) -> Ending:
        """End as another executor's try did, and put its changes back."""
        step, codec = self._step, self._attempt.codec
        try:
            if self._encryption is not None:
                sealed = sealed.through(self._encryption.open)
            result = codec.load(sealed.value, step.key)
            if sealed.changes is None:
                return Ending(result)
            if not isinstance(claim := step.spec.claim, Claim):
                raise MisfitError("the task no longer has changes=")
            delta, call = codec.load(sealed.changes, step.key + _SEAL), (step.args, step.kwargs)
            patch = Patch(delta, claim.find(*call), claim.others(*call))
            patch.apply()
            return Ending(result if patch.result is MISSING else patch.result)
        except StorageError as error:  # Its key is missing.
            return self.halt(error)
        except SerializationError as error:
            return self.halt(replay.unloadable(step, error))
        except MisfitError as error:
            return self.halt(
                ReplayMismatch(
                    f"{step.about()} has committed, but its changes no longer fit its arguments: "
                    f"{error}. The run is unharmed. Have the flow build them as it first did."
                )
            )
