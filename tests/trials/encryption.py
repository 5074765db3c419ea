"""What encryption costs, and that workers lose nothing while their key is replaced under them."""

import argparse
import tempfile
import threading
import time
from contextlib import ExitStack
from pathlib import Path

from flowfn import PostgresSaver, SqliteSaver, Worker, entrypoint, task
from flowfn._encryption.keys import new_key
from flowfn._encryption.rewriting import rewrite
from tests.savers import servers

ran = []


@task
def step(name, number):
    ran.append((name, number))
    return number


def chain_on(saver):
    @entrypoint(checkpointer=saver)
    def chain(name, steps):
        return sum(step(name, number).result() for number in range(steps))

    return chain


def cpu_per_step(savers, steps=1000):
    """Microseconds of this process's time on each saver, at best. They take turns."""
    times = {saver: [] for saver in savers}
    for name in "abcdefgh":
        for saver in savers:
            began = time.process_time()
            chain_on(saver).thread(name).run(name, steps)
            times[saver].append(time.process_time() - began)
    return [1e6 * min(each) / steps for each in times.values()]


def rotate_under_load(open_saver, runs, steps=10):
    """Change keys again and again until two workers have done all runs. Gives how often."""
    keys, rotations = [new_key() for _ in range(3)], 0
    savers = [open_saver(keys[start:] + keys[:start]) for start in range(3)]
    threads = [chain_on(savers[0]).thread(f"run-{number}") for number in range(runs)]
    for thread in threads:
        thread.enqueue(thread.id, steps)
    ran.clear()
    workers = [Worker(chain_on(open_saver(keys)), concurrency=4) for _ in range(2)]
    working = [threading.Thread(target=worker.run, args=[True]) for worker in workers]
    for each in working:
        each.start()
    while not rotations or any(each.is_alive() for each in working):
        rotations += 1
        saver = savers[rotations % 3]._saver
        rewrite(saver, saver.encryption)
    last = chain_on(open_saver(keys[rotations % 3]))
    for thread in threads:
        assert last.thread(thread.id).outcome().value == sum(range(steps))
        assert [each.status for each in last.thread(thread.id).steps()] == ["done"] * steps
    assert len(ran) == len(set(ran)) == runs * steps
    return rotations


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpointer", choices=["sqlite", "postgres"], default="sqlite")
    on_postgres = parser.parse_args().checkpointer == "postgres"
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        server = stack.enter_context(servers.Postgres()) if on_postgres else None

        def open_saver(name, keys):
            if server:
                return stack.enter_context(PostgresSaver(server.url(name), encrypt=keys))
            return stack.enter_context(SqliteSaver(folder / name, encrypt=keys, fsync=False))

        key = new_key()
        plain, encrypted = cpu_per_step([open_saver("plain", None), open_saver("encrypted", key)])
        print(f"{plain:.0f} µs of CPU for a step, and {encrypted:.0f} µs with a key")
        saver, began = open_saver("encrypted", [new_key(), key])._saver, time.process_time()
        rows = rewrite(saver, saver.encryption).rows
        print(f"{1e6 * (time.process_time() - began) / rows:.0f} µs of CPU to rewrite a row")
        rotations = rotate_under_load(lambda keys: open_saver("busy", keys), runs=200)
        print(f"200 runs lost and repeated nothing through {rotations} changes of key")


if __name__ == "__main__":
    main()
