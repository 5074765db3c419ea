"""Pickle, with names that survive a restart, records that may gain fields, and whole errors.

Stored pickles call `local_class` by name, so it cannot be moved or renamed.
"""

from __future__ import annotations

import functools
import importlib
import io
import operator
import os
import pickle
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any, ForwardRef, NoReturn

from flowfn._codec import references
from flowfn._codec.annotations import annotations_of
from flowfn._codec.classes import name_of, per_class
from flowfn._codec.credentials import Credentials
from flowfn._codec.exceptions import Storable, reduce_error, succeeds
from flowfn._codec.moved import RENAMED, present_name
from flowfn._codec.pages import Page, Pages, reducer_of
from flowfn._codec.preview import preview_error
from flowfn._codec.records import is_restorable, record_reducer
from flowfn._codec.references import SCRIPT_MODULES, from_script, look_up, script_name
from flowfn._model.errors import SerializationError

_PROTOCOL = 5
# This one has no frames, which would double the size of a small value.
_SCALAR_PROTOCOL = 3
# Another Python would crash on this one's bytecode. So a pickle that holds code is followed by a
# line with this name. Pickle ignores what follows its final ".", and the name never ends in one.
_IMPLEMENTATION = "Python" if sys.implementation.name == "cpython" else sys.implementation.name
_PYTHON = f"{_IMPLEMENTATION} {sys.version_info.major}.{sys.version_info.minor}".encode()
_SCALARS = frozenset({type(None), bool, int, float})
# What these packages define is data, and is known to load.
_DATA_PACKAGES = frozenset({
    "array", "builtins", "collections", "datetime", "decimal", "fractions", "numpy", "pandas",
    "pathlib", "polars", "pyarrow", "scipy", "torch", "uuid", "zoneinfo",
})  # fmt: skip

_token_of_class: weakref.WeakKeyDictionary[type, bytes] = weakref.WeakKeyDictionary()
_class_of_token: weakref.WeakValueDictionary[bytes, type] = weakref.WeakValueDictionary()


@per_class
def _surely_loads(cls: type) -> bool:
    """Whether loading an instance runs no code that could fail. Its parts are asked in turn."""
    if issubclass(cls, BaseException):
        return False
    if is_restorable(cls):  # In a circle, one that has a hash may be asked for it while blank.
        return cls.__new__ is object.__new__ and cls.__hash__ in (None, object.__hash__)
    return cls is Page or str(cls.__module__).partition(".")[0] in _DATA_PACKAGES


@per_class
def _sure_reducer(cls: type) -> Callable[[Any], Any] | None:
    """One question in place of several, as a conversation has thousands of records."""
    return record_reducer(cls) if is_restorable(cls) and _surely_loads(cls) else None


class Reducers:
    """The reducers of errors, pages and forward references, for the journal and for executors."""

    is_trial = False  # only finding out whether a part of an error can be stored

    @functools.cached_property
    def _linked(self) -> dict[int, BaseException]:
        return {}

    @functools.cached_property
    def _pages(self) -> Pages:
        return {}

    def reduce_special(self, obj: Any, storable: Storable) -> Any:
        cls = type(obj)
        if issubclass(cls, BaseException):
            # Any error can be stored, so a trial need not follow one, perhaps in a circle.
            return (Exception, ()) if self.is_trial else reduce_error(obj, storable, self._linked)
        if cls is ForwardRef:  # Python 3.14's holds all the globals of its module.
            return ForwardRef, (obj.__forward_arg__,)
        reducer = reducer_of(cls)
        return None if reducer is None else reducer(obj, self._pages)


def credentials_in(error: BaseException) -> Credentials:
    return Credentials(
        error, lambda: functools.partial(Reducers().reduce_special, storable=_survives)
    )


