"""The order service example, run as a user would, and killed."""

import signal
import sqlite3
from contextlib import closing

from tests.hosts.support import PATIENCE, ROOT, output_of, script

SOURCE = (ROOT / "examples" / "order_service.py").read_text()
KILLED_AT_A_LINE = """
import os, signal, sys

def print(text, **options):
    os.write(1, text.encode())
    if sys.argv[1] in text:
        os.kill(os.getpid(), signal.SIGKILL)
"""
BOOKS = """The books:
  order-1 is done, and paid 57
  order-2 is cancelled, and paid 0
  order-3 is done, and paid 30
"""


def check_database(folder):
    stored = b"".join(file.read_bytes() for file in folder.glob("shop.db*"))
    assert b"order-1" in stored
    assert b"Elm Road" not in stored
    with closing(sqlite3.connect(folder / "shop.db")) as db:
        orders = sorted(db.execute("SELECT * FROM orders"))
        payments = sorted(db.execute("SELECT * FROM payments"))
    assert orders == [("order-1", 57), ("order-2", 4000), ("order-3", 30)]
    assert payments == sorted([*orders, ("order-2", -4000)])


def test_orders_are_paid_shipped_retried_and_refunded(tmp_path):
    output = output_of(tmp_path, SOURCE)
    in_order = [
        "order-3: paid 30",
        "order-1: paid 57",
        "order-1 needs a look: the carrier takes no vase today",
        "takes vases again",
        "order-1: sent the vase to 1 Elm Road",
        "A day passes",
        "order-2: refunded 4000",
    ]
    assert sorted(in_order, key=output.index) == in_order
    assert [output.count(f"sent the {item}") for item in ("book", "vase", "lamp")] == [1, 1, 1]
    assert "sent the piano" not in output
    assert output.endswith(BOOKS)
    check_database(tmp_path)


def test_the_books_are_the_same_after_a_kill_in_each_kind_of_step(tmp_path):
    # Each of these is printed after its effect, and before the commit that records it.
    lines = ["order-2: placed", "paid 4000", "the book to", "needs a look", "the vase", "refunded"]
    output = ""
    for line in lines:
        with script(tmp_path, KILLED_AT_A_LINE + SOURCE, line) as process:
            out, err = process.communicate(timeout=PATIENCE)
        assert (process.returncode, err) == (-signal.SIGKILL, ""), (line, out)
        output += out
    output += output_of(tmp_path, SOURCE)
    # The start after "the vase" finds the carrier refusing again, which is one more failure.
    assert [output.count(line) for line in lines] == [2, 2, 2, 3, 2, 2], output
    assert output.count("order-3: paid") == 1
    assert output.endswith(BOOKS)
    check_database(tmp_path)
