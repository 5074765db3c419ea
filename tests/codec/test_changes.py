"""A delta that is made of one graph of objects turns a fresh, equal graph into the changed one."""

import array
import collections
import csv
import dataclasses
import hashlib
import io
import itertools
import logging
import random
import threading
import types

import pytest

from flowfn import JsonSerializer
from flowfn._codec.changes.delta import make_delta
from flowfn._codec.changes.kind import MisfitError
from flowfn._codec.changes.patch import Patch
from flowfn._codec.changes.snapshot import Snapshot
from flowfn._codec.codec import Codec

PICKLE, JSON = Codec(), Codec(JsonSerializer())


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Slotted:
    __slots__ = ("a", "b", "c")


class Rows(list):
    pass


@dataclasses.dataclass(frozen=True)
class Key:
    name: str


Pair = collections.namedtuple("Pair", "left right")


def record(obj, change, codec=PICKLE):
    snapshot = Snapshot({"x": obj})
    return make_delta(snapshot, change(obj), codec.dump)


def put_back(delta, obj, codec=PICKLE):
    patch = Patch(codec.load(delta.data), {"x": obj})
    patch.apply()
    return patch


def replayed(make, change, codec=PICKLE):
    """The object that was changed, and a fresh one that was given the delta."""
    first, fresh = make(), make()
    delta = record(first, change, codec)
    assert not delta.lost
    assert put_back(delta, fresh, codec).is_exact or hasattr(fresh, "__next__")
    return first, fresh


def shape(roots):
    """The mutable objects under the roots, and a description that shows which are shared."""
    numbers, nodes = {}, []

    def refer(value):
        if isinstance(value, tuple):
            return type(value), [refer(item) for item in value]
        if value is None or isinstance(value, int | float | str):
            return repr(value)
        if id(value) not in numbers:
            numbers[id(value)] = len(nodes)
            nodes.append(value)
        return numbers[id(value)]

    described = [refer(root) for root in roots]
    for node in nodes:
        if isinstance(node, dict):
            held = list(node.items())
        elif isinstance(node, set):
            held = sorted(node, key=repr)
        elif isinstance(node, Slotted):
            held = [getattr(node, name, "unset") for name in Slotted.__slots__]
        else:
            held = [] if isinstance(node, Plain) else list(node)
        held += getattr(node, "__dict__", {}).items()
        described.append((type(node), getattr(node, "maxlen", None), list(map(refer, held))))
    return nodes, described


def scalar(rng):
    return rng.choice([0, 1, 1.0, True, None, "a", "b", (1, "a"), rng.randrange(10**6)])


def mutate(rng, nodes, makers):
    def value():
        roll = rng.random()
        if roll < 0.35:
            nodes.append(rng.choice(makers)())
            return nodes[-1]
        if roll < 0.45:
            members = value(), value()
            return Pair(*members) if Plain in makers and roll < 0.4 else members
        return rng.choice(nodes) if roll < 0.65 else scalar(rng)

    node, roll = rng.choice(nodes), rng.random()
    if isinstance(node, Plain | Slotted) or (isinstance(node, Rows) and roll < 0.2):
        name = rng.choice("abc")
        delattr(node, name) if roll > 0.8 and hasattr(node, name) else setattr(node, name, value())
    elif isinstance(node, dict):
        key = scalar(rng)
        was = node.pop(key, None) if roll < 0.4 else None
        if roll > 0.2:
            node[key] = was if roll < 0.3 else value()
    elif isinstance(node, set):
        node.symmetric_difference_update([rng.choice([2, 3, "a", (1, "b")])])
    elif isinstance(node, bytearray):
        node[rng.randrange(200) : rng.randrange(200)] = rng.randbytes(rng.randrange(150))
    elif roll < 0.5 or not node:
        node.append(value())
    elif roll < 0.6:
        node.reverse()
    elif roll < 0.75:
        del node[rng.randrange(len(node))]
    elif roll < 0.9 or isinstance(node, collections.deque):
        node[rng.randrange(len(node))] = value()
    else:
        node.insert(rng.randrange(len(node)), value())


ALL = [list, dict, set, Plain, Slotted, Rows, bytearray, collections.OrderedDict]
ALL += [collections.Counter, lambda: collections.deque(maxlen=4)]


@pytest.mark.parametrize(("codec", "makers"), [(PICKLE, ALL), (JSON, [list, dict, set])])
@pytest.mark.slow
def test_random_changes_to_random_graphs_are_replayed(codec, makers):
    def graph(seed):
        rng, nodes = random.Random(seed), [[], {}]
        for _ in range(80):
            mutate(rng, nodes, makers)
        return nodes[:: rng.randrange(1, 4)]

    for seed in range(60):
        rng, first, fresh = random.Random(-seed), graph(seed), graph(seed)
        snapshot = Snapshot({"x": first})
        for most in (2, 2, 2, 40, 40):
            aliases, fresh_aliases = shape([first])[0], shape([fresh])[0]
            snapshot = snapshot if snapshot.catch_up() else Snapshot({"x": first})
            nodes = list(aliases)
            for _ in range(rng.randint(1, most)):
                mutate(rng, nodes, makers)
            result = [first, rng.choice(nodes)]
            delta = make_delta(snapshot, result, codec.dump)
            patch = put_back(delta, fresh, codec)
            assert patch.is_exact and not delta.lost, seed
            assert shape([patch.result, *fresh_aliases])[1] == shape([result, *aliases])[1], seed


