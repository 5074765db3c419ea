"""Keep the credentials in the errors of HTTP clients out of what is stored.

A client keeps them at any depth, and in private places that differ between versions. So a pickler
does the walking: once to find the secrets, and once more to copy the error without them.
"""

from __future__ import annotations

import contextlib
import io
import pickle
import re
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from flowfn._codec.classes import attributes_of, is_a, per_class, set_attributes
from flowfn._codec.exceptions import chain_of, pin_text, reduced_to_outline
from flowfn._codec.preview import error_text

_MASK = "***"
# The OpenAI and Anthropic clients rest on these, and their errors hold a request.
_CLIENTS = frozenset({
    "aiohttp", "botocore", "h11", "http", "httpcore", "httpcore2", "httpx", "httpx2", "requests",
    "urllib", "urllib3",
})  # fmt: skip
# How the name of a header, a field or a parameter ends if its value is secret.
_NAME = (
    "(?:authorization|cookie|password|signature(?:provided)?|x-amz-credential|token-0"
    "|canonicalrequestbytes|(?:api|auth|secret|subscription)[-_]?key|(?:api|client)[-_]secret"
    "|(?:access|api|auth|private|refresh|security|session)[-_]?token|x-(?:auth|secret|token))"
)
# A server's remark about such a field, as in {"password": "too short"}.
_PROSE = r"(?!(?:bearer|basic|token) )[a-z]+(?: [a-z]+)+\.?"
# In each, the last group that matches is the secret.
_IN_TEXT = "|".join([
    r"://([^/\s\"?#]+)@",
    r"nonnumeric port: '([^']*)@",  # urllib's complaint about such a URL
    rf"(?:{_NAME}|(?:^|[?&])(?:key|sig|token))=([^&\s'\"<>]+)",
    rf"(?:{_NAME}['\"]?[:=](?! ?.{_PROSE}['\"])|header value:?) ?b?(?:'([^'\n]+)'|\"([^\"\n]+)\")",
    rf"(?:{_NAME}>|x-amz-security-token:|authorization: (?:bearer|basic) )([^<\s'\"\\]+)",
])  # fmt: skip
# The part after a scheme, a cookie's name or a user's name, which a server may repeat alone.
_CORE = r"[^\s=:]+[ =:]([^\s;]+)"
_SHORTEST_INSIDE_TEXT = 8
# The search is slow. In the rest of a long body, only the secrets found elsewhere are masked.
_SEARCHED = 50_000

Reducer = Callable[[Any], Any]


@per_class
def _is_of_client(cls: type) -> bool:
    modules = {str(base.__module__) for base in cls.__mro__} - {"http", "urllib.parse"}
    return any(module.partition(".")[0] in _CLIENTS for module in modules)


def _as_text(value: str | bytes) -> str:
    return value if isinstance(value, str) else value.decode("latin-1")


