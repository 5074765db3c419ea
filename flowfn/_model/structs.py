"""Cheap dataclasses for our own use."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from flowfn._model.typevars import T

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:

    def dataclass_transform(**_):
        return lambda decorator: decorator


@dataclass_transform(eq_default=False, frozen_default=True, field_specifiers=(field,))
def struct(
    *, frozen: bool = True, kw_only: bool = False, slots: bool = False
) -> Callable[[type[T]], type[T]]:
    """Make a dataclass that is compared by identity, and that only the type checker keeps frozen.

    A dataclass compiles each of its methods at every import, and a frozen one is slow to create.
    This has only `__init__`. Give it a docstring, or `dataclass` takes its time to write one.
    """
    return dataclass(eq=False, repr=False, match_args=False, kw_only=kw_only, slots=slots)
