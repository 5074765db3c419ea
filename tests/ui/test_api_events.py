"""Stored streams, as a client follows them by server-sent events."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
from typing import TypedDict

import httpx
import pytest
import uvicorn

import flowfn.ui
from flowfn import (
    UsageError,
    Worker,
    continue_as_new,
    entrypoint,
    get_stream_writer,
    interrupt,
    task,
)
from flowfn.graph import START, StateGraph
from tests.ui.conftest import anyone


def parse(lines):
    """Each event's id, kind and data."""
    fields = {}
    for line in lines:
        name, _, value = line.partition(": ")
        fields[name] = value
        if not line and "event" in fields:
            yield fields["id"], fields["event"], json.loads(fields["data"])
            fields = {}


def events_of(client, after=None, thread="t", **query):
    headers = {"Last-Event-ID": after} if after else {}
    reply = client.get("/api/run/events", params={"thread": thread, **query}, headers=headers)
    assert reply.is_success, reply.text
    return list(parse(reply.text.split("\n")))


def brief(events):
    def about(kind, data):
        if kind == "step":
            return f"{data['kind']} {data['step']['name'].rpartition('.')[2]}"
        return data["status"] if kind == "status" else data.get("data", kind)

    return [about(kind, data) for _, kind, data in events]


def say(text):
    get_stream_writer()(text)
    return len(text)


@pytest.mark.parametrize("durability", ["sync", "exit"])
def test_a_reader_can_pick_up_after_any_event(connect, saver, durability):
    @entrypoint(checkpointer=saver, store_stream=True)
    def flow(again):
        say("before")
        size = task(say)("inside\n\0\ud800").result()
        say("after")
        return continue_as_new(False) if again else size

    flow.thread("t", durability=durability).run(True)
    client, first = connect(saver), flow.thread("t").runs()[0].run_id
    events = events_of(client, run_id=first)
    told = [each for each in brief(events) if each not in ("running", "started say")]
    one = ["attempt", "before", told[2], "ended say", {"say": 9}, "after"]
    assert told == [*one, *one, "done"]
    assert told[2].startswith("inside\n")
    assert events[-1][2]["run"]["value"] == 9
    for place, (id, *_) in enumerate(events):
        assert events_of(client, id) == events[place + 1 :]
    last = {"Last-Event-ID": events[-1][0]}
    assert client.get("/api/run/events?thread=t", headers=last).status_code == 204
    assert client.get("/api/run/events?thread=t&after=x").status_code == 400

    flow.thread("t").delete()
    left = saver._saver.read(lambda t: t.rows("SELECT run FROM flowfn_chunks"), may_block=True)
    assert left.result() == []


def test_a_flow_that_has_not_opted_in_gives_its_steps_and_status(client, db):
    entrypoint(lambda: task(say)("unheard").result(), checkpointer=db).thread("t").run()
    assert [e for e in brief(events_of(client)) if e != "started say"] == [
        *("running", "ended say", "done")
    ]


def test_many_chunks_share_few_rows_and_keep_their_order(client, db):
    @entrypoint(checkpointer=db, store_stream=["custom"])
    async def flow():
        for n in range(5000):
            get_stream_writer()(n)

    flow.thread("t").run()
    assert [e for e in brief(events_of(client)) if isinstance(e, int)] == list(range(5000))
    rows = db._saver.read(lambda t: t.rows("SELECT last FROM flowfn_chunks"), may_block=True)
    assert len(rows.result()) < 1000


def test_a_stream_that_grows_too_large_ends_with_a_word(client, db, monkeypatch):
    monkeypatch.setattr("flowfn._streams.recording.MOST_CHARACTERS", 1000)
    flow = entrypoint(lambda: [say("x" * 400) for _ in "abcd"], checkpointer=db, store_stream=True)
    flow.thread("t").run()
    kinds = [kind for _, kind, _ in events_of(client) if kind != "status"]
    assert kinds == ["attempt", "custom", "custom", "overflow"]


def test_the_option_is_checked():
    with pytest.raises(UsageError, match="store_stream="):
        entrypoint(lambda: 1, store_stream=["values"])


