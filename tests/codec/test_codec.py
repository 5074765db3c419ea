import collections
import dataclasses
import datetime as dt
import enum
import socket
import threading
import zlib
from decimal import Decimal
from uuid import UUID
from zoneinfo import ZoneInfo

import attrs
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flowfn._codec.codec import Codec
from flowfn._codec.serializers import JsonSerializer, PickleSerializer
from flowfn._model.errors import SerializationError, UsageError

PICKLE, JSON = Codec(), Codec(JsonSerializer())

keys = st.one_of(st.none(), st.integers(), st.text(max_size=4), st.just("$flowfn"), st.dates())
values = st.recursive(
    st.one_of(keys, st.floats(), st.binary(max_size=4), st.datetimes(), st.timedeltas()),
    lambda inner: st.one_of(
        st.lists(inner, max_size=3), st.tuples(inner), st.dictionaries(keys, inner, max_size=3)
    ),
    max_leaves=10,
)


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    n: int
    unset: int = dataclasses.field(init=False, compare=False)


@attrs.frozen(cache_hash=True)
class Attrs:
    _n: int


class Model(pydantic.BaseModel, extra="allow"):
    n: int
    _private: int = 1


@dataclasses.dataclass
class OwnState:
    n: int

    def __getstate__(self):
        return {"n": self.n + 1}


class Compressing(PickleSerializer):
    def dumps(self, value):
        return zlib.compress(super().dumps(value))

    def loads(self, data):
        return super().loads(zlib.decompress(data))


def copy(value, codec=PICKLE):
    return codec.load(codec.dump(value))


@settings(derandomize=True, deadline=None, database=None)
@given(values)
@pytest.mark.slow
def test_values_come_back_as_they_were(value):
    assert repr(copy(value)) == repr(copy(value, JSON)) == repr(value)


@pytest.mark.parametrize(
    "value",
    [
        {"$flowfn": ["tuple", [1]]},
        {1, 2},
        frozenset({(1, 2)}),
        bytearray(b"a"),
        "é\ud800\0",
        chr(0xD83D) + chr(0xDE00),
        UUID(int=1),
        Decimal("1.10"),
        dt.time(1, 2, tzinfo=dt.timezone(dt.timedelta(hours=2), "east")),
        dt.datetime(2026, 1, 1, tzinfo=dt.timezone.utc),
        dt.datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin")),
    ],
    ids=ascii,
)
def test_json_keeps_types(value):
    assert repr(copy(value, JSON)) == repr(value)


def test_json_keeps_huge_ints():
    assert copy(-(10**5000), JSON) == -(10**5000)


@pytest.mark.parametrize(
    "value", [Frozen(1), collections.Counter(), enum.IntEnum("E", "a").a, len, ValueError()]
)
def test_json_refuses_what_would_change_type(value):
    with pytest.raises(SerializationError, match=f"^a value of type {type(value).__name__} cannot"):
        JSON.dump({"inner": [value]})


def test_cycles():
    ring = []
    ring.append(ring)
    assert (loaded := copy(ring))[0] is loaded
    with pytest.raises(SerializationError, match="contains itself"):
        JSON.dump(ring)


@pytest.mark.parametrize("record", [Frozen(1), Attrs(1), Model(n=1, more=2)])
def test_records_come_back_equal(record):
    assert copy(record) == record


def test_a_record_keeps_its_own_pickling_and_its_unset_fields():
    assert copy(OwnState(1)).n == 2
    assert not hasattr(copy(Frozen(1)), "unset")
    assert not hasattr(copy(Model.model_construct()), "n")


def test_importable_things_stay_themselves_beside_a_lambda():
    n = 2
    add, record, function = copy([lambda x: Frozen(x + n), Frozen(1), copy])
    assert (add(1), record, function) == (Frozen(3), Frozen(1), copy)


def test_loading_leaves_a_local_class_untouched():
    calls = []

    class Local:
        def note(self):
            calls.append(1)

    loaded = copy(Local())
    loaded.note()
    assert (type(loaded), calls) == (Local, [1])


def test_a_refusal_names_the_inner_type():
    with (
        socket.socket() as link,
        pytest.raises(SerializationError, match=r"^a value of type socket"),
    ):
        PICKLE.dump({"a": [Frozen(1), lambda: 1, link]})
    with pytest.raises(SerializationError, match=r"^a value of type lock cannot be stored"):
        PICKLE.dump(threading.Lock())
    with open(__file__) as file, pytest.raises(SerializationError, match="open file"):
        PICKLE.dump(file)


def test_too_deep_a_value_is_refused():
    value = []
    for _ in range(200_000):  # Python 3.14 pickles as deep as the thread's stack allows.
        value = [value]
    for codec in (PICKLE, JSON):
        with pytest.raises(SerializationError, match="nested too deeply"):
            codec.dump(value)


def test_size():
    assert len(PICKLE.dump(1)) <= 10
    with pytest.raises(SerializationError, match=r"limit of 100;.*max_value_bytes="):
        Codec(max_bytes=100).dump("x" * 200)


@pytest.mark.parametrize("codec", [PICKLE, JSON, Codec(secret="s")])
def test_any_damage_is_detected(codec):
    data = codec.dump({"a": 1})
    cut = [data[:size] for size in range(len(data))]
    flipped = [
        data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :]
        for at in range(len(data))
        for bit in range(8)
    ]
    for damaged in [*cut, *flipped, data + b"\0"]:
        with pytest.raises(SerializationError, match=r"^the stored value"):
            codec.load(damaged)


def test_signatures():
    signed = Codec(secret="s")
    data = signed.dump(1, b"here")
    assert Codec(secret=b"s").load(memoryview(data), b"here") == 1
    for codec, stored, place, reason in [
        (signed, data, b"there", "does not match its signature"),
        (Codec(secret="other"), data, b"here", "does not match its signature"),
        (PICKLE, data, b"here", "is signed, but no secret="),
        (signed, PICKLE.dump(1), b"", "is not signed"),
    ]:
        with pytest.raises(SerializationError, match=reason):
            codec.load(stored, place)


def test_only_json_is_read_by_another_serializer():
    custom = Codec(Compressing())
    assert copy(Frozen(1), custom) == Frozen(1)
    assert PICKLE.load(JSON.dump((1,))) == custom.load(JSON.dump((1,))) == (1,)
    with pytest.raises(SerializationError, match=r"by PickleSerializer.*uses JsonSerializer"):
        JSON.load(PICKLE.dump(1))
    with pytest.raises(SerializationError, match="by a custom serializer"):
        PICKLE.load(custom.dump(1))


@pytest.mark.parametrize(
    "options", [{"serializer": JsonSerializer}, {"serializer": "json"}, {"secret": ""}]
)
def test_bad_options(options):
    with pytest.raises(UsageError, match=f"{next(iter(options))}="):
        Codec(**options)


def test_a_local_model_is_stored_without_the_locals_beside_it():
    password, lock = "hunter2-" + "secret", threading.Lock()

    class Reply(pydantic.BaseModel):
        count: int

    with lock:
        stored = PICKLE.dump(Reply(count=1))
    assert password.encode() not in stored
    assert PICKLE.load(stored) == Reply(count=1)
    assert "password" in Reply.__pydantic_parent_namespace__
