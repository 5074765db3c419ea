"""The JSON API. Each reply here is checked against the description that the app serves."""

from dataclasses import dataclass

import jsonschema
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.testclient import TestClient

import flowfn.ui
from flowfn import Limit, Schedule, Worker, entrypoint, interrupt, receive, task
from flowfn.ui._app import ROUTES
from tests.ui.conftest import anyone


def closed(schema):
    """The same, but it refuses a field that it does not describe."""
    if isinstance(schema, list):
        return list(map(closed, schema))
    if not isinstance(schema, dict):
        return schema
    more = {"additionalProperties": False} if "properties" in schema else {}
    return {key: closed(part) for key, part in schema.items()} | more


class Api:
    """A client that knows the operations only by the description."""

    def __init__(self, client):
        self.client = client
        self.spec = client.get("/api/openapi.json").json()
        self.operations = {
            operation["operationId"]: (method, path, operation["responses"])
            for path, methods in self.spec["paths"].items()
            for method, operation in methods.items()
        }
        self.served = set()

    def __call__(self, name, expect=200, /, **fields):
        method, path, responses = self.operations[name]
        how = {"params" if method == "get" else "json": fields}
        reply = self.client.request(method, self.spec["servers"][0]["url"] + path, **how)
        assert reply.status_code == expect, reply.text
        content = responses[str(expect) if reply.is_success else "default"]["content"]
        schema = content[reply.headers["content-type"].partition(";")[0]]["schema"]
        body = reply.text if name == "follow_run" and reply.is_success else reply.json()
        jsonschema.validate(body, closed({**schema, "components": self.spec["components"]}))
        if not reply.is_success:
            return body["error"]
        self.served.add(name)
        return body


@dataclass
class Verdict:
    ok: bool
    amount: int
    tags: list[str]


def flows(saver, broken):
    @task(retry_policy=None, limit=Limit("bank", concurrency=2))
    def pay(amount):
        if broken:
            raise ConnectionError("the bank is down")
        return amount

    @entrypoint(checkpointer=saver, name="audit")
    def audit(amount):
        return amount

    @entrypoint(checkpointer=saver, name="refund")
    def refund(order: int):
        verdict = interrupt({"order": order}, response_schema=Verdict, timeout=3600)
        return [audit.spawn(pay(verdict.amount).result()).result(), receive("note")]

    return refund, audit


