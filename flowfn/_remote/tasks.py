"""`executor=`: each try runs on an executor, and the flow's process keeps the journal.

Stored errors refer to `RemoteTraceback` by name, so a move needs a line in `_codec/moved.py`.
"""

from __future__ import annotations

import os
import pickle
import traceback
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future, ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from flowfn._codec.classes import is_a, name_of
from flowfn._codec.exceptions import link, links_of, reduced_to_outline
from flowfn._codec.preview import preview_error
from flowfn._hosts.calling import in_background
from flowfn._lowlevel import THREADS, Ending, Host, RunningStep, Spec, as_body, steps
from flowfn._model.errors import SerializationError, UsageError, WorkerDied
from flowfn._model.outcome import CurrentStep
from flowfn._model.tracebacks import add_note, trim
from flowfn._remote.executors import (
    CancelFile,
    ExecutorOption,
    ExecutorSource,
    is_dask,
    is_under_trio,
    on_new_loop,
    source_of,
    submit_and_wait,
)

_occupied: ContextVar[tuple[Executor, ...]] = ContextVar("flowfn_occupied", default=())
"""The thread pools in which the tasks around this code hold a thread."""


class RemoteTraceback(Exception):
    """The traceback that an error had in its worker. It ends the error's chain."""


class _Reply(NamedTuple):
    ending: bytes
    traceback: str = ""


def with_executor(spec: Spec, given: ExecutorOption) -> Spec:
    pool = source_of(given)
    return replace(
        spec, body=as_body(partial(_run, pool)), width=partial(_width, pool, spec.timeout)
    )


async def _width(pool: ExecutorSource, timeout: float | None, host: Host) -> int:
    size = in_background(pool.size)
    await host.wait(size)
    if size.error is not None or not size.value:  # The tries report what is wrong with it.
        return THREADS
    # A queue keeps the workers busy, but the time in it would count against a timeout.
    return max(THREADS, 2 * size.value) if timeout is None else size.value


async def _run(pool: ExecutorSource, step: RunningStep) -> Ending:
    host = step.host
    if _occupied.get():
        await host.wait(executor := in_background(pool.get), shield=True)
        if executor.error is None and executor.value in _occupied.get():
            return await step.run()  # To wait for a second thread could deadlock.
    prepare = partial(_prepare, step, is_under_trio(host), cancel_file := CancelFile())
    ending = await submit_and_wait(step, partial(pool.submit, prepare), cancel_file)
    return ending if ending.error is not None else _collect(step, ending.value)


def _prepare(
    step: RunningStep, use_trio: bool, cancel_file: CancelFile, executor: Executor
) -> Callable[[], Ending | _Reply]:
    job: Callable[[], Ending | _Reply]
    if step.spec.changes:
        from flowfn._lowlevel.changes import check_executor

        check_executor(step.spec, executor)
    if isinstance(executor, ThreadPoolExecutor):
        job = partial(copy_context().run, _run_on_thread, executor, step, use_trio)
    elif step.spec.at_most_once and is_dask(executor):
        raise UsageError(
            f"{step.about()} cannot be at_most_once on Dask, which runs a lost worker's tasks "
            "again by itself. Drop one of the two options."
        )
    else:
        job = _Request(
            _pack_call(step),
            step.info(),
            step.about(),
            step.spec.is_async,
            use_trio,
            cancel_file.path(),
        ).run
    if step.is_abandoned:  # The executor's start, or the pickling, outlasted the try.
        raise CancelledError
    return job


def _run_on_thread(pool: Executor, step: RunningStep, use_trio: bool) -> Ending:
    _occupied.set((*_occupied.get(), pool))
    return on_new_loop(step.run_on_this_loop, use_trio) if step.spec.is_async else step.run_here()


