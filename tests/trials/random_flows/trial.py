"""Run each program twice, undisturbed and with stops, and hold both runs to the reference."""

import asyncio
import random
import threading
import warnings
from collections import Counter
from dataclasses import dataclass, field
from unittest import mock

import trio

from flowfn import StorageError
from flowfn._engine import writer
from tests.trials.random_flows.attempts import Holdings, StoppingSaver, Watch, watch
from tests.trials.random_flows.flows import Outage, flow_of
from tests.trials.random_flows.programs import Boom, generate, mix
from tests.trials.random_flows.reference import Reference

MOST_ATTEMPTS = 500
HANG_SECONDS = 60


@dataclass
class Report:
    counts: Counter = field(default_factory=Counter)
    failures: dict = field(default_factory=dict)  # What went wrong, by seed.

    def __str__(self):
        names = ["flows", "stops", "resumes", "answers", "steps"]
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
            if problems := _unless_it_hangs(each, report.counts):
                report.failures[each] = problems
                on_failure(each, problems)
            if len(report.failures) >= most_failures:
                break
    return report


def _unless_it_hangs(seed, counts):
    problems = []

    def work():
        try:
            problems.extend(try_seed(seed, counts))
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


def try_seed(seed, counts):
    setup, saver = setup_of(seed), StoppingSaver()
    counts["flows"] += 1
    calm = Run("calm", saver, *setup, random.Random(f"calm {seed}"))
    calm.complete()
    if calm.problems:
        return [f"undisturbed: {problem}" for problem in calm.problems]
    rng = random.Random(f"stopped {seed}")
    stopped, commits = Run("stopped", saver, *setup, rng), saver.commits
    cuts = sorted(rng.sample(range(1, commits + 1), min(commits, rng.randint(1, 4))))
    stopped.complete(cut - before for before, cut in zip([0, *cuts], cuts, strict=False))
    counts.update(stopped.counts)
    return stopped.problems


class Run:
    """One run of a program, through all of its attempts."""

    def __init__(self, name, saver, program, durability, host, rng):
        self.program, self.durability, self.host, self.rng = program, durability, host, rng
        self.saver = saver
        self.thread = flow_of(program, self.saver).thread(name, durability=durability)
        self.held = Holdings()
        self.problems, self.counts = [], Counter()
        self.steps = {}  # The call of each step that has run, by the step's id.
        self.mended, self.answered = set(), set()
        self.questions = []

    def complete(self, gaps=()):
        """`gaps` has the number of commits from each stop to the next."""
        self.gaps = iter(gaps)
        self.plan_stop()
        for resumes in range(MOST_ATTEMPTS):
            ending = self.attempt()
            if self.problems:
                return
            if ending is not None:
                self.counts.update(
                    resumes=resumes, answers=len(self.answered), steps=len(self.steps)
                )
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
        """Answer some of the open questions, and continue. A stopped answer is sent again."""
        while len(self.questions) > 1:
            self.reply("answer")
        outcome = self.reply("resume") if self.questions else self.call("run")
        if outcome.status == "done":
            return "done", outcome.value
        if any(question.id in self.answered for question in outcome.interrupts):
            self.problems.append("an answered question was asked again")
        askable = [question for question in outcome.interrupts if question.value[2]]
        if outcome.status != "paused" or not askable:
            self.problems.append(f"it is stuck at {outcome!r}")
            return None
        self.questions = self.rng.sample(askable, self.rng.randint(1, len(askable)))
        return None

    def reply(self, method):
        question = self.questions[-1]
        label, x, _ = question.value
        try:
            return self.call(method, mix("answer", label, x), to=question)
        finally:
            if not self.saver.has_stopped:
                self.answered.add(self.questions.pop().id)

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
        calls = Counter(list(self.steps.values()))
        if missing := reference.fewest - calls:
            self.problems.append(f"these calls never ran: {list(missing)}")
        if extra := calls - reference.most:
            self.problems.append(f"these calls ran as steps too often: {list(extra)}")
