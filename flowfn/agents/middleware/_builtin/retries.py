"""Trying again when a model or a tool fails. Each try is a step, so a crash repeats none."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal

from langchain_core.language_models import BaseChatModel

from flowfn import UsageError, asleep, random, sleep
from flowfn._model.clock import Duration, to_seconds
from flowfn._model.errors import GraphBubbleUp, ReplayMismatch, SerializationError
from flowfn._model.policies import check_choice
from flowfn.agents._model import to_model
from flowfn.agents._state import feedback
from flowfn.agents._steps import on_loop
from flowfn.agents.middleware._base import AsyncModelHandler, AsyncToolHandler, PortableMiddleware
from flowfn.agents.middleware._builtin import caching
from flowfn.agents.middleware._requests import ModelCallResult, ModelRequest, ToolCallRequest

ErrorFilter = type[Exception] | Sequence[type[Exception]] | Callable[[Exception], bool]
OnFailure = Literal["continue", "error"]

_OLDER_NAMES: dict[str, OnFailure] = {"return_message": "continue", "raise": "error"}

MISUSES = (UsageError, SerializationError, ReplayMismatch)
"""Another try would end the same, and would repeat what the call has done."""


def is_retryable(error: Exception) -> bool:
    """LangChain's model errors say so themselves. All else is, but a misuse of flowfn."""
    return bool(getattr(error, "is_retryable", not isinstance(error, MISUSES)))


def warn_deprecated(old: str, new: str) -> None:
    """Call it from the `__init__` that was given an option under its name in LangChain 1.0."""
    warnings.warn(f"{old} is deprecated. Write {new}.", DeprecationWarning, stacklevel=3)


def _to_test(option: str, given: ErrorFilter) -> Callable[[Exception], bool]:
    if callable(given) and not isinstance(given, type):
        return given
    kinds = tuple(given) if isinstance(given, tuple | list) else (given,)
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
        raise UsageError(f"{option}= takes exception classes or a function, not {given!r}.")
    return lambda error: isinstance(error, kinds)


class ModelFallbackMiddleware(PortableMiddleware):
    """When the agent's model fails, ask each of these in turn. The last error is raised."""

    def __init__(
        self,
        first_model: str | BaseChatModel,
        *additional_models: str | BaseChatModel,
        fallback_on: ErrorFilter = (Exception,),
    ) -> None:
        self.models = [to_model(model) for model in (first_model, *additional_models)]
        self._falls_back = _to_test("fallback_on", fallback_on)

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: AsyncModelHandler
    ) -> ModelCallResult:
        current = request
        for model in self.models:
            try:
                return await handler(current)
            except Exception as error:
                if isinstance(error, GraphBubbleUp) or not self._falls_back(error):
                    raise
            current = caching.for_model(request, model)
        return await handler(current)


class ToolRetryMiddleware(PortableMiddleware):
    """Call a failed tool again, after a durable wait that grows.

    Args:
        tools: The tools, or their names. The default is all.
        retry_on: Other errors are raised at once.
        on_failure: After the last try: "continue" tells the model, "error" raises, and a function
            of the error gives the text for the model.
        backoff_factor: What each wait is multiplied by. 0 keeps it the same.
        jitter: Make each wait up to a quarter longer or shorter.
    """

    def __init__(
        self,
        *,
        max_retries: int = 2,
        tools: Sequence[Any] | None = None,
        retry_on: ErrorFilter = is_retryable,
        on_failure: OnFailure | Callable[[Exception], str] = "continue",
        backoff_factor: float = 2.0,
        initial_delay: Duration = 1.0,
        max_delay: Duration = 60.0,
        jitter: bool = True,
    ) -> None:
        if max_retries < 0 or backoff_factor < 0:
            raise UsageError("max_retries= and backoff_factor= must be 0 or more.")
        if isinstance(tools, str):
            raise UsageError(f"tools= takes a list, as in [{tools!r}].")
        if isinstance(on_failure, str) and (newer := _OLDER_NAMES.get(on_failure)):
            warn_deprecated(f"on_failure={on_failure!r}", f"on_failure={newer!r}")
            on_failure = newer
        if not callable(on_failure):
            check_choice("on_failure", on_failure, OnFailure)
        self.max_retries, self.on_failure = max_retries, on_failure
        self.backoff_factor, self.jitter = backoff_factor, jitter
        self.initial_delay = to_seconds(initial_delay, "initial_delay=")
        self.max_delay = to_seconds(max_delay, "max_delay=")
        self._retries = _to_test("retry_on", retry_on)
        self._names = None if tools is None else set(map(_name_of, tools))

    async def awrap_tool_call(self, request: ToolCallRequest, handler: AsyncToolHandler) -> Any:
        call = request.tool_call
        if self._names is not None and call["name"] not in self._names:
            return await handler(request)
        tries, delay = 0, self.initial_delay
        while True:
            tries += 1
            try:
                return await handler(request)
            except GraphBubbleUp:  # Such as a subagent's command for the graph. It is no failure.
                raise
            except Exception as error:
                is_last = tries > self.max_retries
                if not self._retries(error) or (is_last and self.on_failure == "error"):
                    raise
                if is_last:
                    return feedback(call, self._report(call["name"], tries, error))
            if delay := min(delay, self.max_delay):
                seconds = delay * (0.75 + random() / 2) if self.jitter else delay
                if on_loop():
                    await asleep(seconds)
                else:
                    sleep(seconds)
            delay *= self.backoff_factor or 1

    def _report(self, name: str, tries: int, error: Exception) -> str:
        if callable(self.on_failure):
            return self.on_failure(error)
        count = "1 attempt" if tries == 1 else f"{tries} attempts"
        cause = f"{type(error).__name__}: {error}"
        return f"Tool '{name}' failed after {count} with {cause}. Please try again."


def _name_of(tool: Any) -> str:
    return tool if isinstance(tool, str) else getattr(tool, "name", None) or tool.__name__
