import collections
import dataclasses
import datetime as dt
import enum
import functools
import itertools
import json
import os
import socket
import sqlite3
import threading
from decimal import Decimal
from pathlib import Path
from unittest import mock

import attrs
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flowfn._codec.codec import Codec
from flowfn._codec.format1.fingerprint import fingerprint

HERE = Path(__file__).parent
quick = settings(derandomize=True, max_examples=100, deadline=None, database=None)

hashable = st.one_of(
    st.none(), st.booleans(), st.integers(), st.text(max_size=5), st.binary(max_size=5)
)
values = st.recursive(
    hashable | st.floats() | st.dates() | st.uuids(),
    lambda inner: st.one_of(
        st.lists(inner, max_size=4),
        st.lists(inner, max_size=4).map(tuple),
        st.sets(hashable, max_size=4),
        st.dictionaries(hashable, inner, max_size=4),
    ),
    max_leaves=12,
)


class Thing:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    @functools.cached_property
    def cached(self):
        return 1

    def method(self):
        return self


@dataclasses.dataclass
class Box:
    content: object = None


class Level(enum.IntEnum):
    LOW = 1


class Name(str):
    pass


def all_differ(*samples):
    return len({fingerprint(sample) for sample in samples}) == len(samples)


def spelled(value):
    """An independent canonical form, to compare with."""
    if isinstance(value, dict):
        return f"dict{sorted((spelled(key), spelled(item)) for key, item in value.items())}"
    if isinstance(value, set):
        return f"set{sorted(map(spelled, value))}"
    if isinstance(value, list | tuple):
        return f"{type(value).__name__}{list(map(spelled, value))}"
    return repr(value)


@pytest.mark.parametrize("seed", ["0", "1", "4242"])
def test_goldens_hold_under_every_hash_seed(python, seed):
    found = python(HERE / "golden_values.py", PYTHONHASHSEED=seed)
    assert json.loads(found) == json.loads((HERE / "golden.json").read_text())


@quick
@given(st.lists(values, max_size=6))
@pytest.mark.slow
def test_fingerprints_agree_only_where_values_do(samples):
    for left, right in itertools.combinations(samples, 2):
        assert (fingerprint(left) == fingerprint(right)) == (spelled(left) == spelled(right))


@quick
@given(values)
def test_a_loaded_copy_has_the_same_fingerprint(value):
    codec = Codec()
    value = [value, Box(value), Thing(held=value)]
    assert fingerprint(codec.load(codec.dump(value))) == fingerprint(value)


def test_values_that_compare_equal_or_look_alike_differ():
    assert all_differ(1, 1.0, True, "1", b"1", Decimal(1), Level.LOW, Name("1"), 1 + 0j, [1], (1,))
    assert all_differ([], (), {}, set(), frozenset(), "", b"", None, [[]], [None])
    assert all_differ(["ab", "c"], ["a", "bc"], [["a"], "b"], ["a", ["b"]], {"a": "b"}, {"b": "a"})
    assert all_differ([1] * 20, [1.0] * 20, [True] * 20, [1] * 19 + [True], [2**64] * 20)
    assert all_differ(["ab", "c"] * 10, ["a", "bc"] * 10)
    noon = dt.datetime(2026, 1, 1, 12)
    assert all_differ(noon, noon.date(), noon.replace(tzinfo=dt.timezone.utc), noon.isoformat())


def test_order_counts_only_in_an_ordered_dict():
    assert fingerprint({"a": [1], 2: None}) == fingerprint({2: None, "a": [1]})
    assert fingerprint({0, 8, (1,)}) == fingerprint({(1,), 8, 0})
    assert all_differ(collections.OrderedDict(a=1, b=2), collections.OrderedDict(b=2, a=1))


def test_sharing_does_not_count():
    shared = [1, Thing(a=1)]
    assert fingerprint([shared, shared]) == fingerprint([[1, Thing(a=1)], [1, Thing(a=1)]])


def test_nans_are_alike():
    assert fingerprint([float("nan")] * 20) == fingerprint([-float("nan")] * 20)


def dataclass_versions():
    later = [("note", str, "none"), ("tags", list, dataclasses.field(default_factory=list))]
    make = dataclasses.make_dataclass
    return make("Order", ["item"]), make("Order", ["item", *later])


def attrs_versions():
    later = {"note": attrs.field(default="none"), "tags": attrs.field(factory=lambda: ["new"])}
    make = attrs.make_class
    return make("Order", ["item"]), make("Order", {"item": attrs.field(), **later})


def pydantic_versions():
    later = {"note": (str, "none"), "tags": (Box, pydantic.Field(default_factory=Box))}
    make = functools.partial(pydantic.create_model, "Order", item=(str, ...))
    return make(), make(**later)


@pytest.mark.parametrize("versions", [dataclass_versions, attrs_versions, pydantic_versions])
def test_a_new_field_counts_only_when_it_is_not_at_its_default(versions):
    old, new = versions()
    assert fingerprint(old(item="a")) == fingerprint(new(item="a"))
    assert all_differ(new(item="a"), new(item="b"), new(item="a", note="gift"))


