"""LangChain's callbacks, as one tree for a run. A run that no handler hears is left alone.

Each try of a step is a chain run. Its parent is whatever LangChain's own context variable names
where the step was called, so a task in a tool lies under the tool, and a model under its step.
"""

from __future__ import annotations

import os
import sys
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from inspect import isawaitable
from typing import Any, cast

from flowfn._api.places import TracePolicy, kind_of, langchain_config
from flowfn._api.runtime import config_of
from flowfn._concurrency import locks
from flowfn._hosts.loops import running_asyncio
from flowfn._lowlevel import BUILT_IN, Ending, Host, Pause, Proceed, RunningStep, as_wrapper
from flowfn._model.log import log
from flowfn._model.policies import Final

_SWITCHES = "LANGSMITH_TRACING", "LANGSMITH_TRACING_V2", "LANGCHAIN_TRACING_V2"
_HOMES_OF_HOOKS = "langchain_core.tracers.context", "langsmith.run_helpers"

_has_root: ContextVar[bool] = ContextVar("flowfn_has_root_run", default=False)
"""Whether the caller has opened the chain run of the flow that starts next."""


class StreamHandler:
    """A handler that only feeds one of our streams, and so needs no tree."""

    run_inline = True


def are_heard() -> bool:
    """Whether a handler would hear of a chain that began here."""
    config = langchain_config()
    may_have_hooks = any(map(sys.modules.__contains__, _HOMES_OF_HOOKS))
    if not (config.get("callbacks") or may_have_hooks or any(map(os.environ.get, _SWITCHES))):
        return False
    from langchain_core.callbacks import CallbackManager

    return bool(_listeners(CallbackManager.configure(config.get("callbacks"))))


def _listeners(manager: Any) -> list[Any]:
    return [each for each in manager.handlers if not isinstance(each, StreamHandler)]


class ChainRun:
    """One run in the tree. `own` has the caller's `run_name` and `run_id` for it, if any."""

    def __init__(self, host: Host, config: Mapping[str, Any], own: Mapping[str, Any] = {}) -> None:
        from langchain_core.runnables import config as configs

        outer = langchain_config()
        self._config: Any = {**outer, "callbacks": outer.get("callbacks")}
        for part in ("configurable", "metadata"):
            self._config[part] = {**outer.get(part, {}), **config.get(part, {})}
        self._own, self._variable = own, configs.var_child_runnable_config
        complete = configs.ensure_config(cast(Any, self._config))
        self._manager: Any = (
            configs.get_async_callback_manager_for_config(complete)
            if host.loop is not None and running_asyncio() is not None
            else configs.get_callback_manager_for_config(complete)
        )
        self._run: Any = None
        self._tracers: tuple[Any, TracePolicy] | None = None  # The same run, as a policy shows it.
        self._taps: list[tuple[deque[Any], Iterator[Any]]] = []
        self._lock = locks.Lock()

    async def start(
        self, name: str, input: Any, tags: Sequence[str] = (), policy: TracePolicy | None = None
    ) -> None:
        self._manager.add_tags(list(tags), inherit=False)
        tracers: Any = None if policy is None else _split_off_tracers(self._manager)
        own = {"name": self._own.get("run_name") or name, "run_id": self._own.get("run_id")}
        self._run = await _done(self._manager.on_chain_start(None, input, **own))
        if policy is not None:
            shown, own["run_id"] = _processed(policy.process_inputs, input), self.id
            self._tracers = await _done(tracers.on_chain_start(None, shown, **own)), policy
        self._config["callbacks"] = self._run.get_child()
        for handler in _listeners(self._run):
            if hasattr(handler, "tap_output_iter"):
                chunks = deque[Any]()
                tap = handler.tap_output_iter(self._run.run_id, _taken_from(chunks))
                self._taps.append((chunks, tap))

    @contextmanager
    def as_parent(self, *, is_root: bool = False) -> Iterator[None]:
        token, root_token = self._variable.set(self._config), _has_root.set(is_root)
        try:
            yield
        finally:
            _has_root.reset(root_token)
            self._variable.reset(token)

    def send(self, chunk: Any) -> None:
        """Show a chunk to the handlers that stream, as that of `astream_events` does."""
        with self._lock:
            for chunks, tap in self._taps:
                chunks.append(chunk)
                next(tap, None)

    @property
    def id(self) -> Any:
        return self._run.run_id

    def handlers_with(self, method: str) -> list[Any]:
        return [each for each in self._run.handlers if hasattr(each, method)]

    async def tell(self, handlers: list[Any], method: str, event: Any) -> None:
        """Call a method that LangChain does not know, in the way in which it calls its own."""
        from langchain_core.callbacks.manager import ahandle_event, handle_event

        handle: Any = ahandle_event if self._manager.is_async else handle_event
        await _done(handle(handlers, method, None, event))

    async def end(self, output: Any) -> None:
        if self._tracers is not None:
            run, policy = self._tracers
            await _done(run.on_chain_end(_processed(policy.process_outputs, output)))
        await _done(self._run.on_chain_end(output))

    async def fail(self, error: BaseException) -> None:
        if self._tracers is not None:
            await _done(self._tracers[0].on_chain_error(error))
        await _done(self._run.on_chain_error(error))


