"""Durations and times as people type them."""

from __future__ import annotations

import re
from datetime import date, time
from typing import TypeVar, cast

_Moment = TypeVar("_Moment", bound=date | time)

DURATIONS = "90s, 15m, 12h, 30d or 4w"
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_UNITS = r"s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:ours?)?|d(?:ays?)?|w(?:eeks?)?"


def seconds_in(text: str) -> float | None:
    """The seconds in a duration, or None. A bare 30 may be meant as days, and 6M as months."""
    found = re.fullmatch(rf"(\d{{1,9}}(?:\.\d+)?) *({_UNITS})", text.strip())
    return None if found is None else float(found[1]) * _SECONDS[found[2][0]]


def from_iso(kind: type[_Moment], text: str) -> _Moment:
    """`kind.fromisoformat`, but it reads the Z of UTC on Python 3.10 too."""
    return cast(_Moment, kind.fromisoformat(re.sub("Z$", "+00:00", text)))
