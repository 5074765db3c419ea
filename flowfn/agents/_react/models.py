"""A chat model inside what LangChain wraps it in: bindings, retries and sequences."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from langchain_core.runnables import RunnableSequence
from langchain_core.runnables.base import RunnableBindingBase

from flowfn.graph import InvalidGraphError


def chat_model_in(model: Any) -> Any:
    """The model itself, with nothing bound to it."""
    *_, innermost = _layers(model)
    return innermost


def with_tools(model: Any, tools: Sequence[Any]) -> Any:
    """The model with these tools bound, unless it has them already."""
    settings = (getattr(layer, "kwargs", None) for layer in _layers(model))
    bound = next((each["tools"] for each in settings if each and each.get("tools")), None)
    if bound is None:
        return _bind(model, tools) if tools else model
    has, needs = set(_names_in(bound)), set(_names_in(tools))
    if has and has != needs:  # With no names, the provider has a form that is unknown here.
        raise InvalidGraphError(
            f"The model has the tools {sorted(has)} bound, and the agent has {sorted(needs)}. "
            "Give both the same, or leave out bind_tools()."
        )
    return model


def _inner(model: Any) -> Any:
    if isinstance(model, RunnableBindingBase):
        return model.bound
    steps = model.steps if isinstance(model, RunnableSequence) else ()
    return next((step for step in steps if hasattr(chat_model_in(step), "bind_tools")), None)


def _layers(model: Any) -> Iterator[Any]:
    while model is not None:
        yield model
        model = _inner(model)


def _bind(model: Any, tools: Sequence[Any]) -> Any:
    """A wrapper's own `bind_tools` would lose the wrapper, with its tags or retries."""
    if (inner := _inner(model)) is None:
        if not hasattr(model, "bind_tools"):
            raise InvalidGraphError(f"An agent with tools needs a chat model, not {model!r}.")
        return model.bind_tools(tools)
    bound = _bind(inner, tools)
    if isinstance(model, RunnableSequence):
        return RunnableSequence(*(bound if step is inner else step for step in model.steps))
    return model.model_copy(update={"bound": bound})


def _names_in(tools: Any) -> Iterator[str]:
    """Of tools, or of their descriptions in any provider's form."""
    for tool in tools if isinstance(tools, list | tuple) else [tools]:
        name = tool.get("name") if isinstance(tool, Mapping) else getattr(tool, "name", tool)
        if isinstance(name, str):
            yield name
        elif isinstance(tool, Mapping):
            for key in tool.keys() & {"function", "toolSpec", "function_declarations"}:
                yield from _names_in(tool[key])
