"""LangChain's `HumanInTheLoopMiddleware`, with the promises of ours.

Its own hooks ask and decide. One of ours with the same rules stands behind it, and asks about any
call that comes to a tool without its review.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, get_args

from flowfn._lowlevel import BUILT_IN
from flowfn._model.errors import UsageError
from flowfn.agents import _steps
from flowfn.agents.middleware._base import Handler
from flowfn.agents.middleware._langchain.adopted import Adopted, TheirHook
from flowfn.agents.middleware._review import (
    APPROVED,
    DecisionType,
    HumanInTheLoopMiddleware,
    _answer_schema,
)

_EDITS = "hitl_edited_tool_calls"

_just_reviewed: ContextVar[Any] = ContextVar("flowfn_just_reviewed", default=None)
"""With `interrupt_mode="per_call"`, the reviewer and the call that its wrapper has let through."""


class _Backstop(HumanInTheLoopMiddleware):
    def _review_of(self, call: Any, state: Any, runtime: Any) -> list[dict[str, Any]] | None:
        if _just_reviewed.get() == (self, call):
            return None
        return super()._review_of(call, state, runtime)


class AdoptedReview(Adopted):
    def __init__(self, original: Any) -> None:
        super().__init__(original)
        self._asks_per_call = getattr(original, "interrupt_mode", None) == "per_call"
        rules = original.interrupt_on
        if self._asks_per_call:  # Its `when` may read the request's tool, which ours leaves out.
            rules = {name: {**rule, "when": _always} for name, rule in rules.items()}
        self._reviewer = _Backstop(rules, description_prefix=original.description_prefix)

    def answer_schema(self, question: Any) -> Any:
        """An answer is kept for good, so one that the hook would raise at must be refused."""
        configs = question.get("review_configs", ()) if isinstance(question, Mapping) else ()
        kinds = {kind for config in configs for kind in config["allowed_decisions"]}
        is_usual = kinds and kinds.issubset(get_args(DecisionType))
        return _answer_schema(list(configs)) if is_usual else None

    async def call_node(self, hook: TheirHook, state: Any) -> Any:
        update = await super().call_node(hook, state)
        if BUILT_IN + "interrupt" in _steps.unclaimed_names():
            raise self._no_longer_asks()
        if isinstance(update, Mapping) and update.get(_EDITS):
            return {**update, APPROVED: update[_EDITS]}
        return update

    async def call_wrapper(self, hook: TheirHook, request: Any, handler: Handler) -> Any:
        if not hasattr(request, "tool_call"):
            return await super().call_wrapper(hook, request, handler)
        rule = self.original.interrupt_on.get(request.tool_call["name"])
        is_reviewed = rule is not None and bool(rule.get("when", _always)(request))

        async def note() -> bool:
            return is_reviewed

        if self._asks_per_call and await _steps.run("review", self.name, note) and not is_reviewed:
            raise self._no_longer_asks()

        async def run(passed: Any) -> Any:
            token = _just_reviewed.set(self._asks_per_call and (self._reviewer, passed.tool_call))
            try:
                return await handler(passed.override(at_most_once=True) if is_reviewed else passed)
            finally:
                _just_reviewed.reset(token)

        return await super().call_wrapper(hook, request, run)

    def _no_longer_asks(self) -> UsageError:
        return UsageError(
            f"{self.name} asked about a call that its interrupt_on now lets through, so the "
            "answer would be ignored. Put the rule back and continue the run with "
            "invoke(None, config), or send a new message."
        )


def _always(request: Any) -> bool:
    return True
