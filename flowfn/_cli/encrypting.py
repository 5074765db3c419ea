"""`key` and `encrypt`."""

from __future__ import annotations

import click

from flowfn._cli import options, terminal
from flowfn._cli.database import open_database
from flowfn._cli.options import Refusal
from flowfn._model.wording import counted


@click.command()
@options.as_json
def key(as_json: bool) -> None:
    """Print a new key, for encrypt= or $FLOWFN_KEY. It is stored nowhere."""
    from flowfn._encryption.keys import new_key

    if as_json:
        terminal.write_json({"key": new_key()})
    else:
        click.echo(new_key())


@click.command()
@options.db
@options.as_json
def encrypt(db: str | None, as_json: bool) -> None:
    """Encrypt the whole database with the first key in $FLOWFN_KEY.

    To replace a key, give every process both, as in FLOWFN_KEY=NEW,OLD, and then run this. It works
    in batches while they go on, and may be stopped and run again. On PostgreSQL, connect as the
    role that owns the tables.
    """
    from flowfn._encryption.keyring import Keyring
    from flowfn._encryption.rewriting import rewrite

    saver = open_database(db)._saver
    if not isinstance(saver.encryption, Keyring):
        raise Refusal("$FLOWFN_KEY is not set. `flowfn key` makes a key to put there.")
    done = rewrite(saver, saver.encryption)
    if as_json:
        terminal.write_json(done._asdict())
    else:
        terminal.say(
            f"Encrypted {counted(done.rows, 'row')}. The database now needs only the first key, "
            f"whose id is {done.key_id}."
        )
