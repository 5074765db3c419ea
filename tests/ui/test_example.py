import os
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_the_example_serves_varied_runs_and_leaves_nothing_behind(tmp_path):
    (home := tmp_path / "home").mkdir()
    env = {**os.environ, "PYTHONPATH": str(ROOT), "TMPDIR": str(home)}
    command = [sys.executable, ROOT / "examples" / "web_page.py", "--port", "0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=home, env=env, **pipes) as example:
        try:
            address = httpx.URL(example.stdout.readline().strip())
            with httpx.Client(follow_redirects=True, trust_env=False) as client:
                inbox = client.get(address).text
                failed = client.get(address.join("/runs?status=failed")).text
                doubted = client.get(address.join("/run?thread=stocktake-march")).text
                evaluated = client.get(address.join("/evaluations")).text
        finally:
            example.send_signal(signal.SIGTERM)
            errors = example.communicate(timeout=60)[1]
    assert "5 questions are waiting" in inbox
    assert "The bank did not answer" in failed
    assert "three keywords" in evaluated and "five keywords" in evaluated
    assert "1 doubt" in doubted
    assert (example.returncode, "Traceback" in errors) == (0, False), errors
    assert not list(home.iterdir())
