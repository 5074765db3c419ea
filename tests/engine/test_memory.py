"""What a process holds once its runs have returned."""

import gc
import weakref

import pytest

from flowfn import entrypoint, interrupt, task
from flowfn._concurrency import background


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
