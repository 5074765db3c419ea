"""Run a program on flowfn. One interpreter serves both kinds of body: a sync one never suspends."""

import asyncio
import copy
import time
from functools import cache, lru_cache, partial

import anyio

import flowfn
from tests.trials.random_flows import programs as p
from tests.trials.random_flows.attempts import watch
from tests.trials.random_flows.programs import Boom, mix


class Outage(Exception):
    """No program catches or retries it."""


def flow_of(program, saver):
    async def run(is_async):
        return await Scope(is_async).run(lambda scope: scope.value(program.body, 0))

    async def async_flow():
        return await run(True)

    def sync_flow():
        return _finish(run(False))

    body = async_flow if program.is_async else sync_flow
    return flowfn.entrypoint(checkpointer=saver, name="generated")(body)


def _policy(tries, wait):
    return flowfn.RetryPolicy(
        wait, 1, max_interval=wait, max_attempts=tries, jitter=False, retry_on=Boom
    )


@cache
def _task(name, is_async, style, tries, wait):
    async def async_body(label, x):
        return await Scope(True).run(lambda scope: scope.perform(label, x))

    def sync_body(label, x):
        return _finish(Scope(False).run(lambda scope: scope.perform(label, x)))

    decorate = (
        flowfn.entrypoint if style == "flow" else partial(flowfn.task, inline=style == "inline")
    )
    body = async_body if is_async else sync_body
    return decorate(name=name, retry_policy=_policy(tries, wait) if tries > 1 else None)(body)


@cache
def _witness(label):
    @flowfn.task(name=f"witness{label}")
    def witness(x, order):
        step = flowfn.current_step()
        watch.get().enter(step, f"witness {label}")
        return x, step.id

    return witness


@cache
def _keeper(label):
    @flowfn.task(name=f"keeper{label}")
    def keeper(reply):
        step = flowfn.current_step()
        watch.get().run.post.witnessed[step.id] = reply
        return reply, step.id

    return keeper


@flowfn.task
def _work(reply):
    return reply, flowfn.current_step().id


@lru_cache(maxsize=1000)
def _waiter(label, place, waiter):
    async def wait(x):
        scope, reply = Scope(waiter.is_async), None
        await scope.delay()
        if waiter.kind == "message":
            reply = flowfn.receive(f"{label} {place} {x}")
            scope.watch.run.post.note_taken(reply, scope.step.id)
        elif waiter.kind == "answer":
            reply = flowfn.interrupt((None, x, True))
        elif waiter.kind == "timer":
            await scope.value(p.Sleep(waiter.seconds), x)
        elif scope.step.attempt == 1:
            raise Boom(x)
        await scope.delay()
        if waiter.works:
            await scope.result(_work(reply))
        return reply, scope.step.id

    body = wait if waiter.is_async else lambda x: _finish(wait(x))
    return flowfn.task(name=f"waiter{label}.{place}", retry_policy=_policy(2, waiter.seconds))(body)


def _finish(coroutine):
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value
    raise AssertionError("A sync body suspended.")


def _on_asyncio():
    try:
        return asyncio.current_task() is not None
    except RuntimeError:
        return False


def _leaves(error):
    inner = getattr(error, "exceptions", None)
    return [error] if inner is None else [leaf for each in inner for leaf in _leaves(each)]


