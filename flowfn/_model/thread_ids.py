"""What may name a thread."""

from __future__ import annotations

from flowfn._model.errors import LimitExceeded, UsageError

MAX_THREAD_ID_BYTES = 1024


def is_storable(text: str) -> bool:
    """No database takes a lone surrogate, and PostgreSQL takes no NUL."""
    return "\0" not in text and text.encode(errors="replace").decode() == text


def to_thread_id(given: object) -> str:
    is_number = isinstance(given, int) and not isinstance(given, bool)
    # Several libraries have a UUID class of their own.
    is_uuid = hasattr(given, "urn") and given.urn == f"urn:uuid:{given}"
    text = str(given) if is_number or is_uuid else given
    if not isinstance(text, str) or not text:
        raise UsageError(
            f"A thread id is text that is not empty, a number or a UUID, not {given!r}."
        )
    if (size := len(text.encode(errors="replace"))) > MAX_THREAD_ID_BYTES:
        raise LimitExceeded(
            f"The thread id {text[:30]!r}... has {size:,} bytes, over the limit of "
            f"{MAX_THREAD_ID_BYTES:,}. Use a hash of it."
        )
    if not is_storable(text):
        raise UsageError(f"The thread id {text!r} has a NUL or a lone surrogate. Leave that out.")
    return str.__str__(text)
