"""Values as people type them."""

import datetime as dt
import enum
from decimal import Decimal
from pathlib import Path
from typing import Literal

import pytest

from flowfn._cli.options import Refusal
from flowfn._cli.values import read_arguments, read_value


class Size(enum.Enum):
    SMALL = "small"


@pytest.mark.parametrize(
    ("typed", "schema", "value"),
    [
        ("no", None, False),
        ("N", None, False),
        (" Yes ", None, True),
        ("42", None, 42),
        ("007", None, "007"),
        ("NaN", None, "NaN"),
        ("1e999", None, "1e999"),
        ("null", None, None),
        ('"no"', None, "no"),
        ('{"a": [1]}', None, {"a": [1]}),
        ("{'a': True}", None, {"a": True}),
        ("@@ada", None, "@ada"),
        ("", None, ""),
        ("no", bool, False),
        ("no", str, "no"),
        ("no", bool | str, False),
        ("No", Literal["yes", "no"], "no"),
        ("42", str, "42"),
        ("[urgent] call", str, "[urgent] call"),
        ("007", int, 7),
        ("3", float, 3.0),
        ("1.10", Decimal, Decimal("1.10")),
        ("Small", Size, Size.SMALL),
        ("2026-03-01", dt.date, dt.date(2026, 3, 1)),
        ("no", {"type": "boolean"}, False),
    ],
)
def test_readings(typed, schema, value):
    assert repr(read_value(typed, schema)) == repr(value)


@pytest.mark.parametrize(
    ("typed", "schema", "message"),
    [
        ("maybe", bool, "must be a boolean"),
        ("yes", int, "must be an integer"),
        ("1,000", int, "must be an integer"),
        ("{ok: true}", None, "begins like JSON"),
        ("{ok: true}", {}, "begins like JSON"),
        pytest.param("[" * 100_000, None, "begins like JSON", id="deep"),
        ("@missing.json", None, "cannot be read"),
    ],
)
def test_refusals(typed, schema, message):
    with pytest.raises(Refusal, match=message):
        read_value(typed, schema)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize(
    ("text", "value"), [("no", False), ('{"a":\r\n"é"}', {"a": "é"}), ("a\r\né", "a\né")]
)
def test_files(encoding, text, value):
    Path("value").write_bytes(f"{text}\r\n".encode(encoding))
    assert read_value("@value") == value


@pytest.mark.parametrize(
    ("data", "message"),
    [("café".encode("cp1252"), "Save it as UTF-8"), (b"\n", "empty"), (b"// a\n{}", "line 1")],
)
def test_files_that_are_refused(data, message):
    Path("value.json").write_bytes(data)
    with pytest.raises(Refusal, match=message):
        read_value("@value.json")


def flow(code: "str", *more: int, dry_run: bool = True, later: "Unknown" = 0): ...  # noqa: F821


def test_arguments_follow_annotations():
    typed = ["42", "07", "dry-run=no", "8", "later=1"]
    assert read_arguments(flow, 0, typed) == (("42", 7, 8), {"dry_run": False, "later": 1})
    assert read_arguments(flow, 0, ["code=a=b"]) == ((), {"code": "a=b"})
    for typed, message in [(["cdoe=1"], "no parameter `cdoe`"), (["a", "b"], "`more` must be")]:
        with pytest.raises(Refusal, match=message):
            read_arguments(flow, 0, typed)


def test_a_stray_word_does_not_become_an_injected_argument():
    def chat(message, previous=None): ...

    with pytest.raises(Refusal, match="no parameter left for 'there'"):
        read_arguments(chat, 0, ["hello", "there"])


def remind(after: dt.timedelta, every: dt.timedelta | None = None, slack: float | dt.timedelta = 0):
    pass


def test_a_timedelta_is_typed_with_its_unit():
    days, minutes = dt.timedelta(days=2), dt.timedelta(minutes=90)
    assert read_arguments(remind, 0, ["2d", "1.5 hours", "90m"])[0] == (days, minutes, minutes)
    assert read_arguments(remind, 0, ["2d", "null", "30"])[0] == (days, None, 30.0)
    for typed in (["30"], ["soon"], ["999999999w"], ["2d", "every=30"]):
        with pytest.raises(Refusal, match="must be a duration such as 90s"):
            read_arguments(remind, 0, typed)
