"""`flowfn eval` and `flowfn backtest`."""

import sys
from pathlib import Path

import pytest

from tests.cli.support import NASTY, is_harmless, write

APP = """
    @task
    def price(qty: int) -> int:
        print("pricing")
        return {price}

    @entrypoint
    def order(item: str, qty: int) -> int:
        return price(qty).result()

    def exact(output, expected):
        return output == expected

    def broken(output):
        raise ValueError({nasty!r})

    SCORERS = [exact]
    CASES = [{{"item": "pen", "qty": 1, "expected": 10}}]
"""


@pytest.fixture
def app(cli, monkeypatch):
    """Run a command in this process, on an `eval_app.py` that is imported afresh."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr("flowfn._cli.terminal.show_log", lambda level: None)
    monkeypatch.setenv("FLOWFN_CHECKPOINTER", str(Path("runs.db").absolute()))
    Path("cases.csv").write_text("Item;Qty;Expected\npen;1;10\nink;20;200\n")

    def run(command, price="10 * qty"):
        write("eval_app.py", APP.format(price=price, nasty=NASTY))
        try:
            return cli(*command.split())
        finally:
            sys.modules.pop("eval_app", None)

    return run


EVAL = "eval eval_app.py cases.csv -s exact"
CAPPED = "min(10 * qty, 99)"


def test_a_threshold_sets_the_exit_code(app):
    passed = app(f"{EVAL} --min exact=100%")
    assert passed.code == 0 and "2 cases: 2 ok" in passed.out
    failed = app(f"{EVAL} --min exact=0.9 --json", CAPPED)
    assert failed.code == 1 and failed.json["means"]["exact"]["value"] == 0.5
    assert failed.json["problems"] == ["The mean of exact is 0.5, which is below 0.9."]
    assert app(f"{EVAL} --min exakt=0").code == 1
    assert app("eval eval_app.py eval_app.py:CASES -s SCORERS --min exact=1").code == 0


def test_errors_fail_unless_they_are_allowed(app):
    spoilt = app(f"{EVAL} -s eval_app.py:broken")
    assert spoilt.code == 1 and "--max-errors allows 0" in spoilt.err
    assert is_harmless(spoilt.out + spoilt.err)
    assert app(f"{EVAL} --min exact=1", "10 // (20 - qty) + 10").code == 1
    assert app(f"{EVAL} --min exact=1 --max-errors 1", "10 // (20 - qty) + 10").code == 0


def test_evaluations_are_listed_shown_and_compared(app):
    Path("main.json").write_text(app(f"{EVAL} --name main --json").out)
    worse = app(f"{EVAL} --name capped --against main --max-drop exact=0.1", CAPPED)
    assert worse.code == 1 and "1 worse, 1 same" in worse.out
    capped, main = app("eval ls --json").json
    assert (capped["name"], main["means"]["exact"]["value"]) == ("capped", 1)
    assert "exact 0.5" in app("eval ls").out
    assert app(f"eval show {capped['id'][:8]} --min exact=0.6").code == 1
    assert app("eval show main.json").out == app("eval show main").out
    assert app("eval compare main.json capped --json").json["pairs"][0]["id"] == "2"
    assert app("eval compare capped main --max-drop exact=0").code == 0


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"{EVAL} --min 0.9", "is not SCORE=NUMBER"),
        (f"{EVAL} --min exact=nan", "is not SCORE=NUMBER"),
        (f"{EVAL} -s exakt", "There is no `exakt`"),
        (f"{EVAL} --max-drop exact=0", "go with --against"),
        (f"{EVAL} --against gone.json", "cannot be read"),
        ("eval eval_app.py gone.csv", "cannot be read"),
        ("eval ls", "There is no checkpointer"),
        ("backtest eval_app.py", "There is no checkpointer"),
    ],
)
def test_misuse_is_refused_before_anything_is_stored(app, command, message):
    refused = app(command)
    assert refused.code == 2 and message in refused.err
    assert not Path("runs.db").exists()


def test_a_backtest_tells_which_runs_would_differ(app):
    app("run eval_app.py pen 1 --thread small")
    app("run eval_app.py ink 20 --thread large --label size=large")
    unchanged = app("backtest eval_app.py --max-changed 0 --since 1h")
    assert unchanged.code == 0 and "2 same" in unchanged.out and "pricing" not in unchanged.out
    rerun = "backtest eval_app.py --rerun price -s exact"
    changed = app(f"{rerun} --max-changed 0 --json", CAPPED)
    assert changed.code == 1 and changed.json["counts"] == {"changed": 1, "same": 1}
    assert "1 run: 1 changed" in app(f"{rerun} --label size=large", CAPPED).out
    assert app(f"{rerun} --max-changed 1", CAPPED).code == 0
    assert app("backtest eval_app.py --label size=none").code == 1


def test_the_runs_of_cases_are_listed_and_retried_only_if_asked_for(app):
    assert app(EVAL, "1 // (qty - 1)").code == 1
    assert [each["flow"] for each in app("ls --json").json] == ["flowfn.evaluate"]
    assert [each["status"] for each in app("ls --label case=1 --json").json] == ["failed"]
    retried = app("retry --status failed --yes --json")
    assert (retried.code, retried.json["matched"]) == (0, 0)


def test_a_case_that_exits_with_0_does_not_pass_the_build(app):
    assert app(f"{EVAL} --min exact=1", "__import__('sys').exit(0)").code == 1
