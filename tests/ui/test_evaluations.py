"""The pages of evaluations, on what `evaluate` really stores."""

import html
import pickle
import re
from dataclasses import dataclass, field

import pytest

from flowfn import SqliteSaver, entrypoint
from flowfn.evals import Case, _stored, compare, evaluate, evaluations
from flowfn.ui import _evaluation_pages, _evaluations

CASES = [Case(n, 2 * n, f"n{n}") for n in range(1, 6)]


def exact(output, expected):
    return output == expected


def size(output):
    return output


def evaluated(db, name, outputs=None, cases=CASES, scorers=(exact,), flow="double", **options):
    """The id of an evaluation of a flow that doubles, apart from these outputs and errors."""

    @entrypoint(checkpointer=db, name=flow)
    def double(n):
        if isinstance(output := (outputs or {}).get(n, 2 * n), BaseException):
            raise output
        return output

    evaluate(double, cases, scorers, name=name, **options)
    return evaluations(db)[0].id


def text_of(page):
    return " ".join(html.unescape(re.sub("<.*?>", " ", page.text)).split())


def cases_on(page):
    return re.findall(r'<div class="row">\s*<a class="id"[^>]*>(.*?)</a>', page.text)


def link(page, words):
    return html.unescape(re.search(rf'href="([^"]*)"[^>]*>[^<]*{words}', page.text)[1])


def test_the_list_has_means_and_leads_to_the_worst_case_and_its_run(saver, connect):
    evaluated(saver, "first", {2: 5, 4: ValueError("no fours")})
    client = connect(saver)
    listed = client.get("/evaluations")
    assert "first double 5 1 failed exact 0.75 0.3006 to 0.9544" in text_of(listed)
    page = client.get(link(listed, "first"))
    assert cases_on(page) == ["n4", "n2", "n1", "n3", "n5"]
    assert "0.75 95% interval: 0.3006 to 0.9544 The mean of the 4 cases" in text_of(page)
    assert "n2 exact no Open its run Inputs 2 Expected 4 Output 5" in text_of(page)
    run = client.get(link(page, "Open its run"))
    assert "ValueError: no fours" in text_of(run) and "Retry" not in run.text
    assert cases_on(client.get(link(run, "See the scores"))) == ["n4"]
    own = client.get(link(page, "Its own run"))
    assert cases_on(client.get(link(own, "See the scores"))) == cases_on(page)


def test_retrying_all_failed_runs_queues_no_case_that_no_worker_would_take(db, client):
    evaluated(db, "first", {4: ValueError("no fours")})
    page = client.submit("/runs/retry?status=failed", {"count": 1, "as_of": 1e12})
    assert "Queued 0 runs again. 1 refused." in page.text and "to an evaluation" in page.text


def test_a_comparison_goes_from_the_older_and_names_what_it_cannot_pair(db, client):
    old = evaluated(db, "old", {1: 0, 2: 0})
    new = evaluated(db, "new", {2: 1, 3: 0}, [*CASES[:4], Case(9, 18, "n9")])
    page = client.get("/evaluations/compare", params={"id": [new, old]})
    said = text_of(page)
    assert "From old to new" in said and cases_on(page) == ["n3", "n1", "n2", "n4"]
    assert "All 4 Worse 1 Better 1 Changed 1 Same 1" in said
    assert "n3 Worse exact 1 → 0 Inputs 3 Expected 6 Before Open its run 6 After" in said
    assert "only in the first: n5" in said and "only in the second: n9" in said
    assert "0 from 0.5 to 0.5" in said and "may be chance" in said
    assert cases_on(client.get(link(page, "Swap them"))) == ["n1", "n3", "n2", "n4"]
    assert cases_on(client.get(link(page, "Higher is better"))) == ["n1", "n3", "n2", "n4"]


def test_cases_are_paged_and_found_and_the_journal_is_read_once(db, client, monkeypatch):
    monkeypatch.setattr(_evaluation_pages, "_PER_PAGE", 2)
    id, reads, read = evaluated(db, "sized", scorers=[size]), [], _stored.read_report
    monkeypatch.setattr(_stored, "read_report", lambda *args: reads.append(1) or read(*args))
    page = client.get("/evaluation", params={"id": id, "lower": "size"})
    seen = cases_on(page)
    while 'rel="next"' in page.text:
        seen += cases_on(page := client.get(link(page, "Next")))
    assert (seen, reads) == (["n5", "n4", "n3", "n2", "n1"], [1])
    assert cases_on(client.get(link(page, "Previous"))) == ["n3", "n2"]
    assert cases_on(client.get("/evaluation", params={"id": id, "q": " N4"})) == ["n4"]
    assert "No case matches" in client.get("/evaluation", params={"id": id, "skip": 99}).text


def test_an_unfinished_one_says_so_and_shows_more_once_it_has_gone_on(db, client):
    with pytest.raises(KeyboardInterrupt):
        evaluated(db, "long", {3: KeyboardInterrupt()}, concurrency=1)
    address = f"/evaluation?id={evaluations(db)[0].id}"
    page = client.get(address)
    assert "long has not ended" in page.text and cases_on(page) == ["n1", "n2"]
    evaluated(db, "long", concurrency=1)
    page = client.get(address)
    assert "has not ended" not in page.text and len(cases_on(page)) == 5


