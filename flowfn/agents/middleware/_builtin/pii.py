"""`PIIMiddleware`."""

from __future__ import annotations

import hashlib
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Annotated, Any

from langchain_core.messages import AIMessage, BaseMessage
from typing_extensions import NotRequired

from flowfn import FlowError, UsageError
from flowfn._model.policies import check_choice
from flowfn.agents._model import unstreamed
from flowfn.agents._state import AgentState, PrivateStateAttr, last_turn
from flowfn.agents._tool_results import with_results_changed
from flowfn.agents.middleware._base import (
    AsyncModelHandler,
    AsyncToolHandler,
    PortableMiddleware,
    not_a_step,
)
from flowfn.agents.middleware._builtin import detectors
from flowfn.agents.middleware._builtin.detectors import PIIMatch, Span, Strategy
from flowfn.agents.middleware._requests import ModelCallResult, ModelRequest, ToolCallRequest

Detector = Callable[[str], Iterable[Mapping[str, Any]]]

_TEXT_FIELDS = ("text", "json", "title", "context")
"""What a model reads as text in a block of content. The rest is ids, signatures and files."""


class PIIDetectionError(FlowError):
    """Raised under `strategy="block"`. What was found is in `matches`, and not in the message."""

    is_retryable = False

    def __init__(self, pii_type: str, matches: list[PIIMatch]) -> None:
        self.pii_type, self.matches = pii_type, matches
        super().__init__(f"Detected {len(matches)} instance(s) of {pii_type} in text content")


class _CheckedState(AgentState):
    pii_checked: NotRequired[Annotated[dict[str, str], operator.or_, PrivateStateAttr]]
    """A digest of each message that has been cleaned, so that it is searched only once."""


class PIIMiddleware(PortableMiddleware):
    """Keep one kind of personal data from the model, or from the user. The journal still has it.

    Args:
        pii_type: "email", "credit_card", "ip", "mac_address", "url", or a name for `detector`.
        detector: A regular expression, or a function of the text that returns `PIIMatch` dicts.
        apply_to_output: Check the model's text. Its tokens are then not streamed.
    """

    state_schema = _CheckedState

    def __init__(
        self,
        pii_type: str,
        *,
        strategy: Strategy = "redact",
        detector: Detector | str | re.Pattern[str] | None = None,
        apply_to_input: bool = True,
        apply_to_output: bool = False,
        apply_to_tool_results: bool = False,
    ) -> None:
        check_choice("strategy", strategy, Strategy)
        self.pii_type, self.strategy = pii_type, strategy
        self.apply_to_input, self.apply_to_output = apply_to_input, apply_to_output
        self.apply_to_tool_results = apply_to_tool_results
        self._find = _finder(pii_type, detector)

    @property
    def name(self) -> str:
        return f"{type(self).__name__}[{self.pii_type}]"

    async def abefore_model(self, state: Any, runtime: Any) -> dict[str, Any] | None:
        changed, checked, known = [], {}, state.get("pii_checked", {})
        # Results and replies too, as they may be from the input, a hook or an earlier version.
        for message in filter(self._applies_to, state["messages"]):
            key = f"{self.name}:{message.id}"
            if known.get(key) != _digest(message):
                clean = self._cleaned(message)
                checked[key] = _digest(clean)
                changed += [] if clean is message else [clean]
        return {"messages": changed, "pii_checked": checked} if checked else None

    def _applies_to(self, message: BaseMessage) -> bool:
        role = getattr(message, "role", message.type).lower().removesuffix("messagechunk")
        if role in ("ai", "assistant"):
            return self.apply_to_output
        if role in ("tool", "function"):
            return self.apply_to_tool_results
        return self.apply_to_input and role not in ("system", "developer")

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: AsyncModelHandler
    ) -> ModelCallResult:
        if not self.apply_to_output:
            return await handler(request)
        with unstreamed():
            response = await handler(request)
        result = [self._cleaned(m) if isinstance(m, AIMessage) else m for m in response.result]
        return replace(response, result=result)

    @not_a_step
    def after_model(self, state: Any, runtime: Any) -> dict[str, Any] | None:
        """The last reply, cleaned. In an agent the wrapper does this, ahead of any stream."""
        return self._with_clean_reply(state)

    @not_a_step
    async def aafter_model(self, state: Any, runtime: Any) -> dict[str, Any] | None:
        return self._with_clean_reply(state)

    def _with_clean_reply(self, state: Any) -> dict[str, Any] | None:
        reply = last_turn(state["messages"])[0] if self.apply_to_output else None
        clean = reply and self._cleaned(reply)
        return None if clean is reply else {"messages": [clean]}

    async def awrap_tool_call(self, request: ToolCallRequest, handler: AsyncToolHandler) -> Any:
        if not self.apply_to_tool_results:
            return await handler(request)
        with unstreamed():
            return with_results_changed(await handler(request), self._cleaned)

    def _cleaned(self, message: BaseMessage) -> BaseMessage:
        old = message.content
        new = self._clean(old) if isinstance(old, str) else list(map(self._clean_block, old))
        return message if new == old else message.model_copy(update={"content": new})

    def _clean_block(self, block: Any) -> Any:
        if isinstance(block, str):
            return self._clean(block)
        if not isinstance(block, dict):
            return block
        clean = {key: self._clean_data(block[key]) for key in _TEXT_FIELDS if key in block}
        # A search result, a document or a provider's tool result has blocks of its own.
        for key in filter(block.__contains__, ("content", "source")):
            if isinstance(inner := block[key], list):
                clean[key] = list(map(self._clean_block, inner))
            elif isinstance(inner, dict) or (key == "content" and isinstance(inner, str)):
                clean[key] = self._clean_block(inner)
        if block.get("type") == "text" and isinstance(block.get("data"), str):
            clean["data"] = self._clean(block["data"])
        return {**block, **clean}

    def _clean_data(self, data: Any) -> Any:
        if isinstance(data, dict):
            return {self._clean_data(key): self._clean_data(each) for key, each in data.items()}
        if isinstance(data, list | tuple):
            return list(map(self._clean_data, data))
        return self._clean(data) if isinstance(data, str) else data

    def _clean(self, text: str) -> str:
        spans = detectors.outside_stand_ins(text, self._find(text))
        found = detectors.matches(self.pii_type, text, spans)
        if found and self.strategy == "block":
            raise PIIDetectionError(self.pii_type, found)
        return detectors.replaced(text, found, self.strategy)


def _finder(kind: str, detector: Any) -> Callable[[str], Iterable[Span]]:
    if callable(detector):
        return lambda text: [(match["start"], match["end"]) for match in detector(text)]
    if detector is not None:
        try:
            return detectors.spans_of(re.compile(detector))
        except (re.error, TypeError) as error:
            raise UsageError(f"detector={detector!r} is no regular expression: {error}.") from None
    if kind not in detectors.BUILT_IN:
        known = ", ".join(map(repr, detectors.BUILT_IN))
        raise UsageError(
            f"There is no detector for {kind!r}. Pass detector=, or use one of {known}."
        )
    return detectors.BUILT_IN[kind]


def _digest(message: BaseMessage) -> str:
    return hashlib.sha256(ascii(message.content).encode()).hexdigest()[:16]
