"""Scorers: what they may ask for, how they are called, and what they may return."""

from __future__ import annotations

import copy
import inspect
import math
import numbers
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from functools import cache, partial
from itertools import chain, count
from typing import Any, NamedTuple

from flowfn._api.task import Task, task
from flowfn._codec.annotations import signature
from flowfn._codec.preview import preview, preview_error
from flowfn._hosts.calling import Raised, in_background
from flowfn._hosts.future import Future
from flowfn._lowlevel import Host, Pause, only_replaying, steps
from flowfn._lowlevel.decorated import is_async, names_of
from flowfn._lowlevel.positions import result_of
from flowfn._model.errors import UsageError
from flowfn._model.tracebacks import was_told_to_stop
from flowfn._model.typevars import T
from flowfn.evals._results import ABSENT
from flowfn.evals._steps import Step

Scorer = Callable[..., Any]
ScorersLike = Scorer | Iterable[Scorer] | Mapping[str, Scorer]

_OFFERED = ("inputs", "output", "expected", "steps", "metadata")
# Scorers that were written for LangSmith use some of these.
_ALIASES = {"outputs": "output"}
_ALIASES |= dict.fromkeys(("old_output", "expected_output", "reference_outputs"), "expected")


class Scored(NamedTuple):
    scores: dict[str, float | bool]
    errors: dict[str, str]
    """Why a scorer gave no score, by its name."""


class Scorers:
    """The scorers of an evaluation or a backtest. Making this refuses any that cannot work."""

    def __init__(self, given: ScorersLike | None) -> None:
        self._scorers = [_Scorer(name, fn) for name, fn in by_name(given).items()]
        self.names = [scorer.name for scorer in self._scorers]
        self.wants_steps = any("steps" in scorer.asks.values() for scorer in self._scorers)
        self.is_async = any(scorer.is_async for scorer in self._scorers)

    def __bool__(self) -> bool:
        return bool(self._scorers)

    async def score(
        self,
        host: Host,
        *,
        inputs: Any,
        output: Any,
        expected: Any = ABSENT,
        metadata: Mapping[str, Any] | None = None,
        steps: Callable[[], Sequence[Step]] = list,
    ) -> Scored:
        """Call each scorer in turn. `steps` is called at most once, and only if one asks."""
        offered = {"inputs": inputs, "output": output, "expected": expected}
        offered |= {"metadata": metadata or {}, "steps": cache(steps)}
        scored = Scored({}, {})
        for scorer in self._scorers:
            try:
                scores = _to_scores(scorer.name, await scorer.call(host, offered))
                for name in scores.keys() & scored.scores.keys():
                    raise UsageError(f"Another scorer has given the score {name!r}. Rename one.")
                scored.scores.update(scores)
            except Pause:
                if not only_replaying.get():
                    raise
                scored.errors[scorer.name] = "It was stopped, as a backtest writes nothing."
            except (Exception, SystemExit) as error:
                own = error.error if isinstance(error, Raised) else error
                if isinstance(own, SystemExit) and was_told_to_stop(own):
                    raise
                scored.errors[scorer.name] = preview_error(own)
        return scored


def copy_of(value: T) -> T:
    """For code that may change it. What cannot be copied, such as a client, is shared."""
    with suppress(Exception):
        return copy.deepcopy(value)
    return value


def by_name(given: Any) -> dict[str, Scorer]:
    if isinstance(given, Mapping):
        pairs = list(given.items())
    else:
        is_many = isinstance(given, Iterable) and not isinstance(given, str) and not callable(given)
        each = [] if given is None else given if is_many else [given]
        pairs = [(names_of(fn)[1], fn) for fn in each]
    found: dict[str, Scorer] = {}
    for name, fn in pairs:
        if not callable(fn) or inspect.isclass(fn) or not isinstance(name, str):
            raise UsageError(
                "scorers= takes a list of functions, or a dict of them by name, as in "
                f"[lambda output, expected: output == expected]. It was given {preview(fn)}."
            )
        # Lambdas share a name, and so do the scorers that one factory makes.
        numbered = chain([name], (f"{name}_{number}" for number in count(2)))
        found[next(each for each in numbered if each not in found)] = fn
    return found


