"""The commands that take a whole database to another place or format. They load no pickle."""

from __future__ import annotations

import click

from flowfn._checkpointers import copying
from flowfn._checkpointers.opening import to_checkpointer
from flowfn._cli import options, terminal
from flowfn._cli.database import open_database
from flowfn._cli.showing import counted
from flowfn._model.records import FORMAT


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


@click.command()
@options.db
@options.as_json
def migrate(db: str | None, as_json: bool) -> None:
    """Bring the database to this version's storage format, as its first write otherwise does.

    On PostgreSQL, connect as the role that owns the tables. Older versions of flowfn cannot open
    the database afterwards, but their processes that are running may go on.
    """
    migrated = open_database(db)._saver.migrate()
    if as_json:
        terminal.write_json({"format": FORMAT, "migrated": migrated})
    elif migrated:
        terminal.say(f"Migrated to storage format {FORMAT}.")
    else:
        terminal.say(f"The database has storage format {FORMAT} already.")
