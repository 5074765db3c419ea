"""What flowfn knows of LangChain, which it imports only for a program that uses it."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from flowfn._adapter.request import Config
from flowfn._api.inside import get_stream_writer
from flowfn._lowlevel import running_step
from flowfn._model.errors import UsageError

_handler: ContextVar[Any] = ContextVar("flowfn_token_handler", default=None)


class Token(NamedTuple):
    """What a chat model said, on its way through the feed of events."""

    message: Any
    metadata: Mapping[str, Any]
    is_whole: bool


@contextmanager
def reaching_models(config: Config, *, streams_tokens: bool) -> Iterator[None]:
    """Have models that are called in here get the config's callbacks, tags and metadata."""
    with ExitStack() as stack:
        if streams_tokens:
            stack.callback(_handler.reset, _handler.set(_handler_class()()))
        if config and (module := sys.modules.get("langchain_core.runnables.config")):
            variable = module.var_child_runnable_config
            own = {key: config[key] for key in config.keys() - {"run_id", "run_name"}}
            stack.callback(variable.reset, variable.set({**(variable.get() or {}), **own}))
        yield


@functools.cache
def _handler_class() -> type:
    try:
        from langchain_core.callbacks import BaseCallbackHandler
        from langchain_core.tracers.context import register_configure_hook
    except ImportError:
        from flowfn._model.extras import how_to_install

        raise UsageError(
            'stream_mode="messages" is for LangChain\'s chat models; other clients can use '
            'get_stream_writer() and stream_mode="custom". LangChain is missing. '
            + how_to_install("agents")
        ) from None
    # Unlike a callback in the config, this reaches a model that is given a config of its own.
    register_configure_hook(_handler, inheritable=True)
    return type("TokenHandler", (_TokenHandler, BaseCallbackHandler), {})


class _TokenHandler:
    run_inline = True

    def __init__(self) -> None:
        self._calls: dict[Any, tuple[Callable[[Token], None], dict[str, Any]]] = {}

    def on_chat_model_start(self, *_: Any, run_id: Any, **call: Any) -> None:
        tags = call.get("tags") or ()
        if running_step() is not None and "nostream" not in tags:
            metadata = dict(call.get("metadata") or {})
            if own_tags := [tag for tag in tags if not tag.startswith("seq:step")]:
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
