import os
import threading

import pytest

from flowfn import InMemorySaver, SqliteSaver


@pytest.fixture(params=["memory", "sqlite"])
def saver(request, tmp_path):
    """Each of the savers in turn."""
    in_memory = request.param == "memory"
    with InMemorySaver() if in_memory else SqliteSaver(tmp_path / "runs.db", fsync=False) as saver:
        yield saver


@pytest.fixture(autouse=True)
def default_checkpointer_is_temporary(tmp_path, monkeypatch):
    monkeypatch.setenv("FLOWFN_CHECKPOINTER", str(tmp_path / "default.db"))


@pytest.fixture(autouse=True)
def no_thread_is_left():
    """A test that abandons a sync body must let it end."""
    yield
    for thread in threading.enumerate():
        if thread.name == "flowfn":
            thread.join(10)
            assert not thread.is_alive(), "a thread of flowfn's outlived the test"


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("CI") and reporter and reporter.stats.get("skipped"):
        reporter.write_line("A test was skipped, which CI does not allow.", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
