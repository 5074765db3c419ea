"""The example that indexes the standard library is killed twice, and writes the same bytes.

python -m tests.trials.index_stdlib [MODULE ...]
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "index_stdlib.py"

# Runs the example, and holds it still when it opens one file, so that it cannot outrun the kill.
HOLD = """
import runpy, sys

held = sys.argv[1]
del sys.argv[:2]

def hold(event, arguments):
    if event == "open" and str(arguments[0]).replace("\\\\", "/").endswith("/" + held):
        print("held", flush=True)
        sys.stdin.read()

sys.addaudithook(hold)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def index(folder, options, *, kill_in="", script=EXAMPLE):
    """Run the example in a folder, and return the files that it began to read."""
    folder.mkdir(exist_ok=True)
    env = {**os.environ, "PYTHONPATH": str(ROOT)}
    env.pop("FLOWFN_CHECKPOINTER", None)
    command = [sys.executable, "-W", "error", "-c", HOLD, kill_in, str(script), *options]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    began, files = time.perf_counter(), []
    with subprocess.Popen(command, cwd=folder, env=env, text=True, **pipes) as process:
        for line in process.stdout:
            if line == "held\n":
                process.kill()
            elif line.endswith(".py\n"):
                files.append(line.strip())
    assert bool(process.returncode) == bool(kill_in)
    print(f"{folder.name}: {len(files):,} files in {time.perf_counter() - began:.1f} s")
    return files


def without_flowfn(folder):
    """A copy of the example with its decorators and their import taken out."""
    ours = ("from flowfn ", "@task", "@entrypoint")
    lines = [line for line in EXAMPLE.read_text().splitlines() if not line.strip().startswith(ours)]
    (folder / "plain.py").write_text("\n".join(lines))
    return folder / "plain.py"


def trial(folder, modules):
    options = ["--only", *modules] if modules else []
    files = index(folder / "plain", options, script=without_flowfn(folder))
    assert index(folder / "undisturbed", options) == files
    first, second = len(files) // 3, 2 * len(files) // 3
    assert index(folder / "killed", options, kill_in=files[first]) == files[: first + 1]
    assert index(folder / "killed", options, kill_in=files[second]) == files[first : second + 1]
    assert index(folder / "killed", options) == files[second:]
    written = {
        (folder / name / "index.json").read_bytes() for name in ("plain", "undisturbed", "killed")
    }
    assert len(written) == 1
    return written.pop()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        size = len(trial(Path(scratch), sys.argv[1:]))
        stored = sum(
            path.stat().st_size for path in Path(scratch, "killed", ".flowfn").glob("*.db*")
        )
        print(f"All wrote the same {size:,} bytes. The database has {stored:,} bytes.")
