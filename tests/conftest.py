import gc
import os
import signal
import sys
import threading
from pathlib import Path

import pytest

from flowfn import InMemorySaver, PostgresSaver, SqliteSaver
from flowfn._concurrency import background
from tests.savers import servers

TESTS = Path(__file__).parent

# Every test in these files and folders is slow. Elsewhere, a slow test has the mark.
SLOW = {
    TESTS / name
    for name in (
        "agents/test_openai.py",
        "api/test_worker_processes.py",
        "cli/test_advice.py",
        "cli/test_code_commands.py",
        "compatibility/test_upgrade.py",
        "differential",
        "hosts/test_executors.py",
        "libraries",
        "trials",
        "type_checks",
        *(path.name for path in TESTS.glob("test_*.py")),  # The docs, examples and benchmarks.
    )
}

# These use `saver` on PostgreSQL too. With --all-on-postgres, every test does.
ON_POSTGRES = {
    "test_api",
    "test_api_events",
    "test_api_start",
    "test_children",
    "test_contract",
    "test_ctrl_c",
    "test_deltas",
    "test_find",
    "test_fleet",
    "test_limits",
    "test_messages",
    "test_on_failure",
    "test_prune",
    "test_queueing",
    "test_recorded_operations",
    "test_rollback",
    "test_schedules",
    "test_state",
    "test_thread",
    "test_timeline",
    "test_timers",
    "test_watch",
    "test_worker",
}


def pytest_addoption(parser):
    parser.addoption("--all-on-postgres", action="store_true", help="not only a sample of tests")
    parser.addoption("--encrypted", action="store_true", help="give each `saver` a key")
    parser.addoption("--quick", action="store_true", help="leave out slow and PostgreSQL tests")


def pytest_configure():
    # With no cached bytecode, each of hundreds of child processes would compile all it imports.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False
    # A shell starts background jobs with Ctrl-C ignored, which the tests' children would inherit.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_xdist_auto_num_workers(config):
    """On two cores, a third worker uses the time that slow tests spend waiting."""
    return 3 if os.cpu_count() == 2 and not config.getoption("--quick") else None


def pytest_ignore_collect(collection_path, config):
    """Some slow tests are slow even to import."""
    return True if config.getoption("--quick") and collection_path in SLOW else None


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()  # Imports make many objects and little garbage.
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def is_slow(item):
    starts_python = "python" in item.fixturenames
    return starts_python or not SLOW.isdisjoint([item.path, *item.path.parents])


def uses_postgres(item):
    """By a fixture, or by a parameter such as "postgres" or "sqlite-postgres"."""
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    words = [word for each in parameters if type(each) is str for word in each.split("-")]
    return "postgres" in (*item.fixturenames, *words)


def applies(item):
    return all(mark.args[0] for mark in item.iter_markers("only_if"))


@pytest.hookimpl(tryfirst=True)  # Before -m reads the marks.
def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not applies(item)])
    items[:] = filter(applies, items)
    for item in items:
        if is_slow(item):
            item.add_marker("slow")
        if uses_postgres(item):
            item.add_marker("postgres")
    if config.getoption("--quick"):
        also = f" and ({config.option.markexpr})" if config.option.markexpr else ""
        config.option.markexpr = f"not slow and not postgres{also}"


def pytest_generate_tests(metafunc):
    if "saver_kind" in metafunc.fixturenames:
        is_sampled = metafunc.definition.path.stem in ON_POSTGRES
        on_postgres = is_sampled or metafunc.config.getoption("--all-on-postgres")
        metafunc.parametrize("saver_kind", ["memory", "sqlite", *["postgres"] * on_postgres])


@pytest.fixture
def saver(saver_kind, request, tmp_path):
    """Each of the savers in turn."""
    key = os.urandom(32) if request.config.getoption("--encrypted") else None
    makers = {
        "memory": lambda: InMemorySaver(encrypt=key),
        "sqlite": lambda: SqliteSaver(tmp_path / "runs.db", fsync=False, encrypt=key),
        "postgres": lambda: PostgresSaver(request.getfixturevalue("postgres_url"), encrypt=key),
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


@pytest.fixture(autouse=True, scope="module")
def earlier_objects_are_frozen():
    """A full garbage collection takes a second if it must visit every library imported so far."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def default_checkpointer_is_temporary(tmp_path, monkeypatch):
    monkeypatch.setenv("FLOWFN_CHECKPOINTER", str(tmp_path / "default.db"))
    monkeypatch.delenv("FLOWFN_KEY", raising=False)


@pytest.fixture(autouse=True)
def no_thread_is_left():
    """A test that abandons a sync body must let it end."""
    background._streak = 0  # Earlier tests' quick runs must not make this one's threads linger.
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
