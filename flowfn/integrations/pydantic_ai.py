"""`FlowfnDurability`, which makes the calls of a Pydantic AI agent steps of the flow that runs it.

An agent's run begins with a step that has its input, and whose result is a mark for that run. Each
later step is known by that mark, its turn, and what is new in it. So runs that share a flow share
no records, and a replay notices other input, but not other instructions, times or ids.
"""

from __future__ import annotations

from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass, fields, replace
from datetime import timedelta
from functools import partial
from itertools import count, takewhile
from typing import Any, Literal
from uuid import NAMESPACE_OID, uuid5

from flowfn import identify
from flowfn._api.inside import interrupt
from flowfn._api.task import TaskOptions
from flowfn._api.waits import asleep
from flowfn._lowlevel import RunningStep, step_in_flow
from flowfn._model.errors import InterruptTimeout, UsageError
from flowfn._model.extras import how_to_install
from flowfn._model.typevars import T
from flowfn.integrations._calls import check_storable, is_in_flow, review, send_text, step_named
from flowfn.integrations._context import call_with
from flowfn.integrations._twins import Twins, mark_of

try:
    from pydantic_ai import durable_exec as durable
except ModuleNotFoundError as error:
    raise ImportError(
        f"This needs Pydantic AI, and so Python 3.11 or later. {how_to_install('pydantic-ai')}"
    ) from error

from pydantic import TypeAdapter
from pydantic_ai import (
    AbstractToolset,
    AgentRunResult,
    AgentStreamEvent,
    ApprovalRequired,
    DeferredToolRequests,
    DeferredToolResults,
    ModelMessage,
    ModelRequest,
    ModelResponse,
    PartDeltaEvent,
    PartStartEvent,
    RunContext,
    TextPart,
    TextPartDelta,
    ToolApproved,
    ToolCallPart,
    ToolDenied,
    ToolsetTool,
    WrapperToolset,
)
from pydantic_ai.agent import AbstractAgent, EventStreamHandler
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.models import Model
from pydantic_ai.tools import AgentDepsT

__all__ = ["FlowfnDurability"]

_KEY = "flowfn"
_OPTIONS = ("retry_policy", "timeout", "limit")
_ONE_BY_ONE = "give the tool sequential=True"
_INCIDENTAL = frozenset({"timestamp", "run_id", "conversation_id", "tool_call_id"})

_mark: ContextVar[str | None] = ContextVar("flowfn_agent_run", default=None)
_tool_call: ContextVar[ToolCallPart | None] = ContextVar("flowfn_tool_call", default=None)

_Operation = durable.DurableOperation[Any, Any, Any]


