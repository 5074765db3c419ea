"""`create_agent`."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from difflib import get_close_matches
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import SystemMessage
from langchain_core.tools import BaseTool

from flowfn._api.flow import FlowOptions, StoreStream
from flowfn._checkpointers.opening import CheckpointerLike
from flowfn._codec.classes import is_a
from flowfn._lowlevel import warn
from flowfn._lowlevel.positions import offer_name
from flowfn._model.errors import UsageError
from flowfn.agents._agent import Agent, refuse_breakpoints
from flowfn.agents._approvals import reviewer_of
from flowfn.agents._loop import AgentPlan
from flowfn.agents._model import MODEL, to_model
from flowfn.agents._state import Schema
from flowfn.agents._structured import to_strategy
from flowfn.agents._tools import Toolbox
from flowfn.agents.middleware._base import NODE_HOOKS, AgentMiddleware, Chain, hooks_of
from flowfn.agents.middleware._requests import ModelRequest, to_system_message
from flowfn.graph._subgraphs import saver_option


def create_agent(
    model: str | BaseChatModel,
    tools: Sequence[Any] | None = None,
    *,
    system_prompt: str | SystemMessage | None = None,
    middleware: Sequence[Any] = (),
    response_format: Any = None,
    state_schema: type | None = None,
    context_schema: type | None = None,
    checkpointer: CheckpointerLike | bool | None = None,
    store: Any = None,
    cache: Any = None,
    context: Any = None,
    name: str | None = None,
    store_stream: StoreStream = False,
    interrupt_before: None = None,
    interrupt_after: None = None,
) -> Agent:
    """A flow that calls a model, and the tools that it asks for, until it asks for none.

    Args:
        model: A LangChain chat model, or its name, as in "openai:gpt-5".
        tools: Functions, LangChain tools, or dicts for the tools that a provider runs itself.
        middleware: Ours or LangChain's.
        response_format: A schema or a strategy. The result is the state's `structured_response`.
        state_schema: A subclass of `AgentState` with more keys.
        checkpointer: Where threads are kept. This and the next three are as for `@entrypoint`.
        name: The name of the flow, and of the model's messages. The flow's default is "agent".
        store_stream: As for `@entrypoint`.
        interrupt_before: Refused, like `interrupt_after`, with a word on what to use instead.
    """
    refuse_breakpoints(interrupt_before, interrupt_after)
    if not isinstance(tools, Iterable | None) or isinstance(tools, BaseTool | dict):
        raise UsageError("tools= takes a list, as in tools=[search].")
    middleware = list(map(_adopted, middleware))
    _check_middleware(middleware)
    offer_name(MODEL, MODEL)
    for each in middleware:
        offer_name(each, each.name)
    given = [*(tool for each in middleware for tool in each.tools), *(tools or ())]
    own = [tool for tool in given if not isinstance(tool, dict)]
    toolbox = Toolbox(own, Chain(hooks_of(middleware, "wrap_tool_call")))
    _warn_of_typos(middleware, toolbox.by_name)
    request: ModelRequest[Any] = ModelRequest(
        model=to_model(model),
        messages=[],
        system_message=to_system_message(system_prompt),
        tools=[*toolbox.by_name.values(), *(tool for tool in given if isinstance(tool, dict))],
        response_format=to_strategy(response_format),
    )
    schemas = [*(each.state_schema for each in middleware), *filter(None, [state_schema])]
    hooks = {}
    for kind in NODE_HOOKS:
        found = hooks_of(middleware if kind.startswith("before") else middleware[::-1], kind)
        hooks[kind] = {hook.name: hook for hook in found}
    wrappers = Chain(hooks_of(middleware, "wrap_model_call"))
    options = FlowOptions(
        name=name or "agent",
        checkpointer=saver_option(checkpointer),
        store=store,
        cache=cache,
        context=context,
        context_schema=context_schema,
        store_stream=store_stream,
    )
    return Agent(AgentPlan(name, Schema(schemas), request, toolbox, wrappers, hooks), options)


def _adopted(given: Any) -> Any:
    if not is_a(given, "langchain.AgentMiddleware"):
        return given
    from flowfn.agents.middleware._langchain import adopt

    return adopt(given)


def _warn_of_typos(middleware: Sequence[object], tools: Collection[str]) -> None:
    """A name that no tool has may be meant for another agent, so only a near miss is reported."""
    for each in middleware:
        reviewed = reviewer.interrupt_on if (reviewer := reviewer_of(each)) else {}
        others = [tool for tool in tools if tool not in reviewed]
        for name in (name for name in reviewed if name not in tools):
            for near in get_close_matches(name, others, n=1, cutoff=0.8):
                warn(f"interrupt_on names {name!r}, which is no tool. {near!r} runs unreviewed.")


def _check_middleware(middleware: Sequence[object]) -> None:
    names: set[str] = set()
    for each in middleware:
        if not isinstance(each, AgentMiddleware):
            raise UsageError(
                "middleware= takes instances of the classes in flowfn.agents.middleware or "
                f"LangChain's, and functions under their decorators, not {each!r}."
            )
        if each.name in names:
            raise UsageError(
                f"Two middleware are named {each.name!r}, so their steps cannot be told apart. "
                "Give one another `name`, in a subclass or with its decorator's name=."
            )
        names.add(each.name)
