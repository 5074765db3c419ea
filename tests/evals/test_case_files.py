"""Cases from lists and from files, as people save them."""

import itertools
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from typing import Literal, TypedDict

import pytest

from flowfn import entrypoint
from flowfn._model.errors import UsageError
from flowfn.agents import ScriptedModel, create_agent
from flowfn.evals import Case, _cases
from flowfn.evals._cases import to_cases
from flowfn.evals._results import ABSENT
from flowfn.graph import START, MessagesState, StateGraph


@entrypoint
def refund(order_id: str, amount: float, bought: date, rush: bool = False) -> bool: ...


@entrypoint
def untyped(code, count): ...


@dataclass
class Order:
    item: str
    qty: int = 1


@entrypoint
def ship(order: Order) -> Order: ...


@pytest.fixture
def read(tmp_path):
    def read(text, flow=refund, name="cases.csv"):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return to_cases(tmp_path / name, flow)

    return read


HEAD = "order_id,amount,bought,rush,expected\n"
CLEAN = HEAD + "007,1234.5,2030-01-31,true,yes\n12,8,2030-02-03,,no\n"
CASES = [
    Case(
        {"order_id": "007", "amount": 1234.5, "bought": date(2030, 1, 31), "rush": True}, True, "1"
    ),
    Case({"order_id": "12", "amount": 8.0, "bought": date(2030, 2, 3)}, False, "2"),
]
SAVED = {
    "clean": CLEAN,
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", " , "),
    "headers": CLEAN.replace(HEAD, "Order ID, AMOUNT ,Bought,Rush,Expected Output\n"),
    "empty rows": "\n" + CLEAN.replace("\n", "\n,,,,\n\n"),
    "title": "Refunds, spring\nExpected\n\n" + CLEAN,
    "sep": "sep=|\n" + CLEAN.replace(",", "|"),
    "German": CLEAN.replace(",", ";")
    .replace("1234.5", "1.234,50")
    .replace("2030-01-31", "31.01.2030"),
    "American": HEAD + '="007","1,234.50",1/31/2030,TRUE,Y\n12,8,2/3/2030 12:00 AM,,N\n',
    "British": HEAD + "007,1234.5,31/01/2030,1,1\n12,8,03/02/2030,,0\n",
    "months": HEAD + '007,1234.5,"January 31st, 2030",on,yes\n12,8,3-Feb-2030,,no\n',
    "data frame": "".join(map("{},{}".format, ("", 0, 1), CLEAN.splitlines(keepends=True))),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_file_gives_the_same_cases_however_it_was_saved(read, way):
    assert repr(read(SAVED[way])) == repr(CASES)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            HEAD + '"a\nb",1,2030-01-31,,\n\nc,much,2030-01-31,,',
            "line 5: `amount` must be a number",
        ),
        (HEAD + "a,1,01/02/2030,,", "line 2: .* may be 2030-02-01 or 2030-01-02"),
        (HEAD + "a,1,31/01/2030,,\na,1,01/31/2030,,", "line 3: .* like those above"),
        (HEAD + "a,1,01/31/30,,", "line 2: `bought` must be a date"),
        (HEAD + 'a,"1,234",2030-01-31,,', "line 2: .* may be 1234.0 or 1.234"),
        ("order_id;amount;bought\na;1.234;2030-01-31", "line 2: .* may be 1.234 or 1234.0"),
        (HEAD + "a,nan,2030-01-31,,", "line 2: `amount` must be a number"),
        (HEAD + "a,,2030-01-31,,", "line 2: `amount` is empty"),
        (HEAD + "a,1,5,2030-01-31,,no", "line 2: The header has 5 cells, and this row has 6"),
        (HEAD + "a,1", "line 2: .* this row has 2"),
        (CLEAN + '"a,1,2030-01-31,,\nb', "line 4: The row is not valid CSV"),
        (CLEAN.replace("amount", "price"), "line 1: The flow takes `amount`"),
        (CLEAN.replace("rush", "rusch"), "line 1: 'rusch' .* much like `rush`"),
        (CLEAN.replace("rush", "Amount"), "line 1: .* both stand for `amount`"),
        (CLEAN.replace("rush", ""), "line 2: Column 4 has a value, but no name"),
        ("id,order_id,amount,bought\n" + "x,a,1,2030-01-31\n" * 2, "line 3: The id 'x' .* line 2"),
        ((CLEAN + "café").encode("cp1252"), "line 4: The text is not UTF-8"),
        (CLEAN.encode("utf-16"), "line 1: The text is not UTF-8"),
        (CLEAN.encode("utf-16-le"), "line 1: The text is not UTF-8"),
        (HEAD, "has no cases"),
        ("", "no header"),
    ],
)
def test_a_bad_or_ambiguous_row_is_named_by_its_line(read, text, message):
    with pytest.raises(UsageError, match=message):
        read(text)


