"""The globals that a task changes and its caller reads. Replay does not put those back."""

from __future__ import annotations

import dis
import functools
import types
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from flowfn._engine.tracking import blame, messages

if TYPE_CHECKING:
    from flowfn._engine.step import Step

_CONTAINERS = (list, dict, set, deque)
_CHANGING = {
    "append",
    "appendleft",
    "extend",
    "insert",
    "add",
    "update",
    "pop",
    "popleft",
    "remove",
}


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
                message = f"{step.about()}: {messages.changed_global(name)}"
                step.scope.attempt.doubt(f"changes global {name}", message, step.user_site())


def shared(task: types.FunctionType, caller: Any) -> list[str]:
    """The globals that the task's code may change, and that the caller or its helpers read."""
    if not (written := _uses(task.__code__)[0]):
        return []
    read: set[str] = set()
    for function in _with_helpers(blame.function_of(caller), task):
        if function.__globals__ is task.__globals__:
            writes, reads = _uses(function.__code__)
            read |= reads - writes
    return sorted(written & read)


def _with_helpers(
    start: types.FunctionType | None, task: types.FunctionType
) -> Iterator[types.FunctionType]:
    """Tasks are left out, since they may share a client that is made when first needed."""
    found = [] if start is None else [start]
    for function in found:
        yield function
        for name in sorted(_uses(function.__code__)[1]):
            held = function.__globals__.get(name)
            if not isinstance(held, types.FunctionType) or held is task or held in found:
                continue
            if held.__globals__ is task.__globals__:
                found.append(held)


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
            if following.opname in ("LOAD_ATTR", "LOAD_METHOD") and following.argval in _CHANGING:
                writes.add(each.argval)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            writes |= _uses(inner)[0]
            reads |= _uses(inner)[1]
    return frozenset(writes), frozenset(reads)
