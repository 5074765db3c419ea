"""Direct calls under resumable=True, scratch folders, and flows that share a name."""

import asyncio
import os
import shutil
import signal
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import click
import pytest

import flowfn
from flowfn import (
    FlowWarning,
    InMemorySaver,
    RunPaused,
    StorageError,
    ThreadBusy,
    ThreadConflict,
    UsageError,
    Worker,
    check_runs,
    entrypoint,
    interrupt,
    scratch_dir,
    task,
)
from flowfn.testing import check_replay

SCRIPT = """
import os, signal, sys
import click
from flowfn import entrypoint, scratch_dir, task

@task
def write(folder, n):
    if os.environ["KILL_AT"] == str(n):
        os.kill(os.getpid(), signal.SIGKILL)
    print(n, flush=True)
    (folder / str(n)).write_text(str(n))

@click.command()
@click.option("--count", default=3)
@entrypoint(resumable=True)
def main(count):
    for n in range(count):
        write(scratch_dir(), n).result()
    print("".join(sorted(file.read_text() for file in scratch_dir().iterdir())))
    sys.exit(0)

main()
"""


def run_script(path, kill_at=""):
    env = {**os.environ, "KILL_AT": kill_at}
    ended = subprocess.run([sys.executable, path], env=env, capture_output=True, text=True)
    assert ended.returncode == (-signal.SIGKILL if kill_at else 0), ended.stderr
    return ended.stdout.split()


@pytest.mark.slow
def test_a_killed_command_resumes_with_its_files_and_is_not_taken_for_another(tmp_path):
    export, purge = tmp_path / "export.py", tmp_path / "purge.py"
    export.write_text(SCRIPT)
    purge.write_text(SCRIPT)
    assert run_script(export, kill_at="2") == ["0", "1"]
    assert run_script(purge, kill_at="1") == ["0"]
    assert len(list(tmp_path.glob("flowfn-scratch-*"))) == 2
    assert run_script(export) == ["2", "012"]
    assert run_script(export) == ["0", "1", "2", "012"]
    assert run_script(purge.rename(tmp_path / "moved.py")) == ["1", "2", "012"]
    assert not list(tmp_path.glob("flowfn-scratch-*"))


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt, lambda: SystemExit(1)])
def test_a_call_continues_the_run_that_stopped_and_then_begins_anew(error):
    ran, errors = [], [error()]
    step = task(lambda x: ran.append(x), name="step")

    @entrypoint(resumable=True)
    def job(x, previous=None):
        step(x).result()
        if errors:
            raise errors.pop()
        return x, previous

    with pytest.raises(type(errors[0])):
        job(1)
    assert [job(2), job(1), job(1)] == [(2, None), (1, None), (1, None)]
    assert ran == [1, 2, 1]


def test_an_async_call_is_answered_and_made_again():
    @entrypoint(resumable=True)
    async def job():
        return interrupt("How many?")

    with pytest.raises(RunPaused, match="flowfn answer job-") as caught:
        asyncio.run(job())
    job.thread(caught.value.outcome.thread_id).answer(3)
    assert asyncio.run(job()) == 3


def test_a_call_that_is_running_is_busy_and_an_inner_one_is_a_step():
    inner = entrypoint(lambda: 1, name="inner", resumable=True)

    @entrypoint(resumable=True)
    def job():
        with ThreadPoolExecutor() as pool:
            return inner(), type(pool.submit(job).exception())

    assert job() == (1, ThreadBusy)
    assert inner.threads() == []


def test_an_object_in_another_state_warns_that_nothing_was_resumed():
    class Job:
        def __init__(self, path, started):
            self.path, self.started = path, started

        @entrypoint(resumable=True)
        def run(self, limit):
            return interrupt("Go on?")

    def thread_of(job, limit=1):
        with pytest.raises(RunPaused) as caught:
            job.run(limit)
        return caught.value.outcome.thread_id

    first = thread_of(Job("a", 1.0))
    assert thread_of(Job("a", 1.0)) == first
    assert first not in (thread_of(Job("b", 2.0)), thread_of(Job("a", 2.0), limit=2))
    with pytest.warns(FlowWarning, match=r"identify\(Job, ignore=\['started'\]\)") as warned:
        assert thread_of(Job("a", 3.0)) != first
    assert warned[0].filename == __file__


def test_resumable_above_a_command_is_refused():
    with pytest.raises(UsageError, match="right above"):
        entrypoint(resumable=True)(click.command()(lambda: None))


@task
def fill():
    (scratch_dir() / "part").write_text("kept")
    return scratch_dir()


@entrypoint
def filed():
    folder = fill().result()
    interrupt("Go on?")
    return (folder / "part").read_text()


def paused(name="t"):
    thread = filed.thread(name)
    thread.run()
    return thread


@pytest.mark.parametrize(
    "end",
    [
        lambda thread: thread.resume(True),
        lambda thread: thread.cancel(),
        lambda thread: thread.delete(),
        lambda thread: flowfn.prune(filed._storage(), older_than=0, status="paused"),
    ],
)
def test_the_folder_is_private_and_goes_with_its_run(end, tmp_path):
    thread = paused()
    check_runs(filed)
    flowfn.prune(filed._storage(), older_than=0, status="paused", dry_run=True)
    [folder] = tmp_path.glob("flowfn-scratch-*")
    assert folder.stat().st_mode & 0o777 == 0o700
    end(thread)
    assert not folder.exists()


