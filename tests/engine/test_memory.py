"""What a process holds once its steps and its runs have returned."""

import gc
import tracemalloc
import weakref

import pytest

from flowfn import entrypoint, interrupt, task
from flowfn._concurrency import background
from tests.trials.processes import open_saver

MB = 10**6


class Payload:
    def __call__(self):
        return False


@pytest.mark.parametrize("pauses", [False, True])
@pytest.mark.slow
def test_a_run_that_has_returned_keeps_none_of_its_values(saver, pauses):
    @task
    def weigh():
        return 1

    @entrypoint(checkpointer=saver)
    def job(payload):
        weight = sum(weigh().result() for _ in range(200))  # Background threads work meanwhile.
        return interrupt(weight) if pauses else weight

    for number in range(10):
        left = weakref.ref(payload := Payload())
        assert job.thread(str(number)).run(payload).status == ("paused" if pauses else "done")
        del payload
        gc.collect()
        assert left() is None


@task
def make(number):
    return bytes([number]) * MB


@task
def measure(data):
    return len(data)


@task(changes="data")
def mark(data, number):
    data[number] = 1


LARGE_STEPS = {
    "results": lambda number, buffer: make(number),
    "arguments": lambda number, buffer: measure([bytearray([number]) * MB]),
    "changes": lambda number, buffer: mark(buffer, number),
}


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
@pytest.mark.parametrize("large", LARGE_STEPS)
def test_a_finished_steps_values_are_freed_without_a_collection(kind, large, request, tmp_path):
    """The collector counts objects and not bytes, so it would let large values pile up."""

    def job(steps):
        buffer = bytearray(MB)
        for number in range(steps):
            LARGE_STEPS[large](number, buffer).result()
        return tracemalloc.get_traced_memory()[0]

    place = request.getfixturevalue("postgres_url") if kind == "postgres" else tmp_path / "runs.db"
    with open_saver(place) as saver:
        flow = entrypoint(job, checkpointer=saver)
        flow.thread("imports").run(1)
        gc.disable()
        tracemalloc.start()
        try:
            held = flow.thread("t").run(30).value
        finally:
            tracemalloc.stop()
            gc.enable()
    assert held < 10 * MB


@pytest.mark.parametrize("in_time", [True, False])
@pytest.mark.parametrize("give", [background.offer, lambda job: background.after(3600, job)])
def test_the_pool_drops_the_jobs_that_it_will_never_run(give, in_time):
    job = Payload()
    left = weakref.ref(job)
    background.hold()
    if in_time:
        give(job)
    background.release()
    if not in_time:
        give(job)
    del job
    assert left() is None
