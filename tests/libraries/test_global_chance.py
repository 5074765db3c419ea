"""Replay moves a seeded global generator past what a finished task drew."""

import random
import threading

import numpy as np
import pytest

from flowfn import InMemorySaver, entrypoint, interrupt, task


class Model:
    pass


@pytest.fixture(
    params=[(random, lambda: random.gauss(0, 1)), (np.random, np.random.randn)],
    ids=["std", "numpy"],
)
def chance(request):
    module, draw = request.param
    yield module.seed, draw
    module.seed()


def flow_of(seed, draw, count):
    @task(inline=True)
    def epoch(model):
        return [draw() for _ in range(count)]

    @entrypoint(checkpointer=InMemorySaver())
    def train():
        seed()
        model = Model()
        drawn = epoch(model) + epoch(model)
        interrupt("Go on?")
        return [*drawn, *epoch(model), draw()]

    return train.thread("t")


@pytest.mark.parametrize("count", [1, 1001])
def test_a_resumed_flow_draws_what_an_undisturbed_one_does(chance, count):
    seed, draw = chance
    thread = flow_of(lambda: seed(1), draw, count)
    thread.run()
    drawn = thread.resume(True).value
    seed(1)
    assert drawn == [draw() for _ in range(3 * count + 1)]


def test_a_generator_that_stands_elsewhere_is_left_alone(chance):
    seed, draw = chance
    seeds = iter([1, 2])
    thread = flow_of(lambda: seed(next(seeds)), draw, 1)
    thread.run()
    drawn = thread.resume(True).value
    seed(2)
    assert drawn[2:] == [draw(), draw()]


def test_what_the_body_draws_while_a_task_runs_is_not_the_tasks(chance):
    seed, draw = chance
    has_drawn, drawn = threading.Event(), []

    @task
    def wait(model):
        assert has_drawn.wait(30)

    @entrypoint(checkpointer=InMemorySaver())
    def flow():
        seed(1)
        pending = wait(Model())
        drawn.append(draw())
        has_drawn.set()
        pending.result()
        interrupt("Go on?")

    flow.thread("t").run()
    flow.thread("t").resume(True)
    assert len(drawn) == 2 and drawn[0] == drawn[1]
