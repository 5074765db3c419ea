"""A map's progress bar in a real Jupyter kernel."""

import os
import re
import tempfile
from contextlib import ExitStack

import pytest

CELL = """
import os, time
from flowfn import entrypoint, task

@task
def check(n):
    while n == 3 and not os.path.exists("go on"):
        time.sleep(0.01)
    return 1 / (n - 1)

@entrypoint(checkpointer="runs.db")
{}
"""
SYNC = """def job():
    return check.map(range(5), concurrency=1, return_exceptions=True, progress="<b>rows")

job.thread("sync").run().status
"""
ASYNC = """async def job():
    return await check.amap(range(5), concurrency=1, return_exceptions=True, progress="<b>rows")

(await job.thread("async").arun()).status
"""


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    for name in ("JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    from jupyter_client.manager import KernelManager

    paths = [os.getcwd(), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    # Over TCP, another test could take one of the ports before the kernel does.
    with tempfile.TemporaryDirectory() as short_path, ExitStack() as stack:
        manager = KernelManager(kernel_name="python", transport="ipc", ip=f"{short_path}/kernel")
        manager.start_kernel(cwd=str(tmp_path), env=env)
        stack.callback(manager.shutdown_kernel, now=True)
        client = manager.client()
        client.start_channels()
        stack.callback(client.stop_channels)
        client.wait_for_ready(timeout=60)
        yield client


@pytest.mark.slow
def test_one_output_shows_the_bar_while_the_map_runs_and_at_its_end(kernel, tmp_path):
    gate = tmp_path / "go on"
    for code in (SYNC, ASYNC):
        gate.unlink(missing_ok=True)
        shown, others = [], []

        def hear(message, shown=shown, others=others):
            kind, content = message["msg_type"], message["content"]
            if kind.endswith("display_data"):
                shown.append((kind, content["transient"]["display_id"], content["data"]))
                if "3/5" in content["data"]["text/plain"]:
                    gate.touch()  # The map ends only once the bar has been seen to move.
            elif kind in ("stream", "error", "execute_result"):
                others.append(content.get("data") or content)

        kernel.execute_interactive(CELL.format(code), output_hook=hear, timeout=60)
        assert others == [{"text/plain": "'done'"}]
        kinds, ids, pictures = zip(*shown, strict=True)
        assert (kinds.count("display_data"), len(set(ids))) == (1, 1)
        assert re.search("&lt;b&gt;rows.*5/5.*1 failed", pictures[-1]["text/html"])