def _split_off_tracers(manager: Any) -> Any:
    """Move its tracers to a manager of their own. The runs inside still inherit them."""
    from langchain_core.tracers.base import AsyncBaseTracer, BaseTracer

    tracers, handlers = manager.copy(), manager.handlers
    tracers.handlers = [h for h in handlers if isinstance(h, BaseTracer | AsyncBaseTracer)]
    manager.handlers = [h for h in handlers if h not in tracers.handlers]
    return tracers


def _processed(process: Callable[[Any], Any] | None, value: Any) -> Any:
    try:
        return value if process is None else process(value)
    except Exception:
        log.exception("A TracePolicy has failed, so tracers get the value as it is.")
        return value


def _taken_from(chunks: deque[Any]) -> Iterator[Any]:
    while chunks:
        yield chunks.popleft()


async def _done(result: Any) -> Any:
    return await result if isawaitable(result) else result


async def traced(step: RunningStep, proceed: Proceed, own: Mapping[str, Any] = {}) -> Ending:
    """Give this try of a flow its place in the tree, and likewise each step inside it."""
    step.attempt.wrap_steps(_EACH_STEP)
    step.local(_Seen).is_traced = True
    if step.is_root and _has_root.get() and not kind_of(step.spec.tag).is_level:  # It is that run.
        with ChainRun(step.host, config_of(step)).as_parent():
            return await proceed()
    return await _in_chain_run(step, proceed, own)


class _Seen:
    is_traced = False

    def __init__(self, step: RunningStep) -> None:
        pass


def _each_step(step: RunningStep, proceed: Proceed) -> Awaitable[Ending]:
    is_left_out = step.spec.tag == BUILT_IN or step.spec.is_branch or step.local(_Seen).is_traced
    # The handlers may be those of an inner flow, which this step is not in.
    return proceed() if is_left_out or not are_heard() else _in_chain_run(step, proceed, {})


_EACH_STEP = as_wrapper(_each_step)


async def _in_chain_run(step: RunningStep, proceed: Proceed, own: Mapping[str, Any]) -> Ending:
    kind, config = kind_of(step.spec.tag), config_of(step)
    run, number = ChainRun(step.host, config, own), kind.position(step).get("langgraph_step")
    tags = [] if number is None or not kind.is_level else [f"graph:step:{number}"]
    is_top = step.is_root and not _has_root.get()
    start = partial(run.start, step.spec.label, kind.input(step), tags, kind.trace_policy)
    if (refusal := await _objection(start)) is not None:
        return Ending(error=refusal)
    with run.as_parent():
        value, error = ending = await proceed()

    async def close() -> None:
        if error is None:
            output = kind.output(step, value.value if isinstance(value, Final) else value)
            run.send(output)
            await run.end(output)
        elif is_top and isinstance(error, Pause):
            await run.end({})
        else:
            await run.fail(error)

    # A handler's failure stops the run, but the work that is done is still recorded.
    if (refusal := await _objection(close)) is not None and error is None:
        step.attempt.drain(refusal)
    return ending


async def _objection(tell: Callable[[], Awaitable[None]]) -> Exception | None:
    """The failure of a handler that has `raise_error`."""
    try:
        await tell()
    except Exception as error:
        return error
    return None
