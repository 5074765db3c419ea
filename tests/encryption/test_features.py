"""Features that store more than a run's records, or store it elsewhere."""

import sqlite3
from contextlib import closing

import pytest

from flowfn import (
    Limit,
    SqliteSaver,
    StorageError,
    Worker,
    current_transaction,
    entrypoint,
    rollback,
    task,
)
from flowfn._encryption.rewriting import rewrite
from flowfn._lowlevel.effects import Effect
from tests.encryption.support import MARKER, NEW, OLD, order_on, quote, ran


def test_a_family_that_is_queued_cancelled_and_rolled_back(database):
    saver = database.open(OLD)
    order = order_on(saver)

    @entrypoint(checkpointer=saver)
    def parent(item):
        with rollback() as undo:
            undo(quote, f"undo {item}")
            return order.spawn(item).result()

    thread, worker = parent.thread("t", priority=1, if_unfinished="replace"), Worker(parent, order)
    ran.clear()
    thread.enqueue("replaced")
    thread.enqueue(MARKER)
    worker.run(until_idle=True)
    assert MARKER in order.threads()[0].summary
    thread.cancel()
    worker.run(until_idle=True)
    assert thread.outcome().status == order.threads()[0].status == "cancelled"
    assert ran == [MARKER, f"undo {MARKER}"] and not database.shows(MARKER)


def test_a_run_that_waits_for_a_limit(database):
    limit = Limit("vendor", rate=1, per=3600, key=lambda customer, number: customer)
    call = task(lambda customer, number: customer, name="call", limit=limit)

    @entrypoint(checkpointer=database.open(OLD))
    def flow(customer):
        return [call(customer, number).result() for number in range(2)]

    flow.thread("t").enqueue(MARKER)
    Worker(flow).run(until_idle=True)
    assert "vendor" in flow.thread("t").outcome().summary
    assert not database.shows(MARKER)


def test_enqueueing_in_the_callers_transaction(database):
    order = order_on(database.open(OLD))
    with closing(database.connect()) as connection:
        order.thread("undone", connection=connection).enqueue(MARKER)
        connection.rollback()
        order.thread("t", connection=connection).enqueue(MARKER)
        order.thread("t", connection=connection).send("mail", MARKER)
        connection.commit()
        with pytest.raises(StorageError, match="was given no key"):
            order_on(database.open()).thread("other", connection=connection).enqueue(MARKER)
        connection.rollback()
    assert [each.thread_id for each in order.threads()] == ["t"]
    assert order.thread("t").resume().summary == repr(f"Pay price of {MARKER}?")
    assert not database.shows(MARKER)


def test_a_result_in_the_users_database(tmp_path, monkeypatch):
    shop = tmp_path / "shop.db"

    @task(transaction=shop, changes="receipts")
    def pay(receipts):
        current_transaction().execute("CREATE TABLE paid_once (amount)")
        receipts.append(MARKER)
        return MARKER.upper()

    def flow():
        return pay(receipts := []).result(), receipts

    def run(keys):
        with SqliteSaver(tmp_path / "runs.db", encrypt=keys) as saver:
            return entrypoint(flow, checkpointer=saver).thread("t").run()

    def die(self):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Effect, "note_known", die)  # After the commit, and before the journal's.
        run(OLD)
    with closing(sqlite3.connect(shop)) as connection:
        [row] = connection.execute("SELECT * FROM flowfn_transactions")
    assert MARKER.lower() not in repr(row).lower()

    with SqliteSaver(tmp_path / "runs.db", encrypt=[NEW, OLD]) as saver:
        rewrite(saver._saver, saver._saver.encryption)
    with pytest.raises(StorageError, match="needs the key"):
        run(NEW)
    assert run([NEW, OLD]).value == (MARKER.upper(), [MARKER])
