"""Long containers take another path than short ones, and must keep the same promises."""

import copy
import functools
import pickle
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flowfn._codec.calls import Binder
from flowfn._codec.format1.fingerprint import fingerprint
from tests.codec.test_fingerprint import Box, Level, Thing, all_differ, spelled, values


class Name(str):
    def __repr__(self):
        return f"Name({self})"


# No two of these are the same, though many are equal or would be if run together.
ALIKE = [
    *(None, 0, 1, False, True, 0.0, -0.0, 1.0, float("nan"), float("inf"), 2**64, Level.LOW),
    *("", "\0", "a", "a\0", "\0a", "\ud800", Name("a"), b"a", bytearray(b"a"), Box(1), Thing(a=1)),
    *([], (), {}, set(), [1], (1,), {1}, [[1]], [1, 1], ["a"], ["a", ""], ["", "a"]),
    *({"a": 1}, {"a": True}, {"b": 1}, {Name("a"): 1}, {1: 1}, {True: 1}, {1.0: 1}),
    *({"a": 1, "b": 2}, {"a": 2, "b": 1}, {"a": {"b": 1}}, {"a": [1]}, {"a": 1, 1: 1}),
]
SHAPES = [
    lambda items: items,
    tuple,
    lambda items: dict(enumerate(items)),
    lambda items: [[item] for item in items],
    lambda items: [{"k": item, "n": 1} for item in items],
    lambda items: [{f"k{n % 2}": item} for n, item in enumerate(items)],
]


def reordered(value):
    """An equal value that shares no container, with each dict backwards."""
    if type(value) is dict:
        return {key: reordered(value[key]) for key in reversed(value)}
    return type(value)(map(reordered, value)) if type(value) in (list, tuple) else value


@pytest.mark.parametrize("size", [16, 70])
def test_each_item_and_its_place_count(size):
    columns = [[item] * size for item in ALIKE]
    for filler in (0, "a", [1], {"a": 1}):
        for odd in ALIKE:
            rest = [filler] * (size - 1)
            columns += [[odd, *rest], [*rest, odd]]
    samples = {repr(sample): sample for shape in SHAPES for sample in map(shape, columns)}
    assert all_differ(*samples.values())


def test_the_borders_between_items_count():
    pairs = [("a\0", "b"), ("a", "\0b"), ("ab", ""), ("a", "b"), ([1, 2], []), ([1], [2])]
    pairs += [({"a": 1, "b": 1}, {}), ({"a": 1}, {"b": 1}), ({"b": 1}, {"a": 1})]
    assert all_differ(*(pair * count for pair in pairs for count in (8, 128, 129)))


def test_keys_and_members_keep_their_types():
    keys = [list(range(1, 20)), [True, *range(2, 20)], [1.0, *range(2, 20)]]
    keys += [list("abcdefghijklmnopq"), [Name("a"), *"bcdefghijklmnopq"]]
    assert all_differ(*(make(each) for each in keys for make in (dict.fromkeys, set, frozenset)))


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(values, min_size=1, max_size=3), values, st.sampled_from(SHAPES))
@pytest.mark.slow
def test_only_content_counts(items, other, shape):
    value, edited = shape(items * 64), shape([other, *(items * 64)[1:]])
    assert fingerprint(value) == fingerprint(reordered(value))
    assert fingerprint(value) == fingerprint(pickle.loads(pickle.dumps(value)))
    assert (fingerprint(value) == fingerprint(edited)) == (spelled(items[0]) == spelled(other))


@pytest.mark.parametrize(("width", "depth"), [(20, 100), (1, 3000)])
def test_shared_and_deep_data_counts_to_the_bottom(width, depth):
    def nest(value):
        return [functools.reduce(lambda inner, _: [inner] * width, range(depth), value)] * 20

    assert all_differ(nest(1), nest(2))


def test_cycles():
    def clique(label):
        nodes = [{"name": n} for n in [*range(19), label]]
        for node in nodes:
            node["peers"] = list(nodes)
        return nodes

    assert fingerprint(clique(1)) == fingerprint(copy.deepcopy(clique(1))) != fingerprint(clique(2))


def test_a_dict_that_loses_a_key_meanwhile_is_no_error():
    class Meddler:
        def __flowfn_key__(self):
            rows[-1].pop("b", None)

    rows = [{"a": Meddler(), "b": 1} for _ in range(20)]
    assert len(fingerprint(rows)) == 16


def test_long_texts_are_not_copied_together():
    rows = [{"page": "x" * 100_000}] * 100
    tracemalloc.start()
    try:
        fingerprint(rows)
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


def test_data_inside_a_long_tuple_is_watched():
    binder = Binder(lambda rows: None)
    assert not binder.call((((1,),) * 20,), {}).watches
    rows = tuple((n, []) for n in range(20))
    made = binder.call((rows,), {})
    rows[7][1].append(1)
    assert made.changed(None) == ["rows"]
