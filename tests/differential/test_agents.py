"""`create_agent`, against LangChain's."""

import asyncio
import operator
import threading
from dataclasses import dataclass
from typing import Annotated

from langchain_core.messages import AIMessage, SystemMessage, ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import InjectedToolArg, InjectedToolCallId, tool
from pydantic import BaseModel
from typing_extensions import TypedDict

from flowfn.agents import ScriptedModel
from tests.differential.agents import HI, THREAD, agent, plain
from tests.differential.harness import on, raised, same

ADD = ("add", {"a": 1, "b": 2})


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def asking(lib):
    def ask(question: str) -> str:
        """Ask the user."""
        return lib.interrupt(question)

    return ask


# The loop


@same
def test_no_tools_and_no_checkpointer(lib):
    return plain(agent(lib, ["Hello"], checkpointer=None, name="greeter").invoke(HI))


@same
def test_what_the_model_is_given(lib):
    model = ScriptedModel([ADD, "3"])
    result = agent(lib, model, [add, {"type": "search"}], system_prompt="Add.").invoke(HI, THREAD)
    return plain([result, model.requests, model.bindings])


@same
def test_threads_remember(lib):
    chat = agent(lib, [ADD, "3", "Again?"], [add], system_prompt=SystemMessage("Add."))
    turns = [chat.invoke({"messages": text}, on(id)) for id, text in ["1a", "2b", "1c"]]
    return plain([turns, chat.get_state(THREAD).values])


@same
def test_tool_calls_run_together_and_keep_their_order(lib):
    barrier = threading.Barrier(3, timeout=30)

    def meet(name: str) -> dict:
        """Wait for the others."""
        barrier.wait()
        return {"met": name}

    script = [[("meet", {"name": name}) for name in "abc"], "Met"]
    return plain(agent(lib, script, [meet]).invoke(HI, THREAD))


@same
async def test_async_tools_run_together_on_the_callers_loop(lib):
    loop, arrived = asyncio.get_running_loop(), asyncio.Event()

    async def meet(waits: bool) -> bool:
        """Wait for the other."""
        await arrived.wait() if waits else arrived.set()
        return asyncio.get_running_loop() is loop

    script = [[("meet", {"waits": True}), ("meet", {"waits": False}), ADD], "Met"]
    return plain(await agent(lib, script, [meet, add]).ainvoke(HI, THREAD))


@same
def test_an_unknown_tool_and_bad_arguments(lib):
    script = [[("subtract", {}), ("add", {"a": "one"})], ADD, "3"]
    return plain(agent(lib, script, [add]).invoke(HI, THREAD))


@same
def test_a_failed_tool_raises_and_the_run_can_go_on(lib):
    faults = [OSError("down")]

    def fetch() -> str:
        """Fetch."""
        if faults:
            raise faults.pop()
        return "up"

    model = ScriptedModel([("fetch", {}), "Done"])
    fetcher = agent(lib, model, [fetch])
    error = raised(fetcher.invoke, HI, THREAD)
    return plain([error, fetcher.invoke(None, THREAD), len(model.requests)])


@same
def test_return_direct_and_artifacts(lib):
    @tool(return_direct=True, response_format="content_and_artifact")
    def show():
        """Show."""
        return "shown", [1, 2]

    return plain(agent(lib, [[("show", {}), ADD], ("show", {})], [show, add]).invoke(HI, THREAD))


@same
def test_the_recursion_limit(lib):
    model = ScriptedModel(lambda messages: ADD)
    error = raised(agent(lib, model, [add]).invoke, HI, {**THREAD, "recursion_limit": 5})
    return type(error).__name__, len(model.requests)


@same
def test_update_state(lib):
    chat = agent(lib, ["One", "Two"])
    said = chat.invoke(HI, THREAD)["messages"][-1]
    chat.update_state(THREAD, {"messages": [AIMessage("Edited", id=said.id)]})
    return plain(chat.invoke(HI, THREAD))


# What tools can do


@dataclass
class User:
    name: str


