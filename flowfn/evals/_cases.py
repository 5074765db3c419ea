"""Cases from a list, a JSON Lines file or a CSV file. All are checked before any is run."""

from __future__ import annotations

import io
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

from flowfn._api.flow import AnyFlow
from flowfn._api.parameters import Misfit
from flowfn._codec.preview import preview
from flowfn._model.errors import UsageError
from flowfn.evals._cells import BadCell, strict_json
from flowfn.evals._columns import Column, columns_of
from flowfn.evals._csv import read_table
from flowfn.evals._results import ABSENT, Case
from flowfn.evals._takes import Takes, convert

CasesLike = Iterable[Case | Mapping[str, Any]] | str | os.PathLike[str]

MOST_CASES = 100_000
MOST_BYTES = 64 * 2**20
_TABLES, _JSON_LINES = (".csv", ".tsv", ".txt"), (".jsonl", ".ndjson")

_Layout = Callable[[tuple[str, ...]], list[Column]]


def to_cases(source: CasesLike, flow: AnyFlow) -> list[Case]:
    """The cases, each with an id of its own and with inputs that the flow can take."""
    takes = Takes(flow)
    if isinstance(source, str | os.PathLike):
        origin, place = os.fspath(source), f"{os.fspath(source)}, line"
        found = _from_file(Path(source).expanduser(), takes, place)
    else:
        origin, place = "cases=", "Case"
        found = _from_list(source, takes, place)
    cases: dict[str, Case] = {}
    numbers: dict[str, int] = {}
    for position, (number, case) in enumerate(found, 1):
        with _at(place, number):
            id = _checked_id(position if case.id is None else case.id)
            if id in cases:
                raise Misfit(f"The id {id!r} is also that of {place} {numbers[id]}. Change one.")
            if not isinstance(case.metadata, Mapping):
                raise Misfit(f"`metadata` must be a dict, not {preview(case.metadata, 60)}.")
            takes.arguments(case.inputs)
        cases[id], numbers[id] = replace(case, id=id), number
    if not cases:
        raise UsageError(f"{origin} has no cases, so there is nothing to evaluate.")
    return list(cases.values())


@contextmanager
def _at(place: str, number: int = 0) -> Iterator[None]:
    try:
        yield
    except Misfit as misfit:
        raise UsageError(f"{place} {number}: {misfit}") from None
    except BadCell as bad:
        raise UsageError("{} {}: {}".format(place, *bad.args)) from None


def _checked_id(id: Any) -> str:
    if isinstance(id, bool | float | list | dict) or not (text := str(id)).strip():
        raise Misfit(f"An id is text or a whole number, not {preview(id, 60)}.")
    return text


def _from_list(source: Any, takes: Takes, place: str) -> Iterator[tuple[int, Case]]:
    if isinstance(source, Mapping | bytes) or not isinstance(source, Iterable):
        raise UsageError(f"cases= takes a list of cases or a file's path, not {preview(source)}.")
    layout = _layouts(takes)
    for number, item in _counted(enumerate(source, 1), place):
        with _at(place, number):
            case = item if isinstance(item, Case) else _from_dict(item, layout)
        yield number, case


def _counted(items: Iterable[tuple[int, Any]], place: str) -> list[tuple[int, Any]]:
    if len(found := list(islice(items, MOST_CASES + 1))) > MOST_CASES:
        raise UsageError(
            f"{place} {found[-1][0]}: There are more than {MOST_CASES:,} cases. Split them."
        )
    return found


def _from_file(path: Path, takes: Takes, place: str) -> Iterator[tuple[int, Case]]:
    if (suffix := path.suffix.lower()) not in _TABLES + _JSON_LINES:
        raise UsageError(
            f"Cases are read from a .csv, .tsv or .jsonl file, and {str(path)!r} is none. Save a "
            "sheet as CSV UTF-8, and JSON with one object on each line."
        )
    text = _text_of(path, place)
    if suffix in _TABLES:
        with _at(place):
            columns, rows = read_table(text, takes, MOST_CASES)
        read: Callable[[Any], Case] = partial(_from_row, columns)
    else:
        lines = enumerate(io.StringIO(text, newline=None), 1)
        rows = _counted((each for each in lines if not each[1].isspace()), place)
        read = partial(_from_line, _layouts(takes))
    for line, row in rows:
        with _at(place, line):
            case = read(row)
            inputs, expected = takes.converted(case.inputs), case.expected
        if expected is not ABSENT:
            with suppress(Misfit):  # It need not be a whole output.
                expected = convert(expected, takes.returns, "expected")
        yield line, replace(case, inputs=inputs, expected=expected)


def _text_of(path: Path, place: str) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
        if len(data) > MOST_BYTES:
            raise UsageError(f"{str(path)!r} is larger than {MOST_BYTES >> 20} MiB. Split it.")
        if b"\0" in data[:4]:  # It is UTF-16, which without its mark may pass for UTF-8.
            raise UnicodeDecodeError("utf-8", data, 0, 1, "NUL")
        return data.decode("utf-8-sig")
    except OSError as error:
        raise UsageError(f"The file {str(path)!r} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(
            f"{place} {line}: The text is not UTF-8. Save it as UTF-8, which in Excel is CSV UTF-8."
        ) from None


def _layouts(takes: Takes) -> _Layout:
    return lru_cache(lambda keys: columns_of(keys, takes))


def _from_line(layout: _Layout, text: str) -> Case:
    try:
        row = strict_json(text.rstrip("\n"))
    except ValueError as error:
        problem = str(error).replace("line 1 ", "")
        raise Misfit(f"It is not valid JSON: {problem}. Put one object on each line.") from None
    return _from_dict(row, layout)


def _from_dict(row: Any, layout: _Layout) -> Case:
    if not (isinstance(row, Mapping) and all(isinstance(key, str) for key in row)):
        raise Misfit(
            f'{preview(row, 60)} is no case. Write it as {{"inputs": ..., "expected": ...}}.'
        )
    return _from_row(layout(tuple(row)), list(row.values()))


def _from_row(columns: Sequence[Column], values: Sequence[Any]) -> Case:
    parts: dict[str, dict[str, Any]] = {"input": {}, "note": {}, "own": {}}
    for column, value in zip(columns, values, strict=True):
        if value is not ABSENT:
            parts.get(column.role, parts["own"])[column.name] = value
    own = parts["own"]
    metadata = own.pop("metadata", None) or {}
    if isinstance(metadata, Mapping):
        metadata = {**metadata, **parts["note"]}
    return Case(**{"inputs": parts["input"], **own, "metadata": metadata})
