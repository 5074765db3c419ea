"""The errors of real HTTP clients: which are retried and when, and what is stored of them."""

import sys
from contextlib import suppress

import httpx
import langgraph.types
import pytest

from flowfn import (
    JsonSerializer,
    PickleSerializer,
    RetryPolicy,
    SqliteSaver,
    entrypoint,
    interrupt,
    task,
)
from flowfn.testing import FakeClock
from tests.libraries.clients import CLIENTS, COMPLAINT, KEY, SECRETS, serving

if sys.version_info < (3, 11):
    from exceptiongroup import ExceptionGroup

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


@pytest.fixture(params=[PickleSerializer, JsonSerializer])
def saver(request, tmp_path):
    with SqliteSaver(tmp_path / "runs.db", serializer=request.param(), fsync=False) as saver:
        yield saver


def leaks(folder):
    stored = b"".join(file.read_bytes() for file in folder.iterdir())
    assert b"flowfn_journal" in stored
    return [secret for secret in SECRETS if secret.encode() in stored]


def status_and_body(error):
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        return response["ResponseMetadata"]["HTTPStatusCode"], response["Error"]["Message"]
    if response is None:
        return error.status, None
    return response.status_code, response.json()["error"]["message"]


@pytest.mark.parametrize("client", CLIENTS)
def test_a_replayed_error_is_useful_and_holds_no_credentials(call, client, saver, tmp_path):
    seen = []
    fetch = task(retry_policy=2)(lambda fault: call(client, fault))
    report = task(name="report")(lambda error, text: None)

    @entrypoint(checkpointer=saver)
    def flow():
        errors = [fetch(fault).exception() for fault in ("503", "drop", "cut", "refusal")]
        for error in errors:
            report(error, str(error)).result()
        seen.append([status_and_body(errors[0]), *((type(it), str(it)) for it in errors)])
        interrupt("Give up?")
        raise RuntimeError(f"It failed: {errors[0]!r}") from ExceptionGroup("all", errors)

    with FakeClock():
        flow.thread("t").run()
    with pytest.raises(RuntimeError, match="It failed"):
        flow.thread("t").resume(True)
    live, replayed = seen
    assert live[0] == (503, None if client in ("urllib", "aiohttp") else COMPLAINT)
    assert replayed[0] == live[0]
    for (cls, text), (replayed_cls, replayed_text) in zip(live[1:], replayed[1:], strict=True):
        assert (replayed_cls.__qualname__, replayed_text) == (cls.__qualname__, text)
    assert leaks(tmp_path) == []


@pytest.mark.parametrize("client", ["requests", "httpx", "aiohttp"])
def test_redirects_and_responses_in_ones_own_errors_are_covered(call, client, saver, tmp_path):
    @entrypoint(checkpointer=saver)
    def flow():
        try:
            call(client, "redirect")
        except Exception as error:
            held = {"reply": getattr(error, "response", None) or error.args, "error": [error]}
        raise LookupError(held)

    with pytest.raises(LookupError):
        flow.thread("t").run()
    assert leaks(tmp_path) == []


def test_an_error_that_is_returned_is_covered(call, tmp_path):
    fetch = task(lambda client: call(client, "503"))

    @entrypoint(checkpointer=tmp_path / "runs.db")
    def flow():
        return fetch.map(list(CLIENTS), concurrency=1, return_exceptions=True)

    flow.thread("t").run()
    assert [status_and_body(it)[0] for it in flow.thread("t").outcome().value] == [503] * 7
    assert leaks(tmp_path) == []


def test_the_live_request_and_other_errors_are_left_alone(saver):
    @task
    def fail(by_client):
        request = httpx.Request("GET", "http://localhost", headers={"Authorization": KEY})
        raise httpx.ReadError("", request=request) if by_client else ValueError("password=x")

    @entrypoint(checkpointer=saver)
    def flow():
        assert fail(True).exception().request.headers["Authorization"] == KEY
        fail(False).result()

    with pytest.raises(ValueError, match="password=x"):
        flow.thread("t").run()
    assert str(flow.thread("t").outcome().error) == "password=x"


def test_a_servers_remark_about_a_secret_is_no_secret(saver):
    @entrypoint(checkpointer=saver)
    def flow():
        request = httpx.Request("GET", "http://localhost")
        httpx.Response(422, json={"password": "Too short."}, request=request).raise_for_status()

    with pytest.raises(httpx.HTTPStatusError):
        flow.thread("t").run()
    assert flow.thread("t").outcome().error.response.json() == {"password": "Too short."}