class _Rules(Reducers):
    """The overrides that both picklers share. Pickle never asks them about plain data."""

    is_class_body = False
    holds_code = False
    latest: object = None
    _clean: BaseException | None = None
    unverified: dict[type, object] | None = None
    """An instance of each class that might not load."""

    def reducer_override(self, obj: Any) -> Any:
        cls = type(obj)
        if reduce := _sure_reducer(cls):
            self.latest = obj
            return reduce(obj)
        if issubclass(cls, type) or cls is types.FunctionType:
            module, qualname = obj.__module__, obj.__qualname__
            if module in SCRIPT_MODULES and look_up(sys.modules.get(module), qualname) is obj:
                return from_script, (script_name(), qualname)
            return self.reduce_code(obj)
        self.latest = obj
        if cls is types.CodeType:
            self.holds_code = True
        if not _surely_loads(cls):
            if self.unverified is None:
                self.unverified = {}
            self.unverified[cls] = obj
            if reduced := self._reduce_to_clean(obj) or self.reduce_special(obj, _survives):
                return reduced
        if cls is io.TextIOWrapper:
            raise TypeError("it is an open file")  # cloudpickle would give back a StringIO
        return record_reducer(cls)(obj) if is_restorable(cls) else NotImplemented

    def _reduce_to_clean(self, obj: Any) -> Any:
        """Store an error as a copy of it that has no credentials."""
        is_new = issubclass(type(obj), BaseException) and id(obj) not in self._linked
        if is_new and not self.is_trial and obj is not self._clean:
            self._clean = credentials_in(obj).copy_without()
            if self._clean is not obj:
                return operator.getitem, ((self._clean,), 0)
        return None

    def reduce_code(self, obj: Any) -> Any:
        return NotImplemented

    def finish(self, file: io.BytesIO) -> bytes:
        if self.holds_code or self.is_class_body:
            file.write(b"\n" + _PYTHON)
        return file.getvalue()


class _Pickler(_Rules, pickle.Pickler):
    pass


def reduce_by_value(obj: Any, reduce: Callable[[Any], Any]) -> Any:
    """Reduce a class or a function with `reduce`, cloudpickle's own rule, and fix what it gives."""
    try:
        reduced = reduce(obj)
    except Exception:
        if type(obj) is not types.FunctionType:
            raise
        return reduce(_with_readable_annotations(obj))
    if reduced is not NotImplemented and len(reduced) > 2 and isinstance(obj, type):
        attributes = reduced[2][0]
        # A pydantic class keeps all locals of the function that defined it, secrets among them.
        if "__pydantic_parent_namespace__" in attributes:
            attributes["__pydantic_parent_namespace__"] = None
        if sys.version_info >= (3, 14):  # cloudpickle drops those that nobody has read yet.
            attributes["__annotations__"] = annotations_of(obj)
    return reduced


def _with_readable_annotations(fn: types.FunctionType) -> types.FunctionType:
    """A copy, as on Python 3.14 cloudpickle fails on an annotation that names what is missing."""
    copy = types.FunctionType(fn.__code__, fn.__globals__, closure=fn.__closure__)
    for name in ("name", "qualname", "module", "doc", "defaults", "kwdefaults", "dict"):
        setattr(copy, f"__{name}__", getattr(fn, f"__{name}__"))
    copy.__annotations__ = annotations_of(fn)
    return copy


@functools.cache
def _cloud_pickler() -> Any:
    import cloudpickle  # type: ignore[import-untyped]

    class CloudPickler(_Rules, cloudpickle.Pickler):  # type: ignore[misc]
        def reduce_code(self, obj: Any) -> Any:
            reduced = reduce_by_value(obj, super(_Rules, self).reducer_override)
            has_body = reduced is not NotImplemented and len(reduced) > 2
            if has_body and isinstance(obj, type) and not self.is_class_body:
                token = _token_of_class.setdefault(obj, os.urandom(16))
                _class_of_token[token] = obj
                return local_class, (token, obj.__qualname__, _dump_class(obj))
            return reduced

    return CloudPickler


def _dump_class(cls: type) -> bytes:
    file = io.BytesIO()
    pickler = _cloud_pickler()(file, _PROTOCOL)
    pickler.is_class_body = True
    pickler.dump(cls)
    definition: bytes = pickler.finish(file)
    return definition


