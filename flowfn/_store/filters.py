"""Which values a search's filter lets through, and which namespaces a pattern does."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import reduce
from typing import Any

from flowfn._savers.namespaces import Namespace

Test = Callable[[Any], bool]

_MAPPINGS = (dict, Mapping)  # The first is much quicker to check.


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
            return reduce(_both, [_comparison(name, bound) for name, bound in wanted.items()])
        fields = [_field(name, to_test(inner)) for name, inner in wanted.items()]
        return reduce(_both, fields, lambda value: isinstance(value, _MAPPINGS))
    if isinstance(wanted, list | tuple):
        tests = [to_test(inner) for inner in wanted]
        return lambda value: (
            isinstance(value, list | tuple)
            and len(value) == len(tests)
            and all(test(member) for test, member in zip(tests, value, strict=True))
        )
    return lambda value: bool(value == wanted)


def _both(first: Test, second: Test) -> Test:
    return lambda value: first(value) and second(value)


def _field(name: Any, test: Test) -> Test:
    return lambda value: test(value.get(name))


def _comparison(name: str, bound: Any) -> Test:
    if name not in _OPERATORS:
        raise ValueError(f"A filter has no operator {name!r}. It has {', '.join(_OPERATORS)}.")
    compare = _OPERATORS[name]
    return lambda value: bool(compare(value, bound))


def starts_with(namespace: Namespace, pattern: Namespace) -> bool:
    pairs = zip(namespace, pattern, strict=False)
    return len(namespace) >= len(pattern) and all(wanted in ("*", label) for label, wanted in pairs)