class _Scorer:
    """One scorer, and what each of its parameters asks for."""

    def __init__(self, name: str, fn: Scorer) -> None:
        self.name, self._fn = name, fn
        self.is_async = is_async(fn.fn if isinstance(fn, Task) else fn)
        try:
            self._signature = signature(fn.fn if isinstance(fn, Task) else fn)
        except (TypeError, ValueError):
            raise UsageError(
                f"The parameters of the scorer {name} cannot be read. Wrap it in a function."
            ) from None
        self.asks: dict[str, str] = {}
        for each in self._signature.parameters.values():
            if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
                continue
            if (meaning := _ALIASES.get(each.name, each.name)) in _OFFERED:
                self.asks[each.name] = meaning
            elif each.default is each.empty:
                raise UsageError(
                    f"The scorer {name} has the parameter `{each.name}`, which nothing fills. A "
                    f"scorer asks by name for any of {', '.join(_OFFERED)}. Rename the parameter, "
                    "or give it a default."
                )

    def _arguments(self, offered: Mapping[str, Any]) -> inspect.BoundArguments:
        bound = self._signature.bind_partial()
        asked = {
            name: offered[x]() if x == "steps" else offered[x] for name, x in self.asks.items()
        }
        # What one scorer sorts or pops must not reach the next, a repetition or the report.
        for name, value in copy_of(asked).items():
            if value is not ABSENT:
                bound.arguments[name] = value
            elif self._signature.parameters[name].default is inspect.Parameter.empty:
                raise UsageError(f"There is no `{name}` here. To score without, give it a default.")
        return bound

    async def call(self, host: Host, offered: Mapping[str, Any]) -> Any:
        bound, fn = self._arguments(offered), self._fn
        call = partial(fn, *bound.args, **bound.kwargs)
        if isinstance(fn, Task):  # Not inline, which would block a loop or need one.
            spec = replace(fn._definition.spec, inline=False)
            value = steps.start(spec, fn._receiver + bound.args, bound.kwargs)
        elif self.is_async or host.loop is None:
            value = call()
        else:
            await host.wait(pending := in_background(call))
            value = pending.result()
        if isinstance(value, Future):
            return await result_of(host, value)
        if inspect.isawaitable(value):
            return await value if host.loop is not None else _on_a_loop(value).result()
        return value


@task(name="flowfn.score", key=lambda awaitable: None)
async def _on_a_loop(awaitable: Awaitable[Any]) -> Any:
    return await awaitable


def _to_scores(scorer: str, returned: Any) -> dict[str, float | bool]:
    if isinstance(returned, list) and all(map(_is_feedback, returned)):
        return {k: v for each in returned for k, v in _to_scores(scorer, each).items()}
    if _is_feedback(returned):
        returned = {returned.get("key", scorer): returned["score"]}
    scores = dict(returned) if isinstance(returned, Mapping) else {scorer: returned}
    if len(scores) > 1 and isinstance(scores.get("comment"), str):
        del scores["comment"]
    for name in scores:
        if not isinstance(name, str) or not name:
            raise UsageError(f"A score's name is text, and not {preview(name)}.")
    return {name: _to_score(value) for name, value in scores.items()}


def _is_feedback(value: Any) -> bool:
    """Whether it is one score with its name or its reasons, as LangSmith's scorers return."""
    fields = {"score", "key", "comment", "metadata"}
    if not (isinstance(value, Mapping) and "score" in value):
        return False
    return isinstance(value.get("key"), str) or value.keys() <= fields


def _to_score(value: Any) -> float | bool:
    if getattr(value, "shape", None) == () and hasattr(value, "item"):  # As from NumPy.
        value = value.item()
    if isinstance(value, bool):
        return value
    if isinstance(value, numbers.Real | Decimal) and math.isfinite(value):
        return float(value)
    raise UsageError(
        f"{preview(value)} is no score. Return a finite number, a boolean, or a dict of them by "
        "name. An empty dict gives no score."
    )