class FlowfnDurability(durable.BaseDurabilityCapability[AgentDepsT]):
    """Makes each call of an agent's model and tools a step, when the agent runs inside a flow.

    Args:
        name: What the names of its steps begin with. The default is the agent's name.
        models: Other `Model` objects that a run may choose, each under a name.
        event_stream_handler: Gets the run's events as they come, and none that is replayed.
        stream: Always stream the model's replies, so that their text reaches the flow's stream.
        ask_approvals: With False, approvals are left to the program, as they are outside a flow.
        model_options: `retry_policy`, `timeout` and `limit` for the model's steps, as for a task.
        tool_options: The same for tools. A tool's `metadata={"flowfn": {...}}` goes over them.
    """

    engine_spec = durable.DurabilityEngineSpec(
        engine_name="flowfn",
        durable_unit_noun="step",
        durable_container_noun="flow",
        # An MCP server is started only when a step needs it, so never by a replay or a backtest.
        toolset_lifecycles={
            "function": "enter-always",
            "mcp": "enter-in-durable-unit",
            "dynamic": "enter-never",
        },
        unsupported_runtime_toolset_kinds=frozenset({"function", "mcp", "dynamic"}),
        tool_config_key=_KEY,
    )

    def __init__(
        self,
        *,
        name: str | None = None,
        models: Mapping[str, Model] | None = None,
        event_stream_handler: EventStreamHandler[AgentDepsT] | None = None,
        stream: bool = False,
        ask_approvals: bool = True,
        model_options: TaskOptions | None = None,
        tool_options: TaskOptions | None = None,
    ) -> None:
        handler = partial(_pass_on_events, event_stream_handler)
        super().__init__(name=name, models=models, event_stream_handler=handler)
        self._has_handler, self._streams = event_stream_handler is not None, stream
        self._asks = ask_approvals
        self._options = {
            "model": _checked("model_options=", model_options),
            "tool": _checked("tool_options=", tool_options),
        }

    @property
    def in_durable_context(self) -> bool:
        return is_in_flow()

    def get_durable_operation_backend(self) -> durable.DurableOperationBackend[Any]:
        return _Backend(self.name, self._options)

    def for_agent(self, agent: AbstractAgent[AgentDepsT, Any]) -> AbstractCapability[AgentDepsT]:
        bound = super().for_agent(agent)
        # A record whose name no task has is taken for that of a renamed task.
        step_named(self.name or agent.name or "")
        return bound

    def get_default_run_id(self) -> str | None:
        if not is_in_flow():
            return None
        step = step_in_flow("An agent")
        return str(uuid5(NAMESPACE_OID, f"{step.id} {next(step.local(_run_numbers))}"))

    def get_default_conversation_id(self, run_id: str) -> str | None:
        return durable.conversation_id_from_run_id(run_id) if is_in_flow() else None

    async def wrap_run(
        self, ctx: RunContext[AgentDepsT], *, handler: Callable[[], Awaitable[AgentRunResult[Any]]]
    ) -> AgentRunResult[Any]:
        if not is_in_flow():
            return await handler()
        check_storable(ModelResponse([]))
        given = {"prompt": ctx.prompt, "history": _said(ctx.messages) or None, "deps": ctx.deps}
        given["model"] = self._other_model(ctx)
        given = {name: value for name, value in given.items() if value is not None}
        mark = await step_named(self.name)(_new_mark, **given)
        with _set(_mark, mark), _set(_tool_call, None), durable.replay_scope():
            return await super().wrap_run(ctx, handler=handler)

    def _other_model(self, ctx: RunContext[AgentDepsT]) -> str | None:
        """A model that is chosen for one run is input to it. The agent's own may be edited."""
        own, name = self.agent.model if self.agent else None, ctx.model.model_name
        own_name = own.model_name if isinstance(own, Model) else own
        is_own = (
            own_name is None or own_name in (name, ctx.model_id) or own_name.endswith(f":{name}")
        )
        return None if is_own else name

    async def wrap_tool_execute(
        self, ctx: RunContext[AgentDepsT], *, call: ToolCallPart, **others: Any
    ) -> Any:
        if is_in_flow() and not ctx.tool_call_approved:
            notes = step_in_flow("A tool").attempt.journal.notes
            if notes.get(f"held back {_place(ctx, call.tool_call_id)}"):
                raise ApprovalRequired  # It was asked about, though an edit has dropped that need.
        with _set(_tool_call, call):
            return await super().wrap_tool_execute(ctx, call=call, **others)

    def get_wrapper_toolset(
        self, toolset: AbstractToolset[AgentDepsT]
    ) -> AbstractToolset[AgentDepsT] | None:
        """Pydantic AI hands over the calls of its own kinds of toolset, and not of a user's."""
        wrapped = super().get_wrapper_toolset(toolset)
        if not is_in_flow():
            return wrapped
        backend = _Backend(self.name, self._options)

        def record(leaf: AbstractToolset[AgentDepsT]) -> AbstractToolset[AgentDepsT]:
            is_theirs = type(leaf).__module__.startswith("pydantic_ai")
            return leaf if is_theirs else _RecordedToolset(leaf, backend)

        return (wrapped or toolset).visit_and_replace(record)

    @property
    def has_wrap_run_event_stream(self) -> bool:
        return self._has_handler or (self._streams and is_in_flow())

    def wrap_run_event_stream(
        self, ctx: RunContext[AgentDepsT], *, stream: AsyncIterable[AgentStreamEvent]
    ) -> AsyncIterable[AgentStreamEvent]:
        """Events between the model's replies are steps only if the user has a handler for them."""
        return super().wrap_run_event_stream(ctx, stream=stream) if self._has_handler else stream

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[AgentDepsT], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        if not (self._asks and is_in_flow()):
            return None
        results, step = DeferredToolResults(), step_in_flow("An agent")
        for call in requests.approvals:
            args, place = call.args_as_dict(), _place(ctx, call.tool_call_id)
            # A tool that has run to ask for its own approval replays that request.
            is_held_back = place not in step.local(_calls_made)
            if is_held_back and f"held back {place}" not in step.attempt.journal.notes:
                step.attempt.note(f"held back {place}", True)
            notes = requests.metadata.get(call.tool_call_id)
            about = f"{self.name} wants to call {call.tool_name}." + (f" {notes}" if notes else "")
            shown = requests.validated_args.get(call.tool_call_id, args)
            results.approvals[call.tool_call_id] = await step_named(f"{self.name}.approval")(
                partial(_ask_about, call.tool_name, shown, about),
                tool=call.tool_name,
                args=args,
                at=place,
            )
        return results

    async def durable_sleep(self, seconds: float) -> None:
        await step_named(f"{self.name}.sleep")(partial(asleep, max(seconds, 0)), at=_mark.get())

    def external_event_waiter(self) -> durable.ExternalEventWaiter:
        return _Waiter(self.name)


