"""The JSON form of a report. It is strict JSON, and an absent value has no key."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import fields
from typing import Any, get_args

from flowfn._codec.answers.json_values import value_json
from flowfn._codec.answers.schema import conform
from flowfn._model.errors import InvalidAnswer, UsageError
from flowfn.evals._results import ABSENT, Difference, Kind, Report, Result, Status
from flowfn.evals._statistics import Mean

_VERSION = 1
_TEXT, _TEXT_OR_NULL = {"type": "string"}, {"type": ["string", "null"]}
_RESULT = {
    "type": "object",
    "required": ["id", "status"],
    "properties": {
        "id": _TEXT,
        "status": {"enum": list(get_args(Status))},
        "scores": {"type": "object", "additionalProperties": {"type": ["number", "boolean"]}},
        "score_errors": {"type": "object", "additionalProperties": _TEXT},
        "repetition": {"type": "integer"},
        "first_difference": {"type": ["object", "null"], "required": ["call"]},
        **dict.fromkeys(("error", "expected_error", "thread_id", "run_id"), _TEXT_OR_NULL),
    },
}
_REPORT = {
    "type": "object",
    "required": ["version", "kind", "flow", "results"],
    "properties": {
        "version": {"const": _VERSION},
        "kind": {"enum": list(get_args(Kind))},
        "flow": _TEXT,
        "name": _TEXT_OR_NULL,
        "results": {"type": "array", "items": _RESULT},
    },
}


def report_json(report: Report) -> dict[str, Any]:
    own = {each.name: getattr(report, each.name) for each in fields(report)}
    results = own.pop("results")
    return {
        "version": _VERSION,
        **value_json(own),
        "counts": report.counts,
        "means": means_json(report.means),
        "results": list(map(record_json, results)),
    }


def means_json(means: Mapping[str, Mean]) -> dict[str, Any]:
    return {name: record_json(mean) for name, mean in means.items()}


def record_json(record: Result | Difference | Mean) -> dict[str, Any]:
    return {
        each.name: record_json(value) if isinstance(value, Difference) else as_json(value)
        for each in fields(record)
        if (value := getattr(record, each.name)) is not ABSENT
    }


def as_json(value: Any) -> Any:
    return value if value is None or type(value) is str else value_json(value, hiding=True)


def load_report(given: Mapping[str, Any] | str | bytes) -> Report:
    """The counts and the means are not read, as they follow from the results."""
    try:
        data = json.loads(given) if isinstance(given, str | bytes) else given
        conform(data, _REPORT)
    except (ValueError, RecursionError) as error:
        problem = str(error)
        if isinstance(error, InvalidAnswer):
            problem = problem.replace("answer", "report", 1)
        raise UsageError(
            f"This is not a report that to_json() or --json gave: {problem}."
        ) from None
    found = _known(Report, data)
    found["results"] = list(map(_load_result, data["results"]))
    return Report(**found)


def _load_result(data: Mapping[str, Any]) -> Result:
    found = _known(Result, data)
    if difference := found.get("first_difference"):
        found["first_difference"] = Difference(**_known(Difference, difference))
    return Result(**found)


def _known(cls: type, data: Mapping[str, Any]) -> dict[str, Any]:
    return {each.name: data[each.name] for each in fields(cls) if each.name in data}
