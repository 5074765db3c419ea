"""The pages of a run's steps say what its whole history says."""

import asyncio
from contextlib import suppress

import pytest

from flowfn import RetryPolicy, entrypoint, interrupt, task
from flowfn._runs import timeline

broken = set()


@task
def leaf(n):
    if n in broken:
        raise ValueError(f"no {n}")
    return interrupt(f"{n}?") if n == 14 else n


@task
def branch(n):
    with suppress(ValueError):
        return leaf(n).result()
    return None


@task
def trunk(n):
    return branch.map(range(n, n + 5))


def tree():
    return [trunk(n).result() for n in (0, 5, 10)]


@pytest.fixture(autouse=True)
def nothing_is_broken():
    broken.clear()


def look(saver, question):
    async def transaction(tables):
        return await question(await timeline.read(tables, await tables.current_run("t")))

    return saver._saver.read(transaction, may_block=True).result()


def walk(saver, *, backwards, only=None):
    found, place = [], {"before": timeline.END} if backwards else {}
    while None not in place.values():
        page = look(saver, lambda steps, place=place: steps.page(limit=3, only=only, **place))
        own = [step.info for step in page.steps if not step.is_context]
        assert len(own) <= 3
        assert {each.parent_id for each in own} <= {None, *(s.info.id for s in page.steps)}
        found = own + found if backwards else found + own
        place = {"before": page.before} if backwards else {"after": page.after}
    return found


def check(saver, thread):
    async def count(steps):
        return steps.count

    whole = thread.steps()
    assert look(saver, count) == len(whole)
    for backwards in (False, True):
        assert walk(saver, backwards=backwards) == whole
        failed = walk(saver, backwards=backwards, only="failed")
        assert sorted(failed, key=whole.index) == [s for s in whole if s.status == "failed"]
    return whole


@pytest.mark.parametrize("durability", ["sync", "exit"])
def test_pages_follow_failures_waits_and_redos(saver, durability):
    thread = entrypoint(tree, checkpointer=saver).thread("t", durability=durability)
    broken.update({1, 2, 3, 4, 7})
    thread.run()
    whole = check(saver, thread)
    assert sum(step.status == "waiting" for step in whole) == 4
    assert [step.name for step in walk(saver, backwards=False, only="waiting")] == ["interrupt"]
    broken.difference_update({1, 2})
    for step in (whole[1], whole[0]):
        thread.redo(step)
        check(saver, thread)
        thread.resume()
        assert sum(step.status == "failed" for step in check(saver, thread)) >= 3


def test_a_failure_counts_until_its_step_has_done_better(saver):
    @task(retry_policy=RetryPolicy(max_attempts=2, initial_interval=0, retry_on=ValueError))
    async def stubborn(n):
        return leaf.fn(n)

    @entrypoint(checkpointer=saver)
    async def flow():
        return await stubborn(0), await stubborn(1)

    thread = flow.thread("t")
    broken.add(1)
    with pytest.raises(ValueError, match="no 1"):
        asyncio.run(thread.arun())
    assert [step.status for step in check(saver, thread)] == ["done", "failed"]
    broken.clear()
    asyncio.run(thread.aresume())
    assert [step.status for step in check(saver, thread)] == ["done", "done"]
    tries = look(saver, lambda steps: steps.page()).steps[1].failed_tries
    assert [each.preview for each in tries] == ["ValueError: no 1"] * 2
