"""Schemas, nodes, edges and their errors, on both libraries."""

import dataclasses
import functools
import operator
from typing import Annotated, Literal

import pydantic
import pytest
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.runnables import RunnableLambda
from typing_extensions import NotRequired, TypedDict

from tests.differential.graphs import END, START, THREAD, Log, build, logs, outline, saved
from tests.differential.harness import differs, raised, same


@dataclasses.dataclass
class Basket:
    item: str
    qty: int = 1
    notes: Annotated[list, operator.add] = dataclasses.field(default_factory=list)


class Order(pydantic.BaseModel):
    item: str
    qty: int = 1
    notes: Annotated[list[str], operator.add] = []


class Question(TypedDict):
    question: str


class Answer(TypedDict):
    answer: str


class Scratch(TypedDict):
    scratch: str


class Exchange(Question, Answer):
    draft: str


@dataclasses.dataclass
class Context:
    user: str


@same
def test_updates_are_partial_and_unknown_keys_are_dropped(lib):
    nodes = {"a": lambda s: {"n": s["n"] + 1, "x": 1}, "b": lambda s: None, "c": lambda s: {}}
    graph = build(lib, "^>a a>b b>c", **nodes).compile()
    return graph.invoke({"n": 1, "y": 2}), list(graph.stream({"n": 1}))


@differs("An empty state", flowfn=[{}, []], langgraph=[None, []])
def test_an_empty_state(lib):
    graph = build(lib, "^>a", Answer, a=lambda state: None).compile()
    return [graph.invoke({}), list(graph.stream({}, stream_mode="values"))]


@pytest.mark.parametrize("schema", [Basket, Order])
@same
def test_a_class_as_the_state(lib, schema):
    def a(state):
        return {"qty": state.qty + 1, "notes": [type(state).__name__]}

    graph = build(lib, "^>a", schema, a=a).compile()
    return graph.invoke({"item": "pen"}), graph.invoke(schema(item="ink", qty=4, notes=["x"]))


@pytest.mark.parametrize("schema", [Basket, Order])
@same
def test_a_node_returns_an_instance_of_the_state(lib, schema):
    graph = build(lib, "^>a", schema, a=lambda state: schema(item="ink", notes=["a"])).compile()
    return graph.invoke({"item": "pen", "qty": 5}), list(graph.stream({"item": "pen"}))


@pytest.mark.parametrize("schema", [Basket, Order])
@same
def test_defaults_that_nothing_wrote(lib, schema):
    graph = saved(lib, build(lib, "^>a", schema, a=lambda state: {"notes": [str(state.qty)]}))
    return graph.invoke({"item": "pen"}, THREAD), outline(graph)


@same
def test_pydantic_checks_and_converts_what_a_node_reads(lib):
    graph = build(lib, "^>a", Order, a=lambda state: {"notes": [repr(state.qty)]}).compile()
    error = raised(graph.invoke, {"item": "pen", "qty": "many"})
    return graph.invoke({"item": "pen", "qty": "3"}), type(error).__name__


@same
def test_input_and_output_schemas(lib):
    builder = lib.StateGraph(Exchange, input_schema=Question, output_schema=Answer)
    builder.add_node("a", lambda state: {"draft": repr(sorted(state))})
    builder.add_node("b", lambda state: {"answer": state["draft"]})
    graph = saved(lib, builder.add_edge(START, "a").add_edge("a", "b"))
    given = {"question": "?", "draft": "dropped"}
    chunks = list(graph.stream(given, THREAD, stream_mode=["values", "updates"]))
    return chunks, graph.invoke(given, THREAD), graph.get_state(THREAD).values


@same
def test_a_node_reads_the_schema_that_it_is_annotated_with(lib):
    def a(state: Question) -> Scratch:
        return {"scratch": repr(sorted(state))}

    def b(state: Scratch):
        return {"answer": repr(state)}

    graph = build(lib, "^>a a>b", Exchange, a=a, b=b).compile()
    return graph.invoke({"question": "?", "draft": "d"})


@same
def test_a_node_is_given_an_input_schema(lib):
    node = (lambda state: {"answer": repr(state)}), {"input_schema": Question}
    return build(lib, "^>a", Exchange, a=node).compile().invoke({"question": "?", "draft": "d"})


@same
def test_the_context_reaches_nodes_and_routers(lib):
    def a(state, runtime):
        return {"log": [runtime.context.user, lib.get_runtime().context.user]}

    builder = lib.StateGraph(Log, context_schema=Context).add_node(a)
    builder.add_conditional_edges(START, lambda state, runtime: runtime.context.user)
    graph = builder.compile()
    return graph.invoke({}, context=Context("a")), graph.invoke({}, context={"user": "a"})


