"""The cells of a spreadsheet as values. A column is read as a whole, so it is read one way."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import date, datetime, time
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple, NoReturn

from flowfn._api.parameters import Misfit
from flowfn._codec.answers.json_values import FORMATS, plain
from flowfn._codec.preview import preview
from flowfn.evals._takes import bare_shape, convert

Reader = Callable[[str], Any]
"""It raises `ValueError` for a text that it cannot read."""

_TRUTHS = {
    **dict.fromkeys(("true", "yes", "y", "on", "1"), True),
    **dict.fromkeys(("false", "no", "n", "off", "0"), False),
}
_NUMBERS = {
    mark: re.compile(
        rf"[-+]?(?=\{mark}?\d)(?P<whole>\d*|[1-9]\d{{0,2}}(?P<gap>[{gap}'\u2019\s])\d{{3}}"
        rf"((?P=gap)\d{{3}})*)(\{mark}\d*)?([eE][-+]?\d{{1,3}})?"
    )
    for mark, gap in (".,", ",.")
}
_IDENTIFIER = re.compile(r"0\d.*|\+.*|\d{16,}|\d+[eE]\d+|.*\s.*|\d+(\.\d+){2,}")
_MONTHS = "january february march april may june july august september october november december"
_TIME = re.compile(r"(?i)(\d\d?):(\d\d)(?::(\d\d))? ?(?:([ap])m)?$")


class BadCell(Exception):
    """Its arguments are the cell's line, and what is wrong."""


class Cell(NamedTuple):
    line: int
    text: str


def read_column(name: str, cells: Sequence[Cell], hint: Any, marks: str) -> list[Any]:
    """Read cells that are not empty. `marks` are the decimal marks that the file may have."""
    (sort, cls, options), _ = bare_shape(hint)
    if sort == "any":
        return _guess(name, cells, marks)
    if cls is str:
        return [cell.text for cell in cells]
    if cls in (int, float, Decimal):
        return _numbers(name, cells, cls, marks)
    if cls in (date, datetime):
        readers = [partial(_moment, cls, is_day_first) for is_day_first in (True, False)]
        return _one_way(name, cells, readers, "a date", "Write it as in 2030-01-31.")
    if cls is bool:
        return _one_way(name, cells, [_truth], "yes or no")
    if sort == "literal":
        choices = ", ".join(repr(plain(option)) for option in options)
        return _one_way(name, cells, [partial(_choice, options)], f"one of {choices}")
    return [_by_schema(name, cell, hint) for cell in cells]


def decimal_marks(texts: Iterable[str], delimiter: str) -> str:
    """The decimal marks that a file may have, going by the numbers that can be read one way."""
    proven = {found for text in texts if len(found := _marks_of(text)) == 1}
    if delimiter == "," and "," in proven:  # There, "1,2" may as well be a list.
        return ".,"
    # Semicolons are what a spreadsheet writes where the comma is the decimal mark.
    return proven.pop() if len(proven) == 1 else ".," if proven or delimiter == ";" else ""


def _marks_of(text: str) -> str:
    return "".join(mark for mark, pattern in _NUMBERS.items() if pattern.fullmatch(text))


def _one_way(
    name: str, cells: Sequence[Cell], readers: Sequence[Reader], kind: str, advice: str = ""
) -> list[Any]:
    """Read the cells with the readers that can read them all, if those agree."""
    columns: dict[Reader, list[Any]] = {reader: [] for reader in readers}
    for line, text in cells:
        for reader in list(columns):
            try:
                columns[reader].append(reader(text))
            except (ValueError, ArithmeticError):
                del columns[reader]
        if not columns:
            above = " written like those above it" * any(_can_read(x, text) for x in readers)
            problem = f"`{name}` must be {kind}{above}, not {preview(text, 60)}. {advice}"
            raise BadCell(line, problem.rstrip())
    first, *others = columns.values()
    for other in others:
        for (line, text), one, another in zip(cells, first, other, strict=True):
            if one != another:
                raise BadCell(
                    line, f"`{name}` is {text!r}, which may be {one} or {another}. {advice}"
                )
    return first


def _can_read(reader: Reader, text: str) -> bool:
    with suppress(ValueError, ArithmeticError):
        reader(text)
        return True
    return False


