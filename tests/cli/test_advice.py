"""What the commands tell the user to do next works as printed, and repeats no work."""

import linecache
import os
import re
import subprocess
import sys
from pathlib import Path
from urllib.error import URLError

import pytest

from flowfn import Worker, entrypoint, interrupt, task
from tests.cli.support import NASTY, flowfn, is_harmless, write

JOB = """
    import os

    @task(inline=True)
    def pay(what):
        with open("paid", "a") as file:
            file.write(what)

    @entrypoint(resumable=True)
    def job(how: str):
        pay(how[0])
        if how == "fail":
            os.stat("fixed")
        elif how == "crash" and not os.path.exists("fixed"):
            os._exit(1)
        elif how == "ask":
            interrupt("Go on?")
        elif how == "receive":
            flowfn.receive("it's\\xa0\\x1b!")
        pay(".")
"""


def follow(said):
    """Paste the printed command into a shell."""
    [command] = re.findall("To continue: (.*)", said.err)
    define = f'flowfn() {{ "{sys.executable}" -m flowfn "$@"; }}'
    return subprocess.run(["bash", "-c", f"{define}; {command}"], capture_output=True).returncode


@pytest.mark.parametrize(
    ("how", "options"),
    [
        ("fail", ["-t", "t"]),
        ("fail", []),
        ("crash", ["-t", "t"]),
        ("ask", ["-t", "t"]),
        ("queued", ["-t", "t"]),
        ("receive", ["-t", f"-{NASTY}"]),
    ],
    ids=ascii,
)
def test_enqueueing_an_unfinished_run_again_adds_none(cli, how, options):
    write("app.py", JOB)
    flowfn("run", "app.py", how, *options, *["--enqueue"] * (how == "queued"))
    Path("fixed").touch()
    said = flowfn("run", "app.py", how, *options, "--enqueue")
    assert (said.code, "--new" in said.err, is_harmless(said.err)) == (0, True, True)
    assert ("is queued" in said.err) == (how in ("fail", "queued"))
    assert follow(said) == 0
    assert [each["status"] for each in cli("ls", "--json").json] == ["done"]
    assert Path("paid").read_text() == f"{how[0]}."


def test_a_run_in_line_says_what_it_waits_behind(cli):
    write("app.py", JOB)
    flowfn("run", "app.py", "ask", "-t", "t")
    said = flowfn("run", "app.py", "ask", "-t", "t", "--enqueue", "--new")
    assert "It waits behind job(how='ask'), which is paused." in said.err
    assert follow(said) == 0
    assert (Path("paid").read_text(), cli("ls", "--json").json[0]["status"]) == ("a.", "queued")


def test_redo_failed_hands_the_run_to_the_workers(cli):
    paid = []
    pay, look_up = task(lambda: paid.append(1), name="pay"), task(os.stat)
    flow = entrypoint(lambda: (pay().result(), look_up("fixed").result()))
    with pytest.raises(FileNotFoundError):
        flow.thread("t").run()
    Path("fixed").touch()
    assert "is queued" in cli("redo", "t", "--failed").out
    Worker(flow).run(until_idle=True)
    assert "is done" in cli("redo", "t", "--failed").out
    assert paid == [1]


@pytest.mark.parametrize("keys", [("same", "same"), ("a\xa0b", NASTY)], ids=["shared", "unseen"])
def test_questions_are_offered_by_id_where_the_key_would_not_do(cli, keys):
    ask = task(lambda n: interrupt(n, key=keys[n]))
    thread = entrypoint(lambda: [each.result() for each in [ask(0), ask(1)]]).thread("t")
    ids = [each.id for each in thread.run().interrupts]
    refusal, shown = cli("answer", "t", "yes").err, cli("show", "t").out
    assert all(each in refusal for each in ids) and is_harmless(refusal + shown)
    for value, name in enumerate(re.findall(r"^Question (\w+)", shown, re.MULTILINE)):
        assert cli("answer", "t", value, "--to", name).code == 0
    assert thread.resume().value == [0, 1]


def test_show_gives_the_traceback_and_the_database_holds_no_source(cli, folder):
    source = f"""
        @task
        def fetch():
            return dict(password="hunter2")["missing"]

        @entrypoint
        def job():
            try:
                fetch().result()
            except KeyError as error:
                raise ValueError({NASTY!r}) from error
    """
    write("app.py", source)
    assert flowfn("run", "app.py", "-t", "t").code == 1
    shown = cli("show", "t").out
    order = (
        "line 6, in fetch",
        "hunter2",
        "KeyError: 'missing'",
        "cause",
        "line 13, in job",
        "Value",
    )
    assert re.search(".*".join(order), shown, re.DOTALL) and is_harmless(shown)
    assert not any(b"hunter2" in path.read_bytes() for path in folder.glob("default.db*"))
    write("app.py", source.replace("hunter2", "another"))
    linecache.clearcache()
    edited = cli("show", "t", "--json").json["traceback"]
    assert "line 6, in fetch\nKeyError" in edited and "raise ValueError" in edited
    cli("redo", "t", "--failed")
    assert cli("show", "t", "--json").json["traceback"] is None


def test_a_traceback_is_stored_without_a_clients_credentials(cli, folder):
    @entrypoint
    def job():
        try:
            raise URLError("https://shop.example/?api_key=hunter2hunter2")
        except URLError as error:
            raise RuntimeError(f"no stock: {error}") from error

    with pytest.raises(RuntimeError):
        job.thread("t").run()
    assert not any(b"hunter2" in path.read_bytes() for path in folder.glob("default.db*"))
    assert cli("show", "t", "--json").json["traceback"].count("api_key=***") == 2
