"""The pages of evaluations: their list, one of them, and two side by side."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.responses import Response

from flowfn.evals import _tables
from flowfn.evals._results import ABSENT
from flowfn.evals._statistics import average, is_close
from flowfn.ui import _evaluations, _finding
from flowfn.ui._problems import Problem
from flowfn.ui._visit import Visit, get

_PER_PAGE, _LONGEST_IN_LIST = 50, 240


async def _list(visit: Visit) -> Response:
    flow, before = visit.query.get("flow") or None, _finding.to_cursor(visit.query.get("before"))
    found = await _evaluations.find(visit, flow, before)
    return _render(visit, "evaluations.html", found=found, flow=flow, is_first=before is None)


async def _show(visit: Visit) -> Response:
    run, about, contents = await _evaluations.load(visit, visit.query.get("id", ""))
    results = await run_in_threadpool(_evaluations.ranked, contents, _lower_is_better(visit))
    fellows = (await _evaluations.find(visit, about.flow)).evaluations
    return _render(
        visit,
        "evaluation.html",
        **_page_of(visit, results, attrgetter("status")),
        run=run,
        evaluation=about,
        means=await run_in_threadpool(getattr, contents, "means"),
        raised=Counter(name for result in results for name in result.score_errors),
        is_repeated=any(result.repetition for result in results),
        others=[each for each in fellows if each.id != about.id],
    )


async def _compare(visit: Visit) -> Response:
    ids = list(dict.fromkeys(visit.query.getlist("id")))
    if len(ids) != 2:
        notice = f"Choose two evaluations to compare. You chose {len(ids)}."
        return visit.redirect(visit.url("/evaluations"), notice, "warn")
    both = [await _evaluations.load(visit, id) for id in ids]
    before, after = sorted(both, key=lambda x: x.run.id, reverse=bool(visit.query.get("swap")))
    comparison = await run_in_threadpool(
        _evaluations.compared, before.contents, after.contents, _lower_is_better(visit)
    )
    paired = {
        name: [pair.scores[name] for pair in comparison.pairs if name in pair.scores]
        for name in comparison.differences
    }
    return _render(
        visit,
        "evaluations_compared.html",
        **_page_of(visit, comparison.pairs, attrgetter("verdict")),
        before=before.about,
        after=after.about,
        comparison=comparison,
        sides={name: list(map(average, zip(*x, strict=True))) for name, x in paired.items()},
    )


def _lower_is_better(visit: Visit) -> frozenset[str]:
    return frozenset(visit.query.getlist("lower"))


def _page_of(visit: Visit, cases: Sequence[Any], kind_of: Callable[[Any], str]) -> dict[str, Any]:
    """The results or pairs that the address chooses, by `case`, `q`, `only` and `skip`."""
    text, only = visit.query.get("q", "").strip().casefold(), visit.query.get("only") or None
    if id := visit.query.get("case"):
        if not (cases := [each for each in cases if each.id == id]):
            raise Problem(404, f"There is no case {id!r} here.", title="No such case")
    elif text:
        cases = [each for each in cases if text in each.id.casefold()]
    chosen = [each for each in cases if kind_of(each) == only] if only else cases
    skip = visit.number("skip")
    return {
        "cases": chosen[skip : skip + _PER_PAGE],
        "counts": Counter(map(kind_of, cases)),
        "only": only,
        "chosen": len(chosen),
        "skip": skip,
        "back": max(min(skip, len(chosen)) - _PER_PAGE, 0) if skip else None,
        "onward": skip + _PER_PAGE if skip + _PER_PAGE < len(chosen) else None,
    }


def _render(visit: Visit, template: str, **context: Any) -> Response:
    query = {name: visit.query.getlist(name) for name in visit.query}
    is_one_case = bool(visit.query.get("case"))

    def this_page(**changes: Any) -> str:
        """This page's address with these changes, from the first case on unless they say."""
        return visit.url(visit.path, **{**query, "skip": None, **changes})

    def as_text(value: Any) -> str:
        """Text is in quotes, so that "7" is not taken for 7. Only a case's own page has it all."""
        if isinstance(value, str):
            text = f'"{value}"'
        else:
            text = json.dumps(value, ensure_ascii=False, indent=2 if is_one_case else None)
        return clipped(text)

    def clipped(text: str) -> str:
        is_whole = is_one_case or len(text) <= _LONGEST_IN_LIST
        return text if is_whole else f"{text[:_LONGEST_IN_LIST]}…"

    return visit.render(
        template,
        **context,
        query=query,
        this_page=this_page,
        is_one_case=is_one_case,
        as_text=as_text,
        clipped=clipped,
        absent=ABSENT,
        lower=_lower_is_better(visit),
        figure=_tables.number,
        interval=_tables.interval,
        is_close=is_close,
    )


ROUTES = [
    get("/evaluations", _list),
    get("/evaluation", _show),
    get("/evaluations/compare", _compare),
]
