"""The list of runs, and acts on all that match."""

import shutil
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

import pytest
from bs4 import BeautifulSoup

from flowfn import SqliteSaver, entrypoint, interrupt
from flowfn.testing import FakeClock
from flowfn.ui import User, _finding, _runs_page


def sees_all(request, action, thread):
    return User("ada", sees_all=True)


def one_team(request, action, thread):
    return "bob" if thread is None or thread.labels.get("team") == "a" else None


def by_name(request, action, thread):
    return "ada"


def act(kind):
    if kind == "failed":
        raise ValueError("<b>declined</b>")
    if kind == "crashed":
        raise SystemExit
    return interrupt("Go on?") if kind == "paused" else kind() if callable(kind) else kind


def make(saver, thread, kind="done", flow="order", **labels):
    opened = entrypoint(checkpointer=saver, name=flow)(act).thread(thread, labels=labels)
    with suppress(ValueError, SystemExit):
        (opened.enqueue if kind == "queued" else opened.run)(kind)
    return opened


class Listing:
    def __init__(self, response):
        self.page = page = BeautifulSoup(response.text, "html.parser")
        self.ids = [each.text for each in page.select("tbody a.id")]
        self.counts = dict(each.text.split() for each in page.select(".tabs a"))
        self.older = next((each["href"] for each in page.select("a[rel=next]")), None)


def listing(client, **query):
    return Listing(client.get("/runs", params=query))


def confirm(client, asked):
    form = BeautifulSoup(asked.text, "html.parser").select_one("main form")
    return client.post(form["action"], data={x["name"]: x["value"] for x in form.select("input")})


@pytest.mark.parametrize("authorize", [sees_all, by_name])
def test_runs_are_found_by_each_filter(connect, saver, authorize):
    make(saver, "Éclair/100%", team="a", size="x=y")
    make(saver, "b_1", "failed", team="a")
    make(saver, "b-1", "paused", "refund", team="b")
    make(saver, "c", "crashed")
    client = connect(saver, authorize)
    assert listing(client).ids == ["c", "b-1", "b_1", "Éclair/100%"]
    ones = dict.fromkeys(["Paused", "Failed", "Crashed", "Done"], "1")
    assert listing(client).counts == {"All": "4", **ones}
    assert listing(client, flow="refund").counts == {"All": "1", "Paused": "1"}
    for query, ids in [
        ({"q": "ÉCLAIR"}, ["Éclair/100%"]),
        ({"q": "%"}, ["Éclair/100%"]),
        ({"q": "_"}, ["b_1"]),
        ({"q": "!"}, []),
        ({"flow": "refund"}, ["b-1"]),
        ({"status": "failed,crashed"}, ["c", "b_1"]),
        ({"status": "running"}, []),
        ({"label": ["team=a", "size=x=y"]}, ["Éclair/100%"]),
        ({"parent": "c"}, []),
    ]:
        assert listing(client, **query).ids == ids, query
    assert not listing(client).page.select("tbody b")


@pytest.mark.parametrize("authorize", [sees_all, by_name])
def test_a_run_that_executes_is_not_taken_for_crashed(connect, db, authorize):
    client, seen = connect(db, authorize), []

    @entrypoint(checkpointer=db)
    def look():
        seen.append(listing(client, status="running"))

    make(db, "dead", "crashed")
    look.thread("alive").run()
    assert seen[0].ids == ["alive"]
    assert seen[0].counts == {"All": "2", "Running": "1", "Crashed": "1"}


def test_runs_are_found_by_when_they_began(client, db):
    with FakeClock() as clock:
        day = f"{make(db, 'old').outcome().created_at:%Y-%m-%d}"
        clock.advance(3 * 86400)
        make(db, "new")
        assert listing(client, within="24h").ids == ["new"]
        assert listing(client, since=day, until=day).ids == ["old"]


@pytest.mark.parametrize(
    ("query", "advice"),
    [
        ("status=lost", "Choose from queued"),
        ("label=team", "team=VALUE"),
        ("since=soon", "neither an age nor a time"),
        ("before=" + "9" * 30, "before= takes"),
        ("q=%00", "plain text"),
    ],
)
def test_a_bad_filter_is_explained_beside_the_form(client, query, advice):
    response = client.get(f"/runs?{query}")
    assert response.status_code == 400 and advice in response.text and "<form" in response.text


