"""An agent on a real language model, and a store on real embeddings. CI does not run this.

LangChain's ChatHuggingFace gives a local model no tools. So for tools the model writes the replies
of the local OpenAI server, and the agent reads them with ChatOpenAI. Nothing repairs what it
writes, and it is so small that much of that is malformed.
"""

import itertools
import multiprocessing
import os
import re
from pathlib import Path

from pydantic import BaseModel

from flowfn import SqliteStore
from flowfn.agents import create_agent
from flowfn.agents.structured_output import (
    ProviderStrategy,
    StructuredOutputValidationError,
    ToolStrategy,
)
from tests.agents.provider import client
from tests.models.every_step import kill_at_every_step
from tests.models.openai_server import Call, OpenAIServer, note
from tests.trials.processes import Child, Log, Tally, main, new_id

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"

NOTES = {
    "Which beverage does she enjoy?": "Ada drinks green tea every morning.",
    "Any pets?": "There are two cats and a dog in the house.",
    "How is the commute?": "He rides a bicycle to the office.",
    "Foods to avoid": "Peanuts give her an allergic reaction.",
    "musical instrument": "On Sundays he plays the violin.",
}
QUESTIONS = [
    "What is the price of a lamp?",
    "Give the name and the population of the capital of France.",
    "How much are a table and two chairs?",
    "Tell me about Tokyo.",
    "Write a poem about the sea.",
    'Is "Zürich" a city?',
]
EXAMPLE = [
    ("user", "What is the price of a sofa?"),
    ("assistant", '{"name": "price", "arguments": {"item": "sofa"}}'),
    ("user", "Result: 90"),
    ("assistant", "A sofa costs 90."),
]


class City(BaseModel):
    name: str
    population: int


def new_thread():
    return {"configurable": {"thread_id": new_id()}}


def texts(state):
    return [message.text for message in state["messages"]]


def load_chat_model():
    from langchain_huggingface import ChatHuggingFace

    settings = {"max_new_tokens": 24, "do_sample": False, "return_full_text": False}
    return ChatHuggingFace.from_model_id(
        CHAT_MODEL, model_kwargs={"dtype": "float32"}, pipeline_kwargs=settings
    )


class Author:
    """A script for the server. It begins the model's reply, to hold it to a call or to JSON."""

    def __init__(self, chat):
        self._chat, self._written = chat, {}

    def __call__(self, request):
        tools = [tool["function"] for tool in request.body.get("tools", ())]
        said = [("user", f"Result: {t}") if r == "tool" else (r, t) for r, t in request.said]
        if wanted := request.body.get("response_format"):
            fields = ", ".join(wanted["json_schema"]["schema"]["properties"])
            return self._write([("system", f"Reply in JSON, with the keys {fields}."), *said], '{"')
        offer = ", ".join(f"{t['name']}({', '.join(t['parameters']['properties'])})" for t in tools)
        example = EXAMPLE if "price" in offer else []
        must_call = request.body.get("tool_choice") == "required" or not request.turn
        opening = f'{{"name": "{tools[0]["name"]}", "arguments": {{"' if not example else '{"'
        prompt = [("system", f"Call these functions in JSON: {offer}"), *example, *said]
        text = self._write(prompt, opening if must_call else "")
        found = re.match(r'\{"name": "([^"]*)"(?:, "arguments": )?(.*)', text.strip(), re.DOTALL)
        return Call(found[1], found[2].removesuffix("}")) if found else text

    def _write(self, said, opening):
        messages = [{"role": role, "content": text[:200]} for role, text in said if text]
        template = self._chat.tokenizer.apply_chat_template
        prompt = template(messages, tokenize=False, add_generation_prompt=True) + opening
        if prompt not in self._written:  # It does not sample, so it would write the same again.
            self._written[prompt] = opening + self._chat.llm.invoke(prompt)
        return self._written[prompt]


def price_tool(server):
    def price(item: str) -> int:
        """Look up a price."""
        note(server.url, f"price {item}")
        return 10 * len(item)

    return price


def stream_and_kill(chat, checkpointer, folder, tally):
    """Through ChatHuggingFace, the second turn of a chat is killed at its third token."""
    agent, log = create_agent(chat, checkpointer=checkpointer), Log(folder)
    turns = [{"messages": f"What is the capital of {land}?"} for land in ("France", "Italy")]
    calm, killed = new_thread(), new_thread()
    expected = [texts(agent.invoke(turn, calm)) for turn in turns][-1]

    def tokens(given):
        chunks = agent.stream(given, killed, stream_mode="messages")
        return (message.text for message, _ in chunks if message.text)

    def victim(parent):
        log.add("first", "".join(tokens(turns[0])))
        second = tokens(turns[1])
        parent.send(list(itertools.islice(second, 3)))
        parent.recv()

    with Child(victim, context=multiprocessing.get_context("fork")) as child:
        child.receive()
        assert child.kill()
    assert len(texts(agent.get_state(killed).values)) == 3, "the reply was over before the kill"
    resumed = list(tokens(None))
    assert (log.after("first"), "".join(resumed)) == ([expected[1]], expected[3])
    assert texts(agent.get_state(killed).values) == expected
    tally["tokens streamed after a kill"] += len(resumed)