def test_every_operation_replies_as_it_is_described(connect, saver, work):
    api, broken = Api(connect(saver)), [True]
    refund, audit = flows(saver, broken)
    work(refund, audit, schedules=[Schedule(audit, "0 2 1 1 *", 1)])
    thread = "a/../é 1"

    def settled(thread=thread):
        return api("get_run", thread=thread, wait=30)

    api("start_run", 201, flow="refund", args=[7], thread=thread, labels={"team": "a"}, key=None)
    assert settled()["acts"] == ["send", "redo", "fork", "cancel"]
    [question] = api("list_questions", label="team=a")["questions"]
    assert (question["value"], question["has_worker"]) == ({"order": 7}, True)
    assert api("list_questions", flow="audit")["count"] == 0

    to = {"thread": thread, "id": question["id"]}
    error = api("answer_question", 422, **to, value={"ok": "yes", "tags": ["a", 2]})
    assert error["type"] == "InvalidAnswer"
    assert error["fields"].keys() == {"value.ok", "value.amount", "value.tags[1]"}
    verdict = {"ok": True, "amount": 30, "tags": []}
    assert api("answer_question", 409, **to, value=verdict, seen="x")["type"] == "QuestionChanged"
    for _ in "ab":
        given = api("answer_question", **to, value=verdict, seen=question["version"])
        assert given["answered_by"] == "ada"
    assert "by ada" in api("answer_question", 409, **to, value=None)["message"]
    api("answer_question", 404, thread=thread, id="nope", value=1)

    failed = settled()
    assert "the bank is down" in failed["traceback"]
    [step] = api("list_steps", thread=thread, only="failed")["steps"]
    assert "raise ConnectionError" in step["traceback"]
    api("retry_run", thread=thread, seen=failed["version"])
    settled()
    assert api("retry_run", 409, thread=thread, seen=failed["version"])["type"] == "RunChanged"
    broken.clear()
    counted = api("retry_runs", flow="refund")
    assert (counted["count"], counted["done"], settled()["status"]) == (1, 0, "failed")
    assert api("retry_runs", flow="refund", confirm=counted["confirm"])["done"] == 1
    api("send_message", thread=thread, topic="note", value={"a": None}, id="once")
    assert settled()["value"] == [30, {"a": None}]

    first = api("list_steps", thread=thread, limit=1)
    rest = api("list_steps", thread=thread, after=first["after"])
    assert (len(first["steps"] + rest["steps"]), rest["after"]) == (first["count"], None)
    [child] = api("list_children", thread=thread)["runs"]
    assert child["parent"] == thread
    assert len(api("list_runs_of_thread", thread=thread)["runs"]) == 1
    assert api("get_conversation", thread=thread)["messages"] == []
    assert '"status": "done"' in api("follow_run", thread=thread)

    api("fork_run", thread=thread, new_thread="copy", before="interrupt")
    api("redo_run", thread=thread, step="interrupt")
    assert settled("copy")["status"] == settled()["status"] == "paused"
    page = api("list_runs", status=["paused"], limit=1)
    [last] = api("list_runs", status=["paused"], before=page["before"])["runs"]
    assert [page["runs"][0]["thread_id"], last["thread_id"]] == ["copy", thread]
    assert api("count_runs", since="1h")["by_flow"] == {
        "refund": {"paused": 2},
        "audit": {"done": 1},
    }
    fleet = api("list_workers")
    assert [len(fleet[name]) for name in ("workers", "schedules", "queues", "limits")] == [
        1,
        1,
        2,
        1,
    ]
    counted = api("cancel_runs", label=["team=a"])
    assert api("cancel_run", thread="copy")["run"]["status"] == "cancelled"
    report = api("cancel_runs", label=["team=a"], confirm=counted["confirm"])
    assert (report["count"], report["done"], report["changed"]) == (2, 1, 1)
    api("get_description")
    assert api.served == api.operations.keys()


@pytest.mark.slow
def test_the_description_is_valid_and_has_every_route(client):
    from openapi_spec_validator import validate

    spec = client.get("/api/openapi.json").json()
    validate(spec)
    described = {(method.upper(), path) for path, of in spec["paths"].items() for method in of}
    routes = {(m, r.path) for r in ROUTES for m in r.methods - {"HEAD"} if "/api/" in r.path}
    assert described == routes


@pytest.mark.parametrize(("mount", "url"), [("", "/"), ("/a b/{tenant}", "/a%20b/x")])
def test_the_description_names_the_mount(db, mount, url):
    app = Starlette(routes=[Mount(mount, flowfn.ui.app(db, authorize=anyone))])
    with TestClient(app) as client:
        spec = client.get(f"{url.rstrip('/')}/api/openapi.json").json()
    assert spec["servers"] == [{"url": url}]


def test_a_bad_request_is_explained_by_field_and_stores_nothing(client):
    api = Api(client)
    error = api("start_run", 422, arg=[1], kwargs=[], priority="high", thread="\0", labels={"a": 1})
    assert error["fields"].keys() == {"flow", "arg", "kwargs", "priority", "thread", "labels"}
    assert api("list_runs", 422, limit="ten", status=["gone"])["fields"].keys() == {
        "limit",
        "status",
    }
    assert api("get_run", 422, thread="t", wait="NaN")["fields"].keys() == {"wait"}
    assert api("get_run", 404, thread="t")["type"] == "UnknownThread"
    assert api("cancel_runs", 422, flow="", status=[])["fields"].keys() == {"flow", "status"}
    assert api("cancel_runs", 422, flow=None)["fields"].keys() == {"flow"}
    assert client.post("/api/runs/cancel?flow=a", json={}).status_code == 422
    for text in ("[1e999]", '[{"a": 1, "a": 2}]', "[" * 400 + "]" * 400):
        body, headers = f'{{"flow": "f", "args": {text}}}', {"content-type": "application/json"}
        assert client.post("/api/runs", content=body, headers=headers).status_code == 400
    for reply in (client.get("/api/run/cancel"), client.get("/api/nowhere")):
        assert reply.json()["error"].keys() == {"type", "message", "fields"}
    assert api("count_runs")["count"] == 0


