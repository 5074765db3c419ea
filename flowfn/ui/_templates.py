"""The Jinja environment, and the filters that every template has."""

from __future__ import annotations

import hashlib
import re
from datetime import datetime, timezone
from functools import cache
from pathlib import Path

import jinja2
from markupsafe import Markup, escape

from flowfn._model import clock
from flowfn._model.wording import counted

STATIC = Path(__file__).with_name("static")
_UNITS = (("year", 365 * 86400), ("day", 86400), ("hour", 3600), ("minute", 60), ("second", 1))
# These would hide text, or show it in another order than the flow has it.
_UNSEEN = re.compile(
    "[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u202a-\u202e\u2060-\u2069\ufeff"
    "\U000e0000-\U000e007f]"
)


@cache
def version_of(name: str) -> str:
    """A hash of a static file. It is part of the address, so browsers may keep the file."""
    return hashlib.sha256((STATIC / name).read_bytes()).hexdigest()[:10]


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms" if seconds >= 0.001 else "<1 ms"
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes} min {rest} s"
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes} min" if hours < 48 else f"{hours // 24:,} d {hours % 24} h"


def relative(at: float) -> str:
    """Such as "3 minutes ago" or "in 2 days"."""
    ahead = at - clock.current.now()
    if abs(ahead) < 5:
        return "in a moment" if ahead > 1 else "just now"
    unit, size = next(each for each in _UNITS if abs(ahead) >= each[1])
    span = counted(round(abs(ahead) / size), unit)
    return f"in {span}" if ahead > 0 else f"{span} ago"


def iso(at: float) -> str:
    try:
        return datetime.fromtimestamp(at, timezone.utc).isoformat(timespec="seconds")
    except (OverflowError, ValueError, OSError):  # A deadline may be any number.
        return ""


def _spell_out(value: object) -> object:
    """All that a template prints passes here. What a form sends back is marked `exact`."""
    if not isinstance(value, str) or isinstance(value, Markup) or value.isprintable():
        return value
    return _UNSEEN.sub(lambda found: ascii(found[0])[1:-1], value)


environment = jinja2.Environment(
    loader=jinja2.PackageLoader("flowfn.ui"),
    autoescape=True,
    finalize=_spell_out,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
environment.filters.update(
    exact=escape,
    counted=counted,
    duration=duration,
    relative=relative,
    iso=iso,
    number="{:,}".format,
)
