import datetime as dt
import enum
import json
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import PurePosixPath

import pydantic
import pytest

from flowfn._codec.views import CUT, View, view


class Size(enum.Enum):
    SMALL = "s"


@dataclass
class Order:
    total: Decimal
    size: Size


class Login(pydantic.BaseModel):
    user: str
    password: pydantic.SecretStr


@dataclass
class Client:
    key: str = field(repr=False)


class Loud(list):
    def __iter__(self):
        raise AssertionError

    __repr__ = __iter__


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        (Order(Decimal("1.10"), Size.SMALL), {"total": "1.10", "size": "s"}),
        ((dt.date(2030, 1, 2), PurePosixPath("/a"), {2, 1}), ["2030-01-02", "/a", [1, 2]]),
        ({1: "a", "1": "b", (1, 2): None}, {"1": "a", "1 (2)": "b", "[1, 2]": None}),
        ([float("nan"), True, "\ud800\0é"], ["nan", True, "\\ud800\0é"]),
        (Loud([1]), [1]),
    ],
)
def test_a_whole_view_is_json_that_can_be_stored(value, shown):
    assert View.loads(view(value).dumps().encode().decode()) == View(shown, True)


def test_what_is_left_out_is_marked_and_owned_up_to():
    circle = [1]
    circle.append(circle)
    rows = iter([1])
    assert view(circle) == ([1, CUT], False)
    assert view(rows) == ("<list_iterator>", False)
    assert list(rows) == [1]
    assert view(Client("k")) == ({"key": "<hidden>"}, False)
    assert view(Login(user="u", password="p")) == ({"user": "u", "password": "<SecretStr>"}, False)


@pytest.mark.parametrize(
    "value", ["x" * 10**6, [[[0] * 999] * 999] * 999, dict.fromkeys(range(9999))], ids=type
)
def test_a_view_is_bounded(value):
    shown = view(value, 1000)
    assert not shown.is_whole
    assert CUT in shown.dumps()
    assert len(json.dumps(shown.value)) < 2000


@pytest.mark.parametrize("limit", range(0, 120, 7))
def test_many_small_entries_keep_to_the_limit(limit):
    value = {f"key {number}": [None, "text", {}, []][number % 4] for number in range(100)}
    shown = view(value, limit)
    assert not shown.is_whole
    assert len(shown.dumps()) < limit + 40
    assert view(value) == View(value)


@dataclass
class Line:
    text: str


def test_a_list_of_records_that_cannot_fit_leaves_room_for_what_follows():
    shown = view({"lines": [Line("x" * 100)] * 1000, "total": 7}, 64_000)
    *lines, last = shown.value["lines"]
    assert (lines[0], last, shown.value["total"]) == ({"text": "x" * 100}, CUT, 7)
    assert 50 < len(lines) < 100
    assert not shown.is_whole


def test_a_list_of_records_that_fits_is_whole_however_it_begins():
    lines = [Line("x" * 1000)] * 50 + [Line("")] * 800
    assert view(lines, 64_000) == View([{"text": line.text} for line in lines])
