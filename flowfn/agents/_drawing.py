"""What an agent's `get_graph` returns: its loop, with each hook as a node."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

from flowfn._drawing.diagram import Edge, Graph
from flowfn.agents._loop import AgentPlan
from flowfn.agents._tool_node import ToolNode
from flowfn.graph import END, START


def draw(plan: AgentPlan) -> Graph:
    """A hook may jump without saying so first, and so its jumps are not drawn."""
    hooks, tools = plan.hooks, list(plan.toolbox.by_name.values())
    turn = [*hooks["before_model"], "model", *hooks["after_model"]]
    closing = [*hooks["after_agent"], END]
    there = [START, *hooks["before_agent"], *turn]
    data: dict[str, Any] = dict.fromkeys([*there, *closing])
    edges = [Edge(*ends) for ends in (*pairwise(there), *pairwise(closing))]
    edges.append(Edge(turn[-1], closing[0], None, bool(tools)))
    if tools:
        data["tools"] = ToolNode(tools)  # Libraries read an agent's handoffs from it.
        edges += [Edge(turn[-1], "tools", None, True), Edge("tools", turn[0], None, True)]
    if any(tool.return_direct for tool in tools):
        edges.append(Edge("tools", closing[0], None, True))
    graph = Graph()
    for name, each in data.items():
        graph.add_node(each, name)
    graph.edges = sorted(edges, key=lambda edge: (edge.source, edge.target))
    return graph
