"""`durable(agent)`, for the OpenAI Agents SDK.

An agent never sees its run's config, its session or its approvals. So importing this module wraps
the three methods of `Runner`. They act only on a durable agent inside a flow, and on the agents
that such a one leads to.
"""

from __future__ import annotations

import asyncio
import inspect
import warnings
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial, wraps
from typing import Any, TypeVar

from flowfn._lowlevel import RunningStep, step_in_flow, warn
from flowfn._lowlevel.async_branch import call_as_branch
from flowfn._model.errors import UsageError
from flowfn.integrations._calls import check_storable, is_in_flow
from flowfn.integrations._twins import Twins, mark_of

try:
    from agents import (
        Agent,
        ModelResponse,
        RunConfig,
        RunContextWrapper,
        RunHooks,
        Runner,
        RunState,
        Tool,
        Usage,
    )
except ImportError as error:
    raise ImportError(
        "This needs the OpenAI Agents SDK. Install flowfn with its openai-agents extra."
    ) from error

from flowfn.integrations._openai import models, sessions, tools
from flowfn.integrations._openai.run import Run, current_run, mixed, usage_from_now, view
from flowfn.integrations._openai.streaming import Streamed

__all__ = ["durable"]

AnyAgent = TypeVar("AnyAgent", bound=Agent[Any])
Leg = Callable[..., Awaitable[Any]]
"""Runs the SDK's loop until it ends or needs an approval."""


def durable(agent: AnyAgent) -> AnyAgent:
    """Make each model call and tool call of an agent a step, whenever a flow runs it.

    This changes the agent and returns it. It covers its clones, its handoffs, and the agents that
    its tools and guardrails run. Outside a flow, all of them work as before.
    """
    if not isinstance(agent, Agent):
        raise UsageError(f"durable() takes an agents.Agent, not {type(agent).__name__}.")
    _prepare(agent)
    agent.__class__ = mixed(_Durable, type(agent))
    return agent


class _Durable(Agent[Any]):
    """Marks an agent. As it is a class, clones have the mark too."""

    async def get_system_prompt(self, run_context: RunContextWrapper[Any]) -> str | None:
        if current_run.get() is None and is_in_flow():
            warn(
                f"The agent {self.name!r} is durable, but its run is not, so a resume will "
                "repeat its calls. Call durable() on the agent that the run starts with."
            )
        return await super().get_system_prompt(run_context)


class _Recorded(Agent[Any]):
    """An agent whose model and tools are steps while a durable run is under way."""

    @property
    def model(self) -> Any:
        model = vars(self)["model"]
        return model if current_run.get() is None else models.recorded(model)

    @model.setter
    def model(self, model: Any) -> None:
        vars(self)["model"] = models.plain(model)

    async def get_all_tools(self, run_context: RunContextWrapper[Any]) -> list[Tool]:
        found = await super().get_all_tools(run_context)
        if (run := current_run.get()) is None:
            return found
        run.agent = self.name
        return list(map(tools.recorded, found))

    def __reduce__(self) -> tuple[Any, ...]:
        """Its class was made on the fly, so pickle cannot name that."""
        own = next(cls for cls in type(self).__mro__ if not issubclass(cls, _Recorded | _Durable))
        return _blank, (own, isinstance(self, _Durable)), vars(self)


def _blank(cls: type[AnyAgent], is_durable: bool) -> AnyAgent:
    """Stored pickles call this."""
    agent = object.__new__(cls)
    return durable(agent) if is_durable else agent


def _prepare(agent: Agent[Any]) -> None:
    """It stays the same object, so that `result.last_agent is agent` holds."""
    agent.__class__ = mixed(_Recorded, type(agent))


class _Handoffs(RunHooks[Any]):
    """A mixin for a run's hooks. Only they learn which agent a handoff has chosen."""

    async def on_handoff(self, context: Any, from_agent: Any, to_agent: Any) -> None:
        _prepare(to_agent)
        await super().on_handoff(context=context, from_agent=from_agent, to_agent=to_agent)


class _Started:
    """What one scope knows of its runs."""

    def __init__(self, step: RunningStep) -> None:
        self.last_agents: dict[int, Agent[Any]] = {}
        """A chat goes on with `result.last_agent`, which may not be durable itself."""
        self.running: dict[tuple[str, str], Agent[Any]] = {}


def _is_durable(agent: object) -> bool:
    if not is_in_flow():
        return False
    if isinstance(agent, _Durable) or current_run.get() is not None:
        return True
    return id(agent) in step_in_flow("An agent").local(_Started).last_agents


