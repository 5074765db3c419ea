"""The run that really happened, as text, as a Mermaid diagram and as plain data."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from flowfn._codec.preview import clip
from flowfn._drawing.diagram import mermaid_label, notebook_bundle, printable
from flowfn._drawing.folds import Part, build_tree
from flowfn._model.records import Status, Wait
from flowfn._model.reports import StepInfo
from flowfn._runs.history import History

_LONGEST_PREVIEW = 60
_STYLES = {  # The first of these that a box has gives it its color.
    "failed": "fill:#fde2e1,stroke:#b3261e,color:#111",
    "waiting": "fill:#fff3c4,stroke:#946c00,color:#111",
    "started": "fill:#dcebff,stroke:#1a5fb4,color:#111",
    "done": "fill:#e0f4e4,stroke:#26773a,color:#111",
    "cancelled": "fill:#eeeeee,stroke:#777777,color:#111",
}
_FRAME = "fill:none,stroke:#999999"


@dataclass(frozen=True, repr=False)
class RunGraph:
    """A run as its journal has it. Printing it gives an indented tree."""

    thread_id: str
    run_id: str
    _call: str
    status: Status
    _tree: Part

    def _label(self, part: Part) -> str:
        """One line about a part of the tree, with no control character."""
        return printable(": ".join(self._lines(part)))

    def draw_text(self) -> str:
        return "\n".join("  " * depth + self._label(part) for depth, part in self._tree.walk())

    def draw_mermaid(self) -> str:
        """The text of a Mermaid flowchart."""
        ids = self._ids()
        lines = ["graph TD;", f"\tn0([{mermaid_label(*self._lines(self._tree))}])"]
        lines += self._boxes(ids)
        lines += (f"\t{ids[source]} --> {ids[target]};" for source, target in self._edges())
        lines += (f"\tclassDef {status} {style}" for status, style in _STYLES.items())
        return "\n".join([*lines, f"\tclassDef frame {_FRAME}", ""])

    def to_json(self) -> dict[str, list[dict[str, Any]]]:
        """The parts as `nodes`, each with its `parent`, and their order as `edges`."""
        ids = self._ids()
        parents = {inner: id for part, id in ids.items() for inner in part.parts}
        nodes = [
            {
                "id": id,
                "parent": parents.get(part),
                "kind": part.kind,
                "label": self._label(part),
                "step_id": part.steps[0].id if part.kind == "step" else None,
                "statuses": dict(part.statuses()),
            }
            for part, id in ids.items()
        ]
        edges = [{"source": ids[source], "target": ids[target]} for source, target in self._edges()]
        return {"nodes": nodes, "edges": edges}

    def __repr__(self) -> str:
        return self.draw_text()

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return notebook_bundle(self.draw_mermaid(), self.draw_text())

    def _lines(self, part: Part) -> list[str]:
        return [self._call, self.status] if part.kind == "run" else _describe(part)

    def _ids(self) -> dict[Part, str]:
        return {part: f"n{number}" for number, (_, part) in enumerate(self._tree.walk())}

    def _boxes(self, ids: dict[Part, str]) -> Iterator[str]:
        open_frames = 0
        for depth, part in self._tree.walk():
            if part is self._tree:
                continue
            yield from ("\t" * level + "end" for level in range(open_frames, depth - 1, -1))
            indent, id = "\t" * depth, ids[part]
            open_frames = depth if part.parts else depth - 1
            if part.parts:
                yield f"{indent}subgraph {id} [{mermaid_label(self._label(part))}]"
                yield f"{indent}\tdirection TB"
                yield f"{indent}\tclass {id} frame"
            else:
                statuses = {part.trouble, *part.statuses()}
                color = next(status for status in _STYLES if status in statuses)
                yield f"{indent}{id}({mermaid_label(*self._lines(part))}):::{color}"
        yield from ("\t" * level + "end" for level in range(open_frames, 0, -1))

    def _edges(self) -> Iterator[tuple[Part, Part]]:
        for _, part in self._tree.walk():
            if part.kind == "run":
                yield from pairwise([part, *part.parts])
            elif part.kind in ("step", "branch"):
                yield from pairwise(part.parts)


def run_graph(history: History, status: Status, waits: list[Wait], *, fold: bool) -> RunGraph:
    steps = history.steps(wait.step for wait in waits)
    maps = {
        step.id: entry.first.batch
        for step, entry in zip(steps, history.entries.values(), strict=True)
        if entry.first.batch is not None
    }
    run, tree = history.run, build_tree(steps, maps, fold=fold)
    return RunGraph(run.thread, run.uid, _call(run.flow, run.args), status, tree)


def _describe(part: Part) -> list[str]:
    count = len(part.steps)
    if part.kind == "step":
        return _describe_step(part.steps[0])
    if part.kind == "tally":
        facts = _counted(part)
        if took := [step.duration for step in part.steps if step.duration is not None]:
            facts += f", {_duration(sum(took) / len(took))} on average"
        if retried := sum(step.attempts > 1 for step in part.steps):
            facts += f", {retried:,} retried"
        return [f"{_name(part.steps[0].name)} x {count:,}", facts]
    if part.kind == "more" and part.trouble:
        return [f"{count:,} more", f"{part.trouble}, or with a {part.trouble} step inside"]
    if part.kind == "more":
        return [f"{count:,} more of other tasks", _counted(part)]
    titles = {
        "parallel": "in parallel",
        "branch": "in turn",
        "loop": f"loop of {part.rounds:,} rounds",
        "fan-out": f"fan-out of {count:,} steps",
        "map": f"map of {count:,} items",
        "mixed": f"series of {count:,} steps",
    }
    return [titles[part.kind]]


def _describe_step(step: StepInfo) -> list[str]:
    facts: str = step.status
    if step.duration is not None:
        facts += f" in {_duration(step.duration)}"
    if step.attempts > 1:
        facts += f", try {step.attempts}"
    if step.answered_by is not None:
        facts += f", by {clip(step.answered_by, _LONGEST_PREVIEW)}"
    error = [clip(step.result or "", 2 * _LONGEST_PREVIEW)] if step.status == "failed" else []
    return [_call(step.name, step.args), facts, *error]


def _counted(part: Part) -> str:
    return ", ".join(f"{count:,} {status}" for status, count in part.statuses().most_common())


def _name(name: str) -> str:
    return clip(name.rpartition("<locals>.")[2], _LONGEST_PREVIEW)


def _call(name: str, args: str) -> str:
    return f"{_name(name)}({clip(args, _LONGEST_PREVIEW)})"


def _duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= size:
            return f"{seconds / size:.1f} {unit}"
    return f"{max(seconds, 0) * 1000:.{0 if seconds >= 0.01 else 1}f} ms"
