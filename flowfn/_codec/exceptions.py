"""Taking an exception apart, and putting it together again without calling `__init__`.

Stored pickles use `blank`, `fill`, `validation_error` and `StandIn` by name, so they cannot be
moved or renamed.
"""

from __future__ import annotations

import contextlib
import sys
import types
from collections.abc import Callable, Container
from typing import Any

from flowfn._codec.classes import attributes_of, is_a, lineage, set_attributes, slots_of
from flowfn._codec.preview import error_text

_LONGEST_STAND_IN = 10_000
_ORIGINAL_CLASS = "_flowfn_original_class"
_GROUP_FIELDS = ("message", "exceptions", "_message", "_exceptions")


Storable = Callable[[object], bool]
Links = tuple[BaseException, BaseException | None, BaseException | None, bool]
"""An error, its `__cause__`, its `__context__` and its `__suppress_context__`."""


class StandIn:
    """A placeholder for a value that could not be stored, which prints as that value did."""

    def __init__(self, text: str, representation: str) -> None:
        self.text = text
        self.representation = representation

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return self.representation


def _printed(value: object) -> list[str]:
    try:
        return [str(value)[:_LONGEST_STAND_IN], repr(value)[:_LONGEST_STAND_IN]]
    except Exception:
        return [f"<{type(value).__name__}>"] * 2


def class_of(error: BaseException) -> type[BaseException]:
    return vars(type(error)).get(_ORIGINAL_CLASS, type(error))  # type: ignore[no-any-return]


def is_group(error: BaseException) -> bool:
    # Python 3.10 has exception groups only through a package that may not be installed.
    return is_a(error, "builtins.BaseExceptionGroup", "exceptiongroup.BaseExceptionGroup")


def group_arguments(error: Any) -> tuple[Any, ...]:
    """What `blank` needs beside the class: a group takes its members only when made."""
    return (error.message, list(error.exceptions)) if is_group(error) else ()


def members_of(error: BaseException) -> list[BaseException]:
    return group_arguments(error)[1] if is_group(error) else []


def links_of(error: BaseException) -> Links:
    return error, error.__cause__, error.__context__, error.__suppress_context__


def link(error: BaseException, cause: Any, context: Any, suppresses_context: bool) -> None:
    # Through the descriptors, since the class may be frozen.
    vars(BaseException)["__cause__"].__set__(error, cause)
    vars(BaseException)["__context__"].__set__(error, context)
    vars(BaseException)["__suppress_context__"].__set__(error, suppresses_context)


def chain_of(error: BaseException, known: Container[int] = ()) -> list[BaseException]:
    """The error, then each that it leads to, once. A chain may be very long, or a circle."""
    chain, seen = [error], {id(error)}
    for each in chain:
        held = [*each.args, *attributes_of(each).values()]
        for other in (each.__cause__, each.__context__, *members_of(each), *held):
            is_error = issubclass(type(other), BaseException)
            if is_error and id(other) not in seen and id(other) not in known:
                seen.add(id(other))
                chain.append(other)  # type: ignore[arg-type]
    return chain


def take_apart(error: BaseException, storable: Storable) -> dict[str, Any]:
    """The parts of one error without its links, as plain containers. `fill` takes them."""
    args = dict(enumerate(vars(BaseException)["args"].__get__(error)))
    held = attributes_of(error)
    for name, slot in slots_of(type(error)).items():
        # Fields kept in C read as None when they are unset, but print differently once set to it.
        if held.get(name) is None and slot.__objclass__.__module__ == "builtins":
            held.pop(name, None)
    if isinstance(error, AttributeError):
        held.pop("obj", None)  # the whole object that lacked the attribute
    if group_arguments(error):
        held = {name: value for name, value in held.items() if name not in _GROUP_FIELDS}
    lost_args = {index: _printed(value) for index, value in args.items() if not storable(value)}
    lost = {name: _printed(value) for name, value in held.items() if not storable(value)}
    is_whole = not lost and not lost_args and class_of(error) is type(error)
    is_partial_write = isinstance(error, BlockingIOError)
    return {
        "args": [None if index in lost_args else value for index, value in args.items()],
        "attributes": {name: value for name, value in held.items() if name not in lost},
        "lost_args": [[index, *printed] for index, printed in lost_args.items()],
        "lost": lost,
        "text": None if is_whole else error_text(error),
        "written": getattr(error, "characters_written", None) if is_partial_write else None,
    }


def outline(error: BaseException) -> dict[str, Any]:
    """The least that stands for an error, for when its parts are too much."""
    text = error_text(error)[:_LONGEST_STAND_IN]
    notes = [_printed(note)[0] for note in vars(error).get("__notes__", ())]
    return {"args": [text], "text": text, "attributes": {"__notes__": notes} if notes else {}}


def reduced_to_outline(error: BaseException) -> BaseException:
    """A chain of errors with the same classes, texts and notes, which hold nothing else."""
    smaller: dict[int, BaseException] = {}

    def shrink(each: BaseException) -> BaseException:
        if id(each) not in smaller:
            group = group_arguments(each)
            members = [group[0], list(map(shrink, group[1]))] if group else []
            cls = next(
                cls
                for cls in class_of(each).__mro__
                if issubclass(cls, BaseException) and succeeds(blank, cls, *group)
            )
            smaller[id(each)] = blank(cls, *members)
            fill(smaller[id(each)], outline(each))
        return smaller[id(each)]

    for each, cause, context, suppresses in map(links_of, chain_of(error)):
        linked = (None if other is None else shrink(other) for other in (cause, context))
        link(shrink(each), next(linked), next(linked), suppresses)
    return shrink(error)


