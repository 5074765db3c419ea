import dataclasses
import functools
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flowfn._codec.calls import Binder, Rules
from flowfn._codec.format1.arguments import Format1Reader
from flowfn._model.errors import UsageError


def upload(day, n=1, *, tags=("a",), client=None):
    pass


def anything(first, /, *rest, **options):
    pass


def mixed(a, /, b, c=3, *, d, e=5):
    pass


class Client:
    def __init__(self, name="a"):
        self.name = name
        self.calls = []

    def get(self, path):
        pass

    def __call__(self, path):
        pass


@dataclasses.dataclass
class Service:
    calls: int = 0

    def get(self, path):
        pass


def call(fn, /, *args, **kwargs):
    return Binder(fn).call(args, kwargs)


def test_how_an_argument_is_passed_does_not_count():
    same = [
        call(upload, "mon"),
        call(upload, day="mon"),
        call(upload, "mon", 1, tags=tuple("a")),
        call(lambda day: None, "mon"),
        call(functools.partial(upload, "mon")),
        call(functools.partial(upload, n=2), "mon", n=1),
    ]
    assert len({(each.digest, each.hints) for each in same}) == 1


def test_different_calls_differ():
    calls = [
        call(upload, "mon"),
        call(upload, "mon", True),
        call(upload, "mon", 1.0),
        call(upload, 2, "mon"),
        call(upload, "mon", 2),
        call(anything, 1),
        call(anything, 1, 2),
        call(anything, 1, rest=(2,)),
        call(anything, 1, first=2),
        call(anything, 2, first=1),
        call(anything, 2, first=2),
        call(max, 1, 2),
        call(max, 1, 3),
    ]
    assert len({each.digest for each in calls}) == len(calls)


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from([upload, anything, mixed]),
    st.lists(st.none(), max_size=4).map(tuple),
    st.dictionaries(st.sampled_from(["a", "b", "d", "day", "first"]), st.none()),
)
def test_arguments_fit_as_they_do_in_python(fn, args, kwargs):
    def outcome(attempt):
        try:
            attempt()
        except TypeError as error:
            return str(error)

    expected = outcome(lambda: fn(*args, **kwargs))
    assert outcome(lambda: Binder(fn).call(args, kwargs)) == expected


def test_a_decorator_may_supply_arguments():
    def with_connection(fn):
        return functools.wraps(fn)(lambda *args: fn("connection", *args))

    class Store:
        @with_connection
        def save(connection, self, row):
            pass

    query = with_connection(lambda connection, sql: None)
    assert call(query, "a").digest != call(query, "b").digest
    assert call(Store().save, 1).digest != call(Store().save, 2).digest


def test_hints_are_empty_only_if_nothing_counts():
    assert call(lambda n=1: None, 1).hints == b""
    assert Binder(upload, ignore=["day"]).call(("mon",), {}).hints == b""
    assert len(call(upload, None, 2).hints) == 6


def test_differing_names_the_parameters():
    stored = call(upload, "mon", 2).hints
    assert call(upload, "mon", 2).differing(stored) == []
    assert call(upload, "tue", 2).differing(stored) == ["day"]
    assert call(upload, "mon").differing(stored) == ["n"]
    assert call(upload, "mon", 3, tags=[]).differing(stored) == ["n", "tags"]
    assert call(anything, 1, 2).differing(call(anything, 1, 3).hints) == ["rest"]


def test_ignore():
    binder = Binder(upload, ignore=["client"])
    ignored = binder.call(("mon",), {"client": Client()})
    assert (ignored.digest, ignored.preview()) == (call(upload, "mon").digest, "day='mon'")
    for names in (["rest", "options"], ["rest", "extra"]):
        assert Binder(anything, ignore=names).call((1, 2), {"extra": 3}).preview() == "first=1"
    assert Binder(Client().get, ignore=["self", "path"]).call(("/",), {}).hints == b""
    with pytest.raises(UsageError, match=r"'clint'.*day, n, tags, client"):
        Binder(upload, ignore=["clint"])


