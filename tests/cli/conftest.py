import pytest

from flowfn._cli import _run
from tests.cli.support import ROOT, Ran


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("TERM", "xterm")
    for name in ("NO_COLOR", "FLOWFN_SECRET", "COLUMNS"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path


@pytest.fixture
def cli(capsys):
    """Run a command in this process. That is for those which import no code."""

    def run(*arguments):
        return Ran(_run(list(map(str, arguments))), *capsys.readouterr())

    return run