def test_a_user_sees_and_changes_only_what_is_allowed(connect, db):
    def own_team(request, action, thread):
        return "bo" if thread is None or thread.labels.get("team") == "b" else None

    refund, _ = flows(db, [])
    for team in "ab":
        refund.thread(team, labels={"team": team}).run(1)
    api = Api(connect(db, own_team))
    assert [each["thread_id"] for each in api("list_runs")["runs"]] == ["b"]
    assert [each["thread_id"] for each in api("list_questions")["questions"]] == ["b"]
    assert api("count_runs")["count"] == api("cancel_runs")["count"] == 1
    needed = {"flow": "refund", "id": "i", "value": 1, "topic": "t", "new_thread": "n"}
    for name, (method, path, _) in api.operations.items():
        operation = api.spec["paths"][path][method]
        body = operation.get("requestBody", {}).get("content", {}).get("application/json")
        in_query = [each["name"] for each in operation.get("parameters", ()) if each["required"]]
        required = body["schema"]["required"] if body else in_query
        if "thread" in required or name == "start_run":
            api(name, 403, thread="a", **{key: needed[key] for key in needed if key in required})
    api("start_run", 403, flow="refund", thread="a", labels={"team": "b"})
    api("start_run", 403, flow="refund", thread="b", labels={"team": "a"})
    api("start_run", 201, flow="refund", labels={"team": "b"})
    assert refund.thread("a").outcome().status == "paused"


@pytest.mark.slow
def test_an_agents_tool_call_is_approved_and_read_in_its_conversation(client, db):
    from langchain_core.messages import AIMessage

    from flowfn.agents import ScriptedModel, create_agent
    from flowfn.agents.middleware import HumanInTheLoopMiddleware

    def pay(amount: int) -> str:
        """Pay an amount."""
        return f"paid {amount}"

    call = AIMessage("", tool_calls=[{"id": "1", "name": "pay", "args": {"amount": 5}}])
    review = HumanInTheLoopMiddleware({"pay": True})
    agent = create_agent(
        ScriptedModel([call, "Done."]), [pay], middleware=[review], checkpointer=db
    )
    api, worker = Api(client), Worker(agent)
    api("start_run", 201, flow="agent", thread="t", args=[{"messages": "Pay five."}])
    worker.run(until_idle=True)
    [question] = api("list_questions")["questions"]
    api(
        "answer_question", thread="t", id=question["id"], value={"decisions": [{"type": "approve"}]}
    )
    worker.run(until_idle=True)
    asked, called, said = api("get_conversation", thread="t")["messages"]
    texts = asked["text"], called["calls"][0]["result"]["text"], said["text"]
    assert texts == ("Pay five.", "paid 5", "Done.")


def test_a_run_with_no_view_gives_its_preview(connect):
    import pickle

    saver = flowfn.InMemorySaver(serializer=pickle)
    Api(connect(saver))("start_run", 201, flow="twice", thread="t", args=[[1]])
    Worker(entrypoint(lambda n: 2 * n, checkpointer=saver, name="twice")).run(until_idle=True)
    run = Api(connect(saver))("get_run", thread="t")
    assert (run["value"], run["value_is_whole"], run["summary"]) == (None, False, "[1, 1]")
