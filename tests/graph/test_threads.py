"""A graph is a flow: to threads, workers, other flows and the command."""

import asyncio
import subprocess
import sys
import threading

import pytest
import trio

from flowfn import Command, InMemorySaver, ThreadConflict, Worker, entrypoint, interrupt, prune
from tests.cli.support import ROOT, flowfn
from tests.graph.support import THREAD, as_async, wired


def test_a_worker_stops_at_a_breakpoint(saver):
    graph = wired("^>a a>b").compile(saver, interrupt_before=["b"])
    thread = graph.thread("t")
    thread.enqueue({})
    Worker(graph).run(until_idle=True)
    assert [each.value for each in thread.resume().interrupts] == [{"next": ["b"]}]
    graph.update_state(THREAD, {"n": 1})
    Worker(graph).run(until_idle=True)
    assert thread.outcome().status == "paused"
    thread.answer(True)
    Worker(graph).run(until_idle=True)
    assert thread.outcome().value == {"log": ["a", "b"], "n": 1}


def test_a_worker_keeps_the_breakpoints_of_the_call():
    graph = wired("^>a a>b", a=lambda state: {"n": interrupt("?")}).compile(InMemorySaver())
    graph.invoke({}, THREAD, interrupt_before=["b"])
    graph.thread("t").answer(1)
    Worker(graph).run(until_idle=True)
    assert graph.get_state(THREAD).next == ("b",)
    assert graph.invoke(None, THREAD) == {"log": ["b"], "n": 1}


def test_runs_go_on_from_each_other(saver):
    graph = wired("^>a a>b").compile(saver)
    graph.thread("t").run({})
    graph.invoke({}, THREAD)
    assert graph.thread("t").start(input={}).value == {"log": ["a", "b"] * 3}
    history = list(graph.get_state_history(THREAD))
    assert [each.metadata["step"] for each in history] == list(range(10, -2, -1))
    assert [each.parent_config for each in history] == [*(h.config for h in history[1:]), None]


def test_pruning_leaves_only_true_checkpoints():
    graph = wired("^>a").compile(saver := InMemorySaver(), interrupt_before=["a"])
    for _ in range(3):
        graph.invoke({}, THREAD)
        graph.invoke(None, THREAD)
    graph.invoke({}, THREAD)
    before = [(each.values, each.metadata) for each in graph.get_state_history(THREAD)]
    prune(saver, older_than=0)
    assert [(each.values, each.metadata) for each in graph.get_state_history(THREAD)] == before[:3]


def test_redo_and_fork():
    calls = []
    graph = wired("^>a a>b b>c", calls).compile(InMemorySaver())
    thread, whole = graph.thread("t"), {"log": list("abcabc")}
    thread.run({})
    thread.start({})
    calls.clear()
    thread.redo("b")
    assert thread.resume().value == whole
    fork = thread.fork("u", before="c")
    assert graph.get_state({"configurable": {"thread_id": "u"}}).next == ("c",)
    assert fork.resume().value == whole
    assert calls == ["b", "c", "c"]


def test_two_graphs_in_one_database(saver):
    one, two = wired("^>a").compile(saver, name="one"), wired("^>b").compile(saver, name="two")
    one.thread("1").enqueue({})
    two.thread("2").enqueue({})
    Worker(two).run(until_idle=True)
    assert [each.status for each in one.threads()] == ["queued"]
    assert two.thread("2").outcome().value == {"log": ["b"]}
    with pytest.raises(ThreadConflict):
        two.thread("1").resume()


def test_a_lone_sync_node_stays_on_its_callers_thread():
    graph = wired("^>a", a=lambda state: {"n": threading.get_ident()}).compile(InMemorySaver())
    assert graph.invoke({}, THREAD)["n"] == threading.get_ident()


@pytest.mark.parametrize(
    "run", [lambda main: asyncio.run(main()), trio.run], ids=["asyncio", "trio"]
)
def test_sync_and_async_nodes_mix(run):
    def asks(state):
        return {"log": [interrupt("?")]}

    graph = wired("^>a ^>b a+b>c", b=as_async(asks), c=asks).compile(InMemorySaver())

    async def main():
        await graph.ainvoke({}, THREAD)
        await graph.ainvoke(Command(resume="b"), THREAD)
        return await graph.ainvoke(Command(resume="c"), THREAD)

    assert run(main) == {"log": ["a", "b", "c"]}


def test_a_flow_in_a_graph_in_a_flow():
    @entrypoint
    def review(state):
        return {"log": [interrupt("?")]}

    graph = wired("^>a a>review", review=review).compile()

    @entrypoint(checkpointer=InMemorySaver())
    def outer():
        return graph({"n": 1})

    assert outer.thread("t").run().status == "paused"
    assert outer.thread("t").resume("ok").value == {"log": ["a", "ok"], "n": 1}


APP = """
import os, signal
from tests.graph.support import wired

def note(name):
    def node(state):
        with open("calls", "a") as calls:
            calls.write(name)
        if name == "b" and "KILL" in os.environ:
            os.kill(os.getpid(), signal.SIGKILL)
        return {"log": [name]}
    return node

graph = wired("^>a a>b", a=note("a"), b=note("b")).compile("runs.db")
"""


@pytest.mark.slow
def test_the_command_continues_a_killed_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    (tmp_path / "app.py").write_text(APP)
    script = "import os, app; os.environ['KILL'] = ''; app.graph.thread('t').run({'n': 1})"
    assert subprocess.run([sys.executable, "-c", script]).returncode == -9
    ran = flowfn("run", "app:graph", '{"n": 1}', "--thread", "t", "--json")
    assert ran.json["value"] == {"log": ["a", "b"], "n": 1}, ran
    assert (tmp_path / "calls").read_text() == "abb"


def test_batch_passes_a_breakpoint_as_invoke_does():
    graph = wired("^>a a>b").compile(InMemorySaver(), interrupt_before=["b"])
    assert graph.batch([{}], THREAD) == [{"log": ["a"]}]
    assert graph.batch([None], THREAD) == [{"log": ["a", "b"]}]


def test_durability_exit_keeps_every_checkpoint(saver):
    graph = wired("^>a a>b").compile(saver)
    graph.invoke({}, THREAD, durability="exit")
    history = graph.get_state_history(THREAD)
    assert [each.next for each in history] == [(), ("b",), ("a",), ("__start__",)]
