"""Each call of a tool is a step, and so is each call of a function that decides on its approval."""

from __future__ import annotations

import inspect
import json
from copy import copy
from functools import partial, wraps
from typing import Any

from agents import (
    ApplyPatchTool,
    ComputerTool,
    CustomTool,
    FunctionTool,
    LocalShellTool,
    ShellTool,
    Tool,
    Usage,
)

from flowfn._model.errors import UsageError
from flowfn.integrations._calls import Work, digest
from flowfn.integrations._context import call_with
from flowfn.integrations._openai.run import mixed, the_run, usage_from_now


def check_tool(tool: Tool) -> None:
    is_local = isinstance(tool, ApplyPatchTool | ComputerTool | CustomTool | LocalShellTool)
    if is_local or (isinstance(tool, ShellTool) and tool.executor is not None):
        raise UsageError(
            f"A durable agent cannot record the calls of a {type(tool).__name__}, so a resume "
            "would repeat them. Offer the same work as a @function_tool."
        )


def recorded(tool: Tool) -> Tool:
    """A hosted tool runs inside the model's call, and is left as it is."""
    check_tool(tool)
    if not isinstance(tool, FunctionTool):
        return tool
    tool = copy(tool)
    invoke = tool.on_invoke_tool
    is_sdks_own = type(invoke).__module__.startswith("agents.")

    @wraps(invoke, updated=())
    async def invoke_as_step(context: Any, arguments: str) -> Any:
        output = await _call(tool.qualified_name, invoke, context, arguments)
        if is_sdks_own and tool.output_json_schema is not None and _is_prose(output):
            # The SDK lets its message of a failure past the schema only if it has just seen the
            # call fail. Invalid arguments show it one, and never reach the tool's function.
            await invoke(context, "{")
        return output

    tool.on_invoke_tool = invoke_as_step
    if is_sdks_own:
        # The SDK checks the arguments before an approval only if the invoker has its own class.
        tool.on_invoke_tool = _in_class_of(invoke, invoke_as_step)
    return tool


def _is_prose(output: object) -> bool:
    try:
        json.loads(output if isinstance(output, str) else "null")
    except ValueError:
        return True
    return False


def _in_class_of(invoke: Any, call: Any) -> Any:
    stand_in = copy(invoke)
    stand_in.__class__, stand_in.flowfn_call = mixed(_Invoker, type(invoke)), call
    return stand_in


class _Invoker:
    flowfn_call: Any

    async def __call__(self, context: Any, arguments: str) -> Any:
        return await self.flowfn_call(context, arguments)


async def _call(name: str, invoke: Any, context: Any, arguments: str) -> Any:
    run, total = the_run(), context.usage
    place = run.place_of(getattr(context, "tool_call_id", None))

    async def work() -> tuple[Any, str, Usage]:
        context.usage = usage = Usage()  # An agent inside the tool adds to it.
        usage.add(total)
        added = usage_from_now(usage)
        try:
            output = await invoke(context, arguments)
        finally:
            context.usage = total
        return _to_record(output, added(usage))

    async def step(work: Work) -> Any:
        once = run.was_reviewed(place)
        return await run.step(f"{run.agent}:{name}", work, once, arguments=arguments, call=place)

    one_by_one = "set max_function_tool_concurrency=1 in the RunConfig's tool_execution"
    output, outcome, usage = await call_with(context.context, step, work, one_by_one, _to_record)
    run.outcomes[f"{place} {name} {arguments}"] = outcome
    total.add(usage)
    return output


def _to_record(output: Any, usage: Usage | None = None) -> tuple[Any, str, Usage]:
    """The digest is recorded, as the text of an object that was loaded may differ."""
    return output, digest(str(output)), usage or Usage()


def approval_rules(tools: list[Tool]) -> dict[str, bool | None]:
    """By name, whether a tool needs approval. None stands for a function that decides."""
    return {
        tool.qualified_name: None if callable(tool.needs_approval) else tool.needs_approval
        for tool in tools
        if isinstance(tool, FunctionTool)
    }


def follow_rules(tools: list[Tool], rules: dict[str, bool | None]) -> None:
    """Keep to the rules of the time of the model's reply, so that no edit skips an answer."""
    for tool in tools:
        if isinstance(tool, FunctionTool) and (name := tool.qualified_name) in rules:
            rule = rules[name]
            tool.needs_approval = partial(_ask, name, tool.needs_approval) if rule is None else rule


async def _ask(name: str, rule: Any, context: Any, arguments: Any, call_id: str) -> Any:
    async def work() -> bool:
        answer = rule(context, arguments, call_id) if callable(rule) else rule
        return bool(await answer if inspect.isawaitable(answer) else answer)

    run = the_run()
    return await run.step(f"{run.agent}:{name}.needs_approval", work, call=run.place_of(call_id))
