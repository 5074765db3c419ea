"""A data frame's text is read quickly, and still counts by every cell."""

import enum

import pandas as pd
import pytest

from flowfn._codec.identity.pins import Pins
from flowfn._codec.identity.views import columns
from flowfn._codec.identity.walk import StrictWalk

MANY = [f"name {number}" for number in range(5000)]
DTYPES = [object, "string"]


class Letter(str, enum.Enum):
    A = "a"


def frame(texts, dtype):
    return pd.DataFrame({"n": range(len(texts)), "name": pd.Series(texts, dtype=dtype)})


def encoded(value):
    return StrictWalk(Pins()).encode(value)


def test_texts_are_told_apart_and_their_dtype_does_not_count():
    texts = [
        *([], [""], ["", ""], ["a"], ["a", None], [None, "a"], ["a", "None"], ["a", ""]),
        *(["ab", "c"], ["a", "bc"], ["a\0", "b"], ["a", "\0b"], ["é"], ["a" * 5000]),
        *(MANY, MANY[::-1], [*MANY[:-1], "other"], [*MANY[:-1], None]),
    ]
    old, new = ([encoded(frame(each, dtype)) for each in texts] for dtype in DTYPES)
    assert old == new
    assert len(set(old)) == len(texts)


def test_cells_that_only_look_like_text_are_told_apart():
    cells = ["a", Letter.A, b"a", ["a"], "\ud800"]
    assert len({encoded(frame(["b", cell], object)) for cell in cells}) == len(cells)


def test_a_frame_counts_as_it_would_column_by_column():
    days = pd.to_datetime(["2026-03-01", None])
    kinds = {
        "day": days,
        "zoned": days.tz_localize("UTC"),
        "age": days - days[0],
        "month": days.to_period("M"),
        "bin": pd.cut([1, 2], 2),
        "count": pd.array([1, None]),
        "text": ["a", "b"],
        "mixed": [1, "b"],
        "sparse": pd.arrays.SparseArray([0, 1.0]),
    }
    value, walk = pd.DataFrame(kinds), StrictWalk(Pins())
    series = [walk._columns.values(column) for _, column in value.items()]
    arrays = [walk._columns.values(column) for column in value._iter_column_arrays()]
    assert encoded(series) == encoded(arrays)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "change",
    [
        lambda value: value.iloc.__setitem__((4500, 1), "other"),
        lambda value: value.iloc.__setitem__((4500, 1), None),
        lambda value: value.iloc.__setitem__((4500, 0), -1),
        lambda value: value.__setitem__("name", value["name"].array[::-1]),
        lambda value: setattr(value, "columns", ["m", "name"]),
        lambda value: setattr(value, "index", pd.RangeIndex(1, 5001)),
    ],
)
def test_a_second_walk_sees_a_change(change, dtype):
    value, walk = frame(MANY, dtype), StrictWalk(Pins())
    before = walk.encode(value)
    assert walk.again().encode(value) == before
    change(value)
    assert walk.again().encode(value) == encoded(value) != before


def test_a_new_text_cannot_take_the_address_of_an_old_one():
    value, walk = frame([str(len(MANY))], object), StrictWalk(Pins())
    before = walk.encode(value)
    for number in range(20):
        value.iloc[0, 1] = ""
        value.iloc[0, 1] = str(2000 + number)
        assert walk.again().encode(value) == encoded(value) != before


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_second_walk_does_not_read_the_text_again(dtype, monkeypatch):
    value, walk = frame(MANY, dtype), StrictWalk(Pins())
    before = walk.encode(value)
    monkeypatch.delattr(columns, "_packed_texts")
    assert walk.again().encode(value) == before
