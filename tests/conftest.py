import os
import signal
import threading

import pytest

from flowfn import InMemorySaver, PostgresSaver, SqliteSaver
from tests.savers import servers

# These use `saver` on PostgreSQL too. With --all-on-postgres, every test does.
ON_POSTGRES = {
    "test_contract",
    "test_ctrl_c",
    "test_deltas",
    "test_messages",
    "test_prune",
    "test_schedules",
    "test_state",
    "test_thread",
    "test_timers",
    "test_watch",
    "test_worker",
}


def pytest_addoption(parser):
    parser.addoption("--all-on-postgres", action="store_true", help="not only a sample of tests")


def pytest_configure():
    # A shell starts background jobs with Ctrl-C ignored, which the tests' children would inherit.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_generate_tests(metafunc):
    if "saver_kind" in metafunc.fixturenames:
        is_sampled = metafunc.definition.path.stem in ON_POSTGRES
        on_postgres = is_sampled or metafunc.config.getoption("--all-on-postgres")
        metafunc.parametrize("saver_kind", ["memory", "sqlite", *["postgres"] * on_postgres])


@pytest.fixture
def saver(saver_kind, request, tmp_path):
    """Each of the savers in turn."""
    makers = {
        "memory": InMemorySaver,
        "sqlite": lambda: SqliteSaver(tmp_path / "runs.db", fsync=False),
        "postgres": lambda: PostgresSaver(request.getfixturevalue("postgres_url")),
    }
    with makers[saver_kind]() as saver:
        yield saver


@pytest.fixture(scope="session")
def postgres():
    if reason := servers.why_missing():
        pytest.skip(reason)
    with servers.Postgres() as server:
        yield server


@pytest.fixture
def schema(postgres):
    with postgres.new_schema() as name:
        yield name


@pytest.fixture
def postgres_url(postgres, schema):
    return postgres.url(schema)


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
