import datetime as dt
import html
import pickle
import re
from dataclasses import dataclass
from decimal import Decimal
from types import SimpleNamespace
from typing import Literal

import pydantic
import pytest

from flowfn import InvalidAnswer, SqliteSaver, entrypoint, interrupt
from flowfn.agents import ScriptedModel, create_agent
from flowfn.agents.middleware import HumanInTheLoopMiddleware
from flowfn.testing import FakeClock
from flowfn.ui import _typed

PAGE = "/inbox/question?thread=t"


class Address(pydantic.BaseModel):
    city: str
    floor: int = 0


class Refund(pydantic.BaseModel):
    amount: Decimal = pydantic.Field(le=5000)
    method: Literal["card", "voucher"] = "card"
    on: dt.date | None = None
    address: Address | None = None
    tags: list[str] = []
    notify: bool = True

    @pydantic.field_validator("amount")
    @classmethod
    def is_lucky(cls, amount):
        if amount == 13:
            raise ValueError("13 is unlucky")
        return amount


class Tree(pydantic.BaseModel):
    name: str
    below: list["Tree"] = []


def asking(checkpointer, value="Refund?", thread="t", labels=None, **options):
    @entrypoint(checkpointer=checkpointer, name="refund")
    def refund(order):
        return interrupt(value, **options)

    opened = refund.thread(thread, labels=labels)
    opened.run("A-17")
    return opened


def text_of(response):
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", response.text)).split())


def form_on(client, page=PAGE):
    """Open a question, and give a function that sends its form."""
    source = client.get(page).text
    action = html.unescape(re.search('method="post" action="([^"]*)"', source)[1])
    version = re.search('name="version" value="([^"]*)"', source)[1]
    return lambda fields: client.submit(action, {"version": version, **fields})


def error_at(response, name):
    found = re.search(rf'id="{re.escape(name)}-notes">\s*<p class="error">([^<]*)', response.text)
    return html.unescape(found[1])


def test_a_question_is_listed_whole_and_answered_by_name(saver, connect):
    value = {"question": "Pay <b>Bo</b>?", "note": "x" * 5000 + "END\u202e"}
    thread = asking(saver, value, labels={"team": "eu"}, response_schema=bool, timeout=7200)
    client = connect(saver)
    listed = text_of(client.get("/"))
    assert all(part in listed for part in ("Pay <b>Bo</b>?", "team eu", "Due in 2 hours"))
    assert "xEND\\u202e" in text_of(client.get(PAGE))
    after = text_of(form_on(client)({"a": "1"}))
    assert "ada answered this" in after
    assert "No worker is running for refund" in after
    assert thread.resume().value is False
    assert "Nothing is waiting" in text_of(client.get("/"))


def test_the_inbox_is_paged_and_filtered_and_shows_only_what_one_may_see(db, connect):
    for n in range(28):
        asking(db, f"Q{n}?", f"t{n}", {"team": "eu" if n % 2 else "us"}, timeout=9000 - n * 60)

    def listed(client, query):
        return [int(n) for n in re.findall(r"Q(\d+)\?", client.get(f"/inbox?{query}").text)]

    client = connect(db)
    assert listed(client, "") == list(range(27, 2, -1))
    assert listed(client, "page=2") == listed(client, "page=99") == [2, 1, 0]
    assert listed(client, "label=team=us&q=T2&flow=refund") == [26, 24, 22, 20, 2]
    assert listed(client, "flow=other") == []
    reader = connect(
        db, lambda _, action, thread: action == "view" and thread in (None, "t3") and "bo"
    )
    assert listed(reader, "") == [3]
    assert "refund (1)" in text_of(reader.get("/"))
    assert reader.get("/inbox/question?thread=t4").status_code == 403
    assert "someone else has to answer" in text_of(reader.get("/inbox/question?thread=t3"))
    assert reader.submit("/inbox/question?thread=t3", {"a": "0"}).status_code == 403


def test_each_fault_is_at_its_field_and_what_was_typed_stays(db, client):
    thread = asking(db, response_schema=Refund)
    send = form_on(client)
    fields = {"a.0": "1,200", "a.2": "3/4/2030", "a.3": "on", "a.3.0": "Oslo", "a.3.1": "2.5"}
    wrong = send(fields)
    assert wrong.status_code == 422
    assert "can mean 1200 or 1.2" in error_at(wrong, "a.0")
    assert "3 April 2030 or 4 March 2030" in error_at(wrong, "a.2")
    assert "whole number" in error_at(wrong, "a.3.1")
    assert 'value="3/4/2030"' in wrong.text
    fields |= {"a.0": "1.200,50", "a.2": "3 Apr 2030", "a.3.1": "", "a.4": "0 1"}
    fields |= {"a.4.0": "x", "a.4.1": "y"}
    assert 'name="a.4.2"' in send({**fields, "add": "a.4"}).text
    assert 'name="a.4" value="1"' in send({**fields, "remove": "a.4.0"}).text
    assert thread.outcome().status == "paused"
    send({**fields, "a.5": "1"})
    assert thread.resume().value == Refund(
        amount="1200.50", on="2030-04-03", address={"city": "Oslo"}, tags=["x", "y"], notify=False
    )


