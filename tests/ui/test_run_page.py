"""The page of one run, and its acts."""

import html
import re
import shutil
from pathlib import Path

import pytest

from flowfn import (
    FlowWarning,
    Limit,
    RetryPolicy,
    SqliteSaver,
    Worker,
    entrypoint,
    interrupt,
    receive,
    rollback,
    sleep,
    task,
)
from flowfn.agents import ScriptedModel, create_agent

calls, broken = [], set()


@pytest.fixture(autouse=True)
def fresh():
    calls.clear()
    broken.clear()


@task(retry_policy=RetryPolicy(max_attempts=2, initial_interval=0, retry_on=ValueError))
def do(what):
    calls.append(what)
    if what in broken:
        raise ValueError(f"<b>no {what}</b>")
    return what


def order():
    return [do(what).result() for what in ("pack", "charge", "ship")]


def listen():
    return [receive("news"), receive("news")]


def failed_order(db):
    thread = entrypoint(order, checkpointer=db).thread("t", labels={"team": "shop"})
    broken.add("charge")
    with pytest.raises(ValueError, match="no charge"):
        thread.run()
    broken.clear()
    return thread


def words(response):
    assert "<b>" not in response.text
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", response.text)).split())


def links(response, label):
    found = re.findall(rf'href="([^"]*)"[^>]*>[^<]*{label}', response.text)
    return list(map(html.unescape, found))


def submit(client, page, **typed):
    action = re.search('<form[^>]* action="([^"]*)"', page.text)[1]
    hidden = re.findall('type="hidden" name="([^"]*)" value="([^"]*)"', page.text)
    return client.post(action, data={k: html.unescape(v) for k, v in hidden} | typed)


def work_off(db, fn):
    Worker(entrypoint(fn, checkpointer=db)).run(until_idle=True)


def test_a_failed_run_shows_its_tries_and_tracebacks_and_is_retried(saver, connect):
    thread, client = failed_order(saver), connect(saver)
    page = client.get("/run?thread=t")
    for part in ("team shop", "2 tries", "Try 1 ValueError: <b>no charge</b>", "Failed 1"):
        assert part in words(page)
    assert words(page).count('in do raise ValueError(f"<b>no {what}</b>")') == 2
    assert "data-pace" not in page.text
    assert "what='pack'" not in words(client.get(links(page, "Failed")[0]))
    after = submit(client, page)
    assert "queued to try again" in words(after)
    assert "No worker for order" in words(after)
    assert "data-pace" in after.text
    assert "Nothing was done" in words(submit(client, page))
    work_off(saver, order)
    assert thread.outcome().value == ["pack", "charge", "ship"]
    done = client.get("/run?thread=t")
    assert "Result ['pack', 'charge', 'ship']" in words(done)
    assert not links(done, "Cancel run")


def test_it_says_what_a_run_waits_for(db, client):
    @entrypoint(checkpointer=db)
    def flow():
        waits = [lambda: interrupt("Go?", timeout=7200), lambda: receive("pay"), lambda: sleep(600)]
        return [each.result() for each in [task(w, name=f"w{n}")() for n, w in enumerate(waits)]]

    name = "a/b & <b>é"
    [question] = flow.thread(name, deadline=86400 * 3).run().interrupts
    page = client.get("/run", params={"thread": name})
    for part in ("Go?", "Times out in 2 hours", "A message on pay", "Due in 10 minutes"):
        assert part in words(page)
    assert "Deadline in 3 days" in words(page)
    assert question.id in (link := links(page, "Answer")[0])
    assert "Go?" in client.get(link).text
    flow.thread("later", delay=3600 * 5).enqueue()
    assert "It is due in 5 hours" in words(client.get("/run?thread=later"))


