"""Subagents, compaction and crashes."""

import os
import signal
import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path

import pytest
from langchain_core.messages import AIMessage
from pydantic import BaseModel

from flowfn import Command, UsageError
from flowfn.agents import (
    FilesystemBackend,
    ScriptedModel,
    ToolRuntime,
    create_agent,
    create_deep_agent,
)
from flowfn.agents.middleware import SummarizationMiddleware

GO = {"messages": "Go"}
ON = {"configurable": {"thread_id": "1"}}


def tasks(*descriptions, to="general-purpose"):
    return [("task", {"description": each, "subagent_type": to}) for each in descriptions]


def team(**scripts):
    """One model for all agents. Each follows the script that its first message names."""

    def reply(messages):
        name = next(each.text for each in messages if each.type == "human")
        step = scripts[name][sum(each.type == "ai" for each in messages)]
        return step(messages) if callable(step) else step

    return ScriptedModel(reply)


def last(messages):
    return messages[-1].text


def results(state):
    return [message.text for message in state["messages"] if message.type == "tool"]


def edit(old, new):
    return "edit_file", {"file_path": "/f", "old_string": old, "new_string": new}


DELETE = ("delete_file", {"file_path": "/a"})


def test_a_report_outlasts_an_empty_last_turn():
    call = {"name": "ls", "args": {}, "id": "c"}
    model = team(Go=[tasks("Look"), "Done"], Look=[AIMessage("It is 7.", tool_calls=[call]), " "])
    assert results(create_deep_agent(model).invoke(GO)) == ["It is 7."]


def test_a_subagents_deletion_holds():
    model = team(Go=[tasks("Delete"), "Done"], Delete=[DELETE, "Gone"])
    state = create_deep_agent(model).invoke({**GO, "files": {"/a": "A", "/b": "B"}})
    assert list(state["files"]) == ["/b"]


@pytest.mark.parametrize("order", [("Delete", "Write"), ("Write", "Delete")])
def test_a_change_outlasts_a_deletion_beside_it(order):
    write = ("write_file", {"file_path": "/a", "content": "New"})
    model = team(Go=[tasks(*order), last], Delete=[DELETE, "Gone"], Write=[write, "Written"])
    state = create_deep_agent(model).invoke({**GO, "files": {"/a": "A"}})
    assert state["files"] == {"/a": {"content": "New", "encoding": "utf-8"}}
    assert "The changed file is kept" in last(state["messages"])


@pytest.mark.parametrize(("more", "is_asked"), [({}, True), ({"delete_file": False}, False)])
def test_a_review_of_changes_covers_deletion(saver, more, is_asked):
    options = {"interrupt_on": {"write_file": True, **more}, "checkpointer": saver}
    agent = create_deep_agent(ScriptedModel([DELETE, "Done"]), **options)
    state = agent.invoke({**GO, "files": {"/a": "A"}}, ON)
    assert ("__interrupt__" in state, "/a" in state["files"]) == (is_asked, is_asked)


@pytest.mark.parametrize("is_async", [False, True])
async def test_subagents_run_at_once_with_their_own_messages_and_shared_files(is_async):
    both = threading.Barrier(2, timeout=30)

    def meet(runtime: ToolRuntime):
        """Wait for the other."""
        both.wait()
        return f"{runtime.context} {[each.type for each in runtime.state['messages']]}"

    def script(name):
        return [[("write_file", {"file_path": name, "content": name}), ("meet", {})], last]

    model = team(Go=[tasks("a", "b"), ("ls", {}), "Done"], a=script("a"), b=script("b"))
    agent, given = create_deep_agent(model, [meet]), {**GO, "files": {"old": "text"}}
    if is_async:
        state = await agent.ainvoke(given, context="ctx")
    else:
        state = agent.invoke(given, context="ctx")
    assert results(state) == ["ctx ['human', 'ai']"] * 2 + ["/a\n/b\n/old"]
    assert ["task" in each["tools"] for each in model.bindings].count(True) == 3


