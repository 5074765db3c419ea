"""Nodes and edges, as data and as a Mermaid diagram. Users' names stay text in it."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, NamedTuple

from flowfn._model.extras import how_to_install

START, END = "__start__", "__end__"

_COLORS = {
    "default": "fill:#f2f0ff,line-height:1.2",
    "first": "fill-opacity:0",
    "last": "fill:#bfb6fc",
}
_CLASSES = {START: "first", END: "last"}
_PLAIN_ID = re.compile(rf"{START}|{END}|[A-Za-z]\w*", re.ASCII)
_RESERVED = re.compile(
    r"acc(Title|Descr)|call|class(Def)?|click|default|end|flowchart|(sub)?graph|href|interpolate"
    r"|(linkS|s)tyle|swimlane|.*direction"
)
# What is markup to Mermaid, Markdown or HTML. Mermaid finds "direction TB" even between quotes.
_MARKUP = re.compile(
    r"[^\w ,()='?/.-]|(?<![^\W_])[_-]|_(?![^\W_])|(?<=www)\.|^ |^\d(?=\d*[.)] )|(?<=direction) "
)


def printable(text: str) -> str:
    """One line that cannot steer a terminal: control characters are shown as Python writes them."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def mermaid_label(*lines: str) -> str:
    escaped = (_MARKUP.sub(lambda found: f"#{ord(found[0])};", printable(x)) for x in lines)
    return f'"{"<br/>".join(escaped) or " "}"'


def notebook_bundle(mermaid: str, text: str) -> dict[str, str]:
    return {"text/markdown": f"```mermaid\n{mermaid}```", "text/plain": text}


def _is_plain(text: str) -> bool:
    return bool(_PLAIN_ID.fullmatch(text)) and not _RESERVED.fullmatch(text)


def _mermaid_id(text: str) -> str:
    return text if _is_plain(text) else f"_x{text.encode(errors='surrogatepass').hex()}"


class Node(NamedTuple):
    id: str
    """Inside a subgraph: the names of the subgraphs and then its own, joined by colons."""
    name: str
    data: Any = None
    metadata: dict[str, Any] | None = None


class Edge(NamedTuple):
    source: str
    target: str
    data: Any = None
    """Its label."""
    conditional: bool = False


