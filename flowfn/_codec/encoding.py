"""The canonical bytes of scalars, and how encodings join. They are part of the storage format.

Every encoding starts with a tag and shows where it ends, so encodings can be joined without
ambiguity. An encoder of nested values is a generator: it yields a child and is sent the child's
encoding. So the depth of a value never becomes the depth of Python's stack.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable
from contextvars import ContextVar
from typing import Any

from flowfn._model.hashes import blake2b

Steps = Generator[Any, bytes, bytes]

_LONGEST_UNHASHED = 96
LARGE = 16_384

quick_hash: ContextVar[bool] = ContextVar("flowfn_quick_hash", default=False)
"""Whether a large buffer gets a hash that is many times faster, and not cryptographic."""


def digest(data: Any) -> bytes:
    return blake2b(data, digest_size=16).digest()


def sized(tag: bytes, data: Any) -> bytes:
    """Encode a flat buffer. A long one is hashed, so that no parent copies it."""
    size = len(data)
    if size > _LONGEST_UNHASHED:
        if size > LARGE and quick_hash.get():
            from xxhash import xxh3_128_digest

            return b"%b$%b" % (tag, xxh3_128_digest(data))
        from hashlib import sha256

        # Slower to start than BLAKE2, but twice as fast where the processor has it built in.
        return b"%b#%b" % (tag, sha256(data).digest()[:16])
    return b"%b%d:%b" % (tag, size, data)


def joined(tag: bytes, parts: Iterable[bytes]) -> bytes:
    return sized(tag, b"".join(parts))


def text(value: str) -> bytes:
    return sized(b"s", str.encode(value, "utf-8", "surrogatepass"))


SCALARS: dict[type, Callable[[Any], bytes]] = {
    type(None): lambda _: b"N",
    bool: lambda value: b"T" if value else b"F",
    int: b"i%x;".__mod__,
    float: lambda value: b"f%b;" % float.hex(value).encode(),
    str: text,
    bytes: lambda value: sized(b"b", value),
}


def each(tag: bytes, items: Iterable[Any]) -> Steps:
    parts = []
    for item in items:
        scalar = SCALARS.get(type(item))
        parts.append(scalar(item) if scalar else (yield item))
    return joined(tag, parts)


def as_steps(encoded: bytes | Steps) -> Steps:
    """What an encoder gave, as a generator, though it may have had no children to yield."""
    return encoded if isinstance(encoded, bytes) else (yield from encoded)