def kill_with_tools(server, folder, tally):
    model = client(server.url, streaming=True)

    def make_agent(path):
        return create_agent(model, [price_tool(server)], checkpointer=path)

    question, folder = {"messages": QUESTIONS[0]}, Path(folder, new_id())
    folder.mkdir()
    server.calls.clear()
    report = kill_at_every_step(server, folder, make_agent, question, view=texts)
    assert "price lamp" in report.calls, report
    tally["kills with tools"] += report.kills


def speaker_of(message):
    if message.type != "tool":
        return "model"
    return "refused call" if message.text.startswith("Error:") else "accepted call"


def ending_of(agent, question):
    """Which of the manual's endings a run has, and who said what."""
    config = {**new_thread(), "recursion_limit": 20}
    try:
        state = agent.invoke({"messages": question}, config)
    except StructuredOutputValidationError as error:
        return "validation errors", [("model", error.ai_message.text)]
    said = [(speaker_of(each), each.text) for each in state["messages"][1:] if each.text]
    if state["messages"][-1].response_metadata.get("stop_reason") == "invalid_calls":
        return "runs that gave up", said
    if "structured_response" not in state:
        return "answers", said
    if state["structured_response"] is None:
        assert state["messages"][-1].type == "ai" and not state["messages"][-1].tool_calls
        return "replies in plain text, with a response of None", said
    assert isinstance(state["structured_response"], City)
    return "structured responses", said


def provoke(chat, server, checkpointer, questions, tally):
    served, streamed = client(server.url), client(server.url, streaming=True)
    kinds = {
        "a tool": ([served, streamed], [price_tool(server)], None),
        "ToolStrategy": ([served, streamed], [], ToolStrategy(City)),
        "ProviderStrategy": ([served, streamed], [], ProviderStrategy(City)),
        "ChatHuggingFace and a schema": ([chat], [], City),
    }
    for kind, (models, tools, schema) in kinds.items():
        options = {"response_format": schema, "checkpointer": checkpointer}
        agents = [create_agent(model, tools, **options) for model in models]
        for question in QUESTIONS[:questions]:
            with tally.case(case := f"With {kind}: {question}"):
                (ending, said), *others = [ending_of(agent, question) for agent in agents]
                print(case, *(f"  {who}: {text[:90]!r}" for who, text in said), sep="\n")
                tally.update([ending, *(f"{who}s" for who, _ in said if who != "model")])
                assert all(other == (ending, said) for other in others), f"streamed: {others}"


def search(embed, path, tally):
    """No query shares a telling word with its note."""
    index = {"embed": embed, "fields": ["text"]}

    def found_in(store):
        found = [store.search(("notes",), query=query) for query in NOTES]
        return [[(item.value["text"], item.score) for item in items] for items in found]

    with SqliteStore(path, index=index) as store:
        for number, text in enumerate(NOTES.values()):
            store.put(("notes",), str(number), {"text": text})
        found = found_in(store)
    assert [ranking[0][0] for ranking in found] == list(NOTES.values()), found
    with SqliteStore(path, index=index) as reopened:
        assert found_in(reopened) == found
    tally["searches that put the right note first"] += 2 * len(found)


def real_model(checkpointer, folder, questions=6):
    os.environ |= {"TOKENIZERS_PARALLELISM": "false", "LANGSMITH_TRACING": "false"}
    import torch
    from langchain_huggingface import HuggingFaceEmbeddings
    from sentence_transformers import SentenceTransformer
    from transformers.utils import logging

    torch.set_num_threads(1)
    logging.set_verbosity_error()
    tally, chat = Tally(), load_chat_model()
    with tally.case("streaming"):
        stream_and_kill(chat, checkpointer, folder, tally)
    with OpenAIServer(Author(chat)) as server:
        with tally.case("kills"):
            kill_with_tools(server, folder, tally)
        provoke(chat, server, checkpointer, questions, tally)
    embedders = HuggingFaceEmbeddings(model=EMBEDDING_MODEL), SentenceTransformer(EMBEDDING_MODEL)
    for embed in embedders:
        with tally.case(name := type(embed).__name__):
            search(embed, Path(folder, f"{name}.db"), tally)
    return tally


if __name__ == "__main__":
    main(real_model)
