"""What LangGraph's `interrupt`, `get_config` and `get_runtime` find in one of our steps.

They all read LangChain's current config, where LangGraph's engine would have put its objects.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import fields
from typing import Any

from langchain_core.runnables.config import var_child_runnable_config
from langgraph import runtime as theirs
from pydantic import TypeAdapter, ValidationError

from flowfn._api.inside import interrupt
from flowfn._api.runtime import Runtime, get_config, get_runtime
from flowfn._model.errors import UsageError
from flowfn._model.typevars import T

SchemaFor = Callable[[Any], Any]
"""The schema of the answer to a question that was asked with none."""

_RUNTIME = "__pregel_runtime"


def made_from(kind: type[T], values: Mapping[str, Any]) -> T:
    """One of their dataclasses, from those values that the installed version has fields for."""
    names = {each.name for each in fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: values[name] for name in names & values.keys()})


class _Answers:
    """LangGraph's `interrupt` takes a number from this, and returns the answer of that number.

    So the question is asked here, as one of ours, and the pause is no `Exception` to be caught.
    """

    def __init__(self, schema_for: SchemaFor) -> None:
        self._schema_for = schema_for
        self.resume: list[Any] = []

    def interrupt_counter(self) -> int:
        # It passes the question to nothing but the exception that would end the hook.
        here = inspect.currentframe()
        given = here.f_back.f_locals if here and here.f_back else {}
        if "value" not in given:
            raise UsageError("This LangGraph's interrupt() is not supported. Use flowfn.interrupt.")
        schema = given.get("response_schema") or self._schema_for(given["value"])
        self.resume = [_ask(given["value"], schema)]
        return 0

    def get_null_resume(self, consume: bool = False) -> None:
        """A real graph that is called in a hook asks this for an answer that is left over."""


def _ask(question: Any, schema: Any) -> Any:
    """The answer as it was given, since LangGraph converts it with pydantic."""
    if schema is None or isinstance(schema, dict):
        return interrupt(question, response_schema=schema)
    adapter = TypeAdapter(schema)
    while True:
        answer = interrupt(question, response_schema=adapter.json_schema())
        # A validator may refuse what its JSON Schema let in. That is stored, so we ask anew.
        with suppress(ValidationError):
            adapter.validate_python(answer)
            return answer


def runtime_in(config: Mapping[str, Any]) -> Any:
    return config["configurable"][_RUNTIME]


class _Runtime(theirs.Runtime[Any], Runtime[Any]):  # type: ignore[misc]
    """It is of both classes, as a program that moves over has imports of either."""


def _their_runtime(namespace: str) -> Any:
    values = dict(vars(get_runtime()))
    if kind := getattr(theirs, "ExecutionInfo", None):
        place = {"checkpoint_id": "", "checkpoint_ns": namespace}
        values["execution_info"] = made_from(kind, place | vars(values["execution_info"]))
    return made_from(_Runtime, values)


def lent(config: Mapping[str, Any], schema_for: SchemaFor = lambda question: None) -> Any:
    """The config, with what LangGraph's functions look for."""
    configurable = {"checkpoint_ns": "", **config.get("configurable", {})}
    configurable[_RUNTIME] = _their_runtime(configurable["checkpoint_ns"])
    configurable["__pregel_scratchpad"] = _Answers(schema_for)
    configurable["__pregel_send"] = lambda writes: None
    return {**config, "configurable": configurable}


@contextmanager
def as_in_langgraph(schema_for: SchemaFor) -> Iterator[Any]:
    """Make such a config the current one, and give it. It keeps the current callbacks and tags."""
    own, current = get_config(), var_child_runnable_config.get() or {}
    merged: dict[str, Any] = {**own, **current}
    for key in ("configurable", "metadata"):
        merged[key] = {**merged[key], **own[key]}
    token = var_child_runnable_config.set(config := lent(merged, schema_for))
    try:
        yield config
    finally:
        var_child_runnable_config.reset(token)
