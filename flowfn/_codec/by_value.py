"""Fixes to how cloudpickle takes code apart, which both the journal and executors use."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable
from typing import Any

from flowfn._codec.annotations import annotations_of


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
