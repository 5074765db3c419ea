"""What every saver must do. A new one joins through the `saver` fixture."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from flowfn import LimitExceeded, StorageError
from flowfn._hosts.calling import awaiting
from flowfn._model.records import DONE, HELD, STARTED, TOP, VOIDED, Record, Result, Run, Wait
from flowfn._savers.tables import Tables
from tests.hosts.support import LOOPS, PATIENCE, on_loop

ODD_TEXT = "'\"; -- ? %s %_ \\ \n é😀"
ALL_BYTES = bytes(range(256))


class Database:
    """The methods of `Tables`, each in a transaction of its own."""

    def __init__(self, saver):
        self.saver = saver

    def __getattr__(self, name):
        def method(*args, **kwargs):
            return self.write(lambda tables: getattr(Tables, name)(tables, *args, **kwargs))

        return method

    def write(self, transaction):
        write = self.saver.write(transaction, may_block=True)
        assert write.block(PATIENCE)
        return write.result()

    def new(self, thread="t", **fields):
        run = new_run(thread, **fields)
        self.add_run(run)
        return run


@pytest.fixture
def db(saver):
    return Database(saver._saver)


def new_run(thread, **fields):
    return replace(Run("uid", thread, "flow", b"call", "x=1", 1.5, 2.5, token="mine"), **fields)


def record(seq, kind=DONE, step=b"step", scope=b""):
    return Record(seq, kind, step, scope, 1.5, value=b"%d" % seq)


def wait(id, began=1, **fields):
    return Wait(id, b"step", began, "interrupt", None, "[]", None, "?", **fields)


def test_a_run_comes_back_as_it_was(db):
    texts = dict.fromkeys(["uid", "flow", "args", "summary", "token", "holder", "notes"], ODD_TEXT)
    texts |= dict.fromkeys(["module", "defaults", "scratch"], ODD_TEXT)
    times = dict.fromkeys(["created", "updated", "due", "wake_at"], 1_800_000_000.123456)
    run = db.new(ODD_TEXT, call=ALL_BYTES, labels={ODD_TEXT: ODD_TEXT}, **texts, **times)
    assert db.run(run.id) == db.lock(ODD_TEXT) == db.run_by_uid(ODD_TEXT, ODD_TEXT) == run
    run = replace(run, status="paused", token=None, crashes=2, parent=7, labels={"a": "b"})
    db.update_run(run)
    db.set_scratch(run, "/elsewhere")
    assert db.current_run(ODD_TEXT) == run
    assert db.current_run("other") is db.run(run.id + 1) is None


def test_a_thread_has_a_current_run_and_a_queue(db):
    first, second, third = db.new(), db.new(current=False), db.new(current=False)
    assert (db.current_run("t"), db.next_queued(first)) == (first, second)
    db.set_current(first, False)
    db.set_current(third, True)
    assert (db.current_runs(), db.runs("t")) == ([third], [first, second, third])


def test_listing_filters_exactly_and_orders_by_code_point(db):
    db.new("b", labels={"k": "v"}, status="done")
    db.new("a", labels={"k": "V"}, flow="other")
    db.new("C", labels={"k": "v", "x": "%"})

    def listed(**options):
        return "".join(run.thread for run in db.current_runs(**options))

    assert (listed(), listed(after="C", limit=1)) == ("Cab", "a")
    assert (listed(flow="flow"), listed(statuses={"done", "failed"})) == ("Cb", "b")
    assert (listed(labels={"k": "v"}), listed(labels={"k": "%"})) == ("Cb", "")


def test_records_come_back_as_they_were_in_order(db):
    run, other = db.new(), db.new("other")
    full = Record(1, DONE, ALL_BYTES, TOP, 0.1, *[ODD_TEXT, ALL_BYTES, "", 1, 2, b"", "", 0.2, 3])
    records = [full, record(2)._replace(changes=ALL_BYTES), *map(record, range(3, 100))]
    assert db.append(run.id, "mine", records[::-1])
    assert (db.records(run.id), db.last_seq(run.id)) == (records, 99)
    assert db.records(run.id, after=98, values=False) == [record(99)._replace(value=None)]
    assert (db.records(other.id), db.last_seq(other.id)) == ([], 0)


def test_a_record_is_never_overwritten(db):
    run = db.new()
    db.append(run.id, "mine", [record(1)])
    assert db.append(run.id, "mine", [record(1)._replace(value=b"new"), record(2)])
    assert db.records(run.id) == [record(1), record(2)]


def test_only_the_holder_of_the_token_appends_and_renews(db):
    run = db.new()
    assert (db.holds(run.id, "mine"), db.renew(run.id, "mine", 5.0)) == (True, True)
    assert (db.holds(run.id, "old"), db.renew(run.id, "old", 9.0)) == (False, False)
    assert not db.append(run.id, "old", [record(1)])
    assert (db.records(run.id), db.run(run.id).due) == ([], 5.0)


def test_a_full_journal_does_not_spill_into_the_next(db):
    run, following = db.new(), db.new("next")
    with pytest.raises(LimitExceeded):
        db.append(run.id, "mine", [record(2**28)])
    assert db.records(following.id) == []


def test_replay_loads_no_inner_steps_of_a_finished_step(db):
    run = db.new()
    outer = [record(1, DONE, b"done"), record(2, STARTED, b"open"), record(3, DONE, b"void")]
    inner = [record(10 + each.seq, step=b"inner", scope=each.step) for each in outer]
    db.append(run.id, "mine", [*outer, record(4, VOIDED, b"void"), *inner])
    assert [each.seq for each in db.records_to_replay(run.id)] == [1, 2, 3, 4, 12, 13]


def test_input_and_result(db):
    run = db.new()
    assert db.input(run.id) is db.result(run.id) is None
    db.set_input(run, record(0)._replace(value=ALL_BYTES))
    db.set_result(run, Result(b"error", b"saved"))
    db.set_result(run, Result(ALL_BYTES))
    assert (db.input(run.id), db.result(run.id)) == (ALL_BYTES, Result(ALL_BYTES, None))


def test_waits_are_updated_and_only_open_ones_withdrawn(db):
    run, other = db.new(), db.new("other")
    answered = wait("b", 2, state="answered", answer=ALL_BYTES, answered_by=ODD_TEXT)
    for each in (wait("a", 3), wait("b", 2), wait("c", 1), answered):
        db.put_wait(run.id, each)
    assert (db.find_wait("t", "b"), db.find_wait("other", "b")) == (answered, None)
    assert db.open_waits([run.id, other.id]) == {run.id: [wait("c"), wait("a", 3)], other.id: []}
    for ids, states in ([[], "oao"], [["a", "b"], "oaw"], [None, "waw"]):
        db.withdraw(run.id, ids)
        assert "".join(each.state[0] for each in db.waits(run.id)) == states


def test_more_ids_than_one_statement_takes(db):
    run = db.new()
    db.put_wait(run.id, wait("69999"))
    assert db.open_waits(range(70_000))[run.id] == [wait("69999")]
    db.withdraw(run.id, list(map(str, range(70_000))))
    assert db.open_waits([run.id]) == {run.id: []}


def test_a_messages_name_stays_taken_after_it_is_received(db):
    names = ["once", None, None, "once"]
    added = [db.add_message("t", "topic", name, b"%d" % n, 1.5) for n, name in enumerate(names)]
    assert added == [True, True, True, False]
    db.update_message(db.messages("t")[0]._replace(received=HELD))
    assert not db.add_message("t", "topic", "once", b"", 1.5)
    assert db.add_message("other", "topic", "once", b"", 1.5)
    assert [message.value for message in db.messages("t")] == [b"1", b"2"]


def test_deleting_a_thread_leaves_nothing_and_frees_no_id(db):
    def contents(run):
        parts = db.records(run.id), db.waits(run.id), db.result(run.id), db.messages(run.thread)
        return [bool(part) for part in (*parts, db.runs(run.thread))]

    kept, gone = db.new("kept"), db.new("gone")
    for run in (kept, gone):
        db.append(run.id, "mine", [record(1)])
        db.put_wait(run.id, wait("a"))
        db.set_result(run, Result(b"value"))
        db.add_message(run.thread, "topic", None, b"", 1.5)
    db.delete_thread("gone")
    assert (contents(kept), contents(gone)) == ([True] * 5, [False] * 5)
    assert db.new("gone").id > gone.id
    assert not db.append(gone.id, "mine", [record(2)])


def adding(thread, error=None):
    async def transaction(tables):
        await tables.add_run(new_run(thread))
        if error is not None:
            raise error

    return transaction


def test_a_transaction_that_raises_changes_nothing(db):
    with pytest.raises(KeyError):
        db.write(adding("t", KeyError()))
    assert db.current_runs() == []


def test_a_refusal_in_a_shared_commit_is_undone_alone(db):
    queued = []

    async def queue_behind(tables):
        for each in (adding("a"), adding("b", KeyError()), adding("c")):
            queued.append(db.saver.write(each, may_block=False))

    db.write(queue_behind)
    assert all(write.block(PATIENCE) for write in queued)
    assert [type(write.error) for write in queued] == [type(None), KeyError, type(None)]
    assert [run.thread for run in db.current_runs()] == ["a", "c"]


def test_a_drivers_fault_is_a_storage_error_and_the_saver_goes_on(db):
    with pytest.raises(StorageError, match="could not be written"):
        db.write(lambda tables: tables.change("DELETE FROM flowfn_missing"))
    assert db.new() == db.current_run("t")


def test_lock_loses_no_update(db):
    start = threading.Barrier(4, timeout=PATIENCE)

    async def count(tables):
        run = await tables.lock("t")
        await tables.update_run(replace(run, crashes=run.crashes + 1))

    def work(_):
        start.wait()
        for _ in range(50):
            db.write(count)

    db.new()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert db.current_run("t").crashes == 200


@pytest.mark.parametrize("loop", LOOPS)
def test_async_readers_see_what_was_committed(db, loop):
    run = db.new()

    async def read(host):
        return await host.read(db.saver, lambda tables: tables.runs("t"))

    assert on_loop(loop, lambda: awaiting(read)) == [run]


def test_a_closed_saver_opens_again(db):
    run = db.new()
    db.saver.close()
    assert db.saver.read(lambda tables: tables.run(run.id), may_block=True).result() == run


def test_the_format_is_stored(db):
    assert db.write(lambda tables: tables.rows("SELECT format FROM flowfn_meta")) == [(2,)]
