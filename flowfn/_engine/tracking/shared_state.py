"""Globals and class attributes that a task changes. Replay does not put those back."""

from __future__ import annotations

import dis
import functools
import types
from collections import deque
from typing import Any

from flowfn._codec.classes import per_class
from flowfn._codec.identity.table import ignored_in
from flowfn._engine.step import Step
from flowfn._engine.tracking import blame, messages

_CONTAINERS = (list, dict, set, deque)
_EDITS = {"append", "appendleft", "extend", "insert", "add", "update", "pop", "popleft", "remove"}


class Watch:
    """What one call of a task does to these globals."""

    def __init__(self, namespace: dict[str, Any], names: list[str]) -> None:
        self._namespace = namespace
        self._before = {name: self._look(name) for name in names}

    def _look(self, name: str) -> tuple[object, int]:
        held = self._namespace.get(name)
        return held, len(held) if isinstance(held, _CONTAINERS) else 0

    def review(self, step: Step) -> None:
        for name, (was, size) in self._before.items():
            held, now = self._look(name)
            if held is not was or now != size:
                step.doubt(f"changes global {name}", messages.changed_global(name))


def shared(task: types.FunctionType, caller: Any) -> list[str]:
    """The globals that the task's code may change, and that the caller or its helpers read."""
    if not (written := _uses(task.__code__)[0]):
        return []
    read: set[str] = set()
    start = blame.function_of(caller)
    found = [] if start is None else [start]
    for function in found:
        writes, reads = _uses(function.__code__)
        if function.__globals__ is task.__globals__:
            read |= reads - writes
        # Tasks are left out, since they may share a client that is made when first needed.
        for held in map(function.__globals__.get, sorted(reads)):
            if not isinstance(held, types.FunctionType) or held is task or held in found:
                continue
            if held.__globals__ is task.__globals__:
                found.append(held)
    return sorted(written & read)


@functools.lru_cache(maxsize=256)
def _uses(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals that this code may change, and those that it loads."""
    writes, reads = set(), set()
    instructions = list(dis.get_instructions(code))
    line_starts = dict(dis.findlinestarts(code))
    on_line: list[str] = []
    for at, each in enumerate(instructions):
        if each.offset in line_starts:
            on_line = []
        if each.opname == "STORE_GLOBAL":
            writes.add(each.argval)
        elif each.opname == "STORE_SUBSCR":
            writes.update(on_line)
        elif each.opname == "LOAD_GLOBAL":
            reads.add(each.argval)
            on_line.append(each.argval)
            following = instructions[at + 1]
            if following.opname in ("LOAD_ATTR", "LOAD_METHOD") and following.argval in _EDITS:
                writes.add(each.argval)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            writes |= _uses(inner)[0]
            reads |= _uses(inner)[1]
    return frozenset(writes), frozenset(reads)


def look_at_class(owner: object) -> dict[str, Any]:
    """The numbers in a class, or in an object's class, and the lengths of its containers."""
    cls = owner if isinstance(owner, type) else type(owner)
    names = (name for name in _class_attributes(cls) if name not in ignored_in(cls))
    return {name: _mark(getattr(cls, name, None)) for name in names}


def _mark(value: object) -> object:
    return (id(value), len(value)) if isinstance(value, _CONTAINERS) else repr(value)


@per_class
def _class_attributes(cls: type) -> list[str]:
    """The bases from other modules are left out, as libraries keep caches in theirs."""
    return [
        name
        for base in cls.__mro__
        if base.__module__ == cls.__module__
        for name, value in vars(base).copy().items()  # Pickling, on any thread, adds to it.
        if issubclass(type(value), (*_CONTAINERS, int, float)) and not name.endswith("_")
    ]