class _Backend(durable.DurableOperationBackend[Any]):
    """Names each operation's step, and says what identifies it."""

    def __init__(self, agent: str, options: Mapping[str, Mapping[str, Any]]) -> None:
        self._agent, self._options = agent, options

    def bind(self, operation: _Operation) -> durable.BoundDurableOperation[Any, Any, Any]:
        return _Bound(operation, self)

    def registrations(self) -> tuple[()]:
        return ()

    def execution_attempt(self) -> int:
        return step_in_flow("An agent").try_number

    def config_for_tool(
        self, operation: _Operation | None, *, tool: object | None, tool_name: str
    ) -> Mapping[str, Any] | Literal[False]:
        metadata = tool.tool_def.metadata if isinstance(tool, ToolsetTool) else None
        return _checked(f"The metadata[{_KEY!r}] of {tool_name}", (metadata or {}).get(_KEY))

    def check_twins(self, request: durable.ModelRequestParams) -> None:
        asked, twins = request.model_request_parameters, step_in_flow("An agent").local(Twins)
        setup = asked.instruction_parts, asked.output_tools, asked.output_object
        twins.check(self._agent, _mark.get() or "", setup, request.model_settings)

    async def call(
        self,
        name: str,
        role: str,
        work: Callable[[], Awaitable[T]],
        identity: Mapping[str, Any],
        options: Any = None,
    ) -> T:
        has_run = False

        async def unit() -> T:
            nonlocal has_run
            has_run = True
            with durable.durable_unit_scope():
                return await work()

        options = {**self._options.get(role, {}), **(options or {})}
        result: T = await step_named(f"{self._agent}.{name}", **options)(unit, **identity)
        durable.record_durable_unit(executed=has_run)
        return result

    async def call_tool(
        self,
        ctx: RunContext[Any],
        work: Callable[[RunContext[Any]], Awaitable[T]],
        options: Any,
        wrap: Callable[[Any], Any] = lambda given: given,
    ) -> T:
        """What a tool changes in `ctx.deps` or adds to `ctx.usage` is recorded with its result."""

        async def counting() -> tuple[T, Any]:
            before, own = copy(ctx.usage), replace(ctx, usage=copy(ctx.usage))
            own.usage.details = dict(before.details)
            result = await work(own)
            return result, None if own.usage == before else own.usage - before

        # The arguments as they were sent: validation may add a default such as the time.
        call = _tool_call.get() or ToolCallPart(ctx.tool_name or "tool")
        identity = {"args": call.args_as_dict(), "at": _place(ctx, ctx.tool_call_id)}
        step_in_flow("A tool").local(_calls_made).add(identity["at"])
        options = {**(options or {}), "at_most_once": ctx.tool_call_approved}
        step = partial(self.call, call.tool_name, "tool", identity=identity, options=options)
        result: T
        result, used = await call_with(
            ctx.deps, step, counting, _ONE_BY_ONE, lambda given: (wrap(given), None)
        )
        if used is not None:
            ctx.usage.incr(used)
        return result


