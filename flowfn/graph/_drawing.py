"""What `get_graph` returns."""

from __future__ import annotations

from collections.abc import Iterator

from flowfn._drawing.diagram import Edge, Graph
from flowfn.graph._frontier import END, START
from flowfn.graph._plan import GraphPlan


def draw(plan: GraphPlan, xray: int | bool) -> Graph:
    graph, stops = Graph(), dict(zip(("before", "after"), plan.breakpoints, strict=True))
    for name, node in plan.nodes.items():
        sides = [side for side, at in stops.items() if name in at]
        metadata = {
            **(node.metadata or {}),
            **({"defer": True} if node.is_deferred else {}),
            **({"__interrupt": ",".join(sides)} if sides else {}),
        }
        graph.add_node(node.action and node.action.given, name, metadata=metadata or None)
    graph.add_node(None, END)
    edges = {(edge.source, edge.target): edge for edge in reversed(list(_edges(plan)))}
    graph.edges = [
        edges[ends] for ends in sorted(edges, key=lambda ends: (_is_exit(edges[ends]), ends))
    ]
    for name, node in plan.nodes.items():
        if xray and node.subgraph is not None:
            _open(graph, name, draw(node.subgraph._plan, xray=xray is True or xray - 1))
    return graph


def _is_exit(edge: Edge) -> bool:
    return edge.target == END and not edge.conditional


def _edges(plan: GraphPlan) -> Iterator[Edge]:
    for name, node in plan.nodes.items():
        own = [Edge(name, target) for target in plan.edges.get(name, ())]
        own += [Edge(name, target) for sources, target in plan.joins if name in sources]
        own += [Edge(name, target, label, True) for target, label in node.destinations.items()]
        for router in plan.routers.get(name, ()):
            anywhere = {each: each for each in (*plan.nodes, END) if each not in (START, name)}
            for label, target in (router.paths or anywhere).items():
                own.append(Edge(name, target, None if label == target else label, True))
        yield from own or [Edge(name, END)]


def _open(graph: Graph, name: str, inner: Graph) -> None:
    """Put a subgraph in its node's place. It keeps its start or end only if that has a fork."""
    for end in (START, END):
        touching = [edge for edge in inner.edges if end in (edge.source, edge.target)]
        if len(touching) == 1:
            trimmed = Graph(dict(inner.nodes), list(inner.edges))
            trimmed.remove_node(inner.nodes[end])
            if trimmed.first_node() if end == START else trimmed.last_node():
                inner = trimmed
    first, last = graph.extend(inner, prefix=name)
    entry = first.id if first else f"{name}:{START}"
    exit = last.id if last else f"{name}:{END}"
    del graph.nodes[name]
    graph.edges = [
        edge._replace(
            source=exit if edge.source == name else edge.source,
            target=entry if edge.target == name else edge.target,
        )
        for edge in graph.edges
    ]
