"""A stored question as the pages show it, and what has become of it."""

from __future__ import annotations

import ast
import hashlib
import json
import math
from contextlib import suppress
from functools import cached_property
from typing import Any

from flowfn._codec.classes import MISSING
from flowfn._codec.preview import clip
from flowfn._codec.views import View, view
from flowfn._model.records import Run, Wait
from flowfn._runs import runs
from flowfn._savers.questions import sooner
from flowfn.ui import _forms, _reviews, _schemas

_TITLES = ("question", "title", "prompt", "message")
_LONGEST_TITLE = 140


def legible(value: Any) -> str:
    """A scalar of a view, or an empty list or dict, as text."""
    return "(empty)" if value in ("", [], {}) else _schemas.name_of(value)


def _view_of(wait: Wait) -> View:
    """An older question has only a preview, which is all of it if it can be read as data."""
    if wait.shown is not None:
        return View.loads(wait.shown)
    with suppress(ValueError, SyntaxError, TypeError):
        return view(ast.literal_eval(wait.preview))
    return View(wait.preview, False)


class Question:
    def __init__(self, run: Run, wait: Wait) -> None:
        self.run, self.wait = run, wait
        self.view = _view_of(wait)
        self.schema = json.loads(wait.schema or "{}")
        self.calls = _reviews.calls_in(self.view.value, self.schema)
        self.requests = [] if self.schema else _reviews.requests_in(self.view.value)
        self.refusal = json.loads(wait.refusal or "null")
        self.tasks = [name for name, _ in json.loads(wait.path)[1:]]
        deadline = sooner(wait.deadline, run.deadline)
        self.deadline = deadline if math.isfinite(deadline) else None
        self.title, self.details = self._split()

    def _split(self) -> tuple[str, list[Any]]:
        """A heading, and in a list, the rest of the value if there is any."""
        value = self.view.value
        if self.calls:
            names = ", ".join(dict.fromkeys(call["name"] for call in self.calls))
            return clip(f"The agent wants to use {names}", _LONGEST_TITLE), []
        if self.requests:
            return clip(", ".join(each["name"] for each in self.requests), _LONGEST_TITLE), []
        fields = value if isinstance(value, dict) else {}
        key = next((key for key in _TITLES if isinstance(fields.get(key), str)), None)
        text = value if key is None else fields[key]
        if not isinstance(text, str) or not text.strip():
            return _schemas.words(self.wait.key or f"A question from {self.run.flow}"), [value]
        title = clip(text.strip().partition("\n")[0], _LONGEST_TITLE)
        if title != text:
            return title, [value]
        rest = {name: item for name, item in fields.items() if name != key}
        return title, [rest] * bool(rest)

    @property
    def summary(self) -> str:
        """The start of the details, for a line in a list."""
        calls = self.calls or self.requests
        fields = calls[0]["args"] if calls else self.details and self.details[0]
        if not isinstance(fields, dict):
            return self.run.args if not self.details else self.wait.preview
        brief = [it for it in fields.items() if not isinstance(it[1], dict | list)][:6]
        return " · ".join(f"{_schemas.words(k)}: {clip(legible(v), 80)}" for k, v in brief)

    @cached_property
    def version(self) -> str:
        """It differs if a later attempt asks something else under the same id."""
        asked = json.dumps([self.view, self.schema], sort_keys=True)
        return hashlib.sha256(asked.encode()).hexdigest()[:16]

    @property
    def state(self) -> str:
        """One of open, answered, expired, cancelled and withdrawn."""
        if self.wait.state in ("answered", "expired"):
            return self.wait.state
        if self.run.status == "cancelled" or self.run.is_cancelling:
            return "cancelled"
        if self.wait.state == "open" and (
            runs.is_overdue(self.wait) or runs.is_past_deadline(self.run)
        ):
            return "expired"
        return self.wait.state

    def form(self, sent: dict[str, str] | None = None) -> _forms.Form:
        """A fresh one holds the answer that the flow has refused, if there is one."""
        schema = self.schema
        if self.calls:
            schema = _reviews.schema_for(self.calls, self.view.is_whole)
        elif self.requests:
            schema = _reviews.schema_for_requests(self.requests, self.view.is_whole)
        elif schema.keys() <= {"title", "description"}:
            schema = _forms.ANYTHING
        stored = self.refusal and self.refusal["answer"]
        refused = View.loads(stored) if stored else View(MISSING)
        form = _forms.Form(schema, sent, refused.value if refused.is_whole else MISSING)
        if sent is None and self.refusal:
            form.blame(self.refusal["why"])
        return form
