"""The errors of real HTTP clients: which are retried, and when."""

from contextlib import suppress

import langgraph.types
import pytest

from flowfn import RetryPolicy, entrypoint, task
from flowfn.testing import FakeClock
from tests.libraries.clients import CLIENTS, serving

PASSING = ["408", "429", "500", "529", "drop", "cut", "refusal", "silence"]
FAULTS = [(client, fault) for client in CLIENTS for fault in PASSING]
FAULTS += [("openai", "overload"), ("anthropic", "overload")]


@pytest.fixture(scope="module")
def call():
    with serving() as call:
        yield call


def wait_before_second_try(call, client, fault):
    """None if there is no second try."""
    times = []

    @task(retry_policy=RetryPolicy(jitter=False))
    def fetch():
        times.append(clock.now())
        if len(times) == 1:
            call(client, fault)

    with FakeClock() as clock, suppress(Exception):
        entrypoint()(lambda: fetch().result())()
        return round((times[1] - times[0]).total_seconds(), 3)
    return None


@pytest.mark.parametrize(("client", "fault"), FAULTS)
def test_the_default_policy_retries_what_may_pass(call, client, fault):
    assert wait_before_second_try(call, client, fault) == 0.5


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize("status", ["400", "404"])
def test_other_statuses_are_retried_as_by_langgraph(call, client, status):
    with pytest.raises(Exception, match=f"{status}|SlowDown") as raised:
        call(client, status)
    theirs = langgraph.types.RetryPolicy().retry_on(raised.value)
    assert (wait_before_second_try(call, client, status) is not None) == theirs


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize(
    "header", ["Retry-After=90", "retry-after-ms=90000", "x-amz-retry-after=90000"]
)
def test_the_wait_is_what_the_server_asks(call, client, header):
    assert wait_before_second_try(call, client, f"429+{header}") == 90
