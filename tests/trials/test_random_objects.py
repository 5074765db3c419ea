"""Generated values are told apart in replay, and the faults that this has found stay mended."""

from decimal import Decimal
from functools import partial
from types import SimpleNamespace

import pytest

from flowfn import CachePolicy, FlowWarning, InMemoryCache, InMemorySaver, entrypoint, task
from flowfn._codec.identity import walk
from tests.engine.replays import replay
from tests.trials.random_objects.__main__ import attempts, main
from tests.trials.random_objects.values import Other, Plain, closure, with_attributes

plain = partial(with_attributes, Plain)


def test_a_change_is_noticed_and_no_change_is_not():
    assert not main(["--values", "30"])


def test_the_trial_notices_a_part_that_is_not_read(monkeypatch, tmp_path):
    monkeypatch.setattr(walk, "readable_parts", lambda value, entry: {})
    found = [*attempts(range(10), tmp_path, is_replay=False)]
    found += attempts(range(10), tmp_path, is_replay=True)
    wrong = {(name, ending) for _, name, ending, is_right, _ in found if not is_right}
    assert ("passed, changed, resumed", "quiet") in wrong


def tree(make=plain):
    """Two folders, each with `src/main`. Only what is around them tells the leaves apart."""
    root, leaves = make(name="/", children=[]), []
    for folder in "ab":
        parent = root
        for name in folder, "src", "main":
            parent.children.append(make(name=name, parent=parent, children=[]))
            parent = parent.children[-1]
        leaves.append(parent)
    return root, leaves


def cursor(number):
    root, leaves = tree()
    return SimpleNamespace(root=root, selected=leaves[number])


def test_equal_leaves_of_a_tree_differ_by_their_place():
    assert replay(lambda: [cursor(0)], lambda: [cursor(0)]) == ""
    assert "`item.selected`" in replay(lambda: [cursor(0)], lambda: [cursor(1)])
    assert "mismatch" in replay(lambda: [cursor(0)], lambda: [cursor(1)], asks=True)


def test_equal_leaves_of_a_tree_share_no_cached_result():
    folder = task(cache_policy=CachePolicy())(lambda at: at.selected.parent.parent.name)
    flow = entrypoint(cache=InMemoryCache())(lambda n: folder(cursor(n)).result())
    assert [flow(0), flow(1)] == ["a", "b"]


def test_namespaces_that_lead_to_each_other_raise_no_doubt():
    def make():
        root, leaves = tree(SimpleNamespace)
        return [[root, *leaves]]

    assert replay(make, make) == ""


@pytest.mark.parametrize("asks", [False, True])
def test_a_cycle_is_the_same_in_whatever_order_it_was_made(asks):
    def make(order):
        nodes = {name: plain(price=Decimal(ord(name))) for name in "abc"}
        for one, other in "ab", "bc", "ca":
            nodes[one].next = nodes[other]
        by_name = plain(**{name: nodes[name] for name in order})
        return [[dict.fromkeys(vars(by_name).values()), by_name][asks]]

    assert replay(partial(make, "abc"), partial(make, "cba"), asks=asks) == ""


@pytest.mark.parametrize(
    "hold", [lambda rows: partial(print, rows), lambda rows: closure(("rows", rows))]
)
def test_a_task_that_changes_what_a_function_holds_raises_a_doubt(hold):
    rows = []
    add = task(lambda callback: rows.append(1), name="add")
    flow = entrypoint(checkpointer=InMemorySaver())(lambda: add(hold(rows)).result())
    with pytest.warns(FlowWarning, match="the task changed the .* in `callback`"):
        flow.thread("t").run()


def test_the_type_of_what_a_closure_holds_counts():
    def make(cls):
        return lambda: [closure(with_attributes(cls, amount=10))]

    assert replay(make(Plain), make(Other)).startswith("mismatch")


def test_a_dict_is_read_though_the_hash_of_a_key_has_changed():
    class Key(Plain):
        def __hash__(self):
            return self.number

    def make():
        counts = {with_attributes(Key, number=number): 0 for number in (1, 2)}
        next(iter(counts)).number = 3
        return [counts]

    assert replay(make, make) == ""


def test_a_mismatch_names_the_end_of_a_long_chain():
    def make(last):
        for _ in range(23):
            last = plain(next=last)
        return [last]

    assert f"`value{'.next' * 23}`" in replay(partial(make, 1), partial(make, 2), asks=True)
