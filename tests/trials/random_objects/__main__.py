"""Pass generated values through flows that pause, and resume them under another hash seed.

A change to any part that counts must give a mismatch or a doubt, and no change must give neither.
"""

import argparse
import json
import logging
import os
import random
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from contextlib import closing
from pathlib import Path

from flowfn import (
    CachePolicy,
    FlowWarning,
    InMemoryCache,
    ReplayMismatch,
    SqliteSaver,
    entrypoint,
    interrupt,
    task,
)
from tests.trials.random_objects import values

ALARM = {"doubt", "mismatch"}
QUIET = {"quiet"}


class Case:
    """One attempt at one scenario."""

    def __init__(self, seed, folder, *, is_replay, differs):
        self.plan = values.plan(seed)
        self.is_changed = is_replay and differs
        self.place = random.Random(seed).choice(values.editable(self.plan) or [None])
        self.seed, self.folder, self.is_replay = seed, folder, is_replay
        self.built = None
        self.ran = 0

    def value(self, *, may_differ=True):
        is_other = self.is_changed and may_differ
        plan = values.changed(self.plan, self.seed)[0] if is_other else self.plan
        self.built = values.Built(plan, self.folder, backwards=self.is_replay)
        return self.built.value

    def close(self):
        if self.built:
            self.built.close()


@task(ignore=["case"])
def use(case, value):
    case.ran += 1
    if case.built:
        case.built.use_handles()


@task(ignore=["case"])
def edit(case, value):
    case.built.edit(case.place, 7)


@task(ignore=["case"])
def make(case):
    return case.value()


def passed(case):
    value = case.value()
    use(case, value).result()
    use(case, [value]).result()


def asked(case):
    interrupt(case.value())


def returned(case):
    use(case, make(case).result()).result()


def edited_by_the_flow(case):
    value = case.value(may_differ=False)
    use(case, value).result()
    case.built.edit(case.place, 8 if case.is_changed else 7)
    use(case, value).result()


def edited_by_a_task(case):
    edit(case, case.value()).result()


# The body, whether it differs in replay, and what its first attempt and its replay may give.
SCENARIOS = [
    (passed, False, QUIET, QUIET),
    (passed, True, QUIET, ALARM),
    (asked, False, QUIET, QUIET),
    (asked, True, QUIET, {"mismatch"}),
    (returned, False, QUIET, QUIET),
    (edited_by_the_flow, False, QUIET, QUIET),
    (edited_by_the_flow, True, QUIET, ALARM),
    (edited_by_a_task, False, {"doubt"}, None),
]


def applies(body, case):
    if body in (asked, returned):
        return not any(node.kind in values.UNSTORABLE for node in case.plan.nodes())
    return body is passed or case.place is not None


def attempt(saver, body, case, thread_id):
    """How it ended, and what flowfn said."""

    @entrypoint(checkpointer=saver, name="trial")
    def flow():
        body(case)
        if body is not asked:
            interrupt("Go on?")

    thread = flow.thread(thread_id)
    with warnings.catch_warnings(record=True) as caught, closing(case):
        warnings.simplefilter("always", FlowWarning)
        try:
            outcome = thread.resume(True) if case.is_replay else thread.run()
        except ReplayMismatch as error:
            return "mismatch", str(error)
        except Exception as error:
            return "error", repr(error)
    if outcome.status != ("done" if case.is_replay else "paused") or (case.is_replay and case.ran):
        return "not replayed", outcome.status
    doubts = [str(each.message) for each in caught if each.category is FlowWarning]
    return ("doubt", doubts[0]) if doubts else ("quiet", "")


def cached(seed, folder):
    """What the cache does with the same value, and with a changed one."""
    plan, cache = values.plan(seed), InMemoryCache()
    other = values.changed(plan, seed)[0]
    answer = task(cache_policy=CachePolicy(), ignore=["label"])(lambda value, label: label)

    def call(each, label):
        with closing(values.Built(each, folder)) as built:
            return entrypoint(cache=cache)(lambda: answer(built.value, label).result())()

    is_readable = not any(node.kind in values.UNREADABLE for node in plan.nodes())
    call(plan, "first")
    for name, each, hits in ("cached", plan, is_readable), ("cached, changed", other, False):
        is_hit = call(each, name) != name
        yield seed, name, "hit" if is_hit else "miss", is_hit == hits, ""


def attempts(seeds, folder, *, is_replay):
    with SqliteSaver(folder / "runs.db", fsync=False) as saver:
        for seed in seeds:
            for number, (body, differs, *allowed) in enumerate(SCENARIOS):
                case = Case(seed, folder, is_replay=is_replay, differs=differs)
                if (right := allowed[is_replay]) and applies(body, case):
                    ending, said = attempt(saver, body, case, f"{seed} {number}")
                    name = body.__name__.replace("_", " ") + ", changed" * differs
                    yield seed, name + ", resumed" * is_replay, ending, ending in right, said
            if is_replay:
                yield from cached(seed, folder)


def in_two_processes(first, count, folder):
    for hash_seed, phase in enumerate(["record", "replay"], start=1):
        options = f"--first={first}", f"--values={count}", f"--{phase}={folder}"
        lines = subprocess.check_output(
            [sys.executable, "-m", __package__, *options],
            cwd=Path(__file__).parents[3],
            env={**os.environ, "PYTHONHASHSEED": str(first + hash_seed)},
        )
        yield from map(json.loads, lines.splitlines())


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--values", type=int, default=5000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--record", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--replay", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    if folder := options.record or options.replay:
        logging.disable(logging.WARNING)  # The cache says which calls it cannot read.
        seeds = range(options.first, options.first + options.values)
        for found in attempts(seeds, folder, is_replay=bool(options.replay)):
            print(json.dumps(found))
        return False
    counts, wrong = Counter(), 0
    with tempfile.TemporaryDirectory() as folder:
        for seed, name, ending, is_right, said in in_two_processes(
            options.first, options.values, folder
        ):
            counts[name, ending] += 1
            if not is_right:
                wrong += 1
                plan = values.plan(seed)
                place = random.Random(seed).choice(values.editable(plan) or [None])
                what = f"{place!r:.30}" if "edited" in name else values.changed(plan, seed)[1]
                print(f"Seed {seed}, {name} ({what}): {ending}. {said:.300}\n  {plan}")
    for (name, ending), count in sorted(counts.items()):
        print(f"{count:6} {name}: {ending}")
    print(f"{wrong} of {counts.total()} attempts on {options.values} values ended wrongly.")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
