"""The `task` tool. A subagent is a flow inside the tool's step, so its steps are recorded too."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from langchain_core.messages import HumanMessage, ToolMessage
from langchain_core.tools import BaseTool, StructuredTool
from pydantic_core import to_json

from flowfn import Command
from flowfn._concurrency.signal import run_now
from flowfn.agents._deep.backends import Changes
from flowfn.agents._deep.file_tools import LARGE_RESULTS
from flowfn.agents._deep.merging import merge_files, replacing
from flowfn.agents._deep.paths import below
from flowfn.agents._injection import ToolRuntime
from flowfn.agents._state import STRUCTURED, feedback, last_turn
from flowfn.agents._steps import invoke

_DESCRIPTION = """\
Hand a piece of work to a subagent, and get its report. It shares your files but sees nothing of \
this conversation, so put all that it needs in `description`, and say what to report. Calls in one \
turn run at the same time: give each its own files to write. `subagent_type` is one of:
"""


def task_tool(subagents: Mapping[str, tuple[str, Any]]) -> BaseTool:
    """`subagents` has the description and the agent for each name."""

    async def delegate(description: str, subagent_type: str, runtime: ToolRuntime) -> Any:
        if subagent_type not in subagents:
            known = ", ".join(subagents)
            call = {"name": "task", "id": runtime.tool_call_id}
            return feedback(call, f"Error: no subagent is {subagent_type!r}. There are: {known}.")
        before = runtime.state["files"]
        given = {"messages": [HumanMessage(description)], "files": dict(before)}
        state = await invoke(subagents[subagent_type][1], given)
        report = _report(state)
        message = ToolMessage(report, tool_call_id=runtime.tool_call_id)
        return Command(update={"messages": [message], "files": _changes(before, state, report)})

    def task(description: str, subagent_type: str, runtime: ToolRuntime) -> Any:
        return run_now(delegate(description, subagent_type, runtime))

    listed = "\n".join(f"- {name}: {about}" for name, (about, _) in subagents.items())
    return StructuredTool.from_function(task, delegate, description=_DESCRIPTION + listed)


def _report(state: Mapping[str, Any]) -> str:
    if state.get(STRUCTURED) is not None:
        return to_json(state[STRUCTURED], fallback=str).decode()
    reply, results = last_turn(state["messages"])
    last = results[-1] if results else reply
    return (last and str(last.text).strip()) or "The subagent ended without a report."


def _changes(before: Mapping[str, Any], state: Mapping[str, Any], report: str) -> Changes:
    """The files that it wrote. Its large results are its own, unless it points to them."""
    return {
        path: replacing(before.get(path), file["content"])
        for path, file in merge_files({}, state.get("files")).items()
        if file != before.get(path) and (path in report or not below(LARGE_RESULTS, path))
    }
