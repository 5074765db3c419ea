"""Runs of the first release whose tasks were given values that have since gained parts."""

import pytest
from langchain_core.runnables import ensure_config
from pydantic import BaseModel, Field

from flowfn import Command, entrypoint, interrupt, task
from flowfn.graph import START, StateGraph
from tests.compatibility.released import released

CONFIG = {"configurable": {"thread_id": "1", "user": "Ann"}, "run_name": "nightly"}
calls = []


@task
def look(value):
    calls.append(value)


def flow(path):
    @entrypoint(checkpointer=path, name="passes")
    def passes(_, *, config, runtime):
        look(runtime.execution_info).result()
        look({**config["configurable"]}).result()
        look(ensure_config(config)).result()
        return interrupt("Go on?")

    return passes


class Order(BaseModel):
    count: int = Field(0, alias="Count")
    note: str = ""


def graph(path):
    def ask(state):
        return {"note": f"{look(state.count).result()} {interrupt('Go on?')} {state.count}"}

    return StateGraph(Order).add_node(ask).add_edge(START, "ask").compile(path)


def begin(folder):
    flow(f"{folder}/flow.db").invoke(1, CONFIG)
    graph(f"{folder}/graph.db").invoke({"Count": 3, "note": "new"}, CONFIG)


def resume(folder):
    calls.clear()
    answer = Command(resume="yes")
    assert flow(f"{folder}/flow.db").invoke(answer, CONFIG) == "yes"
    note = graph(f"{folder}/graph.db").invoke(answer, CONFIG)["note"]
    assert calls == []
    return note


def test_what_differs_between_attempts_does_not_identify_a_call(tmp_path):
    begin(tmp_path)
    assert resume(tmp_path) == "None yes 3"


@pytest.mark.slow
def test_a_run_of_the_first_release_goes_on_with_what_it_saw(tmp_path):
    with released(tmp_path) as release:
        release(f"__import__({__name__!r}, fromlist=['begin']).begin({str(tmp_path)!r})")
    assert resume(tmp_path) == "None yes 0"
