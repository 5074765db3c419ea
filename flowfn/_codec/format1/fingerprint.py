"""Fingerprints: 16 bytes that stand for a value, the same in every process and Python version."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from flowfn._codec.classes import Receiver, name_of
from flowfn._codec.encoding import SCALARS, Steps, digest, sized, text
from flowfn._codec.format1.kinds import MUTABLE, OTHER, SEALED, Encoder, kind_of

Resolver = Callable[[object, str, Callable[[], bytes]], bytes]
"""`resolver(obj, type_name, state)` gives the bytes that stand for an object that is not data."""
Stack = list[tuple[Steps, object, bool]]

# Only an object that makes up new parts each time it is asked gets this deep.
MAX_DEPTH = 500_000


def fingerprint(value: object, resolver: Resolver | None = None) -> bytes:
    """Fingerprint a value. With no resolver, objects that are not data count by their state."""
    scalar = SCALARS.get(type(value))
    return digest(scalar(value) if scalar else Walk(resolver).encode(value))


class Walk:
    """One pass over a value, which visits each of its parts once."""

    __slots__ = ("_inner", "_is_inner", "_resolver", "_sealed", "_seen", "found_mutable")

    def __init__(self, resolver: Resolver | None, *, is_inner: bool = False) -> None:
        self.found_mutable = False
        self._resolver = resolver
        self._is_inner = is_inner  # inside an object's state, where no resolver is asked
        self._inner: Walk | None = None
        # By id: the part, kept so that its id is not reused, and its encoding or, while it is
        # being encoded, its depth.
        self._seen: dict[int, tuple[object, bytes | int]] = {}
        self._sealed: dict[int, tuple[object, bytes | int]] = {}

    def again(self) -> Walk:
        """A second pass, in which all that is not data counts as it did in this one."""
        walk = Walk(lambda *_: b"")
        walk._sealed = dict(self._sealed)
        walk._seen = dict(self._sealed)
        return walk

    def encode(self, value: Any) -> bytes:
        stack: Stack = []
        while True:
            scalar = SCALARS.get(type(value))
            encoded: Any = scalar(value) if scalar else self._enter(value, stack)
            while stack:
                try:
                    value = stack[-1][0].send(encoded)
                    break
                except StopIteration as finished:
                    _, part, sealed = stack.pop()
                    encoded = self._remember(part, finished.value, sealed)
            else:
                return encoded  # type: ignore[no-any-return]

    def _enter(self, value: Any, stack: Stack) -> bytes | None:
        """Return the encoding of a part, or else put its encoder on the stack."""
        is_receiver = type(value) is Receiver
        if is_receiver:
            value = value.obj
        nature, encode = kind_of(value)
        if is_receiver and nature is MUTABLE and not self._is_inner:
            return self._resolve(value)
        sealed = nature is SEALED or (bool(stack) and stack[-1][2])
        if nature is MUTABLE and not sealed:
            self.found_mutable = True
        if seen := self._seen.get(id(value)):
            return seen[1] if isinstance(seen[1], bytes) else b"^%d;" % (len(stack) - seen[1])
        if nature is OTHER and not self._is_inner:
            return self._remember(value, self._resolve(value), True)
        return self._begin(value, encode, sealed, stack)

    def _begin(self, value: Any, encode: Encoder, sealed: bool, stack: Stack) -> bytes | None:
        if len(stack) >= MAX_DEPTH:
            return text(name_of(type(value)))
        steps = encode(value)
        if isinstance(steps, bytes):
            self._seen[id(value)] = value, steps
            return steps
        self._seen[id(value)] = value, len(stack)
        stack.append((steps, value, sealed))
        return None

    def _remember(self, value: object, encoded: bytes, sealed: bool) -> bytes:
        self._seen[id(value)] = entry = value, encoded
        if sealed and kind_of(value).nature in (SEALED, OTHER):
            self._sealed[id(value)] = entry
        return encoded

    def _resolve(self, obj: object) -> bytes:
        def state() -> bytes:
            # Shared, so that many objects that lead to one graph do not each walk all of it.
            self._inner = self._inner or Walk(None, is_inner=True)
            return digest(self._inner.encode(obj))

        resolve = self._resolver
        return sized(b"o", resolve(obj, name_of(type(obj)), state) if resolve else state())
