"""The open questions of all runs, with only what orders and filters them."""

from __future__ import annotations

import json
from functools import cache
from math import inf
from typing import NamedTuple

from flowfn._model.records import IN_EVALUATION
from flowfn._savers.schema import flow_from
from flowfn._savers.tables import Tables

_OPEN = """
SELECT r.id, w.id, r.thread, r.flow, r.format, r.labels, w.deadline, r.deadline,
    coalesce(w.asked_at, r.updated), w.began
FROM flowfn_waits AS w CROSS JOIN flowfn_runs AS r
WHERE w.kind = 'interrupt' AND w.state = 'open' AND r.id = w.run AND r.is_current = 1
"""


class OpenQuestion(NamedTuple):
    deadline: float
    """Its own or its run's, whichever is sooner. It is infinite if there is none."""
    asked_at: float
    began: int
    run: int
    id: str
    thread: str
    flow: str
    labels: dict[str, str]


async def open_questions(tables: Tables, now: float) -> list[OpenQuestion]:
    """Those of real runs that can be answered: the soonest deadline first, and then the oldest."""

    @cache
    def read_labels(lines: str) -> dict[str, str]:
        return dict(json.loads(line) for line in lines.split("\n") if line)

    found = []
    for run, id, thread, flow, format, labels, own, runs, at, began in await tables.rows(_OPEN):
        name = flow_from(flow, format)
        if (deadline := sooner(own, runs)) > now and not name.endswith(IN_EVALUATION):
            about = thread, name, read_labels(labels)
            found.append(OpenQuestion(deadline, at, began, run, id, *about))
    return sorted(found)


def sooner(one: float | None, other: float | None) -> float:
    return min(inf if one is None else one, inf if other is None else other)
