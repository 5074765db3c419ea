"""In a backtest, which record each of an agent's steps gets, and whether it runs.

The model and the hooks go by the whole state, and a tool call by its name and its arguments.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Mapping
from itertools import groupby
from typing import Any

from flowfn._lowlevel import Entry, RunningStep, Spec, detail_of
from flowfn._lowlevel.matching import Trial
from flowfn._lowlevel.positions import work_of
from flowfn.agents._approvals import LANGCHAIN_EDITS, reviewer_of
from flowfn.agents._history import OPENING
from flowfn.agents._loop import AgentPlan, updates_in
from flowfn.agents._model import MODEL
from flowfn.agents._setup import REWRITTEN, SETUP, changed_parts, digest_of_call
from flowfn.agents._state import State, open_calls
from flowfn.agents._steps import ModelCall, ToolCall, ToolRun
from flowfn.agents._tools import ASKED, TOOLS, Toolbox
from flowfn.agents.middleware._base import Chain, Hook
from flowfn.agents.middleware._review import APPROVED
from flowfn.graph._content import digest, readable, show_call
from flowfn.graph._copies import isolated
from flowfn.graph._matching import OTHER_INPUT, Recorded, Rerun, Running, tool_identity

_QUESTIONS = "review", "approval.check"
"""The steps that only work out what to ask a reviewer."""
_OWN_MIDDLEWARE = "flowfn.agents.middleware._builtin", "flowfn.agents._deep"
_RECENT = 8


class AgentRecords:
    """One call of an agent. `read` it before its first step."""

    def __init__(self, step: RunningStep) -> None:
        self._step, self._recorded = step, step.local(Recorded)
        self._trial = self._recorded.trial
        self._digests: dict[int, tuple[Any, bytes]] = {}

    def read(self, plan: AgentPlan, start: State) -> None:
        self._plan, recorded = plan, self._recorded
        self._hooks = {name: hook for kind in plan.hooks.values() for name, hook in kind.items()}
        state = State(plan.schema, isolated(start.to_save()))
        entries = self._trial.entries_in(self._step.key)
        in_order = sorted(entries, key=lambda each: each.done.seq if each.done else math.inf)
        try:
            for name, group in groupby(in_order, key=lambda each: each.first.name or ""):
                stage = sorted(group, key=lambda each: each.began)
                if name == TOOLS:
                    file_calls(
                        recorded, plan.toolbox, stage, open_calls(state.messages), state.read()
                    )
                for entry in stage:
                    if name != TOOLS:
                        recorded.file(entry, self._identity(name, state), name)
                    recorded.learn_calls(result := recorded.load(entry))
                    state.apply(*updates_in(result))
        except Exception:  # That run has failed so too, or a reducer has changed.
            if not self._trial.old_state(self._step):
                return
        recorded.check_reducers(plan.schema.keys, state.read(), "agent")

    def _identity(self, name: str, state: State) -> Hashable:
        if name == OPENING:
            return name
        if self._is_reviewer(name):
            return name, digest([(c["name"], c["args"]) for c in open_calls(state.messages)])
        values = state.to_save()
        # A hook may have changed one of the last messages in place.
        old, recent = state.messages[:-_RECENT], state.messages[-_RECENT:]
        values["messages"] = b"".join([*map(self._digest_of, old), *map(digest, recent)])
        return name, digest(values)

    def _digest_of(self, message: Any) -> bytes:
        if id(message) not in self._digests:
            self._digests[id(message)] = message, digest(message)
        return self._digests[id(message)][1]

    def _is_reviewer(self, name: str) -> bool:
        hook = self._plan.hooks["after_model"].get(name)
        return hook is not None and reviewer_of(_owner_of(hook)) is not None

    def matched(self, spec: Spec, state: State, setup: str | None) -> Spec:
        """For the opening, a hook or a turn of the model."""
        recorded, trial, name = self._recorded, self._trial, spec.name
        is_unsure = bool(recorded.unsure) and name != OPENING and not self._is_reviewer(name)
        same = None if is_unsure else recorded.take(self._identity(name, state))
        hook, objection = self._hooks.get(name), None
        if name == MODEL:
            is_named = trial.is_named_model(self._plan.request.model)
            leads_on = _has_named(trial, self._plan.model_wrappers)
            if same is not None and setup is not None and not is_named:
                objection = objection_to(trial, same, setup, has_named_middleware=leads_on)
        elif hook is not None:
            is_named = _is_named(trial, hook)
            is_own = type(_owner_of(hook)).__module__.startswith(_OWN_MIDDLEWARE)
            leads_on = self._is_reviewer(name) or (is_own and same is None)
        else:
            is_named, leads_on = False, not (name == OPENING and self._step.is_root)
        if objection is None and (is_named or leads_on):
            rerun = Rerun(name, same or recorded.take(name), same is not None, is_named)
            rerun.given, rerun.shown = state.messages, _shown
            return recorded.run(spec, rerun)
        if same is None or objection is not None:
            return trial.refusing(spec, name, objection or recorded.why_not(recorded.unsure))
        return recorded.reuse(spec, same, name)


def matched(caller: RunningStep, spec: Spec, state: Any, about: Any) -> Spec:
    """The spec of any step that an agent or a `ToolNode` starts."""
    around = caller.local(Running).rerun
    if isinstance(about, ToolCall):
        recorded = (around and around.graph) or caller.local(Recorded)
        if state is None and not (around and around.graph):
            recorded = caller.local(_inner_records)  # A `ToolNode` that other code calls.
            _file_if_asked_alike(recorded, about)
        return _tool_call(recorded, spec, about, around)
    if state is not None:
        return caller.local(AgentRecords).matched(spec, state, about)
    recorded, name = caller.local(_inner_records), spec.name
    trial = recorded.trial
    is_same = around is not None and around.has_same_input
    shown, objection = name, None if is_same else OTHER_INPUT
    if isinstance(about, ToolRun):
        is_named = _is_named_tool(trial, about.tool) or _is_delegation(about.tool)
        entry, shown = recorded.take(name), show_call(about.call)
        if entry is not None and detail_of(entry.end).get(REWRITTEN) != about.rewritten:
            objection = OTHER_INPUT
        elif entry is not None and not is_named and caller.attempt.format == 1:
            trial.cannot_tell(f"whether middleware gave {shown} the same arguments")
    elif isinstance(about, ModelCall):
        is_named, entry, shown = trial.is_named_model(about.model), recorded.take(name), MODEL
        if entry is not None and not is_named:
            objection = objection or objection_to(trial, entry, about.setup)
            if about.is_altered or detail_of(entry.end).get(REWRITTEN):
                trial.cannot_tell("whether middleware gave the model the same messages")
    else:
        is_hook = caller.spec.name not in (MODEL, TOOLS)
        is_named = name in _QUESTIONS or (is_hook and around is not None and around.is_named)
        is_named, entry = is_named or trial.names.has_record(name), recorded.take(name)
    if is_named or (isinstance(about, ToolRun) and around is not None and around.is_named):
        # The step around it is the one that is compared.
        return trial.running(spec, entry, work_of(spec))
    if entry is None or objection is not None:
        return trial.refusing(spec, shown, objection or OTHER_INPUT)
    return trial.reusing(spec, entry, shown)


def _inner_records(step: RunningStep) -> Recorded:
    recorded = Recorded(step)
    for entry in recorded.trial.entries_in(step.key):
        recorded.file(entry, entry.first.name)
    return recorded


def objection_to(
    trial: Trial, entry: Entry, setup: str, *, has_named_middleware: bool = False
) -> str | None:
    """Why a record of the model does not hold for today's prompt, model and tools."""
    old = detail_of(entry.end).get(SETUP)
    if old is None:
        trial.cannot_tell("whether the prompt, the model and the tools are the same")
        return None
    changed = changed_parts(old, setup)
    if changed == ["middleware"]:
        advice = "The middleware around the model has changed. To run it, name it in rerun."
        return None if has_named_middleware else advice
    if changed:
        return f'The {changed[0]} has changed. To call the model, name "model" in rerun.'
    return None


