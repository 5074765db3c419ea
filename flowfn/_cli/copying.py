"""The command that moves runs from one database to another. It loads no pickle."""

from __future__ import annotations

import click

from flowfn._api import copying
from flowfn._api.checkpointers import to_checkpointer
from flowfn._cli import options, terminal
from flowfn._cli.database import open_database
from flowfn._cli.showing import counted


@click.command()
@click.argument("source")
@click.argument("target")
@options.as_json
def copy(source: str, target: str, as_json: bool) -> None:
    """Copy all runs, messages, the store and the cache. Each side is a path or a URL.

    Stop the workers of both first. SOURCE is left as it is, and TARGET gets everything or nothing.
    """
    for name, location in (("SOURCE", source), ("TARGET", target)):
        if getattr(to_checkpointer(location), "path", None) == ":memory:":
            raise options.Refusal(
                f"{name} takes a file's path, or a URL such as postgresql://user@host/database."
            )
    copied = copying.copy(open_database(source), target)
    if as_json:
        terminal.write_json(copied._asdict())
        return
    runs, messages = counted(copied.runs, "run"), counted(copied.messages, "message")
    terminal.say(f"Copied {runs}, {messages} and {counted(copied.items, 'store item')}.")
