"""Pickle for the trip to a worker and back.

The journal names what a script defines. A worker may not have the script, so here it goes by value.
"""

from __future__ import annotations

import inspect
import io
import marshal
import pickle
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property, lru_cache, partial
from importlib import import_module
from types import CodeType, FunctionType
from typing import Any

import cloudpickle  # type: ignore[import-untyped]

from flowfn._codec.exceptions import succeeds
from flowfn._codec.pickling import Reducers, reduce_by_value
from flowfn._codec.references import SCRIPT_MODULES, from_script, look_up, script_name
from flowfn._concurrency import forks
from flowfn._lowlevel import steps
from flowfn._lowlevel.decorated import Decorated

_MOST_DECORATORS = 20
_Cached = type(cache(abs))

# The classes that have travelled by value: from this process, and to it.
_own: weakref.WeakSet[type] = weakref.WeakSet()
_received: weakref.WeakSet[type] = weakref.WeakSet()
forks.in_child(_own.clear)


class _Pickler(Reducers, cloudpickle.Pickler):  # type: ignore[misc]
    is_reply = False

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if reduced := self.reduce_special(obj, can_travel):
            return reduced
        if kind is io.TextIOWrapper and obj not in (sys.stdout, sys.stderr):
            raise TypeError("it is an open file")  # cloudpickle would send a copy of its text.
        if kind is CodeType:  # cloudpickle may drop the file's name, which tracebacks need.
            return marshal.loads, (marshal.dumps(obj),)
        if issubclass(kind, type):
            return self._reduce_class(obj)
        if issubclass(kind, FunctionType | _Cached | Decorated) and (address := _address(obj)):
            return _find, address
        if kind is _Cached:  # pickle would name it, and the worker may lack it or have an old one.
            return _cache_anew, (obj.__wrapped__, obj.cache_parameters())
        if kind is cached_property:  # Before Python 3.12, it holds a lock.
            return cached_property, (obj.func,), {"attrname": obj.attrname}
        if issubclass(kind, Decorated) and not obj._receiver:
            return _Uncallable, (obj._given,)
        return reduce_by_value(obj, super().reducer_override)

    def _reduce_class(self, cls: type) -> Any:
        is_going_home = self.is_reply and cls.__module__ in SCRIPT_MODULES
        if is_going_home and look_up(sys.modules["__main__"], cls.__qualname__) is cls:
            return from_script, (script_name(), cls.__qualname__)
        reduced = reduce_by_value(cls, super().reducer_override)
        if reduced is NotImplemented or len(reduced) < 6:
            return reduced
        if cls not in _received:
            _own.add(cls)
        return *reduced[:5], partial(_fill_class, reduced[5])


def _cache_anew(fn: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return lru_cache(**parameters)(fn)


def _fill_class(fill: Callable[[type, Any], object], cls: type, state: Any) -> None:
    """cloudpickle knows a class that comes home, but would overwrite its methods with copies."""
    if cls not in _own:
        _received.add(cls)
        fill(cls, state)


def _address(obj: Any) -> tuple[str, str, int] | None:
    """Where a worker can import it from, and under how many decorators it lies there."""
    module = str(obj.__module__)
    by_value = (*SCRIPT_MODULES, *cloudpickle.list_registry_pickle_by_value())
    if obj is _find or any(f"{module}.".startswith(f"{name}.") for name in by_value):
        return None
    found = look_up(sys.modules.get(module), obj.__qualname__)
    for depth in range(_MOST_DECORATORS):
        if found is obj:
            return module, obj.__qualname__, depth
        found = look_up(found, "__wrapped__")
    return None


def _find(module: str, qualname: str, depth: int) -> Any:
    found = look_up(import_module(module), qualname + ".__wrapped__" * depth)
    if found is None:
        raise ImportError(f"{module} has no {qualname} here, or another version of it")
    return found


class _Uncallable(Decorated):
    """A task or flow in a worker, where only `.fn` is of use. Its options could not travel."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        super().__init__(fn, partial(_Uncallable), awaits=False)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        steps.refuse_if_remote(f"{self.__name__}()")
        raise TypeError(f"{self.__name__}() was sent to another process, where only .fn works.")

    map = amap = invoke = ainvoke = thread = __call__

    def __get__(self, instance: object, owner: type | None = None) -> _Uncallable:
        return self._bind(instance, owner)


def pack(value: object, *, is_reply: bool = False, is_trial: bool = False) -> bytes:
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.is_reply, pickler.is_trial = is_reply, is_trial
    pickler.dump(value)
    return file.getvalue()


def can_travel(value: object) -> bool:
    return succeeds(lambda: pickle.loads(pack(value, is_trial=True)))


def stuck_variable(fn: object) -> str | None:
    """The variable that keeps a function from travelling, even through the functions it calls."""
    waiting, seen = [fn], set()
    while waiting:
        if not inspect.isfunction(fn := waiting.pop()) or fn in seen:
            continue
        seen.add(fn)
        with suppress(ValueError):  # An enclosed variable is not yet bound.
            used = inspect.getclosurevars(fn)
            for name, value in {**used.globals, **used.nonlocals}.items():
                if can_travel(value):
                    continue
                if not inspect.isfunction(value):
                    return name
                waiting.append(value)
    return None
