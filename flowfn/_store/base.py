"""What every store offers, and the items that it gives."""

from __future__ import annotations

import builtins
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, Literal, cast

from flowfn._model.errors import UsageError
from flowfn._model.options import NOTHING
from flowfn._savers.namespaces import Namespace

Fields = Literal[False] | Sequence[str] | None
Minutes = float | timedelta | None

NOT_PROVIDED: Any = NOTHING
"""The `ttl` that stands for the store's own, for code that passes one on."""


class InvalidNamespaceError(UsageError, ValueError):
    """A store cannot keep items under this namespace."""


@dataclass(frozen=True, kw_only=True)
class Item:
    """A value in a store. It is a copy, so changing it does not change the store."""

    namespace: Namespace
    key: str
    value: builtins.dict[str, Any]
    created_at: datetime
    updated_at: datetime

    def dict(self) -> builtins.dict[str, Any]:
        """Its fields, with the namespace as a list and the times as text."""
        times = {name: getattr(self, name).isoformat() for name in ("created_at", "updated_at")}
        return {**vars(self), "namespace": list(self.namespace), **times}

    def __hash__(self) -> int:
        return hash((self.namespace, self.key))


@dataclass(frozen=True, kw_only=True)
class SearchItem(Item):
    """An item that a search found."""

    score: float | None = None
    """Its cosine similarity to the query, if there was one and the item is indexed."""

    __hash__ = Item.__hash__


class BaseStore(ABC):
    """Memory that outlives a thread: dicts, each under a namespace and a key."""

    @abstractmethod
    def _call(self, method: str, /, *args: Any, **options: Any) -> Any: ...

    @abstractmethod
    async def _acall(self, method: str, /, *args: Any, **options: Any) -> Any: ...

    def put(
        self,
        namespace: Namespace,
        key: str,
        value: Mapping[str, Any],
        index: Fields = None,
        *,
        ttl: Minutes = NOTHING,
    ) -> None:
        """Store a value, in place of any that is there.

        Args:
            index: The fields to embed, in place of the store's own. False embeds none.
            ttl: How long it lives after its last use, in minutes or as a timedelta.
        """
        self._call("put", namespace, key, value, index=index, **_if_given(ttl))

    async def aput(
        self,
        namespace: Namespace,
        key: str,
        value: Mapping[str, Any],
        index: Fields = None,
        *,
        ttl: Minutes = NOTHING,
    ) -> None:
        await self._acall("put", namespace, key, value, index=index, **_if_given(ttl))

    def get(
        self, namespace: Namespace, key: str, *, refresh_ttl: bool | None = None
    ) -> Item | None:
        """The item, or None."""
        return cast(Item | None, self._call("get", namespace, key, refresh_ttl=refresh_ttl))

    async def aget(
        self, namespace: Namespace, key: str, *, refresh_ttl: bool | None = None
    ) -> Item | None:
        return cast(Item | None, await self._acall("get", namespace, key, refresh_ttl=refresh_ttl))

    def search(
        self,
        namespace_prefix: Namespace,
        /,
        *,
        query: str | None = None,
        filter: Mapping[str, Any] | None = None,
        limit: int = 10,
        offset: int = 0,
        refresh_ttl: bool | None = None,
    ) -> list[SearchItem]:
        """The items under a prefix: the nearest to `query` first, or else the oldest.

        Args:
            query: Text to rank by. It is ignored if the store has no `index=`.
            filter: Fields and the values that they must have, or `{"$gt": 3}` and the like.
        """
        page = {"limit": limit, "offset": offset, "refresh_ttl": refresh_ttl}
        return list(self._call("search", namespace_prefix, query=query, filter=filter, **page))

    async def asearch(
        self,
        namespace_prefix: Namespace,
        /,
        *,
        query: str | None = None,
        filter: Mapping[str, Any] | None = None,
        limit: int = 10,
        offset: int = 0,
        refresh_ttl: bool | None = None,
    ) -> list[SearchItem]:
        page = {"limit": limit, "offset": offset, "refresh_ttl": refresh_ttl}
        return list(
            await self._acall("search", namespace_prefix, query=query, filter=filter, **page)
        )

    def delete(self, namespace: Namespace, key: str) -> None:
        """Remove an item, if it is there."""
        self._call("delete", namespace, key)

    async def adelete(self, namespace: Namespace, key: str) -> None:
        await self._acall("delete", namespace, key)

    def list_namespaces(
        self,
        *,
        prefix: Namespace | None = None,
        suffix: Namespace | None = None,
        max_depth: int | None = None,
        limit: int = 100,
        offset: int = 0,
    ) -> list[Namespace]:
        """The namespaces that hold items, sorted. In `prefix` and `suffix`, "*" is any label."""
        page = {"max_depth": max_depth, "limit": limit, "offset": offset}
        return list(self._call("list_namespaces", prefix=prefix, suffix=suffix, **page))

    async def alist_namespaces(
        self,
        *,
        prefix: Namespace | None = None,
        suffix: Namespace | None = None,
        max_depth: int | None = None,
        limit: int = 100,
        offset: int = 0,
    ) -> list[Namespace]:
        page = {"max_depth": max_depth, "limit": limit, "offset": offset}
        return list(await self._acall("list_namespaces", prefix=prefix, suffix=suffix, **page))

    def __flowfn_key__(self) -> None:
        """As an argument of a task, a store does not count by what it holds."""
        return None  # noqa: RET501


def _if_given(ttl: Minutes) -> dict[str, Minutes]:
    return {} if ttl is NOTHING else {"ttl": ttl}
