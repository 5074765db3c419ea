"""The view of a rollback block that `rollback()` gets."""

from __future__ import annotations

from typing import Any

from flowfn._engine.host import Host
from flowfn._engine.step import Spec
from flowfn._engine.undoing.blocks import UndoCall, scopes_around
from flowfn._engine.undoing.guard import guard_of
from flowfn._lowlevel.handles import RunningStep


class BlockHandle:
    """A block that a step has entered. With a `key`, that tells it from the step's others."""

    def __init__(self, step: RunningStep, key: tuple[object, ...]) -> None:
        self._guard = guard_of(step._scope.attempt)
        self._block = self._guard.enter(step._scope, key)

    @property
    def is_over(self) -> bool:
        return self._block.is_over

    @property
    def has_only_restarted(self) -> bool:
        """Whether it was rolled back and has started over, but has called no step since."""
        return self._block.is_restarted and not self._block.has_steps

    def is_replayed_with(self, step: RunningStep) -> bool:
        """Whether the body of that step runs in every attempt in which the block does."""
        own, around = self._block.scope, scopes_around(step._scope)
        return next(each for each in around if each is own or not each.step.spec.is_branch) is own

    def add(self, spec: Spec, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._block.add(UndoCall(spec, args, kwargs))

    async def leave(self, error: BaseException | None, host: Host) -> None:
        await self._guard.leave(self._block, error, host)
