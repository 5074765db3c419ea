"""A flow's function and options, in the form that the engine takes."""

from __future__ import annotations

import inspect
import logging
import os
import sys
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import field, replace
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from flowfn._api.inside import writer_of
from flowfn._checkpointers.base import Checkpointer
from flowfn._codec.annotations import signature
from flowfn._codec.calls import Binder, Call
from flowfn._codec.modules import module_of
from flowfn._lowlevel import (
    AttemptHandle,
    Ending,
    Proceed,
    RunningStep,
    Settings,
    Spec,
    Values,
    as_body,
    as_hook,
    as_wrapper,
)
from flowfn._lowlevel.decorated import names_of
from flowfn._model.errors import SerializationError
from flowfn._model.log import log
from flowfn._model.policies import Final, OnMismatch
from flowfn._model.structs import struct
from flowfn._runs.execution import INPUT, Arguments, FlowCall
from flowfn._runs.namesakes import FlowOrigin
from flowfn._runs.run_call import RunCall
from flowfn._runs.runs import NewRun

if TYPE_CHECKING:
    from flowfn._api.operations import FailureHandler
    from flowfn._limits.steps import Limiter


def _runtime() -> ModuleType:
    return import_module("flowfn._api.runtime")


INJECTED: dict[str, Callable[[RunningStep, Any], Any]] = {
    "config": lambda step, default: _runtime().config_of(step),
    "previous": RunningStep.previous,
    "runtime": lambda step, default: _runtime().runtime_of(step),
    "store": lambda step, default: _runtime().store_of(step, default),
    "writer": lambda step, default: writer_of(step),
}
"""How to get each injected argument, given the step and the parameter's default."""

OnAttempt = Callable[[AttemptHandle], object]
_Bound = tuple[Binder, tuple[Any, ...], dict[str, Any]]


def _observed(step: RunningStep, proceed: Proceed) -> Awaitable[Ending]:
    """Wrap the root step in callbacks, a trace and a log, each imported only if it is in use."""
    if step.attempt.is_dry:
        return proceed()
    if "langchain_core" in sys.modules and not step.resources.is_unheard:
        from flowfn._api import callbacks

        if callbacks.are_heard():
            proceed = partial(callbacks.traced, step, proceed)
    if "opentelemetry.trace" in sys.modules:
        from flowfn._tracing.spans import traced

        proceed = partial(traced, step, proceed)
    if log.isEnabledFor(logging.INFO):
        from flowfn._tracing.logs import logged

        proceed = partial(logged, step, proceed)
    return proceed()


_OBSERVED = as_wrapper(_observed)


def _origin_of(spec: Spec) -> FlowOrigin:
    fn = inspect.unwrap(spec.fn)
    module, code = module_of(spec.fn), getattr(fn, "__code__", None)
    # The bodies of graphs and agents are ours, so only their names tell them apart.
    package = module.partition(".")[0]
    has_module = package not in ("", "builtins", "flowfn")
    file = None if code is None or package == "flowfn" else os.path.abspath(code.co_filename)
    return FlowOrigin(spec.name, names_of(fn)[1], module if has_module else None, file)


