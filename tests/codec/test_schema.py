import dataclasses
import datetime as dt
import enum
import json
import re
import socket
from decimal import Decimal
from typing import Annotated, Any, Literal, NamedTuple, NewType, TypedDict
from uuid import UUID

import attrs
import pydantic
import pytest

from flowfn._codec.answers.schema import conform, describe
from flowfn._model.errors import InvalidAnswer, UsageError


class Size(enum.Enum):
    SMALL = "s"
    LARGE = "l"


@dataclasses.dataclass
class Line:
    item: str
    size: Size = Size.SMALL


@dataclasses.dataclass
class Tree:
    children: "list[Tree]" = dataclasses.field(default_factory=list)


class Note(TypedDict, total=False):
    text: str


class Point(NamedTuple):
    x: int
    y: float = 0.0


@attrs.define
class Private:
    _n: int


class Review(pydantic.BaseModel, extra="forbid"):
    score: int = pydantic.Field(ge=1, le=5)
    code: str = pydantic.Field("ab", pattern="^[a-z]+$", max_length=3)
    line: Line | None = None

    @pydantic.field_validator("score")
    @classmethod
    def not_neutral(cls, score):
        if score == 3:
            raise ValueError("pick a side")
        return score


def stored(schema):
    return json.loads(json.dumps(describe(schema)))


@pytest.mark.parametrize(
    ("schema", "answer", "expected"),
    [
        (bool, False, False),
        (None, None, None),
        (Any, {1}, {1}),
        (float, 1, 1.0),
        (float | int, 1, 1),
        (str | None, None, None),
        (NewType("Id", int), 1, 1),
        (Literal["a", 1], 1, 1),
        (Size, "l", Size.LARGE),
        (Size | str, "l", "l"),
        (list, [1, "a"], [1, "a"]),
        (list[float], (1,), [1.0]),
        (set[Size], ["s"], {Size.SMALL}),
        (tuple[int, ...], [1, 2], (1, 2)),
        (tuple[int, str], [1, "a"], (1, "a")),
        (Point, [1], Point(1)),
        (dict[int, Size], {"1": "s", 2: "l"}, {1: Size.SMALL, 2: Size.LARGE}),
        (dt.date, "2026-03-01", dt.date(2026, 3, 1)),
        (dt.datetime, "2026-03-01T00:00:00Z", dt.datetime(2026, 3, 1, tzinfo=dt.timezone.utc)),
        (UUID, str(UUID(int=1)), UUID(int=1)),
        (Decimal, "1.10", Decimal("1.10")),
        (Line, {"item": "a", "size": "l", "unknown": 1}, Line("a", Size.LARGE)),
        (Tree, {"children": [{}]}, Tree([Tree()])),
        (Tree | Line, {"item": "a"}, Line("a")),
        (Note, {"text": "a"}, {"text": "a"}),
        (Private, {"_n": 1}, Private(1)),
        (Review, {"score": 1, "line": {"item": "a"}}, Review(score=1, line=Line("a"))),
        (list[Review], [{"score": 1, "line": Line("a")}], [Review(score=1, line=Line("a"))]),
    ],
)
def test_answers_are_converted(schema, answer, expected):
    for given in (answer, expected):
        assert repr(conform(given, schema)) == repr(expected)
        assert conform(given, stored(schema)) is given


