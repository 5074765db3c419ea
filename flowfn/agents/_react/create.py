"""`create_react_agent`."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from langchain_core.messages import AIMessage, SystemMessage, ToolMessage
from langchain_core.tools import BaseTool

from flowfn._checkpointers.opening import CheckpointerLike
from flowfn._model.errors import UsageError
from flowfn._model.policies import check_choice
from flowfn.agents._model import to_model
from flowfn.agents._react.models import with_tools
from flowfn.agents._react.nodes import MODEL_INPUT, Speaker, read
from flowfn.agents._react.states import AgentState, AgentStateWithStructuredResponse
from flowfn.agents._state import STRUCTURED, last_turn, open_calls
from flowfn.agents._tool_node import OPEN_CALL, ToolNode
from flowfn.agents._tools import TOOLS
from flowfn.graph import END, START, CompiledStateGraph, InvalidGraphError, Send, StateGraph
from flowfn.graph._actions import Action
from flowfn.graph._fields import fields_of
from flowfn.graph._plan import Names

Version = Literal["v1", "v2"]

_AGENT, _BEFORE, _AFTER = "agent", "pre_model_hook", "post_model_hook"
_RESPOND = "generate_structured_response"


def create_react_agent(
    model: Any,
    tools: Sequence[Any] | ToolNode,
    *,
    prompt: Any = None,
    response_format: Any = None,
    pre_model_hook: Any = None,
    post_model_hook: Any = None,
    state_schema: type | None = None,
    context_schema: type | None = None,
    checkpointer: CheckpointerLike | bool | None = None,
    store: Any = None,
    interrupt_before: Names = None,
    interrupt_after: Names = None,
    debug: bool = False,
    version: Version = "v2",
    name: str | None = None,
    config_schema: type | None = None,
) -> CompiledStateGraph:
    """A graph whose node "agent" calls a model, and whose node "tools" runs what it asks for.

    Args:
        model: A chat model or its name. Or a function of the state and the runtime, which gives
            one with its tools bound.
        tools: As for `create_agent`, or a `ToolNode`.
        prompt: The system message. Or a function or runnable that makes the model's input of
            the state.
        response_format: A schema, or `(prompt, schema)`. One more call of the model, at the end,
            gives the state's `structured_response`.
        pre_model_hook: A node before each call of the model. What it returns under
            "llm_input_messages" is shown to the model in place of the state's messages.
        post_model_hook: A node after each call. Tool calls that it answers are not run.
        version: With "v2" each tool call is a task of the node "tools", and with "v1" all are one.
        name: The name of the graph, and of the model's messages. The graph's default is "agent".
        config_schema: The older name of `context_schema`.
    """
    check_choice("version", version, Version)
    schema = _checked_schema(state_schema, is_structured=response_format is not None)
    tool_node, providers_own = _split(tools)
    own = list(tool_node.tools_by_name.values())
    if hasattr(model, "ainvoke") or not callable(model):
        model = with_tools(to_model(model), [*own, *providers_own])
    speaker = Speaker(model, _to_prompt(prompt), name)
    first = _AGENT if pre_model_hook is None else _BEFORE
    last = _AGENT if post_model_hook is None else _AFTER
    end = END if response_format is None else _RESPOND

    graph = StateGraph(schema, context_schema or config_schema).add_edge(START, first)
    reads = schema if pre_model_hook is None else _with_model_input(schema)
    graph.add_node(_AGENT, speaker.node(speaker.reply), input_schema=reads)
    if own:
        graph.add_node(TOOLS, tool_node)
    if pre_model_hook is not None:
        graph.add_node(_BEFORE, pre_model_hook).add_edge(_BEFORE, _AGENT)
    if post_model_hook is not None:
        graph.add_node(_AFTER, post_model_hook).add_edge(_AGENT, _AFTER)
    if response_format is not None:
        asked = response_format if isinstance(response_format, tuple) else (None, response_format)
        graph.add_node(_RESPOND, speaker.node(partial(speaker.structured, *asked)))
    if own:
        direct = frozenset(tool.name for tool in own if tool.return_direct)
        _Routes(first, last, end, direct, version).add_to(graph)
    else:
        graph.add_edge(last, end)
    return graph.compile(
        checkpointer,
        store=store,
        interrupt_before=interrupt_before,
        interrupt_after=interrupt_after,
        debug=debug,
        name=name or "agent",
    )


@dataclass(frozen=True)
class _Routes:
    """The edges to and from the tools. `first` and `last` are the nodes of the model's turn."""

    first: str
    last: str
    end: str
    direct: frozenset[str]
    version: Version

    def add_to(self, graph: StateGraph) -> None:
        again = [self.first] if self.last == _AFTER else []
        graph.add_conditional_edges(self.last, self.after_model, [TOOLS, self.end, *again])
        if self.direct:
            graph.add_conditional_edges(TOOLS, self.after_tools, [self.first, END])
        else:
            graph.add_edge(TOOLS, self.first)

    def after_model(self, state: Any) -> Any:
        messages = read(state, "messages")
        is_hooked = self.last == _AFTER
        if calls := _never_answered(messages) if is_hooked else open_calls(messages):
            # A send is recorded, so it carries no state. The tools read that from the graph.
            sends = {call["id"]: Send(TOOLS, {OPEN_CALL: call}) for call in calls}
            return TOOLS if self.version == "v1" else list(sends.values())
        return self.first if is_hooked and isinstance(messages[-1], ToolMessage) else self.end

    def after_tools(self, state: Any) -> str:
        asked, _ = last_turn(read(state, "messages"))
        calls = asked.tool_calls if isinstance(asked, AIMessage) else ()
        return END if any(call["name"] in self.direct for call in calls) else self.first


def _never_answered(messages: list[Any]) -> list[Any]:
    """A hook may have put back a call that has run. One that only shares its id has not."""
    answered = {each.tool_call_id for each in messages if isinstance(each, ToolMessage)}
    turns = [each for each in messages if isinstance(each, AIMessage)]
    done = [call for turn in turns[:-1] for call in turn.tool_calls if call["id"] in answered]
    return [call for call in open_calls(messages) if call not in done]


def _split(tools: Any) -> tuple[ToolNode, list[Any]]:
    """The tools that run here, and the dicts for those that the provider runs."""
    if isinstance(tools, ToolNode):
        return tools, []
    if not isinstance(tools, Iterable) or isinstance(tools, BaseTool | dict):
        raise UsageError("tools= takes a list, as in tools=[search], or a ToolNode.")
    given = list(tools)
    own = [tool for tool in given if not isinstance(tool, dict)]
    return ToolNode(own), [tool for tool in given if isinstance(tool, dict)]


def _to_prompt(given: Any) -> SystemMessage | Action | None:
    if given is None or isinstance(given, SystemMessage):
        return given
    return SystemMessage(given) if isinstance(given, str) else Action(given, "prompt")


def _checked_schema(given: type | None, *, is_structured: bool) -> Any:
    if given is None:
        return AgentStateWithStructuredResponse if is_structured else AgentState
    for key in ("messages", STRUCTURED) if is_structured else ("messages",):
        if key not in fields_of(given):
            raise InvalidGraphError(f"The agent's state_schema needs the key {key!r}. Add it.")
    return given


def _with_model_input(schema: Any) -> Any:
    if MODEL_INPUT in fields_of(schema):
        return schema

    class ModelInput(schema):  # type: ignore[misc]
        llm_input_messages: Any = None

    if dataclasses.is_dataclass(schema):
        return dataclass(frozen=schema.__dataclass_params__.frozen)(ModelInput)  # type: ignore[union-attr]
    return ModelInput
