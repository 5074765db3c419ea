"""The fingerprints of storage format 2 outlast new versions of Python, libraries and programs."""

import json
from pathlib import Path

import pandas as pd
import pytest

from tests.engine.replays import replay

HERE = Path(__file__).parent

PROGRAM = """
import dataclasses, enum, sys
from flowfn import entrypoint, interrupt, task

class Colour(enum.Enum):
    {members}

@dataclasses.dataclass
class Paint:
    colour: Colour = Colour.RED

class Brush:
    def __init__(self, colour):
        self.colour = colour

@task
def pick():
    return Colour.RED

@task
def use(value, colour=Colour.RED):
    print("ran")

@entrypoint(checkpointer="runs.db")
def flow(given):
    colour = Colour.{passed}
    for value in given, pick().result(), Paint(), Paint(colour), Brush(colour), {{colour: 1}}:
        use(value, colour).result()
    interrupt(colour)
    interrupt("Go on?")

thread = flow.thread("t")
try:
    if sys.argv[1] == "resume":
        thread.resume(True)
    print(thread.run(Colour.RED).interrupts[0].value)
except Exception as error:
    print(type(error).__name__)
"""


@pytest.mark.parametrize("seed", ["0", "4242"])
def test_steps_keep_their_keys(python, seed):
    found = python(HERE / "golden_steps.py", PYTHONHASHSEED=seed)
    assert json.loads(found) == json.loads((HERE / "golden_steps.json").read_text())


@pytest.mark.parametrize(
    ("members", "passed", "ending"),
    [
        ("CRIMSON = 1; RED = 1; BLUE = 2", "CRIMSON", "Go on?"),
        ("RED = 1; CRIMSON = 1; BLUE = 2", "CRIMSON", "Go on?"),
        ("CRIMSON = 1; RED = 1; BLUE = 2", "BLUE", "ReplayMismatch"),
    ],
)
def test_an_enums_member_may_gain_a_name(python, members, passed, ending):
    def run(command, **edits):
        return python("-W", "error", "job.py", command, files={"job.py": PROGRAM.format(**edits)})

    assert run("run", members="RED = 1; BLUE = 2", passed="RED").endswith("ran\nColour.RED")
    assert run("resume", members=members, passed=passed) == ending


def test_a_frame_is_the_same_with_the_dtypes_of_pandas_2_and_of_pandas_3():
    def frame(text, unit, last="b"):
        days = pd.to_datetime(["2026-03-01", None]).as_unit(unit)
        columns = {"name": pd.array([None, last], dtype=text), "day": days, "age": days - days[0]}
        return lambda: [pd.DataFrame(columns)]

    assert replay(frame(object, "ns"), frame("string", "us")) == ""
    assert replay(frame(object, "ns"), frame("string", "us", "c")).startswith("mismatch")
