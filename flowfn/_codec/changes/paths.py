"""A path leads from the arguments to an object, in this process or in a later one.

It is a list of steps, each a kind's name, a way and a key. The way is "key" for the value under a
key, "value" for the value at a place, and "name" for the key at a place.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Container, Sequence
from typing import Any

from flowfn._codec.changes.holders import ATTRIBUTES, DICT, VARIABLE, Items, Keyed
from flowfn._codec.changes.kind import BY_NAME, Holder, MisfitError
from flowfn._codec.changes.table import holders_of, is_value, kinds_of
from flowfn._codec.classes import MISSING, name_of
from flowfn._codec.identity.table import ignored_in
from flowfn._codec.preview import preview

Step = Sequence[Any]


def step_to(kind: Holder, key: Any, place: int) -> Step:
    """The step to a value. A key is surer than a place, if every serializer can store it."""
    return [kind.name, "key", key] if _is_simple(key) else [kind.name, "value", place]


def _is_simple(key: Any) -> bool:
    return all(map(_is_simple, key)) if type(key) is tuple else type(key) in (str, int, bytes)


def follow(node: Any, step: Step) -> Any:
    name, way, key = step
    kind = BY_NAME[name]
    if kind not in kinds_of(node) or not isinstance(kind, Holder):
        raise MisfitError(f"is a {name_of(type(node))}, which it was not")
    try:
        if isinstance(kind, Items):
            return kind.item(node, key)
        if way == "key" and isinstance(kind, Keyed):
            found = kind.get(node, key)
        else:
            parts = kind.read([node])
            found = (parts.keys if way == "name" else parts.values)[key]
    except IndexError:
        found = MISSING
    if found is MISSING:
        raise MisfitError(f"lacks {preview(key)}" if way == "key" else f"has no item {key}")
    return found


def search(arguments: dict[str, Any], most: int, known: Container[Any]) -> dict[int, list[Step]]:
    """The paths to the objects among the `most` nearest values, by id. It skips the known ones."""
    found: dict[int, list[Step]] = {}
    unread: deque[tuple[Any, Holder, list[Step]]] = deque([(arguments, DICT, [])])
    while unread and most > 0:
        node, kind, path = unread.popleft()
        _, keys, values = kind.read([node])
        for place, value in enumerate(values[:most]):
            if not (is_value(value) or id(value) in found or value in known):
                step = step_to(kind, keys[place] if keys else MISSING, place)
                found[id(value)] = onward = [*path, step]
                unread += [(value, holder, onward) for holder in holders_of(value)]
        most -= len(values)
    return found


def show(path: Sequence[Step]) -> str:
    """As it would be written: `self.rows[3]`."""
    text = str(path[0][2])
    for name, way, key in path[1:]:
        if name == VARIABLE.name:
            continue
        if name == ATTRIBUTES.name:
            text += f".{key}"
        elif way == "key" or isinstance(BY_NAME[name], Items):
            text += f"[{preview(key, 40)}]"
        else:
            text += f"[<{'key' if way == 'name' else 'value'} {key}>]"
    return text


def is_ignored(arguments: dict[str, Any], path: Sequence[Step]) -> bool:
    """Whether it leads through an attribute that the user has said does not matter."""
    node: Any = arguments
    for step in path:
        if step[0] == ATTRIBUTES.name and step[2] in ignored_in(type(node)):
            return True
        try:
            node = follow(node, step)
        except MisfitError:
            break
    return False
