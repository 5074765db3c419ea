"""Who is let in, and what no request gets past. The route table is walked, so all are covered."""

import logging
import pickle
import re

import pytest
from fastapi import FastAPI, HTTPException
from starlette.testclient import TestClient

import flowfn.ui
from flowfn import SqliteSaver, UsageError, entrypoint, interrupt
from flowfn.ui._app import ROUTES
from flowfn.ui._guards import MAX_BODY_BYTES
from flowfn.ui._local import LocalApp
from flowfn.ui._templates import STATIC

TOKEN = "t0ken-of-twenty-letters"
EVERY = sorted(
    (method, re.sub("{.*?}", "x", route.path))
    for route in ROUTES
    for method in route.methods - {"HEAD"}
)
POSTS = [path for method, path in EVERY if method == "POST"]
SECRET = "payroll-17"


@pytest.fixture
def asking(db):
    @entrypoint(checkpointer=db, name="pay")
    def pay():
        return interrupt("Pay 1,234?")

    thread = pay.thread(SECRET, labels={"team": "hr"})
    thread.run()
    return thread


@pytest.fixture
def local(db):
    with TestClient(LocalApp(db, TOKEN, "ada", ["ops.test"]), "http://127.0.0.1:8642") as client:
        yield client


def walk(client, **options):
    for method, path in EVERY:
        body = {"json": {"thread": SECRET}} if method == "POST" else {}
        response = client.request(method, path, params={"thread": SECRET}, **body, **options)
        assert SECRET not in response.text and "1,234" not in response.text, path
        yield response.status_code


@pytest.mark.parametrize(
    "headers",
    [{}, {"authorization": "Bearer other"}, {"cookie": "flowfn_token_8642=é".encode("latin-1")}],
)
def test_without_the_token_no_route_shows_anything(local, asking, headers):
    assert set(walk(local, headers=headers)) == {401}
    assert local.get("/?token=other").status_code == 401


def test_a_user_who_is_refused_gets_no_route(connect, db, asking):
    assert set(walk(connect(db, lambda *_: None))) == {403}


def test_no_route_shows_or_changes_a_thread_that_the_user_may_not_see(connect, db, asking):
    client = connect(db, lambda request, action, thread: "bob" if thread is None else None)
    for method, path in EVERY:
        given = {"thread": SECRET}
        if method == "GET" or path.startswith("/api/"):
            response = client.request(method, path, params=given, json=given)
        else:
            response = client.submit(path, given, params=given)
        assert response.status_code < 500 and "1,234" not in response.text, path
    assert asking.outcome().status == "paused"


def test_the_token_is_exchanged_for_a_cookie(local, asking):
    response = local.get(f"/runs?token={TOKEN}&status=paused", follow_redirects=False)
    assert response.headers["location"] == "/runs?status=paused"
    assert re.search("HttpOnly.*SameSite=lax", response.headers["set-cookie"])
    assert SECRET in local.get("/runs").text
    odd = local.get(f"http://127.0.0.1:8642//other.test?token={TOKEN}", follow_redirects=False)
    assert odd.headers["location"] == "/other.test"


@pytest.mark.parametrize(
    ("host", "status"),
    [
        *[(host, 200) for host in ("localhost:1", "[::1]:8642", "OPS.test")],
        *[(host, 403) for host in ("other.test", "localhost.other.test", "", "[", "localhost:x")],
    ],
)
def test_the_host_is_checked_even_with_the_token(local, host, status):
    headers = {"host": host, "authorization": f"Bearer {TOKEN}"}
    assert local.get("/runs", headers=headers).status_code == status


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "http://other.test"},
        {"origin": "null"},
        {"origin": "http://testserver:81"},
        {"sec-fetch-site": "same-site"},
    ],
)
def test_no_other_site_can_post(client, headers):
    for path in POSTS:
        assert client.submit(path, headers=headers).status_code == 403, path
        assert client.post(path, json={}, headers=headers).status_code == 403, path


def test_a_post_that_a_form_could_send_needs_the_token_of_the_cookie(client):
    for path in POSTS:
        assert client.post(path).status_code == 403, path
        assert client.submit(path, {"csrf": "0" * 32}).status_code == 403, path
        plain = client.post(path, content="{}", headers={"content-type": "text/plain"})
        assert plain.status_code == 403, path
    assert client.submit("/runs/cancel", headers={"origin": "http://testserver"}).status_code == 200


def test_no_get_changes_a_run(client, asking):
    before = asking.outcome().updated_at
    for _, path in EVERY:
        if "events" not in path and "stream" not in path:  # Those would follow it.
            client.get(path, params={"thread": SECRET, "count": 1, "as_of": before})
    assert (asking.outcome().status, asking.outcome().updated_at) == ("paused", before)


