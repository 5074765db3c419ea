"""A flow's methods that LangChain's `Runnable` has too. Each imports what it needs when called."""

from __future__ import annotations

import sys
import typing
from collections.abc import Callable, Container
from typing import TYPE_CHECKING, Any, Literal

from flowfn._adapter.request import Config
from flowfn._adapter.state.methods import StateMethods
from flowfn._codec.annotations import annotations_of, resolved, signature
from flowfn._lowlevel.decorated import function_of
from flowfn._model.policies import Final
from flowfn._model.typevars import P, R, T

if TYPE_CHECKING:
    from pydantic import BaseModel

Side = Literal["Input", "Output"]


def _borrowed(name: str) -> Callable[..., Any]:
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        from flowfn._adapter.runnable import FlowRunnable

        return getattr(FlowRunnable(self), name)(*args, **kwargs)

    method.__name__ = method.__qualname__ = name
    method.__doc__ = f"LangChain's `Runnable.{name}`. It needs langchain-core."
    return method


def count_as_runnable(kind: type) -> None:
    """Have LangChain, if it is in use, call `invoke` with a config, and not the bare function."""
    if (module := sys.modules.get("langchain_core.runnables.base")) is not None:
        module.Runnable.register(kind)


class Chainable(StateMethods[P, T, R]):
    """What lets a flow be a part of a LangChain chain, and describe its input and output."""

    __or__ = _borrowed("__or__")
    __ror__ = _borrowed("__ror__")
    pipe = _borrowed("pipe")
    pick = _borrowed("pick")
    assign = _borrowed("assign")
    bind = _borrowed("bind")
    as_tool = _borrowed("as_tool")
    with_fallbacks = _borrowed("with_fallbacks")
    with_retry = _borrowed("with_retry")
    with_types = _borrowed("with_types")
    with_listeners = _borrowed("with_listeners")
    with_alisteners = _borrowed("with_alisteners")
    batch_as_completed = _borrowed("batch_as_completed")
    abatch_as_completed = _borrowed("abatch_as_completed")
    transform = _borrowed("transform")
    atransform = _borrowed("atransform")

    def get_name(self, suffix: str | None = None, *, name: str | None = None) -> str:
        return (name or self.__name__) + (suffix or "")

    @property
    def config_specs(self) -> list[Any]:
        """LangChain asks each part of a chain for its configurable fields. A flow declares none."""
        return []

    @property
    def context_schema(self) -> type | None:
        return self._options.get("context_schema")

    @property
    def InputType(self) -> Any:
        return self._type_of("Input")[0]

    @property
    def OutputType(self) -> Any:
        return self._type_of("Output")[0]

    def get_input_schema(self, config: Config | None = None) -> type[BaseModel]:
        """A pydantic model of what `invoke` takes."""
        return self._model_of("Input", *self._type_of("Input"))

    def get_output_schema(self, config: Config | None = None) -> type[BaseModel]:
        """A pydantic model of what `invoke` returns."""
        return self._model_of("Output", *self._type_of("Output"))

    def get_input_jsonschema(self, config: Config | None = None) -> dict[str, Any]:
        return self.get_input_schema().model_json_schema()

    def get_output_jsonschema(self, config: Config | None = None) -> dict[str, Any]:
        return self.get_output_schema().model_json_schema()

    def get_context_jsonschema(self) -> dict[str, Any] | None:
        """The JSON Schema of its `context_schema`, if it has one."""
        kind = self.context_schema
        return None if kind is None else self._model_of("Context", kind).model_json_schema()

    def get_config_jsonschema(self) -> dict[str, Any]:
        """The older form of that, which has the context's schema under "configurable"."""
        context = self.get_context_jsonschema() or {}
        shared = {"$defs": context.pop("$defs")} if "$defs" in context else {}
        properties = {"configurable": context} if context else {}
        title = f"{self._call_name}Config"
        return {**shared, "properties": properties, "title": title, "type": "object"}

    def _model_of(self, side: str, kind: Any, left_out: Container[str] = ()) -> type[BaseModel]:
        from flowfn._adapter.models import model_of

        return model_of(kind, self._call_name + side, left_out)

    def _type_of(self, side: Side) -> tuple[Any, Container[str]]:
        """The type of the input or the output, and those of its keys that are no part of that."""
        function, first = function_of(self.fn), next(iter(signature(self.fn).parameters), "")
        hint = annotations_of(function).get(first if side == "Input" else "return", Any)
        hint = resolved(hint, function, Any)
        if hint is Final:
            return Any, ()
        return typing.get_args(hint)[0] if typing.get_origin(hint) is Final else hint, ()
