"""The serializers that come with flowfn, and what another must provide."""

from __future__ import annotations

from typing import Any, Protocol, runtime_checkable

from flowfn._codec import pickling


@runtime_checkable
class Serializer(Protocol):
    """Turns values into bytes and back.

    `loads(dumps(value))` must equal `value` and have the same type, or a replay would go
    differently from the first attempt. Raise from `dumps` for a value where that cannot be kept.
    """

    def dumps(self, value: Any) -> bytes: ...

    def loads(self, data: bytes) -> Any: ...


class PickleSerializer:
    """The default serializer, which stores nearly any value.

    Classes and functions that can be imported, those of `__main__` included, are stored by name,
    so `isinstance` holds after a restart and edited code takes effect. Lambdas, closures and local
    classes are stored with their code, which only the same Python version can load. A field added
    to a dataclass, attrs class or pydantic model since a value was stored gets its default.

    Loading a pickle runs code, so trust the database as you trust your source, or set `secret=`.
    """

    def dumps(self, value: Any) -> bytes:
        """Serialize a value, or raise `SerializationError` with the type that is in the way."""
        return pickling.dumps(value)

    def loads(self, data: bytes) -> Any:
        """Load a value, or raise `SerializationError` if, say, its class is gone."""
        return pickling.loads(data)


class JsonSerializer:
    """A serializer that stores no code, and imports nothing that the data names.

    Beside JSON's own types it keeps tuples, sets, bytes, dicts with any such keys, infinities and
    NaN, datetimes, dates, times, timedeltas, UUIDs and decimals. It refuses all else, subclasses
    of these included, since they would not come back as they were. A list or dict that occurs
    twice in a value comes back as two equal ones.
    """

    def dumps(self, value: Any) -> bytes:
        """Serialize a value, or raise `SerializationError` with the type that is in the way."""
        from flowfn._codec import tagged_json  # slow to import, and seldom needed

        return tagged_json.dumps(value)

    def loads(self, data: bytes) -> Any:
        """Load a value, or raise `SerializationError` if the data is not such JSON."""
        from flowfn._codec import tagged_json

        return tagged_json.loads(data)
