"""A pydantic model for any type, which describes a flow's input, output or context."""

from __future__ import annotations

import dataclasses
import typing
from collections.abc import Container, Iterator
from typing import Annotated, Any

from flowfn._model.extras import how_to_install

try:
    from pydantic import BaseModel, ConfigDict, Field, RootModel, create_model
except ImportError as error:
    raise ImportError(
        f"The schemas of a flow need pydantic, which is missing. {how_to_install('agents')}"
    ) from error

_CONFIG = ConfigDict(arbitrary_types_allowed=True, protected_namespaces=())


def model_of(kind: Any, title: str, left_out: Container[str] = ()) -> type[BaseModel]:
    """A model stands for itself. `title` names the model of a type that has no fields."""
    cls = typing.get_origin(kind) or kind
    if isinstance(cls, type) and issubclass(cls, BaseModel):
        return cls
    if not (dataclasses.is_dataclass(cls) or hasattr(cls, "__required_keys__")):
        namespace = {"__annotations__": {"root": kind}, "model_config": _CONFIG}
        return type(title, (RootModel,), {**namespace, "__module__": __name__})
    fields: dict[str, Any] = {}
    for name, hint, default in _fields(cls):
        if name not in left_out:
            is_taken = name.startswith("_") or hasattr(BaseModel, name)
            own, alias = (f"field_{name}", name) if is_taken else (name, None)
            fields[own] = (hint, Field(alias=alias, **default))
    return create_model(cls.__name__, __config__=_CONFIG, **fields)


def _fields(cls: Any) -> Iterator[tuple[str, Any, dict[str, Any]]]:
    """Each field's name, its type, and the keyword that gives its default if it has one."""
    hints = typing.get_type_hints(cls, include_extras=True)
    if dataclasses.is_dataclass(cls):
        for field in dataclasses.fields(cls):
            given = {"default": field.default, "default_factory": field.default_factory}
            default = {key: each for key, each in given.items() if each is not dataclasses.MISSING}
            yield field.name, _unwrapped(hints[field.name])[0], default
        return
    for name, hint in hints.items():
        hint, words = _unwrapped(hint)
        # `__required_keys__` is blind to these words where annotations are strings.
        is_required = "Required" in words or name in cls.__required_keys__
        is_required = is_required and "NotRequired" not in words
        yield name, hint, {} if is_required else {"default_factory": _nothing}


def _unwrapped(hint: Any) -> tuple[Any, set[str]]:
    """The type without the words that only a TypedDict takes, and those words."""
    origin = typing.get_origin(hint)
    word = getattr(origin, "_name", None)
    if origin is not Annotated and word not in ("Required", "NotRequired", "ReadOnly"):
        return hint, set()
    inner, *marks = typing.get_args(hint)
    inner, words = _unwrapped(inner)
    if origin is Annotated:
        return Annotated[(inner, *marks)], words
    return inner, {*words, str(word)}


def _nothing() -> None:
    """As a factory, it makes a key optional without claiming that None is its default."""