def test_a_user_gets_only_the_evaluations_that_authorize_allows(db, connect, monkeypatch):
    monkeypatch.setattr(_evaluations, "_PER_PAGE", 2)
    names = ["own-1", "secret-1", "own-2", "own-3", "secret-2", "secret-3"]
    ids = {name: evaluated(db, name, cases=CASES[:1]) for name in names}
    own = {each.thread_id for each in evaluations(db) if "own" in each.name}
    secret = f"/evaluation?id={ids['secret-1']}"
    assert connect(db).get(secret).status_code == 200  # It is now kept in memory.
    client = connect(db, lambda _, action, thread: "bob" if thread in {None, *own} else None)
    first = client.get("/evaluations")
    pages = [first, client.get(link(first, "Older"))]
    assert [re.findall(r">(own-\d)<", x.text) for x in pages] == [["own-3", "own-2"], ["own-1"]]
    pages += [shown := client.get(link(first, "own-3")), client.get(secret)]
    pages += [client.get("/evaluations/compare", params={"id": [ids["own-1"], ids["secret-1"]]})]
    pages += [client.get(link(shown, "Open its run"))]
    assert [page.status_code for page in pages] == [200, 200, 200, 403, 403, 403]
    assert not any("secret" in page.text for page in pages)


def test_a_rule_that_hides_a_flow_hides_its_evaluations(db, connect):
    ids = [evaluated(db, "nightly", cases=CASES[:1], flow=flow) for flow in ("payroll", "double")]
    client = connect(db, lambda _, action, it: None if it and it.flow == "payroll" else "bob")
    assert [client.get(f"/evaluation?id={id}").status_code for id in ids] == [403, 200]
    hidden, shown = (evaluations(db, flow=flow)[0] for flow in ("payroll", "double"))
    runs = client.get("/runs").text
    assert shown.thread_id in runs and "double (evaluation)" in runs
    assert hidden.thread_id not in runs and "payroll" not in runs


@dataclass
class Verdict:
    words: str
    key: str = field(default="sk-123", repr=False)


def test_text_stays_text_and_nothing_is_unpickled(db, client, monkeypatch):
    odd = '<img src=x>"&\u202e'

    def broken(output):
        raise ValueError(odd)

    cases, scorers = [Case(1, odd, odd), Case(2, odd, "two")], {odd: exact, f"{odd}!": broken}
    outputs = {1: Verdict(odd + "x" * 500 + "end"), 2: ValueError(odd)}
    ids = [
        evaluated(db, odd, outputs, cases, scorers, flow=odd[:-1], repetitions=n) for n in (1, 2)
    ]
    for name in ("loads", "Unpickler"):
        monkeypatch.setattr(pickle, name, None)
    assert "&lt;img" in (listed := client.get("/evaluations").text) and "<img src=x" not in listed
    for path, id in ("/evaluation", ids[1]), ("/evaluations/compare", ids):
        for case in ("", odd):
            page = client.get(path, params={"id": id, "case": case})
            assert "<img src=x" not in page.text and "\u202e" not in page.text
            assert '"words": "<img src=x>' in text_of(page)
            assert "sk-123" not in page.text
            assert ("xend" in page.text) == bool(case)


def test_a_hidden_field_does_not_keep_a_stored_report_from_pairing_with_a_new_one(db):
    report = evaluate(entrypoint(lambda given: given, checkpointer=db), [Case(Verdict("yes"))])
    assert compare(evaluations(db)[0].report(), report).counts == {"same": 1}


def test_under_a_serializer_that_may_encrypt_only_the_start_of_a_value_is_kept(tmp_path, connect):
    with SqliteSaver(tmp_path / "own.db", serializer=pickle) as db:
        id, client = evaluated(db, "own", {1: "x" * 200 + "end"}), connect(db)
        assert "exact 0.8" in text_of(client.get("/evaluations"))
        said = text_of(client.get("/evaluation", params={"id": id, "case": "n1"}))
    assert "xxx…" in said and "xend" not in said


def test_a_wrong_address_says_what_is_wrong(db, client):
    assert "No evaluations yet" in client.get("/evaluations").text
    id = evaluated(db, "only", cases=CASES[:1])
    for address, status, words in [
        ("/evaluation", 400, "names no evaluation"),
        ("/evaluation?id=%00", 404, "No such evaluation"),
        ("/evaluation?id=abc", 404, "No such evaluation"),
        (f"/evaluation?id={id}&case=n7", 404, "No such case"),
        (f"/evaluation?id={id}&skip=-1", 400, "whole number"),
        (f"/evaluations/compare?id={id}&id={id}", 200, "You chose 1"),
        ("/evaluations?before=x", 400, "before= takes"),
        ("/evaluations?flow=other", 200, "No evaluations yet"),
    ]:
        page = client.get(address)
        assert (page.status_code, words in page.text) == (status, True), address