def _numbers(name: str, cells: Sequence[Cell], cls: type | None, marks: str) -> list[Any]:
    if not marks:  # Nothing speaks against 1.234 being what it is in Python.
        doubtful = r"-?[1-9]\d{0,2}\.000" if cls is int else ".*,.*"
        marks = ".," if any(re.fullmatch(doubtful, cell.text) for cell in cells) else "."
    advice = "Use no unit or thousands mark."
    if cls is not int:
        advice += " Three decimals can look like thousands, so add a 0 to them."
    readers = [partial(_number, cls, mark) for mark in marks]
    return _one_way(name, cells, readers, "a whole number" if cls is int else "a number", advice)


def _number(cls: type | None, mark: str, text: str) -> Any:
    text = text.replace("\N{MINUS SIGN}", "-")
    if not (found := _NUMBERS[mark].fullmatch(text)):
        raise ValueError
    digits = (text.replace(found["gap"], "") if found["gap"] else text).replace(mark, ".")
    exact = Decimal(digits)
    if cls is int or (cls is None and digits.lstrip("-").isdigit()):
        # A spreadsheet shortens a long number to 1.23E+15, and its other digits are lost.
        if "e" in digits.lower() or exact != int(exact):
            raise ValueError
        return int(exact)
    if not math.isfinite(exact):
        raise ValueError
    return exact if cls is Decimal else float(exact)


def _moment(cls: type, is_day_first: bool, text: str) -> date:
    try:
        found: datetime = FORMATS["date-time"][1](text)
    except ValueError:
        clock = _TIME.search(text)
        day = _day(text[: clock.start()] if clock else text, is_day_first)
        found = datetime.combine(day, _time(clock) if clock else time())
    if cls is date and found.time() != time():
        raise ValueError
    return found.date() if cls is date else found


def _day(text: str, is_day_first: bool) -> date:
    text = re.sub(r"(?i)(?<=\d)(st|nd|rd|th)\b|^(mon|tue|wed|thu|fri|sat|sun)[a-z]*", "", text)
    parts = re.findall(r"[^\s,./-]+", text.lower())
    first, second, year = parts
    if len(first) == 4 and first.isdigit():
        year, month, day = parts
    elif first.isalpha():
        month, day = first, second
    elif second.isalpha() or "." in text or is_day_first:
        day, month = first, second
    else:
        month, day = first, second
    if len(year) != 4:
        raise ValueError
    if month.isalpha():
        (number,) = (n for n, name in enumerate(_MONTHS.split(), 1) if name.startswith(month))
        return date(int(year), number, int(day))
    return date(int(year), int(month), int(day))


def _time(clock: re.Match[str]) -> time:
    hour, minute, second = (int(part or 0) for part in clock.groups()[:3])
    if clock[4]:
        hour = hour % 12 + 12 * (clock[4].lower() == "p")
    return time(hour, minute, second)


def _truth(text: str) -> bool:
    if text.lower() not in _TRUTHS:
        raise ValueError
    return _TRUTHS[text.lower()]


def _choice(options: Sequence[Any], text: str) -> Any:
    exact = [option for option in options if str(plain(option)) == text]
    (found,) = exact or [
        option
        for option in options
        if text.lower() in (str(plain(option)).lower(), getattr(option, "name", "").lower())
    ]
    return found


def _by_schema(name: str, cell: Cell, hint: Any) -> Any:
    readings = [cell.text]
    if not _IDENTIFIER.fullmatch(cell.text) or cell.text[0] in "[{":
        with suppress(ValueError):
            readings.insert(0, strict_json(cell.text))
    misfits = []
    for reading in readings:
        try:
            return convert(reading, hint, name)
        except Misfit as misfit:
            misfits.append(misfit)
    raise BadCell(cell.line, str(misfits[0]))


def _guess(name: str, cells: Sequence[Cell], marks: str) -> list[Any]:
    """With no annotation, a column is text unless all of it is numbers, booleans or JSON."""
    texts = [cell.text for cell in cells]
    if all(_marks_of(text) and not _IDENTIFIER.fullmatch(text) for text in texts):
        return _numbers(name, cells, None, marks)
    if all(text.lower() in ("true", "false") for text in texts):
        return list(map(_truth, texts))
    if all(text[0] in "[{" for text in texts) and any(_can_read(strict_json, x) for x in texts):
        return _one_way(name, cells, [strict_json], "JSON, as other cells of its column are")
    return texts


def strict_json(text: str) -> Any:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is not a number in JSON")

    try:
        return json.loads(text, parse_constant=refuse)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
