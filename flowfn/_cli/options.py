"""What the commands share: options, argument types and exit codes."""

from __future__ import annotations

import enum
import re
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any, get_args

import click

from flowfn._model.durations import DURATIONS, from_iso, seconds_in
from flowfn._model.options import to_thread_id
from flowfn._model.policies import OnMismatch
from flowfn._model.queueing import HIGHEST_PRIORITY
from flowfn._model.records import Status


class Exit(enum.IntEnum):
    DONE = 0
    FAILED = 1
    MISUSE = 2
    UNFINISHED = 3
    CANCELLED = 4
    INTERRUPTED = 130
    CLOSED_PIPE = 141

    @classmethod
    def of(cls, status: Status) -> Exit:
        known = {"done": cls.DONE, "cancelled": cls.CANCELLED}
        return cls.FAILED if status in ("failed", "crashed") else known.get(status, cls.UNFINISHED)


class Refusal(click.ClickException):
    """The command cannot be done as it was typed. Nothing has changed."""


class TakesValues(click.Command):
    """A command for which `-5` is a value, not an option."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        negative = re.compile(r"-\.?\d[\d.e+-]*")
        if any(map(negative.fullmatch, args)):
            # Parsed once without them, so that a mistyped option is still refused.
            self.make_parser(ctx).parse_args(["0" if negative.fullmatch(x) else x for x in args])
            ctx.ignore_unknown_options = True
        return super().parse_args(ctx, args)


def to_age(context: click.Context, parameter: click.Parameter, text: str) -> float:
    if (seconds := seconds_in(text)) is None:
        raise click.BadParameter(f"{text!r} is not an age. Write {DURATIONS}.")
    return seconds


def spawned_by(parent: str | None, no_children: bool) -> str | None:
    """These two filters, as `Tables.current_runs` takes them."""
    if parent is not None and no_children:
        raise click.UsageError("Choose one of --parent and --no-children.")
    return "" if no_children else None if parent is None else to_thread_id(parent)


def _to_when(context: click.Context, parameter: click.Parameter, text: str | None) -> Any:
    try:
        if text is None:
            return None
        if (seconds := seconds_in(text)) is not None:
            return timedelta(seconds=seconds)
        return from_iso(datetime, text).astimezone()
    except (ValueError, OverflowError):
        raise click.BadParameter(
            f"{text!r} is neither a duration nor a time. Write {DURATIONS}, or 2030-01-31T09:00."
        ) from None


def _to_labels(context: click.Context, parameter: click.Parameter, given: Sequence[str]) -> Any:
    for text in given:
        if "=" not in text:
            raise click.BadParameter(f"{text!r} has no value. Write KEY=VALUE.")
    return dict(text.split("=", 1) for text in given)


def _to_statuses(context: click.Context, parameter: click.Parameter, given: Sequence[str]) -> Any:
    choice = click.Choice(get_args(Status), case_sensitive=False)
    return [choice(name.strip(), parameter, context) for text in given for name in text.split(",")]


db = click.option(
    "--db",
    metavar="PATH_OR_URL",
    help="The checkpointer. Default: $FLOWFN_CHECKPOINTER, else .flowfn/runs.db.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
flow = click.option("--flow", metavar="NAME", help="Only the runs of this flow.")
labels = click.option(
    *("--label", "-l", "labels"),
    multiple=True,
    metavar="KEY=VALUE",
    callback=_to_labels,
    help="A label of the thread. It may be repeated.",
)
statuses = click.option(
    *("--status", "-s", "statuses"),
    multiple=True,
    metavar="STATUS,...",
    callback=_to_statuses,
    help=f"Any of {', '.join(get_args(Status))}.",
)
parent = click.option("--parent", metavar="THREAD", help="Only the children of this thread.")
no_children = click.option(
    "--no-children", is_flag=True, help="Leave out the runs that others spawned."
)
priority = click.option(
    "--priority",
    type=click.IntRange(-HIGHEST_PRIORITY, HIGHEST_PRIORITY),
    metavar="N",
    help="Workers take a higher one first.",
)
delay = click.option(
    "--delay",
    metavar="WHEN",
    callback=_to_when,
    help="Keep it from the workers for a time such as 15m, or until 2030-01-31T09:00.",
)
deadline = click.option(
    "--deadline", metavar="WHEN", callback=_to_when, help="Cancel it if it has not ended by then."
)
since = click.option(
    "--since", metavar="WHEN", callback=_to_when, help="Only runs since 7d ago, say, or 2030-01-31."
)
to = click.option("--to", metavar="KEY_OR_ID", help="The question, if several wait.")
by = click.option("--by", metavar="NAME", help="Who answers, for `show` to tell.")
on_mismatch = click.option(
    "--on-mismatch",
    type=click.Choice(get_args(OnMismatch)),
    help="What to do with a call that differs from its record.",
)
