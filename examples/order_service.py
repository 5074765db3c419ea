"""An order service: take payment exactly once, ship within a carrier's limit, and refund.

    python examples/order_service.py

It needs the extra `encryption`. The shop's tables and its runs share the file shop.db, in the
current folder. Kill it at any moment and start it again, and it comes to the same end. To begin
anew, delete that file.
"""

import hashlib
import logging
import os
import sqlite3
from contextlib import closing
from datetime import timedelta

from flowfn import (
    Limit,
    Outcome,
    SqliteSaver,
    Worker,
    current_transaction,
    entrypoint,
    interrupt,
    rollback,
    task,
)
from flowfn.testing import FakeClock

DB = "shop.db"
# This key protects nothing, as anyone can read it here. Make your own with `flowfn key`.
KEY = os.environ.get("FLOWFN_KEY") or hashlib.sha256(b"an example").hexdigest()
PRICES = {"book": 12, "lamp": 30, "vase": 45, "piano": 4000}
TABLES = """
    CREATE TABLE IF NOT EXISTS orders (id PRIMARY KEY, total);
    CREATE TABLE IF NOT EXISTS payments (order_id, amount);
"""

# The service

saver = SqliteSaver(DB, encrypt=KEY)  # The customers' addresses are stored only in the runs.
carrier = Limit("carrier", concurrency=2, rate=10)  # For all workers together.
refused_by_carrier: set[str] = set()


def say(text: str) -> None:
    print(f"{text}\n", end="", flush=True)  # In one piece, as runs print side by side.


@task(transaction=DB)
def record_payment(order_id: str, amount: int) -> None:
    current_transaction().execute("INSERT INTO payments VALUES (?, ?)", [order_id, amount])
    say(f"  {order_id}: {'paid' if amount > 0 else 'refunded'} {abs(amount)}")


@task(limit=carrier)
def book_parcel(order_id: str, item: str, address: str) -> str:
    """Stands for a call to the carrier, who would get `current_step().id` to spot a repeat."""
    if item in refused_by_carrier:
        raise ConnectionError(f"the carrier takes no {item} today")
    say(f"  {order_id}: sent the {item} to {address}")
    return f"{order_id}/{item}"


@entrypoint(checkpointer=saver)
def shipment(order_id: str, item: str, address: str) -> str:
    return book_parcel(order_id, item, address).result()


def alert(outcome: Outcome) -> None:
    say(f"  {outcome.thread_id} needs a look: {outcome.error}")


@entrypoint(checkpointer=saver, on_failure=alert)
def fulfil(order_id: str, items: list[str], total: int, address: str) -> list[str]:
    with rollback() as undo:
        record_payment(order_id, total).result()
        undo(record_payment, order_id, -total)
        if total > 1000 and not interrupt(f"Accept an order for {total}?"):
            raise ValueError("the order was declined")
    # A parcel cannot be called back. So from here on a failure is retried, and not undone.
    shipments = [shipment.spawn(order_id, item, address) for item in items]
    return [each.result() for each in shipments]


def place(order_id: str, items: list[str], address: str, *, express: bool = False) -> None:
    """Store the order's row and its run in one transaction, unless it was placed before."""
    total = sum(PRICES[item] for item in items)
    with closing(sqlite3.connect(DB)) as db, db:
        if db.execute("INSERT OR IGNORE INTO orders VALUES (?, ?)", [order_id, total]).rowcount:
            thread = fulfil.thread(
                order_id, connection=db, priority=int(express), deadline=timedelta(days=1)
            )
            thread.enqueue(order_id, items, total, address)
            say(f"  {order_id}: placed")


# Two days in the shop


def work() -> None:
    """One run at a time, to show their order. A real shop keeps `flowfn worker` running."""
    Worker(fulfil, shipment, concurrency=1).run(until_idle=True)


def main() -> None:
    with closing(sqlite3.connect(DB)) as db:
        db.executescript(TABLES)

    say("Three orders come in. The last is express, and goes first.")
    place("order-1", ["book", "vase"], "1 Elm Road")
    place("order-2", ["piano"], "2 Oak Lane")
    place("order-3", ["lamp"], "3 Ash Court", express=True)
    refused_by_carrier.add("vase")
    work()

    say("The carrier takes vases again. A retry repeats only what failed.")
    refused_by_carrier.clear()
    for failed in fulfil.threads(status="failed"):
        fulfil.thread(failed.thread_id).retry()
    work()

    say("A day passes, and nobody has accepted the order for the piano.")
    with FakeClock() as clock:
        clock.advance(timedelta(days=1))
        work()

    say("The books:")
    with closing(sqlite3.connect(DB)) as db:
        balances = db.execute("SELECT order_id, sum(amount) FROM payments GROUP BY 1 ORDER BY 1")
        for order_id, balance in balances.fetchall():
            say(f"  {order_id} is {fulfil.thread(order_id).outcome().status}, and paid {balance}")


if __name__ == "__main__":
    logging.disable()  # A worker logs the traceback of each failed run. Here `alert` is enough.
    with saver:
        main()
