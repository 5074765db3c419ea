"""Count the words of several texts in parallel, as a graph with `Send` and as a flow with `map`.

python examples/graph_map_reduce.py
"""

import operator
from collections import Counter
from typing import Annotated, TypedDict

from flowfn import entrypoint, task
from flowfn.graph import START, Send, StateGraph

TEXTS = ["the owl and the bat", "the bat sleeps", "the owl hunts the bat"]


def count_words(text: str) -> Counter[str]:
    return Counter(text.split())


def most_common(counts: list[Counter[str]]) -> list[tuple[str, int]]:
    return sum(counts, Counter()).most_common(3)


class Tally(TypedDict, total=False):
    texts: list[str]
    counts: Annotated[list[Counter[str]], operator.add]
    top: list[tuple[str, int]]


def fan_out(tally: Tally) -> list[Send]:
    return [Send("count", text) for text in tally["texts"]]


builder = StateGraph(Tally)
builder.add_node("count", lambda text: {"counts": [count_words(text)]})
builder.add_node("rank", lambda tally: {"top": most_common(tally["counts"])})
builder.add_conditional_edges(START, fan_out, ["count"])
builder.add_edge("count", "rank")
graph = builder.compile()


@entrypoint
def flow(texts: list[str]) -> list[tuple[str, int]]:
    return most_common(task(count_words).map(texts))


if __name__ == "__main__":
    print("graph:", graph.invoke({"texts": TEXTS})["top"])
    print("flow:", flow(TEXTS))
