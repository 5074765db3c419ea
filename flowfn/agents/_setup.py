"""A digest of what a model is given besides the conversation, so that a backtest sees a change.

It goes into the detail of the model's record, which replay does not depend on.
"""

from __future__ import annotations

import inspect
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from types import CodeType
from typing import Any

from langchain_core.messages import BaseMessage
from langchain_core.runnables import Runnable
from langchain_core.tools import BaseTool

from flowfn._codec.format1.objects import closure_of
from flowfn.graph._content import digest

SETUP = "setup"
"""The name of the note."""
REWRITTEN = "rewritten"
"""The note of a call of a model or a tool whose messages or arguments middleware has changed."""

_PARTS = "system prompt", "model", "list of tools", "middleware"
_LIBRARIES = ("flowfn.", "langchain", "langgraph.")
_OF_RUNNABLES = "bound", "kwargs", "runnable", "steps", "func", "messages", "prompt", "template"
_OF_MODELS = "model", "model_name", "model_id", "temperature", "max_tokens", "script"
_MOST, _DEEPEST = 200, 7


def setup_of(prompt: Any, model: Any, tools: Any, wrappers: Iterable[Any] = ()) -> str:
    parts = prompt, model, tools, list(wrappers)
    return "".join(f"{zlib.crc32(ascii(_essence(each, _DEEPEST)).encode()):08x}" for each in parts)


def digest_of_call(call: Mapping[str, Any]) -> str:
    return digest(call["name"], call["args"]).hex()


def changed_parts(old: str, new: str) -> list[str]:
    places = range(0, 8 * len(_PARTS), 8)
    return [
        part
        for part, at in zip(_PARTS, places, strict=True)
        if old[at : at + 8] != new[at : at + 8]
    ]


def _essence(value: Any, depth: int) -> Any:
    """What stays the same from one process, and one version of a library, to the next."""
    if isinstance(value, str | int | float | None):
        return value
    if not depth:
        return None
    inner = partial(_essence, depth=depth - 1)
    if isinstance(value, list | tuple):
        return list(map(inner, value[:_MOST]))
    if isinstance(value, Mapping):
        return sorted((str(key), ascii(inner(each))) for key, each in islice(value.items(), _MOST))
    if isinstance(value, BaseMessage):
        return inner([value.content, getattr(value, "tool_calls", None)])
    if isinstance(value, BaseTool):
        schema = value.args_schema
        given = schema if isinstance(schema, dict) else list(getattr(schema, "model_fields", ()))
        return value.name, value.description, inner(given)
    if inspect.isfunction(value):
        return _texts_of(value), [inner(f) for f in closure_of(value).values() if _is_text(f)]
    if inspect.ismethod(value):
        held = getattr(value.__self__, "original", value.__self__)  # LangChain's middleware.
        prompts = {k: v for k, v in getattr(held, "__dict__", {}).items() if "prompt" in k}
        return inner(value.__func__), inner(prompts)
    if isinstance(value, type):
        return value.__name__, list(getattr(value, "__annotations__", ()))
    own = getattr(value, "__dict__", {})
    names = (*_OF_RUNNABLES, *_OF_MODELS) if isinstance(value, Runnable) else ("prompt", "schema")
    return type(value).__name__, [inner(own[name]) for name in names if own.get(name) is not None]


def _is_text(value: Any) -> bool:
    """Or a function that may hold some. Other things that a function closes over may be state."""
    return isinstance(value, str) or inspect.isfunction(value)


def _texts_of(fn: Any) -> list[str]:
    """The text in a user's function, and in the constants of its module that it names."""
    if str(fn.__module__).startswith(_LIBRARIES):
        return []
    named = [fn.__globals__.get(name) for name in fn.__code__.co_names if name.isupper()]
    texts = {each for each in (*_constants(fn.__code__), *named) if isinstance(each, str)}
    with suppress(KeyError):
        texts.remove(fn.__doc__)
    return sorted(each for each in texts if "<locals>" not in each)


def _constants(code: CodeType) -> Iterator[Any]:
    for each in code.co_consts:
        yield from _constants(each) if isinstance(each, CodeType) else [each]
