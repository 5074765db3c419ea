"""How the tokens of LangChain's chat models, and the events of its tools, reach a stream."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any, NamedTuple

from flowfn._adapter.langchain import require
from flowfn._api.inside import get_stream_writer
from flowfn._lowlevel import Pause, running_step

_handlers: dict[str, ContextVar[Any]] = {
    mode: ContextVar(f"flowfn_{mode}_handler", default=None) for mode in ("messages", "tools")
}
is_muted: ContextVar[bool] = ContextVar("flowfn_is_muted", default=False)
"""Keeps models out of streams. The tag "nostream" is lost on a model that has tags of its own."""


class Token(NamedTuple):
    """What a chat model said, on its way through the feed of events."""

    message: Any
    metadata: Mapping[str, Any]
    is_whole: bool


class ToolEvent(NamedTuple):
    """A chunk of the "tools" mode, on its way through the feed of events."""

    data: dict[str, Any]


def listen(stack: ExitStack, modes: Collection[str]) -> None:
    """Have models and tools feed these modes, until the stack is closed."""
    for mode, variable in _handlers.items():
        if mode in modes and variable.get() is None:  # One serves all the streams inside it.
            stack.callback(variable.reset, variable.set(_handler_class(mode)()))


@functools.cache
def _handler_class(mode: str) -> type:
    require(
        f'stream_mode="{mode}" is for LangChain\'s chat models and tools; other clients can use '
        'get_stream_writer() and stream_mode="custom".'
    )
    from langchain_core.callbacks import BaseCallbackHandler
    from langchain_core.tracers.context import register_configure_hook

    from flowfn._api.callbacks import StreamHandler

    # Unlike a callback in the config, this reaches a model that is given a config of its own.
    register_configure_hook(_handlers[mode], inheritable=True)
    own = _TokenHandler if mode == "messages" else _ToolHandler
    return type(own.__name__[1:], (own, StreamHandler, BaseCallbackHandler), {})


class _ToolHandler:
    def __init__(self) -> None:
        self._calls: dict[Any, tuple[Callable[[ToolEvent], None], str]] = {}

    def on_tool_start(self, tool: Any, text: str, *, run_id: Any, **call: Any) -> None:
        if running_step() is not None and _may_stream(call.get("tags") or ()):
            self._calls[run_id] = get_stream_writer(), call.get("tool_call_id") or str(run_id)
            given = text if call.get("inputs") is None else call["inputs"]
            self._send(self._calls[run_id], "tool-started", tool_name=tool["name"], input=given)

    def on_tool_end(self, output: Any, *, run_id: Any, **_: Any) -> None:
        self._send(self._calls.pop(run_id, None), "tool-finished", output=output)

    def on_tool_error(self, error: BaseException, *, run_id: Any, **_: Any) -> None:
        call = self._calls.pop(run_id, None)
        if not isinstance(error, Pause):
            self._send(call, "tool-error", message=str(error))

    def _send(self, call: Any, event: str, **fields: Any) -> None:
        if call is not None:
            write, id = call
            write(ToolEvent({"event": event, "tool_call_id": id, **fields}))


class _TokenHandler:
    def __init__(self) -> None:
        self._calls: dict[Any, tuple[Callable[[Token], None], dict[str, Any]]] = {}

    def on_chat_model_start(self, *_: Any, run_id: Any, **call: Any) -> None:
        tags = call.get("tags") or ()
        if running_step() is not None and _may_stream(tags):
            metadata = dict(call.get("metadata") or {})
            if own_tags := [tag for tag in tags if not tag.startswith(("seq:step", "graph:step"))]:
                metadata["tags"] = own_tags
            self._calls[run_id] = get_stream_writer(), metadata

    def on_llm_new_token(self, *_: Any, run_id: Any, chunk: Any = None, **__: Any) -> None:
        self._send(run_id, chunk, is_whole=False)

    def on_llm_end(self, response: Any, *, run_id: Any, **_: Any) -> None:
        if response.generations and response.generations[0]:
            self._send(run_id, response.generations[0][0], is_whole=True)
        self._calls.pop(run_id, None)

    def on_llm_error(self, *_: Any, run_id: Any, **__: Any) -> None:
        self._calls.pop(run_id, None)

    def _send(self, run_id: Any, generation: Any, *, is_whole: bool) -> None:
        if run_id in self._calls and hasattr(generation, "message"):
            write, metadata = self._calls[run_id]
            write(Token(generation.message, metadata, is_whole))

    # A model streams under `invoke` only if some handler has these two.

    def tap_output_iter(self, run_id: Any, output: Any) -> Any:
        return output

    tap_output_aiter = tap_output_iter


def _may_stream(tags: Any) -> bool:
    return "nostream" not in tags and not is_muted.get()


def messages_in(value: Any, depth: int = 2) -> Iterator[Any]:
    """A message, or those in a list, in a dict's values, or in lists there."""
    from langchain_core.messages import BaseMessage

    if isinstance(value, BaseMessage):
        yield value
    elif depth and isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from messages_in(each, depth - 1)


def empty_chunk(message_id: str) -> Any:
    from langchain_core.messages import AIMessageChunk

    return AIMessageChunk(content="", id=message_id)