# Tools


def file_calls(
    recorded: Recorded, toolbox: Toolbox, entries: list[Entry], calls: list[Any], values: Any
) -> None:
    """A turn's steps began in the order of its calls."""
    steps = sorted((e for e in entries if e.first.name == TOOLS), key=lambda each: each.began)
    for entry, call in zip(steps, calls, strict=False):
        recorded.file(entry, _identity_of(toolbox, call, values), tool_identity(call))


def _file_if_asked_alike(recorded: Recorded, about: ToolCall) -> None:
    """Only a call's record is at hand here, so it must show the same arguments as a note."""
    for entry in recorded.trial.entries_in(recorded.scope):
        if detail_of(entry.end).get(ASKED) == digest_of_call(about.call):
            recorded.file(entry, _identity_of(*about))


def _identity_of(toolbox: Toolbox, call: Any, values: Any) -> Hashable:
    """A reviewer's edit counts. So does the state of a tool that gets it, but not its messages."""
    state = dict(values) if isinstance(values, Mapping) else getattr(values, "__dict__", {})
    edits = [(state.get(key) or {}).get(call["id"]) for key in (APPROVED, LANGCHAIN_EDITS)]
    left_out = APPROVED, LANGCHAIN_EDITS, toolbox._messages_key, "remaining_steps", "is_last_step"
    seen = {key: value for key, value in state.items() if key not in left_out}
    return tool_identity(call, edits, seen if toolbox.reads_state(call["name"]) else None)


