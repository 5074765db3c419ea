"""A saver's keys, and the list in which a database names those that it needs.

That list is in flowfn_meta. Its first key is the one that all processes seal with, wherever they
have it among their own. So a new key can be deployed to one process at a time, and is not used
until `flowfn encrypt` puts it first. The list's other keys are those that the command has yet to
replace.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

from flowfn._encryption import guards
from flowfn._encryption.columns import TABLES
from flowfn._encryption.connection import Cipher, SealingConnection
from flowfn._encryption.keys import Key, key_id_of
from flowfn._model.errors import StorageError
from flowfn._model.typevars import T
from flowfn._savers.migration import key_ids
from flowfn._savers.saver import Transaction
from flowfn._savers.tables import Tables

PLAIN = "plain"
"""In the list, it stands for cells from before the database was encrypted."""
_ELSEWHERE = b"result"


def sealed(tables: Tables, cipher: Cipher) -> Tables:
    return Tables(SealingConnection(tables, cipher))


class Unsealed(partial[Any]):
    """A transaction that is given the tables as they are stored."""


class Keyring:
    """The `Encryption` of one saver."""

    def __init__(self, keys: Sequence[Key], where: str) -> None:
        self.keys, self.where = keys, where
        self._last: Cipher | None = None  # As of the last write, unless that is outdated.
        self._sealing = keys[0]

    async def readable(self, tables: Tables) -> Tables:
        ids = await key_ids(tables)
        return sealed(tables, self.cipher(ids)) if ids else tables

    async def writable(self, tables: Tables) -> Tables:
        self._last = cipher = self.cipher(await key_ids(tables) or await self._adopt(tables))
        self._sealing = cipher.key
        return sealed(tables, cipher)

    def around(self, transaction: Transaction[T], atomic: bool) -> tuple[Transaction[T], bool]:
        if isinstance(transaction, Unsealed):
            return transaction, atomic
        if atomic and self._last is not None:
            return partial(self._as_before, transaction), True
        return partial(self._checked, transaction), False

    async def _checked(self, transaction: Transaction[T], tables: Tables) -> T:
        return await transaction(await self.writable(tables))

    async def _as_before(self, transaction: Transaction[T], tables: Tables) -> T:
        """An append pays for no look at the list. If that has changed, a trigger says so."""
        if (cipher := self._last) is None:
            return await self._checked(transaction, tables)
        return await transaction(sealed(tables, cipher))

    def is_outdated(self, fault: Exception) -> bool:
        if guards.WRONG_KEY not in str(fault):
            return False
        self._last = None
        return True

    def seal(self, value: bytes) -> bytes:
        return cast(bytes, self._sealing.seal(value, _ELSEWHERE))

    def open(self, value: bytes) -> bytes:
        key_id = key_id_of(value)
        if key_id is None:  # It is from before the database was encrypted.
            return value
        return cast(bytes, self.cipher([key_id]).open(value, _ELSEWHERE))

    def cipher(self, ids: Sequence[str]) -> Cipher:
        own = {key.id: key for key in self.keys}
        if missing := [each for each in ids if each not in own and each != PLAIN]:
            raise StorageError(
                f"{self.where} is encrypted, and needs the key with id {' and '.join(missing)}. "
                f"This process has only {' and '.join(own)}. Nothing was changed. Add that key to "
                "encrypt= or $FLOWFN_KEY."
            )
        return Cipher([own[ids[0]], *self.keys], self.where, has_plain=PLAIN in ids)

    async def _adopt(self, tables: Tables) -> list[str]:
        """Encrypt an empty database. One in use has plain cells, and processes without a key."""
        await tables.lock_all()
        if ids := await key_ids(tables):  # Another process was first.
            return ids
        if await _is_empty(tables):
            await switch(tables, ids := [self.keys[0].id])
            if await _is_empty(tables):  # The switch has waited for the writes under way.
                return ids
        raise StorageError(
            f"{self.where} holds data that is not encrypted, but this process has a key. Nothing "
            "was changed. To encrypt it, put the key in $FLOWFN_KEY and run `flowfn encrypt`. "
            "Otherwise leave out encrypt= and $FLOWFN_KEY."
        )


async def _is_empty(tables: Tables) -> bool:
    return not any([await tables.rows(f"SELECT 1 FROM {table} LIMIT 1") for table in TABLES])


async def switch(tables: Tables, ids: Sequence[str]) -> None:
    """Make the first of these keys the one that seals."""
    await tables.lock_to_alter()
    await guards.install(tables, ids[0])
    await set_key_ids(tables, ids)


async def set_key_ids(tables: Tables, ids: Sequence[str]) -> None:
    await tables.change("UPDATE flowfn_meta SET key_ids = ?", [" ".join(ids)])
