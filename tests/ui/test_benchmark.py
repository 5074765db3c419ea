"""The benchmark of the page, at a size too small to say anything about speed."""

from collections import Counter

import pytest

from benchmarks import ui

pytestmark = pytest.mark.slow


def test_it_prints_a_line_for_each_address(postgres, capsys):
    ui.report(postgres, 200, 20, 1)
    assert capsys.readouterr().out.count(" ms |\n") == len(ui.ADDRESSES)


def test_the_copies_have_their_questions_steps_and_results(db):
    ui.fill(db, 300, 5)
    flow = ui.entrypoint(checkpointer=db, name="order")(ui.order)
    assert Counter(each.status for each in flow.threads())["paused"] == 6
    assert flow.thread("order-3-2").outcome().interrupts[0].value["amount"] == 3
    done = flow.thread("order-99-2")
    assert (done.outcome().value, len(done.steps())) == (99, 1)