@pytest.mark.parametrize(
    ("schema", "answer", "message"),
    [
        (bool, "no", "answer must be a boolean, not 'no'"),
        (bool, 1, "answer must be a boolean"),
        (int, True, "answer must be an integer"),
        (int, 1.0, "answer must be an integer"),
        (float, True, "answer must be a number"),
        (str, dt.date.min, "answer must be a string"),
        (int | None, "1", "answer must be an integer or None, not '1'"),
        (Literal[1, "a"], True, "answer must be 1 or 'a', not True"),
        (Size, "SMALL", "answer must be 's' or 'l'"),
        (list[str], "ab", "answer must be a list"),
        (list[int], [1, "2"], "answer[1] must be an integer"),
        (set[int], [1, 1], "answer must not hold 1 twice"),
        (tuple[int, int], [1], "answer must have at least 2 items"),
        (dict[str, int], {1: 1}, "a key of answer must be a string"),
        (dict[int, int], {"a": 1}, "a key of answer must be a string that matches"),
        (dict[int, int], {1.5: 1}, "a key of answer must be"),
        (dt.date, "soon", "answer must be a valid date such as 2030-01-31"),
        (Annotated[int, pydantic.Field(gt=0)], 0, "answer must be more than 0"),
        (Line, {}, "answer.item is required"),
        (Line, Line(1), "answer.item must be a string"),
        (Line | None, {"item": 1}, "answer.item must be a string"),
        (Tree, {"children": [{"children": 1}]}, "answer.children[0].children must be a list"),
        (Note, {"text": 1}, "answer.text must be a string"),
        (Review, {"score": "1"}, "answer.score must be an integer"),
        (Review, {"score": 6}, "answer.score must be at most 5"),
        (Review, {"score": 1, "code": "a\n"}, "answer.code must be a string that matches"),
        (Review, {"score": 1, "code": "abcd"}, "answer.code must have at most 3 characters"),
        (Review, {"score": 1, "other": 1}, "answer.other is not allowed"),
        (list[Review], [{"score": 1, "line": {}}], "answer[0].line.item is required"),
        ({"type": "number", "multipleOf": 0.1}, 0.35, "answer must be a multiple of 0.1"),
        ({"minimum": 0}, float("nan"), "answer must be at least 0"),
        ({"oneOf": [{}, {}]}, 1, "answer must fit only one"),
        ({"not": {"const": 1}}, 1, "answer must not be 1"),
        ({"if": {"type": "string"}, "then": {"minLength": 1}}, "", "answer must have at least"),
        ({"contains": {"const": 1}}, [2], "answer must have at least 1 fitting"),
    ],
)
def test_a_type_and_its_stored_schema_refuse_alike(schema, answer, message):
    for form in (schema, stored(schema)):
        with pytest.raises(InvalidAnswer, match="^" + re.escape(message)):
            conform(answer, form)


def test_only_the_type_runs_its_own_checks():
    assert conform({"score": 3}, stored(Review)) == {"score": 3}
    with pytest.raises(InvalidAnswer, match=r"^answer\.score is not valid: .*pick a side"):
        conform({"score": 3}, Review)


def test_an_answer_that_contains_itself():
    tree = {}
    tree["children"] = [tree]
    with pytest.raises(InvalidAnswer, match="contains itself"):
        conform(tree, Tree)


@pytest.mark.parametrize("schema", [bool, list[int], int | None, Size, Line, Tree, Review])
def test_schemas_have_the_shape_that_pydantic_gives(schema):
    assert describe(schema) == pydantic.TypeAdapter(schema).json_schema()


def test_a_dict_is_a_schema_already():
    schema = {"type": "string"}
    assert describe(schema) is schema


@pytest.mark.parametrize(
    "schema", [3, "bool", len, socket.socket, list[socket.socket], {"approved": bool}, [int]]
)
def test_what_cannot_be_a_schema(schema):
    with pytest.raises(UsageError, match="response_schema"):
        describe(schema)


DRAFT_7 = "http://json-schema.org/draft-07/schema#"
INTEGER = {"type": "integer"}


