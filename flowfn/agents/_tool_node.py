"""Tools as a node of a graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

from langchain_core.messages import ToolMessage, convert_to_messages
from langchain_core.runnables import Runnable

from flowfn._adapter.entrypoint import entrypoint
from flowfn._adapter.inputs import is_command
from flowfn._adapter.request import Config
from flowfn._concurrency.signal import run_now
from flowfn._lowlevel import running_step
from flowfn._model.errors import FlowError, UsageError
from flowfn.agents import _steps
from flowfn.agents._state import State, feedback, last_turn, open_calls
from flowfn.agents._structured import ErrorHandling, error_text
from flowfn.agents._tool_results import ToolUsageError, is_result, to_result
from flowfn.agents._tools import Guard, Toolbox
from flowfn.agents.middleware._base import Chain, Hook
from flowfn.graph import GraphBubbleUp
from flowfn.graph._copies import isolated
from flowfn.graph._nodes import state_around
from flowfn.graph._plan import listed

OPEN_CALL = "__open_call__"
"""The key of a send for one call, which runs as the state has it by then, unless it is answered."""


class ToolNode(Runnable[Any, Any]):
    """Runs the tool calls of the model's last message in parallel, each as a step.

    Args:
        handle_tool_errors: Which exceptions of a tool or a wrapper go back to the model: all,
            none, or those of some classes. Text, or a function of the error, says what it is told.
            An unknown tool and invalid arguments always go back.
        messages_key: The key of the state that has the messages.
    """

    tags: Sequence[str] | None = None  # One that the first release stored has none.

    def __init__(
        self,
        tools: Sequence[Any],
        *,
        name: str = "tools",
        tags: Sequence[str] | None = None,
        handle_tool_errors: ErrorHandling = False,
        messages_key: str = "messages",
        wrap_tool_call: Callable[..., Any] | None = None,
        awrap_tool_call: Callable[..., Any] | None = None,
    ) -> None:
        wrapper = Hook("wrap_tool_call", wrap_tool_call, awrap_tool_call)
        wrappers = Chain([wrapper] if wrap_tool_call or awrap_tool_call else [])
        on_error = partial(_error_text, handle_tool_errors)
        self._toolbox = _NodeToolbox(tools, wrappers, on_error, messages_key)
        # langgraph-supervisor reads these two by name, to make the node again with more tools.
        self._messages_key, self._handle_tool_errors = messages_key, handle_tool_errors
        self.name = name
        self.tags = tags
        self.tools_by_name = self._toolbox.by_name

    def invoke(self, input: Any, config: Config | None = None, **options: Any) -> Any:
        """Takes a state, a list of messages or a list of tool calls."""
        if _is_in_step(on_loop=False):
            return run_now(self._run(input, config))

        def tools(input: Any) -> Any:
            return run_now(self._run(input, None))

        return entrypoint(tools).invoke(input, config, **options)

    async def ainvoke(self, input: Any, config: Config | None = None, **options: Any) -> Any:
        if _is_in_step(on_loop=True):
            return await self._run(input, config)

        async def _run(input: Any) -> Any:
            return await self._run(input, None)

        return await entrypoint(_run).ainvoke(input, config, **options)

    async def _run(self, input: Any, config: Config | None) -> Any:
        around = partial(state_around, running_step(), for_user=self._toolbox.shows_state())
        calls, state = self._calls_and_state(input, around)
        guard = partial(self._configured, config or {})
        futures = self._toolbox.start(calls, (), state, lambda result: result, guard)
        results = [part for future in futures for part in listed(await _steps.result_of(future))]
        is_list = isinstance(state, list) and not _are_calls(state)

        def shaped(messages: list[Any]) -> Any:
            return messages if is_list else {self._messages_key: messages}

        if all(isinstance(each, ToolMessage) for each in results):
            return shaped(results)
        return [
            shaped([each]) if isinstance(each, ToolMessage) else self._fitting(each, is_list)
            for each in results
        ]

    def _calls_and_state(self, input: Any, around: Callable[[], Any]) -> tuple[list[Any], Any]:
        if _are_calls(input):
            return input, around() or input
        if not (isinstance(input, dict) and OPEN_CALL in input):
            return calls_in(input, self._messages_key), input
        state = around()
        calls = open_calls(_messages_in(state, self._messages_key))
        return isolated([call for call in calls if call["id"] == input[OPEN_CALL]["id"]]), state

    def _file_calls(self, recorded: Any, entries: list[Any], input: Any, state: Any) -> None:
        """For a backtest: file the records of one of this node's old calls."""
        from flowfn.agents._backtest import file_calls

        calls, state = self._calls_and_state(input, lambda: state)
        file_calls(recorded, self._toolbox, entries, calls, state)

    def _configured(self, given: Config, call: Any, request: Any, handler: Any) -> Any:
        """Run a tool with the config that this node was called with, over that of its step."""
        own = request.runtime.config
        config = {**own, **{key: value for key, value in given.items() if value is not None}}
        for key in ("configurable", "metadata"):
            config[key] = {**own.get(key, {}), **config.get(key, {})}
        if self.tags:
            config["tags"] = [*config.get("tags", ()), *self.tags]
        for key in ("run_id", "run_name"):  # They are the node's own.
            config.pop(key, None)
        request.runtime.config = config
        return handler(request)

    def _fitting(self, command: Any, is_list: bool) -> Any:
        update = command.update
        has_list = isinstance(update, list) and not any(isinstance(u, tuple) for u in update)
        if update and command.graph is None and has_list != is_list:
            wanted = "[message]" if is_list else f"{{{self._messages_key!r}: [message]}}"
            raise ToolUsageError(
                f"A tool's Command does not fit this state. Give it update={wanted}."
            )
        return command


class _NodeToolbox(Toolbox):
    """Unlike an agent, a graph can obey several commands, and one that only leads elsewhere."""

    async def _answer(self, call: Any, values: Any, guard: Guard, state: State | None) -> Any:
        try:
            return await super()._answer(call, values, guard, state)
        except FlowError:
            raise
        except Exception as error:
            if not self._wrappers.hooks or (text := self._on_error(error)) is None:
                raise
            return feedback(call, text)

    def _to_result(self, call: Any, value: Any) -> Any:
        if not (isinstance(value, list) and is_result(value)):
            return super()._to_result(call, value)
        key = self._messages_key
        return [to_result(call, part, key) if is_command(part) else part for part in value]

    def _checked(self, call: Any, result: Any) -> Any:
        if is_command(result) and result.goto and result.update is None:
            return result
        try:
            return super()._checked(call, result)
        except ToolUsageError as error:
            if (text := self._on_error(error)) is None:
                raise
            return feedback(call, text)


def _error_text(handling: ErrorHandling, error: Exception) -> str | None:
    if isinstance(error, GraphBubbleUp):
        return None
    return error_text(handling, error, f"{type(error).__name__}: {error}".removesuffix(": "))


def calls_in(state: Any, key: str) -> list[Any]:
    """The tool calls of the model's last message, unreadable ones included."""
    asked, _ = last_turn(_messages_in(state, key))
    if asked is None:
        raise UsageError("The node got no AIMessage. Put it after a node that calls a model.")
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