class _Bound(durable.BoundDurableOperation[Any, Any, Any]):
    def __init__(self, operation: _Operation, backend: _Backend) -> None:
        self._operation, self._backend = operation, backend

    @property
    def operation(self) -> _Operation:
        return self._operation

    async def __call__(self, params: Any, *, config: object | None = None) -> Any:
        kind, handler = self._operation.operation_id, self._operation.handler
        if isinstance(kind, durable.ToolsetCallToolId):
            return await self._backend.call_tool(
                params.ctx, lambda ctx: handler(replace(params, ctx=ctx)), config, _as_tool_result
            )
        ctx = getattr(params, "ctx", None) or params.run_context
        name, identity = _describe(kind, params)
        identity["at"] = (*_place(ctx, ctx and ctx.tool_call_id), name)
        if isinstance(kind, durable.ModelRequestId):
            self._backend.check_twins(params)
        # These follow from the agent's code, so an edit may add some or drop some.
        may_differ = isinstance(
            params, durable.ToolsetGetToolsParams | durable.EventStreamHandlerParams
        )
        result = await self._backend.call(
            name,
            self._operation.config_role,
            partial(handler, params),
            identity,
            {"on_mismatch": "run"} if may_differ else config,
        )
        if isinstance(kind, durable.ModelRequestId) and not kind.streaming:
            return getattr(result, "response", result)  # It may have been streamed the first time.
        return result


def _describe(kind: durable.DurableOperationId, params: Any) -> tuple[str, dict[str, Any]]:
    """A step's name after that of its agent, and what identifies it besides its place."""
    match kind:
        case durable.ModelRequestId():
            newest = takewhile(lambda each: each.kind == "request", reversed(params.messages))
            again = {"attempt": params.attempt} if params.attempt > 1 else {}
            return "model", {"given": _said(list(newest)[::-1]), **again}
        case durable.ToolsetGetToolsId():
            return f"{kind.toolset_id}.list_tools", {}
        case durable.ToolsetGetInstructionsId():
            return f"{kind.toolset_id}.instructions", {}
        case durable.ToolsetValidateToolArgumentsId():
            return f"{params.name}.validate", {"approved": params.ctx.tool_call_approved}
        case durable.EventStreamHandlerId():
            call_id = getattr(params.event, "tool_call_id", None)
            place = _place(params.run_context, call_id)[2:]
            return "event", {"kind": params.event.event_kind, "call": place}
        case durable.CapabilityOperationId():
            given = getattr(params, "arguments", None)
            given = {"call": params.call} if given is None else given
            args = {name: _counted(value) for name, value in given.items()}
            return f"{kind.capability_id}.{kind.operation}", {"args": args}
        case durable.ModelCountTokensId():
            return "model.count_tokens", {}
        case durable.ModelCompactMessagesId():
            return "model.compact", {}
        case durable.ModelCancelSuspendedResponseId():
            return "model.cancel", {}
    raise UsageError(f"This flowfn cannot record Pydantic AI's {kind!r}. Upgrade flowfn.")


def _place(ctx: RunContext[Any] | None, call_id: str | None) -> tuple[Any, ...]:
    """The agent's run, its turn, and which of the model's latest calls this is, if any."""
    if ctx is None:
        return (_mark.get(),)
    replies = (each for each in reversed(ctx.messages) if isinstance(each, ModelResponse))
    reply = next(replies, None) if call_id else None
    ids = [call.tool_call_id for call in reply.tool_calls] if reply else []
    return (_mark.get(), ctx.run_step, *([ids.index(call_id)] if call_id in ids else []))


def _said(messages: list[ModelMessage]) -> list[Any]:
    """What the user, the model and the tools have said, without the program's own wording."""
    said: list[Any] = []
    for part in (part for message in messages for part in message.parts):
        if isinstance(part, ToolCallPart):
            said.append((part.tool_name, part.args))
        elif part.part_kind == "tool-return":
            said.append((part.tool_name, part.content if part.outcome == "success" else None))
        elif part.part_kind == "user-prompt" or isinstance(part, TextPart):
            said.append(part.content)
    return said


def _counted(argument: Any) -> Any:
    is_request = isinstance(argument, durable.ModelRequestContextProjection)
    return _said(argument.messages) if is_request else argument


