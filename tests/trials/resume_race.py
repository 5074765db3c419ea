"""Many processes resume one paused thread at once. Exactly one of them may execute it."""

import asyncio
import os
from contextlib import ExitStack

from flowfn import FlowError, entrypoint, interrupt, task
from tests.trials.processes import Child, Log, Tally, main, new_id, open_saver

# Each way in: the answer of the process with this number, its `to=`, and how a loser is refused.
WAYS = {
    "no to=": (lambda number: number, None, {"ThreadBusy", "ThreadConflict"}),
    "to= with one answer": (lambda number: 7, "ship", set()),
    "to= with rival answers": (lambda number: number, "ship", {"InterruptClosed"}),
}


def open_thread(saver, thread_id, log):
    @task
    def ship(answer):
        log.add("shipped", answer)
        return answer

    @entrypoint(checkpointer=saver)
    def order():
        log.add("executor", os.getpid())
        return ship(interrupt("Ship it?", key="ship")).result()

    return order.thread(thread_id)


def racer(parent, checkpointer, number):
    saver = open_saver(checkpointer)
    while True:
        thread_id, log, answer, to = parent.recv()
        thread = open_thread(saver, thread_id, log)
        parent.send(thread.outcome().status)
        parent.recv()
        try:
            if number % 2:
                parent.send(asyncio.run(thread.aresume(answer, to=to)).value)
            else:
                parent.send(thread.resume(answer, to=to).value)
        except FlowError as error:
            parent.send(type(error).__name__)


def race_once(saver, folder, racers, way, tally):
    answer_of, to, refusals = WAYS[way]
    thread_id, log = new_id(), Log(folder)
    open_thread(saver, thread_id, Log(folder)).run()
    for number, child in enumerate(racers):
        child.send((thread_id, log, answer_of(number), to))
    assert {child.receive() for child in racers} == {"paused"}
    for child in racers:
        child.send("go")
    replies = {child.pid: child.receive() for child in racers}
    tally["races"] += 1
    tally["executions"] += len(log.after("executor"))
    tally.update(reply for reply in replies.values() if isinstance(reply, str))

    assert len(log.after("executor")) == 1, log.lines()
    winner = int(log.after("executor")[0])
    answer = answer_of(list(replies).index(winner))
    assert log.after("shipped") == [str(answer)], log.lines()
    assert replies.pop(winner) == open_thread(saver, thread_id, log).outcome().value == answer
    assert set(replies.values()) <= (refusals or {answer}), replies


def resume_race(checkpointer, folder, *, processes=8, rounds=50):
    tally = Tally()
    with ExitStack() as stack:
        saver = stack.enter_context(open_saver(checkpointer))
        racers = [stack.enter_context(Child(racer, checkpointer, n)) for n in range(processes)]
        for way in WAYS:
            for number in range(rounds):
                with tally.case(f"{way}, round {number}"):
                    race_once(saver, folder, racers, way, tally)
    return tally


if __name__ == "__main__":
    main(resume_race)
