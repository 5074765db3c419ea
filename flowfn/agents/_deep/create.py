"""`create_deep_agent`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import SystemMessage
from typing_extensions import NotRequired, TypedDict

from flowfn import UsageError
from flowfn._model.options import check_options
from flowfn.agents._agent import Agent
from flowfn.agents._create import create_agent
from flowfn.agents._deep.backends import Backend, FilesystemBackend
from flowfn.agents._deep.filesystem import FilesystemMiddleware
from flowfn.agents._deep.subagents import task_tool
from flowfn.agents._model import to_model
from flowfn.agents.middleware._base import AgentMiddleware
from flowfn.agents.middleware._builtin.summarization import SummarizationMiddleware, input_limit
from flowfn.agents.middleware._builtin.todos import TodoListMiddleware
from flowfn.agents.middleware._review import HumanInTheLoopMiddleware, InterruptOnConfig

InterruptOn = Mapping[str, bool | InterruptOnConfig]
Middleware = Sequence[AgentMiddleware[Any, Any, Any]]

_ASSUMED_INPUT_LIMIT = 128_000
_SUBAGENT_PROMPT = (
    "Another agent has handed you this work, and will see only your last message and the files. "
    "Do the work, then report what you found or changed, and what you could not do."
)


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
    for name, spec in _by_name(subagents or ()).items():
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
    general = {"name": "general-purpose", "description": "Has your tools, for any work."}
    return {general["name"]: general, **found}


def _assemble(
    backend: Backend | None,
    *,
    model: Any,
    interrupt_on: Any,
    middleware: Middleware = (),
    **options: Any,
) -> Agent:
    model = to_model(model)
    limit = input_limit(model) or _ASSUMED_INPUT_LIMIT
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
    review = [HumanInTheLoopMiddleware(interrupt_on)] if interrupt_on else []
    return create_agent(model, middleware=[*stack, *others, *review], **options)
