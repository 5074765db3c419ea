"""Ranking by meaning: which texts of a value are embedded, and how near they are to a query."""

from __future__ import annotations

import inspect
import json
import math
import re
import struct
from collections.abc import Iterator, Mapping, Sequence
from operator import mul
from typing import Any

from flowfn._hosts.calling import in_background
from flowfn._lowlevel import Host
from flowfn._lowlevel.decorated import is_async
from flowfn._model.errors import UsageError
from flowfn._store.base import Fields

Vector = list[float]

_WHOLE = "$"
_PATH_PART = re.compile(r"\{(?P<paths>[^}]*)\}|\[(?P<place>\*|-?\d+)\]|(?P<name>[^.\[{]+)")
_SIZE = struct.Struct("<I")


class Index:
    """A store's `index=`: its embedding function, and the fields to embed."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        embed = config.get("embed") if isinstance(config, Mapping) else None
        if not (callable(embed) or hasattr(embed, "embed_documents")):
            raise UsageError(
                'index= takes {"embed": ..., "dims": ..., "fields": [...]}. "embed" is a function '
                "from a list of texts to a list of vectors, a SentenceTransformer, or a LangChain "
                "Embeddings object, such as init_embeddings('provider:model') returns."
            )
        self._embedder: Any = embed
        self._fields = _paths(config.get("fields") or [_WHOLE])

    async def vectors(self, host: Host, value: Mapping[str, Any], fields: Fields) -> bytes | None:
        """The vectors of a value's texts, packed."""
        paths = self._fields if fields is None else _paths(fields or [])
        texts = list(dict.fromkeys(_text(part) for path in paths for part in _select(value, path)))
        if not texts:
            return None
        vectors = await self._embed(host, texts, is_query=False)
        packed = (struct.pack(f"<{len(vector)}d", *vector) for vector in vectors)
        return _SIZE.pack(len(vectors[0])) + b"".join(packed)

    async def query(self, host: Host, text: str) -> Vector:
        return (await self._embed(host, [text], is_query=True))[0]

    async def _embed(self, host: Host, texts: list[str], *, is_query: bool) -> list[Vector]:
        embedder = self._embedder
        if callable(embedder) and hasattr(embedder, "encode_document"):
            # A SentenceTransformer, which wants tensors when it is called.
            encode = embedder.encode_query if is_query else embedder.encode_document
            found = await _call(host, encode, texts)
        elif not hasattr(embedder, "embed_documents"):
            found = await _call(host, embedder, texts)
        elif is_query:
            found = [await _call(host, _method(host, embedder, "embed_query"), texts[0])]
        else:
            found = await _call(host, _method(host, embedder, "embed_documents"), texts)
        try:
            vectors = [[float(number) for number in vector] for vector in found]
        except (TypeError, ValueError):
            vectors = []
        is_finite = all(math.isfinite(math.hypot(*vector)) for vector in vectors)
        sizes = set(map(len, vectors))
        if len(vectors) != len(texts) or len(sizes) != 1 or 0 in sizes or not is_finite:
            raise UsageError(
                f'"embed" must return one list of finite numbers for each of its {len(texts)} '
                "texts, all of one length."
            )
        return list(map(_of_unit_length, vectors))


def _method(host: Host, embeddings: Any, name: str) -> Any:
    """LangChain's stock async methods only call the sync ones, in a way that needs asyncio."""
    twin = getattr(embeddings, "a" + name, None)
    is_stock = getattr(twin, "__qualname__", "").startswith("Embeddings.")
    return getattr(embeddings, name) if host.loop is None or twin is None or is_stock else twin


async def _call(host: Host, embed: Any, argument: Any) -> Any:
    if host.loop is None:
        if is_async(embed):
            raise UsageError('"embed" is async, so use the store\'s aput() and asearch().')
        return embed(argument)
    if is_async(embed):
        return await embed(argument)
    await host.wait(pending := in_background(lambda: embed(argument)))
    result = pending.result()
    return await result if inspect.isawaitable(result) else result


def _of_unit_length(vector: Vector) -> Vector:
    length = math.hypot(*vector) or 1.0
    return [number / length for number in vector]


def score(query: Vector, packed: bytes | None) -> float | None:
    """The cosine similarity of an item's nearest text."""
    if packed is None:
        return None
    size, _ = split(packed)
    if size != len(query):
        raise UsageError(
            f"An item was embedded with {size} dimensions, and the query with {len(query)}. "
            "After a change of embedding model, put the items again."
        )
    return float(max(sum(map(mul, query, vector)) for vector in unpack(packed)))


def split(packed: bytes) -> tuple[int, bytes]:
    """The length of an item's vectors, and their numbers as doubles."""
    return _SIZE.unpack_from(packed)[0], packed[_SIZE.size :]


def unpack(packed: bytes) -> Iterator[tuple[float, ...]]:
    size, numbers = split(packed)
    return struct.iter_unpack(f"<{size}d", numbers)


def _paths(fields: Sequence[str]) -> list[str]:
    if not isinstance(fields, list | tuple) or not all(isinstance(path, str) for path in fields):
        raise UsageError(f"The fields to embed are a list, such as ['text'], not {fields!r}.")
    return list(fields)


def _select(value: Any, path: str) -> list[Any]:
    found = [value]
    if path != _WHOLE:
        for part in _PATH_PART.finditer(path):
            found = [inner for outer in found for inner in _follow(outer, part)]
    return [each for each in found if each is not None]


def _follow(value: Any, part: re.Match[str]) -> Iterator[Any]:
    paths, place, name = part.groups()
    if paths is not None:
        for path in paths.split(","):
            yield from _select(value, path.strip())
    elif isinstance(value, Mapping):
        if name == "*":
            yield from value.values()
        elif name is not None:
            yield value.get(name)
    elif isinstance(value, list | tuple):
        if "*" in (place, name):
            yield from value
        elif place is not None and -len(value) <= int(place) < len(value):
            yield value[int(place)]


def _text(part: Any) -> str:
    if isinstance(part, Mapping | list | tuple):
        return json.dumps(part, sort_keys=True, ensure_ascii=False, default=str)
    return str(part)