def test_a_missing_folder_stops_the_run_until_it_is_back(tmp_path):
    thread = paused()
    [folder] = tmp_path.glob("flowfn-scratch-*")
    shutil.move(folder, tmp_path / "elsewhere")
    check_runs(filed)
    with pytest.raises(StorageError, match=r"scratch folder .* is missing"):
        thread.resume(True)
    folder.symlink_to(tmp_path / "elsewhere")
    assert thread.resume().value == "kept"
    assert (tmp_path / "elsewhere" / "part").exists()


def test_a_fork_keeps_the_folder_and_a_redo_gets_it_back_empty(tmp_path):
    thread = paused()
    fork = thread.fork("fork")
    assert thread.resume(True).value == "kept"
    fork.resume()
    assert fork.resume(True).value == "kept"
    assert not list(tmp_path.glob("flowfn-scratch-*"))
    with pytest.warns(FlowWarning, match="empty now"):
        thread.redo("fill")
    thread.resume()
    assert thread.resume(True).value == "kept"


@pytest.mark.parametrize("checkpointer", [None, InMemorySaver()])
def test_the_folder_passes_through_continue_as_new(checkpointer):
    @entrypoint(checkpointer=checkpointer)
    def job(is_first):
        if is_first:
            fill().result()
            flowfn.continue_as_new(False)
        return scratch_dir(), (scratch_dir() / "part").read_text()

    folder, text = job(True)
    assert text == "kept"
    assert not folder.exists()


def test_check_replay_keeps_the_folder_for_its_replays():
    assert check_replay(filed, answers=[True]) == "kept"


def flow_in(module, name, saver):
    made = types.ModuleType(module)
    exec(f"def {name}(): return __name__", vars(made))
    return entrypoint(getattr(made, name), checkpointer=saver)


@pytest.mark.parametrize("name", ["main", "nightly_sync"])
def test_namesakes_keep_to_their_own_runs(name, saver):
    export, purge = flow_in("export", name, saver), flow_in("purge", name, saver)
    for number in range(30):
        export.thread(f"export-{number}").enqueue()
    purge.thread("purge").enqueue()
    with pytest.raises(ThreadConflict, match="of the module export"):
        purge.thread("export-0").run()
    assert [found.thread_id for found in check_runs(purge)] == ["purge"]
    Worker(purge, concurrency=1).run(until_idle=True)
    assert [each.value for each in purge.threads()] == ["purge"]
    assert {each.status for each in export.threads()} == {"queued"}
    Worker(purge, export).run(until_idle=True)
    assert {each.value for each in export.threads()} == {"export"}


@pytest.mark.parametrize(
    ("name", "is_still_there", "told"),
    [
        ("main", True, "ThreadConflict"),
        ("main", False, "FlowWarning"),
        ("job", True, "FlowWarning"),
        ("job", False, None),
    ],
)
@pytest.mark.slow
def test_a_flow_in_another_script(tmp_path, name, is_still_there, told):
    old, new = tmp_path / "old.py", tmp_path / "new.py"
    source = f"import flowfn\n@flowfn.entrypoint\ndef {name}(): return __file__\n"
    old.write_text(source + f"{name}.thread('t').enqueue()")
    new.write_text(source + f"print({name}.thread('t').run().status)")
    run_script(old)
    if not is_still_there:
        old.write_text(f"from new import {name}")
    ended = subprocess.run([sys.executable, new], capture_output=True, text=True)
    assert ended.stdout == ("" if told == "ThreadConflict" else "done\n")
    assert told in ended.stderr if told else not ended.stderr


@pytest.mark.slow
def test_flowfn_run_continues_a_resumable_call(tmp_path):
    (tmp_path / "app.py").write_text(
        "from flowfn import entrypoint, interrupt, task\n"
        "work = task(lambda n: print('work', n), name='work', inline=True)\n"
        "@entrypoint(resumable=True)\n"
        "def main(n: int): return work(n), interrupt('Go on?')\n"
    )

    def printed(n):
        command = [sys.executable, "-m", "flowfn", "run", tmp_path / "app.py", n]
        return subprocess.run(command, capture_output=True, text=True).stdout

    assert [printed("1"), printed("1"), printed("2")] == ["work 1\n", "", "work 2\n"]


def test_an_argument_that_moves_with_its_default_is_another_call():
    ran, errors = [], [ConnectionError(), ConnectionError()]
    step = task(lambda: ran.append(1), inline=True, name="step")

    def version(default):
        @entrypoint(resumable=True)
        def job(size=default):
            step()
            if errors:
                raise errors.pop()
            return size

        return job

    for size in 5, 6:
        with pytest.raises(ConnectionError):
            version(size)(size)
    assert [version(size)(size) for size in (5, 6)] == [5, 6]
    assert ran == [1, 1]


def test_the_options_of_a_click_group_tell_its_commands_calls_apart():
    ran, errors = [], [ConnectionError()]

    @click.group()
    @click.option("--db")
    def tool(db):
        pass

    @task(inline=True)
    def read():
        ran.append(click.get_current_context().parent.params["db"])
        return ran[-1]

    @tool.command()
    @click.pass_context
    @entrypoint(resumable=True)
    def sync(context):
        found = read()
        if errors:
            raise errors.pop()
        return found

    with pytest.raises(ConnectionError):
        tool(["--db", "a", "sync"], standalone_mode=False)
    assert [tool(["--db", db, "sync"], standalone_mode=False) for db in "ba"] == ["b", "a"]
    assert ran == ["a", "b"]
