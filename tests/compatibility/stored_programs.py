"""The programs whose runs the committed databases hold. Editing them spoils the test.

`python -m tests.compatibility.stored_programs FOLDER` writes the databases of a new format.
"""

import enum
import operator
import sqlite3
import sys
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from importlib import import_module
from inspect import isclass
from pathlib import Path
from typing import Annotated, TypedDict

import flowfn
from flowfn import Command, DatabaseStore, JsonSerializer, SqliteSaver, entrypoint, interrupt, task
from flowfn.graph import END, START, Send, StateGraph
from flowfn.testing import FakeClock
from tests.compatibility.public_api import MODULES, is_ours

WRITTEN_AT = datetime(2026, 1, 1, tzinfo=timezone.utc)
OPTIONS = {"signed": {"serializer": JsonSerializer(), "secret": "not so secret"}}

ran = []
broken = set()


def on(thread_id):
    return {"configurable": {"thread_id": thread_id}}


def work(name):
    if name in broken:
        raise ConnectionError(f"{name} is down")
    ran.append(name)


def wait_as_told(how):
    if how == "paused":
        return interrupt({"ask": "Go on?"}, response_schema=bool)
    if how == "sleeping":
        flowfn.sleep(timedelta(days=1))
    return how


class Size(enum.Enum):
    LARGE = 2


@dataclass(frozen=True)
class Parcel:
    size: Size
    due: date
    tags: frozenset


class Refused(Exception):
    def __init__(self, *, code):
        super().__init__(f"refused with {code}")
        self.code = code


@task
def price(parcel, rate=Decimal("1.5")):
    work("price")
    return parcel, rate * parcel.size.value


@task
def insure(total):
    work("insure")
    raise Refused(code=7)


@task
def label(number):
    work("label")
    return f"L{number}"


@task
def dispatch(labels, how):
    joined = label(len(labels)).result()
    answer = wait_as_told(how)
    work("dispatch")
    return joined, answer


def ship(how):
    parcel, total = price(Parcel(Size.LARGE, date(2026, 2, 1), frozenset("ab"))).result()
    try:
        insure(total).result()
    except Refused as refusal:
        code = refusal.code
    begun = flowfn.now()
    return parcel.size, total, code, begun, dispatch(label.map([1, 2, 1]), how).result()


def chat(line, *, previous=None, store=None):
    store.put(("lines",), line[0], {"text": line})
    return [*(previous or []), line]


def listen():
    return [label(0).result(), flowfn.receive("news"), interrupt("Heard?"), flowfn.receive("news")]


def flows(saver):
    store = DatabaseStore(saver)
    return [entrypoint(fn, checkpointer=saver, store=store) for fn in (ship, chat, listen)]


def write_flows(saver):
    shipping, chatting, _ = flows(saver)
    write_each_status(lambda how: shipping.thread(how).run(how), "dispatch")
    for letter in "abcde":
        chatting.thread("chat").start(letter * 400)
    write_signed(saver)
    classes(saver).run()


def named_in_pickles():
    """A stored value or error names its class by the private module that defines it."""
    from flowfn._remote.tasks import RemoteTraceback

    modules = map(import_module, MODULES)
    public = [getattr(module, name) for module in modules for name in module.__all__]
    return [RemoteTraceback, *(each for each in public if isclass(each) and is_ours(each))]


def classes(saver):
    return entrypoint(named_in_pickles, checkpointer=saver).thread("classes")


def write_signed(saver):
    thread = flows(saver)[2].thread("listening", labels={"desk": "north"})
    thread.send("news", (1, b"one"))
    thread.run()
    thread.answer(date(2026, 3, 1), by="the desk")
    thread.send("news", {2})


class Tally(TypedDict):
    how: str
    parts: Annotated[list, operator.add]


def graph(saver):
    def part(number):
        work("part")
        return {"parts": [number]}

    def total(state):
        answer = wait_as_told(state["how"])
        work("total")
        return Command(update={"parts": [sum(state["parts"]), answer]}, goto=END)

    builder = StateGraph(Tally)
    builder.add_node("part", part)
    builder.add_node("total", total)
    builder.add_conditional_edges(START, lambda state: [Send("part", n) for n in (1, 2)], ["part"])
    builder.add_edge("part", "total")
    return builder.compile(checkpointer=saver)


def write_graphs(saver):
    write_each_status(lambda how: graph(saver).invoke({"how": how}, on(how)), "total")


def agent(saver):
    from langchain_core.language_models import BaseChatModel
    from langchain_core.messages import AIMessage
    from langchain_core.outputs import ChatGeneration, ChatResult

    from flowfn.agents import create_agent

    class Model(BaseChatModel):
        @property
        def _llm_type(self):
            return "stored"

        def bind_tools(self, tools, **options):
            return self

        def _generate(self, messages, *_, **__):
            first = len(messages) == 1
            work("first model call" if first else "last model call")
            call = {"name": "refund", "args": {"how": messages[0].content}, "id": "call-1"}
            reply = AIMessage("", tool_calls=[call]) if first else AIMessage(messages[-1].content)
            return ChatResult(generations=[ChatGeneration(message=reply)])

    def refund(how: str) -> str:
        """Pay the money back."""
        answer = wait_as_told(how)
        work("refund")
        return f"refunded: {answer}"

    return create_agent(Model(), [refund], checkpointer=saver)


def write_agents(saver):
    def begin(how):
        agent(saver).invoke({"messages": [("user", how)]}, on(how))

    write_each_status(begin, "last model call")


def write_each_status(begin, last_step):
    for how in ("paused", "sleeping", "done"):
        begin(how)
    broken.add(last_step)
    with suppress(ConnectionError):
        begin("failed")
    broken.clear()


def write(folder):
    from tests.compatibility import stored_features as features

    folder.mkdir()  # The databases of a format are written once.
    first = write_flows, write_signed, write_graphs, write_agents
    writers = {each.__name__.removeprefix("write_"): each for each in first} | features.WRITERS
    for name, writer in writers.items():
        path, options = folder / f"{name}.db", (OPTIONS | features.OPTIONS).get(name, {})
        with FakeClock(WRITTEN_AT), SqliteSaver(path, **options) as saver:
            writer(saver)
        with closing(sqlite3.connect(path)) as database:
            database.executescript("PRAGMA journal_mode = DELETE; PRAGMA page_size = 1024; VACUUM")


if __name__ == "__main__":
    # Stored classes must be those of this module, not of `__main__`.
    from tests.compatibility import stored_programs

    stored_programs.write(Path(sys.argv[1]))
