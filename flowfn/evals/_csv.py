"""Cases in a CSV file, as people and spreadsheets save it."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from flowfn._api.parameters import Misfit
from flowfn.evals._cells import BadCell, Cell, decimal_marks, read_column
from flowfn.evals._columns import Column, columns_of, count_known, known_names
from flowfn.evals._results import ABSENT
from flowfn.evals._takes import Takes, bare_shape

_DELIMITERS = ",;\t|"
_ROWS_WITH_HEADER = 30
_MOST_COLUMNS = 1000


class _Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


def read_table(
    text: str, takes: Takes, most_rows: int
) -> tuple[list[Column], list[tuple[int, Sequence[Any]]]]:
    """The columns, and each row's line and values. It raises `BadCell`."""
    delimiters = _DELIMITERS
    if declared := re.match(r'(?i)"?sep=(.)"?[,;\t]*(?=[\r\n])', text):
        delimiters, text = declared[1], text[declared.end() :]
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # A cell may hold a document.
    delimiter, header = _find_header(text, delimiters, takes)
    # Files that were joined repeat their header. One cell alone may be a value, though.
    repeated = header.cells if header.filled > 1 else None
    rows = (x for x in _rows(text, delimiter) if x.line > header.line and x.cells != repeated)
    body = list(islice(rows, most_rows + 1))
    if len(body) > most_rows:
        raise BadCell(body[-1].line, f"There are more than {most_rows:,} cases. Split the file.")
    places = [place for place, head in enumerate(header.cells) if head]
    try:
        columns = columns_of([header.cells[place] for place in places], takes)
    except Misfit as misfit:
        raise BadCell(header.line, f"{misfit} This line was taken for the header.") from None
    for row in body:
        _check_width(row, header, delimiter)
    cells = [[Cell(row.line, row.cells[place]) for row in body] for place in places]
    if takes.is_state and any(each[:2] == ("input", "messages") for each in columns):
        columns = list(map(_in_conversation, columns, cells))
    numeric = (x for x, c in zip(cells, columns, strict=True) if _may_be_numeric(c))
    marks = decimal_marks((cell.text for column in numeric for cell in column), delimiter)
    values = [_values(*each, marks) for each in zip(columns, cells, strict=True)]
    return columns, list(zip((row.line for row in body), zip(*values, strict=True), strict=True))


def _rows(text: str, delimiter: str) -> Iterator[_Row]:
    """The rows that are not empty, each with the line that it begins on."""
    lines = io.StringIO(text, newline=None)
    reader, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True), 1
    try:
        for cells in reader:
            if len(cells) > _MOST_COLUMNS:
                raise BadCell(line, f"There are more than {_MOST_COLUMNS:,} columns.")
            if any(cells := list(map(_cleaned, cells))):
                yield _Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        advice = 'Close each quote, and write a quote inside quotes as "".'
        raise BadCell(line, f"The row is not valid CSV ({error}). {advice}") from None


def _cleaned(cell: str) -> str:
    cell = cell.strip()
    # ="007" is how an export keeps a spreadsheet from making a number of it.
    return cell[2:-1] if re.fullmatch(r'="[^"]*"', cell) else cell


def _find_header(text: str, delimiters: str, takes: Takes) -> tuple[str, _Row]:
    """The row that has the most known names, and else the first that is as wide as the rest."""
    known, found, errors = known_names(takes), [], []
    for delimiter in delimiters:
        rows: list[_Row] = []
        try:
            rows.extend(islice(_rows(text, delimiter), _ROWS_WITH_HEADER))
        except BadCell as error:
            errors.append(error)
        for index, row in enumerate(rows):
            alike = sum(len(each.cells) == len(row.cells) for each in rows[index:])
            rank = count_known(row.cells, known), alike * (row.filled > 1), -row.line
            found.append((rank, delimiter, row, rows[:index]))
    if not found:
        raise errors[0] if errors else BadCell(1, "The file has no header and no cases.")
    (names, *_), delimiter, header, above = max(found, key=lambda each: each[0])
    # One known name may be a cell's text, and the rows above it must not be lost.
    if names < 2 and (rivals := [row for row in above if row.filled >= max(header.filled, 2)]):
        problem = f"This line or line {header.line} may be the header. Remove what is above it."
        raise BadCell(rivals[0].line, problem)
    return delimiter, header


def _check_width(row: _Row, header: _Row, delimiter: str) -> None:
    heads = header.cells
    if any(row.cells[len(heads) :]) or any(heads[len(row.cells) :]):
        raise BadCell(
            row.line,
            f"The header has {len(heads)} cells, and this row has {len(row.cells)}. Give each "
            f"column a cell, and put quotes around one that has {delimiter!r} in it.",
        )
    # A first column with no name is the index of a data frame.
    for place, (head, text) in enumerate(zip(heads[1:], row.cells[1:], strict=False), 2):
        if text and not head:
            raise BadCell(row.line, f"Column {place} has a value, but no name in the header.")


def _in_conversation(column: Column, cells: Sequence[Cell]) -> Column:
    """What is said to an agent, and what it should say, is text even if it is 4 or true."""
    is_said = column.role == "expected" or column[:2] == ("input", "messages")
    return column._replace(hint=str) if is_said and not _is_json(cells) else column


def _is_json(cells: Sequence[Cell]) -> bool:
    return all(cell.text[0] in "[{" for cell in cells if cell.text)


def _may_be_numeric(column: Column) -> bool:
    return column.role != "note" and bare_shape(column.hint)[0].cls is not str


def _values(column: Column, cells: Sequence[Cell], marks: str) -> list[Any]:
    filled = [cell for cell in cells if cell.text]
    shape, may_be_none = bare_shape(hint := column.hint)
    if column.role == "expected" and shape.sort not in ("scalar", "format", "literal"):
        hint = Any  # It may be a part of the output, or what a judge should look for.
    elif column.role == "inputs" and _is_json(filled) and shape.cls is not str:
        hint = Any  # It may hold the arguments by name, which are converted later.
    read: list[Any] = [cell.text for cell in filled]
    if column.role != "note":
        read = read_column(column.name, filled, hint, marks)
    else:
        with suppress(BadCell):  # A remark is no reason to refuse a file.
            read = read_column(column.name, filled, hint, marks)
    values = iter(read)

    def empty(cell: Cell) -> Any:
        if not column.required:
            return ABSENT
        if may_be_none:
            return None
        if shape.cls is str or (shape.sort == "any" and all(type(x) is str for x in read[:1])):
            return ""
        raise BadCell(cell.line, f"`{column.name}` is empty, and the flow has no default for it.")

    return [next(values) if cell.text else empty(cell) for cell in cells]
