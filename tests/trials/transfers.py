"""Transfers between accounts each happen exactly once, while one worker after another is killed.

The accounts are in the checkpointer's own database. With --transactions 0, each task commits for
itself, and the trial fails.
"""

import logging
import random
import sqlite3
import time
from collections import Counter
from contextlib import closing

import psycopg
from psycopg_pool import AsyncConnectionPool, ConnectionPool

from flowfn import Worker, current_transaction, entrypoint, task
from tests.trials.killed_workers import CONCURRENCY, kill_until_done
from tests.trials.processes import Log, Tally, main, new_id, open_saver, sqlite_path

ACCOUNTS = 20


class Bank:
    """Two tables, with names that no earlier trial has used."""

    def __init__(self, checkpointer, folder, has_transactions):
        self.checkpointer, self.has_transactions = checkpointer, has_transactions
        self.name, self.log = f"bank_{new_id()}", Log(folder)
        self.url = (
            str(checkpointer).partition("?")[0] if "postgres" in str(checkpointer)[:8] else ""
        )

    def connect(self):
        if self.url:
            return closing(psycopg.connect(self.url))
        return closing(sqlite3.connect(sqlite_path(self.checkpointer), timeout=60))

    def commit(self, statements):
        with self.connect() as connection:
            for statement in statements:
                connection.execute(statement)
            connection.commit()

    def read(self, table):
        with self.connect() as connection:
            return connection.execute(f"SELECT * FROM {self.name}_{table}").fetchall()

    def open_accounts(self):
        self.commit(
            [
                f"CREATE TABLE {self.name}_accounts (id INTEGER PRIMARY KEY, balance INTEGER)",
                f"CREATE TABLE {self.name}_transfers (number INTEGER)",
                *(f"INSERT INTO {self.name}_accounts VALUES ({n}, 0)" for n in range(ACCOUNTS)),
            ]
        )

    def statements(self, number):
        self.log.add("ran", number)
        yield f"INSERT INTO {self.name}_transfers VALUES ({number})"
        for account, amount in sorted(amounts(number).items()):  # In one order, for no deadlock.
            change = f"balance = balance + {amount} WHERE id = {account}"
            yield f"UPDATE {self.name}_accounts SET {change}"


def amounts(number):
    chance = random.Random(number)
    payer, payee = chance.sample(range(ACCOUNTS), 2)
    amount = chance.randint(1, 100)
    return {payer: -amount, payee: amount}


def open_flows(bank):
    saver, options = open_saver(bank.checkpointer), {"min_size": 1, "max_size": 5, "open": False}
    db = async_db = sqlite_path(bank.checkpointer)
    if bank.url:
        db, async_db = ConnectionPool(bank.url, **options), AsyncConnectionPool(bank.url, **options)

    @task(transaction=db)
    def move(number):
        for statement in bank.statements(number):
            current_transaction().execute(statement)
        return number

    @task(transaction=async_db)
    async def move_async(number):
        for statement in bank.statements(number):
            await current_transaction().execute(statement)
        return number

    @task
    def move_unguarded(number):
        bank.commit(bank.statements(number))
        return number

    @task
    def tell_customer(number):
        time.sleep(0.2)  # So that the work lasts for many kills.

    @entrypoint(checkpointer=saver)
    def transfer(number):
        if bank.url:
            db.open()
        moved = (move if bank.has_transactions else move_unguarded)(number).result()
        tell_customer(number).result()
        return moved

    @entrypoint(checkpointer=saver)
    async def transfer_async(number):
        if bank.url:
            await async_db.open()
        moved = await (move_async if bank.has_transactions else move_unguarded)(number)
        await tell_customer(number)
        return moved

    return transfer, transfer_async


def serve(parent, bank):
    logging.getLogger("flowfn").setLevel(logging.ERROR)  # Each recovery is a warning.
    Worker(*open_flows(bank), concurrency=CONCURRENCY, max_crashes=1000).run()


def transfers(checkpointer, folder, *, runs=2000, workers=4, kill_every_ms=1000, transactions=1):
    tally, bank = Tally(), Bank(checkpointer, folder, bool(transactions))
    flows, labels = open_flows(bank), {"trial": bank.name}
    threads = [flows[n % 2].thread(f"{bank.name}-{n}", labels=labels) for n in range(runs)]
    for number, thread in enumerate(threads):
        thread.enqueue(number)
    bank.open_accounts()

    def is_done():
        unfinished = ["queued", "running", "crashed"]
        return not any(flow.threads(status=unfinished, labels=labels, limit=1) for flow in flows)

    with tally.case("working"):
        kill_until_done(tally, bank, bank.log, is_done, workers, kill_every_ms / 1000, serve)
    made, balances = Counter(number for (number,) in bank.read("transfers")), Counter()
    for number, thread in enumerate(threads):
        balances.update(amounts(number))
        with tally.case(f"transfer {number}"):
            assert thread.outcome().value == number
            assert made[number] == 1, f"it was made {made[number]} times"
            tally["made once"] += 1
    with tally.case("balances"):
        assert Counter(dict(bank.read("accounts"))) == balances, "they are wrong"
    tally["bodies repeated"] = len(bank.log.after("ran")) - runs
    return tally


if __name__ == "__main__":
    main(transfers)
