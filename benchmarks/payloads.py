"""Chains whose tasks take or return real values, each different and made beforehand."""

import random
from functools import partial

from benchmarks.measuring import WITH_DBOS, check, per_task, timed_run


def words(seed, length):
    return random.Random(seed).randbytes(length // 2).hex()


def make_dict(seed):
    return {
        f"item-{key}": {"id": key, "price": key / 7, "note": words(f"{seed} {key}", 60)}
        for key in range(100)
    }


def make_array(seed):
    import numpy

    return numpy.random.default_rng(seed).random(1_250_000)


def make_frame(seed):
    import numpy
    import pandas

    generator = numpy.random.default_rng(seed)
    ids = generator.integers(10**9, size=10_000)
    names = [f"customer-{number}" for number in ids]
    return pandas.DataFrame({"id": ids, "price": generator.random(len(ids)), "name": names})


def are_equal(got, expected):
    if isinstance(expected, dict):
        return got == expected
    return got.shape == expected.shape and bool((got == expected).all(axis=None))


def as_argument(make, engine, size, path):
    values = [make(seed) for seed in range(size)]

    @engine.task
    def count(value):
        return len(value)

    def body(size):
        return [count(value).result() for value in values[:size]]

    return timed_run(engine, path, body, size, [len(value) for value in values])


def as_result(make, engine, size, path):
    values, results = [make(seed) for seed in range(size + 1)], []

    @engine.task
    def fetch(place):
        return values[place]

    def body(size):
        first = len(results)  # The opening run has a value of its own.
        results.extend(fetch(first + place).result() for place in range(size))
        return size

    ms = timed_run(engine, path, body, size, size)
    check(list(map(are_equal, results, values)), [True] * len(values))
    return ms


def growing_list(engine, size, path):
    lines = [words(seed, 200) for seed in range(size)]

    @engine.task
    def next_line(history):
        return lines[len(history)]

    def body(size):
        history = []
        for _ in range(size):
            history.append(next_line(history).result())
        return history == lines[:size]

    return timed_run(engine, path, body, size, True)


OPTIONS = {"engines": WITH_DBOS, "once": True}
PAYLOADS = {
    f"{name}-{role}": per_task(
        f"{title} as the {role}, SQLite", partial(measure, make), scale=scale, **OPTIONS
    )
    for name, title, make, scale in [
        ("dict", "A 10 KB dict", make_dict, 0.2),
        ("array", "A 10 MB array", make_array, 0.005),
        ("frame", "A data frame of 10,000 rows", make_frame, 0.02),
    ]
    for role, measure in [("argument", as_argument), ("result", as_result)]
}
PAYLOADS["growing-list"] = per_task(
    "A list that grows to {size:,} as the argument, SQLite", growing_list, **OPTIONS
)