@pytest.mark.parametrize(
    "change",
    [
        lambda row: row.update(a=0.0),
        lambda row: row.update(c=row.pop("b")),
        lambda row: row.update(a=row.pop("a")),
    ],
)
def test_a_snapshot_that_is_used_again_misses_no_change_to_a_row(change):
    first, fresh = ([{"a": 0, "b": 0} for _ in range(3)] for _ in range(2))
    snapshot = Snapshot({"x": first})
    assert snapshot.catch_up() and snapshot.catch_up()
    change(first[1])
    put_back(make_delta(snapshot, None, PICKLE.dump), fresh)
    assert repr(fresh) == repr(first)


def test_nothing_is_stored_if_nothing_changed():
    held = Plain(rows=[{"n": 1}], rng=random.Random(), lines=(n for n in "ab"), text=io.StringIO())
    assert record(held, lambda x: [1]).data is None


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda: [{"n": n} for n in range(3000)], lambda x: x.append({"n": -1})),
        (lambda: [{"n": n} for n in range(3000)], lambda x: x[1500].update(n=0)),
        (lambda: list(range(3000)), lambda x: x.append(x.pop(0))),
        (lambda: list(range(3000)), lambda x: x.insert(1500, "new")),
        (lambda: [0] * 3000, lambda x: x.__setitem__(slice(0, None, 2999), [1, 1])),
        (lambda: collections.deque(range(3000), 3000), lambda x: x.append("new")),
        (lambda: dict.fromkeys(range(3000)), lambda x: x.pop(7)),
        (lambda: collections.OrderedDict.fromkeys(range(3000)), lambda x: x.move_to_end(7)),
        (lambda: set(range(3000)), lambda x: x.add(-1)),
        (lambda: bytearray(100_000), lambda x: x.__setitem__(50_000, 1)),
        (lambda: array.array("d", range(3000)), lambda x: x.append(1)),
    ],
)
def test_only_what_changed_is_stored(make, change):
    first, fresh = replayed(make, change)
    assert list(first) == list(fresh) and first == fresh
    assert len(record(make(), change).data) < 300


def test_a_long_chain_needs_no_recursion():
    def chain():
        head = tail = Plain()
        for _ in range(3000):
            tail.next = tail = Plain()
        return head, tail

    (first, tail), (fresh, fresh_tail) = chain(), chain()
    put_back(record(first, lambda x: setattr(tail, "n", 1)), fresh)
    assert fresh_tail.n == 1


def test_a_new_object_keeps_its_factory_and_refers_to_the_old_ones():
    def change(x):
        x.index = collections.defaultdict(list, rows=x.rows)
        x.view = types.SimpleNamespace(owner=x)
        x.keys.remove(Key("a"))

    _, fresh = replayed(lambda: Plain(rows=[], keys={Key("a"), Key("b")}), change)
    assert fresh.index["rows"] is fresh.rows and fresh.index["other"] == []
    assert fresh.view.owner is fresh and fresh.keys == {Key("b")}


@pytest.mark.parametrize("codec", [PICKLE, JSON])
@pytest.mark.parametrize(
    ("make", "use"),
    [
        (lambda: random.Random(1), lambda x: x.gauss(0, 1)),
        (lambda: io.StringIO("é\r\nb\nc"), lambda x: (x.readline(), x.write("ü"), x.getvalue())),
        (lambda: io.BytesIO(b"abcdef"), lambda x: (x.read(1), x.write(b"-"), x.getvalue())),
        (lambda: iter([1, 2, 3]), next),
        (lambda: iter({1: 1, 2: 2}), next),
        (itertools.count, next),
    ],
)
def test_state_that_lies_in_no_attribute(make, use, codec):
    first, fresh = replayed(make, use, codec)
    assert use(first) == use(fresh) != use(make())


def test_a_file_is_set_to_its_position(tmp_path):
    (path := tmp_path / "lines").write_text("a\nb\n")
    with path.open() as first, path.open() as fresh:
        put_back(record(first, lambda x: x.readline()), fresh)
        assert fresh.readline() == "b\n"
        assert "readline" in record(first, next).lost["x"]


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda: (n for n in range(9)), lambda x: (next(x.part), None)[1]),
        (lambda: csv.reader(["a", "b"]), lambda x: next(x.part)),
        (lambda: enumerate("abc"), lambda x: next(x.part)),
        (hashlib.sha256, lambda x: x.part.update(b"a")),
        (lambda: None, lambda x: setattr(x, "part", threading.Lock())),
        (lambda: None, lambda x: setattr(x, "part", x.__init__)),
        (lambda: {Plain()}, lambda x: setattr(next(iter(x.part)), "n", 1)),
    ],
)
def test_a_part_that_cannot_be_stored_is_named_and_the_rest_is_kept(make, change):
    delta = record(Plain(part=make(), n=0), lambda x: (change(x), setattr(x, "n", 1)))
    assert [place[:6] for place in delta.lost] == ["x.part"]
    put_back(delta, fresh := Plain(part=make(), n=0))
    assert fresh.n == 1


def test_a_handle_is_not_entered_but_can_be_referred_to():
    def change(x):
        x.log.setLevel(x.log.level + 1)
        x.rows.append({"lock": x.lock})

    def make():
        return Plain(log=logging.Logger("job"), lock=threading.Lock(), rows=[])

    _, fresh = replayed(make, change)
    assert fresh.log.level == 0 and fresh.rows[0]["lock"] is fresh.lock


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"rows": [1, 2]}, r"`x.rows` has length 2, where it had 1"),
        ({"rows": {}}, r"`x.rows` is a dict, where it was a list"),
        ({}, r"`x` lacks 'rows'"),
    ],
)
def test_a_delta_that_does_not_fit_changes_nothing(other, message):
    delta = record(Plain(n=0, rows=[1]), lambda x: (setattr(x, "n", 1), x.rows.append(2)))
    fresh = Plain(n=0, **other)
    with pytest.raises(MisfitError, match=message):
        put_back(delta, fresh)
    assert vars(fresh) == {"n": 0, **other}
