import operator
from typing import Annotated, TypedDict

from flowfn.graph import START, StateGraph

THREAD = {"configurable": {"thread_id": "t"}}


class Log(TypedDict, total=False):
    log: Annotated[list, operator.add]
    n: int


def wired(edges, calls=None, schema=Log, **actions):
    """From "^>a a>b a+b>c". A node that has no action logs its name."""

    def logs(name):
        def node(state):
            if calls is not None:
                calls.append(name)
            return {"log": [name]}

        return node

    builder = StateGraph(schema)
    for edge in edges.split():
        sources, target = edge.split(">")
        sources = [START if name == "^" else name for name in sources.split("+")]
        for name in [*sources, target]:
            if name != START and name not in builder.nodes:
                builder.add_node(name, actions.get(name) or logs(name))
        builder.add_edge(sources if len(sources) > 1 else sources[0], target)
    return builder


def fails_once(value):
    errors = [ConnectionError("down")]

    def call(*_):
        if errors:
            raise errors.pop()
        return value

    return call


def as_async(function):
    async def call(state):
        return function(state)

    return call