def test_key_replaces_the_arguments():
    binder = Binder(upload, key=lambda day, n=1: day)
    first = binder.call(("mon", 2), {})
    assert first.digest == binder.call(("mon",), {}).digest != binder.call(("tue",), {}).digest
    assert first.preview() == "day='mon', n=2"
    assert binder.call(("tue",), {}).differing(first.hints) == ["key"]


def test_self_counts_and_is_not_shown():
    assert call(Client("a").get, "/").digest == call(Client.get, Client("a"), "/").digest
    assert call(Client("a").get, "/").digest != call(Client("b").get, "/").digest
    assert call(Client("a"), "/").digest != call(Client("b"), "/").digest
    assert call(Client().get, "/").preview() == "path='/'"


def test_a_mutable_self_is_no_data_even_if_it_is_a_dataclass():
    asked = []
    rules = Rules()
    rules.reader = lambda caller: Format1Reader(lambda *it: asked.append(it[1]) or b"")
    made = Binder(Service.get).call((Service(), "/"), {}, rules)
    assert (asked, made.watches) == (["Service"], False)


def test_preview():
    assert call(upload, "2026-03-01", 3).preview() == "day='2026-03-01', n=3"
    assert call(anything, 1, 2, 3, x=[4]).preview() == "first=1, 2, 3, x=[4]"
    long = call(upload, "x" * 10_000, 3).preview()
    assert long.endswith("..., n=3")
    assert len(call(anything, *range(1000)).preview()) <= 120


def test_only_mutable_data_is_watched():
    for value in ([], ({},), Service(), bytearray()):
        assert call(upload, value).watches
    for value in (1, ("a",), Client(), threading.Lock(), functools.partial(max, [])):
        assert not call(upload, value).watches


def test_a_change_in_place_is_reported_unless_returned():
    rows = [{"n": 1}]
    made = call(upload, rows, tags=["b"])
    assert made.changed(None) == []
    rows[0]["n"] = 2
    assert made.changed(None) == made.changed(list(rows)) == ["day"]
    for result in (rows, (1, rows), {"rows": rows}, Service(rows)):
        assert made.changed(result) == []


@pytest.mark.parametrize(
    ("value", "change"),
    [
        ([1], lambda value: value.__setitem__(0, True)),
        ([b"a"], lambda value: value.__setitem__(0, bytearray(b"a"))),
        ([1], lambda value: value.append(threading.Lock())),
        ({"a": 1}, lambda value: value.update(b=value.pop("a"))),
        ([{1}], lambda value: value[0].add(2)),
        (bytearray(100_000), lambda value: value.__setitem__(-1, 1)),
        ([Service()], lambda value: setattr(value[0], "calls", 1)),
        (np.array([2, 1]), np.ndarray.sort),
        (np.zeros(100_000), lambda value: value.put(50_000, 1)),
        (np.zeros(4), lambda value: value.resize((2, 2), refcheck=False)),
        (np.zeros(4)[::2], lambda value: value.fill(1)),
        (np.zeros((200, 200), order="F"), lambda value: value.put(7, 1)),
        (np.array([[], None], object), lambda value: value[0].append(1)),
        ([np.zeros(1, "i8")], lambda value: value.append(value.pop().view("f8"))),
    ],
)
def test_each_kind_of_change_is_seen(value, change):
    made = call(upload, value)
    assert made.changed(None) == []
    change(value)
    assert made.changed(None) == ["day"]


def test_another_order_or_an_equal_copy_is_not_a_change():
    shared = [1]
    value = {"a": shared, "b": shared}
    made = call(upload, value)
    value["a"] = list(value.pop("a"))
    assert made.changed(None) == []


def test_a_change_among_extra_arguments():
    rows = []
    made = call(anything, 1, rows, 2)
    rows.append(1)
    assert (made.changed(None), made.changed(rows)) == (["rest"], [])


def test_drift_in_what_is_not_data_is_not_a_change():
    client, log = Client(), []
    made = call(upload, {"client": client, "get": client.get, "note": lambda: log})
    client.calls.append(1)
    log.append(1)
    assert made.watches
    assert made.changed(None) == []
