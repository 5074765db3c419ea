"""`@task`."""

from __future__ import annotations

from collections.abc import AsyncIterable, Callable, Coroutine, Iterable, Sequence
from functools import partial
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    Literal,
    Protocol,
    TypedDict,
    overload,
)

from flowfn._hosts.calling import awaiting, blocking
from flowfn._hosts.future import Future
from flowfn._lowlevel import Host, Spec, steps
from flowfn._lowlevel.decorated import Decorated, spec_of, unwrap_method
from flowfn._model.errors import UsageError
from flowfn._model.options import check_options, respelled
from flowfn._model.policies import MapOptions, OnMismatch, Retries
from flowfn._model.structs import struct
from flowfn._model.typevars import P, Q, R, S, T

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from flowfn._api.mapping import Map
    from flowfn._api.timeouts import Timeout
    from flowfn._cache.policy import CachePolicy
    from flowfn._limits.limit import Limit
    from flowfn._remote.executors import ExecutorOption


class TaskOptions(TypedDict, total=False):
    name: str | None
    retry_policy: Retries
    cache_policy: CachePolicy | None
    timeout: Timeout
    key: Callable[..., object] | None
    ignore: Iterable[str]
    changes: str | Iterable[str] | None
    on_mismatch: OnMismatch | None
    at_most_once: bool
    executor: ExecutorOption | None
    transaction: object
    limit: Limit | Sequence[Limit] | None


@struct(frozen=False)
class Definition:
    """A task's spec. A method's bound copies share it, so that a fake reaches them all."""

    spec: Spec


class Task(Decorated, Generic[P, T, R]):
    """A function under `@task`. `T` is what its body returns, and `R` what a call of it does."""

    def __init__(self, fn: Callable[P, Any], inline: bool, options: TaskOptions) -> None:
        spec = _spec(unwrap_method(fn), inline, options)
        remake = partial(task, inline=inline, **options)
        super().__init__(fn, remake, awaits=inline and spec.is_async)
        self._definition = Definition(spec)

    @property
    def fn(self) -> Callable[P, Any]:
        """The undecorated function."""
        return self.__wrapped__

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        spec = self._definition.spec
        begin: Any = steps.call if spec.inline else steps.start
        result: R = begin(spec, self._receiver + args, kwargs)
        return result

    @overload
    def map(
        self,
        items: Iterable[Any],
        *,
        return_exceptions: Literal[False] = False,
        **options: Unpack[MapOptions],
    ) -> list[T]: ...
    @overload
    def map(
        self, items: Iterable[Any], *, return_exceptions: bool, **options: Unpack[MapOptions]
    ) -> list[T | Exception]: ...
    def map(
        self,
        items: Iterable[Any],
        *,
        return_exceptions: bool = False,
        **options: Unpack[MapOptions],
    ) -> list[Any]:
        """Call the task for each item, and return the results in the items' order.

        Items are read as they are needed. Each is a step of its own, so they may come and go
        between attempts.

        Args:
            shared: Keyword arguments for every call.
            concurrency: How many items run at once. The default is 32, or 1 for a sync inline task.
                It is also 1 if the task `changes` an argument that the items share.
                With an `executor`, it is enough to keep that busy.
            rate: The most tries to start per second. Retries count, and replays do not.
            return_exceptions: Put an item's exception in the list, instead of raising it.
            max_failures: Go on past so many failed items, then raise `TooManyFailures`.
            progress: Show a bar, if standard error is a terminal. Text is its title.
        """
        return self._map(items, return_exceptions, options).blocking()

    @overload
    async def amap(
        self,
        items: Iterable[Any] | AsyncIterable[Any],
        *,
        return_exceptions: Literal[False] = False,
        **options: Unpack[MapOptions],
    ) -> list[T]: ...
    @overload
    async def amap(
        self,
        items: Iterable[Any] | AsyncIterable[Any],
        *,
        return_exceptions: bool,
        **options: Unpack[MapOptions],
    ) -> list[T | Exception]: ...
    async def amap(
        self,
        items: Iterable[Any] | AsyncIterable[Any],
        *,
        return_exceptions: bool = False,
        **options: Unpack[MapOptions],
    ) -> list[Any]:
        """`map`, for async code. It also takes an async iterable."""
        return await self._map(items, return_exceptions, options).awaiting()

    def clear_cache(self, cache: Any) -> None:
        """Forget its results in that cache."""
        blocking(clear_cache, cache, self._definition.spec)

    async def aclear_cache(self, cache: Any) -> None:
        await awaiting(clear_cache, cache, self._definition.spec)

    def _map(self, items: Any, return_exceptions: bool, options: MapOptions) -> Map:
        from flowfn._api.mapping import Map

        check_options("map()", options, MapOptions, "return_exceptions")
        return Map(self._definition.spec, self._receiver, items, return_exceptions, options)

    @overload
    def __get__(self, instance: None, owner: type | None = None, /) -> Task[P, T, R]: ...
    @overload
    def __get__(
        self: Task[Concatenate[S, Q], T, R], instance: S, owner: type | None = None, /
    ) -> Task[Q, T, R]: ...
    @overload
    def __get__(self, instance: object, owner: type | None = None, /) -> Task[P, T, R]: ...
    def __get__(self, instance: object, owner: type | None = None, /) -> Any:
        return self._bind(instance, owner)