def test_an_answer_that_the_flow_refuses_opens_the_question_again(db, client):
    thread = asking(db, response_schema=Refund)
    assert "ada answered" in text_of(form_on(client)({"a.0": "13"}))
    with pytest.raises(InvalidAnswer):
        thread.resume()
    thread.resume()  # A later attempt keeps the reason.
    again = client.get(PAGE)
    assert "refused the last answer, by ada" in text_of(again)
    assert error_at(again, "a.0") == "This is not valid: 13 is unlucky."
    assert 'value="13"' in again.text
    form_on(client)({"a.0": "14"})
    assert thread.resume().value.amount == 14


@dataclass
class Move:
    to: tuple[int, int]
    days: set[Literal["mon", "tue"]]


@pytest.mark.parametrize(
    ("schema", "fields", "value"),
    [
        (None, {"a": "1"}, False),
        (None, {"a": "2", "a.2": "no", "a.2!": "no"}, "no"),
        (None, {"a": "4", "a.4": '{"x": [1]}'}, {"x": [1]}),
        (int | None, {"a": ""}, None),
        (int | str, {"a": "1", "a.0": "oops", "a.1": "7"}, "7"),
        (str, {"a": "one\r\ntwo"}, "one\ntwo"),
        (dict[str, int], {"a": '{"x": 1}'}, {"x": 1}),
        (dt.datetime, {"a": "Jan 31st, 2030 at 2:30 pm"}, dt.datetime(2030, 1, 31, 14, 30)),
        (Move, {"a.0.0": "1", "a.0.1": "-2", "a.1.1": "on"}, Move((1, -2), {"tue"})),
        (
            Tree,
            {"a.0": "a", "a.1": "0", "a.1.0": '{"name": "b"}'},
            Tree(name="a", below=[{"name": "b"}]),
        ),
        ({"type": ["integer", "null"], "minimum": 1}, {"a": "1 000"}, 1000),
    ],
)
def test_the_form_follows_the_schema(db, client, schema, fields, value):
    thread = asking(db, response_schema=schema)
    assert form_on(client)(fields).status_code == 200
    got = thread.resume().value
    assert (got, type(got)) == (value, type(value))


@pytest.mark.parametrize(
    ("schema", "fields", "name", "message"),
    [
        (None, {"a": "2", "a.2": "No"}, "a.2", "may take any text for a yes"),
        (None, {}, "a", "Choose one"),
        ({"anyOf": [{"const": "approve"}]}, {}, "a", "Choose one"),
        (str, {"a": ""}, "a", "Fill this in"),
        (Refund, {"a.0": "6000"}, "a.0", "at most 5000"),
        (dict[str, int], {"a": '{"x": "1"}'}, "a", "x must be an integer"),
        (dict[str, float], {"a": '{"x": NaN}'}, "a", "JSON lacks"),
        (set[int], {"a": "0 1", "a.0": "1", "a.1": "1"}, "a", "1 twice"),
    ],
)
def test_a_wrong_answer_is_explained_and_not_stored(db, client, schema, fields, name, message):
    thread = asking(db, response_schema=schema)
    assert message in error_at(form_on(client)(fields), name)
    assert thread.outcome().status == "paused"


@pytest.fixture
def stopped_clock():
    with FakeClock():
        yield


def test_the_page_says_who_was_first_and_bears_a_double_submit(db, connect, stopped_clock):
    thread = asking(db, response_schema=bool)
    ada, bo = form_on(connect(db)), form_on(connect(db, lambda *_: "bo"))
    assert "Your answer is recorded" in text_of(ada({"a": "0"}))
    assert "Your answer is recorded" in text_of(ada({"a": "0"}))
    assert "Someone else was first, with the same answer" in text_of(bo({"a": "0"}))
    assert thread.resume().value is True
    for late in (bo({"a": "1"}), ada({"a": "1"})):
        assert late.status_code == 409
        assert "Your answer was not used. ada answered this just now Yes" in text_of(late)


