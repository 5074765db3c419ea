"""Which values a search's filter lets through, and which namespaces a pattern does."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from flowfn._savers.namespaces import Namespace

Test = Callable[[Any], bool]


def _ordering(compare: Callable[[Any, Any], bool]) -> Callable[[Any, Any], bool]:
    """Numbers compare as numbers, also when written as text. What has no order does not pass."""

    def test(value: Any, bound: Any) -> bool:
        if isinstance(value, str) or isinstance(bound, str):
            with suppress(TypeError, ValueError, OverflowError):
                return compare(float(value), float(bound))
        try:
            return compare(value, bound)
        except TypeError:
            return False

    return test


_OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    "$eq": operator.eq,
    "$ne": operator.ne,
    "$gt": _ordering(operator.gt),
    "$gte": _ordering(operator.ge),
    "$lt": _ordering(operator.lt),
    "$lte": _ordering(operator.le),
}


def to_test(wanted: Any) -> Test:
    """An unknown operator is refused here, so whether or not there are items to try it on."""
    if isinstance(wanted, Mapping):
        if any(str(name).startswith("$") for name in wanted):
            checks = [(_operator(name), bound) for name, bound in wanted.items()]
            return lambda value: all(check(value, bound) for check, bound in checks)
        fields = {name: to_test(inner) for name, inner in wanted.items()}
        return lambda value: (
            isinstance(value, Mapping) and all(test(value.get(f)) for f, test in fields.items())
        )
    if isinstance(wanted, list | tuple):
        tests = [to_test(inner) for inner in wanted]
        return lambda value: (
            isinstance(value, list | tuple)
            and len(value) == len(tests)
            and all(test(member) for test, member in zip(tests, value, strict=True))
        )
    return lambda value: bool(value == wanted)


def _operator(name: str) -> Callable[[Any, Any], bool]:
    if name not in _OPERATORS:
        raise ValueError(f"A filter has no operator {name!r}. It has {', '.join(_OPERATORS)}.")
    return _OPERATORS[name]


def starts_with(namespace: Namespace, pattern: Namespace) -> bool:
    pairs = zip(namespace, pattern, strict=False)
    return len(namespace) >= len(pattern) and all(wanted in ("*", label) for label, wanted in pairs)