def test_with_no_annotations_a_column_is_read_one_way(read):
    found = read("id,code,count,expected,by\n01,007,2,0.5,Ann\n02,123,3.5,,", untyped)
    assert found == [
        Case({"code": "007", "count": 2}, 0.5, "01", {"by": "Ann"}),
        Case({"code": "123", "count": 3.5}, ABSENT, "02"),
    ]


def test_cells_become_what_the_annotations_name(read):
    @entrypoint
    def flow(a: Decimal, b: list[int], c: Literal["Low", "High"], d: datetime, e: int | None): ...

    (case,) = read("a;b;c;d;e\n0,10;[1, 2];high;31.1.2030 9:05 pm;", flow)
    wanted = Decimal("0.10"), [1, 2], "High", datetime(2030, 1, 31, 21, 5), None
    assert tuple(case.inputs.values()) == wanted


def test_columns_may_be_the_fields_of_the_one_argument(read):
    assert read("Item,QTY\n007,2\nink,", ship)[0].inputs == Order("007", 2)
    assert read('inputs\n"{""item"": ""ink""}"', ship)[0].inputs == Order("ink")

    class State(TypedDict):
        code: str
        size: int

    graph = StateGraph(State).add_node("n", lambda state: {}).add_edge(START, "n").compile()
    assert read("Code,Size\n12,3", graph)[0].inputs == {"code": "12", "size": 3}


def test_whole_numbers_lose_no_digits(read):
    assert read('item,qty\na,"1,200"\nb,2.0', ship)[0].inputs.qty == 1200
    for cell, message in [("1.000", "may be 1 or 1000"), ("1.23E+15", "whole"), ("2.5", "whole")]:
        with pytest.raises(UsageError, match=f"line 2: .*{message}"):
            read(f"item\tqty\na\t{cell}", ship)


def test_a_cell_may_hold_a_document(read):
    assert read(f"item\n{'x' * 200_000}", ship)[0].inputs.item == "x" * 200_000


def test_json_lines(read):
    text = '\ufeff{"inputs": {"item": "a\u2028"}, "expected": {"item": "b"}}'
    text += '\r\n\n{"item": "c", "id": 7}'
    assert read(text, ship, "c.jsonl") == [
        Case(Order("a\u2028"), Order("b"), "1"),
        Case(Order("c"), id="7"),
    ]
    for bad, message in [
        ('{"item": ', "not valid JSON"),
        ('{"item": "a", "qty": NaN}', "NaN is not a number"),
        ("[1]", "is no case"),
        ('{"item": "a", "qty": "many"}', "qty must be"),
    ]:
        with pytest.raises(UsageError, match=f"line 4: .*{message}"):
            read(f"{text}\n{bad}", ship, "c.jsonl")


def test_a_list_holds_cases_and_dicts():
    inputs = {"code": "a", "count": 1}
    found = to_cases([Case(inputs), {"inputs": inputs}, {**inputs, "expected": None}], untyped)
    assert found == [Case(inputs, id="1"), Case(inputs, id="2"), Case(inputs, None, "3")]
    with pytest.raises(UsageError, match=r"Case 2: .*count"):
        to_cases([Case(inputs), Case({"code": "a"})], untyped)


def test_too_much_is_refused_before_it_is_read(read, monkeypatch):
    monkeypatch.setattr(_cases, "MOST_CASES", 1)
    with pytest.raises(UsageError, match="more than 1 cases"):
        to_cases(itertools.repeat(Case(1)), ship)
    with pytest.raises(UsageError, match="line 3: There are more than 1 cases"):
        read(CLEAN)
    monkeypatch.setattr(_cases, "MOST_BYTES", 10)
    with pytest.raises(UsageError, match="is larger than"):
        read(CLEAN)


def test_what_is_said_in_a_conversation_stays_text(read):
    graph = StateGraph(MessagesState).add_node("n", lambda state: {}).add_edge(START, "n").compile()
    for flow in graph, create_agent(ScriptedModel([])):
        assert read("messages,expected\n2030,4.50", flow) == [
            Case({"messages": "2030"}, "4.50", "1")
        ]
        assert read('messages,expected\n["a"],[4]', flow) == [Case({"messages": ["a"]}, [4], "1")]
