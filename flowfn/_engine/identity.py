"""How a scope tells its calls apart, by the rules of storage format 2."""

from __future__ import annotations

import inspect
import sys
import types
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from flowfn._codec.calls import Call, Reader
from flowfn._codec.identity.pins import Pins
from flowfn._codec.identity.rules import Format2Rules
from flowfn._engine import mismatch
from flowfn._engine.host import Ending
from flowfn._engine.scope import Scope
from flowfn._engine.step import Fingerprints, Spec, Step
from flowfn._model.tracebacks import call_site

if TYPE_CHECKING:
    from flowfn._engine.tracking.shared_state import Watch
    from flowfn._engine.tracking.tracker import Tracker


def identity_of(scope: Scope) -> Fingerprints:
    return scope.identity or scope.make_identity(_first if scope.attempt.format == 1 else Identity)


def _first(scope: Scope) -> Fingerprints:
    from flowfn._engine.objects import Objects

    return Objects(scope)


class Identity(Format2Rules):
    """The fingerprints of one scope. A call of short scalars needs nothing of `tracking`."""

    def __init__(self, scope: Scope) -> None:
        super().__init__(Pins(scope.attempt.journal.pins.get(scope.key), self._doubt_move))
        self._scope = scope
        self._names: dict[tuple[str, str], str] = {}
        self._global_watches: dict[str, Callable[[], Watch]] = {}  # By the task's name.

    @cached_property
    def tracker(self) -> Tracker:
        from flowfn._engine.tracking.tracker import Tracker

        with self._scope.attempt.lock:
            tracker: Tracker = vars(self).setdefault("tracker", Tracker(self._scope, self.pins))
        return tracker

    def identify(self, step: Step) -> Call:
        spec = step.spec
        name = self._names.get((spec.name, spec.module)) or self._meet(step)
        if name != spec.name:
            step.replace_spec(replace(spec, name=name))
        if name in self._global_watches:
            step.watch_globals(self._global_watches[name]().review)
        return spec.binder.call(step.args, step.kwargs, self, step)

    def expect_item(self, item: object, *, is_repeat: bool) -> None:
        """A map is about to pass this. A cursor may fill one row again and again."""
        if is_repeat:
            self.tracker.forget(item)

    def annotate(self, step: Step) -> None:
        """Give a new step what its first record must carry."""
        if news := self.pins.take_news():
            step.note("pins", news)

    def review(self, step: Step, ending: Ending) -> None:
        """A task has ended. Raise a doubt over what it did that replay would not repeat."""
        if step.reading is not None:
            step.reading.review(ending)
        if step.check_globals is not None:
            step.check_globals(step)
        if "sqlalchemy.orm" in sys.modules and ending.value is not None:
            from flowfn._engine.tracking.results import doubt_attached_rows

            doubt_attached_rows(step, ending.value)

    def reader(self, caller: Any) -> Reader:
        from flowfn._engine.tracking.reading import reader_for

        return reader_for(caller, self.tracker)

    def _place(self, caller: Any, name: str) -> str:
        return f"default {caller.spec.name}({name})"

    def _meet(self, step: Step) -> str:
        """The name under which this scope records a task. It has a module only for a namesake."""
        spec = step.spec
        name = spec.name
        if spec.module:
            name = self.pins.qualified(name, spec.module, self._unpinned_module(spec))
        if spec.binder.defaults:
            step.replace_spec(spec if name == spec.name else replace(spec, name=name))
            self.pin_defaults(step, spec.binder.defaults)
        self._names[spec.name, spec.module] = name
        if spec.module and self._scope.attempt.stores:
            self._watch_globals(name, spec.fn)
        return name

    def _watch_globals(self, name: str, fn: Any) -> None:
        if type(fn := inspect.unwrap(getattr(fn, "__func__", fn))) is not types.FunctionType:
            return
        named = (fn.__globals__[each] for each in fn.__code__.co_names if each in fn.__globals__)
        if all(callable(held) or type(held) is types.ModuleType for held in named):
            return
        from flowfn._engine.tracking.shared_state import Watch, shared

        if names := shared(fn, self._scope.step.spec.fn):
            self._global_watches[name] = partial(Watch, fn.__globals__, names)

    def _unpinned_module(self, spec: Spec) -> str | None:
        """The flow's own module, if the first task of this name is from there. It needs no pin."""
        run = self._scope.attempt.run
        if run is None or run.module is None or f"module {spec.name}" in self.pins.values:
            return None
        is_first = ("first", spec.name) not in self.pins.known
        is_new = is_first and not self._scope.claims.count_recorded(spec.name)
        return None if is_new and spec.module != run.module else run.module

    def _doubt_move(self, name: str, first: str, module: str) -> None:
        attempt = self._scope.attempt
        message = mismatch.moved(attempt.about, name, first, module)
        attempt.doubt(f"moved {name}", message, call_site())
