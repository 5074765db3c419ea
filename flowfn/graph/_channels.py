"""The one channel of LangGraph's that is a reducer in another form."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class DeltaChannel:
    """Marks a key whose reducer takes a list of updates: `reducer(value, [update, ...])`.

    Every key is stored as its updates, so `typ` and `snapshot_frequency` change nothing.
    """

    reducer: Callable[[Any, Sequence[Any]], Any]
    typ: Any = field(default=None, compare=False)
    snapshot_frequency: int = field(default=100, kw_only=True, compare=False)

    def __call__(self, value: Any, update: Any) -> Any:
        return self.reducer(value, [update])
