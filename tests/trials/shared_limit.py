"""Runs on several workers share a limit, and the service that they call sees it kept."""

import asyncio
import logging
import select
import socket
import threading
import time
from collections import defaultdict
from contextlib import ExitStack, suppress
from functools import partial

from flowfn import Limit, Worker, entrypoint, task
from flowfn._limits import steps
from tests.trials.killed_workers import kill_until_done
from tests.trials.processes import PATIENCE, Child, Log, Tally, main, new_id, open_saver, wait_until

CONCURRENCY, RATE = 5, 20
CALL_SECONDS = 0.15  # Long enough that both numbers hold the calls back.
UNFINISHED = ["queued", "running", "crashed"]


class Service:
    """Notes when each customer's calls arrive, and how many of them are ever open at once."""

    def __init__(self):
        self.arrivals, self.peaks = defaultdict(list), defaultdict(int)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._calls = {}  # The customer of each, and when it is answered.
        self._thread, self._is_over = threading.Thread(target=self._serve), False

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._is_over = True
        self._thread.join()
        for each in (self._listener, *self._calls):
            each.close()

    def _serve(self):
        while not self._is_over:
            if select.select([self._listener], [], [], 0.002)[0]:
                self._accept()
            for call, (_, end) in list(self._calls.items()):
                if time.monotonic() >= end:
                    with suppress(OSError):
                        call.sendall(b"ok")
                    self._close(call)

    def _accept(self):
        call, _ = self._listener.accept()
        if not (customer := call.recv(100).decode()):
            return call.close()
        self.arrivals[customer].append(now := time.monotonic())
        for hung_up in select.select(list(self._calls), [], [], 0)[0]:  # Its worker was killed.
            self._close(hung_up)
        self._calls[call] = customer, now + CALL_SECONDS
        count = sum(whose == customer for whose, _ in self._calls.values())
        self.peaks[customer] = max(self.peaks[customer], count)
        return None

    def _close(self, call):
        del self._calls[call]
        call.close()


def open_flows(checkpointer, per):
    key = lambda customer: customer  # noqa: E731
    limit = Limit("service", concurrency=CONCURRENCY, rate=RATE, per=per, key=key)

    @task(limit=limit)
    def call(port, customer):
        with socket.socket() as link:
            link.connect(("127.0.0.1", port))
            link.sendall(customer.encode())
            return link.recv(100)

    @task(limit=limit)
    async def call_async(port, customer):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        try:
            writer.write(customer.encode())
            return await reader.read(100)
        finally:
            writer.close()

    def order(log, port, customer):
        reply = call(port, customer).result()
        log.add("called")
        return reply

    async def order_async(log, port, customer):
        reply = await call_async(port, customer)
        log.add("called")
        return reply

    saver = open_saver(checkpointer)
    return [entrypoint(checkpointer=saver)(body) for body in (order, order_async)]


def serve(parent, checkpointer, per, checks_speed):
    if not checks_speed:  # On a busy machine, a call may take any time to arrive.
        steps._TIME_TO_ARRIVE = PATIENCE / per
    logging.getLogger("flowfn").setLevel(logging.ERROR)  # Each recovery is a warning.
    worker = Worker(*open_flows(checkpointer, per), max_crashes=1000)
    parent.send("ready")
    worker.run()


class Orders:
    """One customer's runs."""

    def __init__(self, flows, log, service, count):
        self.customer, self._flows, self._service = new_id(), flows, service
        self._labels = {"trial": self.customer}
        ids = (f"{self.customer}-{n}" for n in range(count))
        self._threads = [flows[n % 2].thread(id, labels=self._labels) for n, id in enumerate(ids)]
        self.began = time.monotonic()
        for thread in self._threads:
            thread.enqueue(log, service.port, self.customer)

    @property
    def arrivals(self):
        return self._service.arrivals[self.customer]

    def are_done(self):
        found = (
            each.threads(status=UNFINISHED, labels=self._labels, limit=1) for each in self._flows
        )
        return not any(found)

    def check(self, tally, name, per):
        times, peak = self.arrivals, self._service.peaks[self.customer]
        closest = min(late - early for early, late in zip(times, times[RATE:], strict=False))
        tally[f"at once {name}"] = peak
        tally[f"ms for the closest {RATE + 1} calls {name}"] = round(1000 * closest)
        assert peak <= CONCURRENCY, f"{peak} calls were open at once"
        assert closest >= per, f"{RATE + 1} calls came within {closest:.3f} s"
        assert {thread.outcome().value for thread in self._threads} == {b"ok"}


def run_calmly(tally, checkpointer, enqueue, runs, workers, per, checks_speed):
    with ExitStack() as stack:
        start = partial(Child, serve, checkpointer, per, checks_speed)
        for child in [stack.enter_context(start()) for _ in range(workers)]:
            child.receive()
        busy, others = enqueue(runs), []
        while len(busy.arrivals) < runs and len(others) < runs * per:
            others.append(enqueue(1))
            time.sleep(0.5)
        for orders in (busy, *others):
            wait_until(orders.are_done, "all runs are done")
    busy.check(tally, "without kills", per)
    times = busy.arrivals
    used = (runs - RATE) / RATE * per / (times[-1] - times[RATE - 1])
    delay = max(each.arrivals[0] - each.began for each in others)
    tally["% of the allowance used"] = int(100 * used)
    tally["ms at most for another key"] = round(1000 * delay)
    assert len(times) == runs
    assert not checks_speed or (used >= 0.85 and delay < 1), "it was too slow"


def shared_limit(
    checkpointer, folder, *, runs=200, workers=4, per=1, kill_every_ms=1000, checks_speed=1
):
    tally, log = Tally(), Log(folder)
    with Service() as service:
        enqueue = partial(Orders, open_flows(checkpointer, per), log, service)
        with tally.case("without kills"):
            run_calmly(tally, checkpointer, enqueue, runs, workers, per, checks_speed)
        with tally.case("with kills"):
            orders, seconds = enqueue(runs), kill_every_ms / 1000
            work = partial(serve, per=per, checks_speed=checks_speed)
            kill_until_done(tally, checkpointer, log, orders.are_done, workers, seconds, work)
            orders.check(tally, "with kills", per)
    return tally


if __name__ == "__main__":
    main(shared_limit)
