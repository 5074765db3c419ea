"""Runs that fail, are declined or are cancelled leave no booking behind, while workers die."""

import logging
import random
import threading
import time
from collections import defaultdict
from contextlib import suppress

from flowfn import InterruptClosed, Worker, current_step, entrypoint, interrupt, rollback, task
from tests.trials.killed_workers import kill_until_done
from tests.trials.processes import Log, Tally, main, new_id, open_saver

THINGS = "flight", "hotel", "car"
FATES = "succeeds", "fails", "is declined", "is cancelled", "is cancelled", "is retried"


class Declined(Exception):
    pass


@task
def book(log, number, thing):
    """The step's id is the booking's, as it would be the vendor's idempotency key."""
    log.add("booked", number, booking := f"{thing}-{current_step().id}")
    time.sleep(0.05)  # So that kills and cancellations find a booking made, but not recorded.
    return booking


@task(retry_policy=3)
def release(log, number, booking):
    if number % 10 == 0 and current_step().attempt == 1:
        raise ConnectionError("the vendor is down")
    log.add("released", number, booking)
    time.sleep(0.05)


@task
def pay(log, number, fate):
    if fate == "fails" or (fate == "is retried" and str(number) not in log.after("retried")):
        raise ValueError("the card was refused")
    time.sleep(0.05)


def trip(log, number, fate):
    with rollback() as undo:
        for thing in THINGS:
            undo(release, log, number, book(log, number, thing).result())
        if not interrupt("Confirm?"):
            raise Declined
        pay(log, number, fate).result()


async def trip_async(log, number, fate):
    async with rollback() as undo:
        for thing in THINGS:
            undo(release, log, number, await book(log, number, thing))
        if not interrupt("Confirm?"):
            raise Declined
        await pay(log, number, fate)


def tell(outcome):
    with open(outcome.labels["log"], "ab", buffering=0) as log:
        log.write(f"told {outcome.thread_id}\n".encode())


def open_flows(checkpointer):
    options = {"checkpointer": open_saver(checkpointer), "on_failure": tell, "quiet_seconds": 0.2}
    return [entrypoint(body, **options) for body in (trip, trip_async)]


def serve(parent, checkpointer):
    logging.getLogger("flowfn").setLevel(logging.CRITICAL)  # Each failure is an error.
    Worker(*open_flows(checkpointer), max_crashes=1000).run()


class Customers:
    """They answer, retry and cancel. A cancellation comes a random time after the first booking."""

    def __init__(self, log, flows, labels, fates):
        self.log, self.flows, self.labels, self.fates = log, flows, labels, fates
        self.random, self.timers, self.found = random.Random(0), {}, []

    def thread(self, number):
        return self.flows[number % 2].thread(f"{self.labels['trial']}-{number}", labels=self.labels)

    def having(self, *statuses):
        listed = (o for f in self.flows for o in f.threads(status=statuses, labels=self.labels))
        return [int(outcome.thread_id.rpartition("-")[2]) for outcome in listed]

    def act(self):
        for number in {int(line.split()[0]) for line in self.log.after("booked")}:
            if self.fates[number] == "is cancelled" and number not in self.timers:
                delay = self.random.expovariate(5)
                self.timers[number] = threading.Timer(delay, self.cancel, [number])
                self.timers[number].start()
        for number in self.having("paused"):
            with suppress(InterruptClosed):  # It was cancelled just now.
                self.thread(number).answer(self.fates[number] != "is declined")
        for number in self.to_retry():
            self.log.add("retried", number)
            self.thread(number).retry()

    def to_retry(self):
        return [number for number in self.having("failed") if self.fates[number] == "is retried"]

    def cancel(self, number):
        self.found.append(self.thread(number).cancel().status)

    def keep_acting(self, stop):
        while not stop.wait(0.1):
            self.act()

    def are_served(self):
        if any(flow.threads(status="queued", labels=self.labels, limit=1) for flow in self.flows):
            return False
        told = set(self.log.after("told"))
        statuses = "queued", "running", "crashed", "paused", "failed"
        for flow in self.flows:
            for outcome in flow.threads(status=statuses, labels=self.labels):
                is_final = self.fates[int(outcome.thread_id.rpartition("-")[2])] != "is retried"
                if not (outcome.status == "failed" and is_final and outcome.thread_id in told):
                    return False
        return True


def bookings(checkpointer, folder, *, runs=500, workers=4, kill_every_ms=1000):
    tally, log, stop = Tally(), Log(folder), threading.Event()
    fates = random.Random(0).choices(FATES, k=runs)
    labels = {"trial": new_id(), "log": str(log.path)}
    customers = Customers(log, open_flows(checkpointer), labels, fates)
    for number, fate in enumerate(fates):
        customers.thread(number).enqueue(log, number, fate)
    acting = threading.Thread(target=customers.keep_acting, args=[stop])
    acting.start()
    with tally.case("working"):
        seconds = kill_every_ms / 1000
        kill_until_done(tally, checkpointer, log, customers.are_served, workers, seconds, serve)
    stop.set()
    for thread in (acting, *customers.timers.values()):
        thread.join()
    held = defaultdict(set)
    for line in log.lines():
        what, number, *booking = line.split()
        if what in ("booked", "released"):
            (set.add if what == "booked" else set.discard)(held[int(number)], *booking)
    tally["bookings"] = len(set(log.after("booked")))
    tally["released"] = len(set(log.after("released")))
    tally["cancelled while executing"] = customers.found.count("running")
    for number, fate in enumerate(fates):
        with tally.case(f"run {number}, which {fate}"):
            outcome = customers.thread(number).outcome()
            expected = {
                "fails": "failed",
                "is declined": "failed",
                "is cancelled": "cancelled done",
            }
            assert outcome.status in expected.get(fate, "done").split(), outcome
            kept = sorted(booking.partition("-")[0] for booking in held[number])
            assert kept == (sorted(THINGS) if outcome.status == "done" else []), (outcome, kept)
            tally[outcome.status] += 1
    return tally


if __name__ == "__main__":
    main(bookings)
