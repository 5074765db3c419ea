"""The type parameters of graphs: the state, the context, the input and the output.

They let a program write `CompiledStateGraph[State]`, with any number of the four, and bind nothing.
"""

from __future__ import annotations

from types import GenericAlias
from typing import TYPE_CHECKING, Any, Generic

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    StateT = TypeVar("StateT", default=Any)
    ContextT = TypeVar("ContextT", default=Any)
    InputT = TypeVar("InputT", default=Any)
    OutputT = TypeVar("OutputT", default=Any)

    class OfSchemas(Generic[StateT, ContextT, InputT, OutputT]): ...

else:  # Before Python 3.13, a parameter of `Generic` cannot be left out.
    StateT = ContextT = InputT = OutputT = Any

    class OfSchemas:
        __class_getitem__ = classmethod(GenericAlias)
