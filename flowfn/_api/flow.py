"""A function under `@entrypoint`: calling it, and getting at its threads."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Generic, Literal, TypedDict, cast

from flowfn._api import outcomes
from flowfn._api.operations import Operations, to_labels
from flowfn._api.program import INJECTED, OnAttempt, Program
from flowfn._api.resources import Provider
from flowfn._api.task import clear_cache, with_cache
from flowfn._api.thread import Thread
from flowfn._checkpointers.base import Checkpointer
from flowfn._checkpointers.opening import CheckpointerLike, default_checkpointer, to_checkpointer
from flowfn._codec.preview import preview
from flowfn._hosts.calling import Raised, awaiting, blocking
from flowfn._lowlevel import Host, Settings, as_wrapper, only_replaying, running_step, steps
from flowfn._lowlevel.decorated import Decorated, spec_of, unwrap_method
from flowfn._model.clock import Duration, to_seconds
from flowfn._model.errors import RunPaused, UsageError
from flowfn._model.options import check_counts, check_text, to_thread_id
from flowfn._model.outcome import Outcome
from flowfn._model.policies import (
    Durability,
    IfUnfinished,
    OnMismatch,
    Retries,
    check_choice,
    check_on_mismatch,
)
from flowfn._model.queueing import Queueing, When
from flowfn._model.records import Run, Status
from flowfn._model.resources import FLOW, Resources
from flowfn._model.typevars import P, R, T
from flowfn._runs.execution import Arguments, execute_unstored
from flowfn._runs.namesakes import FlowOrigin
from flowfn._runs.runs import Address, Snapshot, as_stored, new_uid, read_statuses, to_statuses
from flowfn._savers.tables import Tables

if TYPE_CHECKING:
    from uuid import UUID

    from flowfn._api.timeouts import Timeout
    from flowfn._cache.policy import CachePolicy
    from flowfn._limits.limit import Limit

StoreStream = bool | Sequence[Literal["custom", "updates", "messages"]]


class FlowOptions(TypedDict, total=False):
    resumable: bool
    checkpointer: CheckpointerLike | None
    name: str | None
    store: Any
    cache: Any
    context_schema: type | None
    context: Any
    retry_policy: Retries
    cache_policy: CachePolicy | None
    timeout: Timeout
    on_mismatch: OnMismatch | None
    quiet_seconds: Duration
    limit: Limit | Sequence[Limit] | None
    on_failure: Callable[[Outcome[Any]], object] | None
    store_stream: StoreStream


class BaseFlow(Decorated, Generic[P, T, R]):
    """A flow, without LangGraph's methods. `T` is a run's value, and `R` what a call returns."""

    def __init__(
        self, fn: Callable[P, Any], remake: Callable[..., Any], options: FlowOptions
    ) -> None:
        program = _program(unwrap_method(fn), options)
        super().__init__(fn, remake, awaits=program.spec.is_async)
        self._program = program
        self._options = options

    @property
    def name(self) -> str:
        """The name that its threads are stored under."""
        return self._program.spec.name

    @name.setter
    def name(self, name: str) -> None:
        check_text("name", name)
        self._change(name=name)

    @property
    def checkpointer(self) -> Checkpointer | None:
        return self._program.checkpointer

    @checkpointer.setter
    def checkpointer(self, checkpointer: CheckpointerLike | Literal[False] | None) -> None:
        self._change(checkpointer=None if checkpointer is False else checkpointer)

    @property
    def store(self) -> Any:
        return self._options.get("store")

    @store.setter
    def store(self, store: Any) -> None:
        self._change(store=store)

    @property
    def cache(self) -> Any:
        return self._options.get("cache")

    @cache.setter
    def cache(self, cache: Any) -> None:
        self._change(cache=cache)

    def _change(self, **options: Any) -> None:
        """Become the flow that these options would have made. Runs under way keep the old ones."""
        if self._receiver:
            raise UsageError(
                f"{self.__name__} is a method, whose options all instances share. Set "
                f"{next(iter(options))} on the class's {self.__name__}."
            )
        remade = self._remake(self._given, **options)
        vars(self).update(vars(remade), _given=self._given)

    @property
    def _lacks_self(self) -> bool:
        """Whether it is a method that is not bound."""
        return self._program.is_method and not self._receiver

    def clear_cache(self) -> None:
        """Forget its own cached results. Those of its tasks stay."""
        blocking(clear_cache, self.cache, self._program.spec)

    async def aclear_cache(self) -> None:
        await awaiting(clear_cache, self.cache, self._program.spec)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if self._awaits:
            return cast(R, steps.named(self._call_async(args, kwargs), self._program.spec))
        if _in_flow():
            return cast(R, self._call_as_step(args, kwargs))
        return cast(R, blocking(self._run_directly, (args, kwargs)))

    async def _call_async(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _in_flow():
            return await self._call_as_step(args, kwargs)
        return await awaiting(self._run_directly, (args, kwargs))

    def _call_as_step(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        spec, kwargs = self._program.as_step(args := self._receiver + args, kwargs)
        return steps.call(spec, args, kwargs)

    async def _run_directly(self, host: Host, arguments: Arguments) -> Any:
        if self._options.get("resumable"):
            from flowfn._api import resumable

            return await resumable.call(host, self._operations(new_uid()), arguments)
        if self.checkpointer is not None:
            return (await self._operations(new_uid()).run(host, arguments)).value
        outcome = await self._run_unstored(host, arguments, Settings())
        if outcome.status != "done":
            raise RunPaused(
                f"{self.__name__}() waits for {outcome.summary or 'its timer'}, but has no "
                f"checkpointer to resume from. Call {self.__name__}.thread(id).run(...) instead.",
                outcome,
            )
        return outcome.value

    async def _run_unstored(
        self,
        host: Host,
        arguments: Arguments,
        settings: Settings,
        thread_id: str | None = None,
        on_attempt: OnAttempt | None = None,
    ) -> Outcome[T]:
        job = self._program.job(self._receiver, arguments, settings, on_attempt)
        try:
            return await execute_unstored(host, job, self.name, thread_id)
        except Raised as raised:
            handler = None if only_replaying.get() else self._program.on_failure
            if handler and isinstance(raised.error, Exception):
                await handler.call_unstored(host, settings, self.name, thread_id, raised.error)
            raise

    def _operations(self, thread_id: object, **options: Any) -> Operations:
        address = Address(to_thread_id(thread_id), self.name, self._program.origin)
        return Operations(
            self._storage(), address, program=self._program, receiver=self._receiver, **options
        )

    def _storage(self) -> Checkpointer:
        program = self._program
        if program.checkpointer is not None:
            return program.checkpointer
        program.last_default = default_checkpointer()  # Its connections stay open between calls.
        return program.last_default

    def thread(
        self,
        id: str | int | UUID,
        *,
        context: Any = None,
        labels: Mapping[str, str] | None = None,
        durability: Durability = "sync",
        on_mismatch: OnMismatch | None = None,
        if_unfinished: IfUnfinished = "error",
        priority: int | None = None,
        delay: When | None = None,
        deadline: When | None = None,
        connection: Any = None,
    ) -> Thread[P, T]:
        """A handle on a named series of runs.

        A flow with no checkpointer keeps them in `$FLOWFN_CHECKPOINTER`, or `.flowfn/runs.db`.

        Args:
            context: What `get_runtime().context` gives: clients and secrets. It is never stored.
            labels: Text to find the thread by, with `threads(labels=...)`.
            durability: When a result is committed: "sync", before the flow sees it; "async",
                within 50 ms; "exit", when the attempt ends.
            on_mismatch: Overrides the flow's setting, but not a task's.
            if_unfinished: What `start()` does with an unfinished run: raise an "error", "cancel"
                it, or "continue" it instead of beginning a new one. Or what `enqueue()` does:
                "skip" the new run, or "replace" one that has not begun.
            priority: Workers take a higher one first. The default is 0.
            delay: How long, or until when, workers leave an enqueued run alone.
            deadline: After how long, or when, a new run is cancelled if it has not ended.
            connection: Your open transaction on the checkpointer's database. `enqueue`, `send` and
                `answer` become part of it, and nothing else can be done with this handle.
        """
        check_choice("durability", durability, Durability)
        check_choice("if_unfinished", if_unfinished, IfUnfinished)
        check_on_mismatch(on_mismatch)
        settings = Settings(durability, on_mismatch, resources=Resources(context))
        operations = self._operations(
            id,
            labels=to_labels(labels),
            settings=settings,
            if_unfinished=if_unfinished,
            queueing=Queueing(priority, delay, deadline).checked(),
        )
        if connection is not None:
            from flowfn._api.joined import joined

            operations = joined(operations, connection)
        return Thread(operations)

    def threads(
        self,
        *,
        status: Status | Iterable[Status] | None = None,
        labels: Mapping[str, str] | None = None,
        limit: int | None = None,
        after: str | None = None,
    ) -> list[Outcome[T]]:
        """The current run of each of its threads, in the order of their ids.

        For the next page, pass the last `thread_id` as `after`.
        """
        return blocking(self._threads, status, labels, limit, after)

    async def athreads(
        self,
        *,
        status: Status | Iterable[Status] | None = None,
        labels: Mapping[str, str] | None = None,
        limit: int | None = None,
        after: str | None = None,
    ) -> list[Outcome[T]]:
        return await awaiting(self._threads, status, labels, limit, after)

    async def _threads(self, host: Host, *filters: Any) -> list[Outcome[T]]:
        origin = self._program.origin
        return await list_threads(host, self._storage(), self.name, *filters, origin=origin)


AnyFlow = BaseFlow[..., Any, Any]


async def list_threads(
    host: Host,
    checkpointer: Checkpointer,
    flow: str | None,
    status: Status | Iterable[Status] | None,
    labels: Mapping[str, str] | None,
    limit: int | None,
    after: str | None,
    *,
    newest_first: bool = False,
    origin: FlowOrigin | None = None,
    spawned_by: str | None = None,
) -> list[Outcome[Any]]:
    wanted = to_statuses(status)
    check_counts(limit=0 if limit is None else limit)
    stored, checked = as_stored(wanted), to_labels(labels)
    foreign: dict[str | None, bool] = {}

    def is_own(run: Run) -> bool:
        if run.module not in foreign:
            foreign[run.module] = origin is not None and origin.is_foreign(run)
        return not foreign[run.module]

    async def look(tables: Tables) -> list[Snapshot]:
        found: list[Snapshot] = []
        start: dict[str, Any] = {"after": None if after is None else to_thread_id(after)}
        while limit is None or len(found) < limit:
            page = await tables.current_runs(
                flow=flow,
                statuses=stored,
                labels=checked,
                limit=limit,
                newest_first=newest_first,
                spawned_by=spawned_by,
                **start,
            )
            listed = await outcomes.listing(tables, list(filter(is_own, page)))
            found += [each for each in listed if not wanted or each.status in wanted]
            if limit is None or len(page) < limit:
                break
            start = {"before": page[-1].id} if newest_first else {"after": page[-1].thread}
        return found[:limit]

    snapshots = await read_statuses(host, checkpointer._saver, look)
    return [outcomes.from_snapshot(checkpointer, snapshot) for snapshot in snapshots]


def require_flow(given: object, taker: str, kinds: str, advice: str = "") -> AnyFlow:
    """Refuse what is no flow, and a method that is not bound. `kinds` says what is taken."""
    if not isinstance(given, BaseFlow):
        raise UsageError(f"{taker} takes {kinds}, not {preview(given)}. {advice}".rstrip())
    if given._lacks_self:
        raise UsageError(
            f"{given.name} is a method. Pass it to {taker} bound, as instance.{given.__name__}."
        )
    return given


def _in_flow() -> bool:
    steps.refuse_if_remote("A flow")
    step = running_step()
    return step is not None and step.attempt.in_flow


def _program(fn: Callable[..., Any], options: FlowOptions) -> Program:
    spec = spec_of(fn, "entrypoint", options, inline=True)
    if not isinstance(resumable := options.get("resumable", False), bool):
        raise UsageError(f"resumable= takes True or False, not {resumable!r}.")
    if resumable and hasattr(fn, "make_context") and hasattr(fn, "callback"):
        raise UsageError(
            "@entrypoint(resumable=True) is above the command's decorators, where it cannot see "
            "the command's arguments. Put it right above the `def`."
        )
    timeout, checkpointer = options.get("timeout"), options.get("checkpointer")
    provider = Provider(
        store=options.get("store"),
        cache=options.get("cache"),
        context_schema=options.get("context_schema"),
        make_context=options.get("context"),
    )
    spec = replace(spec, around=(as_wrapper(provider),), tag=FLOW)
    spec, limiter = with_cache(spec, options.get("cache_policy")), None
    if (limit := options.get("limit")) is not None:
        from flowfn._limits.steps import Limiter

        limiter = Limiter(spec, limit, INJECTED)
        spec = limiter.add_to(spec)
    if timeout is not None:
        from flowfn._api.timeouts import with_timeout

        spec = with_timeout(spec, timeout)
    quiet = to_seconds(options.get("quiet_seconds", Settings().quiet_seconds), "quiet_seconds=")
    storage = None if checkpointer is None else to_checkpointer(checkpointer)
    return Program(spec, storage, options.get("on_mismatch"), quiet, limiter=limiter)
