"""A process of the first release, which knows only storage format 1. Its code comes from git."""

import json
import os
import subprocess
import sys
import traceback
from contextlib import contextmanager
from pathlib import Path

COMMIT = "1a28743"
ROOT = Path(__file__).parents[2]


class ReleaseRaised(Exception):
    """The name and the text of an error in that process. Its cause has the traceback."""


class Release:
    def __init__(self, process):
        self._process = process

    def begin(self, code):
        """Evaluate an expression among the names of `upgraded_programs`."""
        print(json.dumps(code), file=self._process.stdin, flush=True)

    def result(self):
        value, error, trace = json.loads(self._process.stdout.readline())
        if error is not None:
            raise ReleaseRaised(error) from Exception(trace)
        return value

    def __call__(self, code):
        self.begin(code)
        return self.result()


@contextmanager
def released(folder):
    """This needs a clone that has the commit, and fails in any other."""
    archive = subprocess.check_output(["git", "archive", COMMIT, "flowfn"], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    with subprocess.Popen(
        [sys.executable, "-m", __name__],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)])},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            release = Release(process)
            assert Path(release("flowfn.__file__")).resolve().is_relative_to(Path(folder).resolve())
            yield release
        finally:
            process.kill()


def serve():
    from tests.compatibility import upgraded_programs

    for line in sys.stdin:
        try:
            reply = eval(json.loads(line), vars(upgraded_programs)), None, None
        except Exception as error:
            reply = None, f"{type(error).__name__}: {error}", traceback.format_exc()
        print(json.dumps(reply, default=repr), flush=True)


if __name__ == "__main__":
    serve()
