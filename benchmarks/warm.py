"""One process for each engine, which takes sample after sample and so imports only once."""

import gc
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path

from benchmarks.__main__ import NO_TRACING, ROOT
from benchmarks.engines import ENGINES
from benchmarks.sample import WARM_UP_SIZE

RELEASE = "1a28743"  # The first release is an engine too, taken from git's history.


class WarmEngines(ExitStack):
    """The engines' processes. Each starts when it is first needed, and keeps files in `folder`."""

    def __init__(self, folder):
        super().__init__()
        self._folder, self._processes = folder, {}

    def sample(self, engine, target, size):
        process = self._processes.get(engine)
        if process is None or process.poll() is not None:
            process = self._processes[engine] = self._start(engine)
        print(target, size, file=process.stdin, flush=True)
        if figure := process.stdout.readline():
            return float(figure)
        raise subprocess.CalledProcessError(process.wait(), engine)

    def _start(self, engine):
        home = ROOT  # Python looks for `flowfn` in its working directory first.
        if engine == RELEASE:
            home, engine = self._folder, "flowfn"
            archive = subprocess.check_output(["git", "archive", RELEASE, "flowfn"], cwd=ROOT)
            subprocess.run(["tar", "-x"], input=archive, cwd=home, check=True)
        process = subprocess.Popen(
            [sys.executable, "-m", __name__, engine, self._folder],
            cwd=home,
            env={**os.environ, **NO_TRACING, "PYTHONPATH": f"{home}{os.pathsep}{ROOT}"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        return self.enter_context(process)


def serve(engine_name, folder):
    """Answer each line of a target's name and a size with one figure."""
    from benchmarks.targets import TARGETS

    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What an engine prints is no figure.
    engine, warm = import_module(f"benchmarks.engines.{ENGINES[engine_name]}"), set()

    def measure(workload, size):
        with tempfile.TemporaryDirectory(dir=folder) as fresh:
            gc.collect()
            path = Path(fresh, "runs.db") if workload.on_disk else None
            return workload.measure(engine, size, path)

    for name, size in map(str.split, sys.stdin):
        workload = TARGETS[name].workload
        size = workload.size_at(int(size))
        if name not in warm:
            measure(workload, min(WARM_UP_SIZE, size))  # Lazy imports are not the work.
            warm.add(name)
        print(measure(workload, size), file=answers, flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