@struct(frozen=False)
class Program:
    """What a flow and all its bound copies share: the function, and how to call it."""

    spec: Spec
    """As a step of another flow."""
    checkpointer: Checkpointer | None
    on_mismatch: OnMismatch | None
    quiet_seconds: float
    last_default: Checkpointer | None = None
    on_failure: FailureHandler | None = None
    limiter: Limiter | None = None
    as_inner: Callable[[Spec], Spec] | None = None
    """Adapts the spec of each call from inside another flow."""
    _binders: dict[tuple[str, ...], Binder] = field(default_factory=dict)
    _root: tuple[Spec, Spec] | None = None
    """The `spec` of the last run, and the root step's that was made of it."""

    def __post_init__(self) -> None:
        self.origin = _origin_of(self.spec)
        try:
            parameters = list(signature(self.spec.fn).parameters.values())
        except (TypeError, ValueError):
            parameters = []
        self._first = parameters[0].name if parameters else ""
        self.is_method = self._first in ("self", "cls")
        skipped = 2 if self.is_method else 1
        self._injectable = {
            p.name: (place if p.kind is p.POSITIONAL_OR_KEYWORD else None, p.default)
            for place, p in enumerate(parameters)
            if place >= skipped
            and p.name in INJECTED
            and p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
        }

    def _missing(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[str, ...]:
        if not self._injectable:
            return ()
        return tuple(
            name
            for name, (place, _) in self._injectable.items()
            if name not in kwargs and (place is None or place >= len(args))
        )

    def _filled(self, args: tuple[Any, ...], kwargs: Mapping[str, Any], *ignore: str) -> _Bound:
        """A call with None for each argument that will be injected, and a binder that skips it."""
        missing = self._missing(args, kwargs)
        if (ignored := missing + ignore) not in self._binders:
            self._binders[ignored] = Binder(self.spec.fn, ignore=ignored)
        return self._binders[ignored], args, {**kwargs, **dict.fromkeys(missing)}

    def bound(self, receiver: tuple[Any, ...], arguments: Arguments) -> _Bound:
        """`self` is never stored, so it does not count."""
        own = (self._first,) if receiver and self._first else ()
        own = ("self",) if inspect.ismethod(self.spec.fn) else own
        return self._filled(receiver + arguments[0], arguments[1], *own)

    def identify(self, receiver: tuple[Any, ...], arguments: Arguments) -> Call:
        """The call by format 1's rules, for names that must stay as they are."""
        binder, args, kwargs = self.bound(receiver, arguments)
        return binder.call(args, kwargs)

    def run_call(self, receiver: tuple[Any, ...], arguments: Arguments) -> RunCall:
        return RunCall(*self.bound(receiver, arguments))

    def resumable_call(self, receiver: tuple[Any, ...], arguments: Arguments) -> Call:
        """The call with `self`, which counts where the caller gives no thread id."""
        return RunCall(*self._filled(receiver + arguments[0], arguments[1])).call

    def check_limits(self, receiver: tuple[Any, ...], arguments: Arguments) -> None:
        """Refuse a call that could never start."""
        if self.limiter is not None:
            self.limiter.needs((receiver + arguments[0], arguments[1]))

    def new_run(
        self, codec: Values, own: RunCall, arguments: Arguments, *, must_store: bool
    ) -> NewRun:
        try:
            stored = codec.dump(arguments, INPUT)
        except SerializationError as error:
            if must_store:
                raise SerializationError(
                    f"The arguments of {self.spec.label}(): {error}. Pass data that can be stored, "
                    "or use run(), which is given its arguments again at each attempt."
                ) from error
            stored = None
        return self.with_input(own, stored)

    def with_input(self, own: RunCall, stored: bytes | None) -> NewRun:
        identity, shown = own.call.digest + own.call.hints, own.call.preview()
        return NewRun(identity, shown, stored, module=self.origin.module, defaults=own.defaults)

    def _call(self, step: RunningStep, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.on_mismatch is not None:
            step.set_on_mismatch(self.on_mismatch)
        for name in self._missing(args, kwargs):
            default = self._injectable[name][1]
            default = None if default is inspect.Parameter.empty else default
            kwargs = {**kwargs, name: INJECTED[name](step, default)}
        return self.spec.fn(*args, **kwargs)

    def job(
        self,
        receiver: tuple[Any, ...],
        arguments: Arguments | None,
        settings: Settings,
        on_attempt: OnAttempt | None = None,
    ) -> FlowCall:
        """The flow as the root step of a run. With no `arguments`, it gets the stored ones."""

        def successor(codec: Values, given: Arguments) -> NewRun:
            return self.new_run(codec, self.run_call(receiver, given), given, must_store=True)

        if settings.quiet_seconds != self.quiet_seconds:  # A `replace` is slow.
            settings = replace(settings, quiet_seconds=self.quiet_seconds)
        if receiver:
            spec = self._as_root(receiver)
        else:
            if self._root is None or self._root[0] is not self.spec:
                self._root = self.spec, self._as_root(())
            spec = self._root[1]
        return FlowCall(spec, settings, successor, arguments, on_attempt and as_hook(on_attempt))

    def _as_root(self, receiver: tuple[Any, ...]) -> Spec:
        def call(step: RunningStep) -> Any:
            args, kwargs = step.attempt.arguments_for_try((step.args, step.kwargs))
            return self._call(step, receiver + args, kwargs)

        body = as_body(lambda step: step.run(lambda: call(step)))
        spec = replace(self.spec, body=body, around=(_OBSERVED, *self.spec.around))
        if receiver and self.limiter is not None:
            spec = self.limiter.with_receiver(spec, receiver)
        return spec

    def as_step(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Spec, dict[str, Any]]:
        """The spec and the keywords for a call from inside another flow."""
        binder, _, filled = self._filled(args, kwargs)

        async def body(step: RunningStep) -> Ending:
            ending = await step.run(lambda: self._call(step, args, kwargs))
            return Ending(ending.value.value) if isinstance(ending.value, Final) else ending

        spec = replace(self.spec, binder=binder, body=as_body(body))
        return spec if self.as_inner is None else self.as_inner(spec), filled
