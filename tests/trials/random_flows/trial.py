"""Run each program twice, undisturbed and with stops, and hold both runs to the reference."""

import asyncio
import itertools
import random
import threading
import warnings
from collections import Counter
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone
from functools import partial
from unittest import mock

import trio

from flowfn import StorageError
from flowfn._engine import writer
from flowfn.testing import FakeClock
from tests.trials.random_flows.attempts import Holdings, StoppingSaver, Watch, watch
from tests.trials.random_flows.flows import Outage, flow_of
from tests.trials.random_flows.post import Post
from tests.trials.random_flows.programs import TICK, Boom, generate, mix
from tests.trials.random_flows.reference import Reference

MOST_ATTEMPTS = 500
HANG_SECONDS = 60


@dataclass
class Report:
    counts: Counter = field(default_factory=Counter)
    failures: dict = field(default_factory=dict)  # What went wrong, by seed.

    def __str__(self):
        names = ["flows", "stops", "resumes", "answers", "messages", "races", "redos", "steps"]
        counts = [f"{self.counts[name]:,} {name}" for name in names]
        return ", ".join([*counts, f"{len(self.failures):,} failures"])


def random_flows(flows, seed=0, *, most_failures=10, on_failure=lambda seed, problems: None):
    """Each flow has a seed of its own, counted up from `seed`. Threads' timing is not seeded."""
    report = Report()
    # These flows end in less time than a background commit usually waits.
    with mock.patch.object(writer, "_BACKGROUND_DELAY", 0.0003), warnings.catch_warnings():
        # The generated tasks are pure, so equal calls in two trio branches may swap results.
        warnings.filterwarnings("ignore", ".*two branches make this same call")
        for each in range(seed, seed + flows):
            with FakeClock(datetime(2030, 1, 1, tzinfo=timezone.utc)) as clock:
                problems = _unless_it_hangs(each, clock, report.counts)
            if problems:
                report.failures[each] = problems
                on_failure(each, problems)
            if len(report.failures) >= most_failures:
                break
    return report


def _unless_it_hangs(seed, clock, counts):
    problems = []

    def work():
        try:
            problems.extend(try_seed(seed, clock, counts))
        except BaseException as error:
            problems.append(f"it raised {error!r}")

    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    thread.join(HANG_SECONDS)
    return ["it hangs"] if thread.is_alive() else problems


def setup_of(seed):
    rng = random.Random(seed)
    durability = rng.choice(["sync", "sync", "async", "exit"])
    [host] = rng.choices(["blocking", "asyncio", "trio"], [3, 4, 1])
    return generate(rng), durability, host


def try_seed(seed, clock, counts):
    setup, saver = setup_of(seed), StoppingSaver()
    counts["flows"] += 1
    calm = Run("calm", saver, clock, *setup, random.Random(f"calm {seed}"))
    calm.complete()
    if calm.problems:
        return [f"undisturbed: {problem}" for problem in calm.problems]
    rng = random.Random(f"stopped {seed}")
    stopped, commits = Run("stopped", saver, clock, *setup, rng), saver.commits
    cuts = sorted(rng.sample(range(1, commits + 1), min(commits, rng.randint(1, 4))))
    stopped.redos_left = rng.choice([0, 0, 1, 2])
    stopped.complete(cut - before for before, cut in zip([0, *cuts], cuts, strict=False))
    counts.update(stopped.counts)
    return stopped.problems


