"""Calling a model so that a tool call which it has left unfinished does not run.

When a reply is streamed, LangChain closes whatever JSON is still open, so `{"total": 12` of a total
of 1200 becomes a valid call. Only the chunks show that it was not.
"""

from __future__ import annotations

import json
from contextvars import ContextVar
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.messages.tool import invalid_tool_call
from langchain_core.tracers.context import register_configure_hook

from flowfn.agents import _steps


class _Listener(BaseCallbackHandler):
    """Keeps the chunks with tool calls of the last model that spoke, which may be a fallback."""

    run_inline = ignore_chain = True
    ignore_chat_model = True  # Otherwise LangChain writes out the whole conversation for its start.

    def __init__(self) -> None:
        self._speaker: object = None
        self.chunks: list[Any] = []

    def on_llm_new_token(self, *_: Any, run_id: Any, chunk: Any = None, **__: Any) -> None:
        if run_id != self._speaker:
            self._speaker, self.chunks = run_id, []
        if getattr(getattr(chunk, "message", None), "tool_call_chunks", None):
            self.chunks.append(chunk.message)


_listener: ContextVar[_Listener | None] = ContextVar("flowfn_cut_off", default=None)
register_configure_hook(_listener, inheritable=False)


async def reply_of(model: Any, messages: Any) -> Any:
    """The model's reply. Unfinished calls are among its invalid ones, as if it had not streamed."""
    token = _listener.set(listener := _Listener())
    try:
        message = await _steps.invoke(model, messages)
    except UnicodeEncodeError:
        # A lone surrogate, which a model's JSON can spell, would block its thread for good.
        if (sendable := _without_surrogates(messages)) == messages:
            raise
        message = await _steps.invoke(model, sendable)
    finally:
        _listener.reset(token)
    if listener.chunks and isinstance(message, AIMessage):
        first, *rest = listener.chunks
        _set_aside(message, (first + rest).tool_call_chunks)
    return message


def _without_surrogates(value: Any) -> Any:
    if isinstance(value, str):
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, BaseMessage):
        return value.model_copy(update=_without_surrogates(vars(value)))
    if isinstance(value, dict):
        return {_without_surrogates(key): _without_surrogates(each) for key, each in value.items()}
    return list(map(_without_surrogates, value)) if isinstance(value, list) else value


def _set_aside(message: AIMessage, written: list[Any]) -> None:
    about = message.response_metadata
    is_cut = about.get("finish_reason") == "length" or about.get("stop_reason") == "max_tokens"
    calls, message.tool_calls = message.tool_calls, []
    # No arguments at all are whole, unless the reply ran out of tokens just there.
    unfinished = {
        (each["id"], each["name"] or ""): each["args"]
        for each in written
        if not _is_json(each["args"] or ("" if is_cut and each is written[-1] else "{}"))
    }
    for call in calls:
        if (key := (call["id"], call["name"])) in unfinished:
            unread = invalid_tool_call(name=call["name"], args=unfinished[key], id=call["id"])
            message.invalid_tool_calls.append(unread)
        else:
            message.tool_calls.append(call)


def _is_json(text: str) -> bool:
    try:
        json.loads(text, strict=False)
    except ValueError:
        return False
    return True