def test_it_shows_who_answered_and_the_undo_calls_of_a_cancelled_run(db, client):
    def trip():
        with rollback() as undo:
            undo(do, "release")
            return interrupt("One?"), interrupt("Two?")

    thread = entrypoint(trip, checkpointer=db).thread("t")
    thread.run()
    stale = client.get("/run/cancel?thread=t")
    thread.resume("yes", by="grace")
    assert "has changed since you saw it" in words(submit(client, stale))
    assert thread.outcome().status == "paused"
    asking = client.get("/run/cancel?thread=t")
    assert "undo calls" in words(asking)
    assert "It has yet to roll back" in words(submit(client, asking))
    work_off(db, trip)
    shown = words(client.get("/run?thread=t"))
    for part in ("It was cancelled", "grace answered 'yes'", "do what='release' undo"):
        assert part in shown
    assert "cannot be done now" in words(client.get("/run/cancel?thread=t"))


def test_a_redo_says_which_steps_go_and_hands_the_run_to_the_workers(saver, connect):
    client = connect(saver)
    entrypoint(order, checkpointer=saver).thread("t").run()
    link = links(client.get("/run?thread=t"), "Redo from here")[1]
    asking = client.get(link)
    assert "undone. do what='charge' do what='ship' What" in words(asking)
    assert "queued to redo" in words(submit(client, asking))
    assert client.get(link).status_code == 404
    work_off(saver, order)
    assert "Nothing was done" in words(submit(client, asking))
    assert calls == ["pack", "charge", "ship", "charge", "ship"]


def test_the_failures_that_a_run_has_caught_are_redone_together(db, client):
    def tolerant():
        return do.map(["a", "b", "c"], return_exceptions=True)

    broken.update("ac")
    thread = entrypoint(tolerant, checkpointer=db).thread("t")
    thread.run()
    broken.clear()
    asking = client.get(links(client.get("/run?thread=t"), "Redo the failed")[0])
    assert "Redo 2 steps" in words(asking)
    submit(client, asking)
    work_off(db, tolerant)
    assert thread.outcome().value == ["a", "b", "c"]


def test_a_fork_needs_a_free_id_and_goes_on_from_its_step(db, client):
    flow = entrypoint(order, checkpointer=db)
    flow.thread("t").run()
    asking = client.get(links(client.get("/run?thread=t"), "Fork before this")[2])
    refused = submit(client, asking, new="t")
    assert (refused.status_code, "has this id already" in words(refused)) == (422, True)
    assert submit(client, refused, new="copy").url.params["thread"] == "copy"
    submit(client, client.get("/run/fork?thread=t"), new="whole")
    work_off(db, order)
    assert calls == ["pack", "charge", "ship", "ship"]
    assert flow.thread("copy").outcome().value == flow.thread("whole").outcome().value


def test_a_run_that_no_worker_could_continue_is_not_redone(db, client):
    thread = entrypoint(lambda numbers: do("a").result(), checkpointer=db).thread("t")
    thread.run(n for n in range(3))
    asking = client.get(links(client.get("/run?thread=t"), "Redo from here")[0])
    assert "cannot be stored" in words(submit(client, asking))
    assert thread.outcome().status == "done"


def test_a_message_is_text_or_json_and_is_sent_once(db, client):
    thread = entrypoint(listen, checkpointer=db).thread("t")
    thread.run()
    form = client.get(links(client.get("/run?thread=t"), "Send it")[0])
    assert 'value="news"' in form.text
    for wrong in ("{no", "NaN", "1e999"):
        refused = submit(client, form, topic="news", kind="json", message=wrong)
        assert (refused.status_code, f"{wrong} This is not JSON" in words(refused)) == (422, True)
    for _ in range(2):
        sent = submit(client, form, topic="news", kind="text", message="4\r\n2")
    assert "1 message on news" in words(sent)
    assert "It is kept until" in words(submit(client, form, topic="other", message=""))
    submit(client, form, topic="news", kind="json", message="42")
    work_off(db, listen)
    assert thread.outcome().value == ["4\n2", 42]
    assert "Nothing was sent" in words(submit(client, form, topic="news", message="late"))


