"""The `console` blocks of docs/cli.md run in order, and print what they show."""

import os
import re
import shlex
import subprocess

import pytest

from tests.cli.support import COMMAND, ROOT
from tests.test_docs import BLOCK, matches, read


@pytest.mark.slow
def test_the_commands_print_what_is_shown(folder, monkeypatch):
    page = read(ROOT / "docs" / "cli.md")
    (folder / "shop.py").write_text(BLOCK.search(page)["code"], encoding="utf-8")
    monkeypatch.delenv("FLOWFN_CHECKPOINTER")
    transcript = "".join(re.findall(r"(?ms)^```console\n(.*?)^```", page))
    commands = re.findall(r"(?m)^\$ (.*)\n((?:[^$].*\n)*)", transcript)
    assert len(commands) > 10
    for command, shown in commands:
        printed = subprocess.run(
            f'flowfn() {{ {shlex.join(COMMAND)} "$@"; }}; {command}',
            shell=True,
            env={**os.environ, "PYTHONUTF8": "1", "PYTHONUNBUFFERED": "1"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
        ).stdout
        assert matches(shown, printed), f"$ {command}\n{printed}"
