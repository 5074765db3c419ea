"""The table that says what the objects of a class are."""

from flowfn._codec.identity.entries import Entry, Handle


def entry_of(value: object) -> Entry | None:
    """What the table says of this value, or None if it is read as any other."""
    return None


def is_handle(value: object) -> bool:
    return isinstance(entry_of(value), Handle)
