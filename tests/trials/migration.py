"""How long it takes to migrate a large database that the first release wrote.

`--checkpointer` must name an empty database, or be `postgres` for a server of the trial's own.
"""

import os
import signal
import time
from contextlib import ExitStack

from flowfn import entrypoint
from flowfn._savers import migration as migrating
from tests.compatibility.released import released
from tests.savers import servers
from tests.trials.processes import Tally, main, open_saver


class _Fatal(str):
    def format_map(self, _):
        os.kill(os.getpid(), signal.SIGKILL)


def die_in_migration(_, location, after):
    """For a child process, which is killed after so many of the statements."""
    migrating.MIGRATION.insert(after, _Fatal())
    open_saver(location).delete_thread("none")


def migrate_with_the_others(parent, location, number):
    flow = entrypoint(abs, checkpointer=open_saver(location))
    parent.send(flow.threads())
    parent.recv()
    return flow.thread(f"new {number}").run(-number).value


def migration(location, folder, *, runs=10_000, steps=100, limit_ms=5000):
    from tests.compatibility import upgraded_programs

    async def count(tables):
        return (await tables.rows("SELECT count(*) FROM flowfn_journal"))[0][0]

    tally = Tally()
    with ExitStack() as stack:
        if location == "postgres":
            location = stack.enter_context(servers.Postgres(fsync=True)).url()
        with released(folder) as old:
            old(f"use_database({location!r}), leave_copies({runs}, {steps})")
        saver = stack.enter_context(open_saver(location))
        began = time.monotonic()
        was_old = saver._saver.migrate()
        tally["ms to open and migrate"] = took = round(1000 * (time.monotonic() - began))
        tally["records"] = saver._saver.read(count, may_block=True).result()
        with tally.case("migrating"):
            assert was_old
            assert tally["records"] >= runs * steps
            assert took < limit_ms
        with tally.case("resuming"):
            upgraded_programs.ran.clear()
            thread = upgraded_programs.flows(saver)[1].thread(runs - 1)
            assert thread.resume().status == "paused"
            assert thread.resume("yes").value == "yes"
            assert not upgraded_programs.ran
    return tally


if __name__ == "__main__":
    main(migration)
