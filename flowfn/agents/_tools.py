"""Run the model's tool calls, each as a step."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Generic, get_args, get_origin

from langchain_core.messages import ToolMessage
from langchain_core.messages.tool import ToolOutputMixin
from langchain_core.tools import BaseTool, InjectedToolArg
from langchain_core.tools import tool as make_tool
from langchain_core.tools.base import _DirectlyInjectedToolArg, get_all_basemodel_annotations
from pydantic import ValidationError
from typing_extensions import TypeVar, get_type_hints

from flowfn._adapter.command import Command, is_command
from flowfn._api.runtime import Runtime, get_config, get_runtime
from flowfn._hosts.future import Future
from flowfn._model.errors import UsageError
from flowfn.agents import _steps
from flowfn.agents._state import feedback, with_ids
from flowfn.agents.middleware._base import Chain, Hook, StateT
from flowfn.agents.middleware._portable import invoke
from flowfn.agents.middleware._requests import ContextT, ToolCallRequest

T = TypeVar("T")

TOOLS = "tools"

# LangChain turns any other result of a tool into text, and `Command` itself must not import it.
if not issubclass(Command, ToolOutputMixin):
    Command.__bases__ += (ToolOutputMixin,)


# The base hides the parameter from the model. A dataclass would be copied at each validation.
class ToolRuntime(_DirectlyInjectedToolArg, Generic[ContextT, StateT]):
    """A tool's parameter with this annotation gets what the run has at hand."""

    def __init__(
        self,
        state: StateT,
        context: ContextT,
        config: Any,
        stream_writer: Callable[[Any], None],
        tool_call_id: str | None,
        store: Any,
        tools: Sequence[BaseTool] = (),
        execution_info: Any = None,
    ) -> None:
        self.state = state
        self.context = context
        self.config = config
        self.stream_writer = stream_writer
        self.tool_call_id = tool_call_id
        self.store = store
        self.tools = list(tools)
        self.execution_info = execution_info


class InjectedState(InjectedToolArg):
    """In `Annotated`, gives a tool's parameter the state, or one key of it."""

    def __init__(self, field: str | None = None) -> None:
        self.field = field


class InjectedStore(InjectedToolArg):
    """In `Annotated`, gives a tool's parameter the store."""


def tool_runtime(call: Any, state: Any, tools: Iterable[BaseTool]) -> ToolRuntime:
    run: Runtime[Any] = get_runtime()
    given = state, run.context, get_config(), run.stream_writer, call["id"], run.store
    return ToolRuntime(*given, list(tools), run.execution_info)


def to_tool(given: Any) -> BaseTool:
    if isinstance(given, BaseTool):
        return given
    if not callable(given):
        raise UsageError(f"A tool is a function or a LangChain tool, not {given!r}.")
    made: BaseTool = make_tool(given)
    return made


class Toolbox:
    """`on_error` gives the text that the model gets for a tool's exception, or None to raise it."""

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
        self._injections = {id(tool): _injections(tool) for tool in self.by_name.values()}

    def start(
        self,
        calls: Sequence[Any],
        at: tuple[int, ...],
        values: Any,
        finish: Callable[[Any], T],
        **options: Any,
    ) -> list[Future[T]]:
        """A step for each call. Its result is what `finish` makes of a message or a `Command`."""

        async def work(call: Any) -> T:
            return finish(await self._answer(call, values))

        return [
            _steps.start(
                *(TOOLS, (*at, index, call["name"], call["id"]), partial(work, call)),
                is_async=self._is_async(call),
                alone=len(calls) == 1,
                **options,
            )
            for index, call in enumerate(calls)
        ]

    def _is_async(self, call: Any) -> bool:
        if self._wrappers.hooks:
            return self._wrappers.is_async()
        return _is_async(self.by_name.get(call["name"]))

    async def _answer(self, call: Any, values: Any) -> Any:
        if "error" in call:
            return feedback(call, "Error: the arguments were not valid JSON. Make the call again.")
        tool = self.by_name.get(call["name"])
        runtime = tool_runtime(call, values, self.by_name.values())
        request = ToolCallRequest(call, tool, values, runtime)
        result = await self._wrappers(request, self._execute, _checked)
        return _completed(call, result, self._messages_key) if is_command(result) else result

    async def _execute(self, request: ToolCallRequest) -> Any:
        call, tool = request.tool_call, request.tool
        if tool is None:
            known = ", ".join(self.by_name) or "none"
            return feedback(call, f"Error: no tool is named {call['name']!r}. There are: {known}.")
        once = request.at_most_once or bool((tool.metadata or {}).get("at_most_once"))
        work = partial(self._invoke, tool, request)
        if not (once or self._wrappers.hooks):
            return _to_result(call, await work())
        # A step of its own, as a wrapper may pause or crash after the tool has done its work.
        options: dict[str, Any] = {"is_async": _is_async(tool), "at_most_once": once}
        name = f"{TOOLS}.{tool.name}"
        return _to_result(call, await _steps.run(name, call["id"], work, label=TOOLS, **options))

    async def _invoke(self, tool: BaseTool, request: ToolCallRequest) -> Any:
        call, injections = request.tool_call, self._injections.get(id(tool))
        injections = _injections(tool) if injections is None else injections
        injected = {name: give(request) for name, give in injections.items()}
        given = {**call, "args": {**call["args"], **injected}, "type": "tool_call"}
        try:
            return await invoke(tool, given, request.runtime.config)
        except Exception as error:
            text = _complaint(tool, error, injected) or self._on_error(error)
            if text is None:
                raise
            return feedback(call, text)