@same
def test_a_node_is_given_the_config(lib):
    def b(state, config):
        metadata = config["metadata"]
        where = metadata["langgraph_node"], metadata["langgraph_step"]
        return {"log": [config["configurable"]["model"], *where]}

    return build(lib, "^>a a>b", b=b).compile().invoke({}, {"configurable": {"model": "m"}})


@same
def test_where_reducers_start(lib):
    class State(TypedDict):
        total: Annotated[int, operator.add]
        seen: Annotated[set[int], operator.or_]
        table: NotRequired[Annotated[dict[str, int], operator.or_]]
        best: Annotated[int | None, lambda old, new: (old, new)]
        noted: Annotated[str, "only a note"]

    def a(state):
        return {"total": 2, "seen": {1}, "table": {"k": 1}, "best": 5, "noted": repr(sorted(state))}

    graph = build(lib, "^>a a>b", State, a=a, b=a).compile()
    return list(graph.stream({}, stream_mode="values"))


@same
def test_overwrite_passes_by_the_reducer(lib):
    graph = build(lib, "^>a a>b b>c", b=lambda state: {"log": lib.Overwrite(["new"])}).compile()
    return graph.invoke({"log": ["old"]})


@same
def test_a_reducer_that_changes_its_list_in_place(lib):
    def extend(old, new):
        old.extend(new)
        return old

    class State(TypedDict):
        log: Annotated[list, extend]

    graph = saved(lib, build(lib, "^>a a>b", State))
    return [list(graph.invoke({"log": ["in"]}, THREAD)["log"]) for _ in range(2)]


def said(state):
    return [(message.type, message.content) for message in state["messages"]]


@same
def test_messages_are_converted_and_get_ids(lib):
    node = {"a": lambda state: {"messages": {"role": "assistant", "content": "hello"}}}
    graph = saved(lib, build(lib, "^>a", lib.MessagesState, **node))
    first = graph.invoke({"messages": "hi"}, THREAD)
    second = graph.invoke({"messages": [("system", "be brief"), HumanMessage("again")]}, THREAD)
    states = first, second, graph.get_state(THREAD).values
    return said(second), [[message.id for message in state["messages"]] for state in states]


@same
def test_messages_are_replaced_and_removed_by_id(lib):
    def edit(state):
        first, second, _ = state["messages"]
        return {"messages": [lib.RemoveMessage(id=first.id), AIMessage("new", id=second.id)]}

    def clear(state):
        return {"messages": [lib.RemoveMessage(id=lib.REMOVE_ALL_MESSAGES), AIMessage("summary")]}

    graph = build(lib, "^>a a>b", lib.MessagesState, a=edit, b=clear).compile()
    return list(map(said, graph.stream({"messages": ["1", "2", "3"]}, stream_mode="values")))


@same
def test_add_messages_by_itself(lib):
    old = [HumanMessage("a", id="1")]
    error = raised(lib.add_messages, old, lib.RemoveMessage(id="2"))
    return lib.add_messages(old, AIMessage("b", id="2")), old, isinstance(error, ValueError)


@same
def test_a_resume_keeps_the_ids_of_messages(lib):
    def b(state):
        doomed = lib.interrupt([message.id for message in state["messages"]])
        return {"messages": [lib.RemoveMessage(id=each) for each in doomed]}

    nodes = {"a": lambda state: {"messages": ["x", AIMessage("y")]}, "b": b}
    graph = saved(lib, build(lib, "^>a a>b", lib.MessagesState, **nodes))
    ids = graph.invoke({"messages": ["hi"]}, THREAD)["__interrupt__"][0].value
    return said(graph.invoke(lib.Command(resume=ids[:2]), THREAD))


@same
def test_add_sequence_and_the_setters(lib):
    def first(state):
        return {"log": [1]}

    builder = lib.StateGraph(Log).add_sequence([first, ("second", logs(2))])
    return list(builder.set_entry_point("first").set_finish_point("second").compile().stream({}))


@same
def test_other_callables_as_nodes(lib):
    class Node:
        def __call__(self, state):
            return {"log": ["object"]}

        def method(self, state):
            return {"log": ["method"]}

    partial = functools.partial(lambda word, state: {"log": [word]}, "partial")
    nodes = {"a": Node(), "b": Node().method, "c": partial, "d": RunnableLambda(logs("runnable"))}
    return build(lib, "^>a a>b b>c c>d", **nodes).compile().invoke({})


@same
def test_a_path_map(lib):
    builder = build(lib, "^>a b>$")
    builder.add_conditional_edges("a", lambda state: state["n"] > 0, {True: "b", False: END})
    return builder.compile().batch([{"n": 0}, {"n": 1}])


