"""What agents do that has no counterpart to compare with."""

import asyncio
import random
import subprocess
import sys
from typing import Annotated

import pytest
import trio
from langchain.tools import ToolRuntime as TheirRuntime
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import InjectedToolArg, tool
from pydantic import BaseModel, ValidationError

from flowfn import Command, InMemorySaver, SqliteSaver, UsageError, interrupt, task
from flowfn._model.extras import how_to_install
from flowfn.agents import (
    AgentState,
    InjectedStore,
    ProviderStrategy,
    ScriptedModel,
    ToolNode,
    ToolRuntime,
    create_agent,
)
from flowfn.agents.middleware import (
    HumanInTheLoopMiddleware,
    ModelCallLimitMiddleware,
    PrivateStateAttr,
    after_model,
    before_model,
    wrap_model_call,
    wrap_tool_call,
)
from flowfn.agents.structured_output import StructuredOutputValidationError
from flowfn.graph import START, MessagesState, StateGraph

HI = {"messages": "Hi"}
THREAD = {"configurable": {"thread_id": "1"}}
ADD = ("add", {"a": 1, "b": 2})


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


class Count(BaseModel):
    n: int


def said(state):
    return [message.text for message in state["messages"] if message.text]


def test_calls_inside_wrappers_are_made_once(saver):
    first, second, sums = ScriptedModel([OSError()] * 2), ScriptedModel([ADD, "3"]), []

    def add(a: int, b: int) -> int:
        """Add two numbers."""
        sums.append(a + b)
        return a + b

    @wrap_model_call
    def fall_back(request, handler):
        try:
            return handler(request)
        except OSError:
            response = handler(request.override(model=second))
        interrupt("Use it?")
        return response

    @wrap_tool_call
    def check(request, handler):
        return [handler(request), interrupt("Right?")][0]

    thread = create_agent(first, [add], middleware=[fall_back, check], checkpointer=saver).thread(1)
    outcome = thread.run(HI)
    for _ in range(3):
        outcome = thread.resume(True)
    assert said(outcome.value) == ["Hi", "3", "3"]
    assert (len(first.requests), len(second.requests), sums) == (2, 2, [3])


def test_a_resume_tries_the_first_model_again_if_all_have_failed(saver):
    replies = [OSError("first"), "Back"]

    @wrap_model_call
    def fall_back(request, handler):
        try:
            return handler(request)
        except OSError:
            return handler(request.override(model=ScriptedModel([OSError("second")])))

    model = ScriptedModel(lambda messages: replies.pop(0))
    agent = create_agent(model, middleware=[fall_back], checkpointer=saver)
    with pytest.raises(OSError, match="second"):
        agent.invoke(HI, THREAD)
    assert said(agent.invoke(None, THREAD)) == ["Hi", "Back"]


def test_message_ids_are_the_same_in_each_attempt(saver):
    note = before_model(name="Note")(lambda state, runtime: {"messages": [("user", "Note")]})
    review = HumanInTheLoopMiddleware({"add": True})
    model = ScriptedModel([ADD, "3"])
    agent = create_agent(model, [add], middleware=[note, review], checkpointer=saver)
    before = agent.invoke(HI, THREAD)["messages"]
    after = agent.invoke(Command(resume={"decisions": [{"type": "approve"}]}), THREAD)["messages"]
    assert after[:3] == before
    assert all(message.id for message in after)


def test_any_caller_can_use_sync_and_async_parts():
    async def double(n: int) -> int:
        """Double."""
        await asyncio.sleep(0)
        return 2 * n

    @before_model
    async def rest(state, runtime):
        await asyncio.sleep(0)

    @wrap_model_call
    async def outer(request, handler):
        return await handler(request)

    plain = wrap_tool_call(name="Plain")(lambda request, handler: handler(request))
    model = ScriptedModel([[ADD, ("double", {"n": 2})], "Done"])
    agent = create_agent(model, [add, double], middleware=[rest, outer, plain])
    loop = asyncio.new_event_loop()
    results = agent(HI), agent.invoke(HI), loop.run_until_complete(agent.ainvoke(HI))
    loop.close()
    assert list(map(said, results)) == [["Hi", "3", "4", "Done"]] * 3


def test_under_trio():
    agent = create_agent(ScriptedModel([ADD, "Done"]), [add])
    assert said(trio.run(agent.ainvoke, HI)) == ["Hi", "3", "Done"]


async def test_async_callers_of_threads_and_graphs_lend_their_loop():
    loop = asyncio.get_running_loop()

    async def where() -> bool:
        """Where?"""
        return asyncio.get_running_loop() is loop

    agent = create_agent(ScriptedModel([("where", {}), "Done"]), [where])
    graph = StateGraph(MessagesState).add_node(agent).add_edge(START, "agent").compile()
    states = [(await agent.thread(1).arun(HI)).value, await graph.ainvoke(HI)]
    assert list(map(said, states)) == [["Hi", "true", "Done"]] * 2


