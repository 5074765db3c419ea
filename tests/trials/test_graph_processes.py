"""A graph that is killed in the middle of a superstep, and continued in each of the ways in."""

import json
import os
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

APP = """
import operator, os, signal, threading, time
from typing import Annotated, TypedDict

from flowfn import interrupt, task
from flowfn.graph import START, StateGraph

class State(TypedDict):
    log: Annotated[list, operator.add]

def ran(name):
    with open("ran", "a") as file:
        print(name, file=file)
    return name

def doomed(state):
    part = task(ran)("part").result()
    ran("doomed")
    if not os.path.exists("killed"):
        open("killed", "w").close()
        steps = graph.thread("t").steps
        while not any("sibling" in step.name and step.status == "done" for step in steps()):
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)
    return {"log": [part]}

builder = StateGraph(State).add_node(doomed)
builder.add_node("first", lambda state: {"log": [ran("first")]})
builder.add_node("sibling", lambda state: {"log": [ran("sibling")]})
builder.add_node("ask", lambda state: {"log": [interrupt("Go on?")]})
builder.add_edge(START, "first").add_edge("first", "doomed").add_edge("first", "sibling")
graph = builder.add_edge(["doomed", "sibling"], "ask").compile(checkpointer="runs.db")
"""
RUN = ["-m", "flowfn", "run", "app.py:graph", '{"log": ["in"]}', "--thread", "t"]
WAYS_IN = {
    "command": (RUN, 3),
    "worker": (["-m", "flowfn", "worker", "app.py", "--until-idle"], 0),
    "thread": (["-c", "import app; app.graph.thread('t').run({'log': ['in']})"], 0),
    "invoke": (
        ["-c", "import app; app.graph.invoke(None, {'configurable': {'thread_id': 't'}})"],
        0,
    ),
}


@pytest.mark.parametrize("way", WAYS_IN)
def test_only_the_node_in_flight_runs_again(way, tmp_path):
    def python(arguments, code):
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=tmp_path,
            env={**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert done.returncode == code, done.stderr
        return done.stdout

    (tmp_path / "app.py").write_text(APP)
    python(RUN, -signal.SIGKILL)
    python(*WAYS_IN[way])
    ran = Counter((tmp_path / "ran").read_text().split())
    assert ran == {"first": 1, "sibling": 1, "part": 1, "doomed": 2}
    shown = python(["-m", "flowfn", "resume", "app.py:graph", "t", "go", "--json"], 0)
    assert json.loads(shown)["value"] == {"log": ["in", "first", "part", "sibling", "go"]}
    assert Counter((tmp_path / "ran").read_text().split()) == ran
