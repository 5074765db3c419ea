"""The tasks that `rerun=` names."""

from __future__ import annotations

from collections.abc import Iterable
from difflib import get_close_matches
from inspect import ismethod, isroutine
from typing import Any

from flowfn._api.flow import BaseFlow
from flowfn._api.task import Task
from flowfn._codec.classes import is_a
from flowfn._codec.preview import preview
from flowfn._lowlevel import BUILT_IN, Entry, Spec, detail_of
from flowfn._lowlevel.dry_run import task_names
from flowfn._lowlevel.matching import MODEL
from flowfn._lowlevel.positions import name_of_part, part_names
from flowfn._lowlevel.revision import Names
from flowfn._model.errors import UsageError


class Rerun(Names):
    """Each is given as itself, which no namesake matches, or by its name."""

    def __init__(self, given: Any) -> None:
        is_many = isinstance(given, Iterable) and not (isinstance(given, str) or _is_part(given))
        self._specs: dict[str, list[Spec]] = {}
        self.texts: set[str] = set()
        self.unmet: set[str] = set()
        """The names of what was given as itself, and that no run has called."""
        self._parts: list[Any] = []  # Of graphs and agents.
        self._part_names: set[str] = set()
        for each in () if given is None else given if is_many else [given]:
            if isinstance(each, str):
                self.texts.add(each)
            elif isinstance(each, Task | BaseFlow):
                spec = each._definition.spec if isinstance(each, Task) else each._program.spec
                self._specs.setdefault(spec.name, []).append(spec)
                self.unmet |= {spec.name} if isinstance(each, Task) else set()
                self._parts += [each, spec.fn]
            elif _is_part(each):
                self._parts.append(each)
                self._part_names.add(MODEL if _is_model(each) else str(name_of_part(each)))
                if not hasattr(each, "wrap_model_call"):  # Middleware is known by its name.
                    self.unmet.add(str(name_of_part(each)))
            else:
                raise UsageError(
                    "rerun= takes functions under @task, nodes, tools, middleware and models, or "
                    f"their names, not {preview(each)}."
                )

    def __bool__(self) -> bool:
        return bool(self._specs or self.texts or self._parts)

    def has_call(self, spec: Spec) -> bool:
        if spec.tag == BUILT_IN:  # No name lets a backtest send, spawn or store.
            return False
        own = spec.name.removeprefix(f"{spec.module}:")
        if any(each.has_same_function(spec) for each in self._specs.get(own, ())):
            self.unmet.discard(own)
            return True
        return bool(self.texts) and not self.texts.isdisjoint(_spellings(spec.name))

    def has(self, part: object) -> bool:
        if isinstance(part, str):
            return part in self.texts
        for each in self._parts:
            if each is part or (ismethod(part) and each == part):
                self.unmet.discard(str(name_of_part(each)))
                return True
        return isroutine(part) and getattr(part, "__name__", None) in self.texts

    def has_entry(self, entry: Entry) -> bool:
        name, given = entry.first.name or "", self.texts | self._part_names
        if name == "tools" and any(f" {each!r}," in (entry.first.args or "") for each in given):
            return True
        return self.has_record(name) or (MODEL in given and "setup" in detail_of(entry.end))

    def has_record(self, name: str) -> bool:
        given = self.texts | self._part_names
        if any(name.partition(".")[0] in part_names.get(each, ()) for each in given):
            return True
        if name in self._specs or name.partition(":")[2] in self._specs:
            self.unmet -= {name, name.partition(":")[2]}
            return True
        return bool(self.texts) and not self.texts.isdisjoint(_spellings(name))

    def unknown(self, names: Iterable[str] = ()) -> set[str]:
        """The texts that stand for none of these names, nor for a task of this process."""
        known = {each for name in [*task_names, *part_names, *names] for each in _spellings(name)}
        return self.texts - known


def _is_model(given: Any) -> bool:
    return is_a(given, "langchain_core.BaseLanguageModel", "langchain_core.RunnableBinding")


def _is_part(given: Any) -> bool:
    can_be = callable(given) or hasattr(given, "invoke") or hasattr(given, "wrap_model_call")
    return _is_model(given) or (can_be and name_of_part(given) in part_names)


def refusal(name: str, recorded: Iterable[str]) -> UsageError:
    names = {each for name in [*task_names, *part_names, *recorded] for each in _spellings(name)}
    close = get_close_matches(name, sorted(names), n=1)
    advice = f"Did you mean {close[0]!r}?" if close else "Import its module, or pass the task."
    return UsageError(f"rerun= names {name!r}, but no task has that name. {advice}")


def _spellings(name: str) -> set[str]:
    """A recorded name may have a module before it, and a function around it."""
    if name.startswith(BUILT_IN):
        return set()
    own = name.partition(":")[2] or name
    return {name, own, own.rpartition("<locals>.")[2]}
