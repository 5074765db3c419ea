"""Tasks read, copy and zip the database's files while other processes answer and write.

Then the process is killed. Nothing that was acknowledged may be lost, and the file must be sound.
"""

import asyncio
import itertools
import random
import shutil
import sqlite3
import threading
import time
import zipfile
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from flowfn import SqliteSaver, entrypoint, interrupt, task
from tests.trials.processes import Child, Log, Tally, call_in_child, main, new_id, sqlite_path


def touch_files(path, how):
    for file in Path(path).parent.glob(f"{Path(path).name}*"):
        with suppress(FileNotFoundError):
            if how == "read":
                with open(file, "rb") as opened:
                    opened.read(100)
            elif how == "copy":
                shutil.copy(file, file.with_name(f"copy of {file.name}"))
            else:
                with zipfile.ZipFile(file.with_name("backup.zip"), "w") as archive:
                    archive.write(file, file.name)


def payload(number):
    return random.Random(number).randbytes(number % 7 * 1500)


@task
def produce(number):
    return payload(number)


def job(path, count):
    """Given a `path`, it keeps opening its files, in tasks of their own and beside its commits."""
    backup = task(touch_files)
    for number in range(count):
        if path and number % 5 == 0:
            backup(path, ["read", "copy", "zip"][number % 3]).result()
        assert produce(number).result() == payload(number)
        note("saw", number)


def question():
    return interrupt("How many?")


def note(*words):
    """Each child puts its own in this place."""


def victim(parent, path, log, moment, is_busy):
    global note

    def note(*words):
        log.add(*words)
        if words[1] in (0, moment):
            parent.send("now")
        if words[1] == 0:
            parent.recv()

    def keep_reading():
        while True:
            touch_files(path, "read")

    if is_busy:
        threading.Thread(target=keep_reading, daemon=True).start()
    entrypoint(job, checkpointer=path).thread("victim").run(path, 10**6)


def neighbour(parent, path, log, name, stays_open):
    """It asks, answers and writes until it is told to stop. Closing is what removes a log."""
    saver = SqliteSaver(path)
    for number in itertools.count():
        thread = entrypoint(question, checkpointer=saver).thread(f"{name}-{number}")
        thread.run()
        asyncio.run(thread.aoutcome())
        thread.answer(number)
        log.add("answered", f"{name}-{number}")
        entrypoint(job, checkpointer=saver).thread(f"job-{name}-{number}").run(None, 4)
        log.add("finished", f"job-{name}-{number}")
        if not stays_open:
            saver.close()
        if not number:
            parent.send("working")
        if parent.poll():
            break
    return "stopped"


def inspect(parent, path, log):
    with closing(sqlite3.connect(path)) as connection:
        verdict = connection.execute("PRAGMA integrity_check").fetchall()
    assert verdict == [("ok",)], verdict
    jobs, questions = entrypoint(job, checkpointer=path), entrypoint(question, checkpointer=path)
    steps = jobs.thread("victim").steps()
    stored = sum(step.name == "produce" and step.status == "done" for step in steps)
    assert stored >= len(log.after("saw")), f"{stored} of {len(log.after('saw'))} steps are stored"
    for name in log.after("answered"):
        assert questions.thread(name).resume().value == int(name.partition("-")[2]), name
    for name in log.after("finished"):
        assert jobs.thread(name).outcome().status == "done", name
        assert [step.status for step in jobs.thread(name).steps()] == ["done"] * 4, name


def one_round(path, folder, chance, tally):
    log, moment, is_busy = Log(folder), chance.randrange(5, 60), chance.random() < 0.7
    with ExitStack() as stack:
        target = stack.enter_context(Child(victim, path, log, moment, is_busy))
        target.receive()
        others = [
            stack.enter_context(Child(neighbour, path, log, name, chance.random() < 0.4))
            for name in "ab"
        ]
        assert [other.receive() for other in others] == ["working"] * 2
        target.send()
        target.receive()
        time.sleep(chance.uniform(0, 0.003))
        assert target.kill(), "it ended by itself"
        for other in others:
            other.send()
        assert [other.receive() for other in others] == ["stopped"] * 2
    call_in_child(inspect, path, log)
    tally["sound files"] += 1
    tally["steps kept"] += len(log.after("saw"))
    tally["answers kept"] += len(log.after("answered"))
    tally["other runs kept"] += len(log.after("finished"))


def copied_files(checkpointer, folder, *, rounds=200, seed=0):
    tally = Tally()
    for number in range(rounds):
        name = f"seed {seed}, round {number}"
        place = Path(sqlite_path(checkpointer)).parent / new_id()
        with tally.case(name):
            one_round(str(place / "runs.db"), folder, random.Random(name), tally)
            shutil.rmtree(place)
    return tally


if __name__ == "__main__":
    main(copied_files)
