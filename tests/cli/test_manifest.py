"""The graphs that a `langgraph.json` names."""

import json
import sys
from pathlib import Path

import pytest

from tests.cli.support import flowfn

GRAPH = """
import os
from typing import TypedDict
from flowfn import interrupt
from flowfn.graph import START, StateGraph
from shop.words import WORD

class State(TypedDict, total=False):
    text: str

def speak(state, store):
    before = store.get(("said",), "last")
    store.put(("said",), "last", {"by": __name__})
    words = [WORD, os.environ["SHOP"], __name__, before and before.value["by"]]
    return {"text": " ".join(map(str, [*words, interrupt("And?")]))}

builder = StateGraph(State).add_node(speak).add_edge(START, "speak")
graph = builder.compile()

async def make(config):
    return builder
"""


def project(**settings):
    for name in ("sales", "help"):  # Their files and their states have the same names.
        Path(f"src/shop/{name}").mkdir(parents=True)
        Path(f"src/shop/{name}/graph.py").write_text(GRAPH)
    Path("src/shop/words.py").write_text("WORD = 'hello'")
    Path(".env").write_text('export SHOP="corner shop"  # A comment.\n')
    graphs = {
        "sales": "./src/shop/sales/graph.py:graph",
        "help-desk": {"path": "shop.help.graph:make", "description": "Helps."},
    }
    manifest = {"dependencies": [".", "httpx"], "graphs": graphs, "env": ".env", **settings}
    Path("langgraph.json").write_text(json.dumps(manifest))


def test_graphs_run_under_their_ids_with_their_environment_and_a_shared_store(cli):
    project()
    assert flowfn("run", "sales", "{}", "--thread", "s").code == 3
    assert flowfn("run", "langgraph.json:help-desk", "{}", "--thread", "h").code == 3
    assert cli("answer", "s", "bye").code in (0, 3)
    worked = flowfn("worker", "--until-idle")
    assert "Serving sales" in worked.err
    assert "Serving help-desk" in worked.err
    assert cli("show", "s", "--json").json["status"] == "done"
    resumed = flowfn("resume", "langgraph.json", "h", "ciao", "--json")
    assert resumed.json["value"] == {
        "text": "hello corner shop shop.help.graph shop.sales.graph ciao"
    }


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('{"graphs": {"a": "x.py:g"},}', "cannot be read as JSON"),
        ("[]", "names no graph"),
        ('{"graphs": {"b": "x.py:g"}}', "has no graph 'a'. It has b"),
        ('{"graphs": {"a": "x.py:g", "a": "y.py:g"}}', "gives 'a' two values"),
        ('{"graphs": {"a": "x.py"}}', "not of the form"),
        ('{"graphs": {"a": "x.py:g"}}', "There is no file"),
        ('{"graphs": {"a": "x.py:g"}, "env": [1]}', '"env" in langgraph.json takes'),
        ('{"graphs": {"a": "x.py:g"}, "dependencies": "."}', "takes a list"),
    ],
)
def test_a_bad_manifest_is_refused(cli, monkeypatch, text, problem):
    monkeypatch.setattr("sys.path", [*sys.path])
    Path("langgraph.json").write_text(text)
    ran = cli("run", "langgraph.json:a")
    assert ran.code == 2
    assert problem in " ".join(ran.err.split())


def test_a_module_wins_over_a_graph_of_its_name(cli):
    project()
    Path("sales.py").write_text("import flowfn\nsell = flowfn.entrypoint()(lambda order: 'sold')")
    assert flowfn("run", "sales", "{}", "--json").json["value"] == "sold"


def test_a_worker_with_nothing_to_serve_asks_for_a_target(cli):
    ran = cli("worker")
    assert (ran.code, "Name a TARGET" in ran.err) == (2, True)
