import collections
import dataclasses
import datetime as dt
import enum

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flowfn._codec.preview import preview, preview_error


@dataclasses.dataclass
class Login:
    user: str
    password: str = dataclasses.field(repr=False)


class Unprintable(Exception):
    def __repr__(self):
        raise AssertionError

    __str__ = __repr__


@pytest.mark.parametrize(
    "value", [None, 1.5, "é", b"a", (1,), [], set(), {"a": [1, {2}]}, dt.date(2026, 3, 1)]
)
def test_small_data_reads_as_its_repr(value):
    assert preview(value) == repr(value)


def test_other_values():
    assert preview(Login("ann", "secret")) == "Login(user='ann')"
    assert preview(collections.namedtuple("Point", "x")(1)) == "Point(x=1)"
    assert preview(enum.Enum("Colour", "RED").RED) == "Colour.RED"
    assert preview(np.zeros((2, 3))) == "<ndarray of shape (2, 3)>"
    assert preview([object(), Unprintable()]) == "[<object>, Unprintable('')]"


def test_huge_and_cyclic_values_are_cut_short():
    cycle = {}
    cycle["self"] = [cycle]
    for value in ("x" * 10**6, [[0] * 10**5] * 10**5, cycle):
        assert (len(preview(value)), preview(value)[-3:]) == (120, "...")
    assert preview(10**5000) == "<int of 16610 bits>"


@settings(derandomize=True, deadline=None, database=None)
@given(st.text(st.sampled_from("a\0\ud800\né")), st.integers(0, 30))
def test_previews_fit_any_database(text, limit):
    assert len(preview([text], limit)) <= limit
    assert b"\0" not in (preview(text, limit) + preview_error(ValueError(text))).encode()


def test_errors():
    assert preview_error(ValueError("text")) == "ValueError: text"
    assert preview_error(Unprintable()) == "Unprintable"
    assert len(preview_error(ValueError("x" * 10_000))) == 500