def _tool_call(recorded: Recorded, spec: Spec, about: ToolCall, around: Rerun | None) -> Spec:
    trial, (toolbox, call, values) = recorded.trial, about
    tool, shown = toolbox.by_name.get(call["name"]), show_call(call)
    same = recorded.take(_identity_of(toolbox, call, values))
    is_in_named_node = around is not None and around.graph is not None and around.is_named
    is_named = is_in_named_node or _is_named_tool(trial, tool) or trial.is_named(TOOLS)
    if is_named and tool is not None:
        for fn in _functions_of(tool):
            trial.name_too(fn)
    # With no tool or no valid arguments, nothing runs but the reply that says so.
    is_idle = same is None and (tool is None or "error" in call)
    if is_named or is_idle or _is_delegation(tool) or _has_named(trial, toolbox._wrappers):
        entry = same or recorded.take(tool_identity(call))
        rerun = Rerun(
            shown, entry, same is not None, is_named or _is_delegation(tool), shown=_shown
        )
        return recorded.run(spec, rerun)
    if same is None:
        reason = "The run has no record of this call. To make it, name the tool in rerun."
        return trial.refusing(spec, shown, reason)
    return recorded.reuse(spec, same, shown)


def must_be_step(step: RunningStep) -> bool:
    """Whether a tool needs a step of its own, at which the backtest can hold it back."""
    around = step.local(Running).rerun
    return around is None or not around.is_named


def _is_delegation(tool: Any) -> bool:
    """A deep agent's `task`, which only calls a subagent."""
    return getattr(getattr(tool, "func", None), "__module__", "") == "flowfn.agents._deep.create"


def _functions_of(tool: Any) -> Iterator[Any]:
    for name in ("func", "coroutine"):
        if (fn := getattr(tool, name, None)) is not None:
            yield from (fn, getattr(fn, "__wrapped__", fn))


def _is_named_tool(trial: Trial, tool: Any) -> bool:
    return tool is not None and trial.is_named(tool.name, tool, *_functions_of(tool))


# Middleware


def _owner_of(hook: Hook) -> Any:
    return getattr(hook.sync or hook.awaitable, "__self__", None)


def _is_named(trial: Trial, hook: Hook) -> bool:
    """By its name, its object, its class, or the function that a decorator made it of."""
    owner = _owner_of(hook)
    original, name = getattr(owner, "original", owner), hook.name.rpartition(".")[0]
    parts = hook.name, name, original, type(original), hook.sync, hook.awaitable
    return trial.is_named(*parts) or trial.names.has_record(hook.name)


def _has_named(trial: Trial, wrappers: Chain) -> bool:
    return any(_is_named(trial, hook) for hook in wrappers.hooks)


def _shown(result: Any) -> Any:
    """An update that is one message, as most are, shows as that."""
    shown = readable(result)
    is_messages = isinstance(shown, dict) and list(shown) == ["messages"]
    return " | ".join(map(str, shown["messages"])) if is_messages else shown
