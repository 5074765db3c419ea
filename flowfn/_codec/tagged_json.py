"""JSON that keeps types. What JSON lacks is written as `{"$flowfn": [tag, content]}`."""

from __future__ import annotations

import base64
import builtins
import datetime as dt
import json
import math
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from functools import partial
from typing import Any
from uuid import UUID

from flowfn._codec import exceptions, references
from flowfn._codec.classes import attributes_of, name_of
from flowfn._codec.moved import present_name
from flowfn._codec.pickling import fail
from flowfn._model.errors import SerializationError
from flowfn._model.file import File

_TAG = "$flowfn"
# JSON would read two such code points back as one character.
_SURROGATE_PAIR = re.compile("[\ud800-\udbff][\udc00-\udfff]")


def dumps(value: object) -> bytes:
    try:
        return _encode(_flatten(value)).encode()
    except RecursionError:
        raise SerializationError(
            f"a value of type {name_of(type(value))} cannot be stored as JSON: it contains itself "
            f"or is nested too deeply"
        ) from None


def loads(data: bytes) -> Any:
    try:
        return _decode(str(data, "utf-8"))
    except Exception as error:
        fail("the stored value cannot be loaded as JSON", error)


def _flatten(value: Any) -> Any:
    cls = type(value)
    if (
        value is None
        or cls is bool
        or (cls is str and _is_plain_text(value))
        or (cls is int and value.bit_length() < 2000)  # Python refuses to read longer decimals.
        or (cls is float and math.isfinite(value))
    ):
        return value
    if cls is list:
        return _flatten_all(value)
    if cls is dict:
        if _TAG not in value and all(type(key) is str and _is_plain_text(key) for key in value):
            return {key: _flatten(item) for key, item in value.items()}
        return {_TAG: ["dict", [_flatten_all(pair) for pair in value.items()]]}
    if cls not in _TYPES:
        raise _refusal(cls, "it would not come back as the same type")
    return {_TAG: [cls.__name__, _TYPES[cls][0](value)]}


def _refusal(cls: type, reason: str) -> SerializationError:
    return SerializationError(
        f"a value of type {name_of(cls)} cannot be stored as JSON: {reason}; convert it to plain "
        f"data, or use PickleSerializer"
    )


def _flatten_all(items: Any) -> list[Any]:
    return [_flatten(item) for item in items]


def _is_plain_text(value: str) -> bool:
    return value.isascii() or not _SURROGATE_PAIR.search(value)


def _base64(value: bytes) -> str:
    return base64.b64encode(value).decode()


def _write_moment(value: Any) -> list[Any]:
    zone = value.tzinfo
    written: Any = None
    if type(zone) is dt.timezone:
        offset, *name = zone.__getinitargs__()  # type: ignore[attr-defined]
        written = [_flatten(offset), *name]
    elif type(zone) is getattr(sys.modules.get("zoneinfo"), "ZoneInfo", None) and zone.key:
        written = zone.key
    elif zone is not None:
        raise _refusal(type(zone), "a time zone must be a timezone or a ZoneInfo")
    return [value.replace(tzinfo=None).isoformat(), written, value.fold]


def _read_moment(cls: Any, content: list[Any]) -> Any:
    spelled, zone, fold = content
    if isinstance(zone, str):
        from zoneinfo import ZoneInfo  # slow to import, and seldom needed

        zone = ZoneInfo(zone)
    elif zone is not None:
        zone = dt.timezone(*zone)
    return cls.fromisoformat(spelled).replace(tzinfo=zone, fold=fold)


# How the content of each type is written and read. Its tag is its name.
_TYPES: dict[type, tuple[Callable[[Any], object], Callable[[Any], object]]] = {
    str: (
        lambda value: _base64(value.encode("utf-8", "surrogatepass")),
        lambda content: base64.b64decode(content).decode("utf-8", "surrogatepass"),
    ),
    int: (hex, lambda content: int(content, 16)),
    float: (repr, float),
    **{cls: (_flatten_all, cls) for cls in (tuple, set, frozenset)},
    bytes: (_base64, base64.b64decode),
    bytearray: (_base64, lambda content: bytearray(base64.b64decode(content))),
    **{cls: (_write_moment, partial(_read_moment, cls)) for cls in (dt.datetime, dt.time)},
    dt.date: (dt.date.isoformat, dt.date.fromisoformat),
    dt.timedelta: (lambda it: [it.days, it.seconds, it.microseconds], lambda it: dt.timedelta(*it)),
    **{cls: (str, cls) for cls in (UUID, Decimal, File)},
}
_READERS: dict[str, Any] = {
    "dict": dict,
    **{cls.__name__: read for cls, (_, read) in _TYPES.items()},
}


def _revive(found: dict[str, Any]) -> Any:
    if _TAG not in found:
        return found
    tag, content = found[_TAG]
    return _READERS[tag](content)


_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_decoder = json.JSONDecoder(object_hook=_revive)


def _decode(text: str) -> Any:
    with suppress(RecursionError):
        return _decoder.decode(text)
    # The caller has less of its stack left than the writer had, so this does not recurse.
    unclosed: list[list[Any]] = [[]]
    place = 0
    while place < len(text):
        mark, end = text[place], place + 1
        if mark in "[{":
            unclosed.append([])
        elif mark in "]}":
            items = unclosed.pop()
            pairs = zip(items[::2], items[1::2], strict=True)
            unclosed[-1].append(items if mark == "]" else _revive(dict(pairs)))
        elif mark not in ",:":
            scalar, end = _decoder.raw_decode(text, place)
            unclosed[-1].append(scalar)
        place = end
    [[value]] = unclosed
    return value


