"""flowfn, with its defaults."""

from flowfn import Command, InMemorySaver, SqliteSaver, entrypoint, interrupt, task

__all__ = ["Command", "asaver", "entrypoint", "interrupt", "saver", "task"]


def saver(path):
    return InMemorySaver() if path is None else SqliteSaver(path)


asaver = saver
