"""Random programs. Each node maps a number to a number, so one wrong value spoils the result."""

import zlib
from dataclasses import dataclass, field, replace

TICK = 100
"""All times are multiples of this, so no wait is short enough to move the fake clock itself."""


def mix(*parts):
    return zlib.crc32(repr(parts).encode())


class Boom(Exception):
    """A failure that programs catch and retry. Its first argument is a number."""


@dataclass(frozen=True)
class Call:
    """A step. Its first `flaky` tries fail: before its body, or with `fails_late` after it."""

    label: int
    name: str
    is_async: bool
    style: str  # "future", "inline" or "flow"
    body: object
    tries: int = 1
    flaky: int = 0
    fails_late: bool = False
    has_outage: bool = False  # It fails until that has failed the run, which is then resumed.
    retry_wait: int = 0


@dataclass(frozen=True)
class Ask:
    label: int
    is_answered: bool = True


@dataclass(frozen=True)
class Sleep:
    seconds: int


@dataclass(frozen=True)
class Receive:
    """A witness step gets the message, if one comes in time."""

    label: int
    timeout: int | None


@dataclass(frozen=True)
class Waiter:
    """A task that waits once. With `works`, it then calls a task before it returns."""

    kind: str  # "message", "answer", "timer" or "retry"
    seconds: int
    is_async: bool
    works: bool


@dataclass(frozen=True)
class Contest:
    """Waiters race, several times over. A witness step gets what the winner had waited for."""

    label: int
    waiters: tuple
    rounds: int
    uses_asyncio: bool


@dataclass(frozen=True)
class Delay:
    """Time that passes outside any step, and differs at each attempt."""


@dataclass(frozen=True)
class Series:
    parts: tuple = ()


@dataclass(frozen=True)
class Loop:
    times: int
    body: object
    repeats_argument: bool


@dataclass(frozen=True)
class Choice:
    even: object
    odd: object


@dataclass(frozen=True)
class Try:
    body: object
    handler: object


@dataclass(frozen=True)
class Futures:
    """Start all, then take the results in order."""

    calls: tuple


@dataclass(frozen=True)
class Completed:
    """Take the results as they come. A witness step gets the order, so replay must repeat it."""

    label: int
    calls: tuple
    uses_asyncio: bool


@dataclass(frozen=True)
class Race:
    """A witness step gets the winner. With `is_rigged`, all but the last wait in vain."""

    label: int
    calls: tuple
    is_rigged: bool


@dataclass(frozen=True)
class Branches:
    """Coroutines that share a scope.

    "gather" has no branch that fails, "settle" lets all end before it raises the first failure,
    and in a "group" the last branch may fail, which cancels the others.
    """

    style: str
    parts: tuple


@dataclass
class Program:
    is_async: bool
    body: object
    calls: dict = field(repr=False)


@dataclass(frozen=True)
class _Place:
    """What may be generated at a point."""

    is_async: bool
    depth: int = 0
    may_fail: bool = True
    may_delay: bool = True
    is_branch: bool = False
    may_be_cut: bool = False  # Then a witness here would not prove that its message stays used.
    reaches_top: bool = True  # A failure here fails the run, and no step starts on its way.

    def deeper(self, **changes):
        return replace(self, depth=self.depth + 1, **changes)


def generate(rng):
    maker, is_async = _Maker(rng), rng.random() < 0.6
    return Program(is_async, maker.series(_Place(is_async)), maker.calls)