class Run:
    """One run of a program, through all of its attempts."""

    def __init__(self, name, saver, clock, program, durability, host, rng):
        self.program, self.durability, self.host, self.rng = program, durability, host, rng
        self.saver, self.clock, self.post = saver, clock, Post()
        self.thread = flow_of(program, self.saver).thread(name, durability=durability)
        operations = self.thread._do  # Only for a worker does a wait between tries park the run.
        self.thread._do = replace(operations, settings=replace(operations.settings, is_worker=True))
        self.held = Holdings()
        self.problems, self.counts = [], Counter()
        self.steps = {}  # The call of each step that has run, by the step's id.
        self.mended, self.answered = set(), set()
        self.plan = []  # What is to happen before the run goes on. The last comes first.
        self.redos_left, self.numbers = 0, itertools.count()

    def complete(self, gaps=()):
        """`gaps` has the number of commits from each stop to the next."""
        self.gaps = iter(gaps)
        self.plan_stop()
        for resumes in range(MOST_ATTEMPTS):
            ending = self.attempt()
            if self.problems:
                return
            if ending is not None and self.redos_left:
                self.plan = [self.redo]
            elif ending is not None:
                self.counts.update(
                    resumes=resumes, answers=len(self.answered), steps=len(self.steps)
                )
                self.counts.update(messages=len(self.post.sent), races=len(self.post.races))
                self.judge(ending)
                return
        self.problems.append("it never ends")

    def plan_stop(self):
        self.saver.recover()
        if gap := next(self.gaps, None):
            self.saver.stop_at(gap, takes_effect=self.rng.random() < 0.5)

    def attempt(self):
        """How the run ended, or None if it has not."""
        watch.set(watched := Watch(self, self.held))
        ending, reported_stop = None, False
        try:
            ending = self.advance()
        except StorageError:
            reported_stop = True
        except Outage as outage:
            self.mended.add(outage.args[0])
        except Boom as error:
            ending = "failed", error.args[0]
        except Exception as error:
            self.problems.append(f"it raised {error!r}")
        self.held = self.saver.holdings(self.thread.id)
        if reported_stop != self.saver.has_stopped:
            self.problems.append("a failed commit and a StorageError did not come together")
        is_promised = self.durability == "sync" or not reported_stop
        if is_promised and watched.seen - self.held.ended:
            self.problems.append("a scope saw an ending that was not committed")
        if reported_stop:
            self.counts["stops"] += 1
            self.plan_stop()
        return ending

    def advance(self):
        """Let the planned things happen, and continue. A stopped reply is sent again."""
        outcome = None
        while self.plan:
            outcome = self.plan[-1]()
            self.plan.pop()
        outcome = outcome or self.call("run")
        if outcome.status == "done":
            return "done", outcome.value
        if any(question.id in self.answered for question in outcome.interrupts):
            self.problems.append("an answered question was asked again")
        self.make_plan(outcome)
        return None

    def make_plan(self, outcome):
        """Some of the waits get their replies, while time passes and nothing runs."""
        rng, waits = self.rng, self.saver.open_waits(self.thread.id)
        self.post.note_timers(waits)
        by_id = {wait.id: wait for wait in waits}
        events = [partial(self.reply, q, by_id[q.id]) for q in outcome.interrupts if q.value[2]]
        for topic in sorted({wait.key for wait in waits if wait.kind == "receive"}):
            listeners = [wait for wait in waits if wait.key == topic]
            if self.saver.waiting_messages(self.thread.id, topic):
                self.problems.append("it waits for a message that is there")
            for _ in range(rng.choice([1, 1, 2])):
                events.append(partial(self.send, f"message {next(self.numbers)}", listeners))
        has_timer = any(wait.deadline is not None for wait in waits)
        if outcome.status not in ("paused", "sleeping") or not (events or has_timer):
            self.problems.append(f"it is stuck at {outcome!r}")
            return
        fewest = 0 if has_timer else 1
        for event in rng.sample(events, rng.randint(fewest, len(events))):
            self.plan += [event, partial(self.clock.advance, TICK * rng.randint(1, 2))]
        if has_timer and (not self.plan or rng.random() < 0.7):
            self.plan.insert(0, partial(self.clock.advance, TICK * rng.randint(2, 8)))
        if self.redos_left and rng.random() < 0.3:
            self.plan.insert(0, self.redo)

    def reply(self, question, wait):
        label, x, _ = question.value
        value = f"answer {question.id}" if label is None else mix("answer", label, x)
        self.post.note(wait, self.clock.now().timestamp())
        is_last = len(self.plan) == 1
        try:
            outcome = self.call("resume" if is_last else "answer", value, to=question)
        except (Boom, Outage):
            self.plan.clear()
            raise
        finally:
            if not self.saver.has_stopped:
                self.answered.add(question.id)
        return outcome if is_last else None

    def send(self, message, listeners):
        self.call("send", listeners[0].key, message, id=message)
        self.post.sent.add(message)
        if len(listeners) == 1:  # Otherwise it is open which of them gets it.
            self.post.sent_for[message] = self.post.steps_of(listeners)
            self.post.note(listeners[0], self.clock.now().timestamp())
        else:
            self.post.unsure.update(self.post.steps_of(listeners))

    def redo(self):
        self.problems += self.post.check_races()
        self.post.unsure.update(self.post.came)
        self.post.came.clear()
        self.redos_left -= 1
        self.counts["redos"] += 1
        self.plan[-1] = lambda: None  # If it is stopped, the step may or may not be there still.
        self.call("redo", self.rng.choice(self.thread.steps()))
        watch.get().held = self.saver.holdings(self.thread.id)

    def call(self, method, *args, **kwargs):
        if self.host == "blocking":
            return getattr(self.thread, method)(*args, **kwargs)

        async def main():
            return await getattr(self.thread, f"a{method}")(*args, **kwargs)

        return asyncio.run(main()) if self.host == "asyncio" else trio.run(main)

    def judge(self, ending):
        reference = Reference(self.program)
        if ending != reference.ending:
            self.problems.append(f"the wrong result: {ending}, not {reference.ending}")
        self.problems += self.post.check_races()
        waiting = self.saver.waiting_messages(self.thread.id)
        self.problems += self.post.check_uses(self.held.done, waiting)
        calls = Counter(call for id, call in list(self.steps.items()) if id not in self.held.voided)
        if missing := reference.fewest - calls:
            self.problems.append(f"these calls never ran: {list(missing)}")
        if extra := calls - reference.most:
            self.problems.append(f"these calls ran as steps too often: {list(extra)}")
