"""Stored text, schemas and questions that the pages were not designed around."""

import html
import re

import pytest

from tests.ui.test_inbox import PAGE, asking, error_at, form_on, text_of

ODD = "a\u202e\x1b\u200f\U000e0041b"
SPELLED = r"a\u202e\x1b\u200f\U000e0041b"


def test_no_page_shows_a_character_that_hides_or_turns_text(db, client):
    schema = {"properties": {ODD: {"enum": [ODD, "b"], "description": ODD}}}
    asking(db, {"question": ODD, ODD: ODD}, ODD, {"note": ODD}, response_schema=schema)
    paths = "/ /runs /runs/cancel /inbox/question /run /run/cancel /run/fork /run/send"
    for path in paths.split():
        shown = text_of(client.get(path, params={"thread": ODD}))
        assert SPELLED in shown, path
        assert not set(shown) & set(ODD[1:-1]), path


def test_a_field_sends_such_characters_back_as_they_are(db, client):
    thread = asking(db, response_schema={"type": "string", "default": ODD})
    held = re.search(">\n([^<]*)</textarea>", client.get(PAGE).text)[1]
    form_on(client)({"a": html.unescape(held) + "!"})
    assert thread.resume().value == ODD + "!"


@pytest.mark.parametrize("properties", [None, 5])
def test_one_faulty_schema_does_not_close_the_inbox(db, client, properties):
    asking(db, response_schema={"properties": properties})
    for path in ("/", PAGE, "/run?thread=t"):
        assert "Refund?" in text_of(client.get(path))


def test_a_pattern_that_backtracks_does_not_hold_the_server(db, client):
    thread = asking(db, response_schema={"type": "string", "pattern": "^(a|aa)+$"})
    send = form_on(client)
    assert "matches" in error_at(send({"a": "a" * 80 + "!"}), "a")  # `re` would take years.
    body = {"thread": "t", "id": thread.outcome().interrupts[0].id, "value": "a" * 80 + "!"}
    assert client.post("/api/questions/answer", json=body).status_code == 422
    send({"a": "a" * 80})
    assert thread.resume().value == "a" * 80


def request(args, **config):
    allowed = {f"allow_{each}": True for each in ("accept", "edit", "respond", "ignore")}
    action = {"action": "Pay the bill", "args": args}
    return {"action_request": action, "config": allowed | config, "description": "It is due."}


@pytest.mark.parametrize(
    ("fields", "kind", "args"),
    [
        ({"a.0": "0"}, "accept", {"action": "Pay the bill", "args": {"sum": 5}}),
        ({"a.0": "1", "a.0.1.1.1.0": "7"}, "edit", {"action": "Pay the bill", "args": {"sum": 7}}),
        ({"a.0": "2", "a.0.2.1": "Why?"}, "response", "Why?"),
        ({"a.0": "3"}, "ignore", None),
    ],
)
def test_a_list_of_requests_has_a_form(db, client, fields, kind, args):
    thread = asking(db, [request({"sum": 5})])
    assert "Pay the bill Sum: 5" in text_of(client.get("/"))
    assert "It is due." in text_of(client.get(PAGE))
    form_on(client)(fields)
    assert thread.resume().value == [{"type": kind, "args": args}]


def test_a_request_offers_only_what_it_allows_and_sends_back_nothing_shortened(db, client):
    thread = asking(db, [request({"to": object}, allow_ignore=False)])
    assert re.findall(r"<span><b>(\w+)</b>", client.get(PAGE).text) == ["Accept", "Reply"]
    form_on(client)({"a.0": "0", "in_part": "on"})
    assert thread.resume().value == [{"type": "accept", "args": None}]


def test_a_request_with_more_in_it_is_shown_whole(db, client):
    asking(db, [request({}) | {"warning": "Paid before"}])
    assert "Paid before" in text_of(client.get(PAGE))


def test_a_link_to_a_thread_whose_question_is_answered_says_so(db, client):
    asking(db).answer(True)
    assert "It may have been answered" in text_of(client.get(PAGE))
