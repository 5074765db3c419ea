"""Answers that are given in advance, by a test or by a case of an evaluation."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from flowfn._model.errors import UsageError
from flowfn._model.options import NOTHING
from flowfn._model.outcome import Interrupt

Answers = Sequence[Any] | Mapping[Any, Any] | Callable[[Interrupt], Any]


class Script:
    """A list in the order of asking, a dict by key or by question, or a function."""

    def __init__(self, answers: Answers) -> None:
        if isinstance(answers, str | bytes) or not (
            isinstance(answers, Sequence | Mapping) or callable(answers)
        ):
            raise UsageError(f"answers= takes a list, a dict or a function, not {answers!r}.")
        self._answers = answers
        self.left = deque(answers if isinstance(answers, Sequence) else ())

    def answer_to(self, question: Interrupt) -> Any:
        if callable(self._answers):
            return self._answers(question)
        if isinstance(self._answers, Mapping):
            names = [question.value] if question.key is None else [question.key, question.value]
            found = (answer for name, answer in self._answers.items() if name in names)
            return next(found, NOTHING)
        return self.left.popleft() if self.left else NOTHING
