"""Which kinds an object has."""

from __future__ import annotations

import array
import datetime as dt
import enum
import io
import random
import re
import types
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from typing import Any

from flowfn._codec.changes import contents
from flowfn._codec.changes.holders import ATTRIBUTES, CELLS, CONTAINERS, VARIABLE, Gradient
from flowfn._codec.changes.iterators import FILE, ITERATOR, Counted
from flowfn._codec.changes.kind import Holder, Kind
from flowfn._codec.classes import all_slots_of, lineage, nearest_in, per_class
from flowfn._codec.identity.table import is_handle
from flowfn._codec.identity.views import tensors

_ATOMS = (
    *(type(None), int, float, complex, str, bytes, range, enum.Enum, re.Pattern),
    *(dt.date, dt.time, dt.timedelta, dt.tzinfo, type, types.ModuleType),
)
_NAMED_ATOMS = {
    *("decimal.Decimal", "fractions.Fraction", "pathlib.PurePath", "uuid.UUID"),
    *("numpy.generic", "numpy.dtype", "numpy.ufunc", "pandas.Index", "pandas.NAType"),
}
_CODE = (types.FunctionType, types.MethodType, types.BuiltinFunctionType)
_HEAP_TYPE = 1 << 9

_ARRAY, _OPAQUE = contents.Array("array"), contents.Opaque("state")
_BUFFER, _MEMORY_FILE = contents.Buffer("buffer"), contents.MemoryFile("memory file")
_RANDOM, _NUMPY_RANDOM = contents.RandomState("random"), contents.NumpyRandomState("numpy random")
_COLUMNS, _FRAME = contents.Columns("columns"), contents.Frame("frame")
_TENSOR = (contents.Tensor("tensor"), Gradient("gradient"))
_QUEUE = (contents.QueueItems("backlog"),)
_OF_LIBRARIES: dict[str, tuple[Kind, ...]] = {
    "flowfn.Future": (),
    "flowfn.Decorated": (),
    **dict.fromkeys(("queue.Queue", "_queue.SimpleQueue", "asyncio.Queue"), _QUEUE),
    "numpy.memmap": (),  # Its content is in its file.
    "numpy.MaskedArray": (_ARRAY, ATTRIBUTES),
    "numpy.ndarray": (_ARRAY,),
    "numpy.Generator": (_NUMPY_RANDOM,),
    "numpy.RandomState": (_NUMPY_RANDOM,),
    "numpy.BitGenerator": (_NUMPY_RANDOM,),
    "pandas.NDFrame": (_FRAME,),
    "polars.DataFrame": (_OPAQUE,),
    "polars.Series": (_OPAQUE,),
    "PIL.Image": (_OPAQUE,),
    "torch.Tensor": _TENSOR,
}


@per_class
def is_atom(cls: type) -> bool:
    """Whether its objects never change, so that it does not matter which of two equals is held."""
    return issubclass(cls, _ATOMS) or not _NAMED_ATOMS.isdisjoint(lineage(cls))


def is_value(value: Any) -> bool:
    """Whether a copy of it is as good as itself."""
    cls = type(value)
    if cls is tuple or cls is frozenset:
        return all(map(is_value, value))
    return is_atom(cls) or (cls is types.FunctionType and not value.__closure__)


def kinds_of(node: Any) -> tuple[Kind, ...]:
    """The ways in which an object can change. One that has none is not entered."""
    kinds = _kinds_of_class(type(node))
    if type(node) in CONTAINERS or kinds in ((FILE,), (_MEMORY_FILE,), _QUEUE):
        return kinds
    if kinds == (_ARRAY,) and node.dtype.hasobject:
        return (CELLS,) if node.dtype == object else (_OPAQUE,)
    if kinds == _TENSOR and not tensors.is_dense(node):
        return (_OPAQUE,)
    return () if is_handle(node) else kinds


def holders_of(node: Any) -> list[Holder]:
    return [kind for kind in kinds_of(node) if isinstance(kind, Holder)]


def varies(cls: type) -> bool:
    """Whether objects of this one class may have different kinds."""
    return _kinds_of_class(cls) in ((_ARRAY,), _TENSOR)


def is_queue(node: object) -> bool:
    """Whether it is a queue, which is made to be shared, so that no step has it alone."""
    return kinds_of(node) == _QUEUE


def needs_counting(node: object) -> bool:
    return isinstance(node, Iterator) and kinds_of(node) == (ITERATOR,)


@per_class
def _kinds_of_class(cls: type) -> tuple[Kind, ...]:
    if (listed := nearest_in(_OF_LIBRARIES, cls)) is not None:
        return listed
    if issubclass(cls, _CODE):
        return ()
    if cls is types.CellType:
        return (VARIABLE,)
    if hasattr(cls, "_sa_class_manager"):
        return (_COLUMNS,)
    if issubclass(cls, io.StringIO | io.BytesIO):
        return (_MEMORY_FILE,)
    if issubclass(cls, io.IOBase):
        return (FILE,)
    own = (ATTRIBUTES,) if cls.__dictoffset__ or all_slots_of(cls) else ()
    if issubclass(cls, bytearray | array.array):
        return (_BUFFER, *own)
    if issubclass(cls, random.Random):
        return own if issubclass(cls, random.SystemRandom) else (_RANDOM, *own)
    if cls is not Counted and (base := plain_base(cls)) is not None:
        return (CONTAINERS[base], *own) if base in CONTAINERS else own
    if issubclass(cls, BaseException):
        return own
    return (ITERATOR,) if issubclass(cls, Iterator | AsyncIterator) else (_OPAQUE,)


@per_class
def plain_base(cls: type) -> Any:
    """The container or `object` that a class is built on, or None if it has other state in C."""
    for base in cls.__mro__:
        if base in CONTAINERS:
            return base
        is_known = base in (types.SimpleNamespace, defaultdict)
        if not (is_known or base.__basicsize__ == object.__basicsize__ or _is_python(base)):
            return None
    return types.SimpleNamespace if issubclass(cls, types.SimpleNamespace) else object


def _is_python(cls: type) -> bool:
    return bool(
        cls.__flags__ & _HEAP_TYPE
        and ("__slots__" in vars(cls) or cls.__dictoffset__)
        and not isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)
    )
