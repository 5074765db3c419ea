"""The base of handlers that hear of pauses and resumes. Importing this imports LangChain."""

from __future__ import annotations

from typing import Any

from langchain_core.callbacks import BaseCallbackHandler

from flowfn._adapter.tracing import GraphInterruptEvent, GraphResumeEvent


class GraphCallbackHandler(BaseCallbackHandler):
    """A handler for a config's `callbacks`. Its two methods of its own may be async."""

    def on_interrupt(self, event: GraphInterruptEvent) -> Any:
        """The call ends with its run paused."""

    def on_resume(self, event: GraphResumeEvent) -> Any:
        """The call is about to continue a run."""
