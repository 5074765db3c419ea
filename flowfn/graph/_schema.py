"""The keys of a state, and how updates merge into it."""

from __future__ import annotations

import typing
from collections import abc
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import MappingProxyType
from typing import Annotated, Any, NamedTuple

from flowfn._codec.annotations import signature
from flowfn._codec.exceptions import succeeds
from flowfn._model.tracebacks import add_note
from flowfn.graph._copies import isolated
from flowfn.graph._errors import InvalidGraphError, InvalidUpdateError
from flowfn.graph._fields import (
    AliasPath,
    aliases_of,
    as_keywords,
    default_maker,
    fields_of,
    items_of,
)
from flowfn.graph._frontier import KEPT, START, NodeRecord, updates_in
from flowfn.graph._messages import add_messages, ids_from

Values = dict[str, Any]

WHOLE = "__root__"
"""The only key of a state that has no fields, such as a plain `dict` or a list."""
OVERWRITE = "__overwrite__"

_CONCRETE: dict[Any, type] = {
    **dict.fromkeys([abc.Sequence, abc.MutableSequence], list),
    **dict.fromkeys([abc.Set, abc.MutableSet], set),
    **dict.fromkeys([abc.Mapping, abc.MutableMapping], dict),
}


@dataclass(frozen=True)
class Overwrite:
    """As the value in an update, it replaces the key's value and bypasses its reducer."""

    value: Any


class _Countdown(NamedTuple):
    read: Callable[[int], Any]


RemainingSteps = Annotated[int, _Countdown(lambda remaining: remaining)]
"""The type of a key that tells nodes how many supersteps are left of the `recursion_limit`."""
IsLastStep = Annotated[bool, _Countdown(lambda remaining: remaining == 1)]
"""The type of a key that tells nodes whether the `recursion_limit` allows no more supersteps."""


class Key(NamedTuple):
    reducer: Callable[[Any, Any], Any] | None = None
    empty: Callable[[], Any] | None = None
    """Makes the value that the reducer starts from. Without it, the first update is that value."""
    default: Callable[[], Any] | None = None
    """Makes what the reducer starts from instead, if the key's class gives it a default."""


class Schema:
    """What one class sees of the state."""

    aliases: Mapping[str, list[AliasPath]] = MappingProxyType({})  # A stored one may have none.

    def __init__(self, kind: Any) -> None:
        self.kind = kind
        hints = fields_of(kind) or {WHOLE: kind}
        self.is_whole = WHOLE in hints
        self._is_dict = self.is_whole or issubclass(typing.get_origin(kind) or kind, dict)
        self.keys: dict[str, Key] = {}
        self._countdowns: dict[str, _Countdown] = {}
        for name, hint in hints.items():
            base, marks = split_hint(hint)
            if marks and isinstance(marks[-1], _Countdown):
                self._countdowns[name] = marks[-1]
            else:
                key = self.keys[name] = _key(name, base, marks)
                if key.reducer is not None and not self._is_dict:
                    self.keys[name] = key._replace(default=default_maker(kind, name, key.empty))
        self.aliases = {} if self._is_dict else aliases_of(kind)

    @property
    def is_dict(self) -> bool:
        return self._is_dict  # Stored graphs hold it under that name.

    def pick(self, values: Mapping[str, Any]) -> Values:
        return {name: values[name] for name in self.keys if name in values}

    def plain(self, values: Mapping[str, Any]) -> Any:
        """The state as a caller gets it."""
        return values.get(WHOLE) if self.is_whole else self.pick(values)

    def typed(self, plain: Any) -> Any:
        """The state as `version="v2"` gives it. One that is not yet whole stays a dict."""
        with suppress(Exception):
            return plain if self._is_dict else self.instance(plain)
        return plain

    def instance(self, values: Mapping[str, Any], remaining: int = 0) -> Any:
        """The state as a node gets it."""
        fields = self.plain(values)
        for name, countdown in self._countdowns.items():
            fields[name] = countdown.read(remaining)
        if self.aliases:
            fields = as_keywords(self.kind, self.aliases, fields)
        return fields if self._is_dict else self.kind(**fields)


def split_hint(hint: Any) -> tuple[Any, tuple[Any, ...]]:
    """A key's class, and what it is `Annotated` with."""
    marks: tuple[Any, ...] = ()
    while True:
        origin = typing.get_origin(hint)
        if origin is Annotated:
            marks = (*hint.__metadata__, *marks)
        elif getattr(origin, "_name", None) not in ("Required", "NotRequired", "ReadOnly"):
            return origin or hint, marks
        hint = typing.get_args(hint)[0]


def _key(name: str, base: Any, marks: tuple[Any, ...]) -> Key:
    if any(str(getattr(m, "__module__", "")).startswith("langgraph.channels") for m in marks):
        raise InvalidGraphError(
            f"The key {name!r} has one of LangGraph's channels. Annotate it with a reducer, or "
            "with the DeltaChannel of flowfn.graph. Pass what must not be stored as the context."
        )
    reducer = next((mark for mark in reversed(marks) if callable(mark)), None)
    if reducer is None:
        return Key()
    try:
        with suppress(ValueError):  # Some built-in functions have no signature.
            signature(reducer).bind(None, None)
    except TypeError:
        raise InvalidGraphError(
            f"The reducer of the key {name!r} must take two arguments: the value and the update."
        ) from None
    return Key(reducer, empty_maker(_CONCRETE.get(base, base)))


