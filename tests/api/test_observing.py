"""Logs and OpenTelemetry spans."""

import json
import logging

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from flowfn import check_runs, continue_as_new, current_step, entrypoint, interrupt, sleep, task
from flowfn.testing import FakeClock
from tests.hosts.support import LOOPS, call, output_of


@task(retry_policy=2)
def flaky():
    if current_step().attempt == 1:
        raise ConnectionError("no\nroute\x1b[2J")


@task
def double(number):
    with trace.get_tracer_provider().get_tracer("app").start_as_current_span("query"):
        return 2 * number


@pytest.fixture(autouse=True)
def clock():
    with FakeClock() as clock:
        yield clock


@pytest.fixture
def spans(monkeypatch):
    """OpenTelemetry lets a process set its provider only once."""
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    return exporter.get_finished_spans


def outline(spans):
    """Each span's path from its root, with its status."""
    by_id = {span.context.span_id: span for span in spans}

    def path(span):
        return f"{path(by_id[span.parent.span_id])} > {span.name}" if span.parent else span.name

    return sorted((path(span), span.attributes.get("flowfn.status", "")) for span in spans)


def attempts(spans):
    return [span.attributes["flowfn.status"] for span in spans if span.name.startswith("attempt")]


@pytest.mark.parametrize("caller", ["sync", *LOOPS])
def test_spans_nest_and_replayed_steps_have_none(saver, spans, caller):
    def job():
        double.map([1, 2])
        interrupt("Go on?")
        flaky().result()

    async def ajob():
        await double.amap([1, 2])
        interrupt("Go on?")
        await flaky()

    flow = entrypoint(checkpointer=saver, name="job")(job if caller == "sync" else ajob)
    call(caller, flow.thread("t"), "run")
    call(caller, flow.thread("t"), "resume", True)
    assert outline(spans()) == [
        ("run job", ""),
        ("run job > attempt job", "done"),
        ("run job > attempt job", "paused"),
        *[("run job > attempt job > step double", "done")] * 2,
        *[("run job > attempt job > step double > query", "")] * 2,
        ("run job > attempt job > step flaky", "done"),
        ("run job > attempt job > step flaky", "failed"),
    ]
    assert not trace.get_current_span().get_span_context().is_valid


def test_each_run_is_a_trace_that_links_to_its_caller(saver, spans):
    thread = entrypoint(checkpointer=saver)(lambda: interrupt("Go on?")).thread("t")
    with trace.get_tracer_provider().get_tracer("app").start_as_current_span("request") as request:
        thread.run()
    thread.fork("copy").resume()
    first, copy = (span for span in spans() if span.name.startswith("attempt"))
    assert [link.context for link in first.links] == [request.context]
    assert len({span.context.trace_id for span in (first, copy, request)}) == 3
    assert copy.attributes["flowfn.thread_id"] == "copy"


def test_an_attempt_says_how_it_ended(saver, spans, clock, caplog):
    @entrypoint(checkpointer=saver)
    def job(again):
        if again:
            continue_as_new(False)
        sleep(3600)
        interrupt("Go on?")
        raise ValueError("boom")

    caplog.set_level(logging.INFO, "flowfn")
    job.thread("t").run(True)
    clock.advance(3600)
    job.thread("t").resume()
    with pytest.raises(ValueError, match="boom"):
        job.thread("t").resume(True)
    assert attempts(spans()) == ["continued", "sleeping", "paused", "failed"]
    assert spans()[-1].status.description == "ValueError: boom"
    assert [line.removeprefix("thread 't': job ") for line in caplog.messages[1::2]] == [
        "continued as new",
        "went to sleep",
        "paused",
        "stopped with 'ValueError: boom'",
    ]


def test_checking_that_a_run_replays_leaves_no_span_or_log(saver, spans, caplog):
    flow = entrypoint(checkpointer=saver)(lambda: interrupt("Go on?"))
    flow.thread("t").run()
    before = spans()
    caplog.set_level(logging.INFO, "flowfn")
    assert [finding.verdict for finding in check_runs(flow)] == ["ok"]
    assert (spans(), caplog.text) == (before, "")


def test_an_error_that_cannot_be_shown_stays_the_flows_to_catch(saver, spans, caplog):
    class Mute(Exception):
        def __str__(self):
            raise RuntimeError

    @task
    def fail():
        raise Mute

    @entrypoint(checkpointer=saver)
    def job():
        return type(fail().exception()).__name__

    caplog.set_level(logging.DEBUG, "flowfn")
    assert job.thread("t").run().value == "Mute"


TRACED = """
    import json, os, sys
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor
    from flowfn import entrypoint, interrupt, task

    line = lambda span: json.dumps([span.name, span.context.trace_id]) + "\\n"
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(ConsoleSpanExporter(formatter=line)))
    trace.set_tracer_provider(provider)

    @task
    def work(number):
        if sys.argv[1] == f"die at {number}":
            os._exit(0)

    @entrypoint(checkpointer="runs.db")
    def job():
        work(1).result()
        work(2).result()
        interrupt("Go on?")
        work(3).result()

    job.thread("t").resume(True) if sys.argv[1] == "answer" else job.thread("t").run()
"""


@pytest.mark.slow
def test_a_run_is_one_trace_across_crashes_pauses_and_processes(tmp_path):
    outputs = [output_of(tmp_path, TRACED, what) for what in ("die at 1", "run", "answer")]
    found = [list(map(json.loads, output.splitlines())) for output in outputs]
    assert [[name for name, _ in each] for each in found] == [
        ["run job"],
        ["step work", "step work", "attempt job"],
        ["step work", "attempt job"],
    ]
    assert len({trace_id for each in found for _, trace_id in each}) == 1


def test_the_log_has_attempts_and_failures_and_at_debug_every_step(saver, caplog):
    @entrypoint(checkpointer=saver)
    def job():
        flaky().result()
        interrupt("Go on?")

    caplog.set_level(logging.INFO, "flowfn")
    outcome = job.thread("t").run()
    began, retrying, paused = caplog.records
    assert began.message == "thread 't': job began an attempt"
    assert "step flaky (try 1) retrying: 'ConnectionError" in retrying.message
    assert retrying.message.isprintable()
    step_id = job.thread("t").steps()[0].id
    assert retrying.flowfn == {"thread_id": "t", "run_id": outcome.run_id, "step_id": step_id}
    assert paused.message == "thread 't': job paused"
    caplog.set_level(logging.DEBUG, "flowfn")
    job.thread("t").resume(True)
    assert "step flaky (try 2) replayed" in caplog.text


@pytest.mark.slow
def test_nothing_is_logged_or_imported_unless_it_is_asked_for(tmp_path):
    source = """
        import sys
        from flowfn import entrypoint, task

        entrypoint(checkpointer="runs.db")(lambda: task(abs).map([1]))()
        print("opentelemetry" in sys.modules)
    """
    assert output_of(tmp_path, source) == "False\n"
