"""Keys, and the form of a sealed cell. That form is part of the storage format.

A cell is its key's prefix, a salt, a nonce, and AES-256-GCM of a type byte and the content. The
column's name is the associated data. In a text column, all after the prefix is in base64.
"""

from __future__ import annotations

import base64
import hmac
import os
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, NoReturn

from flowfn._model.errors import UsageError
from flowfn._model.extras import how_to_install

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

Cell = str | bytes | None

_KEY_SIZE, _SALT_SIZE, _NONCE_SIZE = 32, 8, 12
_FEWEST_DISTINCT_BYTES = 16  # Random ones have about 30.
_BASE64 = re.compile(r"[A-Za-z0-9+/_-]{43}=?")
_HEX = re.compile(r"[0-9a-fA-F]{64}")
_CONTENT, _NULL = b"\1", b"\0"
_HOW_TO_MAKE = "Make one with `flowfn key`, and keep it outside your code and the database."


def new_key() -> str:
    return os.urandom(_KEY_SIZE).hex()


def prefix_of(key_id: str) -> str:
    return f"~{key_id}"


def key_id_of(value: bytes) -> str | None:
    """The key that a codec's value is sealed with. No codec's own tag is a tilde."""
    return value[1:9].decode(errors="replace") if value.startswith(b"~") else None


class Key:
    """One key. Only its `id`, which gives nothing away, is ever shown or stored."""

    def __init__(self, secret: bytes) -> None:
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        # Random nonces limit one AES key to 2**32 cells, so each saver derives its own.
        @lru_cache(maxsize=1024)
        def cipher(salt: bytes) -> AESGCM:
            return AESGCM(hmac.digest(secret, b"flowfn cells " + salt, "sha256"))

        self.id = hmac.digest(secret, b"flowfn key id", "sha256")[:4].hex()
        self._cipher, self._salt = cipher, os.urandom(_SALT_SIZE)
        self._encrypt = cipher(self._salt).encrypt
        self.prefix = prefix_of(self.id)
        self.binary_prefix = self.prefix.encode()

    def __repr__(self) -> str:
        return f"<key {self.id}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("an encryption key is never pickled")

    def seal(self, cell: Cell, column: bytes) -> str | bytes:
        """Bytes give bytes. Text and None give text."""
        if cell is None or isinstance(cell, str):
            data = _NULL if cell is None else _CONTENT + cell.encode(errors="surrogatepass")
            return self.prefix + base64.b64encode(self._sealed(b"", data, column)).decode()
        return self._sealed(self.binary_prefix, _CONTENT + cell, column)

    def _sealed(self, prefix: bytes, data: bytes, column: bytes) -> bytes:
        nonce = os.urandom(_NONCE_SIZE)
        return b"".join((prefix, self._salt, nonce, self._encrypt(nonce, data, column)))

    def open(self, cell: str | bytes, column: bytes) -> Cell:
        """Undo `seal`, or raise `ValueError` if the cell was altered."""
        from cryptography.exceptions import InvalidTag

        body = cell[len(self.prefix) :]
        body = base64.b64decode(body) if isinstance(body, str) else body
        start = _SALT_SIZE + _NONCE_SIZE
        try:
            cipher = self._cipher(body[:_SALT_SIZE])
            data = cipher.decrypt(body[_SALT_SIZE:start], body[start:], column)
        except InvalidTag:
            raise ValueError("it was altered") from None
        if data == _NULL:
            return None
        return data[1:].decode(errors="surrogatepass") if isinstance(cell, str) else data[1:]


def to_keys(given: object, source: str) -> list[Key]:
    """Check what `source`, an option or a variable, was given. No error repeats any of it."""
    try:
        import cryptography  # noqa: F401
    except ImportError as error:
        raise UsageError(
            f"{source} needs the package cryptography. {how_to_install('encryption')}"
        ) from error
    if isinstance(given, str | bytes):
        given = given.split(",") if isinstance(given, str) else [given]
    if not isinstance(given, Sequence) or not given:
        what = "an empty list" if isinstance(given, Sequence) else f"a {type(given).__name__}"
        raise UsageError(f"{source} takes a key or a list of keys, not {what}. {_HOW_TO_MAKE}")
    keys = []
    for number, each in enumerate(given, 1):
        which = f"The key in {source}" if len(given) == 1 else f"Key {number} in {source}"
        secret = _decoded(each)
        if secret is None:
            raise UsageError(
                f"{which} is malformed. A key is 32 random bytes, as they are or in hex or base64, "
                f"and a password is not one. {_HOW_TO_MAKE}"
            )
        if len(set(secret)) < _FEWEST_DISTINCT_BYTES:
            raise UsageError(f"{which} is too regular to be random. {_HOW_TO_MAKE}")
        keys.append(Key(secret))
    return keys


def _decoded(given: object) -> bytes | None:
    if isinstance(given, bytes):
        if not given.isascii():
            return given if len(given) == _KEY_SIZE else None
        given = given.decode()
    if not isinstance(given, str):
        return None
    text = given.strip()
    if _HEX.fullmatch(text):
        return bytes.fromhex(text)
    # Letters of one case are words, or a piece of hex.
    if _BASE64.fullmatch(text) and not (text.islower() or text.isupper()):
        return base64.urlsafe_b64decode(text[:43] + "=")
    return None
