"""`@entrypoint(on_failure=)`.

The commit that stores a failure also queues a run of a second flow, whose body calls the handler.
So that call is leased, recovered after a crash and set aside as any run is.
"""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from flowfn._api.flow import AnyFlow, BaseFlow, FlowOptions
from flowfn._api.operations import Execution, Operations
from flowfn._api.outcomes import children_of
from flowfn._codec.preview import preview_error
from flowfn._hosts.calling import Raised
from flowfn._lowlevel import Host, Settings, Values, step_in_flow
from flowfn._lowlevel.decorated import is_async
from flowfn._model import clock
from flowfn._model.errors import FlowError, UsageError
from flowfn._model.log import log
from flowfn._model.outcome import Outcome
from flowfn._model.records import Result, Run
from flowfn._model.structs import struct
from flowfn._model.tracebacks import trim
from flowfn._runs import runs
from flowfn._runs.execution import RESULT, Arguments
from flowfn._runs.namesakes import FlowOrigin
from flowfn._runs.runs import Address, Taken
from flowfn._savers.lease import Lease, is_executing
from flowfn._savers.tables import Tables

_MOST_CRASHES = 3  # Of callers. A worker has its own `max_crashes`.
_FACTS = (
    "uid", "thread", "flow", "created", "updated", "labels", "summary", "priority", "deadline",
    "spawned_by", "has_children",
)  # fmt: skip
_SHARED_OPTIONS = "store", "cache", "context_schema", "context"


class FailureHandler:
    """A flow's `on_failure`, and the flow that calls it."""

    def __init__(self, flow: AnyFlow, handler: Callable[[Outcome[Any]], Any]) -> None:
        _check(handler)

        def call(facts: dict[str, Any], error: Any) -> None:
            with _exit_as_failure():
                result = handler(_to_outcome(facts, error))
            if inspect.iscoroutine(result):
                result.close()
                raise UsageError("The handler returned a coroutine. Write it with `async def`.")

        async def call_async(facts: dict[str, Any], error: Any) -> None:
            with _exit_as_failure():
                await handler(_to_outcome(facts, error))

        name, origin = f"{flow.name}.on_failure", flow._program.origin
        shared: Any = {key: value for key, value in flow._options.items() if key in _SHARED_OPTIONS}
        options: FlowOptions = shared | {"name": name}
        self._flow: AnyFlow = BaseFlow(call_async if is_async(handler) else call, partial, options)
        self._flow._program.origin = FlowOrigin(name, flow.__name__, origin.module, origin.file)

    def operations(self, do: Operations, thread: str = "") -> Operations:
        program = self._flow._program
        address, settings = Address(thread, self._flow.name), do.settings
        settings = Settings(resources=settings.resources, is_worker=settings.is_worker)
        return _Delivery(
            do.checkpointer, address, program=program, settings=settings, on_attempt=do.on_attempt
        )

    async def queue_call(self, codec: Values, tables: Tables, run: Run, result: Result) -> None:
        program, address = self._flow._program, Address(_thread_for(run), self._flow.name)
        arguments = _arguments(run, result.value)
        new = program.new_run(
            codec, program.run_call((), ((run.uid, None), {})), arguments, must_store=True
        )
        last = await tables.lock(address.thread)
        if last is not None and last.status == "failed":  # It would hold up this call.
            await runs.cancel_run(tables, last)
        await runs.enqueue(tables, address, replace(new, args=repr(run.thread)))

    async def make_calls(self, host: Host, do: Operations, run: Run) -> None:
        delivery = self.operations(do, _thread_for(run))
        while True:
            with delivery.lease() as lease:
                take = partial(_take, thread=delivery.address.thread, lease=lease)
                taken = None
                with suppress(FlowError):  # The call stays queued, and the flow's ending stands.
                    taken = await delivery.write(host, take)
                if taken is None or not await _logged(run, delivery.execute(host, lease, taken)):
                    return

    async def call_unstored(
        self, host: Host, settings: Settings, flow: str, thread_id: str | None, error: Exception
    ) -> None:
        now, uid = clock.current.now(), runs.new_uid()
        run = Run(uid, thread_id or uid, flow, b"", "", now, now, summary=preview_error(error))
        arguments = _arguments(run, error)
        settings = Settings(resources=settings.resources)
        await _logged(run, self._flow._run_unstored(host, arguments, settings))


@struct(kw_only=True)
class _Delivery(Operations):
    """The operations of a handler's flow, whose thread is removed when no call is left."""

    async def execute(
        self, host: Host, lease: Lease, taken: Taken, arguments: Arguments | None = None
    ) -> Outcome[Any]:
        async def remove(tables: Tables) -> None:
            if (run := await tables.lock(self.address.thread)) is not None and run.finished:
                await runs.delete(tables, self.address)

        outcome = await super().execute(host, lease, taken, arguments)
        await self.write(host, remove)
        return outcome


def _check(handler: Any) -> None:
    try:
        with suppress(ValueError):  # It has no signature to be had.
            inspect.signature(handler).bind(None)
    except TypeError:
        raise UsageError(
            f"on_failure= takes a function of one argument, the run's Outcome, not {handler!r}."
        ) from None


@contextmanager
def _exit_as_failure() -> Iterator[None]:
    try:
        yield
    except SystemExit as error:
        raise FlowError("The handler called sys.exit().") from error


def _thread_for(run: Run) -> str:
    return f"on_failure-{run.uid}"


def _arguments(run: Run, error: bytes | Exception) -> Arguments:
    """For `_to_outcome`. The run may have gone on by the time of the call."""
    return ({name: getattr(run, name) for name in _FACTS}, error), {}


def _to_outcome(facts: dict[str, Any], error: bytes | Exception) -> Outcome[Any]:
    attempt, run = step_in_flow("on_failure").attempt, Run(call=b"", args="", **facts)
    codec, execution = attempt.codec, attempt.execution

    def load() -> BaseException:
        return codec.load_error(error, RESULT) if isinstance(error, bytes) else error

    def load_children() -> tuple[Outcome[Any], ...]:
        if not run.has_children or not isinstance(execution, Execution):
            return ()
        storage = execution.operations.checkpointer
        found = storage._saver.read(lambda tables: tables.runs(run.thread), may_block=True).result()
        return next((children_of(storage, each) for each in found if each.uid == run.uid), ())

    return Outcome(run, "failed", load, tuple, load_children)


async def _take(tables: Tables, thread: str, lease: Lease) -> Taken | None:
    run = await tables.lock(thread)
    if run is None or run.status not in ("queued", "running"):
        return None
    if run.token != lease.token and is_executing(run, await tables.now()):
        return None
    if run.status == "running" and run.crashes + 1 >= _MOST_CRASHES:
        error = f"it crashed {_MOST_CRASHES} times"
        log.error("The on_failure handler of thread %s is not called again: %s.", run.args, error)
        await runs.cancel_run(tables, run, error)
        return await _take(tables, thread, lease)
    return await runs.take(tables, run, lease, {})


async def _logged(run: Run, call: Awaitable[Outcome[Any]]) -> bool:
    """Whether the handler has returned. Its own failure must not hide the flow's."""
    try:
        return (await call).status == "done"
    except Exception as caught:
        error = caught.error if isinstance(caught, Raised) else caught
        if not isinstance(error, Exception):
            raise
        log.error("The on_failure handler of thread %r failed.", run.thread, exc_info=trim(error))
        return False
