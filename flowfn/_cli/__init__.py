"""The `flowfn` command.

reading, changing   The commands that need only the database. They load no pickle.
running, deploying  The commands that import the user's code.
evaluating          The commands for backtests and evaluations.
encrypting          The commands for keys.
serving             The command for the web page.
terminal            All output goes through it, so that stored text stays text.
"""

from __future__ import annotations

import io
import os
import sys
from typing import NoReturn

import click

from flowfn._cli import (
    changing,
    deploying,
    encrypting,
    evaluating,
    reading,
    running,
    serving,
    terminal,
)
from flowfn._cli.options import Exit
from flowfn._model.errors import FlowError, StorageError


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="flowfn", message="%(prog)s %(version)s")
def flowfn() -> None:
    """Run durable flows, look into their runs, and answer their questions.

    Exit codes: 0 done, 1 failed, 2 misuse or refusal, 3 paused or otherwise unfinished,
    4 cancelled.
    """


for _module in (reading, changing, running, deploying, encrypting, serving):
    for _command in vars(_module).values():
        if isinstance(_command, click.Command):
            flowfn.add_command(_command)
# By name, since the module also has the subcommands of `eval`.
flowfn.add_command(evaluating.backtest)
flowfn.add_command(evaluating.evaluation)


def main() -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        code = _run(sys.argv[1:])
        sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        code = Exit.CLOSED_PIPE
    sys.exit(int(code))


def _run(arguments: list[str]) -> int:
    """click's own `main` would print errors as they are, and give a closed pipe exit code 1."""
    try:
        with flowfn.make_context("flowfn", arguments or ["--help"]) as context:
            return flowfn.invoke(context) or Exit.DONE
    except click.exceptions.Exit as stop:
        return stop.exit_code
    except (KeyboardInterrupt, click.Abort):
        terminal.tell("Interrupted.")
        return Exit.INTERRUPTED
    except click.ClickException as error:
        terminal.complain(error.format_message())
        if isinstance(error, click.UsageError) and error.ctx is not None:
            terminal.tell(f"See `{error.ctx.command_path} --help`.")
        return Exit.MISUSE
    except FlowError as error:
        terminal.complain(terminal.in_cli_terms(str(error)))
        return Exit.FAILED if isinstance(error, StorageError) else Exit.MISUSE
    except BrokenPipeError:
        raise
    except Exception as error:
        terminal.show_traceback(error)
        return Exit.FAILED
