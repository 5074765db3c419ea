"""`invoke` and `stream` inside another flow, where the call is a step of that flow."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from flowfn._adapter import langchain
from flowfn._adapter.chunks import Translator
from flowfn._adapter.command import is_command
from flowfn._adapter.request import Request, merged, thread_of
from flowfn._api.resources import resources_of
from flowfn._engine.host import Ending, Host
from flowfn._engine.scope import Scope, current_scope
from flowfn._hosts.calling import Raised
from flowfn._hosts.future import Future
from flowfn._lowlevel import steps
from flowfn._model.errors import UsageError
from flowfn._model.events import Event

if TYPE_CHECKING:
    from flowfn._adapter.flow import Flow


def is_nested(flow: Flow[..., Any, Any], request: Request) -> bool:
    """A flow that has a checkpointer, and is given a thread of its own, runs there instead."""
    scope = current_scope.get()
    if scope is None or not scope.attempt.in_flow:
        return False
    thread = request.thread_id
    return flow.checkpointer is None or thread is None or str(thread) == scope.attempt.thread_id


class InnerCall:
    def __init__(self, flow: Flow[..., Any, Any], request: Request) -> None:
        if is_command(request.input):
            raise UsageError(
                f"{flow.__name__} runs here as a step of another flow. Give the Command to the "
                "outer flow, which passes the answer on."
            )
        self._flow = flow
        self._request = request
        self._translator: Translator | None = None
        self._wait_for_room: Callable[[], None] = lambda: None

    def listen(self, translator: Translator, wait_for_room: Callable[[], None]) -> None:
        self._translator, self._wait_for_room = translator, wait_for_room

    def start(self, *, inline: bool = False) -> Future[Any]:
        flow = self._flow
        args, kwargs = flow._arguments(self._request.input)
        spec, kwargs = flow._program.as_step(args := flow._receiver + args, kwargs)
        spec = replace(spec, inline=inline, around=(self._around, *spec.around))
        return steps.start(spec, args, kwargs)

    async def run(self, host: Host) -> Any:
        # A sync flow stays on a sync caller's thread, and off an async caller's loop.
        inline = self._flow._awaits == (host.loop is not None)
        return await result_of(host, self.start(inline=inline))

    async def _around(self, scope: Scope, proceed: Callable[[], Awaitable[Ending]]) -> Ending:
        request, outer = self._request, resources_of(scope)
        context = outer.context if request.context is None else request.context
        config = merged(outer.config, request.config)
        if (thread := thread_of(outer.config)) is not None:
            config = merged(config, {"thread_id": thread})
        scope.resources = replace(outer, context=context, config=config)
        streams_tokens = self._translator is not None and "messages" in self._translator.wanted
        with langchain.reaching_models(config, streams_tokens=streams_tokens), self._tap(scope):
            return await proceed()

    @contextmanager
    def _tap(self, scope: Scope) -> Iterator[None]:
        """Give the translator the events under this step, as if it were the whole run."""
        if (translator := self._translator) is None:
            yield
            return
        step, attempt = scope.step, scope.attempt
        own = step.path()

        def listener(event: Event) -> None:
            if event.path[: len(own)] == own:
                translator(replace(event, path=event.path[len(own) :]))
                if event.kind in ("started", "custom"):
                    self._wait_for_room()

        translator.open(step.id)
        translator(Event("started", (), step.tries + 1, step.args, step.kwargs))
        with attempt.listening(listener):
            yield


async def result_of(host: Host, future: Future[Any]) -> Any:
    try:
        return future.result() if host.loop is None else await future
    except StopIteration as error:
        raise Raised(error) from None
