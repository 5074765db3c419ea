import anyio

from flowfn import interrupt, task

PATIENCE = 10


class Crash(BaseException):
    """Ends an attempt as Ctrl-C does: the step in flight gets no result."""


@task
def ask(question):
    return interrupt(question, key=question)


@task
async def aask(question):
    return interrupt(question, key=question)


def questions(outcome):
    assert outcome.status == "paused"
    return sorted(each.value for each in outcome.interrupts)


def by_key(interrupts):
    return {each.key: each for each in interrupts}


def statuses(thread):
    return [(step.name.rpartition(".")[2], step.status) for step in thread.steps()]


async def together(*branches):
    """Like `asyncio.gather` over async functions, but in a task group and on either loop."""
    results = [None] * len(branches)

    async def keep(place, branch):
        results[place] = await branch()

    async with anyio.create_task_group() as group:
        for place, branch in enumerate(branches):
            group.start_soon(keep, place, branch)
    return results


class Turns:
    """Lets async tasks end in a given order, when each result has been `seen` by the flow."""

    def __init__(self, order):
        self._left = list(order)

    async def wait_for(self, name):
        while self._left[0] != name:
            await anyio.lowlevel.checkpoint()

    def seen(self, name):
        if name in self._left:
            self._left.remove(name)
