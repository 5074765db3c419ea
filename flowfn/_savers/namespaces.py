"""Namespaces and keys as bytes, which every database sorts alike, whatever its collation."""

from __future__ import annotations

from collections.abc import Iterable

Namespace = tuple[str, ...]

LIVE = "(expires IS NULL OR expires > ?)"

# UTF-8 holds neither byte. So no label can pass for two, and a prefix is one range of an index.
_END_OF_LABEL = b"\xfe"
_PAST_ALL = b"\xff"


def pack_text(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def unpack_text(data: bytes) -> str:
    return bytes(data).decode(errors="surrogatepass")


def pack(namespace: Iterable[str]) -> bytes:
    return b"".join(pack_text(label) + _END_OF_LABEL for label in namespace)


def unpack(data: bytes) -> Namespace:
    return tuple(map(unpack_text, bytes(data).split(_END_OF_LABEL)[:-1]))


def place(namespace: Namespace, key: str) -> tuple[bytes, bytes]:
    return pack(namespace), pack_text(key)


def seal(table: bytes, namespace: Namespace, key: str) -> bytes:
    """What a signed value is bound to, so that it cannot be moved to another row."""
    return _PAST_ALL.join((table, *place(namespace, key)))


def span(prefix: Namespace) -> tuple[bytes, bytes]:
    """The first namespace under a prefix, and a bound past the last."""
    return pack(prefix), pack(prefix) + _PAST_ALL
