"""An answer that comes after its run has ended is told what became of the question."""

import pytest

from flowfn import InterruptClosed, entrypoint, interrupt
from flowfn.testing import FakeClock


@pytest.fixture
def thread(tmp_path):
    @entrypoint(checkpointer=tmp_path / "runs.db")
    def claim():
        return interrupt("Pay?", key="manager", timeout=60, default=False)

    return claim.thread("trip")


def test_it_is_told_of_the_timeout(thread):
    with FakeClock() as clock:
        thread.run()
        clock.advance(61)
        assert thread.resume().value is False
    with pytest.raises(InterruptClosed, match=r"last interrupt, 'Pay\?', has timed out"):
        thread.answer(True)


@pytest.mark.parametrize(
    ("late", "why"), [(False, "has another answer already, by ada"), (True, "has this answer")]
)
def test_it_is_told_of_the_first_answer(thread, late, why):
    thread.run()
    thread.resume(True, by="ada")
    with pytest.raises(InterruptClosed, match=why):
        thread.answer(late)
    assert thread.answer(True, to="manager").value is True
