"""Install flowfn as a user would, and run the first example away from the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
UV = sys.executable, "-m", "uv"


def run(*command, cwd):
    # A git hook's variables would point git at the real repository.
    env = {
        k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "GIT_DIR", "GIT_INDEX_FILE")
    }
    done = subprocess.run(
        command, cwd=cwd, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    """A copy of the working tree, so that changes are tested before they are committed."""
    copy = tmp_path / "source"
    shutil.copytree(ROOT / "flowfn", copy / "flowfn", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    return copy


def check_install(requirement, folder):
    venv = folder / "venv"
    python = venv / ("Scripts" if os.name == "nt" else "bin") / "python"
    run(*UV, "venv", "--python", sys.executable, venv, cwd=folder)
    run(*UV, "pip", "install", "--python", python, requirement, cwd=folder)
    location = run(python, "-c", "import flowfn; print(flowfn.__file__)", cwd=folder)
    assert Path(location.strip()).is_relative_to(venv)

    output = run(python, shutil.copy(ROOT / "examples" / "index_folder.py", folder), cwd=folder)
    assert "killed with SIGKILL" in output
    assert "done: wrote index.json" in output


def test_the_wheel_is_typed_and_runs_the_first_example(source, tmp_path):
    run(*UV, "build", "--python", sys.executable, "--out-dir", tmp_path / "dist", cwd=source)
    (wheel,) = (tmp_path / "dist").glob("flowfn-*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert "flowfn/py.typed" in archive.namelist()
        page = [path.relative_to(source).as_posix() for path in source.glob("flowfn/ui/*/*")]
        assert "flowfn/ui/static/style.css" in page and set(page) <= set(archive.namelist())
    check_install(wheel, tmp_path)


def test_an_install_from_a_git_url_runs_the_first_example(source, tmp_path):
    settings = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    run("git", *settings, "commit", "--no-gpg-sign", "--no-verify", "-m", "Test", cwd=source)
    check_install(f"git+{source.as_uri()}", tmp_path)