def test_a_user_gets_only_the_acts_and_relatives_that_are_allowed(db, connect):
    child = entrypoint(lambda n: n, name="child", checkpointer=db)
    parent = entrypoint(lambda: [child.spawn(n).result() for n in range(22)], checkpointer=db)
    children = [each.thread_id for each in parent.thread("t").run().children]
    hidden = {children[0]}

    def authorize(request, action, thread):
        return action == "view" and thread not in hidden and "bob"

    client = connect(db, authorize)
    page = client.get("/run?thread=t")
    listed = {link.rpartition("=")[2] for link in links(page, "") if "/run?thread=" in link}
    assert listed & set(children) == set(children[1:20])
    assert f"thread={children[21]}" in client.get(links(page, "Next")[0]).text
    assert not links(page, "Fork") + links(page, "Redo")
    for act in ("retry", "cancel", "redo", "fork", "send"):
        assert client.submit(f"/run/{act}?thread=t").status_code == 403
    assert client.get("/run/fork?thread=t").status_code == 403
    assert client.get(f"/run?thread={children[0]}").status_code == 403
    assert "Parent t" in words(client.get(f"/run?thread={children[1]}"))
    hidden.add("t")
    assert "Parent" not in words(client.get(f"/run?thread={children[1]}"))


def test_many_steps_are_paged_and_earlier_runs_have_their_own_page(db, client):
    thread = entrypoint(lambda n: len(do.map(range(n))), checkpointer=db).thread("t")
    earlier = thread.start(1).run_id
    thread.start(230)
    first = client.get("/run?thread=t")
    assert first.text.count('<li id="step-') == 100
    assert "what=100 " in words(client.get(links(first, "Later")[0]))
    last = client.get(links(first, "Go to the end")[0])
    assert ("what=229 " in words(last), links(last, "Later")) == (True, [])
    assert "what=129 " in words(client.get(links(last, "Earlier")[0]))
    assert f"run={earlier}" in first.text
    old = client.get(f"/run?thread=t&run={earlier}")
    assert ("an earlier run" in words(old), links(old, "Redo")) == (True, [])


def test_an_agents_run_reads_as_a_conversation(db, client):
    def weather(city: str):
        """Tell the weather."""
        return "<b>Rain</b>"

    model = ScriptedModel([("weather", {"city": "Oslo"}), "Take a coat."])
    create_agent(model, [weather], checkpointer=db).thread("t").run({"messages": "<b>Hi</b>"})
    shown = words(client.get("/run?thread=t"))
    assert 'User <b>Hi</b> Assistant weather {"city": "Oslo"} <b>Rain</b>' in shown
    assert "Assistant Take a coat." in shown


@pytest.mark.parametrize("name", ["flows.db", "agents.db", "graphs.db"])
def test_runs_of_the_first_release_show_their_previews(name, tmp_path, connect):
    path = shutil.copy(Path(__file__).parents[1] / "compatibility/format_1" / name, tmp_path)
    with SqliteSaver(path) as saver:
        client = connect(saver)
        found = saver._saver.read(lambda tables: tables.current_runs(), may_block=True).result()
        assert found
        for run in found:
            shown = words(client.get("/run", params={"thread": run.thread}))
            assert " ".join(f"Arguments {run.args}".split()) in shown
            assert "Conversation" not in shown


def test_it_shows_doubts_and_the_limit_that_a_step_waits_for(db, client):
    @task
    def grow(items):
        items.append(1)

    @task(limit=Limit("mail", rate=1, per=3600))
    def mail(n):
        return n

    def flow():
        grow([]).result()
        return mail(1).result(), mail(2).result()

    entrypoint(flow, checkpointer=db).thread("t").enqueue()
    with pytest.warns(FlowWarning):
        work_off(db, flow)
    shown = words(client.get("/run?thread=t"))
    for part in ("1 doubt", "It waits for", "Waits for room under the limit mail"):
        assert part in shown


def test_a_wrong_address_is_explained(db, client):
    failed_order(db)
    wrong = ["thread=", "thread=%00", "thread=t&after=-1", "thread=t&only=x", "thread=t&said=²"]
    assert {client.get(f"/run?{query}").status_code for query in wrong} == {400}
    missing = ["?thread=u", "?thread=t&run=%00", "/redo?thread=t&step=z", "/fork?thread=t&step=00"]
    assert {client.get(f"/run{rest}").status_code for rest in missing} == {404}
    assert "No such steps" in words(client.get("/run?thread=t&after=999999999"))
