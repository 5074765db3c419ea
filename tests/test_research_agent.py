import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def run(*arguments, typed=""):
    command = [sys.executable, "-W", "error", ROOT / "examples" / "research_agent.py", *arguments]
    env = {**os.environ, "PYTHONPATH": str(ROOT), "PYTHONUTF8": "1"}
    done = subprocess.run(command, input=typed, env=env, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_it_reports_what_the_files_say(tmp_path):
    (tmp_path / "a.txt").write_text("owls hunt\n")
    (tmp_path / "b.txt").write_text("Birds\nowls sleep by day\nowls hoot\n")
    printed = run("owls", "bats", "--folder", tmp_path, typed="y\n")
    assert printed.endswith("completed: owls\ncompleted: bats\nIt is in report.md.\n")
    assert (tmp_path / "report.md").read_text() == (
        "# Findings\n\n## owls\n\nLines: 3. Files: 2. Most are in /b.txt:\n\n"
        "> owls sleep by day\n> owls hoot\n\n## bats\n\nNo file mentions it.\n"
    )


def test_it_runs_with_no_arguments_and_saves_nothing_unasked():
    printed = run()
    assert printed.count("Most are in /") == 3
    assert printed.endswith("The report was not saved.\n")
