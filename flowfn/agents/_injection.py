"""The parameters of a tool that the model does not see."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass
from functools import partial
from types import UnionType
from typing import Annotated, Any, Generic, Union, get_args, get_origin

from langchain_core.tools import BaseTool, InjectedToolArg
from langchain_core.tools.base import _DirectlyInjectedToolArg, get_all_basemodel_annotations
from pydantic.json_schema import SkipJsonSchema
from typing_extensions import get_type_hints

from flowfn._adapter.tokens import ToolEvent
from flowfn._api.inside import get_stream_writer
from flowfn._api.runtime import Runtime, get_config, get_runtime
from flowfn._codec.classes import lineage
from flowfn._model.options import NOTHING
from flowfn.agents._tool_results import ToolUsageError
from flowfn.agents.middleware._base import StateT
from flowfn.agents.middleware._requests import ContextT, ToolCallRequest


# The base hides the parameter from the model. A dataclass would be copied at each validation.
class ToolRuntime(_DirectlyInjectedToolArg, Generic[ContextT, StateT]):
    """A tool's parameter with this annotation gets what the run has at hand."""

    server_info = None
    """LangGraph's server describes itself here."""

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

    def emit_output_delta(self, delta: Any) -> None:
        """Send a piece of the tool's output to whoever streams the "tools" mode."""
        event = {"event": "tool-output-delta", "tool_call_id": self.tool_call_id, "delta": delta}
        get_stream_writer()(ToolEvent(event))


@dataclass(eq=False, repr=False)
class _HooksRuntime(ToolRuntime[Any, Any]):
    """What a wrapper finds in its request, and may change with `dataclasses.replace`."""

    state: Any
    context: Any
    config: Any
    stream_writer: Callable[[Any], None]
    tool_call_id: str | None
    store: Any
    tools: list[BaseTool]
    execution_info: Any


_HooksRuntime.__name__ = ToolRuntime.__name__  # For messages. Pickles go by `__qualname__`.


class InjectedState(InjectedToolArg):
    """In `Annotated`, gives a tool's parameter the state, or one key of it."""

    def __init__(self, field: str | None = None) -> None:
        self.field = field


class InjectedStore(InjectedToolArg):
    """In `Annotated`, gives a tool's parameter the store."""


def tool_runtime(call: Any, state: Any, tools: Iterable[BaseTool]) -> ToolRuntime:
    run: Runtime[Any] = get_runtime()
    given = state, run.context, get_config(), run.stream_writer, call["id"], run.store
    return _HooksRuntime(*given, list(tools), run.execution_info)


class Hidden:
    """A tool's hidden parameters. LangChain's classes of the same names count too."""

    def __init__(self, tool: BaseTool) -> None:
        fn = getattr(tool, "func", None) or getattr(tool, "coroutine", None) or tool._run
        hints = get_all_basemodel_annotations(tool.get_input_schema())
        with suppress(NameError, TypeError):  # Then its schema is all that there is to go by.
            hints = get_type_hints(fn, include_extras=True) | hints
        if _is_vague(hints.get("runtime")):
            hints["runtime"] = ToolRuntime
        self.names: set[str] = set()
        self._sources: dict[str, Callable[[ToolCallRequest], Any]] = {}
        for name, hint in hints.items():
            for mark in _marks(hint):
                kind = mark if isinstance(mark, type) else type(mark)
                known = {*lineage(kind)}
                if known & {"flowfn.ToolRuntime", "langgraph.ToolRuntime"}:
                    self._sources[name] = partial(_runtime_as, kind)
                elif known & {"flowfn.InjectedState", "langgraph.InjectedState"}:
                    self._sources[name] = partial(_part_of_state, getattr(mark, "field", None))
                elif known & {"flowfn.InjectedStore", "langgraph.InjectedStore"}:
                    self._sources[name] = _store
                if name in self._sources or issubclass(kind, InjectedToolArg):
                    self.names.add(name)

    @property
    def takes_state(self) -> bool:
        return any(source is not _store for source in self._sources.values())

    def values(self, request: ToolCallRequest) -> dict[str, Any]:
        """What the run has for them. A parameter that it has nothing for keeps its default."""
        found = {name: source(request) for name, source in self._sources.items()}
        return {name: value for name, value in found.items() if value is not NOTHING}


def _marks(hint: Any) -> Iterator[Any]:
    origin, args = get_origin(hint), get_args(hint)
    if origin is Annotated:
        yield from (*_marks(args[0]), *args[1:])
    elif origin in (Union, UnionType):
        yield from (mark for each in args for mark in _marks(each))
    else:
        yield origin or hint


def _is_vague(hint: Any) -> bool:
    """Whether a parameter is known only by its name: it has no annotation, or is merely hidden."""
    kinds = {mark if isinstance(mark, type) else type(mark) for mark in _marks(hint)}
    hiding: set[Any] = {InjectedToolArg, SkipJsonSchema}
    vague = {object, Any, type(Any), type(None)}
    return hint is Any or (bool(kinds & hiding) and kinds <= hiding | vague)


def _runtime_as(kind: type, request: ToolCallRequest) -> Any:
    run: Runtime[Any] = get_runtime()
    info = run.execution_info if kind is ToolRuntime else None
    own = {"state": request.state, "execution_info": info, "stream_writer": run.stream_writer}
    given = {**vars(request.runtime), **own}
    if is_dataclass(kind):  # LangGraph's, whose older versions have fewer fields.
        given = {each.name: given[each.name] for each in fields(kind) if each.name in given}
    return kind(**given)


def _part_of_state(field: str | None, request: ToolCallRequest) -> Any:
    state = request.state
    if field is None or (field == "messages" and isinstance(state, list)):
        return state
    try:
        return state[field] if isinstance(state, Mapping) else getattr(state, field)
    except (KeyError, AttributeError):
        return NOTHING


def _store(request: ToolCallRequest) -> Any:
    if request.runtime.store is None:
        raise ToolUsageError(
            f"The tool {request.tool_call['name']} takes an InjectedStore, and there is no store. "
            "Pass store= to create_agent, or to the graph's compile()."
        )
    return request.runtime.store