@same
def test_the_tool_runtime(lib):
    def look(key: str, runtime: lib.ToolRuntime[User]) -> list:
        """Look around."""
        runtime.store.put(("notes",), key, {"by": runtime.context.name})
        runtime.stream_writer("looking")
        thread = runtime.config["configurable"]["thread_id"]
        return str([runtime.tool_call_id, len(runtime.state["messages"]), thread])

    store, script = lib.InMemoryStore(), [("look", {"key": "k", "runtime": "forged"}), "Seen"]
    looker = agent(lib, script, [look], store=store, context_schema=User)
    chunks = looker.stream(HI, THREAD, context=User("u1"), stream_mode=["custom", "updates"])
    return plain(chunks), store.get(("notes",), "k").value, list(tool(look).args)


@same
def test_injected_arguments(lib):
    def look(
        messages: Annotated[list, lib.InjectedState("messages")],
        store: Annotated[object, lib.InjectedStore()],
        id: Annotated[str, InjectedToolCallId],
        config: RunnableConfig,
    ) -> str:
        """Look around."""
        return str([len(messages), store.get(("a",), "b"), id, config["configurable"]["mood"]])

    looker = agent(lib, [("look", {}), "Seen"], [look], store=lib.InMemoryStore())
    return plain(looker.invoke(HI, on("1", mood="calm")))


@same
def test_commands_update_a_state_of_your_own(lib):
    class Cart(lib.AgentState):
        owner: str
        items: Annotated[list, operator.add]

    def buy(item: str, runtime: lib.ToolRuntime):
        """Buy."""
        result = ToolMessage(f"For {runtime.state['owner']}", tool_call_id=runtime.tool_call_id)
        return lib.Command(update={"items": [item], "messages": [result]})

    script = [[("buy", {"item": "tea"}), ("buy", {"item": "jam"})], "Bought", "Yes"]
    shop = agent(lib, script, [buy], state_schema=Cart)
    first = shop.invoke({**HI, "owner": "u1", "stray": 1}, THREAD)
    return plain([first, shop.invoke({**HI, "items": ["salt"]}, THREAD)])


@same
def test_a_tool_interrupts_beside_one_that_finishes(lib):
    asker = agent(lib, [[("ask", {"question": "Name?"}), ADD], "Thanks"], [asking(lib), add])
    paused = asker.invoke(HI, THREAD)
    state = asker.get_state(THREAD)
    return plain(
        [paused, state.values, state.interrupts, asker.invoke(lib.Command(resume="A"), THREAD)]
    )


@same
async def test_async_tools_interrupt_together(lib):
    async def ask(question: str) -> str:
        """Ask the user."""
        return lib.interrupt(question)

    asker = agent(lib, [[("ask", {"question": q}) for q in "ab"], "Thanks"], [ask])
    paused = await asker.ainvoke(HI, THREAD)
    answers = {each.id: each.value.upper() for each in paused["__interrupt__"]}
    return plain(
        [sorted(answers.values()), await asker.ainvoke(lib.Command(resume=answers), THREAD)]
    )


@same
def test_a_task_in_a_tool_runs_once(lib):
    quotes = []

    @lib.task
    def quote():
        quotes.append(5)
        return 5

    def buy() -> str:
        """Buy."""
        return lib.interrupt(f"Pay {quote().result()}?")

    buyer = agent(lib, [("buy", {}), "Bought"], [buy])
    return plain([buyer.invoke(HI, THREAD), buyer.invoke(lib.Command(resume="y"), THREAD), quotes])


@same
def test_an_agent_in_a_tool(lib):
    inner = agent(lib, [("ask", {"question": "Sure?"}), "Sure"], [asking(lib)], checkpointer=None)

    def delegate() -> str:
        """Delegate."""
        return inner.invoke(HI)["messages"][-2].text

    outer = agent(lib, [("delegate", {}), "Done"], [delegate])
    return plain([outer.invoke(HI, THREAD), outer.invoke(lib.Command(resume="y"), THREAD)])


# Streams


@same
def test_updates_and_values(lib):
    chunks = agent(lib, [ADD, "3"], [add]).stream(HI, THREAD, stream_mode=["updates", "values"])
    return plain(chunks)


