"""Maps beside other branches, cancelled, interrupted and watched on a terminal."""

import asyncio
import os
import re
import signal
import subprocess
import sys
import textwrap
from contextlib import suppress

import anyio
import pytest

from flowfn import UsageError, asleep, entrypoint, interrupt, task
from tests.hosts.support import LOOPS, PATIENCE, ROOT, call, script

each_loop = pytest.mark.parametrize("loop", LOOPS)


@task
def double(number):
    return 2 * number


@task
def ask(question):
    return interrupt(question)


def test_the_iterable_may_wait_for_a_task_that_pauses(saver):
    def items():
        yield 1
        yield ask("And?").result()

    thread = entrypoint(checkpointer=saver)(lambda: double.map(items())).thread("t")
    assert thread.run().status == "paused"
    assert thread.resume(5).value == [2, 10]


@each_loop
@pytest.mark.parametrize(("wait", "status"), [(ask, "paused"), (asleep, "sleeping")])
def test_an_async_iterable_may_await_a_step_that_pauses(saver, loop, wait, status):
    async def items():
        yield 1
        await wait(3600)
        yield 2

    @entrypoint(checkpointer=saver)
    async def flow():
        return await double.amap(items())

    assert call(loop, flow.thread("t"), "run").status == status
    assert [step.status for step in flow.thread("t").steps()][:2] == ["done", "waiting"]


@each_loop
def test_a_slow_async_iterable_is_read_to_its_end_though_items_pause(saver, loop):
    async def items():
        for number in range(5):
            for _ in range(50):
                await anyio.lowlevel.checkpoint()
            yield number

    @entrypoint(checkpointer=saver)
    async def flow():
        return await ask.amap(items(), concurrency=1)

    assert len(call(loop, flow.thread("t"), "run").interrupts) == 5


@each_loop
def test_maps_in_parallel_branches_finish_though_another_pauses(saver, loop):
    ran = []

    @task
    async def work(number):
        ran.append(number)
        return -number

    @entrypoint(checkpointer=saver)
    async def flow():
        found = {}

        async def branch(name, begin):
            found[name] = await begin()

        async with anyio.create_task_group() as group:
            group.start_soon(branch, "answer", lambda: ask("Well?"))
            group.start_soon(branch, "low", lambda: work.amap(range(300), concurrency=3))
            group.start_soon(branch, "high", lambda: work.amap(range(300, 400)))
        return found

    assert call(loop, flow.thread("t"), "run").status == "paused"
    assert len(ran) == 400
    found = call(loop, flow.thread("t"), "resume", "yes").value
    assert found["low"] + found["high"] == [-number for number in range(400)]
    assert len(ran) == 400


@each_loop
def test_a_cancelled_map_cancels_its_items_and_starts_no_more(saver, loop):
    began, stopped, scopes = [], [], []

    @task
    async def hang(number):
        began.append(number)
        if len(began) == 3:
            scopes[0].cancel()
        try:
            await anyio.sleep_forever()
        finally:
            stopped.append(number)

    @entrypoint(checkpointer=saver)
    async def flow():
        with anyio.CancelScope() as scope:
            scopes.append(scope)
            await hang.amap(range(100), concurrency=3)
        return await double(4)

    assert call(loop, flow.thread("t"), "run").value == 8
    assert sorted(began) == sorted(stopped) == [0, 1, 2]
    assert [step.status for step in flow.thread("t").steps()] == ["cancelled"] * 3 + ["done"]


def test_a_map_that_timed_out_times_out_again_on_replay(saver):
    began = []

    @task
    async def hang(number):
        began.append(number)
        await asyncio.Event().wait()

    @entrypoint(checkpointer=saver)
    async def flow():
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(hang.amap(range(9), concurrency=2), 0.05)
        return interrupt("Too slow. What now?")

    flow.thread("t").run()
    before = list(began)
    assert flow.thread("t").resume("stop").value == "stop"
    assert began == before


def test_a_cancelled_thread_stops_an_endless_map(saver):
    @task
    def work(number):
        if number == 20:
            thread.cancel()

    thread = entrypoint(checkpointer=saver)(lambda: work.map(range(10**12))).thread("t")
    assert thread.run().status == "cancelled"


