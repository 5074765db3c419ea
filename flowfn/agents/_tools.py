"""Run the model's tool calls, each as a step."""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Iterable, Sequence
from contextlib import suppress
from functools import partial, wraps
from typing import Any

from langchain_core.messages.tool import ToolOutputMixin
from langchain_core.tools import BaseTool
from langchain_core.tools import tool as make_tool
from pydantic import ValidationError

from flowfn._adapter.command import Command
from flowfn._api.task import Task
from flowfn._hosts.future import Future
from flowfn._lowlevel import step_in_flow
from flowfn._lowlevel.decorated import is_async
from flowfn._lowlevel.positions import offer_name
from flowfn._model.errors import UsageError
from flowfn._model.typevars import T
from flowfn.agents import _steps
from flowfn.agents._injection import Hidden, tool_runtime
from flowfn.agents._setup import REWRITTEN, digest_of_call
from flowfn.agents._state import State, feedback, invalid
from flowfn.agents._tool_results import (
    check_is_answered,
    is_result,
    to_result,
    with_sendable_content,
    with_tool_name,
)
from flowfn.agents.middleware._base import Chain, Handler, Hook
from flowfn.agents.middleware._requests import ToolCallRequest

TOOLS = "tools"
ASKED = "asked"
"""The note with the digest of a call that a `ToolNode` was given."""

Guard = Callable[[Any, ToolCallRequest, Handler], Coroutine[Any, Any, Any]]
"""Stands between the wrappers and the tool. It gets the model's call, the request and a handler."""

# LangChain turns a tool's result into text unless it has this base, which is no ABC to register
# with. `Command` cannot name it, as `import flowfn` must not import LangChain.
if not issubclass(Command, ToolOutputMixin):
    Command.__bases__ += (ToolOutputMixin,)


def to_tool(given: BaseTool | Callable[..., Any]) -> BaseTool:
    if not (isinstance(given, BaseTool) or callable(given)):
        raise UsageError(f"A tool is a function or a LangChain tool, not {given!r}.")
    tool = given if isinstance(given, BaseTool) else make_tool(given)
    fn = getattr(tool, "func", None)
    return tool.model_copy(update=_waiting_for(fn)) if isinstance(fn, Task) else tool


def _waiting_for(task: Any) -> dict[str, Any]:
    """A task gives a future, and the model wants its result."""

    @wraps(task.fn)
    def func(*args: Any, **kwargs: Any) -> Any:
        given = task(*args, **kwargs)
        return given.result() if isinstance(given, Future) else given

    @wraps(task.fn)
    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        return await task(*args, **kwargs)

    return {"func": None, "coroutine": coroutine} if is_async(task.fn) else {"func": func}


