"""The approval service under uvicorn, stopped and killed while its runs wait."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import httpx

from tests.trials.processes import PATIENCE, wait_until

ROOT = Path(__file__).parent.parent
YES, NO = {"approved": True}, {"approved": False}


@contextmanager
def service(output, ending):
    with socket.create_server(("127.0.0.1", 0)) as listener, output.open("a") as file:
        command = [sys.executable, "-m", "uvicorn", "examples.approval_service:app"]
        server = subprocess.Popen(
            [*command, "--fd", str(listener.fileno())],
            env={**os.environ, "PYTHONPATH": str(ROOT)},
            cwd=output.parent,
            pass_fds=[listener.fileno()],
            stdout=file,
            stderr=file,
        )
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/expenses/"
    try:
        with httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False) as client:
            yield client
        server.send_signal(ending)
        server.wait(PATIENCE)
    finally:
        server.kill()
        server.wait()


def reaches(client, name, status, *roles):
    wanted = {"status": status, "waiting_for": list(roles)}
    wait_until(lambda: client.get(name).json() == wanted, f"{name} is {wanted}")


def test_approvals_and_deadlines_outlast_the_server(tmp_path):
    output, expense = tmp_path / "output", {"amount": 120, "reason": "Train"}
    with service(output, signal.SIGTERM) as client:
        for name in ("trip", "trip", "party"):
            assert client.put(name, json=expense).json()["waiting_for"] == ["manager", "finance"]
        assert client.put("trip", json={**expense, "amount": 999}).status_code == 409
        assert client.put("trip/finance", json=YES).status_code == 202
        reaches(client, "trip", "paused", "manager")
    assert "Application shutdown complete" in output.read_text()

    with service(output, signal.SIGKILL) as client:
        assert client.put("trip/finance", json=YES).status_code == 202
        assert client.put("trip/finance", json=NO).status_code == 409
        assert client.put("party/manager", json=NO).status_code == 202
        client.put("lunch", json={**expense, "seconds_to_decide": 0.5}).raise_for_status()
        deadline = time.time() + 0.5
    wait_until(lambda: time.time() > deadline, "the deadline has passed with no server")

    with service(output, signal.SIGTERM) as client:
        reaches(client, "lunch", "expired")
        assert client.put("lunch/manager", json=YES).status_code == 409
        assert "paid" not in output.read_text()
        client.put("trip/manager", json=YES).raise_for_status()
        client.put("party/finance", json=YES).raise_for_status()
        reaches(client, "trip", "paid")
        reaches(client, "party", "rejected")
        assert client.get("unheard-of").status_code == 404
    assert output.read_text().count("paid 120") == 1
    assert "Traceback" not in output.read_text()