def blank(cls: type[BaseException], *arguments: Any) -> BaseException:
    """An instance that no Python code of its class has touched."""
    if not (isinstance(cls, type) and issubclass(cls, BaseException)):
        raise TypeError(f"{cls!r} is no longer an exception class")
    base: Any = cls
    if "exceptiongroup.BaseExceptionGroup" in lineage(cls):  # Python 3.10's backport
        return sys.modules["exceptiongroup"].BaseExceptionGroup.__new__(cls, *arguments)  # type: ignore[no-any-return]
    while not isinstance(base.__new__, types.BuiltinFunctionType):
        base = base.__base__
    try:
        return base.__new__(cls, *arguments)  # type: ignore[no-any-return]
    except TypeError:
        # With several bases, only the one that decides the layout may make the instance.
        while base.__module__ != "builtins" or "__new__" not in vars(base):
            base = base.__base__
        return base.__new__(cls, *arguments)  # type: ignore[no-any-return]


def fill(error: BaseException, parts: dict[str, Any]) -> None:
    args = list(parts["args"])
    for index, *printed in parts.get("lost_args", ()):
        args[index] = StandIn(*printed)
    # Through the descriptors, since the class may be frozen.
    vars(BaseException)["args"].__set__(error, tuple(args))
    for links in parts.get("chain", ()):
        link(*links)
    if parts.get("cause") is not None:  # Format 1 has this link alone.
        vars(BaseException)["__cause__"].__set__(error, parts["cause"])
    if parts.get("written") is not None:
        vars(OSError)["characters_written"].__set__(error, parts["written"])
    set_attributes(error, parts.get("attributes", {}))
    if is_a(error, "urllib.HTTPError"):
        # Without its file, even hasattr() raises a KeyError.
        vars(error).setdefault("file", StandIn("<lost file>", "<lost file>"))
    text = parts.get("text")
    if text is not None and error_text(error) != text:
        # Its `__str__` needs something that was lost.
        set_attributes(error, {name: StandIn(*it) for name, it in parts.get("lost", {}).items()})
        if error_text(error) != text:
            pin_text(error, text)


def pin_text(error: BaseException, text: str) -> None:
    """Move the error to a subclass of the same name, as `__str__` cannot be set on an instance."""
    cls = type(error)
    namespace = {
        "__str__": lambda _: text,
        "__module__": cls.__module__,
        "__qualname__": cls.__qualname__,
        "__slots__": (),
        _ORIGINAL_CLASS: cls,
    }
    with contextlib.suppress(Exception):
        object.__setattr__(error, "__class__", type(cls.__name__, (cls,), namespace))


def reduce_error(
    error: BaseException, storable: Storable, linked: dict[int, BaseException]
) -> tuple[Any, ...]:
    """Tell pickle how to store an error: as its own class, or else the nearest base that can be.

    The first error of a chain carries the links of all, so that pickle need not recurse along it.
    `linked` has the errors whose links this pickler has been given.
    """
    parts = take_apart(error, storable)
    if id(error) not in linked:
        chain = chain_of(error, linked)
        linked.update((id(each), each) for each in chain)
        # From the far end, so that an error which holds the one before it finds that stored.
        parts = {"chain": [links_of(each) for each in reversed(chain)], **parts}
    if is_a(error, "pydantic_core.ValidationError"):
        return validation_error, _validation_parts(error, storable), parts, None, None, fill
    arguments = group_arguments(error)
    for cls in class_of(error).__mro__:
        if issubclass(cls, BaseException) and storable(cls):
            if succeeds(blank, cls, *arguments):
                break
            # An extension type, which only its own `__reduce__` can make.
            with contextlib.suppress(Exception):
                own = error.__reduce__()[:2]
                if storable(own) and type(own[0](*own[1])) is cls:  # type: ignore[operator]
                    return *own, parts, None, None, fill
    if cls is not type(error):
        parts["text"] = error_text(error)
    return blank, (cls, *arguments), parts, None, None, fill


def succeeds(trial: Callable[..., object], *arguments: Any, refusal: Any = Exception) -> bool:
    try:
        trial(*arguments)
    except refusal:
        return False
    return True


def _validation_parts(error: Any, storable: Storable) -> tuple[Any, ...]:
    lines = error.errors()
    for line in lines:
        if not storable(line["input"]):
            line["input_type"] = type(line["input"]).__name__
            line["input"] = _printed(line["input"])
        for name, value in line.get("ctx", {}).items():
            if not storable(value):
                line["ctx"][name] = StandIn(*_printed(value))
    hides_input = "input_value=" not in error_text(error)
    return type(error), error.title, lines, hides_input


def validation_error(cls: Any, title: str, lines: list[dict[str, Any]], hides_input: bool) -> Any:
    """Rebuild pydantic's error, whose own pickle cannot be loaded if it has a custom error type."""
    custom = sys.modules["pydantic_core"].PydanticCustomError
    for line in lines:
        if "url" not in line:
            line["type"] = custom(line["type"], line["msg"], line.get("ctx"))
        if "input_type" in line:
            # The error's text names the type of the input.
            line["input"] = type(line.pop("input_type"), (StandIn,), {})(*line["input"])
    return cls.from_exception_data(title, lines, hide_input=hides_input)
