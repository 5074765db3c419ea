"""Whether a new result is the old one, also where `==` cannot tell."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from flowfn._codec.preview import error_text


def is_same(old: Any, new: Any) -> bool:
    """In doubt, two values differ. So do 1, 1.0 and True, but NaN is NaN."""
    pairs, seen = [(old, new)], set()
    while pairs:
        old, new = pairs.pop()
        if type(old) is not type(new):
            return False
        if type(old) not in (dict, list, tuple):
            if not _is_same_whole(old, new):
                return False
        elif (id(old), id(new)) not in seen:
            seen.add((id(old), id(new)))
            if len(old) != len(new) or (type(old) is dict and old.keys() != new.keys()):
                return False
            pairs += (
                ((old[k], new[k]) for k in old) if type(old) is dict else zip(old, new, strict=True)
            )
    return True


def _is_same_whole(old: Any, new: Any) -> bool:
    if isinstance(old, BaseException):
        return error_text(old) == error_text(new)
    with suppress(Exception):
        if (old == new) is True:
            return True
    if isinstance(old, str | bytes | int):
        return False
    from flowfn._codec.identity.exact import ExactWalk

    with suppress(Exception):
        return ExactWalk().encode(old) == ExactWalk().encode(new)
    return False