class Toolbox:
    """Tools by name. `on_error` gives the text for the model of an error, or None to raise it."""

    def __init__(
        self,
        tools: Iterable[Any],
        wrappers: Chain,
        on_error: Callable[[Exception], str | None] = lambda error: None,
        messages_key: str = "messages",
    ) -> None:
        self.by_name = {tool.name: tool for tool in map(to_tool, tools)}
        self._wrappers = wrappers
        self._on_error = on_error
        self._messages_key = messages_key
        self._hidden = {id(tool): Hidden(tool) for tool in self.by_name.values()}
        for tool in self.by_name.values():
            for part in filter(
                None, (tool, *(getattr(tool, f, None) for f in ("func", "coroutine")))
            ):
                offer_name(part, "")

    def can_run(self, name: str) -> bool:
        """Whether a call of this name may find a tool, if only one that a wrapper brings."""
        return name in self.by_name or bool(self._wrappers.hooks)

    def reads_state(self, name: str) -> bool:
        return name in self.by_name and self._hidden_of(self.by_name[name]).takes_state

    def shows_state(self) -> bool:
        """Whether a tool or a wrapper may be given the state."""
        return bool(self._wrappers.hooks) or any(map(self.reads_state, self.by_name))

    def start(
        self,
        calls: Sequence[Any],
        at: tuple[int, ...],
        values: Any,
        finish: Callable[[Any], T],
        guard: Guard = lambda call, request, handler: handler(request),
        state: State | None = None,
        **options: Any,
    ) -> list[Future[T]]:
        """A step for each call. Its result is what `finish` makes of a message or a `Command`."""

        async def work(call: Any) -> T:
            _steps.note(ASKED, state is None and digest_of_call(call))
            return finish(await self._answer(call, values, guard, state))

        return [
            _steps.start(
                TOOLS,
                (*at, index, call["name"], call["id"]),
                partial(work, call),
                is_async=self._is_async(call),
                alone=len(calls) == 1,
                state=state,
                about=_steps.ToolCall(self, call, values),
                **options,
            )
            for index, call in enumerate(calls)
        ]

    def _is_async(self, call: Any) -> bool:
        if self._wrappers.hooks:
            return self._wrappers.is_async()
        return _is_async(self.by_name.get(call["name"]))

    async def _answer(self, call: Any, values: Any, guard: Guard, state: State | None) -> Any:
        if "error" in call:
            text = "Error: the arguments were not valid JSON. Make the call again."
            return invalid(feedback(call, text))
        tool, key = self.by_name.get(call["name"]), self._messages_key
        runtime = tool_runtime(call, values, self.by_name.values())
        request = ToolCallRequest(self._shown(call, tool, call), tool, values, runtime)

        def tidy(hook: Hook, result: Any) -> Any:
            if not is_result(result):
                raise UsageError(
                    f"{hook.name} returned {result!r}. Return a ToolMessage or a Command."
                )
            return self._to_result(call, result)

        async def innermost(request: ToolCallRequest) -> Any:
            if request.tool is not tool:
                shown = self._shown(request.tool_call, request.tool, call)
                request = request.override(tool_call=shown)
            result = self._to_result(request.tool_call, await self._execute(request, state, call))
            return with_tool_name(request.tool_call, result, key)

        result = await self._wrappers(request, lambda last: guard(call, last, innermost), tidy)
        return self._checked(call, result)

    def _to_result(self, call: Any, value: Any) -> Any:
        return to_result(call, value, self._messages_key)

    def _checked(self, call: Any, result: Any) -> Any:
        check_is_answered(call, result, self._messages_key)
        return result

    def _hidden_of(self, tool: BaseTool) -> Hidden:
        return self._hidden.get(id(tool)) or Hidden(tool)

    def _shown(self, call: Any, tool: BaseTool | None, asked: Any) -> Any:
        """The call without what the model gave for a hidden parameter, such as a user's id."""
        hidden = self._hidden_of(tool).names if tool else ()
        made_up = [(name, asked["args"][name]) for name in hidden if name in asked["args"]]
        return {**call, "args": dict(item for item in call["args"].items() if item not in made_up)}

    async def _execute(self, request: ToolCallRequest, state: State | None, asked: Any) -> Any:
        call, tool = request.tool_call, request.tool
        if tool is None:
            known = ", ".join(self.by_name) or "none"
            text = f"Error: no tool is named {call['name']!r}. There are: {known}."
            return invalid(feedback(call, text))
        once = request.at_most_once or bool((tool.metadata or {}).get("at_most_once"))

        is_as_asked = False
        with suppress(Exception):  # A wrapper may pass on what has no plain answer to `==`.
            is_as_asked = (call["name"], call["args"]) == (asked["name"], asked["args"])
        about = _steps.ToolRun(tool, call, None if is_as_asked else digest_of_call(call))

        async def work() -> Any:
            _steps.note(REWRITTEN, about.rewritten)
            result = await self._invoke(tool, request)
            return state.withhold(result) if state else result

        # A step of its own, as a wrapper may pause or crash after the tool has done its work.
        # But a call that is under way goes on as it began, or its inner steps would run again.
        name, begun = f"{TOOLS}.{tool.name}", _steps.unclaimed_names()
        is_step = name in begun if begun else bool(self._wrappers.hooks)
        if (step := step_in_flow("A tool")).attempt.revision is not None:
            from flowfn.agents._backtest import must_be_step

            is_step = is_step or must_be_step(step)
        if not (once or is_step) and (_steps.on_loop() or not _is_async(tool)):
            return await work()
        options = {"label": TOOLS, "is_async": _is_async(tool), "at_most_once": once}
        return await _steps.run(name, call["id"], work, about=about, **options)

    async def _invoke(self, tool: BaseTool, request: ToolCallRequest) -> Any:
        call, hidden = request.tool_call, self._hidden_of(tool)
        given = {**call, "args": {**call["args"], **hidden.values(request)}, "type": "tool_call"}
        try:
            return with_sendable_content(await _steps.invoke(tool, given, request.runtime.config))
        except Exception as error:
            if complaint := _complaint(tool, error, hidden.names):
                return invalid(feedback(call, complaint))
            if (text := self._on_error(error)) is None:
                raise
            return feedback(call, text)


def _is_async(tool: BaseTool | None) -> bool:
    if tool is None:
        return _steps.on_loop()
    if hasattr(tool, "coroutine"):
        return Hook(tool.name, getattr(tool, "func", None), tool.coroutine).is_async()
    return _steps.on_loop() and type(tool)._arun is not BaseTool._arun


def _complaint(tool: BaseTool, error: Exception, hidden: set[str]) -> str | None:
    """What is wrong with the model's arguments. None if the error is from the tool's own work."""
    schema: Any = tool.args_schema or tool.get_input_schema()
    if not (isinstance(error, ValidationError) and hasattr(schema, "model_config")):
        return None
    if error.title != (schema.model_config.get("title") or schema.__name__):
        return None
    problems = [
        f"{'.'.join(map(str, each['loc'])) or 'arguments'}: {each['msg']}"
        for each in error.errors()
        if hidden.isdisjoint(each["loc"][:1])
    ]
    text = "; ".join(problems)
    return f"Error: {tool.name} refused its arguments ({text}). Correct them." if text else None
