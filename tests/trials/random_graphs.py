"""Run random graphs on flowfn and on LangGraph, and compare their results, states and histories.

python -m tests.trials.random_graphs --graphs 2000
python -m tests.trials.random_graphs --first 17 --graphs 1    # one seed again
"""

import argparse
import operator
import random
import sys
import zlib
from collections import Counter
from dataclasses import dataclass, field
from pprint import pformat
from typing import Annotated, TypedDict

from tests.differential.graphs import END, START, THREAD, outline
from tests.differential.harness import FLOWFN, LANGGRAPH

# A route leads back only while the log is shorter than this, so every run ends.
FUEL = 12


class State(TypedDict, total=False):
    log: Annotated[list, operator.add]
    item: int


@dataclass
class Node:
    edges: list = field(default_factory=list)
    routes: list = field(
        default_factory=list
    )  # Its choices: lists of names and (name, item) sends.
    by_command: bool = False
    asks: bool = False
    defer: bool = False


@dataclass
class Plan:
    nodes: dict
    joins: list
    breakpoints: dict
    runs: int


def plan(seed):
    dice = random.Random(seed)
    names = dice.sample("abcdefgh", dice.randint(2, 7))  # Their order is not the alphabet's.

    def some(among, most):
        return dice.sample(among, dice.randint(0, min(most, len(among))))

    def route():
        sends = [(name, dice.randint(1, 3)) for name in some(names, 2) * dice.randint(0, 2)]
        return some(names, 2) + (sends if dice.random() < 0.5 else [])

    nodes = {START: Node([names[0], *some(names[1:], 1)])}
    for place, name in enumerate(names):
        nodes[name] = Node(
            edges=some(names[place + 1 :], 2),
            by_command=dice.random() < 0.3,
            asks=dice.random() < 0.2,
            defer=dice.random() < 0.1,
        )
    for node in nodes.values():
        if dice.random() < 0.4:
            node.routes = [route() for _ in range(dice.randint(1, 3))]
    joins = [
        (dice.sample(names[:place], 2), names[place])
        for place in range(2, len(names))
        if dice.random() < 0.3
    ]
    kinds = [kind for kind in ("interrupt_before", "interrupt_after") if dice.random() < 0.15]
    return Plan(nodes, joins, {kind: some(names, 2) for kind in kinds}, dice.randint(1, 2))


def digest(state):
    """Anything wrong in what a node reads shows in what it writes."""
    return zlib.crc32(repr((state["log"], state.get("item"))).encode()) % 1000


def builder_of(lib, plan):
    def router(node):
        def choose(state):
            item = state.get("item", 0)  # It gains a digit with each send, and two are the most.
            if len(state["log"]) >= FUEL or item >= 10 or not node.routes:
                return [END]
            return [
                each
                if isinstance(each, str)
                else lib.Send(each[0], {**state, "item": 10 * item + each[1]})
                for each in node.routes[digest(state) % len(node.routes)]
            ]

        return choose

    def action(name, node):
        def act(state):
            entry = f"{name}{digest(state)}"
            update = {"log": [entry + lib.interrupt(entry) if node.asks else entry]}
            if node.by_command:
                after = {**state, "log": state["log"] + update["log"]}
                return lib.Command(update=update, goto=router(node)(after))
            return update

        return act

    builder = lib.StateGraph(State)
    for name, node in plan.nodes.items():
        if name != START:
            builder.add_node(name, action(name, node), defer=node.defer)
        for target in node.edges:
            builder.add_edge(name, target)
        if node.routes and not node.by_command:
            builder.add_conditional_edges(name, router(node))
    for sources, target in plan.joins:
        builder.add_edge(sources, target)
    return builder


def play(lib, plan):
    """Run it to its end, answering every question. Return each stop, and the history."""
    graph = builder_of(lib, plan).compile(checkpointer=lib.InMemorySaver(), **plan.breakpoints)
    stops = []
    for run in range(plan.runs):
        given = {"log": [f"run{run}"]}
        for _ in range(200):
            # By default LangGraph saves in the background, and its history may show a join early.
            result = graph.invoke(given, THREAD, durability="sync")
            asked, state = result.pop("__interrupt__", ()), graph.get_state(THREAD)
            stops.append((result, sorted(each.value for each in asked), state.values, state.next))
            if not state.next:
                break
            answers = {each.id: f"={each.value}" for each in asked}
            given = lib.Command(resume=answers) if answers else None
        else:
            raise AssertionError("The run does not end.")
    return [*stops, *outline(graph)]


def difference(plan):
    """The first thing that the libraries disagree on, if any."""
    theirs = play(LANGGRAPH, plan)
    try:
        ours = play(FLOWFN, plan)
    except Exception as error:
        return f"flowfn raised {error!r}"
    for one, other in zip([*ours, None], [*theirs, None], strict=False):
        if one != other:
            return f"flowfn:    {one}\nLangGraph: {other}"
    return None


def features(plan):
    nodes = plan.nodes.values()
    targets = [each for node in nodes for route in node.routes for each in route]
    found = {
        "routes": targets,
        "sends": any(isinstance(each, tuple) for each in targets),
        "joins": plan.joins,
        "interrupts": any(node.asks for node in nodes),
        "deferred nodes": any(node.defer for node in nodes),
        "breakpoints": any(plan.breakpoints.values()),
    }
    return [name for name, present in found.items() if present]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--graphs", type=int, default=2000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    options = parser.parse_args(arguments)
    counts, wrong = Counter(), 0
    for seed in range(options.first, options.first + options.graphs):
        each = plan(seed)
        counts.update(features(each))
        if found := difference(each):
            wrong += 1
            print(f"Seed {seed}: {pformat(each, width=160)}\n{found}\n", flush=True)
    print(f"{wrong} of {options.graphs} graphs differ.")
    print(", ".join(f"{count} have {name}" for name, count in counts.most_common()))
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
