"""Pickle, with names that survive a restart, records that may gain fields, and whole errors.

Stored pickles call `local_class` by name, so it cannot be moved or renamed.
"""

from __future__ import annotations

import functools
import io
import os
import pickle
import sys
import types
import weakref
from typing import Any

from flowfn._codec.classes import name_of
from flowfn._codec.exceptions import reduce_error
from flowfn._codec.preview import preview_error
from flowfn._codec.records import is_restorable, reduce_record
from flowfn._codec.references import (
    SCRIPT_MODULES,
    from_script,
    is_running_script,
    look_up,
    redefined_class,
    script_name,
)
from flowfn._model.errors import SerializationError

_PROTOCOL = 5
# This one has no frames, which would double the size of a small value.
_SCALAR_PROTOCOL = 3
_SCALARS = frozenset({type(None), bool, int, float})

_token_of_class: weakref.WeakKeyDictionary[type, bytes] = weakref.WeakKeyDictionary()
_class_of_token: weakref.WeakValueDictionary[bytes, type] = weakref.WeakValueDictionary()


class _Rules:
    """What both picklers do differently from pickle."""

    is_trial = False  # only finding out whether a part of an error can be stored
    is_class_body = False
    latest: object = None

    def reducer_override(self, obj: Any) -> Any:
        cls = type(obj)
        if issubclass(cls, type) or cls is types.FunctionType:
            module, qualname = obj.__module__, obj.__qualname__
            if module in SCRIPT_MODULES and look_up(sys.modules.get(module), qualname) is obj:
                return from_script, (script_name(), qualname)
            return self.reduce_code(obj)
        self.latest = obj
        if issubclass(cls, BaseException):
            # Any error can be stored, so a trial need not follow one, perhaps in a circle.
            return (Exception, ()) if self.is_trial else reduce_error(obj, _survives)
        if cls is io.TextIOWrapper:
            raise TypeError("it is an open file")  # cloudpickle would give back a StringIO
        return reduce_record(obj) if is_restorable(cls) else NotImplemented

    def reduce_code(self, obj: Any) -> Any:
        return NotImplemented


class _Pickler(_Rules, pickle.Pickler):
    pass


@functools.cache
def _cloud_pickler() -> Any:
    import cloudpickle  # type: ignore[import-untyped]

    class CloudPickler(_Rules, cloudpickle.Pickler):  # type: ignore[misc]
        def reduce_code(self, obj: Any) -> Any:
            reduced = cloudpickle.Pickler.reducer_override(self, obj)
            has_body = reduced is not NotImplemented and len(reduced) > 2
            if has_body and isinstance(obj, type) and not self.is_class_body:
                token = _token_of_class.setdefault(obj, os.urandom(16))
                _class_of_token[token] = obj
                return local_class, (token, obj.__qualname__, _dump_class(obj))
            return without_bystanders(obj, reduced)

    return CloudPickler


def without_bystanders(obj: object, reduced: Any) -> Any:
    """A pydantic class keeps all locals of the function that defined it, secrets among them."""
    if reduced is not NotImplemented and len(reduced) > 2 and isinstance(obj, type):
        attributes = reduced[2][0]
        if "__pydantic_parent_namespace__" in attributes:
            attributes["__pydantic_parent_namespace__"] = None
    return reduced


def _dump_class(cls: type) -> bytes:
    file = io.BytesIO()
    pickler = _cloud_pickler()(file, _PROTOCOL)
    pickler.is_class_body = True
    pickler.dump(cls)
    return file.getvalue()


def local_class(token: bytes, qualname: str, definition: bytes) -> type:
    """The class itself if this process has it. cloudpickle would overwrite its attributes."""
    cls = _class_of_token.get(token)
    cls = redefined_class(qualname, anywhere=cls is None) or cls
    if cls is None:
        cls = _class_of_token[token] = _Unpickler(io.BytesIO(definition)).load()
        cls.__qualname__ = qualname  # cloudpickle loses it, and fingerprints need it
        _token_of_class[cls] = token
    return cls


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module not in sys.modules and is_running_script(module):
            found = look_up(sys.modules["__main__"], name)
            if found is not None:
                return found
        try:
            return super().find_class(module, name)
        except (ImportError, AttributeError) as error:
            raise SerializationError(
                f"the stored value needs {module}.{name}, which cannot be found "
                f"({preview_error(error)}); if it was renamed, keep the old name as an alias"
            ) from error


def dumps(value: object, *, is_trial: bool = False) -> bytes:
    cls = type(value)
    if cls in _SCALARS or (cls is str and len(value) < 256):  # type: ignore[arg-type]
        return pickle.dumps(value, _SCALAR_PROTOCOL)
    file = io.BytesIO()
    pickler = _Pickler(file, _PROTOCOL)
    if is_trial:
        pickler.is_trial = True
    try:
        pickler.dump(value)
    except MemoryError:
        raise
    except Exception:
        pass
    else:
        return file.getvalue()
    return _dumps_with_code(value, is_trial)


def _dumps_with_code(value: object, is_trial: bool) -> bytes:
    file = io.BytesIO()
    pickler = _cloud_pickler()(file, _PROTOCOL)
    pickler.is_trial = is_trial
    try:
        pickler.dump(value)
    except MemoryError:
        raise
    except Exception as error:
        raise SerializationError(_refusal(value, pickler.latest, error)) from error
    return file.getvalue()


def _refusal(value: object, culprit: object, error: Exception) -> str:
    outer = name_of(type(value))
    if isinstance(error, RecursionError) or isinstance(error.__cause__, RecursionError):
        return f"a value of type {outer} cannot be stored: it is nested too deeply"
    if culprit is None or culprit is value:
        return f"a value of type {outer} cannot be stored: {preview_error(error)}"
    inner = name_of(type(culprit))
    return f"a value of type {inner}, inside the {outer}, cannot be stored: {preview_error(error)}"


def loads(data: bytes) -> Any:
    try:
        if data[:2] == b"\x80\x03":
            return pickle.loads(data)
        return _Unpickler(io.BytesIO(data)).load()
    except (SerializationError, MemoryError):
        raise
    except Exception as error:
        raise SerializationError(
            f"the stored value cannot be loaded: {preview_error(error)}"
        ) from error


def _survives(value: object) -> bool:
    if type(value) in _SCALARS or type(value) in (str, bytes):
        return True
    try:
        loads(dumps(value, is_trial=True))
    except SerializationError:
        return False
    return True
