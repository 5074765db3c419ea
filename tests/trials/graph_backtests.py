"""Backtest random graphs after a random edit, and judge that by really running both versions.

python -m tests.trials.graph_backtests --graphs 1000
python -m tests.trials.graph_backtests --first 17 --graphs 1    # one seed again
"""

import argparse
import copy
import random
import sys
from collections import Counter
from types import SimpleNamespace

from flowfn import InMemorySaver
from flowfn.evals import backtest
from tests.differential.graphs import START, THREAD
from tests.differential.harness import FLOWFN
from tests.trials.random_graphs import builder_of, plan


def build(each, saver, edited=None):
    """The graph, and a list of its nodes' calls. An edited node writes more on some inputs."""
    calls = []

    class Builder(FLOWFN.StateGraph):
        def add_node(self, name, act, **options):
            def node(state):
                result = act(state)
                calls.append((name, repr(sorted(state.items()))))
                if name == edited and len(state["log"]) % 3:
                    getattr(result, "__dict__", {"update": result})["update"]["log"].append("new")
                return result

            return super().add_node(name, node, **options)

    lib = SimpleNamespace(**{n: getattr(FLOWFN, n) for n in ("Send", "Command", "interrupt")})
    lib.StateGraph = Builder
    return builder_of(lib, each).compile(checkpointer=saver, **each.breakpoints), calls


def finish(graph, run):
    """Really run one turn. Returns its result, and what it asked and where it stopped."""
    given, waits = {"log": [f"run{run}"]}, Counter()
    while True:
        result = graph.invoke(given, THREAD)
        asked, state = result.pop("__interrupt__", ()), graph.get_state(THREAD)
        if not state.next:
            return result, waits
        waits.update([each.value for each in asked] or [repr((state.values, state.next))])
        given = FLOWFN.Command(resume={e.id: f"={e.value}" for e in asked}) if asked else None


def check(seed):
    """The status of the last turn's backtest, and what is wrong with it."""
    old, dice = plan(seed), random.Random(f"edit {seed}")
    new, names = copy.deepcopy(old), [name for name in old.nodes if name != START]
    kind, target = dice.choice(["node", "node", "router", "edge"]), dice.choice(names)
    if kind == "router":
        new.nodes[target].routes = [*new.nodes[target].routes[1:], [dice.choice(names)]]
    elif kind == "edge":
        new.nodes[target].edges = (
            new.nodes[target].edges[1:] or names[names.index(target) + 1 :][:1]
        )
    named = set(names if dice.random() < 0.5 else dice.sample(names, len(names) // 2))
    if kind == "node" or (kind == "router" and new.nodes[target].by_command):
        named.add(target)
    edited, last = target if kind == "node" else None, old.runs - 1

    saver, other = InMemorySaver(), InMemorySaver()
    graph, old_calls = build(old, saver)
    for run in range(last):
        finish(graph, run), finish(build(old, other)[0], run)
    old_calls.clear()
    old_result, old_waits = finish(graph, last)
    truth, new_calls = build(new, other, edited)
    new_result, new_waits = finish(truth, last)

    unchanged, ran = build(old, saver)
    if (report := backtest(unchanged)).counts != {"same": old.runs} or ran:
        return "same", f"With no edit, {ran} ran, and it reports:\n{report}"
    if (report := backtest(unchanged, rerun=names)).counts != {"same": old.runs}:
        return "same", f"With no edit and all nodes named, it reports:\n{report}"
    tried, ran = build(new, saver, edited)
    [result] = (report := backtest(tried, rerun=named, limit=1)).results
    if unnamed := {name for name, _ in ran} - named:
        return result.status, f"{unnamed} ran unnamed."
    unrecorded = {name for name, _ in Counter(new_calls) - Counter(old_calls)} - named
    if result.status == "diverged":
        # An answer is looked for only in one old call of its node, so an asking node may diverge.
        may = unrecorded or new_waits - old_waits or (new_waits and new_calls != old_calls)
        return "diverged", None if may else f"It need not have diverged:\n{report}"
    if unrecorded or new_waits.keys() - old_waits.keys():
        return result.status, f"It used records that answer other calls:\n{report}"
    if result.output != new_result:
        return result.status, f"It gives {result.output}, and a real run {new_result}.\n{report}"
    if new_result != old_result and result.status != "changed":
        return result.status, f"It has changed:\n{report}"
    is_alike = new_result == old_result and sorted(new_calls) == sorted(old_calls)
    if kind == "node" and is_alike and result.status != "same":
        return result.status, f"It has not changed:\n{report}"
    return result.status, None


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--graphs", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    options = parser.parse_args(arguments)
    counts, wrong = Counter(), 0
    for seed in range(options.first, options.first + options.graphs):
        status, problem = check(seed)
        counts[status] += 1
        if problem:
            wrong += 1
            print(f"Seed {seed}: {problem}\n", flush=True)
    print(f"{wrong} of {options.graphs} backtests are wrong. {dict(counts)}")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
