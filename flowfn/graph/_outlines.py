"""A run's outline: what a reader that has only the database needs, to fold a state from updates.

It names each key's reducer. A name is never imported, as the journal's notes are not signed: it
finds a graph or an agent that this process has defined, or one of a few well-known functions.
"""

from __future__ import annotations

import inspect
import operator
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar, cast

from flowfn._codec.format1.objects import closure_of
from flowfn._lowlevel import AttemptHandle
from flowfn.graph._channels import DeltaChannel
from flowfn.graph._messages import add_messages
from flowfn.graph._schema import Key, Keys

S = TypeVar("S")

Outline = dict[str, Any]
OUTLINE = "outline"
"""The note that holds it."""

_KNOWN: dict[str, Callable[..., Any]] = {
    each.__name__: each
    for each in (add_messages, operator.add, operator.or_, list, dict, set, tuple, str, int, float)
}


class Unknown:
    """The value of a key whose reducer this process does not have."""

    def __repr__(self) -> str:
        return "<unknown: this process lacks the key's reducer>"


def outline_of(keys: Keys) -> dict[str, list[Any]]:
    return {
        name: [_name(key.reducer), _name(key.empty), bool(key.default)] if key.reducer else []
        for name, key in keys.items()
    }


def keys_from(outlined: dict[str, list[Any]]) -> Keys:
    return Keys({name: _key(*each) if each else Key() for name, each in outlined.items()})


def note_outline(attempt: AttemptHandle, outline: Outline) -> None:
    if attempt.journal.notes.get(OUTLINE) != outline:
        attempt.note(OUTLINE, outline)


_defined: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def remember(schema: object) -> None:
    """Offer the reducers of a graph's plan or an agent's schema, for as long as that lives."""
    _defined[id(schema)] = schema


def defined(kind: type[S], outline: Outline) -> S | None:
    """The newest plan or schema of this process that has this outline.

    None too if several have it whose reducers differ, as those that one function makes may.
    """
    alive = filter(None, (ref() for ref in reversed(_defined.valuerefs())))
    fitting: list[Any] = [
        each for each in alive if each.outline() == outline and isinstance(each, kind)
    ]
    reducers = [[_essence(key.reducer) for key in each.keys.values()] for each in fitting]
    with suppress(Exception):  # What a reducer holds may have no plain answer to `==`.
        if fitting and all(each == reducers[0] for each in reducers[1:]):
            return cast(S, fitting[0])
    return None


def _essence(fn: Any, depth: int = 3) -> Any:
    """What is equal for two functions that were made apart and do the same."""
    inner = partial(_essence, depth=depth - 1)
    if depth and isinstance(fn, DeltaChannel):
        return inner(fn.reducer)
    if depth and isinstance(fn, partial):
        return inner(fn.func), fn.args, fn.keywords
    if depth and inspect.isfunction(fn):
        code, held = fn.__code__, [inner(each) for each in closure_of(fn).values()]
        return code.co_code, code.co_consts, code.co_names, fn.__defaults__, fn.__kwdefaults__, held
    return fn


def _name(fn: Any) -> str | None:
    if fn is None:
        return None
    name = getattr(fn, "__qualname__", type(fn).__qualname__)
    return name if _KNOWN.get(name) is fn else f"{getattr(fn, '__module__', '')}:{name}"


def _key(reducer: str, empty: str | None, has_default: bool) -> Key:
    default = Unknown if has_default else None  # Its value is in the journal.
    if reducer in _KNOWN and (empty is None or empty in _KNOWN):
        return Key(_KNOWN[reducer], _KNOWN.get(empty or ""), default)
    return Key(lambda *_: Unknown(), _KNOWN.get(empty, Unknown) if empty else None, default)
