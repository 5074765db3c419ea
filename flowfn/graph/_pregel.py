"""LangGraph's name for whatever can be invoked: a compiled graph, an agent or a flow."""

from __future__ import annotations

from abc import ABCMeta
from types import GenericAlias
from typing import TYPE_CHECKING, Any, TypeAlias

from flowfn._adapter.flow import Flow
from flowfn._model.errors import UsageError

if TYPE_CHECKING:
    Pregel: TypeAlias = Flow[..., Any, Any]
else:

    class Pregel(metaclass=ABCMeta):  # noqa: B024
        """Any flow, for annotations and `isinstance`. It takes any type parameters."""

        __class_getitem__ = classmethod(GenericAlias)

        def __init__(self, *args: Any, **options: Any) -> None:
            raise UsageError("Pregel is only a type. Build with StateGraph or @entrypoint.")

    Pregel.register(Flow)
