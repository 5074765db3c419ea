"""The content of a pandas column, the same whichever dtypes a version of pandas prefers."""

from __future__ import annotations

import sys
from typing import Any

from flowfn._codec.format1.arrays import pandas_values


def lasting_values(column: Any) -> Any:
    """A column's values. pandas 3 gives text its own dtype, and times a coarser unit, than 2."""
    pandas, dtype = sys.modules["pandas"], column.dtype
    if isinstance(dtype, pandas.StringDtype) or (
        dtype.name == "object" and pandas.api.types.infer_dtype(column) in ("string", "empty")
    ):
        return "text", column.to_numpy(dtype=object, na_value=None).tolist()
    if getattr(dtype, "tz", None) is not None:
        return str(dtype.tz), _microseconds(column.to_numpy(dtype=dtype.base))
    if isinstance(dtype, sys.modules["numpy"].dtype) and dtype.kind in "mM":
        return _microseconds(column.to_numpy())
    return pandas_values(column)


def _microseconds(times: Any) -> Any:
    converted = times.astype(f"{times.dtype.kind}8[us]")
    is_exact = (converted.astype(times.dtype).view("i8") == times.view("i8")).all()
    return converted if is_exact else times