def _pack_call(step: RunningStep) -> bytes:
    from flowfn._remote.shipping import can_travel, pack, stuck_variable

    try:
        return pack((step.spec.fn, step.args, step.kwargs))
    except Exception as error:
        named = [*enumerate(step.args, 1), *step.kwargs.items()]
        culprits = (
            f"its argument {name}, of type {name_of(type(value))},"
            for name, value in named
            if not can_travel(value)
        )
        culprit = next(culprits, None)
        if culprit is None and (name := stuck_variable(step.spec.fn)):
            culprit = f"the global or enclosed variable `{name}`"
        culprit = culprit or "something that it uses"
        raise SerializationError(
            f"{step.about()} cannot be sent to its executor, as {culprit} cannot be pickled "
            f"({preview_error(error)}). Pass plain data, and make such objects inside the task."
        ) from None


class _Request(NamedTuple):
    """One try, as its worker gets it. The executor sees only bytes, which cannot break it."""

    call: bytes
    step: CurrentStep
    about: str
    is_async: bool
    use_trio: bool
    cancel_file: str | None

    def run(self) -> _Reply:
        from flowfn._remote.shipping import pack

        if self.cancel_file is not None and os.path.exists(self.cancel_file):
            return _Reply(b"")  # Nobody waits for it.
        try:
            return _Reply(self._pack_value(copy_context().run(self._call)))
        except BaseException as error:
            text = "".join(traceback.format_exception(trim(error)))
            try:
                return _Reply(pack(Ending(error=error), is_reply=True), text)
            except Exception:
                return _Reply(pack(Ending(error=reduced_to_outline(error)), is_reply=True), text)

    def _call(self) -> Any:
        steps.enter_worker(self.step)
        try:
            fn, args, kwargs = pickle.loads(self.call)
        except Exception as error:
            raise SerializationError(
                f"{self.about} cannot be loaded in its worker ({preview_error(error)}). Install "
                "the same code there."
            ) from error

        async def call() -> Any:
            return await fn(*args, **kwargs)

        return on_new_loop(call, self.use_trio) if self.is_async else fn(*args, **kwargs)

    def _pack_value(self, value: object) -> bytes:
        from flowfn._remote.shipping import pack

        try:
            return pack(Ending(value), is_reply=True)
        except Exception as error:
            raise SerializationError(
                f"{self.about} ran, but its result, of type {name_of(type(value))}, cannot be sent "
                f"back from its worker ({preview_error(error)}). Return plain data."
            ) from None


def _collect(step: RunningStep, future: Future[Ending | _Reply]) -> Ending:
    error = CancelledError("the executor dropped it") if future.cancelled() else future.exception()
    if error is None:
        reply = future.result()
        return reply if isinstance(reply, Ending) else _unpack(step, reply)
    step.lose_sight()
    is_lost = isinstance(error, BrokenExecutor | CancelledError)
    if is_lost or is_a(error, "distributed.KilledWorker"):
        error = WorkerDied(
            f"{step.about()} was lost with its worker ({preview_error(error)}). A "
            "retry_policy or a resume runs it again."
        )
    return Ending(error=error)


def _unpack(step: RunningStep, reply: _Reply) -> Ending:
    try:
        ending: Ending = pickle.loads(reply.ending)
    except Exception as error:
        problem = f"what its worker sent back cannot be loaded ({preview_error(error)})"
        ending = Ending(error=SerializationError(f"{step.about()} ran, but {problem}."))
    if ending.error is not None and reply.traceback:
        _attach_traceback(ending.error, f"in the worker:\n{reply.traceback.rstrip()}")
    return ending


def _attach_traceback(error: BaseException, text: str) -> None:
    """Put it past the end of the chain that Python prints, where it hides none of the links."""
    last, seen = error, set()
    while id(last) not in seen:
        seen.add(id(last))
        _, cause, context, suppresses = links_of(last)
        if cause is None and context is None:
            link(last, RemoteTraceback(text), None, True)
            return
        if cause is not None:
            last = cause
        elif context is not None and not suppresses:
            last = context
    add_note(error, text)  # The chain is a circle, or ends in a hidden context.
