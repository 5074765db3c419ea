"""Hear of each call of a LangChain model or tool before it is made."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_handler: ContextVar[Any] = ContextVar("flowfn_barring", default=None)


@contextmanager
def barring_models(refuse: Callable[[], None]) -> Iterator[None]:
    """`refuse` stops a call by raising."""
    token = _handler.set(_handler_class()(refuse) if "langchain_core" in sys.modules else None)
    try:
        yield
    finally:
        _handler.reset(token)


@functools.cache
def _handler_class() -> Any:
    from langchain_core.callbacks import BaseCallbackHandler
    from langchain_core.tracers.context import register_configure_hook

    class Barrier(BaseCallbackHandler):
        raise_error = run_inline = True

        def __init__(self, refuse: Callable[[], None]) -> None:
            self._refuse = refuse

        def on_llm_start(self, *args: Any, **kwargs: Any) -> None:
            self._refuse()

        on_chat_model_start = on_tool_start = on_llm_start

    register_configure_hook(_handler, inheritable=True)
    return Barrier
