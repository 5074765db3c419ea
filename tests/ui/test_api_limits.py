"""The API at its edges: a kill just after a commit, a time out of range, and a long result."""

import os
import signal
import subprocess
import sys

import pytest

from flowfn import Worker, entrypoint
from flowfn._codec.views import CUT, View, dumps
from tests.ui.test_api_events import events_of

WORKER = """
import os, signal, sys
from typing import TypedDict
from flowfn import Worker, entrypoint, task
from flowfn._engine.step import Step
from flowfn.graph import START, StateGraph

def grow(state):
    return {"n": 2}

def kill_after_commit(step, release=Step.release):
    if step.spec.label == "grow":
        os.kill(os.getpid(), signal.SIGKILL)
    release(step)

Step.release = kill_after_commit
options = {"checkpointer": sys.argv[1], "name": "it", "store_stream": True}
if sys.argv[2] == "graph":
    builder = StateGraph(TypedDict("State", {"n": int})).add_node(grow).add_edge(START, "grow")
    flow = builder.compile(**options)
else:
    flow = entrypoint(lambda state: task(grow)(state).result(), **options)
Worker(flow).run(until_idle=True)
"""


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["flow", "graph"])
def test_an_update_is_committed_with_its_step(client, db, kind):
    client.post("/api/runs", json={"flow": "it", "thread": "t", "args": [{"n": 1}]})
    worker = subprocess.run([sys.executable, "-c", WORKER, os.fspath(db.path), kind], check=False)
    assert worker.returncode == -signal.SIGKILL
    client.post("/api/run/cancel", json={"thread": "t"})
    [update] = [data for _, name, data in events_of(client) if name == "updates"]
    assert update["data"] == {"grow": {"n": 2}}
    assert update["step_id"] is not None


def test_a_deadline_before_the_year_one_harms_neither_lists_nor_workers(client, db):
    start = {"flow": "it", "thread": "t", "deadline": "0001-01-01T00:00:00+23:00"}
    assert client.post("/api/runs", json=start).status_code == 201
    Worker(entrypoint(lambda: 1, checkpointer=db, name="it")).run(until_idle=True)
    assert [run["status"] for run in client.get("/api/runs").json()["runs"]] == ["cancelled"]


def test_a_view_of_many_numbers_is_exact_or_says_that_it_is_cut():
    for value in (None, 7, True, list(range(300)), [*range(127), True, "x"]):
        assert View.loads(dumps(value)) == (value, True)
    shown, is_whole = View.loads(stored := dumps(list(range(100_000)), 64_000))
    assert (shown, is_whole) == ([*range(len(shown) - 1), CUT], False)
    assert len(stored) < 64_000
    assert not View.loads(dumps([10**5000] * 128)).is_whole