class Scope:
    """One try of a body. A step's result or `Boom` carries its id, so we know what was seen."""

    def __init__(self, is_async):
        self.is_async = is_async
        self.watch = watch.get()
        self.step = flowfn.current_step()
        self.failures_seen = set()

    async def run(self, body):
        try:
            return await body(self)
        except Exception as error:
            self.watch.failed_scopes.add(self.step.id)
            if isinstance(error, Boom):
                raise Boom(error.args[0], self.step.id) from None
            raise

    async def perform(self, label, x):
        run = self.watch.run
        call = run.program.calls[label]
        self.watch.enter(self.step, f"call {label}")
        run.steps.setdefault(self.step.id, (label, x))
        await self.delay()
        if call.has_outage and label not in run.mended:
            raise Outage(label)
        fails = self.step.attempt <= call.flaky
        if not fails or call.fails_late:
            value = await self.value(call.body, x)
        if fails:
            raise Boom(mix("failure", label, x))
        return mix(label, value), self.step.id

    async def delay(self):
        rng = self.watch.run.rng
        seconds = rng.uniform(0, 0.0005) if rng.random() < 0.08 else 0
        if self.is_async:
            for _ in range(rng.choice([0, 0, 0, 1, 1, 2, 4, 12])):
                await anyio.sleep(0)
            if seconds:
                await anyio.sleep(seconds)
        elif seconds:
            time.sleep(seconds)

    # Steps

    def start(self, call, x):
        task = _task(call.name, call.is_async, call.style, call.tries, call.retry_wait)
        started = task(call.label, x)
        if call.style == "future":
            self.watch.final |= self.failures_seen
        return started

    async def take(self, get, *, awaits):
        try:
            value, step = await get() if awaits else get()
        except Boom as error:
            self.watch.seen.add(error.args[1])
            self.failures_seen.add(error.args[1])
            raise
        self.watch.seen.add(step)
        self.watch.final.add(step)
        return value

    async def result(self, future):
        return await self.take(
            lambda: future if self.is_async else future.result(), awaits=self.is_async
        )

    async def value(self, node, x):
        match node:
            case p.Call(style="future"):
                return await self.result(self.start(node, x))
            case p.Call():
                return await self.take(lambda: self.start(node, x), awaits=node.is_async)
            case p.Ask(label, is_answered):
                return flowfn.interrupt((label, x, is_answered))
            case p.Sleep(seconds) if self.is_async:
                await flowfn.asleep(seconds)
            case p.Sleep(seconds):
                flowfn.sleep(seconds)
            case p.Receive(label, timeout):
                reply = flowfn.receive(f"{label} {x}", timeout=timeout, default=None)
                await self.result(_keeper(label)(reply))
            case p.Contest(rounds=rounds):
                for _ in range(rounds):
                    await self.contest(node, x)
            case p.Delay():
                await self.delay()
            case p.Series(parts):
                for part in parts:
                    x = await self.value(part, x)
            case p.Loop(times, body, repeats_argument):
                first = x
                for _ in range(times):
                    x = mix(x, await self.value(body, first if repeats_argument else x))
            case p.Choice(even, odd):
                return await self.value(odd if x % 2 else even, x)
            case p.Try(body, handler):
                try:
                    return await self.value(body, x)
                except Boom as error:
                    return await self.value(handler, error.args[0])
            case p.Futures(calls):
                futures = [self.start(call, x) for call in calls]
                return mix(*[await self.result(future) for future in futures])
            case p.Completed():
                return await self.completed(node, x)
            case p.Race(label, calls, is_rigged):
                winner = await self.result(flowfn.race(*[self.start(call, x) for call in calls]))
                return await self.result(_witness(label)(winner if is_rigged else x, winner))
            case p.Branches(style, parts):
                return await self.branches(style, parts, x)
        return x

    async def contest(self, node, x):
        futures = [_waiter(node.label, *each)(x) for each in enumerate(node.waiters)]
        if self.is_async and node.uses_asyncio and _on_asyncio():
            [first, *_], pending = await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
            for future in pending:
                future.cancel()
            reply, winner = await first
        else:
            race = flowfn.race(*futures)
            reply, winner = await race if self.is_async else race.result()
        self.watch.run.post.races[tuple(future._step.id for future in futures)] = winner
        await self.result(_keeper(node.label)(reply))

    async def completed(self, node, x):
        futures, order = [self.start(call, x) for call in node.calls], []

        async def note(future):
            try:
                order.append(await self.result(future))
            except Boom as error:
                order.append(error.args[0])

        if not self.is_async:
            for future in flowfn.as_completed(futures):
                await note(future)
        elif node.uses_asyncio and _on_asyncio():
            left = set(futures)
            while left:
                done, left = await asyncio.wait(left, return_when=asyncio.FIRST_COMPLETED)
                for future in done:
                    await note(future)
        else:
            async for future in flowfn.as_completed(futures):
                await note(future)
        return await self.result(_witness(node.label)(sum(order), order))

    # Branches

    async def branches(self, style, parts, x):
        # A step that merely happens to start after a sibling's failure does not act on it.
        views = [copy.copy(self) for _ in parts]
        for view in views:
            view.failures_seen = set(self.failures_seen)
        branches = [partial(view.value, part, x) for view, part in zip(views, parts, strict=True)]
        try:
            return mix(*await getattr(self, style)(branches))
        finally:
            if style != "group":  # A cancelled branch need not see as much at its next try.
                self.failures_seen.update(*(view.failures_seen for view in views))

    async def gather(self, branches):
        if not _on_asyncio():
            return await self.group(branches)
        return await asyncio.gather(*(branch() for branch in branches))

    async def settle(self, branches):
        async def catching(branch):
            try:
                return await branch()
            except Boom as error:
                return error

        endings = await self.gather([partial(catching, branch) for branch in branches])
        for ending in endings:
            if isinstance(ending, Boom):
                raise ending
        return endings

    async def group(self, branches):
        values = [None] * len(branches)

        async def keep(place):
            values[place] = await branches[place]()

        is_native = _on_asyncio() and hasattr(asyncio, "TaskGroup") and len(branches) % 2 == 0
        try:
            async with asyncio.TaskGroup() if is_native else anyio.create_task_group() as group:
                for place in range(len(branches)):
                    if is_native:
                        group.create_task(keep(place))
                    else:
                        group.start_soon(keep, place)
        except BaseException as error:
            if not hasattr(error, "split"):
                raise
            # As `except* Boom` would, which Python 3.10 lacks.
            failures, others = error.split(Boom)
            raise others or _leaves(failures)[0] from None
        return values
