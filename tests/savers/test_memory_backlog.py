"""The in-memory saver takes records without its lock, so a transaction may come at any moment."""

import itertools
import sys

from flowfn import InMemorySaver, entrypoint, task
from flowfn._savers.memory import SqliteMemory
from flowfn._savers.tables import Tables


@task
def double(number):
    return 2 * number


def test_a_transaction_in_the_middle_of_an_append_loses_no_record():
    saver, lines = InMemorySaver(), []

    def read_at_line(frame, event, _):
        if frame.f_code is not SqliteMemory.append_at_once.__code__:
            return None
        if event == "line" and next(lines[-1]) == 0:
            saver._saver.read(lambda tables: tables.last_seq(1), may_block=True)
        return read_at_line

    @entrypoint(checkpointer=saver)
    def flow(line):
        double(1).result()
        lines.append(itertools.count(-line))
        before = sys.gettrace()
        sys.settrace(read_at_line)
        try:
            double(2).result()
        finally:
            sys.settrace(before)

    for line in range(6):
        flow.thread(line).run(line)
        assert next(lines[-1]) > 0, "The transaction never came."
        assert [step.status for step in flow.thread(line).steps()] == ["done"] * 2


def test_a_record_that_comes_while_the_backlog_is_inserted_is_not_taken(monkeypatch):
    saver, append, taken = InMemorySaver(), Tables.append, []

    async def append_and_offer(tables, run, token, records):
        held = await append(tables, run, token, records)
        taken.append(saver._saver.append_at_once(run, token, records))
        return held

    @entrypoint(checkpointer=saver)
    def flow():
        return double(1).result()

    monkeypatch.setattr(Tables, "append", append_and_offer)
    assert flow.thread("t").run().value == 2
    assert taken and not any(taken)