@pytest.mark.parametrize("is_stated", [True, False])
async def test_a_large_body_is_refused_before_it_is_read(db, is_stated):
    read, sent = [], []

    async def receive():
        read.append(2**16)
        return {"type": "http.request", "body": bytes(2**16), "more_body": True}

    async def send(message):
        sent.append(message)

    headers = [(b"content-length", b"1" * 30)] * is_stated
    scope = {"type": "http", "method": "POST", "path": "/api/x", "query_string": b""}
    await flowfn.ui.app(db, authorize=lambda *_: "ada")(scope | {"headers": headers}, receive, send)
    assert sent[0]["status"] == 413 and b"1,048,576" in sent[1]["body"]
    assert sum(read) == (0 if is_stated else MAX_BODY_BYTES + 2**16)


@pytest.mark.parametrize("path", ["/runs", "/nowhere", "/api/nowhere", "/static/style.css"])
def test_every_response_has_the_policy(client, path):
    policy = client.get(path).headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy


def test_nothing_is_inline_or_from_another_host():
    for file in [*STATIC.with_name("templates").iterdir(), *STATIC.glob("*.[cj]s*")]:
        forbidden = r"""<style|<script(?! src)|\s(style|on[a-z]+)=["']|\|\s*safe\b|https?://"""
        assert not re.search(forbidden, file.read_text("utf-8")), file.name


@pytest.mark.parametrize("mount", ["", "/a", "/api/runs", "/équipe 1"])
def test_it_mounts_under_any_path_with_an_async_authorize(db, asking, mount):
    asked = []

    async def authorize(request, action, thread):
        asked.append((request.app, action, thread, thread and (thread.flow, thread.labels)))
        return "ada"

    service = FastAPI()
    service.mount(mount, flowfn.ui.app(db, authorize=authorize))
    with TestClient(service) as client:
        page = client.get(f"{mount}/runs").text
        assert asked[0] == (service, "view", None, None)
        assert asked[1] == (service, "view", SECRET, ("pay", {"team": "hr"}))
        for address in re.findall('(?:href|src)="(/[^"]*)"', page):
            assert client.get(address.replace("&amp;", "&")).status_code == 200, address


def test_authorize_may_raise_its_own_refusal(connect, db):
    def authorize(request, action, thread):
        raise HTTPException(303, headers={"location": "/sign-in"})

    response = connect(db, authorize).get("/runs", follow_redirects=False)
    assert (response.status_code, response.headers["location"]) == (303, "/sign-in")


@pytest.mark.parametrize("authorize", [lambda *_: True, lambda *_: {}["user"]])
def test_a_faulty_authorize_lets_nobody_in(connect, db, asking, authorize, caplog):
    assert set(walk(connect(db, authorize))) == {500}
    assert re.search("must return the user's name|KeyError", caplog.text)


def test_authorize_is_required(db):
    with pytest.raises(UsageError, match="takes a function"):
        flowfn.ui.app(db, authorize=None)


class Loud:
    loads = 0

    def __reduce__(self):
        return Loud.load, ()

    @staticmethod
    def load():
        Loud.loads += 1
        return Loud()


def test_no_page_loads_a_pickle(client, db):
    @entrypoint(checkpointer=db)
    def flow(given, asks):
        return interrupt(given) if asks else given

    for asks in (0, 1):
        flow.thread(f"t{asks}").run(Loud(), asks)
    before = Loud.loads
    for method, path in EVERY:
        if method == "GET" and "events" not in path and "stream" not in path:
            assert all(
                client.get(path, params={"thread": x}).status_code < 500 for x in ("t0", "t1")
            )
    pickle.loads(pickle.dumps(Loud()))
    assert Loud.loads == before + 1


def test_an_unknown_address_or_method_is_explained(client):
    response = client.get("/nowhere")
    assert response.status_code == 404 and "Nothing is here" in response.text
    assert client.get("/api/nowhere").json()["error"]["type"] == "NotFound"
    assert client.submit("/workers").status_code == 405
    assert client.get("/static/%2e%2e/_app.py").status_code == 404


def test_a_database_that_is_down_is_named_only_in_the_log(connect, tmp_path, caplog):
    (tmp_path / "broken.db").write_text("not a database" * 100)
    with caplog.at_level(logging.ERROR):
        response = connect(SqliteSaver(tmp_path / "broken.db")).get("/runs")
    assert response.status_code == 503 and "Try again" in response.text
    assert "broken.db" in caplog.text and "broken.db" not in response.text