@pytest.mark.parametrize("is_async", [False, True])
async def test_approvals_of_parallel_subagents_reach_the_caller(saver, is_async):
    paid = []

    def pay(to: str):
        """Pay."""
        paid.append(to)
        return "Paid"

    scripts = {name: [("pay", {"to": name}), last] for name in "ab"}
    model = team(Go=[tasks("a", "b"), "Done"], **scripts)
    agent = create_deep_agent(model, [pay], interrupt_on={"pay": True}, checkpointer=saver)

    async def call(input):
        return await agent.ainvoke(input, ON) if is_async else agent.invoke(input, ON)

    waiting = (await call(GO))["__interrupt__"]
    ids = {each.value["action_requests"][0]["args"]["to"]: each.id for each in waiting}
    state = await call(Command(resume={ids["b"]: {"decisions": [{"type": "approve"}]}}))
    assert [each.id for each in state["__interrupt__"]] == [ids["a"]] and paid == ["b"]
    state = await call(Command(resume={"decisions": [{"type": "reject"}]}))
    assert "rejected" in results(state)[0] and results(state)[1] == "Paid"
    assert paid == ["b"] and len(model.requests) == 6


def test_two_subagents_versions_of_a_file_in_the_state_are_both_kept():
    model = team(
        Go=[tasks("a", "b"), ("ls", {}), "Done"], a=[edit("1", "a"), "A"], b=[edit("2", "b"), "B"]
    )
    state = create_deep_agent(model).invoke({**GO, "files": {"/f": "1 2"}})
    assert {p: f["content"] for p, f in state["files"].items()} == {
        "/f": "a 2",
        "/f.conflict-1": "1 b",
    }
    _, note = [message.text for message in state["messages"] if message.type == "human"]
    assert "/f.conflict-1 holds the other's" in note


def test_many_subagents_edits_of_a_file_in_a_folder_all_arrive(tmp_path):
    (tmp_path / "f").write_text("abcdefgh")
    scripts = {name: [edit(name, name.upper()), last] for name in "abcdefgh"}
    model = team(Go=[tasks(*scripts), "Done"], **scripts)
    create_deep_agent(model, backend=FilesystemBackend(tmp_path)).invoke(GO)
    assert (tmp_path / "f").read_text() == "ABCDEFGH"


class Count(BaseModel):
    n: int


def test_kinds_of_subagent():
    counter = ScriptedModel([("Count", {"n": 3})])
    subagents = [
        {"name": "typed", "description": "Counts", "model": counter, "response_format": Count},
        {"name": "own", "description": "Echoes", "runnable": create_agent(ScriptedModel([last]))},
    ]
    calls = [*tasks("x", to="typed"), *tasks("echo", to="own"), *tasks("x", to="nobody")]
    agent = create_deep_agent(ScriptedModel([calls, "Done"]), subagents=subagents)
    typed, own, unknown = results(agent.invoke(GO))
    assert (typed, own) == ('{"n":3}', "echo") and "general-purpose, typed, own" in unknown


@pytest.mark.parametrize(
    "subagents, advice",
    [
        ([{"name": "a"}], "a 'description'"),
        ([{"name": "a", "description": "b"}] * 2, "Rename one"),
        ([{"name": "a", "description": "b", "prompt": "c"}], "system_prompt"),
    ],
)
def test_a_subagent_is_checked(subagents, advice):
    with pytest.raises((UsageError, TypeError), match=advice):
        create_deep_agent(ScriptedModel([]), subagents=subagents)


def test_a_long_history_stays_within_the_models_limit():
    rounds = []

    def fetch():
        """Fetch."""
        rounds.append(1)
        return "x" * 600

    def reply(messages):
        assert sum(len(each.text) for each in messages) < 4 * 1000
        if "<conversation>" in last(messages):
            return "Notes"
        return ("fetch", {}) if len(rounds) < 20 else "Done"

    model = ScriptedModel(reply, profile={"max_input_tokens": 1000})
    messages = create_deep_agent(model, [fetch]).invoke(GO)["messages"]
    assert messages[0].text.endswith("Notes") and messages[1].type == "ai" and len(rounds) == 20