def _without_times_and_ids(message: ModelRequest | ModelResponse) -> object:
    parts = [
        {
            each.name: getattr(part, each.name)
            for each in fields(part)
            if each.name not in _INCIDENTAL
        }
        for part in message.parts
    ]
    return parts, getattr(message, "instructions", None)


# Each attempt stamps the messages anew, and a flow may pass them on to a task.
identify(ModelRequest, _without_times_and_ids)
identify(ModelResponse, _without_times_and_ids)


@dataclass
class _RecordedToolset(WrapperToolset[Any]):
    backend: _Backend

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        options = self.backend.config_for_tool(None, tool=tool, tool_name=name)
        return await self.backend.call_tool(
            ctx, lambda own: self.wrapped.call_tool(name, tool_args, own, tool), options
        )


class _Waiter(durable.ExternalEventWaiter):
    """A wait for an external event is a question, whose key is the token."""

    def __init__(self, agent: str) -> None:
        self._agent = agent

    async def wait(
        self, name: str, *, ask: Callable[[str], Awaitable[Any]], timeout: timedelta | None
    ) -> Any:
        async def hand_out() -> tuple[str, Any]:
            token = step_in_flow("An agent").id
            return token, await ask(token)

        async def wait() -> Any:
            token, answer = await step_named(f"{self._agent}.ask")(hand_out)
            if answer is None:
                return interrupt({"waiting_for": name}, key=token, timeout=timeout)
            return answer

        try:
            return await step_named(f"{self._agent}.wait")(wait, name=name, at=_mark.get())
        except InterruptTimeout:
            raise durable.ExternalEventError(f"No answer came within {timeout}.") from None


async def _ask_about(tool: str, args: Mapping[str, Any], about: str) -> ToolApproved | ToolDenied:
    async def word() -> Any:
        return args, about

    # The question is recorded, so an answer is to what was shown, whatever is edited meanwhile.
    shown, text = await step_named("review")(word)
    decision = review(tool, shown, text, ["approve", "edit", "reject"])
    if decision["type"] == "reject":
        return ToolDenied(decision["message"]) if decision.get("message") else ToolDenied()
    edit = decision.get("edited_action")
    if edit is not None and edit["name"] != tool:
        return ToolDenied(f"A reviewer wants {edit['name']} called instead, with {edit['args']}.")
    return ToolApproved(override_args=edit and edit["args"])


async def _pass_on_events(
    handler: EventStreamHandler[Any] | None,
    ctx: RunContext[Any],
    events: AsyncIterable[AgentStreamEvent],
) -> None:
    """Send the model's text to the flow's stream, and all events to the user's handler."""

    async def tapped() -> AsyncIterator[AgentStreamEvent]:
        async for event in events:
            if (text := _text_of(event)) and is_in_flow():
                send_text((ctx.agent and ctx.agent.name) or "", text)
            yield event

    stream = tapped()
    if handler is not None:
        await handler(ctx, stream)
    async for _ in stream:
        pass


def _text_of(event: AgentStreamEvent) -> str:
    if isinstance(event, PartStartEvent) and isinstance(event.part, TextPart):
        return event.part.content
    if isinstance(event, PartDeltaEvent) and isinstance(event.delta, TextPartDelta):
        return event.delta.content_delta
    return ""


async def _new_mark() -> str:
    return mark_of(step_in_flow("An agent").key)


def _as_tool_result(given: Any) -> Any:
    adapter: TypeAdapter[Any] = TypeAdapter(durable.CallToolResult)
    return adapter.validate_python({"kind": "tool_return", "result": given})


def _calls_made(step: RunningStep) -> set[object]:
    return set()


def _run_numbers(step: RunningStep) -> Iterator[int]:
    return count()


def _checked(what: str, options: Any) -> Mapping[str, Any]:
    if options is None:
        return {}
    if not isinstance(options, Mapping) or not options.keys() <= set(_OPTIONS):
        raise UsageError(f"{what} takes a dict with any of {', '.join(_OPTIONS)}, not {options!r}.")
    step_named("review", **options)  # A task checks the values.
    return options


@contextmanager
def _set(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
