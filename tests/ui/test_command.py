"""The command `flowfn ui`."""

import re
import signal
import socket
import subprocess
import sys

import httpx
import pytest

from flowfn import SqliteSaver, entrypoint
from flowfn._cli import _run
from flowfn._encryption.keys import new_key
from tests.cli.support import ROOT

KEY = new_key()


@pytest.fixture
def cli(capsys):
    return lambda *arguments: (_run(list(map(str, arguments))), *capsys.readouterr())


@pytest.fixture(autouse=True)
def encrypted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("FLOWFN_KEY", KEY)
    monkeypatch.delenv("FLOWFN_UI_TOKEN", raising=False)
    with SqliteSaver("runs.db", encrypt=KEY) as saver:
        entrypoint(checkpointer=saver, name="greet")(lambda: "sealed words").thread("t").run()


@pytest.mark.slow
def test_it_serves_an_encrypted_database_at_the_address_that_it_prints():
    command = [
        sys.executable,
        "-m",
        "flowfn",
        "ui",
        "--db",
        "runs.db",
        "--port",
        "0",
        "--by",
        "Zoë",
    ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as server, httpx.Client(trust_env=False) as client:
        try:
            printed = r"(http://127\.0\.0\.1:\d+)/\?token=([\w-]{32})\n"
            base, token = re.fullmatch(printed, server.stdout.readline()).groups()
            assert client.get(f"{base}/runs").status_code == 401
            page = client.get(f"{base}/runs?token={token}", follow_redirects=True).text
            assert "sealed words" in page and "Zoë" in page
        finally:
            server.send_signal(signal.SIGINT)
        assert token not in "".join(server.communicate())
    assert server.returncode == 0


def test_a_busy_port_is_explained(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        code, _, said = cli("ui", "--db", "runs.db", "--port", taken.getsockname()[1])
    assert code == 2 and "is in use" in said and "--port 0" in said


def test_a_missing_extra_is_explained(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    code, _, said = cli("ui", "--db", "runs.db")
    assert code == 2 and "pip install" in said and "[ui]" in said


@pytest.mark.parametrize(
    ("name", "value", "advice"),
    [
        ("FLOWFN_KEY", "", "was given no key"),
        ("FLOWFN_KEY", new_key(), "needs the key with id"),
        ("FLOWFN_UI_TOKEN", "short", "at least 20"),
    ],
    ids=["no key", "another key", "a weak token"],
)
def test_it_does_not_start_with(cli, monkeypatch, name, value, advice):
    monkeypatch.setenv(name, value)
    code, printed, said = cli("ui", "--db", "runs.db", "--port", 0)
    assert code and not printed and advice in said
