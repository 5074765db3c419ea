"""The view of their messages that agents and graphs store."""

import asyncio
import pickle

from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage

from flowfn import InMemorySaver, entrypoint
from flowfn._runs import conversation, timeline
from flowfn.agents import ScriptedModel, create_agent
from flowfn.agents.middleware import HumanInTheLoopMiddleware, PIIMiddleware, before_model
from flowfn.graph import REMOVE_ALL_MESSAGES, START, MessagesState, StateGraph

CONFIG = {"configurable": {"thread_id": "t"}}


def weather(city: str):
    """Tell the weather."""
    return f"Rain in {city}"


def read(saver, uid=None, before=timeline.END):
    async def look(tables):
        run = await (tables.run_by_uid("t", uid) if uid else tables.current_run("t"))
        return await conversation.read(tables, await timeline.read(tables, run), before)

    return saver._saver.read(look, may_block=True).result()


def said(saver):
    return [(each["role"], each["text"]) for each in read(saver).messages]


def say(agent, text):
    return agent.invoke({"messages": [("user", text)]}, CONFIG)


def stored_size(saver):
    sql = "SELECT sum(length(detail)) FROM flowfn_journal"
    return saver._saver.read(lambda tables: tables.rows(sql), may_block=True).result()[0][0]


def test_turns_and_tool_calls_read_as_one_conversation(saver):
    calls = [("weather", {"city": "Oslo"}), ("weather", {"town": 1})]
    agent = create_agent(ScriptedModel([calls, "Wet.", "Bye."]), [weather], checkpointer=saver)
    say(agent, "Weather?")
    asyncio.run(agent.ainvoke({"messages": [("user", "Thanks")]}, CONFIG))
    assert [text for _, text in said(saver)] == ["Weather?", "", "Wet.", "Thanks", "Bye."]
    good, bad = read(saver).messages[1]["calls"]
    assert (good["name"], good["args"]) == calls[0]
    assert good["result"]["text"] == "Rain in Oslo"
    assert ("failed" in good["result"], bad["result"]["failed"]) == (False, True)


def test_a_turn_that_was_superseded_is_told_once():
    saver, review = InMemorySaver(), HumanInTheLoopMiddleware({"weather": True})
    model = ScriptedModel([("weather", {"city": "Oslo"}), "Fine."])
    agent = create_agent(model, [weather], middleware=[review], checkpointer=saver)
    say(agent, "Weather?")
    assert "result" not in read(saver).messages[1]["calls"][0]
    say(agent, "Never mind")
    assert [text for _, text in said(saver)] == ["Weather?", "", "Never mind", "Fine."]


def test_what_was_redone_is_gone():
    saver, replies = InMemorySaver(), iter(["First", "Second"])
    agent = create_agent(ScriptedModel(lambda _: next(replies)), checkpointer=saver)
    say(agent, "Hi")
    agent.thread("t").redo("model")
    agent.thread("t").resume()
    assert said(saver) == [("user", "Hi"), ("assistant", "Second")]


def test_a_redacted_message_is_shown_redacted_and_a_removed_one_is_marked():
    @before_model
    def forget(state, runtime):
        return {"messages": [RemoveMessage(REMOVE_ALL_MESSAGES), state["messages"][-1]]}

    saver, middleware = InMemorySaver(), [PIIMiddleware("email"), forget]
    agent = create_agent(ScriptedModel(lambda _: "Ok"), middleware=middleware, checkpointer=saver)
    say(agent, "I am ann@example.com")
    say(agent, "Who am I?")
    messages = read(saver).messages
    assert messages[0]["text"] == "I am [REDACTED_EMAIL]"
    assert ["dropped" in each for each in messages] == [True, True, False, False]


def test_a_long_conversation_is_stored_in_proportion_and_read_in_pages():
    @before_model
    def write_all_again(state, runtime):
        return {"messages": state["messages"]}

    saver, sizes = InMemorySaver(), []
    model = ScriptedModel(lambda _: "Ok")
    agent = create_agent(model, middleware=[write_all_again], checkpointer=saver)
    for turn in range(30):
        say(agent, f"Turn {turn + 10}")
        sizes.append(stored_size(saver))
    assert sizes[29] - sizes[28] == sizes[14] - sizes[13]
    last = read(saver)
    first = read(saver, *last.earlier)
    assert (first.earlier, first.has_gap) == (None, False)
    assert (first.messages[0]["text"], last.messages[-2]["text"]) == ("Turn 10", "Turn 39")
    assert len({each["id"] for each in first.messages + last.messages}) == 60


def test_a_graph_with_an_agent_as_a_node_tells_each_message_once():
    saver, builder = InMemorySaver(), StateGraph(MessagesState)
    builder.add_node("agent", create_agent(ScriptedModel(lambda _: "Hello")))
    builder.add_node("sign", lambda state: {"messages": ("ai", "Regards")})
    graph = builder.add_edge(START, "agent").add_edge("agent", "sign").compile(checkpointer=saver)
    say(graph, "One")
    whole = say(graph, "Two")["messages"]
    assert [text for _, text in said(saver)] == [each.text for each in whole]


def test_an_agent_inside_a_flow_is_read_too_with_its_long_and_rich_messages():
    blocks = [{"type": "text", "text": "Look"}, {"type": "image", "url": "cat.png"}]
    saver, agent = InMemorySaver(), create_agent(ScriptedModel([AIMessage("x" * 30_000)]))
    given = {"messages": [HumanMessage(blocks)]}
    entrypoint(lambda: len(agent.invoke(given)), checkpointer=saver).thread("t").run()
    (_, asked), (_, reply) = said(saver)
    assert (asked, reply[-2:], len(reply) <= 20_000) == ("Look\n[image]", "x…", True)


def test_nothing_is_kept_beside_a_serializer_that_may_encrypt():
    saver = InMemorySaver(serializer=pickle)
    say(create_agent(ScriptedModel(["Hello"]), checkpointer=saver), "Hi")
    assert said(saver) == []
