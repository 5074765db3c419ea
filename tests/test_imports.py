"""What importing flowfn, and running it, leaves in a process."""

from importlib.util import find_spec

import pytest

import flowfn
from tests.hosts.support import output_of


def test_importing_starts_nothing_and_needs_no_optional_package(tmp_path):
    source = """
        import os, sys, threading
        before = set(sys.modules)
        import flowfn

        flowfn.entrypoint(lambda: 1, checkpointer="runs.db").thread("t")
        added = {name.partition(".")[0] for name in set(sys.modules) - before}
        required = {"flowfn", "aiosqlite", "anyio", "cloudpickle"}
        print(added - required - sys.stdlib_module_names, threading.active_count(), os.listdir())
    """
    assert output_of(tmp_path, source) == "set() 1 ['script.py']\n"


FEATURES = """
    _api.recorded _cache _checkpointers.pruning _children _encryption _engine.undoing
    _limits _remote _rollback _runs.bulk _runs.deadlines _runs.family _store _thread_pool _tracing
    _transactions
"""
PLAIN_USES = {
    "a run": ("thread.run()", "_checking _cli _drawing _worker"),
    "a worker": (
        "thread.enqueue(); flowfn.Worker(flow).run(until_idle=True)",
        "_checking _cli _drawing",
    ),
    "commands": ("thread.run(); command('ls'); command('show', 't'); command('cancel', 't')", ""),
}


@pytest.mark.parametrize("use", PLAIN_USES)
def test_a_plain_program_imports_no_feature_that_it_does_not_use(tmp_path, use):
    code, unused = PLAIN_USES[use]
    source = f"""
        import runpy, sys
        import flowfn

        @flowfn.entrypoint(checkpointer="runs.db")
        def flow():
            return flowfn.task(abs).map([-1]), flowfn.get_runtime().store

        def command(*words):
            sys.argv[1:] = *words, "--db", "runs.db"
            try:
                runpy.run_module("flowfn", run_name="__main__")
            except SystemExit as exit:
                assert not exit.code

        thread = flow.thread("t")
        {code}
        assert thread.outcome().value == ([1], None)
        print(*sys.modules)
    """
    imported = set(output_of(tmp_path, source).splitlines()[-1].split())
    features = {f"flowfn.{name}" for name in f"{FEATURES} {unused}".split()}
    assert all(map(find_spec, features)), "a name in the list is no module"
    assert imported & {*features, "cryptography", "psycopg", "sqlalchemy"} == set()


def test_a_first_invoke_imports_only_what_it_runs(tmp_path):
    source = """
        import sys
        before = set(sys.modules)
        from flowfn import entrypoint, task

        flow = entrypoint(lambda n: task(abs)(n).result(), checkpointer="runs.db")
        assert flow.invoke(-1, {"configurable": {"thread_id": "t"}}) == 1
        print(*set(sys.modules) - before)
    """
    unused = """
        _adapter.chunks _adapter.command _adapter.embedding _adapter.nested
        _adapter.state.checkpoints _adapter.state.shapes _adapter.streams _adapter.tokens
        _api.mapping _api.runtime _api.timeouts
        _codec.format1 _model.reports _runs.answers _runs.history _runs.polling
    """
    modules = {"pathlib", "random", *(f"flowfn.{name}" for name in unused.split())}
    assert all(map(find_spec, modules)), "a name in the list is no module"
    assert modules & set(output_of(tmp_path, source).split()) == set()


def test_the_public_names_are_those_in_all():
    public = {name for name in dir(flowfn) if not name.startswith("_")}
    assert {name for name in public if f"flowfn.{name}" != _name_of(name)} == set(flowfn.__all__)


def _name_of(name):
    return getattr(getattr(flowfn, name), "__name__", None)


def test_a_script_that_never_closes_its_saver_exits_cleanly(tmp_path):
    source = """
        import asyncio, gc, sqlite3, sys, threading
        from flowfn import SqliteSaver, entrypoint, interrupt, task

        @entrypoint(checkpointer=SqliteSaver("runs.db"))
        async def flow():
            await asyncio.gather(*map(task(abs), range(5)))
            return interrupt("Go on?")

        async def main():
            thread = flow.thread("t", durability="async")
            await thread.arun()
            await asyncio.gather(thread.aoutcome(), thread.asteps(), flow.athreads())
            print((await thread.aresume("yes")).value, len(asyncio.all_tasks()))

        asyncio.run(main(), debug=False)
        gc.collect()
        aiosqlite = sys.modules["aiosqlite"]
        left = [each for each in gc.get_objects() if type(each) is aiosqlite.Connection]
        print(threading.active_count(), left)
    """
    assert output_of(tmp_path, source) == "yes 1\n1 []\n"


def test_a_script_exits_though_a_timed_out_task_never_ends(tmp_path):
    source = """
        import threading
        from flowfn import entrypoint, task

        hang = task(lambda: threading.Event().wait(), timeout=0.01)
        print(entrypoint(lambda: type(hang().exception()).__name__).thread("t").run().value)
    """
    assert output_of(tmp_path, source) == "TaskTimeout\n"