def _named_values(obj: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(obj, Mapping):
        return obj.items()
    if isinstance(obj, tuple) and hasattr(obj, "_fields"):
        return zip(obj._fields, obj, strict=False)
    return [(obj[0], obj[-1])] if type(obj) is tuple and len(obj) in (2, 3) else []


class _Copier(pickle.Pickler):
    """A pickler that stores what `swap` gives for each part. That and all code are not copied."""

    def __init__(self, reduce: Reducer, swap: Callable[[Any], Any]) -> None:
        self._file, self._reduce, self._swap = io.BytesIO(), reduce, swap
        self._aside: list[Any] = []
        super().__init__(self._file, 5)

    def reducer_override(self, obj: Any) -> Any:
        return self._reduce(obj) or NotImplemented

    def persistent_id(self, obj: Any) -> int | None:
        is_code = issubclass(type(obj), type | types.FunctionType | types.ModuleType)
        if (other := obj if is_code else self._swap(obj)) is obj and not is_code:
            return None
        self._aside.append(other)
        return len(self._aside) - 1

    def copy(self, error: BaseException) -> BaseException:
        self.dump(error)
        aside = self._aside

        class Loader(pickle.Unpickler):
            def persistent_load(self, place: int) -> Any:
                return aside[place]

        copied: BaseException = Loader(io.BytesIO(self._file.getvalue())).load()
        return copied


class Credentials:
    """The secrets in an error and its chain. It has none unless it holds part of an HTTP client."""

    def __init__(self, error: BaseException, make_reducer: Callable[[], Reducer]) -> None:
        self._error, self._make_reducer = error, make_reducer
        self._secrets: set[str] = set()
        self._parts: dict[int, Any] = {}
        self._has_client = False
        for each in [] if _CLIENTS.isdisjoint(sys.modules) else chain_of(error):
            self._meet(each)
        for each in list(self._parts.values()):
            for part in (error_text(each), *each.args, *attributes_of(each).values()):
                with contextlib.suppress(Exception):  # What cannot be stored is still printed.
                    _Copier(make_reducer(), self._meet).dump(part)
        for part in self._parts.values() if self._has_client else ():
            with contextlib.suppress(Exception):
                self._search(part)
        long = [it for it in self._secrets if len(it) >= _SHORTEST_INSIDE_TEXT and " " not in it]
        self._long = sorted(long, key=len, reverse=True)

    def _meet(self, obj: Any) -> Any:
        if id(obj) in self._parts:
            return None  # So it is not walked again.
        self._parts[id(obj)] = obj
        self._has_client = self._has_client or _is_of_client(type(obj))
        return obj

    def _search(self, obj: Any) -> None:
        found = [
            _as_text(value)
            for name, value in _named_values(obj)
            if isinstance(name, str | bytes) and isinstance(value, str | bytes)
            if re.search(f"(?i){_NAME}$", _as_text(name)) and name != value
            if not re.fullmatch(_PROSE, _as_text(value), re.IGNORECASE)
        ]
        if type(obj) in (str, bytes) or type(obj).__name__ in ("URL", "Url"):
            text = (_as_text(obj) if type(obj) is bytes else str(obj))[:_SEARCHED]
            found += (it[it.lastindex or 0] for it in re.finditer(_IN_TEXT, text, re.IGNORECASE))
        for secret in filter(None, found):
            self._secrets.update([secret, secret.strip() or secret])
            if (core := re.match(_CORE, secret)) and len(core[1]) >= _SHORTEST_INSIDE_TEXT:
                self._secrets.add(core[1])

    def _mask(self, obj: Any) -> Any:
        if type(obj) is bytes:
            masked = self._mask(obj.decode("latin-1")).encode("latin-1")
        elif type(obj) is not str:
            return type(obj)() if is_a(obj, "http.CookieJar") else obj
        elif obj in self._secrets:
            masked = _MASK
        else:
            masked = obj
            for secret in self._long:
                masked = masked.replace(secret, _MASK)
            start, rest = masked[:_SEARCHED], masked[_SEARCHED:]
            masked = re.sub(_IN_TEXT, _mask_match, start, flags=re.IGNORECASE) + rest
        return obj if masked == obj else masked

    def hide_in_text(self) -> None:
        """Change how the error itself prints, so that a flow reads the same live as in replay."""
        for each in reversed(chain_of(self._error)) if self._has_client else ():
            texts = {name: it for name, it in attributes_of(each).items() if type(it) is str}
            set_attributes(each, {name: self._mask(text) for name, text in texts.items()})
            if isinstance(notes := vars(each).get("__notes__"), list):
                notes[:] = map(self._mask, notes)
            args = (it if type(it) not in (str, bytes) else self._mask(it) for it in each.args)
            vars(BaseException)["args"].__set__(each, tuple(args))
            if (masked := self._mask(text := error_text(each))) != text:
                pin_text(each, masked)
                if error_text(each) != masked:  # A built-in class, which prints its args.
                    vars(BaseException)["args"].__set__(each, (masked,))

    def copy_without(self) -> BaseException:
        """The error to store. The live one keeps its request as it was sent."""
        if not self._has_client:
            return self._error
        self.hide_in_text()
        try:
            return _Copier(self._make_reducer(), self._mask).copy(self._error)
        except Exception:
            return reduced_to_outline(self._error)


def _mask_match(match: re.Match[str]) -> str:
    start, end = match.span(match.lastindex or 0)
    return match.string[match.start() : start] + _MASK + match.string[end : match.end()]
