"""LangChain's `HumanInTheLoopMiddleware`, with the promises of ours.

Its own hooks ask and decide. One of ours with the same rules stands behind it, and asks about any
call that comes to a tool without its review.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any, get_args

from flowfn._lowlevel import BUILT_IN
from flowfn._model.errors import UsageError
from flowfn._model.reviews import answer_schema
from flowfn.agents import _steps
from flowfn.agents._approvals import LANGCHAIN_EDITS, let_through
from flowfn.agents.middleware._base import Handler
from flowfn.agents.middleware._langchain.adopted import Adopted, TheirHook
from flowfn.agents.middleware._review import (
    APPROVED,
    DecisionType,
    HumanInTheLoopMiddleware,
)


class AdoptedReview(Adopted):
    def __init__(self, original: Any) -> None:
        super().__init__(original)
        self._asks_per_call = getattr(original, "interrupt_mode", None) == "per_call"
        rules, prefix = original.interrupt_on, original.description_prefix
        self._reviewer = HumanInTheLoopMiddleware(rules, description_prefix=prefix)

    def answer_schema(self, question: Any) -> Any:
        """An answer is kept for good, so one that the hook would raise at must be refused."""
        configs = question.get("review_configs", ()) if isinstance(question, Mapping) else ()
        kinds = {kind for config in configs for kind in config["allowed_decisions"]}
        is_usual = kinds and kinds.issubset(get_args(DecisionType))
        return answer_schema(list(configs)) if is_usual else None

    async def call_node(self, hook: TheirHook, state: Any) -> Any:
        update = await super().call_node(hook, state)
        if BUILT_IN + "interrupt" in _steps.unclaimed_names():
            raise self._no_longer_asks()
        if isinstance(update, Mapping) and update.get(LANGCHAIN_EDITS):
            return {**update, APPROVED: update[LANGCHAIN_EDITS]}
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
            call = passed.tool_call
            with let_through(self._reviewer, call) if self._asks_per_call else nullcontext():
                return await handler(passed.override(at_most_once=True) if is_reviewed else passed)

        return await super().call_wrapper(hook, request, run)

    def _no_longer_asks(self) -> UsageError:
        return UsageError(
            f"{self.name} asked about a call that its interrupt_on now lets through, so the "
            "answer would be ignored. Put the rule back and continue the run with "
            "invoke(None, config), or send a new message."
        )


def _always(request: Any) -> bool:
    return True