@dataclass
class Graph:
    """What a flow can do, as nodes and edges."""

    nodes: dict[str, Node] = field(default_factory=dict)
    edges: list[Edge] = field(default_factory=list)

    def add_node(self, data: Any, id: str, *, metadata: dict[str, Any] | None = None) -> Node:
        if id in self.nodes:
            raise ValueError(f"The graph has a node {id!r} already. Give this one another id.")
        node = self.nodes[id] = Node(id, id, data, metadata)
        return node

    def add_edge(
        self, source: Node, target: Node, data: Any = None, conditional: bool = False
    ) -> Edge:
        for node in (source, target):
            if node.id not in self.nodes:
                raise ValueError(f"The graph has no node {node.id!r}. Add it before its edges.")
        self.edges.append(Edge(source.id, target.id, data, conditional))
        return self.edges[-1]

    def extend(self, graph: Graph, *, prefix: str = "") -> tuple[Node | None, Node | None]:
        """Add another graph, as a subgraph if `prefix` names one. Returns its first and last."""
        ids = {id: f"{prefix}:{id}" if prefix else id for id in graph.nodes}
        self.nodes.update({ids[id]: node._replace(id=ids[id]) for id, node in graph.nodes.items()})
        self.edges += [e._replace(source=ids[e.source], target=ids[e.target]) for e in graph.edges]
        first, last = graph.first_node(), graph.last_node()
        return first and self.nodes[ids[first.id]], last and self.nodes[ids[last.id]]

    def remove_node(self, node: Node) -> None:
        del self.nodes[node.id]
        self.edges = [edge for edge in self.edges if node.id not in (edge.source, edge.target)]

    def first_node(self) -> Node | None:
        """The node that no edge leads to, if there is just one."""
        return self._only_one_outside({edge.target for edge in self.edges})

    def last_node(self) -> Node | None:
        """The node that no edge leaves, if there is just one."""
        return self._only_one_outside({edge.source for edge in self.edges})

    def _only_one_outside(self, ids: set[str]) -> Node | None:
        found = [node for node in self.nodes.values() if node.id not in ids]
        return found[0] if len(found) == 1 else None

    def to_json(self, *, with_schemas: bool = False) -> dict[str, list[dict[str, Any]]]:
        """Plain dicts. No node holds a schema, so `with_schemas` changes nothing."""
        return {
            "nodes": list(map(_node_json, self.nodes.values())),
            "edges": list(map(_edge_json, self.edges)),
        }

    def draw_mermaid(
        self,
        *,
        with_styles: bool = True,
        curve_style: Any = "linear",
        node_colors: Any = None,
        wrap_label_n_words: int = 9,
        frontmatter_config: Mapping[str, Any] | None = None,
    ) -> str:
        """The text of a Mermaid flowchart.

        Args:
            curve_style: The name of one of Mermaid's curves, or an enum member that holds it.
            node_colors: An object with the styles `default`, `first` and `last` as attributes.
            wrap_label_n_words: How many words of an edge's label go on one line.
            frontmatter_config: Mermaid's front matter, such as `{"title": "Orders"}`.
        """
        flowchart = _Flowchart(self, with_styles, wrap_label_n_words)
        body = list(flowchart.lines(self.nodes.values(), ""))
        head = []
        if with_styles:
            matter, curve = frontmatter_config or {}, getattr(curve_style, "value", curve_style)
            config = dict(matter.get("config", {}))
            config["flowchart"] = {**config.get("flowchart", {}), "curve": curve}
            head = ["---", *_yaml_lines({**matter, "config": config}), "---"]
            body += (f"classDef {x} {getattr(node_colors, x, _COLORS[x])}" for x in _COLORS)
        return "\n".join([*head, "graph TD;", *(f"\t{line}" for line in body), ""])

    def draw_mermaid_png(
        self,
        *,
        curve_style: Any = "linear",
        node_colors: Any = None,
        wrap_label_n_words: int = 9,
        frontmatter_config: Mapping[str, Any] | None = None,
        **rendering: Any,
    ) -> bytes:
        """The flowchart as a picture. By default, langchain-core sends its text to mermaid.ink.

        Args:
            rendering: LangChain's options, such as `output_file_path`, `base_url` for a server of
                your own, and `draw_method` for a local browser.
        """
        text = self.draw_mermaid(
            curve_style=curve_style,
            node_colors=node_colors,
            wrap_label_n_words=wrap_label_n_words,
            frontmatter_config=frontmatter_config,
        )
        picture: bytes = _from_langchain("graph_mermaid").draw_mermaid_png(text, **rendering)
        return picture

    def draw_ascii(self) -> str:
        """Boxes and lines in plain text. It needs langchain-core and grandalf."""
        labels = {id: printable(node.name) for id, node in self.nodes.items()}
        text: str = _from_langchain("graph_ascii").draw_ascii(labels, self.edges)
        return text

    def print_ascii(self) -> None:
        print(self.draw_ascii())

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return notebook_bundle(self.draw_mermaid(), repr(self))


def _from_langchain(module: str) -> Any:
    try:
        return import_module(f"langchain_core.runnables.{module}")
    except ImportError as error:
        raise ImportError(
            f"This drawing is LangChain's, which is missing. {how_to_install('agents')}"
        ) from error


