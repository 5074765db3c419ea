import re
from typing import TypedDict

import pytest
from langgraph.func import entrypoint as their_entrypoint
from langgraph.graph import StateGraph

from flowfn._drawing.diagram import END, START, Graph, flow_graph, mermaid_label, printable

AWKWARD = [
    *('a"b', "a]b)c}", "`a`", "```", "end", "%% note", "%%{init: {}}%%", "#quot;", "a;b", "a|b"),
    *("<img src=x>", "&lt;", "a\nb", "\x1b[31m", "\u202eabc", "**a**", "_a_", "- a", "1. a"),
    *("direction LR", "$$x$$", "fa:fa-car", "a-->b", "style", "default", "данные", "\ud800", "a:b"),
]


def shape(graph):
    found = graph.to_json()
    for node in found["nodes"]:
        node.get("data", {}).pop("id", None)  # The class that implements it.
    return found, [(n.id, n.name, n.metadata) for n in graph.nodes.values()], list(graph.edges)


def test_a_flow_has_the_shape_that_langgraph_gives_it():
    @their_entrypoint()
    def order(item): ...

    assert shape(flow_graph("order")) == shape(order.get_graph())


def test_labels_metadata_and_subgraphs():
    class State(TypedDict):
        n: int

    theirs = StateGraph(State)
    theirs.add_node("a", lambda state: state, metadata={"k": 1})
    theirs.set_conditional_entry_point(lambda state: "go", {"go": "a"})
    inner = Graph()
    a = inner.add_node("body", "a", metadata={"k": 1})
    inner.add_edge(inner.add_node(None, START), a, "go", conditional=True)
    inner.add_edge(a, inner.add_node(None, END))
    assert inner.edges == theirs.compile().get_graph().edges
    assert "\t__start__ -. &nbsp;go&nbsp; .-> a;\n" in inner.draw_mermaid()
    for id in (START, END):
        inner.remove_node(inner.nodes[id])
    outer = Graph()
    first, last = outer.extend(inner, prefix="sub")
    assert first == last == ("sub:a", "a", "body", {"k": 1})
    drawn = outer.draw_mermaid(with_styles=False)
    assert re.fullmatch(r'graph TD;\s+subgraph sub\s+sub\\3aa\("a<br/>k = 1"\)\s+end\n', drawn)


def test_front_matter():
    drawn = flow_graph("f").draw_mermaid(
        curve_style="basis", frontmatter_config={"title": "a\n---"}
    )
    assert drawn.startswith('---\ntitle: "a\\n---"\nconfig:\n  flowchart:\n    curve: basis\n---\n')


@pytest.mark.parametrize("text", AWKWARD, ids=ascii)
def test_names_stay_text(text):
    label = mermaid_label(text)[1:-1]
    assert re.sub(r"#(\d+);", lambda code: chr(int(code[1])), label) == printable(text)
    assert not re.search(r"[\"`<>&%#;|*$:\[\]{}]|direction ", re.sub(r"#\d+;", "", label))
    lines = flow_graph(text).draw_mermaid(with_styles=False).splitlines()
    assert len(lines) == 4
    assert re.fullmatch(rf'\t_x[0-9a-f]+\("{re.escape(label)}"\)', lines[1])


def test_a_flow_may_be_named_as_an_end_is():
    assert len(flow_graph(END).nodes) == 3
