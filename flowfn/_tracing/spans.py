"""OpenTelemetry spans. This is imported only once the application has imported OpenTelemetry."""

from __future__ import annotations

from contextlib import suppress

from opentelemetry import context, trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from flowfn._codec.preview import preview_error
from flowfn._lowlevel import BUILT_IN, Ending, Proceed, RunningStep
from flowfn._model.events import Event

_propagator = TraceContextTextMapPropagator()


async def traced(step: RunningStep, proceed: Proceed) -> Ending:
    provider = trace.get_tracer_provider()
    if isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider):
        return await proceed()
    attempt, tracer = step.attempt, provider.get_tracer("flowfn")
    about = {"flowfn.flow": step.spec.name, "flowfn.run_id": attempt.run_id}
    if attempt.thread_id is not None:
        about["flowfn.thread_id"] = attempt.thread_id
    caller = trace.get_current_span().get_span_context()
    links = [trace.Link(caller)] if caller.is_valid else []
    run = await _run_context(step, tracer, about)
    span = tracer.start_span(f"attempt {step.spec.label}", run, attributes=about, links=links)
    # Each step has a context of its own, so nothing that is attached needs detaching.
    context.attach(trace.set_span_in_context(span))
    steps = _StepSpans(tracer)
    with attempt.listening(steps.hear):
        ending = await proceed()
    steps.close()
    _end(span, *attempt.result_of(ending))
    return ending


async def _run_context(
    step: RunningStep, tracer: trace.Tracer, about: dict[str, str]
) -> context.Context:
    """The run's span ends at once: no process could keep it open through a crash or a pause."""
    attempt = step.attempt
    note = f"trace of {attempt.run_id}"  # A fork has the same notes, but is another run.
    carrier = attempt.journal.notes.get(note)
    if carrier is None:
        span = tracer.start_span(f"run {step.spec.label}", context.Context(), attributes=about)
        span.end()
        carrier = {}
        _propagator.inject(carrier, trace.set_span_in_context(span))
        attempt.note(note, carrier)
        await step.make_durable()  # Or a crash in the first step splits the trace.
    return _propagator.extract(carrier, context.Context())


class _StepSpans:
    """One for each try that really runs."""

    def __init__(self, tracer: trace.Tracer) -> None:
        self._tracer = tracer
        self._open: dict[str, trace.Span] = {}
        # A step's tries share its context, where the last try's span is still the current one.
        self._parents: dict[str, context.Context] = {}

    def hear(self, event: Event) -> None:
        if not event.path or event.path[-1].tag == BUILT_IN or event.kind == "custom":
            return
        step = event.path[-1]
        if event.kind == "started":
            about: dict[str, str | int] = {"flowfn.step_id": step.id, "flowfn.try": event.attempt}
            parent = self._parents.setdefault(step.id, context.get_current())
            span = self._tracer.start_span(f"step {step.name}", parent, attributes=about)
            self._open[step.id] = span
            context.attach(trace.set_span_in_context(span))
        elif (ended := self._open.pop(step.id, None)) is not None:
            _end(ended, "done" if event.kind == "ended" else event.kind, event.error)
            if event.kind != "retrying":
                del self._parents[step.id]

    def close(self) -> None:
        while self._open:
            _end(self._open.popitem()[1], "cancelled", None)


def _end(span: trace.Span, status: str, error: BaseException | None) -> None:
    span.set_attribute("flowfn.status", status if error is None else "failed")
    if error is not None:
        with suppress(Exception):  # Its __str__ may raise.
            span.record_exception(error)
        span.set_status(trace.StatusCode.ERROR, preview_error(error))
    span.end()