class _Flowchart:
    """The lines of nodes, edges and subgraphs. Plain names are written as LangGraph writes them."""

    def __init__(self, graph: Graph, with_styles: bool, words_per_line: int) -> None:
        self._with_styles, self._words_per_line = with_styles, max(words_per_line, 1)
        self._paths = paths = {id: _path_of(node) for id, node in graph.nodes.items()}
        self._edges: dict[str, list[Edge]] = {}
        for edge in graph.edges:
            shared = paths.get(edge.source, "")
            while not paths.get(edge.target, "").startswith(shared):
                shared = shared[: shared.rfind(":", 0, -1) + 1]
            self._edges.setdefault(shared, []).append(edge)
        self._linked = {end for edge in graph.edges for end in (edge.source, edge.target)}
        subgraphs = {
            tuple(path.split(":")[: depth + 1])
            for path in paths.values()
            for depth in range(path.count(":"))
        }
        self._uses = Counter([*graph.nodes, *(names[-1] for names in subgraphs)])

    def lines(self, nodes: Iterable[Node], path: str) -> Iterator[str]:
        """The nodes and edges of the subgraph at `path`, and then the subgraphs in it."""
        subgraphs: dict[str, list[Node]] = {}
        for node in nodes:
            if inner := _path_of(node).removeprefix(path):
                subgraphs.setdefault(inner.partition(":")[0], []).append(node)
            elif self._with_styles or not (_is_plain(node.id) and node.id in self._linked):
                yield self._node_line(node)
        edges = sorted(self._edges.get(path, ()), key=lambda edge: edge.source == edge.target)
        yield from map(self._edge_line, edges)
        for name, members in subgraphs.items():
            titled = f"{_mermaid_id(f'{path}{name}:')} [{mermaid_label(name)}]"
            yield f"subgraph {name if _is_word(name) and self._uses[name] == 1 else titled}"
            yield from self.lines(members, f"{path}{name}:")
            yield "end"

    def _id(self, id: str) -> str:
        is_readable = self._paths.get(id) and all(map(_is_plain, id.split(":")))
        return id.replace(":", r"\3a") if is_readable else _mermaid_id(id)

    def _node_line(self, node: Node) -> str:
        notes = [f"{key} = {value}" for key, value in (node.metadata or {}).items()]
        label = mermaid_label(node.name, *notes)
        if not notes and node.name in _CLASSES:
            label = f"<p>{node.name}</p>"  # Or Markdown would make it bold.
        elif not notes and _is_word(node.name):
            label = node.name
        if node.id not in _CLASSES:
            return f"{self._id(node.id)}({label})"
        return f"{node.id}([{label}])" + (f":::{_CLASSES[node.id]}" if self._with_styles else "")

    def _edge_line(self, edge: Edge) -> str:
        arrow, text = "-.->" if edge.conditional else "-->", str(edge.data)
        if edge.data is not None and (_is_word(text) or (text.isascii() and text.isdigit())):
            arrow = f"{arrow[:2]} &nbsp;{text}&nbsp; {arrow[-3:]}"
        elif edge.data is not None:
            words, size = text.split(" "), self._words_per_line
            lines = (" ".join(words[at : at + size]) for at in range(0, len(words), size))
            arrow += f"|{mermaid_label(*lines)}|"
        return f"{self._id(edge.source)} {arrow} {self._id(edge.target)};"


def _path_of(node: Node) -> str:
    """The names of the subgraphs around a node, each followed by a colon."""
    return node.id.removesuffix(node.name) if node.id.endswith(f":{node.name}") else ""


def _is_word(text: str) -> bool:
    """Whether it needs neither quotes nor escapes."""
    return _is_plain(text) and not _MARKUP.search(text)


def _yaml_lines(settings: Mapping[str, Any]) -> Iterator[str]:
    def scalar(value: Any) -> str:
        is_word = isinstance(value, str) and _PLAIN_ID.fullmatch(value)
        return str(value) if is_word else json.dumps(value)

    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield f"{scalar(key)}:"
            yield from (f"  {line}" for line in _yaml_lines(value))
        else:
            yield f"{scalar(key)}: {scalar(value)}"


def _node_json(node: Node) -> dict[str, Any]:
    found: dict[str, Any] = {"id": node.id}
    if node.data is not None:
        kind = [*type(node.data).__module__.split("."), type(node.data).__name__]
        found |= {"type": "runnable", "data": {"id": kind, "name": node.id}}
    if node.metadata is not None:
        found["metadata"] = node.metadata
    return found


def _edge_json(edge: Edge) -> dict[str, Any]:
    found: dict[str, Any] = {"source": edge.source, "target": edge.target}
    if edge.data is not None:
        found["data"] = edge.data
    if edge.conditional:
        found["conditional"] = True
    return found


def flow_graph(flow_name: str) -> Graph:
    """A flow is one node, as only a run shows which tasks it calls."""
    graph = Graph()
    id = f"{flow_name} (flow)" if flow_name in _CLASSES else flow_name
    node = graph.add_node(flow_name, id)
    graph.add_edge(graph.add_node(None, START), node)
    graph.add_edge(node, graph.add_node(None, END), conditional=True)
    return graph
