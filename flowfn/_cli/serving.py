"""`ui`."""

from __future__ import annotations

import errno
import getpass
import logging
import os
import re
import secrets
import socket
from contextlib import suppress

import click

from flowfn._cli import options, terminal
from flowfn._cli.database import open_database
from flowfn._cli.options import Refusal
from flowfn._hosts.calling import blocking
from flowfn._model.extras import how_to_install
from flowfn._model.options import check_text

_PORT = 8642
_PATIENCE = 3.0  # Seconds for a database that is locked or down, as a person is waiting.


@click.command()
@options.db
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=_PORT,
    metavar="N",
    help=f"Default: {_PORT}. 0 takes any that is free.",
)
@click.option(
    "--host", default="127.0.0.1", metavar="ADDRESS", help="Where to listen. Default: 127.0.0.1."
)
@click.option(
    *("--allow-host", "names"),
    multiple=True,
    metavar="NAME",
    help="Another name by which browsers reach it. It may be repeated.",
)
@click.option("--by", metavar="NAME", help="Who answers on the page. Default: your login name.")
def ui(db: str | None, port: int, host: str, names: tuple[str, ...], by: str | None) -> None:
    """Serve a web page for the runs, and an inbox for their questions.

    Open the address that it prints. That holds a random token, or $FLOWFN_UI_TOKEN if it is set.
    An encrypted database needs its key in $FLOWFN_KEY.
    """
    try:
        import uvicorn
    except ImportError:
        raise Refusal(f"The web page needs the extra `ui`. {how_to_install('ui')}") from None
    from flowfn.ui._local import LocalApp, is_loopback

    token, user = _token(), _login_name() if by is None else by
    check_text("--by", user)
    check_text("--host", host)
    checkpointer = open_database(db)
    saver = checkpointer._saver
    saver._timeout = _PATIENCE
    blocking(lambda reader: reader.read(saver, lambda tables: tables.run(0)))  # A key may be wrong.
    with _listen(host, port) as listener:
        terminal.show_log(logging.WARNING)
        if not is_loopback(listener):
            terminal.tell(
                ("Warning: ", "bold yellow"),
                "other machines can reach this page, and its token travels unencrypted. Put a "
                "proxy with HTTPS before it, and give --allow-host each name that people use.",
            )
        shown = names[0] if names else {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        shown = f"[{shown}]" if ":" in shown else shown
        click.echo(f"http://{shown}:{listener.getsockname()[1]}/?token={token}")
        terminal.tell("Open that address in a browser. Ctrl-C stops the server.")
        app = LocalApp(checkpointer, token, user, [host, *names])
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,  # It would hold the token.
            server_header=False,
            ws="none",
            timeout_graceful_shutdown=1,
        )
        server = uvicorn.Server(config)
        app.is_stopping = lambda: server.should_exit
        with suppress(KeyboardInterrupt):
            server.run([listener])


def _token() -> str:
    token = os.environ.get("FLOWFN_UI_TOKEN") or secrets.token_urlsafe(24)
    if not re.fullmatch("[A-Za-z0-9_-]{20,}", token):
        raise Refusal(
            "$FLOWFN_UI_TOKEN takes at least 20 letters, digits, - or _. Leave it unset for a "
            "random one."
        )
    return token


def _login_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have none.
        return "local"


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise Refusal(
                f"Port {port} is in use, perhaps by another `flowfn ui`. Stop that, or choose "
                "another with --port N. With --port 0 it takes any that is free."
            ) from None
        raise Refusal(
            f"It cannot listen on port {port} of {host!r}: {error}. Check --host and --port."
        ) from None
    # Connections inherit this. Without it, each response on a kept connection waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
