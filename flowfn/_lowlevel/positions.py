"""Steps that are known by their position and not by their arguments, as in graphs and agents.

Their logic is written once, as a coroutine. That suspends only under an event loop, so in a sync
step it just runs to its end.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Coroutine, Iterable, Sequence
from typing import Any

from flowfn._codec.calls import Binder
from flowfn._concurrency.signal import run_now
from flowfn._engine.calls import call
from flowfn._engine.host import Host
from flowfn._engine.journal import step_key as step_key
from flowfn._engine.maps import MapCall
from flowfn._engine.scope import current_scope
from flowfn._engine.spec import BUILT_IN
from flowfn._engine.step import Spec, Step
from flowfn._hosts.calling import Raised
from flowfn._hosts.future import Future
from flowfn._lowlevel.handles import CalledStep, RunningStep, as_body
from flowfn._model.typevars import T

Work = Callable[[RunningStep], Coroutine[Any, Any, Any]]
Call = tuple[Spec, tuple[Any, ...], dict[str, Any]]


def positional(name: str, binder: Binder, work: Work | None = None, **options: Any) -> Spec:
    """The spec of a step whose `binder` sees only a position, and whose body is `work`.

    No other call can have meant its record, so a step that has none is simply new.
    """
    if work is not None and options.get("is_async"):
        options["body"] = as_body(lambda step: step.run(lambda: work(step)))
    elif work is not None:
        options["body"] = as_body(lambda step: step.run(lambda: run_now(work(step))))
    options = {"label": name, "tag": BUILT_IN, **options}
    return Spec(name=name, binder=binder, on_mismatch="run", **options)


def on_loop() -> bool:
    """Whether the running step is async."""
    scope = current_scope.get()
    return scope is not None and scope.host.loop is not None


async def result_of(host: Host, future: Future[T]) -> T:
    """Wait for a step in the way of the host."""
    try:
        return future.result() if host.loop is None else await future
    except StopIteration as error:  # A coroutine cannot raise this.
        raise Raised(error) from None


def next_ids(caller: RunningStep, calls: Iterable[tuple[str, bytes]]) -> list[str]:
    """The ids that these calls, each a name and a digest, will get if they are made next."""
    ahead, keys = Counter[tuple[str, bytes]](), []
    for name, digest in calls:
        call = name, digest if caller.records_calls else b""
        keys.append(caller._scope.claims.next_key(*call, ahead=ahead[call]))
        ahead[call] += 1
    return list(map(caller.attempt.journal.step_id, keys))


async def call_together(
    caller: RunningStep, calls: Sequence[Call], on_end: Callable[[int, CalledStep], None]
) -> None:
    """Run steps side by side, and tell `on_end` of each, by its index, when it ends or pauses.

    As with a map's items, a pause of one does not stop the rest. Every step is seen through before
    the first failure in the order of the calls is raised, so no failure is acted on.
    """
    scope, host = caller._scope, caller.host
    if len(calls) == 1:
        alone = call(scope, *calls[0])
        try:
            await result_of(host, Future(alone))
        finally:
            on_end(0, CalledStep(alone))
        return
    batch, ended = MapCall(scope, calls[0][0]), dict[int, Step]()
    try:
        for index, (spec, args, kwargs) in enumerate(calls):
            if step := batch.add(index, args, kwargs, spec=spec):
                on_end(index, CalledStep(ended.setdefault(index, step)))
        while batch.in_flight:
            if isinstance(found := batch.next_ended(), tuple):
                on_end(found[0], CalledStep(ended.setdefault(*found)))
            else:
                await host.wait(found)
    except BaseException:
        batch.give_up(cancel=False)
        raise
    endings = (ended[index].ending for index in sorted(ended))
    error = next((each.error for each in endings if each and each.error is not None), None)
    batch.finish(failed=error is not None)
    await result_of(host, Future(batch.stand_in))
    if error is not None:
        raise error
