"""Tools as a node of a graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

from langchain_core.messages import ToolMessage, convert_to_messages
from langchain_core.runnables import Runnable

from flowfn._adapter.entrypoint import entrypoint
from flowfn._adapter.request import Config
from flowfn._concurrency.signal import run_now
from flowfn._lowlevel import running_step
from flowfn._model.errors import UsageError
from flowfn.agents import _steps
from flowfn.agents._state import last_turn
from flowfn.agents._structured import ErrorHandling, error_text
from flowfn.agents._tools import Toolbox
from flowfn.agents.middleware._base import Chain, Hook
from flowfn.graph._nodes import state_around


class ToolNode(Runnable[Any, Any]):
    """Runs the tool calls of the model's last message in parallel, each as a step.

    Args:
        handle_tool_errors: Which exceptions of a tool go back to the model: all, none, or those
            of some classes. Text, or a function of the error, says what it is told. An unknown
            tool and invalid arguments always go back.
        messages_key: The key of the state that has the messages.
    """

    def __init__(
        self,
        tools: Sequence[Any],
        *,
        name: str = "tools",
        handle_tool_errors: ErrorHandling = False,
        messages_key: str = "messages",
        wrap_tool_call: Callable[..., Any] | None = None,
        awrap_tool_call: Callable[..., Any] | None = None,
    ) -> None:
        wrapper = Hook("wrap_tool_call", wrap_tool_call, awrap_tool_call)
        wrappers = Chain([wrapper] if wrap_tool_call or awrap_tool_call else [])
        on_error = partial(error_text, handle_tool_errors)
        self._toolbox = Toolbox(tools, wrappers, on_error, messages_key)
        self._key = messages_key
        self.name = name
        self.tools_by_name = self._toolbox.by_name

    def invoke(self, input: Any, config: Config | None = None, **options: Any) -> Any:
        """Takes a state, a list of messages or a list of tool calls."""

        def tools(input: Any) -> Any:
            return run_now(self._run(input))

        if _is_in_step(on_loop=False):
            return tools(input)
        return entrypoint(tools).invoke(input, config)

    async def ainvoke(self, input: Any, config: Config | None = None, **options: Any) -> Any:
        if _is_in_step(on_loop=True):
            return await self._run(input)
        return await entrypoint(self._run).ainvoke(input, config)

    async def _run(self, input: Any) -> Any:
        state = (state_around(running_step()) or input) if _are_calls(input) else input
        futures = self._toolbox.start(self._calls_in(input), (), state, lambda result: result)
        results = [await _steps.result_of(future) for future in futures]

        def shaped(messages: list[Any]) -> Any:
            is_list = isinstance(input, list) and not _are_calls(input)
            return messages if is_list else {self._key: messages}

        if all(isinstance(each, ToolMessage) for each in results):
            return shaped(results)
        return [shaped([each]) if isinstance(each, ToolMessage) else each for each in results]

    def _calls_in(self, input: Any) -> list[Any]:
        if _are_calls(input):
            return list(input)
        asked, _ = last_turn(_messages_in(input, self._key))
        if asked is None:
            raise UsageError("ToolNode got no AIMessage. Put it after a node that calls a model.")
        return [*asked.tool_calls, *asked.invalid_tool_calls]


def tools_condition(state: Any, messages_key: str = "messages") -> Literal["tools", "__end__"]:
    """A router: to the node "tools" if the last message has tool calls, and else to the end."""
    last = _messages_in(state, messages_key)[-1]
    has_calls = getattr(last, "tool_calls", None) or getattr(last, "invalid_tool_calls", None)
    return "tools" if has_calls else "__end__"


def _is_in_step(*, on_loop: bool) -> bool:
    step = running_step()
    return step is not None and step.attempt.in_flow and (step.host.loop is not None) == on_loop


def _are_calls(input: Any) -> bool:
    last = input[-1] if isinstance(input, list) and input else None
    return isinstance(last, dict) and last.get("type") in ("tool_call", "invalid_tool_call")


def _messages_in(state: Any, key: str) -> list[Any]:
    found = state.get(key) if isinstance(state, Mapping) else getattr(state, key, state)
    if not (isinstance(found, list) and found):
        raise UsageError(f"The state has no messages under {key!r}. Name its key in messages_key=.")
    return convert_to_messages(found)
