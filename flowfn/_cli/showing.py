"""Runs and steps, as lines of text and as JSON. It is all made from stored previews."""

from __future__ import annotations

import json
import os
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any

from flowfn._cli.database import SHORT_ID, schema_of
from flowfn._cli.terminal import STYLES, Line, Piece, status
from flowfn._codec.preview import clip
from flowfn._drawing.folds import Part
from flowfn._drawing.runs import RunGraph
from flowfn._model.outcome import Outcome, to_datetime
from flowfn._model.records import Wait
from flowfn._model.reports import Doubt
from flowfn._runs.answers import names_of

_LONGEST_RESULT = 60
_LONGEST_SCHEMA = 200
_KINDS = {
    "boolean": "yes or no",
    "integer": "a whole number",
    "number": "a number",
    "string": "text",
    "null": "null",
}


def local_time(time: datetime) -> str:
    return f"{time.astimezone():%Y-%m-%d %H:%M:%S}"


def command(name: str, *words: str, options: Sequence[str] = (), db: str | None = None) -> str:
    """A command line to paste into a shell."""
    where = [] if db is None else ["--db", _without_password(db)]
    is_guarded = any(word.startswith("-") for word in words)
    rest = [*options, "--", *words] if is_guarded else [*words, *options]
    return " ".join(map(_quoted, ["flowfn", name, *where, *rest]))


def _quoted(word: str) -> str:
    """Quote a word. What a terminal must not be sent is spelled as bytes, inside $'...'."""
    if word.isprintable():
        return shlex.quote(word)
    spelled = (
        char
        if char.isprintable() and char not in "\\'!"
        else "".join(f"\\{byte:03o}" for byte in os.fsencode(char))
        for char in word
    )
    return f"$'{''.join(spelled)}'"


def _without_password(location: str) -> str:
    """Drop a URL's password, which libpq then takes from $PGPASSWORD or ~/.pgpass."""
    location = re.sub(r"^(postgres(?:ql)?://[^:@/]*):[^@/]*@", r"\1@", location)
    return re.sub(r"(?<=[?&])(?:ssl)?password=[^&]*&?", "", location)


def summary(outcome: Outcome[Any]) -> str:
    if outcome.status == "sleeping" and outcome.wake_at is not None:
        return f"until {local_time(outcome.wake_at)}"
    if outcome.wake_at is not None and (outcome.summary or "").startswith("delayed until"):
        return f"delayed until {local_time(outcome.wake_at)}"
    return outcome.summary or ""


def headline(outcome: Outcome[Any]) -> Line:
    detail = summary(outcome)
    joint = " " if outcome.status == "sleeping" else ": "
    return [f"Thread {outcome.thread_id} is ", status(outcome.status), detail and joint + detail]


def expected(schema: Any) -> str:
    """What fits a JSON Schema, in a few words."""
    if isinstance(schema, dict):
        if isinstance(schema.get("enum"), list):
            return " or ".join(x if isinstance(x, str) else json.dumps(x) for x in schema["enum"])
        if schema.keys() == {"anyOf"}:
            return " or ".join(map(expected, schema["anyOf"]))
        if schema.keys() == {"type"} and str(schema["type"]) in _KINDS:
            return _KINDS[schema["type"]]
        if schema.keys() == {"const"}:
            return json.dumps(schema["const"])
        if isinstance(fields := schema.get("properties"), dict):
            return "{" + ", ".join(f"{json.dumps(name)}: ..." for name in fields) + "}"
    return clip(json.dumps(schema, ensure_ascii=False), _LONGEST_SCHEMA)


def doubt_line(doubt: Doubt) -> Line:
    return [("Doubt", STYLES["doubts"]), f": {doubt}"]


def wait_lines(waits: Sequence[Wait]) -> Iterator[Line]:
    names = names_of(waits)
    if children := [wait for wait in waits if wait.kind == "child"]:
        what = children[0].preview if len(children) == 1 else f"{len(children):,} children"
        yield [("Waits", STYLES["waiting"]), f" for {what}"]
    for wait in waits:
        if wait.kind == "child":
            continue
        if wait.kind == "limit":
            yield [("Waits", STYLES["waiting"]), f" for {wait.preview}"]
            continue
        until = None if wait.deadline is None else local_time(to_datetime(wait.deadline))
        if wait.kind == "sleep":
            yield [("Sleeps", STYLES["sleeping"]), f" until {until}"]
            continue
        if wait.kind == "receive":
            yield [("Waits", STYLES["waiting"]), f" for {wait.preview}"]
        else:
            by_id = wait.id[:SHORT_ID] + (f" ({wait.key})" if wait.key else "")
            yield [("Question", STYLES["waiting"]), f" {names.get(wait.id, by_id)}: {wait.preview}"]
        if wait.schema is not None:
            yield [f"  takes {expected(schema_of(wait))}"]
        if until is not None:
            yield [f"  times out at {until}"]


def tree_lines(graph: RunGraph) -> Iterator[Line]:
    is_unicode = (sys.stdout.encoding or "").lower().startswith("utf")
    tee, corner, bar = ("├─ ", "└─ ", "│  ") if is_unicode else ("|- ", "`- ", "|  ")
    stack = [(graph._tree, "", "")]
    while stack:
        part, guide, below = stack.pop()
        yield [(guide, "dim"), *_part_pieces(graph, part)]
        for place, inner in enumerate(reversed(part.parts)):
            own, under = (tee, bar) if place else (corner, "   ")
            stack.append((inner, below + own, below + under))


def _part_pieces(graph: RunGraph, part: Part) -> Iterator[Piece]:
    if part.kind != "step":
        yield graph._label(part), STYLES[graph.status] if part.kind == "run" else ""
        return
    step = part.steps[0]
    yield graph._label(part), "" if step.status == "done" else STYLES[step.status]
    if step.status == "done" and step.result not in (None, "None"):
        yield f" -> {clip(step.result or '', _LONGEST_RESULT)}"
    yield f"  ({step.id[:SHORT_ID]})", "dim"
