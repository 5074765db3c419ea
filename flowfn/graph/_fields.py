"""What the class of a state says of its fields: their types, defaults and aliases."""

from __future__ import annotations

import copy
import dataclasses
import typing
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Annotated, Any

from flowfn.graph._errors import InvalidGraphError

AliasPath = Sequence[str | int]
"""Where a pydantic model looks for a field's value: a key, and any keys or places inside that."""


def fields_of(kind: Any) -> dict[str, Any]:
    cls = typing.get_origin(kind) or kind
    if not isinstance(cls, type) or hasattr(kind, "__metadata__"):
        return {}
    if isinstance(fields := getattr(cls, "model_fields", None), dict):
        return {
            name: Annotated[(field.annotation, None, *field.metadata)]
            for name, field in fields.items()
        }
    try:
        hints = typing.get_type_hints(cls, include_extras=True)
    except NameError as error:
        raise InvalidGraphError(
            f"The annotations of {cls.__name__} cannot be read: {error}. Define or import that "
            "name at the top level of its module."
        ) from None
    return {k: hint for k, hint in hints.items() if typing.get_origin(hint) is not typing.ClassVar}


def items_of(value: Any) -> Mapping[str, Any] | None:
    """What a mapping, a dataclass or a pydantic model holds."""
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(fields := getattr(type(value), "model_fields", None), dict):
        given = value.model_fields_set
        return {k: v for k in fields if (v := getattr(value, k)) is not None or k in given}
    return None


def _pydantic_fields(kind: Any) -> Mapping[str, Any]:
    cls = typing.get_origin(kind) or kind
    return getattr(cls, "model_fields", None) or getattr(cls, "__pydantic_fields__", {})


def default_maker(kind: Any, name: str, empty: Any) -> Callable[[], Any] | None:
    """What makes a field's default, unless that is None or just what `empty` makes."""
    cls = typing.get_origin(kind) or kind
    if (field := _pydantic_fields(cls).get(name)) is not None:
        if field.is_required() or getattr(field, "default_factory_takes_validated_data", False):
            return None
    elif (field := getattr(cls, "__dataclass_fields__", {}).get(name)) is None:
        return None
    if field.default_factory not in (None, dataclasses.MISSING):
        return None if field.default_factory is empty else field.default_factory
    default = field.default
    if default is None or default is dataclasses.MISSING:
        return None
    with suppress(Exception):  # An array has no plain answer to `==`.
        if type(default) is empty and default == empty():
            return None
    return partial(copy.deepcopy, default)


def aliases_of(kind: Any) -> dict[str, list[AliasPath]]:
    """For each field that has them, the other names under which its class takes it."""
    found: dict[str, list[AliasPath]] = {}
    for name, field in _pydantic_fields(kind).items():
        if (alias := field.validation_alias) is not None:
            choices = getattr(alias, "choices", [alias])
            found[name] = [getattr(choice, "path", [choice]) for choice in choices]
    return found


def found_by_alias(aliases: Mapping[str, list[AliasPath]], given: Any) -> dict[str, Any]:
    """The values that are given under aliases, by their fields' names."""
    found = {}
    for name, paths in aliases.items():
        for path in reversed(paths):  # The first choice wins.
            with suppress(LookupError, TypeError):
                value = given
                for part in path:
                    value = value[part]
                found[name] = value
    return found


def as_keywords(kind: Any, aliases: Mapping[str, list[AliasPath]], fields: Any) -> dict[str, Any]:
    """The fields under the names that their class takes. It ignores any other, in silence."""
    config = getattr(kind, "model_config", None) or getattr(kind, "__pydantic_config__", {})
    if config.get("validate_by_alias") is False:
        return dict(fields)
    keywords = {name: value for name, value in fields.items() if name not in aliases}
    for name in aliases.keys() & fields.keys():
        keywords = _placed(keywords, aliases[name][0], fields[name])
    return keywords


def _placed(holder: Any, path: AliasPath, value: Any) -> Any:
    """A copy of a dict or a list, with the value at that path."""
    if not path:
        return value
    place = path[0]
    if isinstance(place, str):
        holder = holder or {}
        return {**holder, place: _placed(holder.get(place), path[1:], value)}
    items = list(holder or ())
    items += [None] * (max(place + 1, -place) - len(items))
    items[place] = _placed(items[place], path[1:], value)
    return items
