from datetime import datetime, timedelta

import pytest
import pytz
from dateutil import tz

from flowfn import InMemorySaver, Schedule, Worker, entrypoint
from flowfn.testing import FakeClock


@pytest.mark.parametrize("make_zone", [pytz.timezone, tz.gettz])
@pytest.mark.parametrize(
    ("eve", "cron", "expected"),
    [
        ("2030-10-26", "0 9 * * *", ["09:00:00+01:00"]),
        ("2030-10-26", "30 2 * * *", ["02:30:00+02:00"]),
        ("2030-10-26", "*/60 2 * * sun", ["02:00:00+01:00", "02:00:00+02:00"]),
        ("2030-03-30", "0 9 * * *", ["09:00:00+02:00"]),
        ("2030-03-30", "30 2 * * *", ["03:00:00+02:00"]),
    ],
)
def test_a_librarys_zone_ticks_right_when_the_clocks_change(make_zone, eve, cron, expected):
    flow = entrypoint(checkpointer=InMemorySaver())(lambda: None)
    worker = Worker(schedules=[Schedule(flow, cron, timezone=make_zone("Europe/Oslo"))])
    with FakeClock(datetime.fromisoformat(f"{eve}T20:10+00:00")) as clock:
        for _ in range(15):
            worker.run(until_idle=True)
            clock.advance(timedelta(hours=1))
    assert sorted(run.labels["tick"][11:] for run in flow.threads()) == expected


@pytest.mark.timeout(60)
@pytest.mark.parametrize("santiago", ["America/Santiago", tz.tzstr("CST4CDT,M9.2.0/0,M4.1.0/0")])
def test_a_schedule_passes_a_midnight_that_the_clocks_skip(santiago):
    flow = entrypoint(checkpointer=InMemorySaver())(lambda: None)
    worker = Worker(schedules=[Schedule(flow, "*/30 0 * * sun", timezone=santiago)])
    with FakeClock(datetime.fromisoformat("2030-09-07T12:00+00:00")) as clock:
        for step in [timedelta(minutes=30)] * 40 + [timedelta(days=7)] * 2:
            worker.run(until_idle=True)
            clock.advance(step)
    ticks = [run.labels["tick"] for run in flow.threads()]
    assert ticks == ["2030-09-08T01:00:00-03:00", "2030-09-15T00:30:00-03:00"]
