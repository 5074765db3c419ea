"""The commands that need only the database."""

import os
import sqlite3
import subprocess
from contextlib import closing
from dataclasses import dataclass
from importlib import metadata

import pytest

import flowfn
from flowfn import RetryPolicy, SqliteSaver, entrypoint, interrupt, task
from tests.cli.support import COMMAND, NASTY, Terminal, is_harmless

loaded = []


@task
def quote(n):
    return 12 * n


@entrypoint
def order(n):
    total = quote(n).result()
    return interrupt(f"Charge {total}?", response_schema=bool, key="charge")


def test_ls_is_newest_first_and_filters(cli):
    for name in "bca":
        order.thread(name, labels={"who": name}).run(1)
    order.thread("c").resume(True)

    def listed(*options):
        return "".join(each["thread_id"] for each in cli("ls", "--json", *options).json)

    assert [listed(), listed("-n", 2), listed("-n", 0)] == ["acb", "ac", "acb"]
    assert [listed("-s", "paused,failed"), listed("-l", "who=b")] == ["ab", "b"]
    assert listed("--flow", "other") == ""
    assert "--limit 0" in cli("ls", "-n", 2).err
    assert cli("ls").out.splitlines()[2].split()[:3] == ["c", "order", "done"]


@pytest.mark.parametrize("command", ["ls", "show t", "answer t 1", "prune --older-than 1d"])
def test_no_database_is_made(cli, folder, command):
    with closing(sqlite3.connect("app.db")) as connection:
        connection.execute("CREATE TABLE users (name)")
    (folder / "notes.txt").write_text("not a database")
    (folder / "empty").touch()
    before = {path: path.read_bytes() for path in folder.iterdir()}
    for db in ([], *(["--db", name] for name in ("new/runs.db", *before))):
        assert cli(*command.split(), *db).code == 2
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_show(cli):
    @task(retry_policy=RetryPolicy(max_attempts=2, initial_interval=0, retry_on=ValueError))
    def flaky():
        raise ValueError("down")

    entrypoint(lambda: (flaky().exception(), order(2))).thread("t").run()
    shown = cli("show", "t")
    assert shown.code == 0
    for text in (
        "try 2: ValueError: down",
        "   ├─ quote(n=2): done in",
        "Question charge: 'Charge",
    ):
        assert text in shown.out
    assert cli("show", "t", "--exit-status").code == 3
    assert cli("show", "t", "--mermaid").out.startswith("graph TD;")
    data = cli("show", "t", "--json").json
    assert [step["attempts"] for step in data["steps"]] == [2, 1, 1, 1]
    assert data["waits"][0]["schema"] == {"type": "boolean"}


def spring():
    loaded.append(True)


class Trap:
    def __reduce__(self):
        return spring, ()


@dataclass
class Form:
    ok: bool


def test_nothing_is_unpickled(cli, monkeypatch):
    flow = entrypoint(lambda x: (task(Trap)().result(), interrupt(Trap(), response_schema=Form)))
    flow.thread("t").run(Trap())
    entrypoint(lambda: Trap()).thread("done").run()
    loaded.clear()
    with monkeypatch.context() as patch:
        patch.setattr("flowfn._codec.pickling.loads", loaded.append)
        for command in ("ls", "show t", "show done --json", "fork t u", "send t a 1", "cancel u"):
            assert cli(*command.split()).code == 0
        assert cli("answer", "t", '{"ok": "no"}').code == 2
        assert cli("answer", "t", '{"ok": false}').code == 0
    assert loaded == []
    assert flow.thread("t").resume().value[1] == Form(False)


def test_answers_go_by_key_or_id_and_may_be_repeated(cli):
    ask = task(lambda key, schema: interrupt("?", key=key, response_schema=schema))
    flow = entrypoint(lambda: [f.result() for f in [ask("word", str), ask("number", int)]])
    number = flow.thread("t").run().interrupts[1]
    assert "--to" in cli("answer", "t", "no").err
    for _ in range(2):
        assert cli("answer", "t", "no", "--to", "word", "--by", "ada").code == 0
    assert cli("answer", "t", "yes", "--to", "word").code == 2
    assert cli("answer", "t", "-5", "--too").code == 2
    assert cli("answer", "t", "-5", "--to", number.id[:8]).code == 0
    assert flow.thread("t").resume().value == ["no", -5]
    assert "by ada" in cli("show", "t").out


def test_a_signed_database_needs_its_secret(cli, monkeypatch):
    with SqliteSaver(os.environ["FLOWFN_CHECKPOINTER"], secret="right") as saver:
        flow = entrypoint(lambda: (interrupt("?"), flowfn.receive("news")), checkpointer=saver)
        flow.thread("t").run()
        assert cli("show", "t").code == 0
        for secret, code in (("", 2), ("wrong", 2), ("right", 0)):
            monkeypatch.setenv("FLOWFN_SECRET", secret)
            assert cli("answer", "t", "no").code == cli("send", "t", "news", 7).code == code
        assert flow.thread("t").resume().value == (False, 7)


def test_redo_fork_cancel_and_prune(cli):
    order.thread("t").run(1)
    first, second = order.thread("t").steps()
    assert cli("fork", "t", "u", "--before", second.id[:8]).code == 0
    assert [step.name for step in order.thread("u").steps()] == ["quote"]
    assert cli("redo", "t").code == cli("redo", "t", "nothing").code == 2
    assert "Voided 2 steps" in cli("redo", "t", first.id[:8]).out
    assert cli("cancel", "t", "--json").json["status"] == "cancelled"
    assert cli("show", "t", "--exit-status").code == 4
    assert cli("prune", "--older-than", "30").code == cli("prune", "--older-than", "6M").code == 2
    assert cli("prune", "--older-than", "1 day", "--json").json["runs"] == 0
    for options in (["--dry-run"], []):
        assert cli("prune", "--older-than", "0s", "--json", *options).json["threads"] == ["t"]
    assert cli("show", "t").code == cli("send", "t", "news", 1).code == 2


@pytest.fixture
def nasty():
    @task(name="[red]x[/]")
    def fail(text):
        raise ValueError(text)

    def body():
        fail(NASTY).exception()
        return interrupt(ValueError(NASTY), response_schema={"enum": [NASTY]})

    entrypoint(body, name="[red]x[/]").thread(NASTY, labels={NASTY: NASTY}).run()


def test_stored_text_stays_text(cli, nasty):
    show = ["show", NASTY]
    for command in (
        *(["ls"], ["ls", "--json"], show, [*show, "--json"], [*show, "--mermaid"]),
        *(["answer", NASTY, "x"], ["ls", "-s", NASTY], [NASTY], ["cancel", NASTY]),
        ["prune", "--older-than", "0s", "--dry-run"],
    ):
        _, out, err = cli(*command)
        assert "red" in out + err
        assert is_harmless(out + err), command


@pytest.mark.slow
def test_a_terminal_gets_color_unless_it_is_refused(nasty):
    _, colored = Terminal("show", NASTY).finish()
    assert "\x1b[33mpaused" in colored
    assert "[red]x[/] \\x1b]0;title\\x07\\x1b[2J\\x9b1m\\u202e\\r:smile:" in colored
    assert is_harmless(Terminal("ls", NO_COLOR="1").finish()[1])


@pytest.mark.slow
def test_a_closed_pipe_is_quiet():
    order.thread("t").run(1)
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*COMMAND, "ls"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_the_version_is_the_installed_one(cli):
    assert cli("--version")[:2] == (0, f"flowfn {metadata.version('flowfn')}\n")
