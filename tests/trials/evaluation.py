"""An evaluation that is killed again and again has the report of an undisturbed one.

Only the cases that were in flight at a kill run again, and so it is with a judge that is a task.
"""

import asyncio
import logging
import time
from collections import Counter
from contextlib import closing
from dataclasses import replace

from flowfn import entrypoint, interrupt, task
from flowfn.evals import Case, aevaluate, evaluate, evaluations
from tests.trials.processes import Child, Log, Tally, main, new_id, open_saver, wait_until


def make_cases(count):
    """Of every 50, one fails, one pauses, one has its answer, and one breaks the judge."""
    return [
        Case(n, n * n + n % 3, f"n{n}", {"answers": [1]} if n % 50 == 9 else {})
        for n in range(count)
    ]


def evaluate_all(parent, checkpointer, log, name, cases, concurrency, is_async):
    logging.getLogger("flowfn").setLevel(logging.ERROR)  # Each resumption is a warning.

    @task
    def square(n):
        log.add("square", n)
        time.sleep(0.002)
        if n % 50 == 7:
            raise ValueError(f"no {n}")
        return n * n

    @entrypoint
    def solve(n):
        return square(n).result() + (interrupt("more?") if n % 50 in (8, 9) else 0)

    @task
    def judge(inputs, output, steps):
        log.add("judge", inputs)
        return {"size": output % 10 / (inputs % 50), "steps": len(steps)}

    scorers = {"exact": lambda output, expected: output == expected, "judge": judge}
    options = {"name": name, "concurrency": concurrency, "checkpointer": checkpointer}
    if is_async:
        return asyncio.run(aevaluate(solve, make_cases(cases), scorers, **options))
    return evaluate(solve, make_cases(cases), scorers, **options)


def without_ids(report):
    """Each evaluation has a name and runs of its own."""
    results = [replace(each, thread_id=None, run_id=None) for each in report.results]
    return replace(report, name=None, results=results)


def kill_after(child, log, count):
    wait_until(lambda: len(log.after("square")) >= count, f"{count} cases have begun")
    assert child.kill(), "it had ended before the kill"


def evaluation(checkpointer, folder, *, cases=1000, kills=3, concurrency=8):
    tally = Tally()
    with Child(evaluate_all, checkpointer, Log(folder), new_id(), cases, concurrency, False) as one:
        undisturbed = one.receive()
    log, name, in_flight = Log(folder), new_id(), Counter()
    with closing(open_saver(checkpointer)) as saver:
        for kill in range(1, kills + 2):
            job = checkpointer, log, name, cases, concurrency, kill % 2 == 0
            with Child(evaluate_all, *job) as child:
                if kill > kills:
                    report = child.receive()
                    break
                kill_after(child, log, cases * kill // (kills + 2))
            [stored] = evaluations(saver, name=name)
            ended = {str(result.inputs) for result in stored.report().results}
            running = set(log.after("square")) - ended
            in_flight.update(running)
            tally["kills"] += 1
            with tally.case(f"kill {kill}"):
                assert len(running) <= concurrency, f"{len(running)} cases were in flight"
        [stored] = evaluations(saver, name=name)
        with tally.case("the report"):
            assert without_ids(report) == without_ids(undisturbed), "it differs"
            assert stored.report().to_json() == report.to_json(), "the stored one differs"
            assert len(report.results) == cases
    tally.update(report.counts)
    tally["in flight at a kill"] = in_flight.total()
    for body in ("square", "judge"):
        for n, count in Counter(log.after(body)).items():
            tally[f"{body} calls repeated"] += count - 1
            with tally.case(f"{body}({n})"):
                assert count <= 1 + in_flight[n], f"it ran {count} times"
    return tally


if __name__ == "__main__":
    main(evaluation)
