"""Encodings of arrays and data frames, by content and whatever their layout in memory."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from flowfn._codec.encoding import Steps, each, joined, sized, text


def standard_array(value: Any) -> bytes:
    return joined(b"A", [text(value.typecode), sized(b"b", memoryview(value).cast("B"))])


def memory(value: memoryview) -> bytes:
    flat = value.cast("B") if value.c_contiguous and value.nbytes else value.tobytes()
    return joined(b"M", [text(f"{value.format}{value.shape}"), sized(b"b", flat)])


def numpy_array(value: Any) -> bytes | Steps:
    numpy = sys.modules["numpy"]
    if type(value) is not numpy.ndarray and not isinstance(value, numpy.memmap):
        # A subclass may add a meaning, such as a unit.
        return each(b"a", [type(value), getattr(value, "__dict__", {}), numpy.asarray(value)])
    dtype, shape = value.dtype, value.shape
    if dtype.names:
        # Field by field, as the padding between fields holds arbitrary bytes.
        return each(b"a", [shape, *((name, value[name]) for name in dtype.names)])
    if dtype.hasobject or dtype.kind == "T":
        return each(b"a", [shape, dtype.kind, value.ravel().tolist()])
    if dtype.char in "gG":
        # Long doubles are padded too.
        return each(b"a", [shape, dtype.char, value.astype(str)])
    flat = numpy.ascontiguousarray(value, dtype.newbyteorder("<")).reshape(-1)
    content = memoryview(flat.view("u1")) if flat.nbytes else b""
    return joined(b"a", [text(f"{flat.dtype.str}{shape}"), sized(b"b", content)])


def numpy_scalar(value: Any) -> Steps:
    return each(b"n", [sys.modules["numpy"].asarray(value)])


def masked_array(value: Any) -> Steps:
    return each(b"m", [sys.modules["numpy"].ma.getmaskarray(value), value.filled()])


def pandas_values(column: Any) -> Any:
    dtype = column.dtype
    if isinstance(dtype, sys.modules["numpy"].dtype):
        return column.to_numpy()
    if dtype.name == "category":
        return dtype.categories, bool(dtype.ordered), getattr(column, "array", column).codes
    if getattr(dtype, "tz", None) is not None:
        return str(dtype), column.to_numpy(dtype=dtype.base)
    if isinstance(dtype, sys.modules["pandas"].StringDtype):
        # Its own `tolist` may make a Python call for each item.
        return str(dtype), sys.modules["numpy"].asarray(column, object).tolist()
    return str(dtype), column.tolist()


def pandas_frame(value: Any, values: Callable[[Any], Any] = pandas_values) -> Steps:
    columns = (values(column) for _, column in value.items())
    return each(b"P", ["frame", value.columns, value.index, *columns])


def pandas_series(value: Any, values: Callable[[Any], Any] = pandas_values) -> Steps:
    return each(b"P", ["series", value.name, value.index, values(value)])


def pandas_index(value: Any, values: Callable[[Any], Any] = pandas_values) -> Steps:
    if _is_positions(value):
        return each(b"P", ["positions", value.name, len(value)])
    levels = (values(value.get_level_values(level)) for level in range(value.nlevels))
    return each(b"P", ["index", list(value.names), *levels])


def _is_positions(index: Any) -> bool:
    ranged = sys.modules["pandas"].RangeIndex
    if type(index) is ranged:
        return range(index.start, index.stop, index.step) == range(len(index))
    is_int64 = index.dtype.kind != "O" and index.dtype == "int64"  # Text is slow to compare.
    return bool(is_int64 and index.equals(ranged(len(index))))


def pandas_array(value: Any, values: Callable[[Any], Any] = pandas_values) -> Steps:
    return each(b"P", ["array", values(value)])