def test_a_factory_with_effects_is_not_called():
    ids = itertools.count()
    field = dataclasses.field(default_factory=lambda: next(ids))
    ticket = dataclasses.make_dataclass("Ticket", [("id", int, field)])
    assert all_differ(ticket(), ticket())
    assert next(ids) == 2


def test_data_kept_outside_the_fields_counts():
    class Labelled(Box):
        def __init__(self, label):
            self.label = label

    class Open(pydantic.BaseModel, extra="allow"):
        pass

    assert all_differ(Labelled("a"), Labelled("b"), Open(a=1), Open(a=2))


def test_functions_count_by_name_and_lambdas_and_partials_by_what_they_bind():
    def adder(n):
        return lambda x: x + n

    assert fingerprint(adder(1)) == fingerprint(adder(1))
    assert all_differ(adder(1), adder(2), adder, len, max, Thing, Thing.method)
    assert all_differ(*(functools.partial(max, n) for n in (1, 2)), functools.partial(min, 1))
    assert all_differ(Thing(a=1).method, Thing(a=2).method, "a".join, "b".join)


def test_a_wrapper_counts_as_its_function():
    class Wrapper:
        def __init__(self, fn):
            self.__wrapped__ = fn
            self.lock = threading.Lock()

        def __call__(self):
            pass

    assert fingerprint(Wrapper(all_differ)) == fingerprint(all_differ)
    assert fingerprint(functools.cache(all_differ)) == fingerprint(all_differ)


def test_flowfn_key_overrides_everything():
    @dataclasses.dataclass
    class Account:
        id: int
        balance: int

        def __flowfn_key__(self):
            return self.id

    assert fingerprint(Account(1, 5)) == fingerprint(Account(1, 6)) != fingerprint(Account(2, 5))


def test_what_cannot_be_stored_counts_by_type():
    with socket.socket() as one, socket.socket() as other:
        assert fingerprint(Thing(a=1, link=one)) == fingerprint(Thing(a=1, link=other))
        assert all_differ(Thing(a=1, link=one), Thing(a=2, link=one), one, threading.Lock())


def test_use_does_not_change_a_cached_property_or_a_mock():
    thing, fake = Thing(), mock.MagicMock()
    before = fingerprint([thing, fake])
    fake.send(thing.cached)
    assert fingerprint([thing, fake]) == before == fingerprint([Thing(), mock.MagicMock()])


def test_the_resolver_is_asked_for_outermost_objects_only():
    asked = []

    def resolver(obj, type_name, state):
        asked.append((obj, type_name, len(state())))
        return b"same"

    outer = Thing(inner=Thing())
    found = fingerprint({"a": Box([outer, 1])}, resolver)
    assert asked == [(outer, "Thing", 16)]
    assert found == fingerprint({"a": Box([Thing(other=1), 1])}, resolver)
    assert fingerprint([outer]) == fingerprint([outer], lambda obj, name, state: state())


def test_iterators_are_not_consumed():
    iterators = [iter([1, 2]), (n for n in (1, 2)), map(abs, [1, 2]), itertools.chain([1, 2])]
    fingerprint(iterators)
    assert [list(each) for each in iterators] == [[1, 2]] * 4


@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: {"k": x}, Box, lambda x: Thing(x=x)])
def test_deep_data_counts_to_the_bottom(wrap):
    def nest(value):
        return functools.reduce(lambda inner, _: wrap(inner), range(3000), value)

    assert all_differ(nest(1), nest(2))


def test_cycles():
    def ring(label):
        items = [label]
        items.append({"back": items, "thing": Thing(back=items)})
        return items

    assert fingerprint(ring(1)) == fingerprint(ring(1)) != fingerprint(ring(2))


def test_shared_parts_are_visited_once():
    visits = []

    class Counted(Thing):
        def __getstate__(self):
            visits.append(self)
            return vars(self)

    nodes = [Counted(name=n) for n in range(30)]
    for node in nodes:
        node.peers = nodes
    fingerprint(functools.reduce(lambda inner, _: [inner, inner], range(100), nodes))
    assert len(visits) == len(nodes)


def test_directory_entries_count_by_path(tmp_path):
    for name in "ab":
        (tmp_path / name).touch()
    with os.scandir(tmp_path) as entries:
        found = {fingerprint(entry) for entry in entries}
    assert found == {fingerprint(tmp_path / name) for name in "ab"}


def test_sqlite_rows_count_by_content():
    connection = sqlite3.connect(":memory:")
    connection.row_factory = sqlite3.Row
    one, again, two = (connection.execute("select ? as n", [n]).fetchone() for n in (1, 1, 2))
    connection.close()
    assert fingerprint(one) == fingerprint(again) != fingerprint(two)


def test_a_replayed_error_counts_as_the_original():
    codec = Codec()
    error = ValueError("bad", threading.Lock())
    error.code, error.lock = 5, threading.Lock()
    assert fingerprint(codec.load_error(codec.dump_error(error))) == fingerprint(error)
    assert all_differ(ValueError("a"), ValueError("b"), TypeError("a"))
