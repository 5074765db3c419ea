"""The envelope of a stored value: a tag, the serializer's bytes, and a checksum or signature."""

from __future__ import annotations

from typing import Any
from zlib import crc32

from flowfn._codec import exceptions, pickling, views
from flowfn._codec.classes import name_of
from flowfn._codec.preview import preview_error
from flowfn._codec.serializers import JsonSerializer, PickleSerializer, Serializer
from flowfn._model.errors import SerializationError, UsageError

# The tag of a signed value is the capital letter.
_PICKLE, _JSON, _CUSTOM = b"p", b"j", b"c"
_WRITERS = {_PICKLE: "PickleSerializer", _JSON: "JsonSerializer", _CUSTOM: "a custom serializer"}
_CHECKSUM_SIZE = 4
_SIGNATURE_SIZE = 16
_INTACT = 0x2144DF1C  # the CRC-32 of any bytes that end in their own
_SCALARS = frozenset({type(None), bool, int, float, str, bytes})


def _is_plain(value: Any, depth: int = 8) -> bool:
    cls = type(value)
    if cls not in (list, tuple, set, frozenset, dict) or not depth:
        return cls in _SCALARS
    items = [*value, *value.values()] if cls is dict else value
    return _SCALARS.issuperset(map(type, items)) or all(_is_plain(it, depth - 1) for it in items)