@same
def test_streams_across_a_pause(lib):
    asker = agent(lib, [("ask", {"question": "Name?"}), "Thanks"], [asking(lib)])
    inputs = HI, lib.Command(resume="A")
    return [plain(asker.stream(i, THREAD, stream_mode=["updates", "values"])) for i in inputs]


@same
async def test_tokens(lib):
    wrapper = lib.dynamic_prompt(lambda request: "Add.")
    adder = agent(lib, [ADD, "It is three", "Yes it is"], [add], middleware=[wrapper])
    return [
        [plain(message), about["langgraph_node"]]
        for _ in range(2)
        async for message, about in adder.astream(HI, THREAD, stream_mode="messages")
    ]


# Structured output


class Weather(BaseModel):
    """The weather."""

    degrees: int


@dataclass
class Place:
    city: str


class Mood(TypedDict):
    happy: bool


@same
def test_a_response_by_a_tool_with_retries(lib):
    good = ("Weather", {"degrees": 7})
    model = ScriptedModel([ADD, ("Weather", {"degrees": "warm"}), [good, good], [good, ADD]])
    return plain(
        [agent(lib, model, [add], response_format=Weather).invoke(HI, THREAD), model.bindings]
    )


@same
def test_kinds_of_schema(lib):
    described = {"title": "Size", "type": "object", "properties": {"n": {"type": "integer"}}}
    cases = [
        (Weather | Place, ("Place", {"city": "Oslo"})),
        (Mood, ("Mood", {"happy": True})),
        (described, ("Size", {"n": 1})),
    ]
    return [
        plain(agent(lib, [call], response_format=lib.ToolStrategy(schema)).invoke(HI, THREAD))
        for schema, call in cases
    ]


@same
def test_tool_strategy_options(lib):
    def run(**options):
        script = [("Weather", {}), ("Weather", {"degrees": 7})]
        strategy = lib.ToolStrategy(Weather, **options)
        return plain(agent(lib, script, response_format=strategy).invoke(HI, THREAD))

    return [
        run(handle_errors="Again", tool_message_content="Noted"),
        run(handle_errors=lambda error: type(error).__name__),
        type(raised(run, handle_errors=False)).__name__,
        type(raised(run, handle_errors=KeyError)).__name__,
    ]


@same
def test_the_provider_is_chosen_by_its_profile(lib):
    def run(response_format, **fields):
        model = ScriptedModel([ADD, '{"degrees": 7}'], **fields)
        result = agent(lib, model, [add], response_format=response_format).invoke(HI, THREAD)
        return plain([result, model.bindings])

    return run(Weather, profile={"structured_output": True}), run(
        lib.ProviderStrategy(Weather, strict=True)
    )


@same
def test_a_response_does_not_outlive_its_turn(lib):
    chat = agent(lib, [("Mood", {"happy": True}), "No idea"], [add], response_format=Mood)
    return plain([chat.invoke(HI, THREAD), chat.invoke(HI, THREAD)])


# In flows and graphs


@same
def test_inside_a_flow(lib):
    inner = agent(lib, [("ask", {"question": "Name?"}), "Thanks"], [asking(lib)], checkpointer=None)

    @lib.entrypoint(checkpointer=lib.InMemorySaver())
    def flow(text):
        return inner.invoke({"messages": text})

    return plain([flow.invoke("Hi", THREAD), flow.invoke(lib.Command(resume="A"), THREAD)])


@same
def test_as_a_node(lib):
    script = [("ask", {"question": "Name?"}), "Thanks", "Again"]
    builder = lib.StateGraph(lib.MessagesState)
    builder.add_node("clerk", agent(lib, script, [asking(lib)], checkpointer=None))
    graph = builder.add_edge(lib.START, "clerk").compile(checkpointer=lib.InMemorySaver())
    return plain([graph.invoke(each, THREAD) for each in (HI, lib.Command(resume="A"), HI)])


