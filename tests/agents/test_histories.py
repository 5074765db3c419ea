"""What reaches the model of a conversation that is supplied, long or large."""

import pytest
from langchain_core.messages import AIMessage, ChatMessage, SystemMessage, ToolMessage
from langchain_core.messages.utils import count_tokens_approximately

from flowfn.agents import FilesystemMiddleware, ScriptedModel, create_agent, create_deep_agent
from flowfn.agents.middleware import PIIMiddleware, SummarizationMiddleware

HISTORY = [
    SystemMessage("Write to system@example.com"),
    ChatMessage("I am user@example.com", role="user"),
    AIMessage("Or ai@example.com?", tool_calls=[{"name": "find", "args": {}, "id": "c"}]),
    ToolMessage([{"type": "text", "text": "tool@example.com"}], tool_call_id="c"),
    "Thanks",
]


def always(reply, **fields):
    return ScriptedModel(lambda messages: reply, **fields)


def texts(messages):
    return [message.text for message in messages]


@pytest.mark.parametrize(
    ("options", "hidden"),
    [
        ({}, {"user"}),
        ({"apply_to_tool_results": True}, {"user", "tool"}),
        ({"apply_to_input": False, "apply_to_output": True}, {"ai"}),
    ],
)
def test_each_option_covers_its_speaker_in_a_supplied_history(options, hidden):
    model = always("Done")
    create_agent(model, middleware=[PIIMiddleware("email", **options)]).invoke(
        {"messages": HISTORY}
    )
    shown = " ".join(texts(model.requests[0]))
    assert {who for who in ("system", "user", "ai", "tool") if f"{who}@" not in shown} == hidden


def test_a_results_stand_in_is_not_replaced_again():
    def find() -> str:
        """Find."""
        return "password"

    guard = PIIMiddleware("word", detector=r"\w{8}", strategy="hash", apply_to_tool_results=True)
    model = ScriptedModel([("find", {}), "Done"])
    create_agent(model, [find], middleware=[guard]).invoke({"messages": "Go"})
    assert model.requests[1][-1].text == "<word_hash:5e884898>"


def test_a_deep_agent_redacts_before_it_sums_up():
    model = always("Done", profile={"max_input_tokens": 1000})
    agent = create_deep_agent(model, middleware=[PIIMiddleware("email")])
    agent.invoke({"messages": ["ada@example.com", "words " * 600, "Well?"]})
    assert "<conversation>" in model.requests[0][0].text
    assert "ada@" not in repr(model.requests)


def summed_up(messages):
    model, writer = always("Done"), always("Notes")
    summaries = SummarizationMiddleware(writer, trigger=("messages", 3), keep=("messages", 1))
    create_agent(model, middleware=[summaries]).invoke({"messages": messages})
    return [each.text.split("\n")[-1] for each in model.requests[0]], writer


def test_system_messages_outlast_a_summary_once_each():
    french, brief = ("system", "In French"), ("system", "Be brief")
    said, writer = summed_up([french, "One", brief, "Two", french, "Three"])
    assert said == ["In French", "Be brief", "Notes", "Three"]
    assert "French" not in writer.requests[0][0].text


def test_system_messages_alone_are_not_summed_up():
    assert summed_up([("system", "A"), ("system", "B"), "Hi"])[0] == ["A", "B", "Hi"]


def test_of_very_many_system_messages_the_first_and_last_stay():
    said, writer = summed_up([*(("system", f"n{n}") for n in range(10)), "Hi"])
    assert said == ["n0", "n1", "n2", "n3", "n6", "n7", "n8", "n9", "Notes", "Hi"]
    assert "n4" in writer.requests[0][0].text


@pytest.mark.parametrize("middleware", [[], [FilesystemMiddleware()]], ids=["default", "own"])
@pytest.mark.parametrize("tool", ["fetch", "read_file"])
def test_a_turns_results_are_moved_to_files_until_they_fit(tool, middleware):
    files = {f"/{n}": f"{n} line\n" * 10 + str(n) * 1900 * (n + 1) for n in range(9)}

    def fetch(file_path: str) -> str:
        """Fetch."""
        return files[file_path]

    calls = [(tool, {"file_path": path}) for path in files]
    model = ScriptedModel([calls, "Done"], profile={"max_input_tokens": 8000})
    agent = create_deep_agent(model, [fetch], middleware=middleware)
    state = agent.invoke({"messages": "Go", "files": files})
    assert count_tokens_approximately(model.requests[-1]) < 8000 * 0.8
    smallest, *_, largest = (each.text for each in state["messages"] if each.type == "tool")
    assert "/large_tool_results" not in smallest
    (moved,) = (
        file for path, file in state["files"].items() if "large" in path and path in largest
    )
    assert moved["content"].count("8") > 1900 * 9


def test_an_unreadable_call_in_a_supplied_history_gets_one_result():
    broken = AIMessage("", invalid_tool_calls=[{"name": "find", "args": "{", "id": "c"}])
    agent = create_agent(always("Done"))
    first = agent.invoke({"messages": ["Find it", broken, "Well?"]})["messages"]
    assert [each.type for each in first] == ["human", "ai", "tool", "human", "ai"]
    assert agent.invoke({"messages": first})["messages"][:-1] == first
