import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import flowfn


@pytest.fixture
def python(tmp_path):
    """Write `files` to `tmp_path`, run a new Python process there, and return its output."""

    def run(*arguments, files=None, **variables):
        for name, source in (files or {}).items():
            path = tmp_path / name
            path.parent.mkdir(exist_ok=True)
            path.write_text(textwrap.dedent(source))
        root = str(Path(flowfn.__file__).parent.parent)
        done = subprocess.run(
            [sys.executable, "-B", *map(str, arguments)],
            cwd=tmp_path,
            env={**os.environ, "PYTHONPATH": root, **variables},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run
