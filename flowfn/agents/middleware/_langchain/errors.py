"""Our errors as they pass through one of LangChain's wrappers, which goes by its own classes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from langchain.agents import middleware, structured_output
from langgraph import errors

from flowfn._model.errors import GraphBubbleUp
from flowfn.agents._structured import (
    MultipleStructuredOutputsError,
    StructuredOutputValidationError,
)
from flowfn.agents.middleware._builtin.pii import PIIDetectionError
from flowfn.agents.middleware._builtin.retries import MISUSES


class Disguises:
    """The errors that one call of a wrapper was shown, with those that they stand for."""

    def __init__(self) -> None:
        self._pairs: list[tuple[Exception, Exception]] = []

    @contextmanager
    def put_on(self) -> Iterator[None]:
        """For the call of the wrapper's handler."""
        try:
            yield
        except Exception as error:
            if (shown := _theirs_for(error)) is None:
                raise
            self._pairs.append((shown, error))
            raise shown from error

    @contextmanager
    def taken_off(self) -> Iterator[None]:
        """For the call of the wrapper."""
        try:
            yield
        except Exception as error:
            own = next((own for shown, own in self._pairs if shown is error), None)
            if own is None:
                raise
            raise own from own.__cause__


def _theirs_for(error: Exception) -> Exception | None:
    if isinstance(error, StructuredOutputValidationError):
        parts = error.tool_name, error.source, error.ai_message
        return structured_output.StructuredOutputValidationError(*parts)
    if isinstance(error, MultipleStructuredOutputsError):
        return structured_output.MultipleStructuredOutputsError(error.tool_names, error.ai_message)
    if isinstance(error, PIIDetectionError):
        return middleware.PIIDetectionError(error.pii_type, error.matches)
    if isinstance(error, (GraphBubbleUp, *MISUSES)):  # No retry or fallback may swallow these.
        return errors.GraphBubbleUp(str(error))
    return None
