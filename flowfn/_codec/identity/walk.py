"""The walk of storage format 2, which reads all of a value that tells it from another."""

from __future__ import annotations

import enum
import functools
import types
from collections.abc import Callable, Generator
from typing import Any, cast

from flowfn._codec.classes import (
    MISSING,
    Receiver,
    fields_of,
    has_named_fields,
    lineage,
    name_of,
    per_class,
)
from flowfn._codec.encoding import SCALARS, Steps, digest, each, joined, quick_hash, sized, text
from flowfn._codec.format1 import arrays, objects
from flowfn._codec.format1.columns import paired, unordered
from flowfn._codec.format1.fingerprint import Stack, Walk
from flowfn._codec.format1.kinds import BUILTINS, FROZEN, MUTABLE, OTHER, SEALED, Kind, kind_of
from flowfn._codec.identity.cycles import OWNER, Cycles, items_in_order, members_in_order
from flowfn._codec.identity.entries import Data, Entry, Ignoring, Row
from flowfn._codec.identity.parts import WHOLE, Parts, readable_parts, without_ignored
from flowfn._codec.identity.pins import Pins
from flowfn._codec.identity.table import entry_of
from flowfn._codec.identity.views.columns import Columns
from flowfn._codec.modules import module_of
from flowfn._model.step_config import StepConfig, lasting

Track = Callable[[Any, str], bytes | None]
"""`track(obj, label)` gives what stands for an object, or None if its content is to."""

Encoded = dict[str, bytes]
"""An object's parts, each encoded."""

NAMESPACE = Data(vars)

_PANDAS = (arrays.pandas_series, arrays.pandas_index, arrays.pandas_array)
_CHANGEABLE = (MUTABLE, OTHER)

_DICT = Kind(MUTABLE, lambda value: paired(b"d", items_in_order(lasting(value))))
_BUILTINS = {
    **BUILTINS,
    dict: _DICT,
    StepConfig: _DICT,
    set: Kind(MUTABLE, lambda value: unordered(b"e", members_in_order(value))),
    frozenset: Kind(FROZEN, lambda value: unordered(b"z", members_in_order(value))),
}


def entry_for(value: object) -> Entry | None:
    """The table's entry. A namespace counts as data unless the user has said otherwise."""
    return entry_of(value) or (NAMESPACE if _is_namespace(type(value)) else None)


@per_class
def _is_namespace(cls: type) -> bool:
    is_one = not {"argparse.Namespace", "types.SimpleNamespace"}.isdisjoint(lineage(cls))
    return is_one and not hasattr(cls, "__flowfn_key__")


