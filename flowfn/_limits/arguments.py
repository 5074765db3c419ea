"""What a call needs of a limit: its `key` and `cost` functions, applied to the arguments."""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from datetime import date
from hashlib import blake2b
from inspect import Parameter, Signature
from numbers import Integral
from typing import Any

from flowfn._codec.annotations import signature
from flowfn._limits.limit import Limit, to_amount
from flowfn._limits.tickets import Need, Numbers
from flowfn._lowlevel import Spec
from flowfn._model.clock import to_seconds
from flowfn._model.errors import UsageError
from flowfn._runs.execution import Arguments

_VARIADIC = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD


class BoundLimit:
    """A limit on one function. `injected` names the parameters that a caller need not give."""

    def __init__(self, limit: Limit, spec: Spec, injected: Collection[str]) -> None:
        self.limit = limit
        per = to_seconds(limit.per, "per=")
        concurrency, rate = to_amount(limit.concurrency), to_amount(limit.rate)
        self.numbers = Numbers(concurrency, rate, per)
        self._about = f"Limit({limit.name!r}) on {spec.label}()"
        self._key, self._cost = (
            None if fn is None else _Reader(fn, f"The {option}= of {self._about}", spec, injected)
            for option, fn in (("key", limit.key), ("cost", limit.cost))
        )

    def need(self, arguments: Arguments) -> Need:
        cost = 1.0 if self._cost is None else self._checked(self._cost(arguments))
        key = None if self._key is None else self._to_text(self._key(arguments))
        # Only a hash is stored, as a key is a part of the arguments.
        line = blake2b(ascii((self.limit.name, key)).encode(), digest_size=12).hexdigest()
        places = 0.0 if self.numbers.concurrency is None else cost
        return Need(line, self.limit.name, places, 0.0 if self.numbers.rate is None else cost)

    def _checked(self, given: object) -> float:
        if (cost := to_amount(given)) is None:
            raise UsageError(
                f"The cost= of {self._about} must return a finite number that is not negative, "
                f"not {given!r:.100}."
            )
        for option, whole in (("rate", self.limit.rate), ("concurrency", self.limit.concurrency)):
            if whole is not None and cost > whole:
                advice = "Raise that number, or split the work."
                if option == "concurrency" and self.limit.rate is not None:
                    advice = (
                        "For a cost to count only for the rate, give each number its own Limit."
                    )
                raise UsageError(
                    f"This call could never start: it costs {given} under {self._about}, which is "
                    f"above the whole {option}={whole}. {advice}"
                )
        return cost

    def _to_text(self, key: object) -> object:
        """The same in every process. As with thread ids, 7 and "7" are one key."""
        if isinstance(key, enum.Enum):
            return self._to_text(key.value)
        if isinstance(key, tuple):
            return tuple(map(self._to_text, key))
        if isinstance(key, str):
            return str.__str__(key)
        if key is None or isinstance(key, Integral | bytes | date) or hasattr(key, "urn"):
            return str(key)
        raise UsageError(
            f"The key= of {self._about} returned a value of type {type(key).__name__}. Return "
            "text, a whole number, a UUID, a date, an enum member, or a tuple of those."
        )


class _Reader:
    """A function of a call's arguments. It may take all of them, or only those that it names."""

    def __init__(
        self, fn: Callable[..., object], about: str, spec: Spec, injected: Collection[str]
    ) -> None:
        self._fn, self._about = fn, about
        self._own, self._called = _signature(fn), _signature(spec.fn)
        parameters = list(self._called.parameters.values())
        self._injected = injected = [p.name for p in parameters[1:] if p.name in injected]
        if not any(each.kind in _VARIADIC for each in parameters):
            required = [p for p in parameters if p.default is p.empty and p.name not in injected]
            args = tuple(None for p in required if p.kind is p.POSITIONAL_ONLY)
            self._fit((args, {p.name: None for p in required[len(args) :]}))

    def __call__(self, arguments: Arguments) -> object:
        args, kwargs = self._fit(arguments)
        return self._fn(*args, **kwargs)

    def _fit(self, arguments: Arguments) -> Arguments:
        for args, kwargs in self._ways_to_pass(arguments):
            with suppress(TypeError):
                self._own.bind(*args, **kwargs)
                return args, kwargs
        raise UsageError(
            f"{self._about} takes ({', '.join(self._own.parameters)}), which does not fit the "
            f"parameters ({', '.join(self._called.parameters)}). Let it take all of those, or "
            "name only the ones that it needs."
        )

    def _ways_to_pass(self, arguments: Arguments) -> Iterator[Arguments]:
        parameters, own = self._called.parameters, self._own.parameters.values()
        bound = self._called.bind_partial(*arguments[0], **arguments[1])
        given = set(bound.arguments)
        bound.apply_defaults()
        named = {n: v for n, v in bound.arguments.items() if parameters[n].kind not in _VARIADIC}
        if all(p.name in named for p in own if p.default is p.empty):
            yield (), {p.name: named[p.name] for p in own if p.name in named}
        for name in self._injected:
            bound.arguments.pop(name, None)
        yield bound.args, bound.kwargs
        yield (), named
        for name in bound.arguments.keys() - given:
            del bound.arguments[name]
        yield bound.args, bound.kwargs


def _signature(fn: Callable[..., Any]) -> Signature:
    """Of the outermost function, since a decorator may add or drop arguments."""
    try:
        return signature(fn, follow_wrapped=False)
    except (TypeError, ValueError):
        return signature(lambda *args, **kwargs: None)