def test_a_blocking_map_on_an_event_loop_is_refused(saver):
    @entrypoint(checkpointer=saver)
    async def flow():
        return double.map([1])

    with pytest.raises(UsageError, match=r"await double\.amap"):
        flow.thread("t").run()


INTERRUPTED = """
    import asyncio, signal, sys, threading
    from flowfn import entrypoint, task
    from tests.hosts.support import call

    caller, stuck_at = sys.argv[1], int(sys.argv[2])

    @task
    def work(number):
        print(number)
        if number == stuck_at:
            threading.Event().wait()
        return number

    def flow():
        return sum(work.map(range(6), concurrency=1))

    async def aflow():
        if caller == "asyncio":
            # Until a loop has a handler, it may sleep through a signal that comes as it dozes off.
            asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, print)
        return sum(await work.amap(range(6), concurrency=1))

    thread = entrypoint(checkpointer="runs.db")(flow if caller == "sync" else aflow).thread("t")
    print(call(caller, thread, "run").value)
"""


@pytest.mark.parametrize("caller", ["sync", *LOOPS])
@pytest.mark.slow
def test_ctrl_c_stops_a_map_and_keeps_what_is_done(tmp_path, caller):
    with script(tmp_path, INTERRUPTED, caller, "3") as process:
        assert [process.stdout.readline() for _ in range(4)][-1] == "3\n"
        process.send_signal(signal.SIGINT)
        out, err = process.communicate(timeout=PATIENCE)
    assert (out, "KeyboardInterrupt" in err) == ("", True)
    with script(tmp_path, INTERRUPTED, caller, "-1") as process:
        assert process.communicate(timeout=PATIENCE) == ("3\n4\n5\n15\n", "")


def on_terminal(folder, source, *args):
    """The lines that a script draws on a terminal, and all that it sends there."""
    (folder / "script.py").write_text(textwrap.dedent(source))
    screen, terminal = os.openpty()
    env = {**os.environ, "PYTHONPATH": str(ROOT), "TERM": "xterm", "COLUMNS": "120"}
    command = [sys.executable, "-W", "error", "script.py", *args]
    with subprocess.Popen(command, cwd=folder, env=env, stderr=terminal) as process:
        os.close(terminal)
        sent = b""
        with open(screen, "rb", buffering=0) as reader, suppress(OSError):
            while chunk := reader.read(4096):
                sent += chunk
    assert process.returncode == 0, sent
    return re.split(r"[\r\n]+", re.sub(r"\x1b\[[\d;?]*[A-Za-z]", "", sent.decode()).strip()), sent


@pytest.mark.slow
def test_the_bar_starts_from_what_is_done(tmp_path):
    source = r"""
        import os, sys
        from flowfn import entrypoint, task

        @task
        def work(number):
            if number == int(sys.argv[1]):
                os._exit(0)
            return 1 / (number - 8)

        @entrypoint(checkpointer="runs.db")
        def flow():
            title = "[bold]rows\x1b]0;title\x07"
            work.map(range(10), concurrency=1, progress=title, return_exceptions=True)

        flow.thread("t").run()
    """
    assert " 0/10" in on_terminal(tmp_path, source, "6")[0][0]
    lines, sent = on_terminal(tmp_path, source, "-1")
    assert re.search(r"\[bold\]rows.* 6/10", lines[0])
    assert "10/10 1 failed" in lines[-1]
    assert b"\x1b]" not in sent
    assert sent.rindex(b"\x1b[?25h") > sent.rindex(b"\x1b[?25l"), "the cursor is left hidden"


@pytest.mark.slow
def test_the_bars_of_inner_maps_do_not_pile_up(tmp_path):
    source = """
        from flowfn import task

        cell = task(name="cell")(lambda number: number)
        line = task(name="line")(lambda number: cell.map(range(2), progress=True))
        line.map(range(8), concurrency=1, progress=True)
    """
    lines, _ = on_terminal(tmp_path, source)
    assert any(line.startswith("cell") for line in lines)
    assert re.match("line .* 8/8", lines[-1])


def test_there_is_no_bar_without_a_terminal(capfd):
    assert double.map([1], progress=True) == [2]
    assert capfd.readouterr() == ("", "")