def test_a_graph_is_started_by_name_and_followed(client, db):
    class State(TypedDict):
        n: int

    builder = StateGraph(State).add_node("grow", lambda state: {"n": state["n"] + say("hi")})
    graph = builder.add_edge(START, "grow").compile(db, name="count", store_stream=True)
    client.post("/api/runs", json={"flow": "count", "thread": "t", "args": [{"n": 1}]})
    Worker(graph).run(until_idle=True)
    events = events_of(client)
    chunks = [(kind, data["data"]) for _, kind, data in events if "data" in data]
    assert chunks == [("custom", "hi"), ("updates", {"grow": {"n": 3}})]
    assert events[-1][2]["run"]["value"] == {"n": 3}


@pytest.mark.slow
def test_an_agent_is_started_by_name_and_its_tokens_are_stored(client, db):
    from langchain_core.language_models.fake_chat_models import GenericFakeChatModel

    from flowfn.agents import create_agent

    model = GenericFakeChatModel(messages=iter(["It is sunny"]))
    agent = create_agent(model, checkpointer=db, store_stream=True)
    asked = {"messages": [{"role": "user", "content": "Weather?"}]}
    client.post("/api/runs", json={"flow": "agent", "thread": "t", "args": [asked]})
    Worker(agent).run(until_idle=True)
    events = events_of(client)
    tokens = [data["data"] for _, kind, data in events if kind == "messages"]
    assert [each["content"] for each in tokens if each["content"]] == [
        "It",
        " ",
        "is",
        " ",
        "sunny",
    ]
    assert len({(each["id"], each["node"]) for each in tokens}) == 1
    assert events[-1][2]["run"]["value"]["messages"][-1]["content"] == "It is sunny"
    said = client.get("/api/run/conversation?thread=t").json()["messages"]
    assert len(said) == 2


WORKER = """
import os, sys, threading
from flowfn import Worker, entrypoint, get_stream_writer, task

@task
def speak(word):
    get_stream_writer()(word)
    if word == sys.argv[2]:
        threading.Event().wait()

@entrypoint(checkpointer=sys.argv[1], name="talk", store_stream=["custom"])
def talk():
    speak("one").result()
    speak("two").result()

Worker(talk).run(until_idle=True)
"""


@pytest.mark.slow
def test_after_a_kill_only_the_step_in_flight_speaks_again(db, serve):
    command = [sys.executable, "-c", WORKER, os.fspath(db.path)]
    with httpx.Client(base_url=serve(db), timeout=30) as http:
        http.post("/api/runs", json={"flow": "talk", "thread": "t"})
        before = []
        with subprocess.Popen([*command, "two"]) as worker:
            try:
                with http.stream("GET", "/api/run/events?thread=t") as reply:
                    for event in parse(reply.iter_lines()):
                        before.append(event)
                        if event[2].get("data") == "two":
                            break
            finally:
                worker.send_signal(signal.SIGKILL)
        subprocess.run([*command, "none"], check=True)
        after = events_of(http, before[-1][0])
        chunks = [event for event in before + after if event[1] in ("custom", "attempt")]
        assert brief(chunks) == ["attempt", "one", "two", "attempt", "two"]
        assert chunks[2][2]["step_id"] == chunks[4][2]["step_id"] != chunks[1][2]["step_id"]
        assert [e[1:] for e in events_of(http) if e[1] in ("custom", "attempt")] == [
            event[1:] for event in chunks
        ]


@pytest.mark.slow
def test_streams_end_with_their_reader_their_access_and_their_server(db, monkeypatch):
    monkeypatch.setattr("flowfn.ui._api_events.SECONDS_BETWEEN_CHECKS", 0)
    entrypoint(lambda: interrupt("Go?"), checkpointer=db).thread("t").run()
    ended, barred = threading.Semaphore(0), []
    inner = flowfn.ui.app(
        db,
        authorize=lambda *asked: None if barred else anyone(*asked),
        is_stopping=lambda: server.should_exit,
    )

    async def app(scope, receive, send):
        await inner(scope, receive, send)
        ended.release()

    listener = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/api/run/events?thread=t"
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", lifespan="off"))
    thread = threading.Thread(target=server.run, args=[[listener]])
    thread.start()

    def follow(then):
        with httpx.stream("GET", url, timeout=30) as reply:
            events = parse(reply.iter_lines())
            assert any(data.get("status") == "paused" for _, _, data in events)
            if then is not None:
                then()
                assert list(events) == []
        assert ended.acquire(timeout=30)

    try:
        follow(None)
        follow(lambda: barred.append(True))
        barred.clear()
        follow(lambda: setattr(server, "should_exit", True))
    finally:
        server.should_exit = True
        thread.join()