def with_cache(spec: Spec, policy: CachePolicy | None) -> Spec:
    if policy is None:
        return spec
    from flowfn._cache.policy import cached

    return cached(spec, policy)


async def clear_cache(host: Host, cache: Any, spec: Spec) -> None:
    """Forget the results of one task or flow. Those of the tasks that it calls stay."""
    from flowfn._cache.keys import namespace_of
    from flowfn._cache.kinds import check_cache

    await check_cache(cache)._clear(host, [namespace_of(spec)])


def _spec(fn: Callable[..., Any], inline: bool, options: TaskOptions) -> Spec:
    spec = spec_of(fn, "task", options, inline=inline)
    timeout, executor = options.get("timeout"), options.get("executor")
    if timeout is not None and inline and not spec.is_async and executor is None:
        raise UsageError(
            "A sync task cannot be both inline and under a timeout, as nothing could stop it on "
            "its caller's thread. Drop one of the two."
        )
    if (changes := options.get("changes")) is not None:
        from flowfn._lowlevel.changes import check_companions, with_changes

        spec = with_changes(spec, changes)
        check_companions(spec, options.get("cache_policy"), executor)
    spec = with_cache(spec, options.get("cache_policy"))
    if (limit := options.get("limit")) is not None:
        from flowfn._limits.steps import Limiter

        spec = Limiter(spec, limit).add_to(spec)
    if timeout is not None:
        from flowfn._api.timeouts import with_timeout

        spec = with_timeout(spec, timeout)
    if executor is not None:
        from flowfn._remote.tasks import with_executor

        spec = with_executor(spec, executor)
    if (database := options.get("transaction")) is not None:
        from flowfn._transactions.tasks import with_transaction

        spec = with_transaction(spec, database, options)
    return spec


class _FutureDecorator(Protocol):
    @overload
    def __call__(self, fn: Callable[P, Coroutine[Any, Any, T]], /) -> Task[P, T, Future[T]]: ...
    @overload
    def __call__(self, fn: Callable[P, T], /) -> Task[P, T, Future[T]]: ...


class _InlineDecorator(Protocol):
    @overload
    def __call__(
        self, fn: Callable[P, Coroutine[Any, Any, T]], /
    ) -> Task[P, T, Coroutine[Any, Any, T]]: ...
    @overload
    def __call__(self, fn: Callable[P, T], /) -> Task[P, T, T]: ...


@overload
def task(
    fn: Callable[P, Coroutine[Any, Any, T]],
    /,
    *,
    inline: Literal[False] = False,
    **options: Unpack[TaskOptions],
) -> Task[P, T, Future[T]]: ...
@overload
def task(
    fn: Callable[P, T], /, *, inline: Literal[False] = False, **options: Unpack[TaskOptions]
) -> Task[P, T, Future[T]]: ...
@overload
def task(
    fn: Callable[P, Coroutine[Any, Any, T]],
    /,
    *,
    inline: Literal[True],
    **options: Unpack[TaskOptions],
) -> Task[P, T, Coroutine[Any, Any, T]]: ...
@overload
def task(
    fn: Callable[P, T], /, *, inline: Literal[True], **options: Unpack[TaskOptions]
) -> Task[P, T, T]: ...
@overload
def task(*, inline: Literal[False] = False, **options: Unpack[TaskOptions]) -> _FutureDecorator: ...
@overload
def task(*, inline: Literal[True], **options: Unpack[TaskOptions]) -> _InlineDecorator: ...
def task(fn: Any = None, /, *, inline: bool = False, **options: Unpack[TaskOptions]) -> Any:
    """Make each call of a function a step: inside a flow, its result is recorded and replayed.

    A call starts the task at once and returns a `Future`. Outside a flow it runs unrecorded.

    Args:
        inline: Keep the function's own signature. A call runs on the caller's thread and returns
            the value, or is a plain coroutine.
        name: Its name in the journal. Set it to the old name when you rename the function.
        retry_policy: A `RetryPolicy`, a list of them, or a number of tries for any exception.
        cache_policy: Reuse its results across runs, from the `cache` of the flow that calls it.
        timeout: How long one try may take, before it fails with `TaskTimeout`.
        key: Gets the arguments, and returns what identifies the call in their place.
        ignore: Parameters that do not identify the call, such as a client.
        changes: Parameters whose arguments it changes in place, such as "self". What it changed
            is recorded with its result, and replay puts that back.
        on_mismatch: What a call does that differs from the recorded one: "error", "run" or "reuse".
        at_most_once: If a crash leaves its fate unknown, ask before running it again.
        executor: Where its body runs: a `concurrent.futures.Executor`, a Dask `Client`, or a
            function that returns one when it is first needed.
        transaction: A SQLAlchemy engine or sessionmaker, a psycopg pool or a SQLite path. What it
            writes through `current_transaction()` is committed with its result, exactly once.
        limit: A `Limit` that each try waits for, or a list of them.
    """
    options = respelled(options)
    check_options("@task", options, TaskOptions, "inline")
    if fn is None:
        return partial(task, inline=inline, **options)
    return Task(fn, inline, options)
