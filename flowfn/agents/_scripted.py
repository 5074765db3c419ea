"""A chat model that needs no provider, for tests and examples."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage
from langchain_core.messages.tool import tool_call_chunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from pydantic import Field

from flowfn._model.errors import UsageError


class ScriptedModel(BaseChatModel):
    """Replies from a list, or by a function of the messages.

    A reply is text, an `AIMessage`, a tool call as `(name, args)`, a list of those calls, an
    exception to raise, or a function of the messages that gives any of these. The model's own
    messages in a request say how far the list has come, so it also holds in a new process.
    """

    script: Any
    requests: list[Any] = Field(default_factory=list, exclude=True, repr=False)
    """The messages of each call so far."""
    bindings: list[Any] = Field(default_factory=list, exclude=True, repr=False)
    """The names of the `tools` of each call so far, and its other settings."""

    def __init__(self, script: Any, **fields: Any) -> None:
        super().__init__(**{"script": script, **fields})

    @property
    def _llm_type(self) -> str:
        return "scripted"

    def bind_tools(self, tools: Sequence[Any], **settings: Any) -> Any:
        return self.bind(tools=[getattr(tool, "name", tool) for tool in tools], **settings)

    def _reply(self, messages: list[BaseMessage], settings: dict[str, Any]) -> AIMessage:
        self.requests.append(messages)
        self.bindings.append(settings)
        turn, reply = sum(message.type == "ai" for message in messages), self.script
        if not callable(reply):
            if turn >= len(reply):
                raise UsageError(f"The script has {len(reply)} replies, and one more is needed.")
            reply = reply[turn]
        reply = reply(messages) if callable(reply) else reply
        if isinstance(reply, BaseException):
            raise reply
        if isinstance(reply, str | AIMessage):
            return AIMessage(reply) if isinstance(reply, str) else reply.model_copy(deep=True)
        pairs = enumerate([reply] if isinstance(reply, tuple) else reply)
        calls = [
            {"name": name, "args": args, "id": f"call_{turn}_{i}"} for i, (name, args) in pairs
        ]
        return AIMessage("", tool_calls=calls)

    def _generate(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **more: Any
    ) -> ChatResult:
        return ChatResult(generations=[ChatGeneration(message=self._reply(messages, more))])

    def _stream(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **more: Any
    ) -> Iterator[ChatGenerationChunk]:
        reply = self._reply(messages, more)
        *words, last = re.findall(r"\s*\S+\s*|\s+", reply.text) or [""]
        for word in words:
            yield ChatGenerationChunk(message=AIMessageChunk(content=word))
        calls = [
            tool_call_chunk(
                name=call["name"], args=json.dumps(call["args"]), id=call["id"], index=i
            )
            for i, call in enumerate(reply.tool_calls)
        ]
        end = AIMessageChunk(content=last, tool_call_chunks=calls, chunk_position="last")
        yield ChatGenerationChunk(message=end)