def test_a_user_sees_and_counts_only_their_own(connect, db):
    make(db, "mine", team="a")
    make(db, "mine-too", team="a")
    make(db, "min", "failed", "hidden", team="b")
    found = listing(connect(db, one_team), q="min")
    assert (found.ids, found.counts) == (["mine-too", "mine"], {"All": "2", "Done": "2"})
    assert "hidden" not in found.page.text and "exactly this id" not in found.page.text
    assert "exactly this id" in listing(connect(db), q="min").page.text


@pytest.mark.parametrize("authorize", [sees_all, one_team])
def test_pages_reach_every_run_though_a_request_asks_about_few(connect, db, monkeypatch, authorize):
    monkeypatch.setattr(_finding, "MOST_ASKED", 5)
    monkeypatch.setattr(_runs_page, "_PER_PAGE", 2)
    own = [0, 1, 2, 3, 15, 17]
    for number in range(18):
        make(db, f"t{number}", team="a" if number in own else "b")
    client = connect(db, authorize)
    found = first = listing(client)
    ids = found.ids[:]
    while found.older:
        found = Listing(client.get(found.older))
        ids += found.ids
    assert ids == [f"t{number}" for number in (own if authorize is one_team else range(18))][::-1]
    assert first.counts["All"] == ("2+" if authorize is one_team else "18")


def test_all_that_match_are_retried_after_asking(connect, saver):
    threads = [make(saver, f"t{n}", "failed", team=team) for n, team in enumerate("aaab")]
    client = connect(saver, one_team)
    asked = client.get("/runs/retry?flow=order")
    assert "Retry 3 runs?" in asked.text
    threads[0].cancel()
    threads.append(make(saver, "later", "failed", team="a"))
    assert "Queued 2 runs again. Left 1 alone" in confirm(client, asked).text
    statuses = [each.outcome().status for each in threads]
    assert statuses == ["cancelled", "queued", "queued", "failed", "failed"]
    assert "Queued 2" not in client.get("/runs").text


def test_only_those_are_cancelled_that_the_user_may_cancel(connect, db):
    threads = [make(db, name, "paused") for name in ("yes", "no")]
    client = connect(
        db, lambda _, act, thread: None if (act, thread) == ("cancel", "no") else "ada"
    )
    assert "Cancel 1 run?" in client.submit("/runs/cancel").text  # It has yet to be confirmed.
    assert "Cancelled 1 run." in confirm(client, client.get("/runs/cancel")).text
    assert [each.outcome().status for each in threads] == ["cancelled", "paused"]
    assert "No run matches that you can cancel" in client.get("/runs/cancel").text


def test_it_asks_again_if_more_match_than_it_said(connect, db):
    threads, allowed = [make(db, name, "paused") for name in "ab"], {None, "b"}
    client = connect(db, lambda request, action, thread: "ada" if thread in allowed else None)
    asked = client.get("/runs/cancel")
    allowed.add("a")
    assert "Cancel 2 runs?" in confirm(client, asked).text
    assert {each.outcome().status for each in threads} == {"paused"}


def contents(path):
    with closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as database:
        return list(database.iterdump())


@pytest.mark.parametrize("mode", [0o600, 0o400])
def test_an_old_database_is_read_and_left_as_it_is(connect, tmp_path, mode):
    original = Path(__file__).parents[1] / "compatibility" / "format_1" / "flows.db"
    copy = Path(shutil.copy(original, tmp_path))
    copy.chmod(mode)
    with SqliteSaver(copy) as saver:
        for client in connect(saver), connect(saver, sees_all):
            assert listing(client).ids and listing(client, status="paused").ids
            for path in "/", "/workers", "/runs/cancel":
                assert client.get(path).status_code == 200
        if mode == 0o400:
            assert "is read-only" in confirm(client, client.get("/runs/cancel")).text
    assert contents(copy) == contents(original)
