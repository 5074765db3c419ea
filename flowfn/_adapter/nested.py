"""`invoke` and `stream` inside another flow, where the call is a step of that flow."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from flowfn._adapter import langchain
from flowfn._adapter.chunks import Path, Translator
from flowfn._adapter.inputs import is_command
from flowfn._adapter.invocation import Reply
from flowfn._adapter.request import Request, merged, thread_of
from flowfn._adapter.state.methods import AnyFlow
from flowfn._hosts.future import Future
from flowfn._lowlevel import (
    Ending,
    Host,
    Proceed,
    RunningStep,
    as_wrapper,
    step_in_flow,
    steps,
)
from flowfn._lowlevel.positions import result_of
from flowfn._model.errors import UsageError
from flowfn._model.events import Event
from flowfn._model.resources import Resources


class InnerCall:
    """A request that is served by a step of the calling flow."""

    def __init__(self, flow: AnyFlow, request: Request, translator: Translator | None) -> None:
        if is_command(request.input):
            raise UsageError(
                f"{flow.__name__} runs here as a step of another flow. Give the Command to the "
                "outer flow, which passes the answer on."
            )
        if request.control not in (None, step_in_flow("invoke()").resources.control):
            raise UsageError(
                f"{flow.__name__} runs here as a step of another flow. Give control= to the outer "
                "flow, which passes it on."
            )
        self._flow = flow
        self.request = request
        self.translator = translator
        self._future: Future[Any] | None = None

    def start(self, *, inline: bool = False) -> Future[Any]:
        """Start the step, unless that has been done."""
        if self._future is None:
            flow = self._flow
            args, kwargs = flow._arguments(self.request.input)
            spec, kwargs = flow._program.as_step(args := flow._receiver + args, kwargs)
            spec = replace(spec, inline=inline, around=(as_wrapper(self._around), *spec.around))
            self._future = steps.start(spec, args, kwargs)
        return self._future

    async def result(self, host: Host) -> Reply:
        # A sync flow stays on a sync caller's thread, and off an async caller's loop.
        inline = self._flow._awaits == (host.loop is not None)
        return await result_of(host, self.start(inline=inline)), None

    async def _around(self, step: RunningStep, proceed: Proceed) -> Ending:
        request, translator, outer = self.request, self.translator, step.resources or Resources()
        context = outer.context if request.context is None else request.context
        config = merged(outer.config, request.config)
        if (thread := thread_of(outer.config)) is not None:
            config = merged(config, {"thread_id": thread})
        step.provide(replace(outer, context=context, config=config))
        own = {**config, "callbacks": request.config.get("callbacks")}
        with langchain.reaching_models(own, () if translator is None else translator.wanted):
            if callbacks := langchain.heard_callbacks():
                proceed = partial(callbacks.traced, step, proceed, request.config)
            if translator is None:
                return await proceed()
            translator.open(step.id)
            translator(Event("started", (), step.try_number, step.args, step.kwargs))
            with step.attempt.listening(partial(_feed_under, step.path(), translator)):
                return await proceed()


def _feed_under(path: Path, translator: Translator, event: Event) -> None:
    """Give the translator the events under one step, as if that were the whole run."""
    if event.path[: len(path)] == path:
        translator.feed(replace(event, path=event.path[len(path) :]))
