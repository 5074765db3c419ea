"""`create_deep_agent`, and the `task` tool through which it calls its subagents."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import HumanMessage, SystemMessage, ToolMessage
from langchain_core.tools import BaseTool, StructuredTool
from pydantic_core import to_json
from typing_extensions import NotRequired, TypedDict

from flowfn import Command, UsageError
from flowfn._codec.classes import is_a
from flowfn._concurrency.signal import run_now
from flowfn._model.options import check_options
from flowfn.agents._agent import Agent
from flowfn.agents._create import create_agent
from flowfn.agents._deep.backends import Backend, Changes, FilesystemBackend
from flowfn.agents._deep.file_tools import LARGE_RESULTS
from flowfn.agents._deep.filesystem import ASSUMED_INPUT_LIMIT, FilesystemMiddleware
from flowfn.agents._deep.merging import deleting, merge_files, replacing
from flowfn.agents._deep.paths import below
from flowfn.agents._injection import ToolRuntime
from flowfn.agents._model import to_model
from flowfn.agents._state import STRUCTURED, feedback, invalid, last_turn
from flowfn.agents._steps import invoke
from flowfn.agents.middleware._base import AgentMiddleware
from flowfn.agents.middleware._builtin.summarization import SummarizationMiddleware, input_limit
from flowfn.agents.middleware._builtin.todos import TodoListMiddleware
from flowfn.agents.middleware._review import HumanInTheLoopMiddleware, InterruptOnConfig

InterruptOn = Mapping[str, bool | InterruptOnConfig]
Middleware = Sequence[AgentMiddleware[Any, Any, Any]]

_REVIEWERS = ("flowfn.HumanInTheLoopMiddleware", "langchain.HumanInTheLoopMiddleware")
_PII_GUARDS = ("flowfn.PIIMiddleware", "langchain.PIIMiddleware")

_GENERAL = {"name": "general-purpose", "description": "Has your tools, for any work."}
_SUBAGENT_PROMPT = (
    "Another agent has handed you this work, and will see only your last message and the files. "
    "Do the work, then report what you found or changed, and what you could not do."
)

_DESCRIPTION = """\
Hand a piece of work to a subagent, and get its report. It shares your files but sees nothing of \
this conversation, so put all that it needs in `description`, and say what to report. Calls in one \
turn run at the same time: give each its own files to write. `subagent_type` is one of:
"""


class SubAgent(TypedDict):
    """Left out, `model`, `tools` and `interrupt_on` are the main agent's."""

    name: str
    description: str
    system_prompt: NotRequired[str]
    model: NotRequired[str | BaseChatModel]
    tools: NotRequired[Sequence[Any]]
    middleware: NotRequired[Middleware]
    interrupt_on: NotRequired[InterruptOn]
    response_format: NotRequired[Any]


class CompiledSubAgent(TypedDict):
    """`runnable` is an agent, a graph or a flow that takes and returns `{"messages": ...}`."""

    name: str
    description: str
    runnable: Any


def create_deep_agent(
    model: str | BaseChatModel,
    tools: Sequence[Any] | None = None,
    *,
    system_prompt: str | SystemMessage | None = None,
    middleware: Middleware = (),
    subagents: Sequence[SubAgent | CompiledSubAgent] | None = None,
    backend: Backend | None = None,
    interrupt_on: InterruptOn | None = None,
    **options: Any,
) -> Agent:
    """An agent for long work, with a to-do list, files, subagents and a compacted history.

    Args:
        middleware: For the main agent. One with the name of a default takes that one's place.
            Reviews and guards of personal data also hold in the default subagent.
        subagents: Besides "general-purpose", which one of that name replaces.
        backend: Where the files are. The default is the state.
        interrupt_on: As for `HumanInTheLoopMiddleware`. It holds in subagents too.
        options: The rest of `create_agent`'s.
    """
    shared = {"model": to_model(model), "tools": tools or (), "interrupt_on": interrupt_on}
    for each in middleware:
        if isinstance(each, FilesystemMiddleware):  # The subagents must see the same files.
            if each._backend is None and isinstance(backend, FilesystemBackend):
                raise UsageError(
                    "Your FilesystemMiddleware keeps files in the state, and backend= names a "
                    "folder. Give the middleware that backend too."
                )
            backend = each._backend or backend
    team = {}
    # Nobody has set this one up, and the model could hand it a call to get round a safeguard.
    safeguards = [each for each in middleware if is_a(each, *_REVIEWERS, *_PII_GUARDS)]
    general: dict[str, Any] = {**_GENERAL, "middleware": safeguards}
    for name, spec in ({_GENERAL["name"]: general} | _by_name(subagents or ())).items():
        own = {"system_prompt": _SUBAGENT_PROMPT, **shared, **spec}
        about = own.pop("description")
        team[name] = about, spec["runnable"] if "runnable" in spec else _assemble(backend, **own)
    main = {**shared, "tools": [task_tool(team), *(tools or ())]}
    return _assemble(backend, system_prompt=system_prompt, middleware=middleware, **main, **options)


