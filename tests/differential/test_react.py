"""`create_react_agent` and `ToolNode`, against LangGraph's."""

from dataclasses import dataclass, replace
from typing import Annotated

import pytest
from langchain_core.messages import AIMessage, SystemMessage, ToolMessage
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnableConfig, RunnableLambda
from langchain_core.tools import InjectedToolArg, InjectedToolCallId, tool
from pydantic import BaseModel

from flowfn.agents import ScriptedModel
from tests.differential import graphs, harness  # noqa: F401
from tests.differential.agents import HI, THREAD, plain
from tests.differential.harness import same

for name in ("create_react_agent", "ValidationNode"):
    harness.add_name(name, langgraph="langgraph.prebuilt", flowfn="flowfn.agents")
harness.add_name(
    "AgentStatePydantic",
    langgraph="langgraph.prebuilt.chat_agent_executor",
    flowfn="flowfn.agents.chat_agent_executor",
)

pytestmark = pytest.mark.filterwarnings("ignore:(create_react_agent|ValidationNode|AgentState)")

ADD = ("add", {"a": 1, "b": 2})


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def echo(messages):
    return "|".join(each.text for each in messages)


def react(lib, script, tools=(), **options):
    options = {"checkpointer": lib.InMemorySaver(), **options}
    return lib.create_react_agent(ScriptedModel(script), tools, **options)


def asking_for(*calls):
    calls = [{"name": name, "args": args, "id": str(n)} for n, (name, args) in enumerate(calls)]
    return {"messages": [AIMessage("", tool_calls=calls)]}


def alone(lib, node):
    builder = lib.StateGraph(lib.MessagesState).add_node("tools", node)
    return builder.add_edge(lib.START, "tools").compile()


@same
def test_the_updates_of_both_versions(lib):
    agents = [react(lib, [[ADD, ADD], "Done"], [add], version=v, name="Al") for v in ("v1", "v2")]
    return [sorted(plain(each.stream(HI, THREAD)), key=repr) for each in agents]


@same
async def test_each_form_of_prompt(lib):
    def remembering(state, config, store):
        store.put(("seen",), "thread", {"id": config["configurable"]["thread_id"]})
        return [("system", store.get(("seen",), "thread").value["id"]), *state["messages"]]

    async def later(state):
        return SystemMessage("Later") + state["messages"]

    template = ChatPromptTemplate([("system", "{remaining_steps}"), ("placeholder", "{messages}")])
    prompts = ["Text", SystemMessage("Message"), remembering, later, template]
    agents = [react(lib, echo, prompt=each, store=lib.InMemoryStore()) for each in prompts]
    return [plain(await each.ainvoke(HI, {**THREAD, "recursion_limit": 9})) for each in agents]


@same
def test_a_model_chosen_by_the_context(lib):
    @dataclass
    class Context:
        reply: str

    def choose(state, runtime):
        return ScriptedModel([ADD, runtime.context.reply])

    agent = lib.create_react_agent(choose, [add], context_schema=Context)
    return plain(agent.invoke(HI, context={"reply": "Chosen"}))


@same
def test_hooks_and_a_structured_response(lib):
    class Verdict(BaseModel):
        text: str

    class Judging(ScriptedModel):
        def with_structured_output(self, schema):
            return RunnableLambda(lambda messages: schema(text=echo(messages)))

    def refuse(state):
        calls = state["messages"][-1].tool_calls
        return {"messages": [ToolMessage("No", tool_call_id=each["id"]) for each in calls[:1]]}

    model = Judging([[ADD, ADD], ADD, echo])
    agent = lib.create_react_agent(
        model,
        [add],
        pre_model_hook=lambda state: {"llm_input_messages": state["messages"][1:] or ["Other"]},
        post_model_hook=refuse,
        response_format=("Judge", Verdict),
    )
    state, edges = agent.invoke(HI), agent.get_graph().edges
    return plain(state["messages"]), state["structured_response"].text, sorted(map(tuple, edges))


@same
def test_a_call_that_is_edited_at_a_breakpoint(lib):
    agent = react(lib, [ADD, echo], [add], interrupt_before=["tools"])
    asked = agent.invoke(HI, THREAD)["messages"][-1]
    waits_for = agent.get_state(THREAD).next
    asked.tool_calls[0]["args"]["b"] = 40
    agent.update_state(THREAD, {"messages": [asked]})
    return waits_for, plain(agent.invoke(None, THREAD))


@same
def test_a_result_that_is_supplied_at_a_breakpoint(lib):
    agent = react(lib, [ADD, echo], [add], interrupt_before=["tools"])
    agent.invoke(HI, THREAD)
    result = ToolMessage("By hand", tool_call_id="call_0_0")
    agent.update_state(THREAD, {"messages": [result]}, as_node="tools")
    return plain(agent.invoke(None, THREAD))


