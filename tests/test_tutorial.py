"""Follow the tutorial as a reader does: save each version of book.py, and type each command."""

import os
import re
import shlex
import subprocess
import sys

import pytest

from tests.test_docs import ROOT, matches, read

FILE_OR_COMMANDS = re.compile(r"(?ms)^```(?:python\n(# book\.py\n.*?)|console\n(.*?))^```")
COMMAND_AND_OUTPUT = re.compile(r"(?m)^\$ (.*)\n((?:[^$].*\n)*)")
SHELL = f"""
python() {{ {shlex.quote(sys.executable)} "$@"; }}
flowfn() {{ python -m flowfn "$@"; }}
"""


@pytest.mark.slow
def test_the_commands_print_what_is_shown(tmp_path):
    env = {**os.environ, "PYTHONPATH": str(ROOT), "PYTHONUTF8": "1", "LC_ALL": "C.UTF-8"}
    del env["FLOWFN_CHECKPOINTER"]
    typed = 0
    for source, transcript in FILE_OR_COMMANDS.findall(read(ROOT / "docs" / "tutorial.md")):
        if source:
            (tmp_path / "book.py").write_text(source, encoding="utf-8")
        for command, shown in COMMAND_AND_OUTPUT.findall(transcript):
            printed = subprocess.run(
                SHELL + command,
                shell=True,
                cwd=tmp_path,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
            ).stdout
            # Each shell has its own way to say that a process was killed.
            printed = re.sub(r"(?m)^.*Killed.*$", "Killed", printed)
            assert matches(shown, printed), f"$ {command}\n{printed}"
            typed += 1
    assert typed > 5