def test_middleware_replaces_the_default_of_its_name():
    sizes = {"trigger": ("messages", 2), "keep": ("messages", 1)}
    summary = SummarizationMiddleware(ScriptedModel(["Mine"]), **sizes)
    agent = create_deep_agent(ScriptedModel(["Done"]), middleware=[summary])
    assert agent.invoke({"messages": ["a", "b"]})["messages"][0].text.endswith("Mine")


KILLED = """
import os, pathlib, signal, threading
from flowfn.agents import FilesystemBackend, ScriptedModel, create_deep_agent
from flowfn.agents.middleware import (
    ModelFallbackMiddleware, SummarizationMiddleware, ToolRetryMiddleware)

b_waits = threading.Event()

def note(what):
    with open("log", "a") as log:
        log.write(what + "\\n")
    return pathlib.Path("log").read_text().splitlines().count(what)

def die_once(where):
    if note(where) == 1:
        os.kill(os.getpid(), signal.SIGKILL)

def flaky():
    "Fail, and then be killed in the retry."
    if note("flaky") == 1:
        raise OSError
    b_waits.wait()
    die_once("retry")

def hold():
    "Be in flight at the first kill."
    b_waits.set()
    if note("hold") == 1:
        threading.Event().wait()

def replace(*args, real=os.replace):
    real(*args)
    die_once("replace")

def down(messages):
    note("down " + messages[-1].text[:6])
    return OSError()

def summarize(messages):
    note("summary")
    return "a"

def reply(messages):
    who = next(each.text for each in messages if each.type == "human").split()[-1]
    after = messages[-1].name
    note(f"model {who} {after}")
    tasks = [("task", {"description": each, "subagent_type": each}) for each in "ab"]
    edit = {"file_path": "/f", "old_string": "x", "new_string": "xy"}
    return {
        ("Go", None): tasks, ("Go", "task"): ("edit_file", edit),
        ("a", None): ("read_file", {"file_path": "/f"}), ("a", "read_file"): ("flaky", {}),
        ("b", None): ("hold", {}),
    }.get((who, after), "Done")

pathlib.Path.replace = replace
middleware = [
    SummarizationMiddleware(ScriptedModel([]), summarizer=summarize, trigger=("messages", 3),
                            keep=("messages", 2)),
    ModelFallbackMiddleware(ScriptedModel(reply)),
    ToolRetryMiddleware(initial_delay=0),
]
subagents = [
    {"name": "a", "description": "a", "model": ScriptedModel(down), "middleware": middleware},
    {"name": "b", "description": "b"},
]
agent = create_deep_agent(ScriptedModel(reply), [flaky, hold], subagents=subagents,
                          backend=FilesystemBackend("files"), checkpointer="runs.db")
print(agent.thread("1").run({"messages": "Go"}).value["messages"][-1].text)
"""


@pytest.mark.slow
def test_sigkill_in_a_subagent_and_then_in_an_edit_repeats_nothing_finished(tmp_path):
    (tmp_path / "files").mkdir()
    (tmp_path / "files" / "f").write_text("x")
    (tmp_path / "job.py").write_text(KILLED)
    env = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    for code in (-signal.SIGKILL, -signal.SIGKILL, 0):
        done = subprocess.run(
            [sys.executable, "job.py"], cwd=tmp_path, env=env, capture_output=True
        )
        assert done.returncode == code, done.stderr.decode()
    assert done.stdout == b"Done\n" and (tmp_path / "files" / "f").read_text() == "xy"
    calls = Counter((tmp_path / "log").read_text().splitlines())
    # Only what was in flight ran again, and each summary is of another part of the history.
    assert {call: n for call, n in calls.items() if n > 1} == {
        "flaky": 3,
        "retry": 2,
        "hold": 2,
        "summary": 2,
    }
    assert sum(call.startswith("model") for call in calls) == 8
    assert sum(call.startswith("down") for call in calls) == 3
