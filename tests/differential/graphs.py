"""What the programs about graphs share."""

import operator
from typing import Annotated

from typing_extensions import TypedDict

from tests.differential.harness import on

THREAD = on("t")
START, END = "__start__", "__end__"


class Log(TypedDict, total=False):
    log: Annotated[list, operator.add]
    n: int


def logs(name):
    return lambda state: {"log": [name]}


def asks(lib, question):
    return lambda state: {"log": [lib.interrupt(question)]}


def build(lib, edges, schema=Log, **nodes):
    """A builder, from edges such as "^>a a>b a+b>c c>$". A node that is not given logs its name."""
    ends = {"^": START, "$": END}
    pairs = [edge.split(">") for edge in edges.split()]
    names = [name for sources, target in pairs for name in [*sources.split("+"), target]]
    builder = lib.StateGraph(schema)
    for name in dict.fromkeys([*names, *nodes]):
        if name not in ends:
            node = nodes.get(name, logs(name))
            node, options = node if isinstance(node, tuple) else (node, {})
            builder.add_node(name, node, **options)
    for sources, target in pairs:
        source = sources.split("+") if "+" in sources else ends.get(sources, sources)
        builder.add_edge(source, ends.get(target, target))
    return builder


def saved(lib, builder, **options):
    return builder.compile(checkpointer=lib.InMemorySaver(), **options)


def history(graph, config=THREAD, **options):
    """Oldest first."""
    return list(graph.get_state_history(config, **options))[::-1]


def brief(snapshot):
    metadata = snapshot.metadata
    return metadata["step"], metadata["source"], snapshot.values, snapshot.next


def outline(graph, config=THREAD):
    return [brief(snapshot) for snapshot in history(graph, config)]


def before(graph, *names):
    """The first checkpoint at which these nodes were next."""
    return next(each.config for each in history(graph) if each.next == names)


def questions(result):
    return sorted(each.value for each in result.get("__interrupt__", ()))