def _by_name(subagents: Sequence[Any]) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    for spec in subagents:
        if not (isinstance(spec, Mapping) and spec.get("name") and spec.get("description")):
            raise UsageError(
                f"A subagent is a dict with a 'name' and a 'description', not {spec!r}."
            )
        kind = CompiledSubAgent if "runnable" in spec else SubAgent
        check_options(f"The subagent {spec['name']!r}", spec, kind)
        if spec["name"] in found:
            raise UsageError(f"Two subagents are named {spec['name']!r}. Rename one.")
        found[spec["name"]] = dict(spec)
    return found


def _assemble(
    backend: Backend | None,
    *,
    model: Any,
    interrupt_on: Any,
    middleware: Middleware = (),
    **options: Any,
) -> Agent:
    model = to_model(model)
    limit = input_limit(model) or ASSUMED_INPUT_LIMIT
    compaction = SummarizationMiddleware(
        model,
        trigger=("tokens", limit * 8 // 10),
        keep=("tokens", limit // 10),
        trim_tokens_to_summarize=limit * 8 // 10,
    )
    others = list(middleware)
    stack = []
    for default in (TodoListMiddleware(), FilesystemMiddleware(backend=backend), compaction):
        names = [getattr(each, "name", None) for each in others]
        stack.append(others.pop(names.index(default.name)) if default.name in names else default)
    todos, files, summaries = stack
    if isinstance(files, FilesystemMiddleware):
        files = copy(files)  # The user's may also serve an agent with another model.
        files._input_limit = limit
    # No summary may be written from personal data that has yet to be removed.
    guards = [each for each in others if is_a(each, *_PII_GUARDS)]
    others = [each for each in others if not is_a(each, *_PII_GUARDS)]
    if interrupt_on:
        others.append(HumanInTheLoopMiddleware(_with_deletion(interrupt_on, options["tools"])))
    return create_agent(model, middleware=[todos, files, *guards, summaries, *others], **options)


def _with_deletion(interrupt_on: InterruptOn, tools: Sequence[Any]) -> InterruptOn:
    """Whoever reviews changes to files also reviews their deletion, unless they say otherwise."""
    names = {getattr(tool, "name", getattr(tool, "__name__", None)) for tool in tools or ()}
    is_reviewed = interrupt_on.get("write_file") or interrupt_on.get("edit_file")
    if not is_reviewed or "delete_file" in names:
        return interrupt_on
    return {"delete_file": {"allowed_decisions": ["approve", "reject"]}, **interrupt_on}


def task_tool(subagents: Mapping[str, tuple[str, Any]]) -> BaseTool:
    """A subagent is a flow inside this tool's step, so its steps are recorded too.

    `subagents` has the description and the agent for each name.
    """

    async def delegate(description: str, subagent_type: str, runtime: ToolRuntime) -> Any:
        if subagent_type not in subagents:
            known = ", ".join(subagents)
            call = {"name": "task", "id": runtime.tool_call_id}
            text = f"Error: no subagent is {subagent_type!r}. There are: {known}."
            return invalid(feedback(call, text))
        before, (_, agent) = runtime.state["files"], subagents[subagent_type]
        given = {"messages": [HumanMessage(description)], "files": dict(before)}
        state = await invoke(agent, given)
        report = _report(state)
        message = ToolMessage(report, tool_call_id=runtime.tool_call_id)
        files = _changes(before, state, report) | _deletions(before, state, agent)
        return Command(update={"messages": [message], "files": files})

    def task(description: str, subagent_type: str, runtime: ToolRuntime) -> Any:
        return run_now(delegate(description, subagent_type, runtime))

    listed = "\n".join(f"- {name}: {about}" for name, (about, _) in subagents.items())
    return StructuredTool.from_function(task, delegate, description=_DESCRIPTION + listed)


def _report(state: Mapping[str, Any]) -> str:
    if state.get(STRUCTURED) is not None:
        return to_json(state[STRUCTURED], fallback=str).decode()
    # Some models say their piece beside a tool call, and then end with an empty turn.
    replies = [each for each in state["messages"] if each.type == "ai"]
    said = (str(each.text).strip() for each in reversed(replies + last_turn(state["messages"])[1]))
    return next(filter(None, said), "The subagent ended without a report.")


def _deletions(before: Mapping[str, Any], state: Mapping[str, Any], agent: Any) -> Changes:
    """Only an agent with our files returns them all. Another may just leave some out."""
    key = agent._plan.schema.keys.get("files") if isinstance(agent, Agent) else None
    if key is None or key.reducer is not merge_files or "files" not in state:
        return {}
    return {path: deleting(file) for path, file in before.items() if path not in state["files"]}


def _changes(before: Mapping[str, Any], state: Mapping[str, Any], report: str) -> Changes:
    """The files that it wrote. Its large results are its own, unless it points to them."""
    return {
        path: replacing(before.get(path), file["content"])
        for path, file in merge_files({}, state.get("files")).items()
        if file != before.get(path) and (path in report or not below(LARGE_RESULTS, path))
    }
