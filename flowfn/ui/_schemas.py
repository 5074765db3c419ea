"""What a part of a JSON Schema asks of a form: which control, and which words."""

from __future__ import annotations

import json
from typing import Any

from flowfn._codec.answers.validation import format_of

Schema = dict[str, Any]

_FORMATS = ("date", "time", "date-time", "decimal")
_BOUNDS = {
    "minimum": "at least {}",
    "exclusiveMinimum": "more than {}",
    "maximum": "at most {}",
    "exclusiveMaximum": "less than {}",
    "multipleOf": "a multiple of {}",
    "minLength": "at least {} characters",
    "maxLength": "at most {} characters",
}
_NOUNS = {
    "integer": "Whole number",
    "date-time": "Date and time",
    "json": "JSON",
    "group": "Fields",
}
_ZONES = "For a time zone, add UTC or an offset such as +01:00."


def flatten(given: Any, root: Schema, seen: frozenset[str]) -> tuple[Schema, bool, frozenset[str]]:
    """Follow references and take null out. Gives the rest, whether null fits, and the references.

    What refers to itself, or to nothing, comes back as a schema that says nothing.
    """
    schema, is_nullable = dict(given) if isinstance(given, dict) else {}, False
    while True:
        if isinstance(reference := schema.pop("$ref", None), str):
            inner = {} if reference in seen else _look_up(reference, root)
            seen |= {reference}
        elif len(schema.get("allOf", ())) == 1:
            [inner] = schema.pop("allOf")
        elif isinstance(types := schema.get("type"), list):
            del schema["type"]
            inner = {"anyOf": [{**schema, "type": each} for each in types]}
        elif (options := options_of(schema)) and "properties" not in schema:
            kept = [it for it in options if not (isinstance(it, dict) and it.get("type") == "null")]
            is_nullable |= len(kept) < len(options)
            schema.pop("oneOf", None)
            schema.pop("anyOf", None)
            if len(kept) != 1 or len(options) == 1:
                return {**schema, "anyOf": kept}, is_nullable, seen
            [inner] = kept
        else:
            return schema, is_nullable, seen
        schema = {**inner, **schema} if isinstance(inner, dict) else schema


def _look_up(reference: str, root: Schema) -> Any:
    found: Any = root if reference.partition("/")[0] == "#" else {}
    for key in reference.split("/")[1:]:
        name = key.replace("~1", "/").replace("~0", "~")
        found = found.get(name) if isinstance(found, dict) else {}
    return found


def options_of(schema: Schema) -> list[Any]:
    return list(schema.get("anyOf") or schema.get("oneOf") or ())


def choices_of(schema: Schema) -> list[Any]:
    if "const" in schema:
        return [schema["const"]]
    return list(schema.get("enum") or ([True, False] if schema.get("type") == "boolean" else []))


def kind_of(schema: Schema) -> str:
    """The name of the control for a flattened schema."""
    kind, options = schema.get("type"), options_of(schema)
    if choices := choices_of(schema):
        return "fixed" if len(choices) == 1 else "choice"
    if "allOf" in schema or (options and "properties" in schema):
        return "json"
    if options:
        types = [each.get("type") for each in options if isinstance(each, dict)]
        if types != ["number", "string"] or options[1].keys() - {"type", "pattern"}:
            return "union"
        # That is how pydantic writes a Decimal. Without the pattern, it may be `float | str` too.
        return "amount" if "pattern" not in options[1] else "decimal"
    if kind == "string":
        return name if (name := format_of(schema.get("format"))) in _FORMATS else "text"
    if kind in ("integer", "number"):
        return str(kind)
    if schema.get("properties") and kind in ("object", None):
        return "group" if schema["properties"].keys() >= set(schema.get("required", ())) else "json"
    if kind == "array" and "prefixItems" in schema:
        return "tuple" if schema.get("maxItems") == len(schema["prefixItems"]) else "json"
    return "list" if kind == "array" and isinstance(schema.get("items"), dict) else "json"


def words(key: str) -> str:
    text = key.replace("_", " ").strip() or key
    return text[:1].upper() + text[1:]


def label_of(key: str, schema: Any) -> str:
    """A field's own title, unless that was only made from its name."""
    title = str(schema.get("title", "")) if isinstance(schema, dict) else ""
    return words(key) if title.lower() in ("", words(key).lower()) else title


def name_of(value: Any) -> str:
    """What a choice is called."""
    if value is None or isinstance(value, bool):
        return {True: "Yes", False: "No", None: "None"}[value]
    return value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False)


def noun_of(schema: Schema) -> str:
    """What one of the forms of a union is called."""
    kind = kind_of(schema)
    if "title" in schema:
        return str(schema["title"])
    if kind in ("fixed", "choice"):
        return " / ".join(map(name_of, choices_of(schema)[:5]))
    return _NOUNS.get(kind, kind.title())


def hint_of(schema: Schema) -> str:
    kind = kind_of(schema)
    bounded = options_of(schema)[0] if kind != "union" and options_of(schema) else schema
    bounded = bounded if isinstance(bounded, dict) else {}
    limits = [
        text.format(bounded[key])
        for key, text in _BOUNDS.items()
        if not isinstance(bounded.get(key, False), bool)
    ]
    parts = [str(schema.get("description", "")), f"{words(', '.join(limits))}." * bool(limits)]
    return " ".join(filter(None, [*parts, _ZONES * (kind == "date-time")]))