def local_class(token: bytes, qualname: str, definition: bytes) -> type:
    """The class itself if this process has it. cloudpickle would overwrite its attributes."""
    cls = _class_of_token.get(token)
    cls = references.redefined_class(qualname, anywhere=cls is None) or cls
    if cls is None:
        cls = _class_of_token[token] = _load(definition)
        cls.__qualname__ = qualname  # cloudpickle loses it, and fingerprints need it
        _token_of_class[cls] = token
    return cls


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_script = module not in sys.modules and references.is_running_script(module)
        if is_script and (found := look_up(sys.modules["__main__"], name)) is not None:
            return found
        if name == "subimport" and module.startswith("cloudpickle"):  # A function names a module.
            return lambda imported: importlib.import_module(present_name(imported, ""))
        try:
            present = RENAMED.get(f"{module}.{name}", name)
            return super().find_class(present_name(module, name), present)
        except (ImportError, AttributeError) as error:
            raise SerializationError(
                f"the stored value needs {module}.{name}, which cannot be found "
                f"({preview_error(error)}); if it was renamed, keep the old name as an alias"
            ) from error


def _load(data: bytes) -> Any:
    if bytes(data[-1:]).isdigit() and (written := data[data.rfind(b"\n") + 1 :]) != _PYTHON:
        raise SerializationError(
            f"the stored value holds code, such as a lambda or a local class, that only "
            f"{written[:40].decode()} can load, and this is {_PYTHON.decode()}"
        )
    return _Unpickler(io.BytesIO(data)).load()


def dumps(value: object, *, is_trial: bool = False) -> bytes:
    """Pickle a value. One that holds more than plain data is loaded once, to see that it can be."""
    cls = type(value)
    if cls in _SCALARS or (cls is str and len(value) < 256):  # type: ignore[arg-type]
        return pickle.dumps(value, _SCALAR_PROTOCOL)
    data, unverified = _dump(value, is_trial)
    if unverified and (problem := _load_problem(data, unverified)):
        # The innermost comes last.
        parts = (part for part in reversed(unverified.values()) if not _loads_alone(part))
        reason = f"it can be pickled, but not loaded again ({preview_error(problem)})"
        raise _refusal(value, next(parts, None), reason) from problem
    return data


def _load_problem(data: bytes, unverified: dict[type, object]) -> BaseException | None:
    # When the copy is dropped, its finalizer could close or delete what the original still uses.
    if any(hasattr(cls, "__del__") and not issubclass(cls, io.IOBase) for cls in unverified):
        return None
    try:
        loads(data)
    except SerializationError as error:
        return error.__cause__ or error
    return None


def _loads_alone(part: object) -> bool:
    return succeeds(lambda: loads(_dump(part, is_trial=False)[0]), refusal=SerializationError)


def _dump(
    value: object, is_trial: bool, pickler_class: Any = _Pickler
) -> tuple[bytes, dict[type, object] | None]:
    """Try pickle, and then cloudpickle, which also takes code and is slow to import."""
    file = io.BytesIO()
    pickler = pickler_class(file, _PROTOCOL)
    pickler.is_trial = is_trial
    try:
        pickler.dump(value)
        return pickler.finish(file), pickler.unverified
    except MemoryError:
        raise
    except Exception as error:
        if pickler_class is not _Pickler:
            if isinstance(error, RecursionError) or isinstance(error.__cause__, RecursionError):
                raise _refusal(value, None, "it is nested too deeply") from error
            raise _refusal(value, pickler.latest, preview_error(error)) from error
    return _dump(value, is_trial, _cloud_pickler())


def _refusal(value: object, culprit: object, reason: str) -> SerializationError:
    what = name_of(type(value))
    if culprit is not None and culprit is not value:
        what = f"{name_of(type(culprit))}, inside the {what},"
    return SerializationError(f"a value of type {what} cannot be stored: {reason}")


def fail(what: str, error: Exception) -> NoReturn:
    """Raise a `SerializationError` that says what went wrong, unless this error needs none."""
    if isinstance(error, SerializationError | MemoryError):
        raise error
    raise SerializationError(f"{what}: {preview_error(error)}") from error


def loads(data: bytes) -> Any:
    try:
        return pickle.loads(data) if data[:2] == b"\x80\x03" else _load(data)
    except Exception as error:
        fail("the stored value cannot be loaded", error)


def _survives(value: object) -> bool:
    if type(value) in _SCALARS or type(value) in (str, bytes):
        return True
    return succeeds(lambda: dumps(value, is_trial=True), refusal=SerializationError)
