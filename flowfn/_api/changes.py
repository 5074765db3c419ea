"""`changes=`: the parameters whose arguments a task changes in place."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from flowfn._engine.spec import Spec
from flowfn._model.errors import UsageError


def with_changes(spec: Spec, given: str | Iterable[str]) -> Spec:
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(name, str) for name in names):
        raise UsageError(
            f'changes= takes a parameter\'s name, such as "self", or a list of them, not {given!r}.'
        )
    known = list(inspect.signature(_unbound(spec.fn)).parameters)
    if unknown := [name for name in names if name not in known]:
        raise UsageError(
            f"changes= names {', '.join(map(repr, unknown))}, which {spec.label}() does not take. "
            f"Its parameters are: {', '.join(known) or 'none'}."
        )
    return replace(spec, changes=frozenset(names))


def _unbound(fn: Any) -> Any:
    while isinstance(fn, partial):
        fn = fn.func
    if inspect.ismethod(fn):
        return fn.__func__
    return fn if inspect.isroutine(fn) or inspect.isclass(fn) else type(fn).__call__
