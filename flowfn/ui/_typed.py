"""Numbers and dates as people type them. What has two readings is refused, and both are named."""

from __future__ import annotations

import datetime as dt
import json
import math
import re
import unicodedata
from contextlib import suppress
from decimal import Decimal
from typing import Any

_MONTHS = "january february march april may june july august september october november december"
_CLOCK = (
    r"(?P<hour>\d{1,2})(?::(?P<minute>\d\d)(?::(?P<second>\d\d)(?:\.(?P<part>\d{1,6}))?)?)?"
    r" ?(?:(?P<half>[ap])\.?m\.?)? ?(?P<zone>z|utc|gmt|[+-]\d\d:?\d\d)?"
)


class Unreadable(ValueError):
    """Its text says how to mend what was typed."""


def _tidy(text: str) -> str:
    # Only digits of other scripts are folded: "2²" must not become 22.
    digits = "".join(str(unicodedata.decimal(each, each)) for each in text)
    return " ".join(digits.replace("\u2212", "-").replace("\u2019", "'").lower().split())


def _spelled(typed: str, is_whole: bool = False) -> str:
    """A number in the spelling of Python."""
    text, readings = _tidy(typed), set()
    for point, marks in ((".", ", '_"), (",", ". '_")):
        grouped = rf"[1-9]\d{{0,2}}(?P<mark>[{marks}])(?:\d{{2,3}}(?P=mark))*\d{{3}}"
        pattern = rf"[+-]?(?=[{point}]?\d)(?:\d*|{grouped})(?:[{point}]\d+)?(?:e[+-]?\d{{1,3}})?"
        if len(text) < 400 and re.fullmatch(pattern, text):
            readings.add(re.sub(f"[{marks}]", "", text).replace(",", "."))
    if not readings:
        raise Unreadable("Write only a number, with no unit, such as 1200" + ".50" * (not is_whole))
    if is_whole:
        readings = {each for each in readings if Decimal(each) == int(Decimal(each))}
    if not readings:
        raise Unreadable("This must be a whole number")
    if len(readings) > 1:
        large, small = sorted(readings, key=len)
        short = small.rstrip("0").rstrip(".")
        raise Unreadable(
            f"“{typed.strip()}” can mean {large} or {short}. Write {large}, or "
            f"{short}{'0' * (short == small)}"
        )
    return readings.pop()


def integer(typed: str) -> int:
    return int(Decimal(_spelled(typed, is_whole=True)))


def number(typed: str) -> int | float:
    spelled = _spelled(typed)
    if not math.isfinite(float(spelled)):
        raise Unreadable("This number is too large")
    return float(spelled) if "." in spelled or "e" in spelled else int(spelled)


def decimal(typed: str) -> str:
    return format(Decimal(_spelled(typed)), "f")


def amount(typed: str) -> int | float | str:
    """For what takes a number or text: a number if it looks like one, and a float can hold it."""
    if any(each.isalpha() for each in typed):
        return typed
    exact, value = decimal(typed), number(typed)
    return value if Decimal(repr(value)) == Decimal(exact) else exact


def date(typed: str) -> str:
    text = re.sub(r"(?<=\d)(st|nd|rd|th)\b|\bof\b", "", _tidy(typed))
    parts = re.findall(r"[^\s,./-]+", text)
    readings = []
    # A year has four digits, and nobody writes the day between it and the month.
    for order in ("ymd", "dmy", "mdy") if len(parts) == 3 else ():
        part = dict(zip(order, parts, strict=True))
        names = enumerate(_MONTHS.split(), 1)
        month = next((n for n, name in names if name.startswith(part["m"]) and part["m"][2:]), 0)
        if len(part["y"]) == 4:
            with suppress(ValueError, OverflowError):
                readings.append(dt.date(int(part["y"]), month or int(part["m"]), int(part["d"])))
    if not readings:
        raise Unreadable("Write a date that exists, with its whole year, such as 31 Jan 2030")
    if len(set(readings)) > 1:
        both = (f"{it.day} {_MONTHS.split()[it.month - 1].title()} {it.year}" for it in readings)
        raise Unreadable(f"“{typed.strip()}” can mean {' or '.join(both)}. Write one of these")
    return readings[0].isoformat()


def time(typed: str) -> str:
    found = re.fullmatch(_CLOCK, _tidy(typed))
    if found and (1 <= int(found["hour"]) <= 12 if found["half"] else found["minute"]):
        hour, minute, second = (int(found[name] or 0) for name in ("hour", "minute", "second"))
        hour = hour % 12 + 12 * (found["half"] == "p") if found["half"] else hour
        zone = found["zone"] and ("+0000" if found["zone"].isalpha() else found["zone"])
        with suppress(ValueError):
            tzinfo = dt.datetime.strptime(zone, "%z").tzinfo if zone else None
            part = int((found["part"] or "").ljust(6, "0"))
            return dt.time(hour, minute, second, part, tzinfo).isoformat()
    raise Unreadable("Write a time such as 14:30 or 2:30 pm")


def date_time(typed: str) -> str:
    found = re.fullmatch(rf"(.{{6,40}}?)(?:t|,? at |,? )({_CLOCK})", _tidy(typed))
    if found is None:
        raise Unreadable("Write a date and a time, such as 31 Jan 2030 14:30")
    return f"{date(found[1])}T{time(found[2])}"


def data(typed: str) -> Any:
    try:
        value = json.loads(typed)
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        raise Unreadable(
            f"This is not valid JSON from line {error.lineno}, column {error.colno}. Text needs "
            'double quotes, as in ["a", 1, true]'
        ) from None
    except (ValueError, RecursionError):
        raise Unreadable("This is too deep, or has a number or a sign that JSON lacks") from None
    return value
