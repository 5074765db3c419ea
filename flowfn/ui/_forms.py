"""The form for a JSON Schema. One walk makes its fields, and reads what was typed into them.

A field is named by its position, such as "a.2.0", since a schema's own names may be any text.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from flowfn._codec.answers.json_values import inside, same
from flowfn._codec.answers.validation import problem
from flowfn._codec.classes import MISSING
from flowfn.ui import _schemas, _typed
from flowfn.ui._schemas import Schema

_READERS: dict[str, Callable[[str], Any]] = {
    "text": str,
    "integer": _typed.integer,
    "number": _typed.number,
    "decimal": _typed.decimal,
    "amount": _typed.amount,
    "date": _typed.date,
    "time": _typed.time,
    "date-time": _typed.date_time,
    "json": _typed.data,
}
_MOST_FIELDS, _MOST_ITEMS, _MOST_BOXES = 2000, 200, 30
_NO = ("no", "n", "false", "off", "none", "0")

ANYTHING: Schema = {
    "anyOf": [
        {"const": True, "description": "Sent as true."},
        {"const": False, "description": "Sent as false."},
        {"type": "string", "description": "Sent as text, just as you write it."},
        {"type": "number", "description": "Sent as a number."},
        {"title": "Other data", "description": "Sent as the JSON that you write."},
    ]
}
"""The form of a question with no schema, where the person says what kind of answer it is."""


@dataclass
class Field:
    name: str
    path: str
    """What the messages of a check call it."""
    label: str
    initial: Any = MISSING
    is_required: bool = True
    is_nullable: bool = False
    kind: str = "json"
    hint: str = ""
    text: str = ""
    """What was typed, or the position of what was chosen."""
    options: list[str] = field(default_factory=list)
    ticked: list[int] = field(default_factory=list)
    parts: list[Field] = field(default_factory=list)
    is_on: bool = True
    """Whether an optional group is given, or a form of a union is the chosen one."""
    can_grow: bool = False
    value: Any = MISSING
    error: str = ""
    is_doubted: bool = False
    """It is taken if it is sent again as it is."""

    @property
    def is_optional(self) -> bool:
        return self.is_nullable or not self.is_required

    @property
    def may_be_blank(self) -> bool:
        """Whether leaving it empty is an answer of its own, and does not just give the default."""
        return self.is_nullable or (not self.is_required and self.initial is MISSING)

    def walk(self) -> Iterator[Field]:
        """It and the fields inside it, without those that are switched off."""
        if self.is_on:
            yield self
            for part in self.parts:
                yield from part.walk()


class Form:
    """`sent` is what the browser posted, or None for a fresh form, which shows `initial`."""

    def __init__(
        self, schema: Schema, sent: Mapping[str, str] | None = None, initial: Any = MISSING
    ) -> None:
        self._schema, self._sent, self._room = schema, sent, _MOST_FIELDS
        try:
            self.root = self._fill(Field("a", "answer", "Your answer", initial), schema)
        except (AttributeError, TypeError, RecursionError):  # A schema may be any dict.
            self.root = self._fill(Field("a", "answer", "Your answer", initial), {})
        self._clear_errors(self.root, is_unsent=sent is None or self.is_reshaped)

    @property
    def is_reshaped(self) -> bool:
        """Whether it was sent only to add an item to a list, or to remove one."""
        return self._sent is not None and ("add" in self._sent or "remove" in self._sent)

    @property
    def faults(self) -> list[Field]:
        return [each for each in self.root.walk() if each.error]

    def focus(self) -> Field | None:
        """Where the person goes on: the first fault, or the list that has just changed."""
        grown, removed = self._got("add", ""), self._got("remove", "").rpartition(".")[0]
        for each in self.root.walk():
            if each.name == grown and each.parts:
                return each.parts[-1]
            if each.error or each.name == removed:
                return each
        return None

    def blame(self, message: str) -> None:
        """Put a message that begins with a path at the field that it is about."""
        about = [it for it in self.root.walk() if re.match(rf"{re.escape(it.path)}[ .[]", message)]
        found = max(reversed(about), key=lambda each: len(each.path), default=self.root)
        found = self.root if found.kind == "fixed" else found
        rest = message.removeprefix(found.path) if about else f": {message}"
        text = f"This{rest}" if rest[:1] in " :" else f"In this, {rest.lstrip('.')}"
        found.error = text.replace("is not valid: Value error,", "is not valid:").rstrip(".") + "."

    def _clear_errors(self, of: Field, is_unsent: bool) -> None:
        """Nothing is wrong yet with what was not sent as part of an answer."""
        if is_unsent := is_unsent or not of.is_on:
            of.error, of.is_doubted = "", False
        for part in of.parts:
            self._clear_errors(part, is_unsent)

    def _got(self, name: str, initial: str) -> str:
        """What a control holds. Each sends something, or has a hidden field that does."""
        return initial if self._sent is None else self._sent.get(name, initial)

    def _fill(self, it: Field, given: Any, seen: frozenset[str] = frozenset()) -> Field:
        schema, it.is_nullable, seen = _schemas.flatten(given, self._schema, seen)
        self._room -= 1
        it.kind = _schemas.kind_of(schema)
        if self._room < 0 and it.kind not in _READERS:
            it.kind = "json"
        it.hint = _schemas.hint_of(schema)
        it.initial = schema.get("default", MISSING) if it.initial is MISSING else it.initial
        if it.kind in _READERS:
            self._typed(it, schema)
        elif it.kind in ("fixed", "choice"):
            self._choice(it, _schemas.choices_of(schema))
        elif it.kind == "union":
            self._union(it, schema, seen)
        elif it.kind == "list":
            self._list(it, schema, seen)
        else:
            self._group(it, schema, seen)
        if not it.is_on:
            it.value = None if it.is_nullable else MISSING
        return it

    def _leave_empty(self, it: Field, message: str) -> None:
        if it.is_optional:
            it.value = None if it.is_nullable else it.initial
        else:
            it.error = message

    def _typed(self, it: Field, schema: Schema) -> None:
        first = ""
        if it.initial is not MISSING and (it.initial is not None or not it.is_optional):
            is_text = isinstance(it.initial, str) and it.kind != "json"
            first = it.initial if is_text else json.dumps(it.initial, indent=2, ensure_ascii=False)
        it.text = _as_sent(self._got(it.name, first))
        try:
            if it.text == _as_sent(first) and it.initial is not MISSING:
                it.value = it.initial  # Exactly, whatever a browser or a reader would make of it.
            elif it.text.strip():
                it.value = _READERS[it.kind](it.text)
            elif it.kind == "text" and not it.is_nullable and (first or it.is_required):
                it.value = it.text
            else:
                self._leave_empty(it, "Fill this in.")
        except _typed.Unreadable as error:
            it.error = f"{error}."
        if it.value is MISSING or it.value is None or it.kind == "json":
            return
        if refused := problem(it.value, schema, "This"):
            it.error = f"{refused}." if it.text.strip() else "Fill this in."
        elif it.kind == "text" and it.is_required and not it.text.strip() and it.initial != "":
            self._doubt(it, "Fill this in. To leave it empty, send the answer again.")
        elif self._schema is ANYTHING and it.kind == "text" and it.text.strip().lower() in _NO:
            self._doubt(
                it,
                f"A program may take any text for a yes, even “{it.text.strip()}”. To say no, "
                "choose No above. If it does expect this text, send the answer again.",
            )

    def _doubt(self, it: Field, message: str) -> None:
        it.is_doubted = True
        if _as_sent(self._got(f"{it.name}!", f"{it.text}?")) != it.text:
            it.error = message

    def _pick(self, it: Field, first: int | None) -> int | None:
        it.text = self._got(it.name, "" if first is None else str(first))
        if it.text in map(str, range(len(it.options))):
            return int(it.text)
        it.text = ""
        self._leave_empty(it, "Choose one.")
        return None

    def _choice(self, it: Field, choices: list[Any]) -> None:
        it.options = list(map(_schemas.name_of, choices))
        if it.kind == "fixed" and not it.is_nullable and (it.is_required or _is_given(it.initial)):
            it.value = choices[0]
            return
        it.kind = "choice"
        first = next((n for n, each in enumerate(choices) if same(each, it.initial)), None)
        if (chosen := self._pick(it, first)) is not None:
            it.value = choices[chosen]

    def _union(self, it: Field, schema: Schema, seen: frozenset[str]) -> None:
        options = _schemas.options_of(schema)
        flat = [_schemas.flatten(each, self._schema, seen)[0] for each in options]
        it.options = list(map(_schemas.noun_of, flat))
        definitions = {key: self._schema.get(key, {}) for key in ("$defs", "definitions")}
        fitting = (n for n, each in enumerate(flat) if not problem(it.initial, definitions | each))
        first = next(fitting, None) if _is_given(it.initial) else None
        chosen = self._pick(it, first)
        for n, option in enumerate(options):
            part = Field(f"{it.name}.{n}", it.path, it.options[n])
            part.initial = it.initial if n == first else MISSING
            it.parts.append(self._fill(part, option, seen))
            part.is_on = n == chosen
        if chosen is not None:
            it.value = it.parts[chosen].value

    def _group(self, it: Field, schema: Schema, seen: frozenset[str]) -> None:
        members: dict[Any, Any]
        if is_tuple := it.kind == "tuple":
            members = dict(enumerate(schema["prefixItems"]))
            initial = dict(enumerate(it.initial)) if isinstance(it.initial, list) else {}
        else:
            members = schema["properties"]
            initial = it.initial if isinstance(it.initial, dict) else {}
        for n, (key, member) in enumerate(members.items()):
            label = _schemas.label_of(f"Part {n + 1}" if is_tuple else key, member)
            part = Field(f"{it.name}.{n}", inside(it.path, key), label, initial.get(key, MISSING))
            part.is_required = is_tuple or key in schema.get("required", ())
            it.parts.append(self._fill(part, member, seen))
        given = zip(members, it.parts, strict=True)
        values = {key: part.value for key, part in given if part.value is not MISSING}
        it.kind, it.value = "group", list(values.values()) if is_tuple else values
        # What has a default is given even if it is left out, so only null can switch it off.
        it.is_required |= _is_given(it.initial)
        if it.is_optional:
            it.is_on = self._got(it.name, "on" * _is_given(it.initial)) == "on"

    def _list(self, it: Field, schema: Schema, seen: frozenset[str]) -> None:
        initial = it.initial if isinstance(it.initial, list) else []
        item = _schemas.flatten(schema["items"], self._schema, seen)[0]
        choices = _schemas.choices_of(item)
        if schema.get("uniqueItems") and 0 < len(choices) <= _MOST_BOXES:
            it.kind, it.options = "boxes", list(map(_schemas.name_of, choices))
            for n, choice in enumerate(choices):
                if self._got(f"{it.name}.{n}", "on" * any(same(choice, x) for x in initial)):
                    it.ticked.append(n)
            it.value = [choices[n] for n in it.ticked]
        elif len(initial) > _MOST_ITEMS:
            it.kind = "json"
            return self._typed(it, schema)
        else:
            self._items(it, schema, initial, seen)
        if not it.value and it.is_optional and not _is_given(it.initial):
            it.value = None if it.is_nullable else MISSING
        return None

    def _items(self, it: Field, schema: Schema, initial: list[Any], seen: frozenset[str]) -> None:
        """An item keeps its number while others come and go. `text` lists the numbers."""
        least = max(schema.get("minItems", 0), it.is_required and it.initial is MISSING)
        first = " ".join(map(str, range(min(len(initial) or least, _MOST_ITEMS))))
        numbers = list(dict.fromkeys(map(int, re.findall("[0-9]{1,6}", self._got(it.name, first)))))
        if self._got("add", "") == it.name:
            numbers.append(max([len(initial) - 1, *numbers]) + 1)
        numbers = [n for n in numbers if self._got("remove", "") != f"{it.name}.{n}"]
        if len(numbers) > _MOST_ITEMS:
            it.error = f"This form takes at most {_MOST_ITEMS} items."
        for place, n in enumerate(numbers[:_MOST_ITEMS]):
            part = Field(f"{it.name}.{n}", inside(it.path, place), f"Item {place + 1}")
            part.initial = initial[n] if n < len(initial) else MISSING
            it.parts.append(self._fill(part, schema["items"], seen))
        it.text, it.value = " ".join(map(str, numbers)), [part.value for part in it.parts]
        it.can_grow = len(numbers) < min(schema.get("maxItems", _MOST_ITEMS), _MOST_ITEMS)


def _is_given(value: Any) -> bool:
    return value is not MISSING and value is not None


def _as_sent(text: str) -> str:
    """Browsers send each end of a line as CRLF."""
    return re.sub(r"\r\n?", "\n", text)
