"""Run the examples as a user would."""

import hashlib
import lzma
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.fixture
def home(tmp_path):
    """The working and the temporary folder of whatever is run."""
    (tmp_path / "home").mkdir()
    return tmp_path / "home"


@pytest.fixture
def run(home):
    def run(*arguments, stdin=subprocess.DEVNULL, code=0):
        env = {**os.environ, "PYTHONPATH": str(ROOT), "TMPDIR": str(home)}
        env["PYTHONWARNINGS"] = "error"
        del env["FLOWFN_CHECKPOINTER"]
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(
            command, cwd=home, env=env, stdin=stdin, capture_output=True, text=True
        )
        assert done.returncode == code, done.stderr
        assert code or not done.stderr
        return done.stdout + done.stderr

    return run


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "files").mkdir()
    for name in "abcde":
        (tmp_path / "files" / name).write_text(name * 1000)
    return tmp_path / "files"


def example(name):
    return ROOT / "examples" / f"{name}.py"


def hashed(output):
    return [int(count) for count in re.findall(r"hashed (\d+) files", output)]


def test_the_killed_job_continues_with_the_file_that_was_in_flight(run, folder, home):
    for _ in range(2):
        output = run(example("index_folder"), folder)
        assert hashed(output) == [2, 3, 0]
        assert "SIGKILL in the middle of 'c'" in output
        assert "from 'c' to 'e'" in output
        assert f"5 entries, such as 'a': {hashlib.sha256(b'a' * 1000).hexdigest()}" in output
        assert not list(home.iterdir())


def test_the_job_indexes_the_standard_library_by_default(run):
    count = sum(path.is_file() for path in Path(os.__file__).parent.iterdir())
    output = run(example("index_folder"))
    assert hashed(output) == [count // 2, count - count // 2, 0]
    assert f"{count} entries" in output


@pytest.mark.skipif(not hasattr(os, "openpty"), reason="needs a pseudo-terminal")
@pytest.mark.parametrize(("typed", "ending"), [(b"\n", "wrote index.json"), (b"n\n", "declined")])
def test_the_job_asks_at_a_terminal(run, folder, typed, ending):
    keyboard, terminal = os.openpty()
    try:
        os.write(keyboard, typed)
        output = run(example("index_folder"), folder, stdin=terminal)
    finally:
        os.close(keyboard)
        os.close(terminal)
    assert "Write the index of 5 files? [Y/n]" in output
    assert f"done: {ending}" in output


def test_the_job_refuses_an_empty_folder(run, home):
    assert "not a folder with files" in run(example("index_folder"), home, code=2)


def test_the_asyncio_program_measures_each_module_once(run, home):
    output = run(example("import_costs"))
    measured = sorted(re.findall(r"measuring (\w+)", output))
    assert measured == ["asyncio", "csv", "decimal", "json", "no_such_module"]
    assert "paused" in output
    assert "failed: ModuleNotFoundError: No module named 'no_such_module'" in output
    assert re.search(r"asyncio loads .*\bselectors\b", output)
    assert not list(home.iterdir())


def test_the_script_continues_after_a_failure(run, folder, tmp_path):
    target = tmp_path / "packed"
    command = example("compress_files"), folder, target
    (target / "c.xz").mkdir(parents=True)
    assert re.findall("compressed '(.)'", run(*command, code=1)) == ["a", "b"]

    (target / "c.xz").rmdir()
    output = run(*command)
    assert re.findall("compressed '(.)'", output) == ["c", "d", "e"]
    assert "5 files, from 5,000 bytes" in output
    for path in folder.iterdir():
        assert lzma.decompress((target / f"{path.name}.xz").read_bytes()) == path.read_bytes()
    assert run(*command) == ""
