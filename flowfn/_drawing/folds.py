"""A run's steps as a tree that stays small: what repeats is folded, and trouble stays in sight."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal, TypeVar

from flowfn._model.reports import StepInfo, StepStatus
from flowfn._model.typevars import T

K = TypeVar("K", bound=Hashable)

Kind = Literal[
    "run", "step", "parallel", "branch", "loop", "fan-out", "map", "mixed", "tally", "more"
]
FOLDS = ("loop", "fan-out", "map", "mixed")

_FEWEST_TO_FOLD = 5
_LONGEST_PATTERN = 12
_LOOP_DEPTH = 3
_LONGEST_SERIES, _KEPT_AT_EACH_END = 40, 5
_MOST_SIDE_BY_SIDE = 12
_MOST_SHOWN: dict[StepStatus, int] = {"waiting": 20, "failed": 20, "started": 3}
_NEVER = float("inf")


@dataclass(eq=False)
class Part:
    """A piece of a run. Its `kind` says what its `parts` are.

    - "run", "step", "branch": what happened in it, in order.
    - "parallel": what ran side by side.
    - "loop", "fan-out", "map", "mixed": a tally for each task in the fold, and then the steps that
      wait, failed or are under way, or that have such a step inside.
    - "tally": tallies of the steps that its own steps called.
    - "more": none. It stands for the end of a list that is too long.
    """

    kind: Kind
    steps: list[StepInfo] = field(repr=False)
    """The steps that it stands for, without their inner steps."""
    parts: list[Part] = field(default_factory=list, repr=False)
    rounds: int = 0
    """How often a loop went round."""
    trouble: StepStatus | None = None
    """For "more": the status that each of its steps has, or has inside."""

    def statuses(self) -> Counter[StepStatus]:
        return Counter(step.status for step in self.steps)

    def walk(self) -> Iterator[tuple[int, Part]]:
        """This part and all in it, with their depths. Each comes before its own parts."""
        stack = [(0, self)]
        while stack:
            depth, part = stack.pop()
            yield depth, part
            stack += ((depth + 1, inner) for inner in reversed(part.parts))


def build_tree(steps: Sequence[StepInfo], maps: Mapping[str, int], *, fold: bool = True) -> Part:
    """`steps` are in the order in which they began. `maps` has the map of each that is an item."""
    return _Builder(steps, maps, fold).build()


class _Builder:
    """Builds the tree from the top down, so that the inside of a fold is never arranged."""

    def __init__(self, steps: Sequence[StepInfo], maps: Mapping[str, int], fold: bool) -> None:
        self._inner = _grouped(steps, lambda step: step.parent_id)
        self._maps = maps
        self._fold = fold
        self._holders: dict[StepStatus, set[str | None]] = {s: set() for s in _MOST_SHOWN}
        for step in reversed(steps):
            for status, ids in self._holders.items():
                if step.status == status or step.id in ids:
                    ids.update((step.id, step.parent_id))

    def build(self) -> Part:
        top = self._inner.get(None, [])
        root = Part("run", top, self._series(top))
        for _, part in root.walk():  # It reads a part's parts only after yielding it.
            if part.kind == "step":
                part.parts = self._series(self._inner.get(part.steps[0].id, []))
            elif part.kind == "tally":
                part.parts = _tallies(x for s in part.steps for x in self._inner.get(s.id, ()))
            elif part.kind in FOLDS:
                part.parts = [*_tallies(part.steps), *self._kept_in_sight(part.steps)]
        return root

    def _series(self, steps: list[StepInfo]) -> list[Part]:
        parts = self._fold_by(steps, "map", lambda step: self._maps.get(step.id))
        return self._shorten([self._side_by_side(group) for group in _overlapping(parts)])

    def _fold_by(
        self, steps: list[StepInfo], kind: Kind, key: Callable[[StepInfo], Hashable]
    ) -> list[Part]:
        """Fold the steps that have the same key, unless that is None or they are few."""
        parts: list[Part] = []
        for shared, group in _grouped(steps, key).items():
            if self._fold and shared is not None and len(group) >= _FEWEST_TO_FOLD:
                parts.append(Part(kind, group))
            else:
                parts += (Part("step", [step]) for step in group)
        return sorted(parts, key=_start)

    def _side_by_side(self, group: list[Part]) -> Part:
        if len(group) == 1:
            return group[0]
        steps = [part.steps[0] for part in group if part.kind == "step"]
        fanned = {
            name
            for name, calls in _grouped(steps, lambda step: step.name).items()
            if any(later.span[0] < (step.span[1] or _NEVER) for step, later in pairwise(calls))
        }
        parts = self._fold_by(steps, "fan-out", lambda s: s.name if s.name in fanned else None)
        lanes = _lanes(sorted([*parts, *(p for p in group if p.kind != "step")], key=_start))
        if self._fold and len(lanes) > _MOST_SIDE_BY_SIDE:
            return Part("fan-out", _steps_of(group))
        branches = [_around("branch", self._shorten(lane)) for lane in lanes]
        return _around("parallel", branches)

    def _shorten(self, series: list[Part]) -> list[Part]:
        if not self._fold:
            return series
        for _ in range(_LOOP_DEPTH):
            before, series = len(series), list(_fold_loops(series))
            if len(series) == before:
                break
        if len(series) > _LONGEST_SERIES:
            middle = slice(_KEPT_AT_EACH_END, -_KEPT_AT_EACH_END)
            series[middle] = [Part("mixed", _steps_of(series[middle]))]
        return series

    def _kept_in_sight(self, steps: list[StepInfo]) -> Iterator[Part]:
        shown: set[str] = set()
        more = []
        for status, limit in _MOST_SHOWN.items():
            found = [s for s in steps if s.id in self._holders[status] and s.id not in shown]
            shown.update(step.id for step in found[:limit])
            if found[limit:]:
                more.append(Part("more", found[limit:], trouble=status))
        yield from (Part("step", [step]) for step in steps if step.id in shown)
        yield from more


def _grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def _start(part: Part) -> int:
    return part.steps[0].span[0]


def _end(part: Part) -> float:
    return max(step.span[1] or _NEVER for step in part.steps)


def _steps_of(parts: Iterable[Part]) -> list[StepInfo]:
    return sorted((step for part in parts for step in part.steps), key=lambda step: step.span[0])


def _around(kind: Kind, parts: list[Part]) -> Part:
    return parts[0] if len(parts) == 1 else Part(kind, _steps_of(parts), parts)


def _tallies(steps: Iterable[StepInfo]) -> list[Part]:
    tallies = [Part("tally", calls) for calls in _grouped(steps, lambda step: step.name).values()]
    if rest := tallies[_MOST_SIDE_BY_SIDE:]:
        tallies[_MOST_SIDE_BY_SIDE:] = [Part("more", _steps_of(rest))]
    return tallies


def _overlapping(parts: list[Part]) -> list[list[Part]]:
    """Cut wherever nothing was under way."""
    groups: list[list[Part]] = []
    busy_until = -1.0
    for part in parts:
        if _start(part) > busy_until:
            groups.append([])
        groups[-1].append(part)
        busy_until = max(busy_until, _end(part))
    return groups


def _lanes(parts: list[Part]) -> list[list[Part]]:
    """Put each part behind the last that ended before it began, as that most likely led to it."""
    lanes: list[list[Part]] = []
    busy: list[tuple[float, int]] = []
    free: list[int] = []
    for part in parts:
        while busy and busy[0][0] < _start(part):
            free.append(heapq.heappop(busy)[1])
        if not free:
            free.append(len(lanes))
            lanes.append([])
        lane = free.pop()
        lanes[lane].append(part)
        heapq.heappush(busy, (_end(part), lane))
    return lanes


def _fold_loops(series: list[Part]) -> Iterator[Part]:
    # Rounds are alike if they call the same tasks, however many times each at once.
    numbers: dict[frozenset[str], int] = {}
    shapes = [
        numbers.setdefault(frozenset(step.name for step in part.steps), len(numbers))
        for part in series
    ]
    at = 0
    while at < len(series):
        length, rounds = _longest_loop(shapes, at)
        parts = series[at : at + length]
        yield Part("loop", _steps_of(parts), rounds=rounds) if rounds else parts[0]
        at += length


def _longest_loop(shapes: list[int], start: int) -> tuple[int, int]:
    """The length and the rounds of the loop that begins here, or (1, 0)."""
    best, size = (1, 0), len(shapes)
    for period in range(1, min(_LONGEST_PATTERN, (size - start) // _FEWEST_TO_FOLD) + 1):
        end = start + period
        while end < size and shapes[end] == shapes[end - period]:
            end += 1
        rounds = (end - start) // period
        if rounds >= _FEWEST_TO_FOLD:
            best = max(best, (rounds * period, rounds))
    return best
