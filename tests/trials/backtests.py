"""Backtest generated flows: python -m tests.trials.backtests --flows 1000 [--seed N]

Each flow is run to its end, half of them with stops. Under the same code, a backtest must find no
difference and run no task. Then one task is changed and named, and the changed flow is really run:
the backtest must report the run just if the two real runs differ, or if the task lay in another.
"""

import argparse
import asyncio
import logging
import random
import re
import sys
import warnings
from collections import Counter
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone

import trio

from flowfn._engine.journal import Journal
from flowfn._model import records
from flowfn.evals import abacktest, backtest
from flowfn.testing import FakeClock
from tests.trials.random_flows import programs as p
from tests.trials.random_flows.attempts import Holdings, StoppingSaver, Watch, watch
from tests.trials.random_flows.flows import flow_of
from tests.trials.random_flows.trial import Run, setup_of

_CHANGES_ODD_NUMBERS = p.Choice(p.Series(), p.Loop(1, p.Series(), False))


@dataclass
class Bodies(Watch):
    """Notes the names of the tasks whose bodies run."""

    tasks: set = field(default_factory=set)

    def enter(self, step, what):
        kind, label = what.split()
        call = self.run.program.calls[int(label)] if kind == "call" else None
        if call is None or call.style != "flow":
            self.tasks.add(what if call is None else call.name)


class RealRun(Run):
    """A run whose ending is kept, and not held to the reference."""

    def judge(self, ending):
        self.ending = ending

    def standing(self):
        """Each call whose ending was not cancelled: its label, its record, and the tasks around."""

        async def read(tables):
            run = await tables.current_run(self.thread.id)
            return run.uid, await tables.records(run.id)

        uid, rows = self.saver._saver.read(read, may_block=True).value
        journal = Journal(uid, rows)
        ended = {row.step: row for row in rows if row.kind in (records.DONE, records.FAILED)}
        cancelled = {row.step for row in rows if row.kind == records.CANCELLED}
        scopes = [(records.ROOT, ())]
        for scope, around in scopes:
            for key, entry in journal.scopes.get(scope, {}).items():
                # From the record, as a race's loser may be cancelled before its body has begun.
                if given := re.fullmatch(r"label=(\d+), x=(\d+)", entry.first.args or ""):
                    label, x = map(int, given.groups())
                    is_sure = key in ended and key not in cancelled
                    call = self.program.calls[label]
                    yield call, x, (entry.done if is_sure else None), around
                    if is_sure:
                        scopes.append((key, (*around, call)))

    def values(self):
        return {
            (call.label, x): self.saver._codec.load(done.value, done.step)[0]
            for call, x, done, _ in self.standing()
            if done is not None
        }


def run_really(name, program, seed, clock, *, stops=False):
    _, durability, host = setup_of(seed)
    rng = random.Random(f"{name} {seed}")
    run = RealRun(name, StoppingSaver(), clock, program, durability, host, rng)
    run.complete([rng.randint(1, 6) for _ in range(2 * stops)])
    run.saver.recover()
    return run


def backtested(run, program, rerun):
    """The run's result under that program, and the tasks that ran."""
    flow, before, steps = flow_of(program, run.saver), run.program, dict(run.steps)
    run.program, commits = program, run.saver.commits
    watch.set(bodies := Bodies(run, Holdings()))

    async def main():
        return await abacktest(flow, rerun=rerun)

    if run.host == "blocking":
        report = backtest(flow, rerun=rerun)
    else:
        report = asyncio.run(main()) if run.host == "asyncio" else trio.run(main)
    run.program, run.steps = before, steps
    assert run.saver.commits == commits, "the backtest wrote"
    [result] = report.results
    return result, bodies.tasks


def try_seed(seed, clock, counts):
    program = setup_of(seed)[0]
    old = run_really("old", program, seed, clock, stops=seed % 2)
    if old.problems:
        yield f"the real run went wrong: {old.problems}"
        return
    counts["flows"] += 1
    result, ran = backtested(old, program, [])
    if result.status != "same" or result.first_difference or ran:
        yield f"unchanged code ran {ran or 'no task'} and gave {result}"
    standing = list(old.standing())
    called = sorted({call.label for call, *_ in standing if call.style != "flow"})
    if not called:
        return
    call = program.calls[random.Random(seed).choice(called)]
    edited = replace(call, body=p.Series((call.body, _CHANGES_ODD_NUMBERS)))
    changed = replace(program, calls={**program.calls, call.label: edited})
    new = run_really("new", changed, seed, clock)
    before, after = old.values(), new.values()
    differs = any(before[each] != after[each] for each in before.keys() & after.keys())
    is_affected = differs or old.ending != new.ending
    is_inside = any(
        each.name == call.name and any(o.style != "flow" and o.name != call.name for o in around)
        for each, _, _, around in standing
    )
    result, ran = backtested(old, changed, [call.name])
    counts["changed tasks"] += 1
    if ran - {call.name}:
        yield f"{ran} ran, though only {call.name} was named"
    if is_inside:
        kind, fitting = "in a task that was not named", {"diverged"}
    elif is_affected:
        kind, fitting = "affected", {"changed", "diverged", "failed"}
    elif any(label == call.label for label, _ in before.keys() - after.keys()):
        kind, fitting = "not comparable, as a race went another way", {result.status}
    else:
        kind, fitting = "not affected", {"same"}
    counts[kind] += 1
    if result.status not in fitting:
        yield f"call {call.label} is {kind}, but the backtest gave {result}"
    if (
        result.status == "changed"
        and result.error is None
        and ("done", result.output) != new.ending
    ):
        yield f"the changed flow really ends with {new.ending}, but the backtest gave {result}"


def backtests(flows, seed=0, on_failure=lambda seed, problems: None):
    """The counts, and what went wrong by seed."""
    counts, failures = Counter(), {}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*two branches make this same call")
        for each in range(seed, seed + flows):
            with FakeClock(datetime(2030, 1, 1, tzinfo=timezone.utc)) as clock:
                if problems := list(try_seed(each, clock, counts)):
                    failures[each] = problems
                    on_failure(each, problems)
    return counts, failures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Backtest generated flows.")
    parser.add_argument("--flows", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0, help="the first flow's seed")
    options = parser.parse_args()
    logging.getLogger("flowfn").setLevel(logging.ERROR)  # The programs leave failures unread.
    counts, failures = backtests(
        options.flows,
        options.seed,
        lambda seed, found: print(f"--seed {seed}: {found}", flush=True),
    )
    print(", ".join(f"{n:,} {name}" for name, n in [*counts.items(), ("failures", len(failures))]))
    sys.exit(bool(failures))