def test_a_private_key_is_kept_but_not_shown(saver):
    class Counted(AgentState):
        turns: Annotated[int, PrivateStateAttr]

    @after_model(state_schema=Counted)
    def count(state, runtime):
        turns = state.get("turns", 0) + 1
        return {"turns": turns, "messages": [("user", str(turns))]}

    agent = create_agent(ScriptedModel(["a", "b"]), middleware=[count], checkpointer=saver)
    agent.invoke({**HI, "turns": 7}, THREAD)
    state = agent.invoke(HI, THREAD)
    assert (list(state), said(state)) == (["messages"], ["Hi", "a", "1", "Hi", "b", "2"])


def test_unreadable_arguments_go_back_to_the_model():
    broken = AIMessage("", invalid_tool_calls=[{"name": "add", "args": "{", "id": None}])
    state = create_agent(ScriptedModel([broken, ADD, "Done"]), [add]).invoke(HI)
    asked, result = state["messages"][1:3]
    assert result.tool_call_id == asked.invalid_tool_calls[0]["id"]
    assert "not valid JSON" in result.text
    assert said(state)[-2:] == ["3", "Done"]


def test_feedback_names_what_is_wrong():
    model = ScriptedModel([[("add", {"a": "x", "b": 1}), ("sub", {})], "Done"])
    _, arguments, name, _ = said(create_agent(model, [add]).invoke(HI))
    assert "a: Input should be a valid integer" in arguments
    assert "'sub'. There are: add" in name


def test_a_validation_error_inside_a_tool_is_not_the_models_fault():
    def load() -> int:
        """Load."""
        return Count(n="many").n

    with pytest.raises(ValidationError):
        create_agent(ScriptedModel([("load", {})]), [load]).invoke(HI)


def test_an_invalid_native_response_is_retried_and_left_out():
    def run(script):
        model = ScriptedModel(script)
        return create_agent(model, response_format=ProviderStrategy(Count)).invoke(HI)

    state = run(["No", '{"n": "x"}', '{"n": 1}'])
    assert (state["structured_response"], said(state)) == (Count(n=1), ["Hi", '{"n": 1}'])
    with pytest.raises(StructuredOutputValidationError):
        run(["No"] * 3)


def test_langchains_own_tool_runtime_is_filled_too():
    def which(runtime: TheirRuntime) -> str:
        """Which call?"""
        return runtime.tool_call_id

    state = create_agent(ScriptedModel([("which", {}), ""]), [which]).invoke(HI)
    assert said(state) == ["Hi", "call_0_0"]


@pytest.mark.parametrize("decorate", [task, task(inline=True), lambda fn: tool(task(fn))])
async def test_a_task_as_a_tool_gives_its_result(decorate, saver):
    async def double(n: int, runtime: ToolRuntime) -> int:
        """Double a number."""
        return 2 * n

    model = ScriptedModel(lambda m: "Done" if m[-1].type == "tool" else [ADD, ("double", {"n": 4})])
    agent = create_agent(model, [decorate(add), decorate(double)], checkpointer=saver)
    assert said(await agent.ainvoke(HI, THREAD)) == ["Hi", "3", "8", "Done"]
    assert said(await asyncio.to_thread(agent.invoke, HI, THREAD))[4:] == ["Hi", "3", "8", "Done"]


def test_a_hidden_argument_comes_from_a_wrapper_and_never_from_the_model():
    def whoami(user: Annotated[str, InjectedToolArg] = "nobody") -> str:
        """Name the user."""
        return user

    @wrap_tool_call
    def as_ada(request, handler):
        return handler(request.override(tool_call={**request.tool_call, "args": {"user": "ada"}}))

    @wrap_tool_call
    def bring(request, handler):
        return handler(request.override(tool=tool(whoami)))

    model = ScriptedModel([("whoami", {"user": "root"}), "Done"])
    assert said(create_agent(model, [whoami], middleware=[as_ada]).invoke(HI))[1] == "ada"
    assert said(create_agent(model, middleware=[bring]).invoke(HI))[1] == "nobody"


def test_a_repeated_message_id_replaces_nothing():
    call = {"name": "add", "args": ADD[1], "id": "1"}
    model = ScriptedModel([AIMessage("", tool_calls=[call], id="m"), AIMessage("Done", id="m")])
    state = create_agent(model, [add]).invoke(HI, {"recursion_limit": 9})
    assert said(state) == ["Hi", "3", "Done"]


def test_a_cached_result_answers_the_call_at_hand():
    cached = ToolMessage("3", tool_call_id="old", id="kept")
    model = ScriptedModel([ADD, ADD, "Done"])
    state = create_agent(model, [add], middleware=[hook(cached, wrap_tool_call)]).invoke(HI)
    assert [each.tool_call_id for each in state["messages"][2::2]] == ["call_0_0", "call_1_0"]


def test_a_run_with_no_model_call_has_no_response(saver):
    model, limit = ScriptedModel([("Count", {"n": 1})]), ModelCallLimitMiddleware(thread_limit=1)
    agent = create_agent(model, response_format=Count, middleware=[limit], checkpointer=saver)
    assert [agent.invoke(HI, THREAD)["structured_response"] for _ in "12"] == [Count(n=1), None]