def _recording(agent: Agent[Any], input: Any, options: dict[str, Any]) -> dict[str, Any]:
    """The options of a run, with everything in them that must be recorded wrapped."""
    config = options.get("run_config") or RunConfig()
    config = RunConfig(**config) if isinstance(config, dict) else config
    if isinstance(input, RunState):
        raise UsageError(
            "A durable agent takes no RunState. Its approvals pause the flow, so answer them with "
            "thread.resume() or in the inbox."
        )
    for name in ("sandbox", "input_queue"):
        if getattr(config, name) is not None:
            raise UsageError(
                f"A durable agent cannot record RunConfig({name}=...). Leave it out, or run a "
                "plain agent inside a @task."
            )
    for tool in agent.tools:
        tools.check_tool(tool)
    check_storable(ModelResponse([], Usage(), None))
    _prepare(agent)
    provider, session = models.RecordingProvider(config.model_provider), options.get("session")
    return {
        **options,
        "run_config": replace(config, model=models.recorded(config.model), model_provider=provider),
        "hooks": view(options.get("hooks") or RunHooks(), _Handoffs),
        "session": None if session is None else sessions.recorded(session),
    }


async def _run(leg: Leg, agent: Agent[Any], input: Any, options: dict[str, Any]) -> Any:
    context, caller = options.get("context"), step_in_flow("An agent")
    identity = {
        "input": input,
        "context": context.context if isinstance(context, RunContextWrapper) else context,
        "session": getattr(options["session"], "session_id", None),
        **{name: options.get(name) for name in ("conversation_id", "previous_response_id")},
    }

    async def loop(run: Run) -> Any:
        result = await leg(agent, input, **options)
        while result.interruptions:
            await run.decide(state := result.to_state(), result.interruptions)
            added = usage_from_now(result.context_wrapper.usage)
            result = await leg(agent, state, **{**options, "context": None})
            if isinstance(context, RunContextWrapper):  # The state has only a copy of its usage.
                context.usage.add(added(result.context_wrapper.usage))
        return result

    async def branch() -> Any:
        mark = mark_of(step_in_flow("An agent").key)
        caller.local(Twins).check(agent.name, mark, _setup(agent, options["run_config"]))
        run = Run(agent.name)
        return await run.drive(partial(loop, run))

    # Two agents may also differ in what no setup shows, such as the closures of their tools.
    key, started = (agent.name, repr(input)), caller.local(_Started)
    if started.running.setdefault(key, agent) is not agent:
        warn(
            f"Two different agents are named {agent.name!r} and run at once with the same input, "
            "so only their order tells them apart. Give each a name of its own."
        )
    try:
        given = {name: value for name, value in identity.items() if value is not None}
        result = await call_as_branch(f"{agent.name}:run", branch, **given)
    finally:
        started.running.pop(key, None)
    started.last_agents[id(result.last_agent)] = result.last_agent
    return result


def _setup(agent: Agent[Any], config: RunConfig) -> object:
    model = config.model or agent.model
    settings = agent.model_settings, config.model_settings, agent.output_type
    tools = [tool.name for tool in agent.tools]
    return agent.instructions, agent.prompt, getattr(model, "model", model), settings, tools


def _run_sync(agent: Agent[Any], input: Any, options: dict[str, Any]) -> Any:
    """Like the SDK, this keeps to the thread's own loop, to which clients are bound."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        try:
            loop = asyncio.get_event_loop()
        except RuntimeError:
            loop = None
    if loop is None or loop.is_closed():
        asyncio.set_event_loop(loop := asyncio.new_event_loop())
    if loop.is_running():
        raise UsageError("Runner.run_sync() cannot run in async code. Write `await Runner.run()`.")
    return loop.run_until_complete(_run(_plain_run, agent, input, options))


def _run_streamed(agent: Agent[Any], input: Any, options: dict[str, Any]) -> Streamed:
    def run(streamed: Streamed) -> Awaitable[Any]:
        def leg(*args: Any, **kwargs: Any) -> Awaitable[Any]:
            return streamed.follow(_plain_run_streamed(*args, **kwargs))

        return _run(leg, agent, input, options)

    return Streamed(agent, run)


def _wrap(name: str, in_flow: Callable[..., Any]) -> None:
    plain = getattr(Runner, name).__func__
    signature = inspect.signature(plain)

    def call(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        if not _is_durable(args[0] if args else kwargs.get("starting_agent")):
            return plain(cls, *args, **kwargs)
        options = signature.bind(cls, *args, **kwargs).arguments
        _, agent, input = map(options.pop, ("cls", "starting_agent", "input"))
        return in_flow(agent, input, _recording(agent, input, options))

    async def call_and_wait(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        return await call(cls, *args, **kwargs)

    wrapper = call_and_wait if inspect.iscoroutinefunction(plain) else call
    setattr(Runner, name, classmethod(wraps(plain)(wrapper)))


_plain_run, _plain_run_streamed = Runner.run, Runner.run_streamed
_wrap("run", partial(_run, _plain_run))
_wrap("run_sync", _run_sync)
_wrap("run_streamed", _run_streamed)
