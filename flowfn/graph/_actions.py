"""Users' nodes and routers: how to call one, and what its annotations say."""

from __future__ import annotations

import inspect
import sys
import typing
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from flowfn._adapter.command import Command
from flowfn._api.flow import BaseFlow
from flowfn._api.program import INJECTED
from flowfn._api.runtime import config_of
from flowfn._api.task import Task
from flowfn._codec.annotations import annotations_of, resolved, signature
from flowfn._codec.calls import Binder
from flowfn._codec.format1.objects import closure_of
from flowfn._lowlevel import RunningStep, steps
from flowfn._lowlevel.decorated import function_of, is_async, names_of, refuse_generator
from flowfn._model.typevars import T
from flowfn.graph._errors import InvalidGraphError
from flowfn.graph._fields import fields_of

_UNHASHED = Binder(lambda *state, **injected: None, ignore=["state", "injected"])


class Action:
    """A function, a task, a flow, a graph, or an object with `invoke` and `ainvoke`."""

    def __init__(self, given: Any, role: str) -> None:
        if isinstance(given, Mapping) and (module := sys.modules.get("langchain_core.runnables")):
            given = module.RunnableParallel(given)  # LangChain's meaning of a dict of runnables.
        self.given = given
        self.flow = given if isinstance(given, BaseFlow) else None
        self.has_twin = self.flow is None and _is_runnable(given)
        """It is called by `ainvoke` if the run's caller is async."""
        if not (self.has_twin or callable(given)):
            raise InvalidGraphError(f"A {role} is a function, a flow or a graph, not {given!r}.")
        self.fn = given.invoke if self.has_twin else given
        refuse_generator(self.fn, f"A {role} cannot be", "Return its result")
        self.is_async = is_async(given.fn if isinstance(given, Task) else self.fn)
        parameters = [] if self.flow else _parameters(self.fn)
        self._injected = [p for p in parameters[1:] if p.name in INJECTED and p.name != "previous"]
        self.takes_error = any(p.name == "error" for p in parameters[1:])
        self._first = parameters[0].name if parameters else ""

    @property
    def name(self) -> str:
        name = getattr(self.given, "name", None)
        if self.has_twin and hasattr(self.given, "get_name"):
            name = self.given.get_name()
        return name if isinstance(name, str) and not self.flow else names_of(self.given)[1]

    def call(
        self,
        step: RunningStep,
        state: Any,
        metadata: Callable[[], Mapping[str, Any]],
        **kwargs: Any,
    ) -> Any:
        """The value, or what gives it: a coroutine or a future."""
        if self.flow is not None:
            # The node's position identifies this call, so the state need not be fingerprinted.
            spec, kwargs = self.flow._program.as_step(args := (*self.flow._receiver, state), {})
            return steps.call(replace(spec, binder=_UNHASHED), args, kwargs)
        fn = self.given.ainvoke if self.has_twin and step.spec.is_async else self.fn
        for parameter in self._injected:
            default = None if parameter.default is parameter.empty else parameter.default
            if parameter.name == "config":
                config = kwargs["config"] = config_of(step)
                config["metadata"].update(metadata())
            else:
                kwargs[parameter.name] = INJECTED[parameter.name](step, default)
        return fn(state, **kwargs)

    def find(self, kind: type[T]) -> T | None:
        """The object of that class that it is, or else the first that its code names."""
        # A runnable that is made of functions has them as `func` and `afunc`.
        inside = [getattr(self.given, name, None) for name in ("func", "afunc") if self.has_twin]
        named = [self.given]
        functions = [function_of(each) for each in (self.fn, *inside) if each is not None]
        for function in filter(inspect.isfunction, functions):
            named += closure_of(function).values()
            named += map(function.__globals__.get, function.__code__.co_names)
        return next((each for each in named if issubclass(type(each), kind)), None)

    def schema(self) -> Any:
        """The class that its first parameter is annotated with, if that has fields."""
        hint = self._hint(self._first)
        return hint if isinstance(hint, type) and fields_of(hint) else None

    def choices(self) -> list[Any]:
        """The values of its `Literal` return type."""
        hint = self._hint("return")
        return list(typing.get_args(hint)) if typing.get_origin(hint) is Literal else []

    def gotos(self) -> list[Any]:
        """The names in its return type, if that is like `Command[Literal["a", "b"]]`."""
        return list(_gotos(self._hint("return")))

    def _hint(self, name: str) -> Any:
        function = function_of(self.fn)
        hint = None if self.flow else annotations_of(function).get(name)
        return None if hint is None else resolved(hint, function, hint)


def _is_runnable(given: Any) -> bool:
    if callable(given) and hasattr(given, "no_such_attribute"):
        return "invoke" in dir(given)  # A mock has every name, but lists only those in use.
    return hasattr(given, "invoke") and hasattr(given, "ainvoke")


def _gotos(hint: Any) -> Iterator[Any]:
    for argument in typing.get_args(hint):
        if typing.get_origin(hint) is not Command:
            yield from _gotos(argument)
        elif typing.get_origin(argument) is Literal:
            yield from typing.get_args(argument)


def _parameters(fn: Any) -> list[inspect.Parameter]:
    try:
        parameters = list(signature(fn).parameters.values())
    except (TypeError, ValueError):
        return []
    bound = fn.keywords if isinstance(fn, partial) else ()
    return [parameter for parameter in parameters if parameter.name not in bound]
