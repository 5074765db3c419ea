"""A graph or an agent that runs as a step: what identifies it, and what it remembers.

One with `checkpointer=True` has no thread. Its state lies in that of the run's own graph or
agent, under the key `KEPT`, and gets there in the record of the node that it ran in. So it
branches, and is pruned and deleted, with that state.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, runtime_checkable

from flowfn._api.flow import FlowOptions
from flowfn._api.program import Program
from flowfn._lowlevel import (
    BUILT_IN,
    AttemptHandle,
    Ending,
    Proceed,
    RunningStep,
    Spec,
    as_wrapper,
    built_in,
    running_step,
    warn,
)
from flowfn._lowlevel.positions import is_positional
from flowfn._model.errors import UsageError
from flowfn.graph._copies import isolated

_KEEP = built_in("keep", lambda owner, kept: [owner, kept], ignore=["kept"], on_mismatch="run")
"""Records what a subgraph leaves, in case its node pauses later.

It is a step of the node, as replay does not load what lies inside a finished subgraph.
"""


@runtime_checkable
class Holder(Protocol):
    """An argument of a node's step, which has the state of its graph or agent."""

    def kept(self) -> tuple[Mapping[str, Any], int] | None:
        """The subgraphs' states by place, and a number that concurrent nodes share.

        None if the node cannot keep any.
        """


def saver_option(given: object) -> Any:
    """For `FlowOptions`. True stays there, so that a copy remembers too, until `own_options`."""
    return None if given is False else given


def own_options(options: FlowOptions) -> FlowOptions:
    """The options without `checkpointer=True`, which names no saver."""
    return {**options, "checkpointer": None} if _remembers(options) else options


def _remembers(options: Mapping[str, Any]) -> bool:
    return options.get("checkpointer") is True


def prepare_as_subgraph(program: Program, options: FlowOptions) -> None:
    remembers = _remembers(options)
    program.as_inner = partial(_as_inner, remembers)
    if remembers:
        program.spec = replace(
            program.spec, around=(as_wrapper(_refuse_alone), *program.spec.around)
        )


def _as_inner(remembers: bool, spec: Spec) -> Spec:
    caller = running_step()
    if caller is None:
        return spec
    if is_positional(caller.spec):
        # A node need not be deterministic. The subgraph goes on from the input that it recorded.
        chosen = caller.on_mismatch
        spec = replace(spec, on_mismatch=chosen or "reuse", must_find_record=chosen is None)
    if not remembers:
        return spec
    calls = caller.local(_calls_by_name)
    calls[spec.name] += 1
    path = (frame.name for frame in caller.path())
    place = place_of((*path, spec.name), calls[spec.name])
    return replace(spec, around=(*spec.around, as_wrapper(partial(_open_memory, place))))


def place_of(path: Iterable[str], number: int) -> str:
    """What a memory is kept under: the steps down to its subgraph, and which call of it that is."""
    return "|".join((*path, str(number)))


def _calls_by_name(step: RunningStep) -> Counter[str]:
    return Counter()


async def _refuse_alone(step: RunningStep, proceed: Proceed) -> Ending:
    if step.is_root and not step.attempt.stores:
        advice = "is only for a subgraph. To run it alone, give it a saver: InMemorySaver()."
        return Ending(error=UsageError(f"{step.spec.label} has checkpointer=True, which {advice}"))
    return await proceed()


def _keeper_of(step: RunningStep) -> tuple[RunningStep, Mapping[str, Any], int] | None:
    """The node of the run's own graph or agent that a step is in, and what `Holder.kept` gives."""
    node = step
    while not node.is_called_by_root and (caller := node.caller) is not None:
        node = caller
    given = (*node.args, *node.kwargs.values())
    holder = next((each for each in given if isinstance(each, Holder)), None)
    if holder is None or (found := holder.kept()) is None or node.spec.tag == BUILT_IN:
        return None
    return node, *found


async def _open_memory(place: str, step: RunningStep, proceed: Proceed) -> Ending:
    if (keeper := _keeper_of(step)) is None:
        return Ending(
            error=UsageError(
                f"{step.spec.label} has checkpointer=True, so it must run in an agent, or in a "
                "StateGraph's node that has no cache_policy. Elsewhere, give it a saver and a "
                "thread_id of its own."
            )
        )
    step.local(Memory).open(place, *keeper)
    return await proceed()


def keep_edits(step: RunningStep, position: int, edited: Mapping[str, Any]) -> None:
    """Leave the edited states of the calls that a subgraph's jump has replaced, once."""
    for place, saved in edited.items():
        owner, keeper = f"{step.key.hex()}|{position}|{place}", _keeper_of(step)
        if keeper is not None and owner not in keeper[0].local(_left_in):
            memory = Memory(step, owner)
            memory.open(place, *keeper)
            memory.keep(saved)


class Memory:
    """What one call of a subgraph begins with, and where it leaves its state."""

    def __init__(self, step: RunningStep, owner: str = "") -> None:
        self._step, self._key = step, owner or step.key.hex()
        self._node: RunningStep | None = None
        self.recalled: Any = None

    @property
    def is_open(self) -> bool:
        return self._node is not None

    def open(self, place: str, node: RunningStep, kept: Mapping[str, Any], turn: int) -> None:
        self._place, self._node, self._turn, self._follows = place, node, turn, ""
        saved = kept.get(place)
        for owner, (where, state) in list(node.local(_left_in).items()):
            if where == place and owner != self._key:
                self._follows, saved = owner, state
        self.recalled = isolated(saved)

    def keep(self, saved: Any) -> None:
        """Leave the state for the next call, if the subgraph is one that remembers."""
        step, node = self._step, self._node
        if node is None:
            return
        left, kept = node.local(_left_in), [self._place, isolated(saved)]
        if step.attempt.revision is None:
            node.start(_KEEP, (self._key, kept), {}).result()
        left[self._key] = kept
        latest, at = step.attempt.local(_latest_keepers), (self._place, self._turn)
        if latest.get(at, self._key) not in (self._key, self._follows):
            warn(
                f"{step.spec.label} has checkpointer=True and was called twice at once, so it "
                "remembers only one of the calls. Call it in turn, or from different nodes."
            )
        latest[at] = self._key


def _latest_keepers(attempt: AttemptHandle) -> dict[tuple[str, int], str]:
    """For each place and superstep, the call that last left its state there."""
    return {}


def _left_in(node: RunningStep) -> dict[str, Any]:
    """The place and state that each of a node's subgraphs has left, by its key, oldest first."""
    left: dict[str, Any] = {}
    if node.attempt.revision is not None:  # In a backtest, each subgraph runs again from its start.
        return left
    for entry in node.yet_to_replay():
        if entry.first.name == _KEEP.name and (end := entry.done) is not None:
            owner, _ = node.attempt.codec.load(node.attempt.value_of(end), end.step)
            left[owner] = node.start(_KEEP, (owner, None), {}).result()[1]
    return left


def kept_in(node: RunningStep) -> dict[str, Any]:
    """What the subgraphs of a node are to remember, by their places."""
    if not (node.entry or node.has_local(_left_in)) or not node.is_called_by_root:
        return {}
    return dict(node.local(_left_in).values())