def test_an_answer_after_the_deadline_or_a_cancellation_is_not_used(db, client):
    with FakeClock() as clock:
        thread = asking(db, response_schema=bool, timeout=60)
        send = form_on(client)
        clock.advance(180)
        assert "not used. The deadline passed 2 minutes ago" in text_of(send({"a": "0"}))
        assert "Nothing is waiting" in text_of(client.get("/"))
        thread.cancel()
        assert "not used. The run was cancelled" in text_of(send({"a": "0"}))


def test_an_answer_to_a_question_that_has_changed_is_not_used(db, client):
    asking(db, "Pay 5?", key="pay", response_schema=bool)
    send = form_on(client)
    thread = asking(db, "Pay 5?", key="pay", response_schema=Literal["no", "yes"])
    assert "The question changed" in text_of(send({"a": "0"}))
    assert thread.outcome().status == "paused"


def test_one_must_own_up_to_answering_what_is_cut_off(db, client):
    thread = asking(db, "x" * 300_000, response_schema=bool)
    assert "may not be the whole question" in text_of(client.get(PAGE))
    assert form_on(client)({"a": "0"}).status_code == 422
    form_on(client)({"a": "0", "in_part": "on"})
    assert thread.resume().value is True


@pytest.mark.parametrize(("value", "is_whole"), [({"pay": 5}, True), ({"pay": "x" * 200}, False)])
def test_a_custom_serializer_leaves_only_the_preview(tmp_path, connect, value, is_whole):
    serializer = SimpleNamespace(dumps=pickle.dumps, loads=pickle.loads)
    with SqliteSaver(tmp_path / "own.db", serializer=serializer) as db:
        thread = asking(db, value, response_schema=bool)
        client = connect(db)
        shown = text_of(client.get(PAGE))
        assert ("Pay 5" in shown, "Only a short preview" not in shown) == (is_whole, is_whole)
        form_on(client)({"a": "0", "in_part": "on"})
        assert thread.resume().value is True


def test_each_tool_call_is_decided_as_far_as_the_middleware_allows(db, client):
    ran = []

    def pay(to: str, amount: float) -> str:
        """Pay."""
        ran.append((to, amount))
        return "paid"

    def erase() -> str:
        """Erase."""
        ran.append("erased")
        return "erased"

    calls = [("pay", {"to": "a\r\nb", "amount": 1.234}), ("pay", {"to": "c", "amount": 5})]
    review = {"pay": True, "erase": {"allowed_decisions": ["approve", "reject"]}}
    model = ScriptedModel([[*calls, ("erase", {})], "Done."])
    middleware = [HumanInTheLoopMiddleware(review)]
    thread = create_agent(model, [pay, erase], middleware=middleware, checkpointer=db).thread("t")
    thread.start({"messages": "Go"})
    assert text_of(client.get(PAGE)).count("It runs with your changes") == 2
    send = form_on(client)
    assert error_at(send({"a.0.0": "0", "a.0.1": "0"}), "a.0.2") == "Choose one."
    edit = {"a.0.0": "1", "a.0.0.1.1.1.0": "a\r\nb", "a.0.0.1.1.1.1": "2,5"}
    send({**edit, "a.0.1": "0", "a.0.2": "1", "a.0.2.1.1": "Keep it"})
    messages = thread.resume().value["messages"]
    assert sorted(ran) == [("a\r\nb", 2.5), ("c", 5)]
    assert any("They said: Keep it" in each.text for each in messages)


@pytest.mark.parametrize(
    ("read", "typed", "value"),
    [
        (_typed.number, " \u22121'234.5 ", -1234.5),
        (_typed.number, "0,125", 0.125),
        (_typed.number, "12,34,567", 1234567),
        (_typed.integer, "1,200", 1200),
        (_typed.date, "25.12.2030", "2030-12-25"),
        (_typed.date, "2030-03-04", "2030-03-04"),
        (_typed.time, "12 am", "00:00:00"),
        (_typed.date_time, "2030-01-31T09:30Z", "2030-01-31T09:30:00+00:00"),
        (_typed.date_time, "31 October 2030 9:30 +0100", "2030-10-31T09:30:00+01:00"),
    ],
)
def test_numbers_and_dates_are_read_as_people_type_them(read, typed, value):
    assert read(typed) == value


@pytest.mark.parametrize(
    ("read", "typed"),
    [
        *((_typed.number, each) for each in ("1.234", "1,2,3", "1 2", "nan", "1e999", "$5", "2²")),
        *((_typed.date, each) for each in ("1/2/30", "30 Feb 2030", "1 ju 2030", "1-2-2030")),
        *((_typed.time, each) for each in ("7", "25:00", "13 pm")),
        (_typed.integer, "1,000"),
    ],
)
def test_what_is_unclear_is_refused(read, typed):
    with pytest.raises(_typed.Unreadable):
        read(typed)