@pytest.mark.parametrize(
    ("schema", "good", "bad", "message"),
    [
        (
            {"allOf": [{"properties": {"a": {}}}], "unevaluatedProperties": False},
            {"a": 1},
            {"a": 1, "b": 2},
            "answer is not valid: .*'b'",
        ),
        ({"prefixItems": [{}], "unevaluatedItems": False}, (1,), (1, 2), "answer is not valid"),
        ({"dependencies": {"a": ["b"]}}, {"a": 1, "b": 2}, {"a": 1}, "answer is not valid: 'b'"),
        ({"dependentRequired": {"a": ["b"]}}, {}, {"a": 1}, "answer.b is required"),
        ({"$ref": "#n", "$defs": {"n": {"$anchor": "n", **INTEGER}}}, 1, "", "answer must be an"),
        ({"$ref": "urn:n", "$defs": {"n": {"$id": "urn:n", **INTEGER}}}, 1, "", "answer must be"),
        (
            {"items": {"$id": "#/items", "$ref": "#/definitions/n"}, "definitions": {"n": INTEGER}},
            [1],
            [""],
            r"answer\[0\] must be an integer",
        ),
        (
            {"items": [INTEGER, {"$ref": "#/items/0"}], "additionalItems": False},
            [1, 2],
            [1, 2, 3],
            r"answer\[2\] is not allowed",
        ),
        (
            {"$schema": DRAFT_7, "type": "array", "items": {"$ref": "#"}},
            ((), [()]),
            [[1]],
            r"answer\[0\]\[0\] must be a list",
        ),
        ({"const": ["s"]}, [Size.SMALL], [Size.LARGE], "answer must be"),
        ({"enum": [["s"]]}, [Size.SMALL], [Size.LARGE], "answer must be"),
        ({"uniqueItems": True}, [Size.SMALL, "l"], [Size.SMALL, "s"], "answer must not hold"),
        ({"minimum": 5, "exclusiveMinimum": True}, 6, 5, "answer must be more than 5"),
        ({"multipleOf": 0.1}, 0.3, float("inf"), "answer must be a multiple"),
        ({"patternProperties": {"^1": INTEGER}}, {1: 1, 2: ""}, {1: ""}, r"answer\[1\] must be an"),
        ({"properties": {"a": False}}, {}, {"a": 1}, "answer.a is not allowed"),
        (
            {"title": "Review", "required": ["verdict"]},
            {"verdict": 1},
            Review(score=1),
            "answer.verdict is required",
        ),
    ],
)
def test_schemas_of_each_draft(schema, good, bad, message):
    assert conform(good, schema) is good
    with pytest.raises(InvalidAnswer, match="^" + message):
        conform(bad, schema)


@pytest.mark.parametrize("schema", [{"type": "text"}, {"$ref": "#/none"}, {"minLength": "1"}])
def test_a_broken_schema_is_not_blamed_on_the_answer(schema):
    with pytest.raises(UsageError, match=r"^response_schema"):
        conform("a", schema)


@pytest.mark.parametrize("form", ["$ref", "$dynamicRef", "$id", "unevaluatedProperties"])
def test_a_remote_reference_is_never_fetched(form):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"
        schema = {
            "$id": {"$id": url, "$schema": url, "$ref": "other.json"},
            "unevaluatedProperties": {"unevaluatedProperties": False, "allOf": [{"$ref": url}]},
        }.get(form, {form: url})
        with pytest.raises(UsageError, match=r"\.json', which is not inside it"):
            conform({"a": 1}, schema)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_recursive_union_does_not_double_its_work_at_each_level():
    def option(name):
        return {"properties": {"op": {"const": name}, "of": {"$ref": "#"}}}

    answer = {"op": "b"}
    for _ in range(40):
        answer = {"op": "b", "of": answer}
    assert conform(answer, {"oneOf": [option("a"), option("b")]}) is answer


@pytest.mark.slow
def test_an_endless_answer_is_refused_wherever_the_stack_runs_out():
    tree = {}
    tree["children"] = [tree]

    def from_depth(depth):
        return from_depth(depth - 1) if depth else conform(tree, Tree)

    for depth in range(20):
        with pytest.raises(InvalidAnswer, match="contains itself"):
            from_depth(depth)


def test_only_an_answer_imports_the_validator(python):
    program = """
import sys
from flowfn import InMemorySaver, entrypoint, interrupt
flow = entrypoint(checkpointer=InMemorySaver())(lambda: interrupt(1, response_schema=bool))
thread = flow.thread(1)
thread.run()
print("jsonschema" in sys.modules, thread.resume(True).value, "jsonschema" in sys.modules)
"""
    assert python("-c", program) == "False True True"
