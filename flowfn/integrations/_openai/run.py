"""One run of an agent in a flow, which is a branch: the SDK's loop runs again in every attempt."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, TypeVar, cast

from agents import RunState, ToolApprovalItem, Usage

from flowfn._lowlevel import Pause, step_in_flow
from flowfn.integrations._calls import Work, digest, review, step_named

T = TypeVar("T")

current_run: ContextVar[Run | None] = ContextVar("flowfn_openai_run", default=None)

_REJECTED = "A reviewer rejected this call, so it did not run."
_SECONDS_TO_UNWIND = 1
_COUNTS = "input_tokens output_tokens total_tokens input_tokens_details output_tokens_details"
_step_named = cache(step_named)
_mixed: dict[tuple[type, type], type] = {}


def mixed(mixin: type, cls: type) -> type:
    """A subclass of `cls` under its own name, so that the SDK treats it as before."""
    if issubclass(cls, mixin):
        return cls
    if (mixin, cls) not in _mixed:
        bases = (mixin,) if issubclass(mixin, cls) else (mixin, cls)
        _mixed[mixin, cls] = type(cls.__name__, bases, {"__module__": cls.__module__})
    return _mixed[mixin, cls]


def view(original: T, mixin: type) -> T:
    """An object that shares all the attributes of another, and has the mixin's methods."""
    twin: Any = object.__new__(mixed(mixin, type(original)))
    object.__setattr__(twin, "__dict__", vars(original))
    return cast(T, twin)


def usage_from_now(usage: Usage) -> Callable[[Usage], Usage]:
    """A function that says what has since been added to it, or to a copy of it."""
    requests, entries = usage.requests, len(usage.request_usage_entries)

    def added(later: Usage) -> Usage:
        total = Usage()
        for entry in later.request_usage_entries[entries:]:
            total.add(Usage(1, **{name: getattr(entry, name) for name in _COUNTS.split()}))
        total.requests = later.requests - requests
        return total

    return added


def the_run() -> Run:
    run = current_run.get()
    assert run is not None
    return run


class Run:
    """Makes the steps of one run. Create it inside its branch."""

    def __init__(self, agent: str) -> None:
        self.agent = agent
        """The name of the agent whose turn it is."""
        self.turn = 0
        self.outcomes: dict[str, str] = {}
        """A digest of how each call has ended since the model's last reply."""
        self._places: dict[str | None, str] = {}
        self._scope = step_in_flow("An agent")
        self._loop_task: asyncio.Future[Any] | None = None

    def note_reply(self, output: list[Any]) -> None:
        self.turn, self.outcomes = self.turn + 1, {}
        ids = [getattr(item, "call_id", None) for item in output]
        for number, call_id in enumerate(filter(None, ids), 1):
            self._places[call_id] = f"{self.turn}.{number}"

    def place_of(self, call_id: str | None) -> str:
        """Such as "2.1", for the first call of the second reply. Unlike an id, it can recur."""
        return self._places.get(call_id) or call_id or str(self.turn)

    def was_reviewed(self, place: str) -> bool:
        return f"review {place}" in self.outcomes

    async def drive(self, loop: Callable[[], Awaitable[T]]) -> T:
        """Run the SDK's loop in a task of its own, which a pause can cancel."""
        current_run.set(self)
        self._loop_task = asyncio.ensure_future(loop())
        try:
            return cast(T, await self._loop_task)
        except asyncio.CancelledError:
            if self._scope.is_pausing:
                self._scope.pause()
            raise

    async def step(self, name: str, work: Work, once: bool = False, /, **identity: Any) -> Any:
        try:
            return await _step_named(name, at_most_once=once)(work, **identity)
        except (Pause, asyncio.CancelledError):
            if not self._scope.is_pausing:
                raise
        # The SDK would take this for the tool's own failure, so the whole run is cancelled first.
        task, self._loop_task = self._loop_task, None
        if task is not None:
            task.cancel()
        await asyncio.sleep(_SECONDS_TO_UNWIND)  # That cancellation ends this wait.
        raise asyncio.CancelledError

    async def decide(self, state: RunState[Any], items: list[ToolApprovalItem]) -> None:
        """Ask about all the calls at once, each in a question of its own."""
        decisions = await asyncio.gather(*map(self._ask, items))
        for item, decision in zip(items, decisions, strict=True):
            self.outcomes[f"review {self.place_of(item.call_id)}"] = digest(
                sorted(decision.items())
            )
            if decision["type"] == "approve":
                state.approve(item)
            else:
                said = decision.get("message")
                message = f"{_REJECTED} They said: {said}" if said else _REJECTED
                state.reject(item, rejection_message=message)

    async def _ask(self, item: ToolApprovalItem) -> Any:
        name, agent = item.qualified_name or "tool", item.agent.name
        identity = {"arguments": item.arguments, "call": self.place_of(item.call_id)}
        return await self.step(f"{agent}:{name}.review", partial(_review, name, item), **identity)


async def _review(name: str, item: ToolApprovalItem) -> Any:
    try:
        args = json.loads(item.arguments or "{}")
    except ValueError:
        args = None
    shown = args if isinstance(args, dict) else {"arguments": item.arguments}
    return review(name, shown, f"{item.agent.name} wants to call {name}.", ["approve", "reject"])
