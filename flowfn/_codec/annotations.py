"""Reading signatures and annotations, which may name what is defined later, or never.

From Python 3.14 an annotation is evaluated when it is read, and by default such a name raises.
"""

from __future__ import annotations

import inspect
import sys
import types
import typing
from collections.abc import Callable
from typing import Any

if sys.version_info >= (3, 14):
    from annotationlib import Format, get_annotations

    def signature(fn: Callable[..., Any], *, follow_wrapped: bool = True) -> inspect.Signature:
        return inspect.signature(
            fn, follow_wrapped=follow_wrapped, annotation_format=Format.FORWARDREF
        )

    def annotations_of(fn: Any) -> dict[str, Any]:
        return get_annotations(fn, format=Format.FORWARDREF)

else:
    signature = inspect.signature

    def annotations_of(fn: Any) -> dict[str, Any]:
        return getattr(fn, "__annotations__", {})


def resolved(annotation: Any, fn: Any, default: Any, *, include_extras: bool = False) -> Any:
    """The type that one annotation of `fn` names, or `default` if that cannot be found.

    One at a time, as another may name what is imported only for type checkers.
    """
    holder = types.SimpleNamespace(__annotations__={"it": annotation})
    names = getattr(inspect.unwrap(fn), "__globals__", {})
    try:
        return typing.get_type_hints(holder, names, include_extras=include_extras)["it"]
    except Exception:
        return default
