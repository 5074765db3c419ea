"""Where a conversation may be cut in two."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Sequence

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage

TokenCounter = Callable[[Sequence[BaseMessage]], int]


def safe_cut(messages: Sequence[BaseMessage], wanted: int) -> int:
    """The last index up to `wanted` that has no tool call before it and its result after it."""
    asked_at: dict[str | None, int] = {}
    pairs = []
    for index, message in enumerate(messages):
        if isinstance(message, AIMessage):
            calls = (*message.tool_calls, *message.invalid_tool_calls)
            asked_at.update({call["id"]: index for call in calls})
        elif isinstance(message, ToolMessage) and message.tool_call_id in asked_at:
            pairs.append((asked_at[message.tool_call_id], index))
    cut = max(wanted, 0)
    for asked, answered in reversed(pairs):
        if asked < cut <= answered:
            cut = asked
    return cut


def start_of_tail(messages: Sequence[BaseMessage], tokens: float, count: TokenCounter) -> int:
    """Where the longest tail that fits in `tokens` begins. The last message is always in it."""
    starts = range(len(messages) - 1)
    return bisect_left(starts, True, key=lambda start: count(messages[start:]) <= tokens)


def shortened(
    messages: Sequence[BaseMessage], tokens: int, count: TokenCounter
) -> list[BaseMessage]:
    """About `tokens` of a history. Its first message, the request or the last summary, stays."""
    if count(messages) <= tokens:
        return list(messages)
    first, *rest = (_clipped(message, tokens // 2, count) for message in messages)
    return [first, *rest[start_of_tail(rest, tokens - count([first]), count) :]]


def _clipped(message: BaseMessage, tokens: int, count: TokenCounter) -> BaseMessage:
    if (size := count([message])) <= tokens:
        return message
    text = str(message.text)
    return message.model_copy(update={"content": text[: len(text) * tokens // size] + " [cut]"})
