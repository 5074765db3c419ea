"""Values as people type them. A schema, where there is one, decides between the readings."""

from __future__ import annotations

import ast
import inspect
import json
import re
import sys
import types
import typing
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import timedelta
from itertools import takewhile
from pathlib import Path
from typing import Any

from flowfn._api.program import INJECTED
from flowfn._cli.options import DURATIONS, Refusal, seconds_in
from flowfn._codec.annotations import resolved, signature
from flowfn._codec.answers.schema import conform, describe
from flowfn._codec.preview import preview
from flowfn._model.errors import InvalidAnswer, UsageError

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
    parameters = list(signature(fn).parameters.values())[skipped:]
    named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    in_order = [p for p in parameters if p.kind <= p.VAR_POSITIONAL]
    # A stray word must not stand in for `previous`, or for another argument that is injected.
    in_order[1:] = takewhile(lambda p: p.name not in INJECTED, in_order[1:])
    any_name = next((p for p in parameters if p.kind is p.VAR_KEYWORD), None)
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    for each in typed:
        name, equals, text = each.partition("=")
        name = name.replace("-", "_")
        if equals and name.isidentifier():
            if (parameter := named.get(name, any_name)) is None or name in kwargs:
                raise Refusal(
                    f"`{name}` is given twice."
                    if parameter
                    else f"The flow has no parameter `{name}`, only: {', '.join(named) or 'none'}. "
                    "If this is a value, put its parameter's name and = before it."
                )
            kwargs[name] = _read_argument(text, _hint_of(fn, parameter), name)
        elif in_order:
            first = in_order[0]
            args.append(_read_argument(each, _hint_of(fn, first), first.name))
            in_order = in_order if first.kind is first.VAR_POSITIONAL else in_order[1:]
        else:
            raise Refusal(f"The flow has no parameter left for {preview(each, 60)}.")
    return tuple(args), kwargs


def _read_argument(text: str, hint: Any, parameter: str) -> Any:
    name = f"`{parameter}`"
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    kinds = typing.get_args(hint) if is_union else (hint,)
    if timedelta not in kinds:
        return read_value(text, _as_schema(hint), name)
    # No schema reads a timedelta, and with none the flow would get text.
    text = _text_of(text)
    with suppress(OverflowError):
        if (seconds := seconds_in(text)) is not None:
            return timedelta(seconds=seconds)
    for kind in kinds:
        if kind is not timedelta:
            with suppress(Refusal):
                return read_value(re.sub("^@", "@@", text), _as_schema(kind), name)
    raise Refusal(f"{name} must be a duration such as {DURATIONS}, not {preview(text, 60)}.")


def _hint_of(fn: Callable[..., Any], parameter: inspect.Parameter) -> Any:
    if parameter.annotation is parameter.empty:
        return Any
    hint = resolved(parameter.annotation, fn, Any, include_extras=True)
    try:
        return hint | None if parameter.default is None and hint is not Any else hint
    except TypeError:
        return Any


def _as_schema(hint: Any) -> Any:
    """The annotation as a schema, or None if it does not say how to read a value."""
    try:
        return hint if describe(hint) else None
    except (AttributeError, SyntaxError, TypeError, UsageError):
        return None