@same
def test_a_tool_that_asks_and_sets_a_pydantic_state(lib):
    class State(lib.AgentStatePydantic):
        user: str = "nobody"

    def rename(
        user: Annotated[str, lib.InjectedState("user")], id: Annotated[str, InjectedToolCallId]
    ):
        """Ask for a name."""
        result = ToolMessage(f"Was {user}", tool_call_id=id)
        return lib.Command(update={"user": lib.interrupt("Name?"), "messages": [result]})

    agent = react(lib, [[("rename", {}), ADD], "Done"], [rename, add], state_schema=State)
    return [plain(agent.invoke(each, THREAD)) for each in (HI, lib.Command(resume="Ada"))]


@same
def test_a_tool_that_returns_directly(lib):
    return plain(react(lib, [ADD], [tool(add, return_direct=True)]).invoke(HI, THREAD))


@same
async def test_agents_that_hand_over(lib):
    def to_bob(state: Annotated[dict, lib.InjectedState], id: Annotated[str, InjectedToolCallId]):
        """Hand over."""
        messages = [*state["messages"], ToolMessage("Over", tool_call_id=id, name="to_bob")]
        return lib.Command(goto="bob", graph=lib.Command.PARENT, update={"messages": messages})

    def ask() -> str:
        """Ask."""
        return lib.interrupt("Sure?")

    script = [("to_bob", {}), ("ask", {}), echo]
    builder = lib.StateGraph(lib.MessagesState).add_edge(lib.START, "alice")
    for name, tools in (("alice", [to_bob]), ("bob", [ask])):
        builder.add_node(react(lib, script, tools, name=name, checkpointer=None))
    team = builder.compile(lib.InMemorySaver())
    return [plain(await team.ainvoke(each, THREAD)) for each in (HI, lib.Command(resume="Yes"))]


@same
def test_the_tools_can_be_found_in_the_graph(lib):
    agent = react(lib, [], [add])
    nodes = agent.nodes["tools"].bound, agent.get_graph().nodes["tools"].data
    return [list(each.tools_by_name) for each in nodes]


@same
def test_a_tool_node_with_fallbacks(lib):
    def fail():
        """Fail."""
        raise KeyError("gone")

    def explain(state):
        return {"messages": [ToolMessage(repr(state["error"]), tool_call_id="0")]}

    node = lib.ToolNode([fail]).with_fallbacks([RunnableLambda(explain)], exception_key="error")
    return plain(alone(lib, node).invoke(asking_for(("fail", {}))))


@same
async def test_a_tool_node_with_a_config_and_retries(lib):
    tries = []

    def flaky(config: RunnableConfig):
        """Fail once."""
        tries.append(1)
        return [config["configurable"]["user"], str(1 / (len(tries) - 1))]

    node = lib.ToolNode([flaky]).with_config(user="Zoë").with_retry(wait_exponential_jitter=False)
    return plain(await alone(lib, node).ainvoke(asking_for(("flaky", {}))))


@same
def test_a_wrapper_that_fails_or_changes_the_runtime(lib):
    def whose(runtime: Annotated[object | None, InjectedToolArg()] = None):
        """Name the context."""
        return runtime.context

    def wrap(request, handler):
        if request.tool.name == "add":
            raise PermissionError
        return handler(request.override(runtime=replace(request.runtime, context="Mine")))

    node = lib.ToolNode([whose, add], wrap_tool_call=wrap, handle_tool_errors="Refused")
    return plain(alone(lib, node).invoke(asking_for(("whose", {}), ADD)))


@same
def test_tools_that_steer_a_graph(lib):
    def both(id: Annotated[str, InjectedToolCallId]):
        """Answer, and lead on."""
        return [lib.Command(goto="one"), ToolMessage("Both", tool_call_id=id, name="both")]

    def leave():
        """Only lead on."""
        return lib.Command(goto="two")

    builder = lib.StateGraph(lib.MessagesState).add_node(lib.ToolNode([both, leave]))
    builder.add_node("one", lambda state: {"messages": ["One"]})
    builder.add_node("two", lambda state: {"messages": ["Two"]})
    graph = builder.add_edge(lib.START, "tools").compile()
    return plain(graph.invoke(asking_for(("both", {}), ("leave", {}))))


@same
def test_a_validation_node(lib):
    graph = alone(lib, lib.ValidationNode([add], format_error=lambda error, call, schema: "Bad"))
    messages = graph.invoke(asking_for(ADD, ("add", {"a": "x"})))["messages"]
    return [(each.text, each.additional_kwargs) for each in messages]


@same
async def test_the_tokens_and_events_of_a_run(lib):
    agent = react(lib, [ADD, "It is 3"], lib.ToolNode([add], tags=["sums"]), checkpointer=None)
    tokens = agent.astream(HI, stream_mode="messages")
    heard = [(message.text, about["langgraph_node"]) async for message, about in tokens]
    events = agent.astream_events(HI, version="v2", include_types=["tool", "chat_model"])
    return heard, [(each["event"], each["metadata"]["langgraph_node"]) async for each in events]
