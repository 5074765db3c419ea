"""Time the web page's addresses on a large database, in SQLite and in PostgreSQL."""

import argparse
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

from starlette.testclient import TestClient

import flowfn.ui
from flowfn import PostgresSaver, SqliteSaver, entrypoint, interrupt, sleep, task
from flowfn._savers.schema import columns
from flowfn._savers.tables import journal_range
from tests.savers import servers

ADDRESSES = [
    "/",
    "/inbox?q=order-3&flow=order&label=team=billing",
    "/inbox/question?thread=order-0",
    "/runs",
    "/runs?status=failed",
    "/runs?flow=refund&label=team=billing&within=7d",
    "/runs?q=order-7",
    "/runs?q=nothing",
    "/runs/retry?status=failed",
    "/workers",
    "/run?thread=long",
    "/run?thread=long&before=268435456",
    "/run?thread=long&only=failed",
    "/runs/cancel?flow=order",
    "/api/questions",
    "/api/runs",
    "/api/runs/counts",
    "/api/workers",
    "/api/run?thread=long",
    "/api/run/steps?thread=long",
]
USERS = {
    "sees all": lambda thread: flowfn.ui.User("ada", sees_all=True),
    "one team": lambda thread: (
        "bob" if thread is None or thread.labels.get("team") == "billing" else None
    ),
}
KINDS = ["paused"] * 5 + ["failed"] * 3 + ["sleeping", "cancelled"] + ["queued"] * 5 + ["done"] * 85


@task
def charge(amount: int, fails: bool = False) -> int:
    if fails:
        raise ValueError(f"The card was declined for {amount}.")
    return amount


def order(kind: str, amount: int) -> int:
    charge(amount, kind == "failed").result()
    if kind in ("paused", "cancelled"):
        interrupt({"question": "Refund this order?", "amount": amount}, response_schema=bool)
    if kind == "sleeping":
        sleep(86400)
    return amount


def long(steps: int) -> int:
    return sum(charge(number).result() for number in range(steps))


def fill(saver, runs, steps):
    """Execute a hundred runs, of which five ask, and copy their rows. Then add one long run."""
    flows = [entrypoint(checkpointer=saver, name=x)(order) for x in ("order", "refund", "invoice")]
    for number, kind in enumerate(KINDS):
        labels = {"team": "support" if number % 2 else "billing"}
        thread = flows[number % 3].thread(f"order-{number}", labels=labels)
        with suppress(ValueError):
            (thread.enqueue if kind == "queued" else thread.run)(kind, number)
        if kind == "cancelled":
            thread.cancel()
    written = saver._saver.write(lambda tables: copy(tables, runs // len(KINDS)), may_block=True)
    written.block()
    written.result()
    flow = entrypoint(checkpointer=saver)(long)
    flow.thread("long", labels={"team": "billing"}, durability="exit").run(steps)


async def copy(tables, times):
    shift = f"n * {len(KINDS)}"
    changes = {
        "flowfn_runs": {
            "id": f"id + {shift}",
            "uid": "uid || n",
            "thread": "thread || '-' || n",
        },
        "flowfn_journal": {"place": f"place + {shift} * {journal_range(1)[0]}"},
        "flowfn_results": {"run": f"run + {shift}"},
        "flowfn_waits": {"run": f"run + {shift}"},
    }
    numbers = f"SELECT CAST(1 AS BIGINT) UNION ALL SELECT n + 1 FROM copies WHERE n + 1 < {times}"
    for table, changed in changes.items():
        names = [column.name for column in columns(table)]
        selected = ", ".join(changed.get(name, name) for name in names)
        await tables.change(
            f"INSERT INTO {table} ({', '.join(names)}) WITH RECURSIVE copies (n) AS ({numbers}) "
            f"SELECT {selected} FROM copies CROSS JOIN {table} WHERE n < {times}"
        )
    if tables.dialect.skip_run_ids is not None:
        await tables.rows(tables.dialect.skip_run_ids, [(times + 1) * len(KINDS)])


def medians(saver, user, rounds):
    """The milliseconds that each address takes, after one request that is not counted."""
    app = flowfn.ui.app(saver, authorize=lambda request, action, thread: user(thread))
    with TestClient(app) as client:

        def took(address):
            began = time.perf_counter()
            client.get(address, follow_redirects=False).raise_for_status()
            return 1000 * (time.perf_counter() - began)

        return [median([took(address) for _ in range(rounds + 1)][1:]) for address in ADDRESSES]


def report(server, runs, steps, rounds):
    figures = {}
    with tempfile.TemporaryDirectory() as folder, server.new_schema() as schema:
        savers = {
            "SQLite": SqliteSaver(Path(folder, "runs.db"), fsync=False),
            "PostgreSQL": PostgresSaver(server.url(schema)),
        }
        for database, saver in savers.items():
            with saver:
                fill(saver, runs, steps)
                if database == "PostgreSQL":
                    server.sql("VACUUM ANALYZE")  # The server would soon do this by itself.
                for name, user in USERS.items():
                    figures[f"{database}, {name}"] = medians(saver, user, rounds)
    print(f"| Address | {' | '.join(figures)} |\n|---|{'---:|' * len(figures)}")
    for address, *times in zip(ADDRESSES, *figures.values(), strict=True):
        print(f"| `{address}` | {' | '.join(f'{each:,.0f} ms' for each in times)} |")


def main():
    from benchmarks.__main__ import positive

    parser = argparse.ArgumentParser("python -m benchmarks.ui", description=__doc__)
    parser.add_argument("--runs", type=positive, default=100_000, help="of which 5%% ask")
    parser.add_argument("--steps", type=positive, default=100_000, help="of the long run")
    parser.add_argument("--rounds", type=positive, default=5, help="samples for each median")
    options = parser.parse_args()
    if reason := servers.why_missing():
        parser.error(reason)
    with servers.Postgres() as server:
        report(server, options.runs, options.steps, options.rounds)


if __name__ == "__main__":
    main()
