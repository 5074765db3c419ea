"""The commands that import the user's code, each in a process of its own."""

import subprocess
import sys

import pytest

from tests.cli.support import COMMAND, NASTY, Terminal, flowfn, is_harmless, write

SHOP = """
    from dataclasses import dataclass

    @dataclass
    class Quote:
        total: int

    @task
    def quote(order):
        print("quoting")
        return Quote(12 * order.total)

    @entrypoint
    def order(qty: int):
        found = quote(Quote(qty)).result()
        assert isinstance(found, Quote)
        if interrupt(f"Charge {found.total}?", response_schema=bool):
            return found
        return interrupt("Why not?", response_schema=str)

    if __name__ == "__main__":
        print(order.thread("t").run(1).status)
"""


def script(path):
    return subprocess.run([sys.executable, path], capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize(("path", "target"), [("app.py", "app.py"), ("jobs/a.py", "jobs.a:order")])
def test_a_run_that_a_script_began_goes_on(path, target):
    write(path, SHOP)
    assert script(path) == "quoting\npaused\n"
    assert flowfn("resume", target, "t", "yes")[:2] == (0, "Quote(total=12)\n")


def test_a_script_goes_on_with_a_run_that_the_command_began():
    write("app.py", SHOP)
    paused = flowfn("run", "app.py", "1", "-t", "t", "--json")
    assert (paused.code, paused.json["waits"][0]["preview"]) == (3, "'Charge 12?'")
    assert script("app.py") == "paused\n"
    assert flowfn("resume", "app.py", "t", "y", "--json").json["value"] == {"total": 12}


def test_it_asks_at_a_terminal(cli):
    write("app.py", SHOP)
    terminal = Terminal("run", "app.py", "2", "-t", "t")
    for keys in ("\n", "maybe\n", "no\n", "\x04"):
        terminal.type(keys)
    code, screen = terminal.finish()
    assert code == 3
    for text in ("Charge 24?", "must be a boolean", "Why not?", "flowfn resume app.py t ANSWER"):
        assert text in screen
    terminal = Terminal("resume", "app.py", "t")
    terminal.type("no\n")
    assert terminal.finish()[0] == 0
    assert cli("show", "t", "--json").json["summary"] == "'no'"


def test_ctrl_c_at_the_prompt_leaves_the_question(cli):
    write("app.py", SHOP)
    terminal = Terminal("run", "app.py", "2", "-t", "t", "--json")
    terminal.press_ctrl_c()
    code, screen = terminal.finish()
    assert (code, "Traceback" in screen) == (130, False)
    assert cli("show", "t", "--exit-status").code == 3


def test_a_failure_shows_its_traceback_as_text():
    source = f"""
        @entrypoint
        def job():
            text = interrupt({NASTY!r})
            raise flowfn.UsageError(text + {NASTY!r})
    """
    write("app.py", source)
    terminal = Terminal("run", "app.py", NO_COLOR="1")
    terminal.type("x\n")
    code, screen = terminal.finish()
    assert code == 1
    assert "raise flowfn.UsageError(text" in screen
    assert "\x1b]" not in screen and "\x1b[2J" not in screen and "\u202e" not in screen


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run missing.py", "There is no file"),
        ("run missing.module:flow", "There is no module"),
        ("run app.py:quote", "is not under @entrypoint. The flows there: order"),
        ("run app.py", "missing 1 required"),
        ("run bad.py", "ValueError"),
        ("resume app.py t", "There is no checkpointer"),
        ("check app.py", "There is no checkpointer"),
    ],
)
def test_misuse(folder, arguments, message):
    write("app.py", SHOP)
    write("bad.py", f"raise ValueError({NASTY!r})")
    code, _, err = flowfn(*arguments.split())
    assert (code, message in err, is_harmless(err)) == (2, True, True), err
    assert not (folder / "default.db").exists()


def test_a_worker_keeps_the_schedules_and_stops_on_sigterm():
    source = """
        @entrypoint
        def tick():
            print("tick", flush=True)

        schedules = [flowfn.Schedule(tick, "* * * * * *")]
    """
    write("app.py", source)
    with subprocess.Popen([*COMMAND, "worker", "-q", "app.py"], stdout=subprocess.PIPE) as worker:
        assert worker.stdout.readline() == b"tick\n"
        worker.terminate()
        assert worker.wait() == 0


def test_check_and_the_way_out_of_a_mismatch():
    write("app.py", SHOP)
    script("app.py")
    write("app.py", SHOP.replace("Quote(qty)", "Quote(qty + 1)"))
    checked = flowfn("check", "app.py", "--json")
    assert (checked.code, checked.json[0]["verdict"]) == (1, "mismatch")
    resumed = flowfn("resume", "app.py", "t")
    assert (resumed.code, "--on-mismatch reuse" in resumed.err) == (1, True)
    assert flowfn("resume", "app.py", "t", "--on-mismatch", "reuse").code == 3


def test_a_run_in_memory_is_not_said_to_be_kept():
    write("app.py", "ask = entrypoint(checkpointer=flowfn.InMemorySaver())(lambda: interrupt(1))")
    paused, queued = flowfn("run", "app.py"), flowfn("run", "app.py", "--enqueue")
    assert (paused.code, queued.code) == (3, 2)
    assert "in memory" in paused.err
    assert "To continue" not in paused.err


def test_a_value_that_cannot_be_printed_does_not_fail_the_command():
    write("app.py", "huge = entrypoint(lambda: type('Shy', (), {'__repr__': lambda s: 1 / 0})())")
    done = flowfn("run", "app.py")
    assert (done.code, "Shy" in done.out) == (0, True)


def test_a_worker_keeps_schedules_in_a_dict():
    source = """
        tick = entrypoint(lambda: None)
        SCHEDULES = {"nightly": flowfn.Schedule(tick, "30 2 * * *")}
    """
    write("app.py", source)
    assert "Keeping <Schedule" in flowfn("worker", "app.py", "--until-idle").err
