import asyncio
import random
import re
from contextlib import suppress
from datetime import datetime

import pytest

from flowfn import InMemorySaver, StepInfo, entrypoint, interrupt, task
from flowfn._api.operations import Records
from flowfn._drawing.folds import build_tree
from flowfn._hosts.calling import blocking
from flowfn._runs.runs import Address
from flowfn.testing import FakeClock


@task(inline=True)
def think(n):
    return n


@task(inline=True)
def act(n):
    if n == 13:
        raise ValueError("unlucky")


@task(inline=True)
def careful(n):
    with suppress(ValueError):
        act(n)


@task
async def fetch(n):
    await asyncio.sleep(0)


def ran(body, saver=None):
    thread = entrypoint(checkpointer=saver or InMemorySaver(), name="f")(body).thread("t")
    with FakeClock():
        thread.run()
    return thread


def lines(thread):
    return re.sub(r" in 0.0 ms|, 0.0 ms on average", "", str(thread.graph())).splitlines()


def test_nesting_durations_and_a_wait(saver):
    @task(inline=True)
    def review():
        think(1)
        interrupt("ok?")

    @task(inline=True)
    def slow():
        clock.advance(90)

    thread = entrypoint(checkpointer=saver, name="f")(lambda n: [slow(), review()]).thread("t")
    with FakeClock() as clock:
        thread.run(5)
    assert lines(thread) == [
        "f(n=5): paused",
        "  slow(): done in 1.5 min",
        "  review(): waiting",
        "    think(n=1): done",
        "    interrupt(value='ok?'): waiting",
    ]
    only_database = blocking(Records(saver, Address("t")).graph)
    assert str(only_database) == str(asyncio.run(thread.agraph())) == str(thread.graph())


def test_a_loop_of_two_tasks_keeps_an_inner_failure_in_sight():
    thread = ran(lambda: [(think(n), careful(n)) for n in range(50)])
    assert lines(thread)[1:] == [
        "  loop of 50 rounds",
        "    think x 50: 50 done",
        "    careful x 50: 50 done",
        "      act x 50: 49 done, 1 failed",
        "    careful(n=13): done",
        "      act(n=13): failed: ValueError: unlucky",
    ]
    assert len(str(thread.graph(fold=False)).splitlines()) == 151


def test_parallel_steps_fan_outs_and_maps():
    async def body():
        await asyncio.gather(fetch(1), fetch(2))
        await asyncio.gather(*map(fetch, range(10, 30)))
        await act.amap(range(20), return_exceptions=True)

    assert lines(ran(body))[1:] == [
        "  in parallel",
        "    fetch(n=1): done",
        "    fetch(n=2): done",
        "  fan-out of 20 steps",
        "    fetch x 20: 20 done",
        "  map of 20 items",
        "    act x 20: 19 done, 1 failed",
        "    act(n=13): failed: ValueError: unlucky",
    ]


def test_the_diagram_and_the_json_show_the_same_tree():
    graph = ran(lambda: [careful(13), interrupt("ok?")]).graph()
    assert [line.strip() for line in graph.draw_mermaid().splitlines()[1:10]] == [
        'n0(["f()<br/>paused"])',
        'subgraph n1 ["careful(n=13)#58; done in 0.0 ms"]',
        "direction TB",
        "class n1 frame",
        'n2("act(n=13)<br/>failed in 0.0 ms<br/>ValueError#58; unlucky"):::failed',
        "end",
        "n3(\"interrupt(value='ok?')<br/>waiting\"):::waiting",
        "n0 --> n1;",
        "n1 --> n3;",
    ]
    assert [node["parent"] for node in graph.to_json()["nodes"]] == [None, "n0", "n1", "n0"]
    assert graph._repr_mimebundle_(include=None, exclude=None) == {
        "text/markdown": f"```mermaid\n{graph.draw_mermaid()}```",
        "text/plain": graph.draw_text(),
    }


def test_names_and_errors_stay_text():
    nasty = '"]\nend\n```<b>\x1b[2J'

    @task(name='"] end ```<b>', inline=True)
    def fail():
        raise ValueError(nasty)

    def body():
        with suppress(ValueError):
            fail()

    graph = ran(body).graph()
    assert [line.isprintable() for line in graph.draw_text().splitlines()] == [True, True]
    assert not re.search(r"`|<b>|\x1b|^\s*end", graph.draw_mermaid(), re.MULTILINE)


def step(number, name, span, status="done", parent=None):
    return StepInfo(str(number), name, "", status, None, parent, datetime.min, 0, 1, span=span)


def in_turn(names, status=lambda n: "done"):
    return [step(n, name, (2 * n + 1, 2 * n + 2), status(n)) for n, name in enumerate(names)]


def kinds(steps):
    return [part.kind for _, part in build_tree(steps, {}).walk()][1:]


def test_a_loop_beside_a_long_step():
    steps = [step("long", "long", (0, 1000)), *in_turn("ab" * 20)]
    assert kinds(steps) == ["parallel", "step", "loop", "tally", "tally"]


def test_loops_of_loops_and_series_with_no_pattern():
    assert kinds(in_turn(("a" + "b" * 20) * 30)) == ["loop", "tally", "tally"]
    assert kinds(in_turn(map(str, range(5000)))) == [
        *["step"] * 5,
        *("mixed", *["tally"] * 12, "more"),
        *["step"] * 5,
    ]


def test_failures_past_the_limit_are_counted_and_crowd_out_no_wait():
    steps = in_turn("a" * 1000, lambda n: "waiting" if n == 999 else "failed")
    _, *shown, more = build_tree(steps, {}).parts[0].parts
    assert [part.steps[0].status for part in shown] == ["failed"] * 20 + ["waiting"]
    assert (more.trouble, len(more.steps)) == ("failed", 979)


def test_depth_needs_no_recursion():
    steps = [step(n, "a", (n, 9000 - n), parent=str(n - 1) if n else None) for n in range(2000)]
    assert kinds(steps) == ["step"] * 2000


@pytest.mark.parametrize("seed", range(30))
def test_no_step_is_lost_and_no_trouble_is_hidden(seed):
    rng, steps = random.Random(seed), []
    names, reach = "abcde"[: rng.randint(1, 5)], rng.choice([1, 2, 10, 50])
    troubled = {n: rng.choice(["failed", "waiting"]) for n in rng.sample(range(300), 15)}
    for n in range(300):
        parent = str(rng.randrange(n)) if n and rng.random() < 0.2 else None
        span = (2 * n + 2, 2 * (n + rng.randint(1, reach)) + 1)
        steps.append(step(n, rng.choice(names), span, troubled.get(n, "done"), parent))
    tree = build_tree(steps, {s.id: 1 for s in steps[100:120]})
    parts = [part for _, part in tree.walk()]
    assert {p.steps[0].id for p in parts if p.kind == "step"} >= set(map(str, troubled))
    assert {s.id for p in parts if p.kind in ("step", "tally") for s in p.steps} == {
        s.id for s in steps
    }
