"""Time zones that behave as those of `zoneinfo` do, which cronsim counts on."""

from __future__ import annotations

from datetime import datetime, timedelta, timezone, tzinfo

from flowfn._model.errors import UsageError

_DAY = timedelta(days=1)


def to_zone(given: str | tzinfo) -> tzinfo:
    if isinstance(given, tzinfo):
        return given
    if given == "UTC":
        return timezone.utc
    from zoneinfo import ZoneInfo

    try:
        return ZoneInfo(given)
    except (KeyError, ValueError, TypeError, OSError):
        raise UsageError(
            f'timezone= takes a tzinfo or a name such as "Europe/Paris", and {given!r} is not '
            "known. If this system has no time zone data, install tzdata."
        ) from None


class RegularZone(tzinfo):
    """Any zone, with PEP 495's rules for the hours that the clocks skip or repeat.

    It asks the zone only for the local time of a moment, on which libraries agree. For the other
    way, pytz keeps one offset on all dates, and dateutil reads a skipped hour as the one before.
    """

    def __init__(self, zone: tzinfo) -> None:
        self._zone = zone

    def _offset_at(self, utc: datetime) -> timedelta:
        return utc.replace(tzinfo=timezone.utc).astimezone(self._zone).replace(tzinfo=None) - utc

    def utcoffset(self, local: datetime | None) -> timedelta:
        assert local is not None
        wall = local.replace(tzinfo=None)
        around = [self._offset_at(wall - _DAY), self._offset_at(wall + _DAY)]
        fitting = [each for each in around if self._offset_at(wall - each) == each]
        return (fitting or around)[-local.fold]

    def fromutc(self, utc: datetime) -> datetime:
        offset = self._offset_at(utc.replace(tzinfo=None))
        local = utc + offset
        return local.replace(fold=local.utcoffset() != offset)

    def dst(self, local: datetime | None) -> None:
        return None

    def tzname(self, local: datetime | None) -> str:
        return str(self._zone)
