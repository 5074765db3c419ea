"""Many processes share one new database. All of their runs finish, and none sees a lock."""

import asyncio
from contextlib import ExitStack

from flowfn import entrypoint, interrupt, task
from tests.trials.processes import Child, Tally, main, new_id, open_saver


@task
def double(number):
    return 2 * number


def add_up(number):
    futures = [double(number), double(number + 1)]
    return sum(future.result() for future in futures) + interrupt("How much more?")


async def add_up_async(number):
    return sum(await asyncio.gather(double(number), double(number + 1))) + interrupt("How much?")


def user(parent, checkpointer, labels, runs, is_async):
    flow = entrypoint(checkpointer=checkpointer)(add_up_async if is_async else add_up)

    async def finish(thread, number):
        await thread.arun(number)
        await thread.asteps()
        return await thread.aresume(1)

    parent.send("ready")
    parent.recv()
    for number in range(runs):
        thread = flow.thread(new_id(), labels=labels)
        try:
            if is_async:
                outcome = asyncio.run(finish(thread, number))
            else:
                thread.run(number)
                thread.steps()
                outcome = thread.resume(1)
            parent.send(None if outcome.value == 4 * number + 3 else f"wrong: {outcome}")
        except Exception as error:
            parent.send(repr(error))


def shared_file(checkpointer, folder, *, processes=8, runs=200):
    tally, labels = Tally(), {"trial": new_id()}
    with ExitStack() as stack:
        users = [
            stack.enter_context(Child(user, checkpointer, labels, runs, number % 2))
            for number in range(processes)
        ]
        assert {child.receive() for child in users} == {"ready"}
        for child in users:
            child.send("go")
        problems = [child.receive() for _ in range(runs) for child in users]
    tally.failures += filter(None, problems)
    tally["right results"] = problems.count(None)
    tally["lock errors"] = sum("locked" in failure for failure in tally.failures)
    with tally.case("afterwards"), open_saver(checkpointer) as saver:
        for flow in map(entrypoint(checkpointer=saver), [add_up, add_up_async]):
            done = flow.threads(status="done", labels=labels, limit=processes * runs)
            tally["stored as done"] += len(done)
        assert tally["stored as done"] == processes * runs
    return tally


if __name__ == "__main__":
    main(shared_file)
