"""A retry waits as long as the service asks."""

from datetime import datetime, timedelta, timezone
from email.message import Message
from urllib.error import HTTPError

import httpx
import pytest

from flowfn import RetryPolicy, UsageError, entrypoint, task
from flowfn.testing import FakeClock

NOON = datetime(2030, 1, 1, 12, tzinfo=timezone.utc)


def from_httpx(header):
    request = httpx.Request("GET", "http://localhost")
    response = httpx.Response(403, headers={} if header is None else {"retry-after": header})
    return httpx.HTTPStatusError("slow down", request=request, response=response)


def from_urllib(header):
    headers = Message()
    if header is not None:
        headers["Retry-After"] = header
    error = HTTPError("http://localhost", 429, "slow down", headers, None)
    error.close()
    return error


def seconds_waited(error, policy):
    errors = [error]

    @task(retry_policy=policy)
    def fetch():
        if errors:
            raise errors.pop()

    with FakeClock(NOON) as clock:
        entrypoint()(lambda: fetch().result())()
        return (clock.now() - NOON).total_seconds()


def policy(retry_after=True, **options):
    return RetryPolicy(1, max_interval=10, jitter=False, retry_after=retry_after, **options)


@pytest.mark.parametrize("make", [from_httpx, from_urllib])
@pytest.mark.parametrize(
    ("header", "seconds"),
    [
        ("7", 7),
        ("2.5", 2.5),
        ("600", 600),
        ("0", 1),
        ("Tue, 01 Jan 2030 12:01:00 GMT", 60),
        ("Tue, 01 Jan 2030 11:00:00 GMT", 1),
    ],
)
def test_the_wait_is_the_longer_of_the_header_and_the_backoff(make, header, seconds):
    assert seconds_waited(make(header), policy()) == seconds


@pytest.mark.parametrize("header", [None, "", "soon", "-5", "inf", "9" * 400, "1 Jan 99999 0:0"])
def test_a_missing_or_senseless_header_leaves_it_to_the_policy(header):
    with pytest.raises(httpx.HTTPStatusError):
        seconds_waited(from_httpx(header), policy())
    assert seconds_waited(from_httpx(header), policy(retry_on=Exception)) == 1


def test_a_rule_of_ones_own_must_ask_for_it_and_the_defaults_do():
    assert seconds_waited(from_httpx("7"), RetryPolicy(1, jitter=False, retry_on=Exception)) == 1
    assert seconds_waited(from_httpx("7"), RetryPolicy(jitter=False)) == 7
    assert seconds_waited(from_httpx("7"), policy(False, retry_on=Exception)) == 1
    assert 7 <= seconds_waited(from_httpx("7"), 2) <= 8


def test_the_header_gives_no_extra_tries():
    with pytest.raises(httpx.HTTPStatusError):
        seconds_waited(from_httpx("7"), policy(max_attempts=1))


def test_a_function_may_give_the_wait():
    assert seconds_waited(ValueError(2), policy(lambda e: timedelta(minutes=e.args[0]))) == 120
    with pytest.raises(ValueError, match="2"):
        seconds_waited(ValueError(2), policy(lambda error: None))


def test_a_number_is_refused_where_the_task_is_defined():
    with pytest.raises(UsageError, match="retry_after="):
        task(retry_policy=policy(5))(print)
