"""Turning an answer that fits a type's JSON Schema into that type."""

from __future__ import annotations

from typing import Any

from flowfn._codec.answers.json_values import FORMATS, inside, plain, refusal, same
from flowfn._codec.answers.type_schema import Shape, members_of, schema_of, shape_of
from flowfn._codec.answers.validation import problem
from flowfn._codec.classes import is_a, name_of
from flowfn._codec.preview import preview_error
from flowfn._model.errors import InvalidAnswer


def convert(given: Any, hint: Any, path: str) -> Any:
    """Convert a value that is known to fit the JSON Schema of the hint."""
    sort, cls, args = shape = shape_of(hint)
    if sort == "any":
        return given
    if sort in ("model", "record") and not issubclass(cls, dict) and isinstance(given, cls):
        return given
    if sort == "alias":
        return convert(given, cls, path)
    if sort == "union":
        return _convert_union(given, args, path)
    if sort == "literal":
        return next(option for option in args if same(given, option))
    if sort == "model":
        return _build(path, cls, cls.model_validate, plain(given))
    if sort == "record":
        return _convert_record(given, shape, path)
    value = plain(given)
    if sort == "format":
        return value if isinstance(value, cls) else FORMATS[args[0]][1](value)
    if sort == "scalar":
        return _build(path, float, float, value) if cls is float else value
    if sort == "dict":
        keys = [int(str(key)) if args[0] is int else convert(key, args[0], path) for key in value]
        items = [convert(item, args[1], inside(path, key)) for key, item in value.items()]
        return dict(zip(keys, items, strict=True))
    hints = args if sort == "tuple" else args * len(value)
    items = [convert(item, hints[index], inside(path, index)) for index, item in enumerate(value)]
    return _build(path, cls, lambda: cls(*items) if hasattr(cls, "_fields") else cls(items))


def _convert_union(value: Any, options: tuple[Any, ...], path: str) -> Any:
    refused = InvalidAnswer(refusal(path, "one of its types", value))
    for option in sorted(options, key=lambda option: _closeness(value, option), reverse=True):
        if not problem(value, schema_of(option)):
            try:
                return convert(value, option, path)
            except InvalidAnswer as error:
                refused = error
    raise refused


def _closeness(value: Any, option: Any) -> tuple[bool, int]:
    """Rank a union's option: the value's own type wins, then one that keeps most of its keys."""
    shape = shape_of(option)
    if shape.sort == "alias":
        return _closeness(value, shape.cls)
    kept = 0
    if isinstance(value, dict) and shape.sort in ("record", "model"):
        kept = len(value.keys() & schema_of(option).get("properties", {}).keys())
    return shape.cls is type(value), kept


def _convert_record(given: Any, shape: Shape, path: str) -> Any:
    cls, value = shape.cls, plain(given)
    fields = {
        name: convert(value[name], member.hint, inside(path, name))
        for name, member in members_of(shape).items()
        if name in value
    }
    # attrs names the parameter of a private attribute without the underscore.
    aliases = {each.name: each.alias for each in getattr(cls, "__attrs_attrs__", ())}
    return _build(path, cls, lambda: cls(**{aliases.get(k, k): v for k, v in fields.items()}))


def _build(path: str, cls: type, make: Any, *arguments: Any) -> Any:
    """Run a constructor, whose own checks may refuse the answer too."""
    try:
        return make(*arguments)
    except Exception as error:
        reason = preview_error(error)
        if is_a(error, "pydantic_core.ValidationError"):
            first = error.errors()[0]  # type: ignore[attr-defined]
            for key in first["loc"]:
                path = inside(path, key)
            raise InvalidAnswer(f"{path} is not valid: {first['msg']}") from error
        raise InvalidAnswer(f"{path} is not a valid {name_of(cls)}: {reason}") from error
