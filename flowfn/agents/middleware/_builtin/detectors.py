"""Finding personal data in text, and what to put in its place.

The text may be hostile, so each pattern either has a bounded length or can begin only where a run
of its characters begins. The time is then linear in the text.
"""

from __future__ import annotations

import hashlib
import ipaddress
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, TypedDict

Strategy = Literal["block", "redact", "mask", "hash"]
Span = tuple[int, int]


class PIIMatch(TypedDict):
    """One finding of a detector: `value` is `text[start:end]`."""

    type: str
    value: str
    start: int
    end: int


_AT_DOMAIN = re.compile(r"@(?:[\w-]{1,63}\.){1,16}[^\W\d_]{2,63}", re.ASCII)
_BEFORE_AT = re.compile(r"(?<![\w.%+-])[\w.%+-]+(?=@)", re.ASCII)
_CARD = re.compile(
    r"(?<!\d)(?=(\d{4}(?:[ -]?\d{4}){3}|3[47]\d\d[ -]?\d{6}[ -]?\d{5})(?!\d))", re.ASCII
)
_IPV4 = re.compile(r"(?<!\d)\d{1,3}(?:\.\d{1,3}){3}(?!\d)", re.ASCII)
_IPV6 = re.compile(
    r"(?<!\w)(?:[0-9a-f]{0,4}:){2,8}(?:\d{1,3}(?:\.\d{1,3}){3}|[0-9a-f]{0,4})(?!\w)", re.I | re.A
)
_MAC = re.compile(r"\b[0-9a-f]{2}(?:[:-][0-9a-f]{2}){5}\b", re.I | re.A)
_URL = re.compile(
    r"""https?://[^\s<>"]+"""
    r"""|(?<![\w.-])(?:www\.[\w-][^\s<>"]*|(?:[\w-]{1,63}\.){1,16}[a-z]{2,63}/[^\s<>"]*)""",
    re.I | re.A,
)


def _emails(text: str) -> Iterator[Span]:
    for name in _BEFORE_AT.finditer(text):
        if domain := _AT_DOMAIN.match(text, name.end()):
            yield name.end() - len(name[0].lstrip(".%+-")), domain.end()


def _passes_luhn(number: str) -> bool:
    digits = [int(digit) for digit in reversed(number) if digit.isdigit()]
    return (sum(digits[::2]) + sum(sum(divmod(2 * digit, 10)) for digit in digits[1::2])) % 10 == 0


def _cards(text: str) -> Iterator[Span]:
    # Candidates overlap, as a year or a quantity may stand right before the number.
    return (found.span(1) for found in _CARD.finditer(text) if _passes_luhn(found[1]))


def _is_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return text != "::"


def _addresses(text: str) -> Iterator[Span]:
    for found in (*_IPV4.finditer(text), *_IPV6.finditer(text)):
        for candidate in (found[0], found[0].removesuffix(":")):
            if _is_address(candidate):
                yield found.start(), found.start() + len(candidate)
                break


def _urls(text: str) -> Iterator[Span]:
    for found in _URL.finditer(text):
        yield found.start(), found.start() + len(found[0].rstrip(".,;:!?)]}'"))


def spans_of(pattern: re.Pattern[str]) -> Callable[[str], Iterable[Span]]:
    return lambda text: (found.span() for found in pattern.finditer(text))


BUILT_IN: dict[str, Callable[[str], Iterable[Span]]] = {
    "email": _emails,
    "credit_card": _cards,
    "ip": _addresses,
    "mac_address": spans_of(_MAC),
    "url": _urls,
}


def matches(kind: str, text: str, spans: Iterable[Span]) -> list[PIIMatch]:
    """The spans in order, with those that overlap joined, so that no part of one is left."""
    joined: list[Span] = []
    for start, end in sorted(spans):
        if joined and start < joined[-1][1]:
            joined[-1] = joined[-1][0], max(end, joined[-1][1])
        elif start < end:
            joined.append((start, end))
    return [
        PIIMatch(type=kind, value=text[start:end], start=start, end=end) for start, end in joined
    ]


def _masked(kind: str, value: str) -> str:
    if kind == "email" and "@" in value:
        return f"{value.partition('@')[0]}@****.{value.rpartition('.')[2]}"
    if kind == "credit_card":
        return re.sub(r"\d", "*", value[:-4]) + value[-4:]
    if kind == "ip":
        return "****" if ":" in value else f"*.*.*.{value.rpartition('.')[2]}"
    if kind == "mac_address":
        return re.sub(r"\w", "*", value[:-2]) + value[-2:]
    if kind == "url":
        return "[MASKED_URL]"
    return "****" + (value[-4:] if len(value) > 4 else "")


def _stand_in(kind: str, value: str, strategy: Strategy) -> str:
    if strategy == "mask":
        return _masked(kind, value)
    if strategy == "hash":
        digest = hashlib.sha256(value.encode(errors="surrogatepass")).hexdigest()
        return f"<{kind}_hash:{digest[:8]}>"
    return f"[REDACTED_{kind.upper()}]"


_STAND_IN = re.compile(r"\[REDACTED_[A-Z_]{1,40}\]|<[A-Za-z_]{1,40}_hash:[0-9a-f]{8}>")


def outside_stand_ins(text: str, spans: Iterable[Span]) -> Iterator[Span]:
    """Text may be checked twice, and a stand-in must not be replaced in its turn."""
    taken = [found.span() for found in _STAND_IN.finditer(text)]
    for start, end in spans:
        before = bisect_right(taken, (start, len(text)))
        if not before or end > taken[before - 1][1]:
            yield start, end


def replaced(text: str, found: Iterable[PIIMatch], strategy: Strategy) -> str:
    parts: list[str] = []
    position = 0
    for match in found:
        parts += text[position : match["start"]], _stand_in(match["type"], match["value"], strategy)
        position = match["end"]
    return "".join(parts) + text[position:]