def empty_maker(kind: Any) -> Callable[[], Any] | None:
    """The class itself, if it can make the empty value that a reducer starts from."""
    return typing.cast(type, kind) if succeeds(kind) else None


class Keys(dict[str, Key]):
    """The keys of a graph's or an agent's state, and how updates are folded into it."""

    def include(self, schema: Schema) -> Schema:
        for name, key in schema.keys.items():
            known = self.setdefault(name, key)
            if key.reducer is not None and known.reducer is None:
                self[name] = key
            elif key.reducer is not None and not _is_same(key.reducer, known.reducer):
                raise InvalidGraphError(f"Two schemas give the key {name!r} different reducers.")
            elif key.default is not None and known.default is None:
                self[name] = known._replace(default=key.default)
        return schema

    def initial(self, saved: Mapping[str, Any] | None = None) -> Values:
        """The state that a run starts from: what was saved, and empty values for the rest.

        A key with a default is left out, until `START`'s record gives it that.
        """
        empty = {name: key.empty() for name, key in self.items() if key.empty and not key.default}
        return {**empty, **(saved or {})}

    def defaults(self, values: Values, input: Any = None) -> Values:
        """The defaults of the keys that have no value yet. They are recorded, as they may vary.

        An input that is an instance has had its defaults, so its fields are taken as they are.
        """
        whole = {} if isinstance(input, Mapping) else items_of(input) or {}
        found = {}
        for name, key in self.items():
            if key.default is None or name in values:
                continue
            if name not in whole:
                found[name] = key.default()
            elif getattr(key.reducer, "func", key.reducer) is not add_messages:
                found[name] = {OVERWRITE: whole[name]}
        return found

    def _begin(self, values: Values, defaults: Values, setters: dict[str, str]) -> None:
        """Give keys their recorded defaults. Where none was recorded, they start empty."""
        for name, value in isolated(defaults).items():
            if _is_overwrite(value):
                value, setters[name] = value[OVERWRITE], START
            values[name] = value
        for name, key in self.items():
            if key.default and key.empty and name not in values:
                values[name] = key.empty()

    def reduce(self, values: Values, name: str, value: Any) -> None:
        """Fold an update into one key. With no reducer or no value yet, it becomes the value."""
        key = self[name]
        if key.reducer is not None and name in values:
            value = key.reducer(values[name], value)
        elif key.reducer and key.default and key.empty:
            value = key.reducer(key.empty(), value)
        values[name] = value

    def merged(self, values: Values, written: Iterable[tuple[str, NodeRecord]]) -> Values:
        """The state after one superstep, given its nodes' names and records in their order."""
        values, setters = dict(values), dict[str, str]()
        for node, record in written:
            if "kept" in record:
                values[KEPT] = {**values.get(KEPT, {}), **record["kept"]}
            if "seed" in record:
                with ids_from(record["seed"]):
                    self._merge(values, node, record, setters)
            else:
                self._merge(values, node, record, setters)
        return values

    def preview(self, values: Values, written: Sequence[tuple[str, NodeRecord]]) -> Values:
        """The state with part of a superstep. Errors are left for when the whole is merged."""
        routed = [(node, record) for node, record in written if "unrouted" not in record]
        with suppress(Exception):
            return self.merged(isolated(values), isolated(routed)) if routed else values
        return values

    def _merge(
        self, values: Values, node: str, record: NodeRecord, setters: dict[str, str]
    ) -> None:
        """A superstep may set a key once, and that wins over the updates for its reducer."""
        if node == START:
            self._begin(values, record.get("defaults", {}), setters)
        for update in updates_in(record):
            for name, value in update.items():
                overwrites = type(value) is dict and _is_overwrite(value)
                if overwrites or name not in self or self[name].reducer is None:
                    if name in setters:
                        raise _conflict(name, setters[name], node)
                    values[name], setters[name] = value[OVERWRITE] if overwrites else value, node
                elif name not in setters:
                    try:
                        self.reduce(values, name, value)
                    except Exception as error:
                        of = "the state" if name == WHOLE else repr(name)
                        add_note(error, f"flowfn: in the reducer of {of}, after {node!r}.")
                        raise


def _is_overwrite(value: Any) -> bool:
    return type(value) is dict and len(value) == 1 and OVERWRITE in value


def _is_same(one: Any, other: Any) -> bool:
    """Each schema may spell out a lambda of its own."""
    return bool(one == other) or "<lambda>" in (getattr(f, "__name__", "") for f in (one, other))


def _conflict(key: str, first: str, second: str) -> InvalidUpdateError:
    if key == WHOLE:
        return InvalidUpdateError(
            f"{first!r} and {second!r} both set the state in one superstep, and it can take only "
            "one value. Let a reducer merge them, as in StateGraph(Annotated[list, operator.add])."
        )
    return InvalidUpdateError(
        f"{first!r} and {second!r} both set the key {key!r} in one superstep, and it can take only "
        f"one value. Let a reducer merge them, as in `{key}: Annotated[list, operator.add]`."
    )