class StrictWalk(Walk):
    """One pass over a value. With no `track`, every object counts by its content as it is now."""

    __slots__ = ("_columns", "_pins", "_track", "cycles", "enclosed", "found_object")

    hashes_quickly = True
    omits_defaults = True

    def __init__(self, pins: Pins, track: Track | None = None) -> None:
        super().__init__(None)
        self._pins, self._track = pins, track
        self.found_object = False  # Whether it has been inside a closure, or any other object.
        self.cycles = Cycles()
        self._columns = Columns()
        self.enclosed: list[object] = []
        """The data that functions hold, which counts by its content and which a task may change."""

    def again(self) -> StrictWalk:
        walk = StrictWalk(self._pins, lambda obj, label: b"")
        walk._sealed, walk._seen = dict(self._sealed), dict(self._sealed)
        walk._columns = self._columns
        return walk

    def encode(self, value: Any) -> bytes:
        reset = quick_hash.set(self.hashes_quickly)
        try:
            return super().encode(value)
        finally:
            quick_hash.reset(reset)

    def recall(self, part: object) -> bytes | None:
        """The encoding of a part that this walk has been through."""
        seen = self._seen.get(id(part))
        return seen[1] if seen and isinstance(seen[1], bytes) else None

    def read(self, obj: object, entry: Entry | None) -> Encoded:
        """Encode an object's parts one by one. A way back to the object is not followed."""
        parts = self._parts_of(obj, entry)
        self.skip(obj, parts)
        steps, encoded = self._encode_parts(type(obj), parts), None
        try:
            while True:
                encoded = self.encode(steps.send(encoded))  # type: ignore[arg-type]
        except StopIteration as finished:
            found: Encoded = finished.value
        if parts.get(WHOLE) is not obj:  # Another object that leads here must count this one.
            self._seen[id(obj)] = obj, self._joined(obj, found)
        return found

    def skip(self, owner: object, parts: Parts) -> None:
        if parts.get(WHOLE) is not owner:
            self._seen[id(owner)] = owner, OWNER
            self.cycles.owner = owner
            self.cycles.inside.pop(id(owner), None)

    def _enter(self, value: Any, stack: Stack) -> bytes | None:
        label, track = "", self._track
        if is_held := type(value) is Receiver:
            value, label = value
        nature, encode = self._kind_of(value)
        # The `self` of a method keeps its identity as it changes, though it may be a dataclass.
        if track and is_held and (nature is MUTABLE or has_named_fields(type(value))):
            return sized(b"o", track(value, label))
        sealed = nature is SEALED or nature is OTHER or (bool(stack) and stack[-1][2])
        if nature is MUTABLE and not sealed:
            self.found_mutable = True
        if seen := self._seen.get(id(value)):
            if isinstance(seen[1], bytes) and id(value) not in self.cycles.inside:
                return seen[1]
            return self.cycles.revisit(value, self._seen, stack)
        if track and nature is OTHER and (token := track(value, label)) is not None:
            return self._remember(value, sized(b"o", token), True)
        return self._begin(value, encode, sealed, stack)

    def _remember(self, value: object, encoded: bytes, sealed: bool) -> bytes:
        self._seen[id(value)] = entry = value, encoded
        if sealed and self._track and self._kind_of(value).nature in (SEALED, OTHER):
            self._sealed[id(value)] = entry
        return encoded

    def _kind_of(self, value: Any) -> Kind:
        """Format 1's kind, wherever that reads enough."""
        if kind := _BUILTINS.get(type(value)):
            return kind
        entry, kind = entry_for(value), kind_of(value)
        if isinstance(entry, Data) and isinstance(value, str) and entry.view is str.__str__:
            return Kind(FROZEN, text)  # A page's text is text, whichever page it is from.
        is_record = isinstance(entry, Ignoring) and has_named_fields(type(value))
        if kind.nature is OTHER or (entry is not None and not is_record):
            return Kind(OTHER, self._object)
        encode = kind.encode
        if isinstance(encode, objects.RecordEncoder):
            return Kind(kind.nature, self._record)
        if encode is objects.function:
            return Kind(SEALED, self._function)
        if encode is objects.partial:
            return Kind(SEALED, self._partial)
        if encode is objects.builtin and isinstance(value.__self__, types.ModuleType | None):
            return Kind(FROZEN, self._named)
        if issubclass(type(value), type):  # On Python 3.10, `list[int]` passes for a class.
            return Kind(FROZEN, self._named)
        if isinstance(value, enum.Enum) and encode is not objects.keyed:
            return Kind(FROZEN, self._member)
        if encode is arrays.pandas_frame:
            return Kind(kind.nature, self._columns.frame)
        if encode in _PANDAS:
            return Kind(kind.nature, functools.partial(encode, values=self._columns.values))
        return kind

    # Definitions

    def name(self, thing: Any) -> str:
        return self._pins.qualified(name_of(thing), module_of(thing))

    def _named(self, value: Any) -> bytes:
        return b"g" + text(self.name(value))

    def _member(self, value: enum.Enum) -> bytes | Steps:
        """Encode by the name that the scope first knew, which may since have become an alias."""
        cls, pins = type(value), self._pins
        if isinstance(value, enum.Flag) or value._name_ is None:
            return each(b"u", [self.name(cls), value._value_])
        if (encoded := pins.known.get((cls, value._name_))) is None:
            prefix = f"member {self.name(cls)}."
            names = (prefix + name for name, member in cls.__members__.items() if member is value)
            place = next((name for name in names if name in pins.values), prefix + value._name_)
            pins.pin(place, 1)
            encoded = pins.known[cls, value._name_] = b"u" + text(place)
        return bytes(encoded)

    def _function(self, value: types.FunctionType) -> bytes | Steps:
        if "__wrapped__" in value.__dict__:
            return objects.wrapper(value)
        if "<" not in value.__qualname__:
            return self._named(value)
        name, code, self.found_object = self.name(value), value.__code__, True
        positional = code.co_varnames[: code.co_argcount]
        bound = dict(zip(reversed(positional), reversed(value.__defaults__ or ()), strict=False))
        bound |= (value.__kwdefaults__ or {}) | objects.closure_of(value)
        cells = dict(zip(code.co_freevars, value.__closure__ or (), strict=True))
        for variable, held in bound.items() if self._track else ():
            label = f"{name}:{variable}"
            if type(held) in SCALARS and variable in cells:  # `nonlocal` may change it.
                bound[variable] = Receiver(cells[variable], label)
            elif self._kind_of(held).nature in _CHANGEABLE:
                bound[variable] = Receiver(held, label)
            else:
                self._enclose(held)
        return each(b"y", [name, bound])

    def _partial(self, value: functools.partial[Any]) -> Steps:
        for held in (*value.args, *value.keywords.values()) if self._track else ():
            self._enclose(held)
        return objects.partial(value)

    def _enclose(self, held: object) -> None:
        is_container = isinstance(held, tuple | frozenset) or fields_of(type(held)) is not None
        if (nature := self._kind_of(held).nature) is MUTABLE or (is_container and nature is FROZEN):
            self.enclosed.append(held)

    # Records and other objects

    def _record(self, value: Any) -> Steps:
        parts = without_ignored(fields_in(value), entry_of(value))
        return self._joined(value, (yield from self._encode_parts(type(value), parts)))

    def _object(self, value: Any) -> Steps:
        entry, self.found_object = entry_for(value), True
        if isinstance(entry, Row) and (key := entry.key(value)) is not None:
            return (yield from self._row(value, entry, key))
        parts = yield from self._encode_parts(type(value), self._parts_of(value, entry))
        return self._joined(value, parts)

    def _row(self, value: Any, entry: Row, key: object) -> Steps:
        return each(b"w", [key])

    def _parts_of(self, value: object, entry: Entry | None) -> Parts:
        return readable_parts(value, entry)

    def _joined(self, value: object, parts: Encoded) -> bytes:
        pieces = [text(name) + parts[name] for name in sorted(parts)]
        return joined(b"r", [text(self.name(type(value))), *pieces])

    def _encode_parts(self, cls: type, parts: Parts) -> Generator[Any, bytes, Encoded]:
        """Encode each part. A field is left out while it holds the default that was pinned."""
        defaults, factories = self._defaults(cls)
        found = {}
        for name in sorted(parts):  # In a cycle the order counts.
            encoded = yield (part := parts[name])
            if encoded == defaults.get(name):
                continue
            if type(part) is factories.get(name) and encoded == self._joined(part, {}):
                continue  # A nested record, itself all defaults.
            found[name] = encoded
        return {name: found[name] for name in parts if name in found}

    def _defaults(self, cls: type) -> tuple[Encoded, dict[str, Any]]:
        if not (self.omits_defaults and (fields := fields_of(cls))):
            return {}, {}
        if (known := self._pins.known.get(cls)) is None:
            defaults, prefix = {}, f"default {self.name(cls)}."
            for field in fields:
                default = objects.known_default(field)
                is_known = default is not MISSING and type(default) is not cls
                encoded = StrictWalk(self._pins).encode(default) if is_known else None
                if (pinned := self._pins.default(prefix + field.name, encoded)) is not None:
                    defaults[field.name] = pinned
            factories = {field.name: field.factory for field in fields if field.factory}
            known = self._pins.known[cls] = defaults, factories
        return known


def fields_in(record: Any) -> Parts:
    """What a record counts by. A LangChain message is given its id at random."""
    return cast(objects.RecordEncoder, kind_of(record).encode).parts(record)


def short_digest(encoded: bytes) -> str:
    return digest(encoded)[:8].hex()