class Codec:
    """Stores values and errors as bytes that are checked before they are loaded.

    With a secret, `bound_to` ties a value to its place, so that it cannot be moved to another.
    """

    def __init__(
        self,
        serializer: Serializer | None = None,
        *,
        secret: str | bytes | None = None,
        max_bytes: int = 256 * 2**20,
    ) -> None:
        serializer = PickleSerializer() if serializer is None else serializer
        methods = [getattr(serializer, name, None) for name in ("dumps", "loads")]
        if isinstance(serializer, type) or not all(map(callable, methods)):
            raise UsageError(
                f"serializer= takes an object with dumps() and loads(), such as JsonSerializer(), "
                f"not {serializer!r}."
            )
        if secret is not None and not (secret and isinstance(secret, str | bytes)):
            raise UsageError("secret= takes a str or bytes that is not empty, or None.")
        self._serializer = serializer
        self._secret = secret.encode() if isinstance(secret, str) else secret
        self._max_bytes = max_bytes
        tags: dict[type, bytes] = {PickleSerializer: _PICKLE, JsonSerializer: _JSON}
        self._format = tags.get(type(serializer), _CUSTOM)
        self._tag = self._format.upper() if secret else self._format
        direct: Any = pickling if self._format == _PICKLE else serializer
        self._dumps, self._loads = direct.dumps, direct.loads
        if self._format != _PICKLE:
            # Errors will need it, and may come when no file can be opened.
            import flowfn._codec.tagged_json  # noqa: F401

    def dump(self, value: object, bound_to: bytes = b"") -> bytes:
        payload = self._serialize(value)
        if len(payload) > self._max_bytes:
            raise SerializationError(
                f"a value of type {name_of(type(value))} takes {len(payload):,} bytes, over the "
                f"limit of {self._max_bytes:,}; store it elsewhere and pass its path or key, or "
                f"raise max_value_bytes="
            )
        if self._format is _CUSTOM and not _is_plain(value):  # Ours refuse what would not load.
            self._try_loading(value, payload)
        return b"".join((self._tag, payload, self._seal(self._tag, payload, bound_to)))

    def _try_loading(self, value: object, payload: bytes) -> None:
        try:
            self._loads(payload)
        except MemoryError:
            raise
        except Exception as error:
            raise SerializationError(
                f"a value of type {name_of(type(value))} cannot be stored: the serializer writes "
                f"it, but cannot load it again ({preview_error(error)})"
            ) from error

    def dump_beside(self, value: object, bound_to: bytes, stored: bytes, stored_to: bytes) -> bytes:
        """Store a value for whoever wrote `stored` to load. Their secret must be ours."""
        tag = bytes(stored[:1])
        self._check_signing(tag)
        if self._secret:
            self._unseal(bytes(stored), stored_to)
        if tag == self._tag:
            return self.dump(value, bound_to)
        plain = Codec(JsonSerializer(), secret=self._secret, max_bytes=self._max_bytes)
        return plain.dump(value, bound_to)

    def _unseal(self, data: bytes, bound_to: bytes) -> bytes:
        if self._secret is None:
            if crc32(data) != _INTACT:
                raise SerializationError(
                    "the stored value is damaged: it does not match its checksum"
                )
            return data[1:-_CHECKSUM_SIZE]
        import hmac

        tag, payload, seal = data[:1], data[1:-_SIGNATURE_SIZE], data[-_SIGNATURE_SIZE:]
        if not hmac.compare_digest(seal, self._seal(tag, payload, bound_to)):
            raise SerializationError(
                "the stored value does not match its signature: it was altered or moved, or signed "
                "with another secret="
            )
        return payload

    def load(self, data: bytes, bound_to: bytes = b"") -> Any:
        if type(data) is not bytes:
            data = bytes(data)
        tag = data[:1]
        if tag != self._tag:
            self._check_foreign(tag)
        payload = self._unseal(data, bound_to)
        try:
            return self._loads(payload) if tag == self._tag else JsonSerializer().loads(payload)
        except Exception as error:
            pickling.fail("the stored value cannot be loaded", error)

    def dump_view(self, value: object, limit: int = views.LIMIT) -> str | None:
        """A stored `View`, or None under a custom serializer, which may be there to encrypt."""
        return None if self._format == _CUSTOM else views.dumps(value, limit)

    def dump_error(self, error: BaseException, bound_to: bytes = b"") -> bytes:
        """Store as much of an error as can be stored. This does not fail."""
        try:
            return self.dump(self._error_form(error), bound_to)
        except MemoryError:
            raise
        except Exception:
            return self._dump_outline(error, bound_to)

    def load_error(self, data: bytes, bound_to: bytes = b"") -> BaseException:
        loaded = self.load(data, bound_to)
        if isinstance(loaded, BaseException):
            return loaded
        from flowfn._codec import tagged_json

        try:
            form = tagged_json.loads(loaded.encode()) if isinstance(loaded, str) else loaded
            return tagged_json.error_from_data(form)
        except Exception as reason:
            pickling.fail("the stored error cannot be rebuilt", reason)

    def _error_form(self, error: BaseException, *, whole: bool = True) -> object:
        if isinstance(self._serializer, PickleSerializer):
            return error if whole else exceptions.reduced_to_outline(error)
        from flowfn._codec import tagged_json

        stored = pickling.credentials_in(error).copy_without() if whole else error
        form = tagged_json.error_to_data(stored, whole=whole)
        # A custom serializer may be there to encrypt, so errors go through it too, as a string.
        return form if self._format == _JSON else tagged_json.dumps(form).decode()

    def _dump_outline(self, error: BaseException, bound_to: bytes) -> bytes:
        """Store only the classes, texts and notes of a chain that is too large or too deep."""
        from flowfn._codec import tagged_json

        tag = self._tag
        try:
            payload = self._serialize(self._error_form(error, whole=False))
        except Exception:
            # Every codec reads JSON. The text is left out, as the serializer cannot encrypt it.
            tag = _JSON.upper() if self._secret else _JSON
            payload = tagged_json.dumps({**tagged_json.class_to_data(type(error)), "args": []})
        return b"".join((tag, payload, self._seal(tag, payload, bound_to)))

    def _serialize(self, value: object) -> bytes:
        try:
            payload = self._dumps(value)
        except Exception as error:
            pickling.fail(f"a value of type {name_of(type(value))} cannot be stored", error)
        if not isinstance(payload, bytes):
            raise SerializationError(
                f"the serializer's dumps() must return bytes, not {name_of(type(payload))}"
            )
        return payload

    def _seal(self, tag: bytes, payload: bytes, bound_to: bytes) -> bytes:
        if self._secret is None:
            return crc32(payload, crc32(tag)).to_bytes(_CHECKSUM_SIZE, "little")
        import hmac

        signature = hmac.new(self._secret, b"%d:%b%b" % (len(bound_to), bound_to, tag), "sha256")
        signature.update(payload)
        return signature.digest()[:_SIGNATURE_SIZE]

    def _check_signing(self, tag: bytes) -> None:
        written = tag.lower()
        if written not in _WRITERS:
            raise SerializationError(
                "the stored value is damaged, or was written by a newer version of flowfn"
            )
        if self._secret and tag == written:
            raise SerializationError("the stored value is not signed, but secret= is set")
        if not self._secret and tag != written:
            raise SerializationError("the stored value is signed, but no secret= is set")

    def _check_foreign(self, tag: bytes) -> None:
        """Refuse a tag that is not this codec's own, unless it is JSON, which is safe to read."""
        self._check_signing(tag)
        if (written := tag.lower()) != _JSON:
            raise SerializationError(
                f"the stored value was written by {_WRITERS[written]}, but the checkpointer now "
                f"uses {name_of(type(self._serializer))}"
            )