def _is_async(tool: BaseTool | None) -> bool:
    if tool is None:
        return _steps.on_loop()
    if hasattr(tool, "coroutine"):
        return Hook(tool.name, getattr(tool, "func", None), tool.coroutine).is_async()
    return _steps.on_loop() and type(tool)._arun is not BaseTool._arun


def _injections(tool: BaseTool) -> dict[str, Callable[[ToolCallRequest], Any]]:
    """How to fill each hidden parameter. LangChain's classes of the same names count too."""
    fn = getattr(tool, "func", None) or getattr(tool, "coroutine", None) or tool._run
    hints = {**_hints_of(fn), **get_all_basemodel_annotations(tool.get_input_schema())}
    found: dict[str, Callable[[ToolCallRequest], Any]] = {}
    for name, hint in hints.items():
        marks = get_args(hint)[1:] if get_origin(hint) is Annotated else [get_origin(hint) or hint]
        for mark in marks:
            kind = (mark if isinstance(mark, type) else type(mark)).__name__
            if kind == "ToolRuntime":
                found[name] = partial(_runtime_as, mark)
            elif kind == "InjectedState":
                found[name] = partial(_part_of_state, getattr(mark, "field", None))
            elif kind == "InjectedStore":
                found[name] = lambda request: request.runtime.store
    return found


def _hints_of(fn: Any) -> dict[str, Any]:
    try:
        return get_type_hints(fn, include_extras=True)
    except (NameError, TypeError):  # Then its schema is all that there is to go by.
        return {}


def _runtime_as(kind: type, request: ToolCallRequest) -> Any:
    run: Runtime[Any] = get_runtime()
    is_ours = (get_origin(kind) or kind) is ToolRuntime
    own = {"state": request.state, "execution_info": run.execution_info if is_ours else None}
    return kind(**{**vars(request.runtime), **own, "stream_writer": run.stream_writer})


def _part_of_state(field: str | None, request: ToolCallRequest) -> Any:
    state = request.state
    if field is None:
        return state
    return state[field] if isinstance(state, Mapping) else getattr(state, field)


def _complaint(tool: BaseTool, error: Exception, injected: Mapping[str, Any]) -> str | None:
    """What is wrong with the model's arguments. None if the error is from the tool's own work."""
    schema: Any = tool.args_schema or tool.get_input_schema()
    if not (isinstance(error, ValidationError) and hasattr(schema, "model_config")):
        return None
    if error.title != (schema.model_config.get("title") or schema.__name__):
        return None
    problems = [
        f"{'.'.join(map(str, each['loc'])) or 'arguments'}: {each['msg']}"
        for each in error.errors()
        if injected.keys().isdisjoint(each["loc"][:1])
    ]
    text = "; ".join(problems)
    return f"Error: {tool.name} refused its arguments ({text}). Correct them." if text else None


def _to_result(call: Any, value: Any) -> Any:
    """A plain value is from the person who was asked about a call that was cut off."""
    if isinstance(value, ToolMessage) or is_command(value):
        return value
    text = value if isinstance(value, str) else json.dumps(value, default=str)
    return ToolMessage(text, name=call["name"], tool_call_id=call["id"])


def _checked(hook: Hook, result: Any) -> Any:
    if not (isinstance(result, ToolMessage) or is_command(result)):
        raise UsageError(f"{hook.name} returned {result!r}. Return a ToolMessage or a Command.")
    return result


def _completed(call: Any, command: Any, key: str) -> Any:
    """The command, with ids for its messages. One of them must be the call's result."""
    if isinstance(command.update, list):  # The whole state is a list of messages.
        return command
    update = dict(command.update or {})
    messages = with_ids({"messages": update.get(key)}).get("messages", [])
    if not isinstance(messages, list):
        return command
    own = [each for each in messages if getattr(each, "tool_call_id", None) == call["id"]]
    if not own and command.graph is None:
        raise UsageError(
            f"The Command of the tool {call['name']} leaves its call without a result. Add "
            f"update={{{key!r}: [ToolMessage('Done', tool_call_id=runtime.tool_call_id)]}}."
        )
    for message in own:
        message.name = message.name or call["name"]
    return replace(command, update={**update, key: messages}) if messages else command
