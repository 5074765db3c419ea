"""Which columns are sealed, and where a statement writes and reads them.

In the tables below, every column of text or bytes is sealed unless it is listed as readable. So a
new column is covered without a word here, and SQL that looks inside a sealed one is refused.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import NamedTuple

from flowfn._savers.schema import Column, columns


class Table(NamedTuple):
    key: str
    """The columns that tell its rows apart."""
    readable: str = ""
    """The columns that queries go by. The manual lists what they give away."""


TABLES = {
    "flowfn_runs": Table(
        "id", "uid thread flow status labels token holder module scratch spawned_by"
    ),
    "flowfn_journal": Table("place", "step scope name"),
    "flowfn_results": Table("run"),
    "flowfn_waits": Table("run id", "id step kind key state"),
    "flowfn_chunks": Table("run last"),
    "flowfn_messages": Table("id", "thread topic name"),
    "flowfn_items": Table("id", "namespace key"),
    "flowfn_cache": Table("namespace key", "namespace key"),
}

NEVER_NULL = "summary"
"""Even its NULL is sealed. Each change of a run's state sets it, so none is made without a key."""


@cache
def sealed_columns(table: str) -> list[Column]:
    readable = TABLES[table].readable.split()
    return [c for c in columns(table) if c.type in ("{text}", "{blob}") and c.name not in readable]


Places = list[tuple[int, bytes]]
"""Positions, each with the name of its column."""


class Plan(NamedTuple):
    """Which of a statement's parameters to seal, and which cells of its rows to open."""

    parameters: Places
    cells: Places


_LITERAL = re.compile(r"'[^']*'")
_INSERT = re.compile(r"INSERT INTO (\w+) (?:\(([^)]*)\) )?(?:SELECT \* FROM \()?VALUES ")
_ASSIGNMENT = re.compile(r"(?:\bSET|,) (\w+) = (\?|NULL|excluded\.\1)(?=,| WHERE| RETURNING|\s*$)")
_OUTPUT = re.compile(r"^\s*SELECT |\bRETURNING ")
_FROM_OUTSIDE = re.compile(r"\blength\([\w.]+\)|\b\w+ IS (?:NOT )?NULL")
_PARAMETER = re.compile(r"\?(::.*)?")


@lru_cache(maxsize=1024)
def plan_of(sql: str) -> Plan:
    """Find each use of a sealed column. What is found is blanked, and nothing may be left."""
    text = _LITERAL.sub("''", sql)
    tables = TABLES.keys() & re.findall(r"\w+", text)
    sealed = {column.name for table in tables for column in sealed_columns(table)}
    plan, left = Plan([], []), list(text)

    def blank(start: int, end: int) -> None:
        left[start:end] = " " * (end - start)

    def write(name: str, start: int, value: str) -> None:
        if _PARAMETER.fullmatch(value):
            plan.parameters.append((text.count("?", 0, start), name.encode()))
        elif value not in ("NULL", f"excluded.{name}"):
            raise _unfit(sql, name)

    if insert := _INSERT.search(text):
        table, listed = insert.groups()
        names = listed.split(", ") if listed else [column.name for column in columns(table)]
        blank(*insert.span())
        for row in _rows(text, insert.end()):
            for name, (start, value) in zip(names, row, strict=False):
                if name in sealed:
                    write(name, start, value)
    elif sealed and re.search(r"INSERT INTO \w+ SELECT", text):
        raise _unfit(sql, "*")
    for found in _ASSIGNMENT.finditer(text):
        if found[1] in sealed:
            write(found[1], found.start(2), found[2])
            blank(*found.span())
    if output := _OUTPUT.search(text):
        for index, (start, item) in enumerate(_items(text, output.end())):
            name = re.sub(r"^\w+\.", "", item)
            if name in sealed:
                plan.cells.append((index, name.encode()))
                blank(start, start + len(item))
            elif sealed and name == "*":
                raise _unfit(sql, name)
    rest = _FROM_OUTSIDE.sub(lambda use: use[0] * (NEVER_NULL in use[0]), "".join(left))
    for name in sealed.intersection(re.findall(r"\w+", rest)):
        raise _unfit(sql, name)
    return plan


def _unfit(sql: str, column: str) -> AssertionError:
    return AssertionError(
        f"This statement cannot work under encrypt=, where `{column}` is sealed: {sql}. Write or "
        f"select the column whole and by name, or list it as readable in {__name__}."
    )


def _items(text: str, start: int) -> Iterator[tuple[int, str]]:
    """A list's items, each with its start, up to the bracket or the FROM that ends the list."""
    depth = 0
    for mark in re.compile(r"[()]|, | FROM |$").finditer(text, start):
        if not depth and mark[0] != "(":
            yield start, text[start : mark.start()]
            if mark[0] != ", ":
                return
            start = mark.end()
        depth += (mark[0] == "(") - (mark[0] == ")")


def _rows(text: str, start: int) -> Iterator[list[tuple[int, str]]]:
    """The rows after VALUES."""
    while text.startswith("(", start):
        row = list(_items(text, start + 1))
        yield row
        last_start, last = row[-1]
        start = last_start + len(last) + len("), ")