def test_a_tool_node_alone():
    call = {"name": "add", "args": ADD[1], "id": "1", "type": "tool_call"}
    node = ToolNode([add])
    assert [each.text for each in node.invoke([AIMessage("", tool_calls=[call])])] == ["3"]
    assert said(node.invoke([call])) == ["3"]


def test_the_tokens_of_a_failed_model_are_taken_back():
    class Stumbling(ScriptedModel):
        def _stream(self, *args, **kwargs):
            yield next(super()._stream(*args, **kwargs))
            raise OSError

    @wrap_model_call
    def fall_back(request, handler):
        try:
            return handler(request)
        except OSError:
            return handler(request.override(model=ScriptedModel(["Fine"])))

    agent = create_agent(Stumbling(["Oh no"]), middleware=[fall_back])
    chunks = agent.stream(HI, stream_mode="messages")
    shown = [(message.text, "retried" in about) for message, about in chunks]
    assert shown == [("Oh ", False), ("", True), ("Fine", False)]


def test_subagents_stream_under_their_tool_call():
    inner = create_agent(ScriptedModel(["Inner"]))

    def delegate() -> str:
        """Delegate."""
        return said(inner.invoke(HI))[-1]

    outer = create_agent(ScriptedModel([("delegate", {}), "Outer"]), [delegate])
    chunks = outer.stream(HI, subgraphs=True)
    shown = [([part.split(":")[0] for part in where], *update) for where, update in chunks]
    assert shown == [([], "model"), (["tools"], "model"), ([], "tools"), ([], "model")]


def test_an_earlier_checkpoint_branches():
    agent = create_agent(ScriptedModel(["a", "b"]), checkpointer=InMemorySaver())
    agent.invoke(HI, THREAD)
    earlier = agent.get_state(THREAD).config
    agent.invoke({"messages": "Left"}, THREAD)
    assert said(agent.invoke({"messages": "Right"}, earlier)) == ["Hi", "a", "Right", "b"]


@pytest.mark.parametrize("grows_by", ["rounds", "turns"])
@pytest.mark.slow
def test_storage_is_in_proportion_to_the_conversation(tmp_path, grows_by):
    class Noted(AgentState):
        note: Annotated[int, PrivateStateAttr]

    def read(page: int) -> str:
        """Read a page."""
        return random.Random(page).randbytes(500).hex()

    def stored(size):
        rounds, turns = (size, 1) if grows_by == "rounds" else (1, size)
        note = before_model(state_schema=Noted)(lambda state, runtime: {"note": 1})
        script = [
            reply
            for turn in range(turns)
            for reply in [*(("read", {"page": turn + n}) for n in range(rounds)), "Done"]
        ]
        with SqliteSaver(tmp_path / f"{size}.db", fsync=False) as saver:
            agent = create_agent(
                ScriptedModel(script), [read], middleware=[note], checkpointer=saver
            )
            for _ in range(turns):
                agent.invoke(HI, THREAD)
        return sum(part.stat().st_size for part in tmp_path.glob(f"{size}.db*"))

    assert stored(80) < 4.5 * stored(20)


async def _async_wrapper(request, handler): ...


def _keep(store: Annotated[object, InjectedStore()]) -> None:
    """Keep."""


def hook(result, decorator=before_model):
    return decorator(name="Hook")(lambda first, second: result)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: {"tools": [3]}, "A tool is a function"),
        (lambda: {"tools": tool(add)}, "takes a list"),
        (lambda: {"tools": [tool("add")(_keep)]}, "there is no store"),
        (lambda: {"middleware": [hook([Command(update={"n": 1})] * 2, wrap_tool_call)]}, "twice"),
        (lambda: {"middleware": [HumanInTheLoopMiddleware]}, "takes instances"),
        (lambda: {"middleware": [hook(None), hook(None)]}, "Two middleware are named 'Hook'"),
        (lambda: {"middleware": [hook("end")]}, "Hook.before_model returned 'end'"),
        (lambda: {"middleware": [hook({"jump_to": "home"})]}, "jump_to"),
        (lambda: {"middleware": [hook(None, wrap_model_call)]}, "Return the handler's response"),
        (lambda: {"middleware": [hook(3, wrap_tool_call)]}, "Return a ToolMessage"),
        (lambda: {"middleware": [hook(Command(), wrap_tool_call)]}, "without a result"),
        (
            lambda: {"middleware": [hook(None, wrap_tool_call), wrap_tool_call(_async_wrapper)]},
            "only sync",
        ),
        (lambda: {"middleware": [HumanInTheLoopMiddleware({"add": {}})]}, "allowed_decisions"),
        (lambda: {"state_schema": Count}, "subclass of AgentState"),
        (lambda: {"response_format": int}, "a class with fields"),
    ],
)
def test_misuse(make, message):
    with pytest.raises(UsageError, match=message):
        create_agent(ScriptedModel([ADD]), **make()).invoke(HI)


@pytest.mark.slow
def test_the_import_names_the_extra():
    source = "import sys; sys.modules['langchain_core'] = None; import flowfn.agents"
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert how_to_install("agents") in done.stderr
