"""A user's function under a decorator: its spec, and what makes the wrapper feel like it."""

from __future__ import annotations

import copy
import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any, TypeVar

from flowfn._codec.annotations import annotations_of
from flowfn._codec.calls import Binder
from flowfn._codec.modules import module_of
from flowfn._engine.step import Spec
from flowfn._model.errors import UsageError
from flowfn._model.policies import check_on_mismatch, retry_policies

D = TypeVar("D", bound="Decorated")


def _called(fn: Any) -> Any:
    """The function whose body a call of `fn` runs."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    is_instance = not (inspect.isroutine(fn) or inspect.isclass(fn) or isinstance(fn, Decorated))
    return type(fn).__call__ if is_instance and not inspect.iscoroutinefunction(fn) else fn


def function_of(fn: Any) -> Any:
    """The function that holds a callable's code, under its decorators and partials."""
    fn = inspect.unwrap(fn)
    if isinstance(fn, functools.partial):
        return function_of(fn.func)
    if inspect.isroutine(fn) or inspect.isclass(fn):
        return getattr(fn, "__func__", fn)
    return inspect.unwrap(type(fn).__call__)


def unwrap_method(fn: Any) -> Any:
    """Only under our decorator does `@classmethod` bind `.fn` and `.thread` on every Python."""
    return fn.__func__ if isinstance(fn, classmethod | staticmethod) else fn


def is_async(fn: Any) -> bool:
    called = _called(fn)
    return called._awaits if isinstance(called, Decorated) else inspect.iscoroutinefunction(called)


def spec_of(fn: Any, decorator: str, options: Mapping[str, Any], *, inline: bool) -> Spec:
    """Check a decorated function, and make its spec from the options that tasks and flows share."""
    if not callable(fn):
        raise UsageError(
            f"@{decorator} goes on a function, not on {fn!r}. Its options are given by keyword, "
            f"as in @{decorator}({'name' if decorator == 'task' else 'checkpointer'}={fn!r})."
        )
    refuse_generator(fn, f"@{decorator} cannot go on", "Return a list")
    name, (qualified, plain) = options.get("name"), names_of(fn)
    if name is not None and not (isinstance(name, str) and name and name.isprintable()):
        raise UsageError(f"name= takes printable text that is not empty, not {name!r}.")
    check_on_mismatch(on_mismatch := options.get("on_mismatch"))
    return Spec(
        fn,
        name=name or qualified,
        label=name or plain,
        binder=Binder(fn, key=options.get("key"), ignore=options.get("ignore", ())),
        module=module_of(fn),
        is_async=is_async(fn),
        inline=inline,
        retries=retry_policies(options.get("retry_policy")),
        on_mismatch=on_mismatch if decorator == "task" else None,  # A flow's is for its steps.
        at_most_once=options.get("at_most_once", False),
    )


class _GeneratorError(UsageError, NotImplementedError):
    """Programs for LangGraph expect a `NotImplementedError`."""


def refuse_generator(fn: Any, problem: str, remedy: str) -> None:
    called = _called(fn)
    if inspect.isgeneratorfunction(called) or inspect.isasyncgenfunction(called):
        raise _GeneratorError(
            f"{problem} the generator {names_of(fn)[1]}(), as there is no one result to record. "
            f"{remedy}, and report progress through get_stream_writer()."
        )


def names_of(fn: Any) -> tuple[str, str]:
    """The qualified name and the plain one."""
    while isinstance(fn, functools.partial) and not hasattr(fn, "__name__"):
        fn = fn.func
    named = fn if hasattr(fn, "__name__") else type(fn)
    return getattr(named, "__qualname__", named.__name__), named.__name__


class Decorated:
    """The base of tasks and flows. It binds, pickles and compares as a function does."""

    __name__: str
    __qualname__: str
    __wrapped__: Callable[..., Any]

    def __init__(self, fn: Callable[..., Any], remake: Callable[..., Any], *, awaits: bool) -> None:
        self._given, fn = fn, unwrap_method(fn)
        self.__qualname__, self.__name__ = names_of(fn)
        functools.update_wrapper(self, fn, updated=())  # type: ignore[arg-type]
        if inspect.isroutine(fn):  # Python 3.14 does not copy these.
            self.__annotations__ = annotations_of(fn)
        if inspect.isfunction(fn):  # Other decorators' marks stay visible.
            vars(self).update({**vars(fn), **vars(self)})
        self._remake = remake
        self._awaits = awaits
        self._receiver: tuple[Any, ...] = ()  # A method's `self`, once it is bound.
        if awaits:
            _mark_as_coroutine_function(self)

    @property
    def fn(self) -> Callable[..., Any]:
        """The undecorated function."""
        return self.__wrapped__

    def _bind(self: D, instance: object, owner: type | None = None) -> D:
        given: object = self._given
        if isinstance(given, classmethod):
            instance = owner or type(instance)
        binds = hasattr(given, "__get__") and not isinstance(given, staticmethod)
        if instance is None or self._receiver or not binds:
            return self
        bound = object.__new__(type(self))
        vars(bound).update(vars(self))
        bound._receiver = (instance,)
        bound.__wrapped__ = MethodType(self.__wrapped__, instance)
        return bound

    def __reduce__(self) -> Any:
        if self._receiver:
            return getattr, (self._receiver[0], self.__name__)
        found: Any = sys.modules.get(self.__module__)
        for part in self.__qualname__.split("."):
            found = getattr(found, part, None)
        return self.__qualname__ if found is self else (self._remake, (self.__wrapped__,))

    def __copy__(self: D) -> D:
        return self

    def __deepcopy__(self: D, memo: dict[int, Any]) -> D:
        if not self._receiver:
            return self
        bound: D = getattr(copy.deepcopy(self._receiver[0], memo), self.__name__)
        return bound

    def __eq__(self, other: object) -> bool:
        if not (isinstance(other, Decorated) and self._receiver and other._receiver):
            return self is other
        return self._remake is other._remake and self._receiver[0] is other._receiver[0]

    def __hash__(self) -> int:
        return id(self._given)

    def __repr__(self) -> str:
        return f"<{type(self).__name__.lower()} {self.__module__}.{self.__qualname__}>"


async def _coroutine_function(*args: Any, **kwargs: Any) -> None: ...


def _mark_as_coroutine_function(decorated: Decorated) -> None:
    """`inspect.iscoroutinefunction` accepts what has a coroutine function's attributes."""
    like = decorated.__wrapped__
    like = like if inspect.isfunction(like) else _coroutine_function
    for name in ("__code__", "__defaults__", "__kwdefaults__"):
        setattr(decorated, name, getattr(like, name))
    decorated.__annotations__ = annotations_of(like)
