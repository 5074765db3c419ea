"""Values as people type them. A schema, where there is one, decides between the readings."""

from __future__ import annotations

import ast
import json
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from flowfn._api.parameters import Misfit, Parameter, Parameters
from flowfn._cli.options import Refusal
from flowfn._codec.answers.schema import conform, describe
from flowfn._codec.preview import preview
from flowfn._model.errors import InvalidAnswer

_WORDS = {
    **dict.fromkeys(("yes", "y", "true", "on"), True),
    **dict.fromkeys(("no", "n", "false", "off"), False),
}
_UNREADABLE = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)


def read_value(typed: str, schema: Any = None, name: str = "The answer") -> Any:
    """The first reading that fits a type or a JSON Schema, as that type."""
    text = _text_of(typed)
    readings = list(_readings(text))
    is_broken = text.lstrip()[:1] in ("{", "[") and isinstance(readings[0], str)
    refusals = []
    for reading in readings:
        try:
            value = reading if schema is None else conform(reading, schema)
        except InvalidAnswer as refusal:
            refusals.append(re.sub("^answer", lambda _: name, str(refusal)))
            continue
        if not is_broken or not _takes_anything(schema):
            return value
    if is_broken:
        raise Refusal(
            f"{name} begins like JSON, but {preview(text, 60)} is not valid: {_json_error(text)}. "
            "Mind the shell's quoting, or use @file. For text, put it in double quotes."
        )
    raise Refusal(f"{refusals[0]}.")


def _takes_anything(schema: Any) -> bool:
    return schema is None or describe(schema).keys() <= {"title", "description"}


def _json_error(text: str) -> str | None:
    try:
        _finite(json.loads(text))
    except json.JSONDecodeError as error:
        return str(error)
    except _UNREADABLE:
        return "it is too deep, or has a number that is not finite"
    return None


def _text_of(typed: str) -> str:
    if not typed.startswith("@") or typed.startswith("@@"):
        return typed.removeprefix("@")
    path = typed[1:]
    try:
        data = sys.stdin.buffer.read() if path == "-" else Path(path).expanduser().read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise Refusal(
            f"The file {path!r} cannot be read: {error.strerror}. For text that begins with @, "
            "write @@."
        ) from None
    except UnicodeError:
        raise Refusal(f"The file {path!r} is not UTF-8 or UTF-16. Save it as UTF-8.") from None
    if not text.strip():
        raise Refusal(f'The file {path!r} is empty. For empty text, write "" in it.')
    if path.lower().endswith(".json") and (problem := _json_error(text)):
        raise Refusal(f"The file {path!r} is not valid JSON: {problem}.")
    return re.sub(r"\r\n?", "\n", text).rstrip("\n")


def _readings(text: str) -> Iterator[Any]:
    """The values that a text may stand for, the likeliest first."""
    word = text.strip()
    if word.lower() in _WORDS:
        yield _WORDS[word.lower()]
    with suppress(*_UNREADABLE):
        yield _as_data(word)
    yield text
    # Only a schema that has refused the text gets this far.
    yield from (word, word.lower(), word.upper())
    for number in (int, float):
        with suppress(ValueError):
            yield _finite(number(word))


def _as_data(word: str) -> Any:
    try:
        return _finite(json.loads(word))
    except ValueError:
        if word[:1] not in ("{", "[") and word != "None":
            raise
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return _finite(ast.literal_eval(word))  # As Python prints it: {'ok': True}.


def _finite(value: Any) -> Any:
    json.dumps(value, allow_nan=False)
    return value


def read_arguments(
    fn: Callable[..., Any], skipped: int, typed: Sequence[str]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Read `VALUE` and `NAME=VALUE` by their parameters' annotations. `skipped` counts `self`."""
    parameters = Parameters(fn, skipped)
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    try:
        for each in typed:
            name, equals, text = each.partition("=")
            name = name.replace("-", "_")
            if not (equals and name.isidentifier()):
                args.append(_read_argument(each, parameters.next_in_order(each)))
            elif name in kwargs:
                raise Refusal(f"`{name}` is given twice.")
            else:
                advice = " If this is a value, put its parameter's name and = before it."
                kwargs[name] = _read_argument(text, parameters.named(name, advice))
    except Misfit as misfit:
        raise Refusal(str(misfit)) from None
    return tuple(args), kwargs


def _read_argument(typed: str, parameter: Parameter) -> Any:
    text = _text_of(typed)

    def read_as(schema: Any) -> Any:
        try:
            return read_value(re.sub("^@", "@@", text), schema, parameter.label)
        except Refusal as refusal:
            raise Misfit(refusal.message) from None

    return parameter.read(text, read_as)
