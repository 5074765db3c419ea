"""A task that changes a global which its caller reads raises a doubt before any crash."""

import pytest

from flowfn import FlowWarning, InMemorySaver, entrypoint, task

total = 0
rows: list[int] = []
by_name: dict[str, int] = {}
client = None


@pytest.fixture(autouse=True)
def fresh_globals(monkeypatch):
    for name, value in {"total": 0, "rows": [], "by_name": {}, "client": None}.items():
        monkeypatch.setitem(globals(), name, value)


@task
def count(n):
    global total
    total += n


@task
def collect(n):
    if n:
        rows.append(n)


@task
def index(n):
    if n:
        by_name[str(n)] = n


@task
def connect(n):
    global client
    client = client or object()
    return n + len(rows)


def report():
    return total, rows, by_name


@entrypoint
def reads_through_a_helper(name, n):
    globals()[name](n).result()
    return report()


def run(flow, *args):
    return entrypoint(checkpointer=InMemorySaver())(flow.__wrapped__).thread("t").run(*args).value


@pytest.mark.parametrize(
    ("name", "variable"), [("count", "total"), ("collect", "rows"), ("index", "by_name")]
)
def test_a_change_is_a_doubt_and_no_change_is_none(name, variable):
    assert run(reads_through_a_helper, name, 0) == (0, [], {})
    with pytest.warns(FlowWarning, match=f"changed the global `{variable}`") as caught:
        run(reads_through_a_helper, name, 5)
    assert [warning.filename for warning in caught] == [__file__]


def test_what_the_caller_does_not_read_or_changes_itself_is_no_doubt():
    @entrypoint(checkpointer=InMemorySaver())
    def flow():
        pending = connect(1)
        rows.append(0)
        count(1).result()
        return pending.result()

    assert flow.thread("t").run().value in (1, 2)
    assert client is not None and total == 1
