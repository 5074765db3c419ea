import json
import os
import re
import subprocess
import sys
from pathlib import Path

from tests.hosts.support import ROOT

USAGE = Path(__file__).with_name("usage.py")
LINES = dict(enumerate(USAGE.read_text().splitlines(), 1))
WRONG = {number for number, line in LINES.items() if line.endswith("# wrong")}


def check(*command):
    env = {**os.environ, "PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}  # Else it looks for updates.
    command = [sys.executable, "-m", *command, str(USAGE)]
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True).stdout


def assert_only_the_wrong_lines(errors):
    assert [(LINES[line], text) for line, text in errors if line not in WRONG] == []
    assert [LINES[line] for line in WRONG - {line for line, _ in errors}] == []


def test_mypy():
    report = check("mypy", "--strict")  # With the options of `mypy` itself, it shares its cache.
    errors = re.findall(r"usage\.py:(\d+): error: (.*)", report)
    assert_only_the_wrong_lines([(int(line), text) for line, text in errors])


def test_pyright():
    report = json.loads(check("pyright", "--outputjson", "--pythonpath", sys.executable))
    errors = [each for each in report["generalDiagnostics"] if each["severity"] == "error"]
    assert_only_the_wrong_lines([(e["range"]["start"]["line"] + 1, e["message"]) for e in errors])