@same
def test_a_handoff_to_another_node(lib):
    def transfer(runtime: lib.ToolRuntime):
        """Transfer."""
        result = ToolMessage("Over", tool_call_id=runtime.tool_call_id, name="transfer")
        update = {"messages": [*runtime.state["messages"], result]}
        return lib.Command(goto="sales", update=update, graph=lib.Command.PARENT)

    builder = lib.StateGraph(lib.MessagesState)
    builder.add_node("desk", agent(lib, [("transfer", {})], [transfer], checkpointer=None))
    builder.add_node("sales", agent(lib, ["", "Sold"], checkpointer=None))
    graph = builder.add_edge(lib.START, "desk").compile(checkpointer=lib.InMemorySaver())
    return plain(graph.invoke(HI, THREAD))


def tool_graph(lib, script, node):
    model, builder = ScriptedModel(script), lib.StateGraph(lib.MessagesState)
    builder.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
    builder.add_node(node).add_edge(lib.START, "model").add_edge("tools", "model")
    builder.add_conditional_edges("model", lib.tools_condition)
    return builder.compile(checkpointer=lib.InMemorySaver())


@same
def test_a_tool_node(lib):
    script = [[ADD, ("add", {}), ("nothing", {})], ("ask", {"question": "More?"}), "Done"]
    graph = tool_graph(lib, script, lib.ToolNode([add, asking(lib)]))
    return [plain(graph.stream(each, THREAD)) for each in (HI, lib.Command(resume="No"))]


@same
async def test_a_tool_node_with_commands_and_errors(lib):
    async def note(runtime: lib.ToolRuntime):
        """Note."""
        result = ToolMessage("Noted", tool_call_id=runtime.tool_call_id)
        return lib.Command(update={"messages": [result]})

    def fail():
        """Fail."""
        raise KeyError("gone")

    def explain(error: KeyError):
        return f"No {error}"

    node = lib.ToolNode([note, fail, add], handle_tool_errors=explain)
    graph = tool_graph(lib, [[("note", {}), ("fail", {}), ADD], "Done"], node)
    return plain(await graph.ainvoke(HI, THREAD))


@same
def test_odd_hidden_parameters(lib):
    def whoami(user: Annotated[str, InjectedToolArg] = "nobody") -> str:
        """Name the user."""
        return user

    def optional(runtime: lib.ToolRuntime | None = None) -> str:
        """Name the call."""
        return runtime.tool_call_id

    def bare(runtime) -> str:
        """Name the call."""
        return runtime.tool_call_id

    def absent(n: Annotated[int, lib.InjectedState("n")] = 5) -> int:
        """Read the state."""
        return n

    calls = [("whoami", {"user": "root"}), ("optional", {}), ("bare", {}), ("absent", {"n": 1})]
    tools = [whoami, optional, bare, absent]
    # LangGraph takes the repr of all tools for `bare`, which fails if one changes as it begins.
    in_turn = {"max_concurrency": 1}
    return plain(agent(lib, [calls, "Done"], tools, checkpointer=False).invoke(HI, in_turn))


@same
def test_a_tool_returns_a_list_of_results(lib):
    class State(lib.AgentState):
        n: int

    def count(id: Annotated[str, InjectedToolCallId]) -> list:
        """Count."""
        return [lib.Command(update={"n": 1}), ToolMessage("One", tool_call_id=id, name="count")]

    made = agent(lib, [("count", {}), "Done"], [count], state_schema=State)
    return plain(made.invoke(HI, THREAD))


@same
def test_a_tool_clears_the_history(lib):
    def forget() -> object:
        """Forget."""
        return lib.Command(update={"messages": [lib.RemoveMessage(id=lib.REMOVE_ALL_MESSAGES)]})

    made = agent(lib, lambda messages: ("forget", {}) if messages else "Who?", [forget])
    return plain(made.invoke(HI, THREAD))


@same
def test_as_a_node_of_a_graph_whose_state_is_a_model(lib):
    class State(BaseModel):
        messages: Annotated[list, lib.add_messages]

    graph = lib.StateGraph(State).add_node("agent", lib.create_agent(ScriptedModel(["Hello"])))
    return plain(graph.add_edge(lib.START, "agent").compile().invoke(HI))
