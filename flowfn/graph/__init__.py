"""Graphs of nodes over a shared state. A compiled graph is a flow, and its nodes are steps."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from flowfn._adapter.command import Command, Send
from flowfn._adapter.state.shapes import StateUpdate
from flowfn._adapter.tracing import GraphInterruptEvent, GraphResumeEvent
from flowfn._api.places import TracePolicy
from flowfn._model.errors import GraphBubbleUp, NodeCancelledError
from flowfn.graph._builder import MessageGraph, StateGraph
from flowfn.graph._channels import DeltaChannel
from flowfn.graph._compiled import CompiledStateGraph
from flowfn.graph._errors import (
    GraphInterrupt,
    GraphRecursionError,
    InvalidGraphError,
    InvalidUpdateError,
    NodeError,
    NodeInterrupt,
    ParentCommand,
)
from flowfn.graph._frontier import END, START
from flowfn.graph._messages import (
    REMOVE_ALL_MESSAGES,
    MessagesState,
    add_messages,
    langchain_messages,
)
from flowfn.graph._pregel import Pregel
from flowfn.graph._pushing import push_message
from flowfn.graph._schema import IsLastStep, Overwrite, RemainingSteps

if TYPE_CHECKING:
    from langchain_core.messages import RemoveMessage as RemoveMessage

    from flowfn.graph._lifecycle import GraphCallbackHandler as GraphCallbackHandler

# `RemoveMessage` and `GraphCallbackHandler` are left out, or `import *` would need LangChain.
__all__ = [
    "END",
    "REMOVE_ALL_MESSAGES",
    "START",
    "Command",
    "CompiledStateGraph",
    "DeltaChannel",
    "GraphBubbleUp",
    "GraphInterrupt",
    "GraphInterruptEvent",
    "GraphRecursionError",
    "GraphResumeEvent",
    "InvalidGraphError",
    "InvalidUpdateError",
    "IsLastStep",
    "MessageGraph",
    "MessagesState",
    "NodeCancelledError",
    "NodeError",
    "NodeInterrupt",
    "Overwrite",
    "ParentCommand",
    "Pregel",
    "RemainingSteps",
    "Send",
    "StateGraph",
    "StateUpdate",
    "TracePolicy",
    "add_messages",
    "push_message",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "RemoveMessage":
            return langchain_messages().RemoveMessage
        if name == "GraphCallbackHandler":
            from flowfn.graph._lifecycle import GraphCallbackHandler

            return GraphCallbackHandler
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