class StoredResponse:
    """What JSON keeps of the HTTP response in an error."""

    def __init__(self, status_code: int, text: str) -> None:
        self.status_code, self.text = status_code, text

    def json(self) -> Any:
        return json.loads(self.text)

    @staticmethod
    def parts_of(response: Any) -> list[Any] | None:
        if type(status := getattr(response, "status_code", None)) is not int:
            return None
        try:
            return [status, str(response.text)]
        except Exception:  # It is a stream that was not read.
            return [status, ""]


def error_to_data(error: BaseException, *, whole: bool = True) -> dict[str, Any]:
    """An error as data that `dumps` accepts. It names classes and holds no code.

    The rest of its chain lies flat under "others". Errors refer to each other by their places, and
    the first has place 0.
    """
    chain = exceptions.chain_of(error)
    places = {id(each): place for place, each in enumerate(chain)}
    first, *others = (_one_to_data(each, places, whole) for each in chain)
    return {**first, "others": others}


def _one_to_data(error: BaseException, places: dict[int, int], whole: bool) -> dict[str, Any]:
    def is_storable(value: object) -> bool:
        return id(value) in places or exceptions.succeeds(dumps, value, refusal=SerializationError)

    cls = exceptions.class_of(error)
    parts = exceptions.take_apart(error, is_storable) if whole else exceptions.outline(error)
    parts["held"] = []
    if "response" in parts.get("lost", ()):
        parts["response"] = StoredResponse.parts_of(attributes_of(error)["response"])
    for part, keys in ("args", range(len(parts["args"]))), ("attributes", parts["attributes"]):
        for key in keys:
            if (place := places.get(id(parts[part][key]))) is not None:
                parts["held"].append([part, key, place])
                parts[part][key] = None
    _, cause, context, suppresses = exceptions.links_of(error)
    parts["links"] = [places.get(id(cause)), places.get(id(context)), suppresses]
    if group := exceptions.group_arguments(error):
        parts["members"] = [str(group[0]), [places[id(member)] for member in group[1]]]
    built_in = (base for base in cls.__mro__ if base.__module__ == "builtins")
    parts["base"] = next(base.__name__ for base in built_in if issubclass(base, BaseException))
    parts["shown"] = exceptions.outline(error)["text"]
    return {**class_to_data(cls), **parts}


def class_to_data(cls: type) -> dict[str, Any]:
    script = references.script_name() if cls.__module__ in references.SCRIPT_MODULES else None
    return {"module": str(cls.__module__), "script": script, "class": cls.__qualname__}


def error_from_data(data: dict[str, Any]) -> BaseException:
    forms = _flat_forms(data)
    errors: dict[int, BaseException] = {}
    entered: set[int] = set()
    raised = {0}
    pending = list(reversed(range(len(forms))))
    while pending:  # A group is made after its members. Groups may lie deep inside each other.
        if (place := pending.pop()) in errors:
            continue
        form, group = forms[place], []
        if "members" in form:
            message, members = form["members"]
            raised.update(members if place in raised else ())
            if unmade := [member for member in members if member not in errors]:
                if place in entered:
                    raise SerializationError("the stored group of errors contains itself")
                entered.add(place)
                pending += [place, *unmade]
                continue
            group = [message, [errors[member] for member in members]]
            if len(form["args"]) == len(group):
                form.update(args=group, lost_args=[])
        errors[place] = _blank(form, group, place in raised)
    # From the far end, since an error's text may be made from that of one which it holds.
    for place, form in reversed(list(enumerate(forms))):
        for part, key, other in form.get("held", ()):
            form[part][key] = errors[other]
        if form.get("response"):
            form["attributes"]["response"] = StoredResponse(*form["response"])
            del form["lost"]["response"]
        exceptions.fill(errors[place], form)
        cause, context, suppresses = form["links"]
        exceptions.link(errors[place], errors.get(cause), errors.get(context), suppresses)
    return errors[0]


def _flat_forms(data: dict[str, Any]) -> list[dict[str, Any]]:
    """The errors of a chain by their places. Format 1 has causes and members inside each other."""
    if "others" in data:
        return [data, *data["others"]]
    forms = [data]

    def add(form: dict[str, Any]) -> int:
        forms.append(form)
        return len(forms) - 1

    for form in forms:
        cause = add(form.pop("cause")) if "cause" in form else None
        form["links"] = [cause, None, cause is not None]
        if "group" in form:
            form["members"] = [form["group"][0], list(map(add, form["group"][1]))]
    return forms


def _blank(form: dict[str, Any], group: list[Any], is_raised: bool) -> BaseException:
    """Make an empty error. One that will be raised needs its own class; a link may have a base."""
    try:
        cls = _error_class(form, Exception if is_raised else BaseException)
        try:
            return exceptions.blank(cls, *group)
        except TypeError as reason:
            raise SerializationError(
                f"the stored error is a {form['class']}, which cannot be rebuilt without pickle"
            ) from reason
    except SerializationError:
        if is_raised:
            raise
    form["text"] = form.get("shown", form.get("text"))
    base = references.look_up(builtins, form.get("base", "Exception"))
    return exceptions.blank(base or Exception, *group)


def _error_class(form: dict[str, Any], base: type[BaseException]) -> type[BaseException]:
    module, script, qualname = form["module"], form["script"], form["class"]
    if script is not None:
        cls = references.from_script(script, qualname)
    elif module not in sys.modules and references.is_running_script(module):
        cls = references.look_up(sys.modules["__main__"], qualname)
    else:
        cls = references.look_up(sys.modules.get(present_name(module, qualname)), qualname)
    if isinstance(cls, type) and issubclass(cls, base):
        return cls
    raise SerializationError(
        f"the stored error is a {module}.{qualname}, and without pickle an error is rebuilt only "
        f"from an Exception class at the top level of a module that is already imported"
    )
