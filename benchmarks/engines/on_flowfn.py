"""flowfn, with its defaults."""

from flowfn import Command, InMemorySaver, SqliteSaver, entrypoint, interrupt, task
from flowfn.graph import MessagesState, StateGraph

__all__ = [
    "Command",
    "MessagesState",
    "StateGraph",
    "asaver",
    "entrypoint",
    "interrupt",
    "saver",
    "task",
]

IMPORT = "flowfn"


def saver(path):
    return InMemorySaver() if path is None else SqliteSaver(path)


asaver = saver
