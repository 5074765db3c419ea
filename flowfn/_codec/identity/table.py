"""The lookup of what a class's objects are, in what `identify` was told and in `libraries`."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from flowfn._codec.classes import lineage
from flowfn._codec.identity.entries import Data, Entry, Handle, Ignoring, UnreadableError, View
from flowfn._model.errors import UsageError
from flowfn._model.typevars import T

Choice = Callable[[Any], Entry | None]
"""Picks the entry where the class does not settle it, as with a file that is open for writing."""

_BUILT_IN = (object, type(None), bool, int, float, str, bytes, list, tuple, dict, set, frozenset)

_identified: weakref.WeakKeyDictionary[type, Data | Ignoring] = weakref.WeakKeyDictionary()

# By the id of a class. The weak reference removes the item before that id can be used again.
_found: dict[int, tuple[Entry | Choice | None, object]] = {}


def entry_of(value: object) -> Entry | None:
    """What the table says of this value, or None if it is read as any other."""
    cls = type(value)
    found = (_found.get(id(cls)) or _remember(cls))[0]
    return found(value) if callable(found) else found


def ignored_in(cls: type) -> frozenset[str]:
    """The attributes that the user has said do not matter."""
    found = (_found.get(id(cls)) or _remember(cls))[0]
    return found.names if isinstance(found, Ignoring) else frozenset()


def is_handle(value: object) -> bool:
    return isinstance(entry_of(value), Handle)


def identify(
    cls: type[T],
    key: Callable[[T], object] | None = None,
    *,
    ignore: str | Iterable[str] | None = None,
) -> None:
    """Say what tells the objects of a class apart, when they are passed to a task.

    It holds for subclasses too, and replaces what flowfn knows of the class.

    Args:
        cls: The class, your own or a library's.
        key: A function of an object. The object counts by what that returns, at each call.
        ignore: In place of `key`, the attributes that do not count, such as a start time.
    """
    if not isinstance(cls, type):
        raise UsageError(
            f"identify() takes a class first, not an object of type {type(cls).__name__}."
        )
    if cls in _BUILT_IN:
        raise UsageError(
            f"identify() cannot change how every {cls.__name__} counts. "
            "Give the task key= or ignore= instead."
        )
    if (key is None) == (ignore is None):
        raise UsageError(
            f"identify() takes either a key, as in identify({cls.__name__}, lambda it: it.id), or "
            f"attributes to leave out, as in identify({cls.__name__}, ignore=['started_at'])."
        )
    if key is not None and not callable(key):
        raise UsageError(
            f"The key for {cls.__name__} must be a function of the object, such as "
            f"lambda it: it.id, not {key!r}."
        )
    global _found
    _identified[cls] = Ignoring(_attribute_names(ignore)) if key is None else Data(key)
    _found = {}  # A new one, so that a lookup under way in another thread cannot fill it.


def _attribute_names(given: object) -> frozenset[str]:
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(name, str) for name in names):
        raise UsageError(f"ignore= takes names of attributes, as in ['started_at'], not {given!r}.")
    return frozenset(map(str, names))


def _remember(cls: type) -> tuple[Entry | Choice | None, object]:
    found, number = _found, id(cls)
    item = found[number] = _look_up(cls), weakref.ref(cls, lambda _: found.pop(number, None))
    return item


def _look_up(cls: type) -> Entry | Choice | None:
    from flowfn._codec.identity import libraries  # Plain arguments never need it.

    said: list[Entry | Choice | None] = []
    for base, name in zip(cls.__mro__, lineage(cls), strict=True):
        if type(base).__hash__ is not None and base in _identified:
            said.append(_identified[base])
        elif "__flowfn_key__" in vars(base) and name not in libraries.TABLE:
            said.append(None)
    said.append(_guarded(libraries.look_up(cls)))
    if isinstance(said[0], Ignoring):  # A subclass also leaves out what its bases do.
        ignored = [entry.names for entry in said if isinstance(entry, Ignoring)]
        return Ignoring(frozenset().union(*ignored))
    return said[0]


def _guarded(entry: Entry | Choice | None) -> Any:
    """Wrap an entry, so that an object that is half made or of a new version fails no call."""
    if isinstance(entry, Data):
        return Data(partial(_read, entry.view), entry.is_cacheable)
    if isinstance(entry, Handle) and entry.target:
        return Handle(partial(_read, entry.target), entry.is_cacheable)
    return partial(_choose, entry) if callable(entry) else entry


def _choose(choice: Choice, value: object) -> Any:
    try:
        return _guarded(choice(value))
    except Exception:
        return _guarded(Data(choice, is_cacheable=False))  # Its view raises the error again.


def _read(view: View, value: object) -> object:
    try:
        return view(value)
    except (UnreadableError, UsageError):
        raise
    except Exception as error:
        raise UnreadableError(f"reading it raised {type(error).__name__}: {error}") from error