class _Maker:
    def __init__(self, rng):
        self.rng = rng
        self.calls = {}
        self.labels = 0
        self.size = rng.choice([2, 3, 4, 6, 12])

    def label(self):
        self.labels += 1
        return self.labels

    def chance(self, share):
        return self.rng.random() < share

    def some(self, make):
        return tuple(make() for _ in range(self.rng.randint(2, 3)))

    def node(self, place):
        weights = {self.call: 5, self.ask: 1, self.sleep: 0.3}
        if not place.may_be_cut:
            weights |= {self.receive: 0.4, self.contest: 0.7}
        if self.labels < self.size and place.depth < 5:
            weights |= {self.series: 2, self.loop: 1, self.choice: 0.5, self.attempt: 2}
            weights |= {self.futures: 1, self.completed: 1, self.race: 1}
            weights[self.branches] = 4 if place.is_async else 0
        [make] = self.rng.choices(list(weights), list(weights.values()))
        return make(place)

    def series(self, place):
        parts = list(self.some(lambda: self.node(place.deeper())))
        if place.may_delay and place.is_branch:
            parts.insert(self.rng.randrange(len(parts)), Delay())
        return Series(tuple(parts))

    def ask(self, place):
        return Ask(self.label())

    def seconds(self):
        return TICK * self.rng.randint(1, 6)

    def sleep(self, place):
        return Sleep(self.seconds())

    def receive(self, place):
        return Receive(self.label(), self.seconds() if self.chance(0.4) else None)

    def contest(self, place):
        def waiter():
            kind = self.rng.choice(["message", "message", "answer", "timer", "retry"])
            return Waiter(kind, self.seconds(), self.chance(0.5), self.chance(0.4))

        return Contest(self.label(), self.some(waiter), self.rng.randint(1, 2), self.chance(0.3))

    def loop(self, place):
        return Loop(self.rng.randint(2, 3), self.node(place.deeper()), self.chance(0.5))

    def choice(self, place):
        return Choice(self.node(place.deeper()), self.node(place.deeper()))

    def attempt(self, place):
        body = self.node(place.deeper(may_fail=True, reaches_top=False))
        return Try(body, self.node(place.deeper()) if self.chance(0.6) else Series())

    def call(self, place, style=None, body=None):
        label, is_async = self.label(), self.chance(0.7 if place.is_async else 0.3)
        if style is None:
            can_inline = place.is_async or not is_async
            style = self.rng.choice(
                ["future", "future", "inline", "flow"][: 4 if can_inline else 1]
            )
        # A call that blocks the loop cannot wait for other branches to claim its namesakes.
        blocks_branches = place.is_branch and not is_async and style != "future"
        name = f"own{label}" if blocks_branches else self.rng.choice("aab")
        if body is None:
            inner = place.deeper(is_async=is_async, may_delay=True, is_branch=False)
            nests = self.labels < self.size and self.chance(0.5)
            body = self.node(inner) if nests else Series()
        tries = self.rng.choice([1, 1, 1, 2, 3])
        fails = place.may_fail and self.chance(0.04 if place.reaches_top else 0.3)
        flaky = tries if fails else self.rng.randrange(tries)
        has_outage = place.reaches_top and self.chance(0.05)
        wait = self.seconds() if self.chance(0.2) else 0
        self.calls[label] = Call(
            label, name, is_async, style, body, tries, flaky, self.chance(0.5), has_outage, wait
        )
        return self.calls[label]

    def started_together(self, place):
        calls = self.some(lambda: self.call(place.deeper(reaches_top=False), "future"))
        return calls + calls[:1] if self.chance(0.25) else calls

    def futures(self, place):
        fails = self.seldom_fails(place)
        place = replace(place, may_fail=fails, may_be_cut=place.may_be_cut or fails)
        return Futures(self.started_together(place))

    def completed(self, place):
        calls = self.started_together(replace(place, may_fail=True))
        return Completed(self.label(), calls, self.chance(0.3))

    def race(self, place):
        place = replace(place, may_fail=False, reaches_top=False, may_be_cut=True)
        if self.chance(0.6):
            return Race(self.label(), self.started_together(place), False)
        loser = self.call(place, "future", Ask(self.label(), is_answered=False))
        return Race(self.label(), (loser, self.call(place.deeper(), "future")), True)

    def seldom_fails(self, place):
        return place.may_fail and (not place.reaches_top or self.chance(0.2))

    def branches(self, place):
        style = self.rng.choice(["gather", "settle", "group"])
        fails = style != "gather" and self.seldom_fails(place)
        # How far a cancelled branch gets must depend on its steps alone.
        may_delay = place.may_delay and not (fails and style == "group")
        place = replace(place, may_be_cut=place.may_be_cut or (fails and style == "group"))
        last = place.deeper(may_fail=fails, may_delay=may_delay, is_branch=True, reaches_top=False)
        other = replace(last, may_fail=fails and style == "settle")
        makers = [self.series, self.node]
        parts = [self.rng.choice(makers)(other) for _ in range(self.rng.randint(1, 2))]
        if isinstance(parts[0], Call) and self.chance(0.3):
            parts.append(parts[0])
        return Branches(style, (*parts, self.rng.choice(makers)(last)))
