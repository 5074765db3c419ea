"""Call a method of an object that holds much data, and compare that with a plain function."""

import argparse
import time
from statistics import median

from benchmarks.__main__ import positive
from benchmarks.measuring import check
from flowfn import InMemorySaver, entrypoint, task


@task(inline=True)
def plain(n):
    return n + 1


class Holder:
    def __init__(self, data):
        self.data, self.name = data, "holder"

    @task(inline=True)
    def step(self, n):
        return n + 1


def make_array(size):
    import numpy

    return numpy.ones(size // 8)


HOLDINGS = {
    "an array": make_array,
    "bytes": bytes,
    "a list of rows": lambda size: [{"id": n, "text": f"{n:0750}"} for n in range(size // 1000)],
}


def milliseconds(step, calls):
    """Of the first call, which reads the whole object, and the mean of the later ones."""

    def body():
        start = time.perf_counter()
        step(-1)
        second = time.perf_counter()
        check([step(n) for n in range(calls)], list(range(1, calls + 1)))
        return 1000 * (second - start), 1000 * (time.perf_counter() - second) / calls

    with InMemorySaver() as saver:
        return entrypoint(body, checkpointer=saver)()


def report(megabytes, calls, rounds):
    for name, make in HOLDINGS.items():
        step = Holder(make(megabytes * 10**6)).step
        samples = [
            (*milliseconds(step, calls), milliseconds(plain, calls)[1]) for _ in range(rounds)
        ]
        first, later, floor = map(median, zip(*samples, strict=True))
        print(
            f"{megabytes} MB as {name}: the first call {first:.0f} ms, then {later:.2f} ms a call, "
            f"which is {later / floor:.1f} times a plain function's."
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.objects", description=__doc__)
    parser.add_argument("--megabytes", type=positive, default=100, help="what `self` holds")
    parser.add_argument("--calls", type=positive, default=1000, help="calls in a run")
    parser.add_argument("--rounds", type=positive, default=3, help="samples for each median")
    report(**vars(parser.parse_args()))
