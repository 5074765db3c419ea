"""The columns of pandas, read alike in pandas 2 and 3, whose dtypes of text and times differ."""

from __future__ import annotations

import sys
from operator import countOf
from typing import Any

from flowfn._codec.encoding import Steps, each, joined, sized
from flowfn._codec.format1.arrays import pandas_frame, pandas_values

# These choose how a column of text is encoded, so they are part of the storage format.
_BLOCK, _SAMPLED, _LONGEST_TEXT = 4096, 64, 4096


class Columns:
    """A reader of columns. Text is slow to read, so it knows a column whose cells it has met."""

    __slots__ = ("_packed",)

    def __init__(self) -> None:
        # By the addresses of cells that cannot change, which are kept so that none is used again.
        self._packed: dict[object, tuple[object, bytes]] = {}

    def frame(self, frame: Any) -> Steps:
        if not hasattr(frame, "_iter_column_arrays"):  # It is private, and spares us a Series each.
            return pandas_frame(frame, self.values)
        columns = map(self.values, frame._iter_column_arrays())
        return each(b"P", ["frame", frame.columns, frame.index, *columns])

    def values(self, column: Any) -> Any:
        """What a series, an index or the array of one counts by."""
        pandas, numpy, dtype = sys.modules["pandas"], sys.modules["numpy"], column.dtype
        if isinstance(dtype, pandas.StringDtype):
            return self._texts(getattr(column, "array", column))
        if getattr(dtype, "tz", None) is not None:
            return str(dtype.tz), _microseconds(column.to_numpy(dtype=dtype.base))
        if not isinstance(dtype, numpy.dtype):
            is_object = dtype.name == "object"  # The `array` of a series of objects
            return self._objects(numpy.asarray(column)) if is_object else pandas_values(column)
        cells = numpy.asarray(column)
        if dtype.kind == "O":
            return self._objects(cells)
        return _microseconds(cells) if dtype.kind in "mM" else cells

    def _texts(self, array: Any) -> Any:
        if array.dtype.storage == "python":
            packed = self._packed_cells(sys.modules["numpy"].asarray(array))
        else:  # Arrow's arrays never change: an assignment makes another.
            packed = self._pack(id(arrow := array.__arrow_array__()), arrow, array)
        return packed or _with_gaps(array)

    def _objects(self, cells: Any) -> Any:
        pandas = sys.modules["pandas"]
        if packed := self._packed_cells(cells):
            return packed
        if pandas.api.types.infer_dtype(cells) in ("string", "empty"):
            return _with_gaps(pandas.Series(cells, dtype=object))
        return cells

    def _packed_cells(self, cells: Any) -> bytes | None:
        return self._pack(cells.tobytes(), None, cells)

    def _pack(self, key: object, arrow: object, array: Any) -> bytes | None:
        if key not in self._packed:
            cells = sys.modules["numpy"].asarray(array, object).tolist()
            if (packed := _packed_texts(cells)) is None:
                return None
            self._packed[key] = cells if arrow is None else arrow, packed
        return self._packed[key][1]


def _with_gaps(column: Any) -> Any:
    return "text", column.to_numpy(dtype=object, na_value=None).tolist()


def _packed_texts(cells: list[Any]) -> bytes | None:
    """Encode short texts that have no gaps, in blocks. Any other cells give None."""
    numpy, parts = sys.modules["numpy"], []
    for start in range(0, len(cells), _BLOCK):
        block = cells[start : start + _BLOCK]
        if countOf(map(type, block), str) < len(block):
            return None
        if max(map(len, block[::_SAMPLED])) > _LONGEST_TEXT:  # To join them would be a large copy.
            return None
        data = "\0".join(block).encode("utf-8", "surrogatepass")
        if len(data) - numpy.count_nonzero(numpy.frombuffer(data, "u1")) >= len(block):
            return None  # A text holds the separator.
        parts.append(sized(b"s", data))
    return joined(b"*s", parts)


def _microseconds(times: Any) -> Any:
    converted = times.astype(f"{times.dtype.kind}8[us]")
    is_exact = (converted.astype(times.dtype).view("i8") == times.view("i8")).all()
    return converted if is_exact else times