@same
def test_a_router_picks_several_or_none(lib):
    builder = build(lib, "^>a b>$ c>$")
    builder.add_conditional_edges("a", lambda state: ["c", "b", "c"][: state["n"]], ["b", "c"])
    return [builder.compile().invoke({"n": n}) for n in range(4)]


@same
def test_a_conditional_entry_point(lib):
    builder = build(lib, "a>$ b>$")
    builder.set_conditional_entry_point(lambda state: state["n"], {0: "a", 1: "b", 2: END})
    return builder.compile().batch([{"n": n} for n in range(3)])


@same
def test_a_router_sees_its_own_node_and_no_sibling(lib):
    seen = []
    builder = build(lib, "^>a ^>b ^>c")
    builder.add_conditional_edges("b", lambda state: seen.append(state["log"]) or END)
    return builder.compile().invoke({"log": ["in"]}), seen


@same
def test_two_routers_and_an_edge_from_one_node(lib):
    def one(state):
        return "c"

    def two(state):
        return "d"

    builder = build(lib, "^>a a>b c>$ d>$")
    builder.add_conditional_edges("a", two).add_conditional_edges("a", one)
    return builder.compile().invoke({})


@same
def test_the_drawing_has_the_same_nodes_and_edges(lib):
    def route(state) -> Literal["b", "c"]:
        return "b"

    def d(state) -> lib.Command[Literal["a", "e"]]:
        return lib.Command(goto="e")

    builder = build(lib, "^>a b>d e>$", c=logs("c"), d=d).add_conditional_edges("a", route)
    builder.add_conditional_edges("c", lambda state: "again", {"again": "a", "on": "e"})
    drawing = builder.compile().get_graph()
    edges = [(e.source, e.target, str(e.data), e.conditional) for e in drawing.edges]
    return list(drawing.nodes), sorted(edges), "a -.-> b" in drawing.draw_mermaid()


MISTAKES = {
    "ghost": lambda lib: build(lib, "^>a").add_edge("a", "ghost"),
    "phantom": lambda lib: build(lib, "^>a").add_edge("phantom", "a"),
    "spectre": lambda lib: build(lib, "^>a").add_edge(["a", "spectre"], "a"),
    "wraith": lambda lib: build(lib, "^>a").add_conditional_edges("a", len, ["wraith"]),
    "START": lambda lib: build(lib, "a>b"),
    "twin": lambda lib: build(lib, "^>twin").add_node("twin", logs(1)),
    "__end__": lambda lib: build(lib, "^>a").add_node(END, logs(1)),
    "END": lambda lib: build(lib, "^>a").add_edge(END, "a"),
}


@pytest.mark.parametrize("word", MISTAKES)
@same
def test_a_wrong_graph_is_refused_by_name(lib, word):
    error = raised(lambda: MISTAKES[word](lib).compile())
    return isinstance(error, ValueError), word in str(error)


@same
def test_a_breakpoint_at_an_unknown_node(lib):
    error = raised(saved, lib, build(lib, "^>a"), interrupt_before=["ghost"])
    return isinstance(error, ValueError), "ghost" in str(error)


@same
def test_a_node_that_returns_no_mapping(lib):
    error = raised(build(lib, "^>oops", oops=lambda state: 5).compile().invoke, {})
    return isinstance(error, lib.InvalidUpdateError)


@differs("A route to nowhere", flowfn=True, langgraph={"log": ["lost"]})
def test_a_router_that_returns_an_unknown_name(lib):
    graph = build(lib, "^>lost").add_conditional_edges("lost", lambda state: "ghost").compile()
    try:
        return graph.invoke({})
    except Exception as error:
        return "lost" in str(error) and "ghost" in str(error)


@differs("The drawing", flowfn=["__end__", "b"], langgraph=["b"])
def test_an_edge_to_the_end_beside_a_router(lib):
    drawing = build(lib, "^>a a>$ b>$").add_conditional_edges("a", len, ["b"]).compile().get_graph()
    return sorted(edge.target for edge in drawing.edges if edge.source == "a")


@pytest.mark.filterwarnings("ignore:The node 'a' changed 'n' in place")
@differs("State changed in place", flowfn=[[1]], langgraph=[[1, 2]])
def test_a_change_that_is_not_returned(lib):
    nodes = {"a": lambda state: state["n"].append(2), "b": lambda s: {"log": [list(s["n"])]}}
    graph = saved(lib, build(lib, "^>a a>b", **nodes))
    return graph.invoke({"n": [1]}, THREAD)["log"]
