"""Watch a job get killed, continue where it stopped, wait for approval and finish elsewhere.

    python examples/index_folder.py [FOLDER]

The job hashes the files in FOLDER, by default the standard library's, and asks before it writes
their index. All that it writes goes to a temporary folder, which is removed at the end.
"""

import argparse
import hashlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from flowfn import entrypoint, interrupt, task

# The job.


@task
def list_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_file())


@task
def hash_file(path: Path) -> str:
    announce(path)
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(2**20):
            digest.update(chunk)
    return digest.hexdigest()


@task
def write_index(hashes: dict[str, str], target: Path) -> None:
    target.write_text(json.dumps(hashes, indent=2))


@entrypoint
def index_folder(folder: Path, target: Path) -> str:
    hashes = {path.name: hash_file(path).result() for path in list_files(folder).result()}
    if not interrupt(f"Write the index of {len(hashes)} files?", response_schema=bool):
        return "declined, so nothing was written"
    write_index(hashes, target).result()
    return f"wrote {target.name}"


# The demonstration, which runs the job in three processes, one after another.


def announce(path: Path) -> None:
    """Name the file, and wait for leave to go on. Otherwise the job could outrun the kill."""
    print(f"hashing {path.name!a}", flush=True)
    sys.stdin.readline()


def play(part: str, folder: Path) -> None:
    thread = index_folder.thread("demo")
    if part in ("yes", "no"):
        print(thread.resume(part == "yes").value)
        return
    if part == "continue":
        while thread.outcome().status == "running":  # On Windows, until the lease runs out.
            time.sleep(0.5)
    print(thread.run(folder, Path("index.json")).interrupts[0].value)


def run_process(part: str, folder: Path, scratch: Path, kill_after: int | None = None) -> str:
    """Play a part in a new process, show what it hashes, and return its last line."""
    with subprocess.Popen(
        [sys.executable, os.path.abspath(__file__), str(folder), "--part", part],
        cwd=scratch,
        env={**os.environ, "FLOWFN_CHECKPOINTER": str(scratch / "runs.db")},
        stdin=subprocess.DEVNULL if kill_after is None else subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        bufsize=1,
    ) as process:
        names, line = [], ""
        for line in process.stdout:
            if not line.startswith("hashing "):
                continue
            name = line.removeprefix("hashing ").strip()
            if len(names) == kill_after:
                process.kill()
                process.wait()
                print(f"{describe(names)}\n   killed with SIGKILL in the middle of {name}")
                return ""
            names.append(name)
            if process.stdin:
                process.stdin.write("\n")
    if process.returncode:
        sys.exit(f"The job failed with exit code {process.returncode}.")
    print(describe(names))
    return line.strip()


def describe(names: list[str]) -> str:
    return f"   hashed {len(names)} files" + (f", from {names[0]} to {names[-1]}" if names else "")


def ask(question: str) -> bool:
    if not sys.stdin.isatty():
        print(f"   {question} yes (there is no terminal to ask)")
        return True
    try:
        return input(f"   {question} [Y/n] ").strip().lower() in ("", "y", "yes")
    except EOFError:
        return False


def demonstrate(folder: Path, scratch: Path) -> None:
    print(f"1. A process begins to index {folder}")
    run_process("begin", folder, scratch, kill_after=len(list_files.fn(folder)) // 2)

    print("2. A second process makes the same call, and continues where the first stopped")
    question = run_process("continue", folder, scratch)
    print("   paused for approval, and exited: the run is now only rows in a SQLite file")
    approved = ask(question)

    print("3. A third process brings the answer")
    print(f"   done: {run_process('yes' if approved else 'no', folder, scratch)}")
    if approved:
        hashes = json.loads((scratch / "index.json").read_text())
        name, digest = next(iter(hashes.items()))
        print(f"   it has {len(hashes)} entries, such as {name!a}: {digest}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, default=Path(os.__file__).parent)
    parser.add_argument("--part", help=argparse.SUPPRESS)
    options = parser.parse_args()
    folder = options.folder.resolve()
    if options.part:
        play(options.part, folder)
    elif not folder.is_dir() or not list_files.fn(folder):
        parser.error(f"{str(folder)!r} is not a folder with files in it")
    else:
        with tempfile.TemporaryDirectory() as scratch:
            demonstrate(folder, Path(scratch))


if __name__ == "__main__":
    main()
