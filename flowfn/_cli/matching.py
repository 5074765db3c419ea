"""For `cancel` and `retry`: act on all the runs that match the filters of `ls`, after asking."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import click

from flowfn._cli import options, terminal
from flowfn._cli.database import open_database
from flowfn._cli.options import Exit, Refusal
from flowfn._hosts.calling import blocking
from flowfn._lowlevel import Host
from flowfn._model.options import check_text
from flowfn._model.records import Status
from flowfn._model.wording import counted
from flowfn._savers.saver import Saver

if TYPE_CHECKING:
    from flowfn._runs import bulk

Command = TypeVar("Command", bound=Callable[..., Any])

_SHOWN = 5


def takes_filters(command: Command) -> Command:
    """Add the options that make a `Selection`."""
    yes = click.option("--yes", "-y", is_flag=True, help="Do not ask first.")
    limit = click.option(
        *("--limit", "-n"),
        type=click.IntRange(0, 2**31),
        default=0,
        metavar="N",
        help="Only the newest N of those that match. Default: all.",
    )
    filters = options.statuses, options.flow, options.labels, options.parent, options.no_children
    for add in reversed([*filters, limit, yes]):
        command = add(command)
    return command


class Action(NamedTuple):
    verb: str
    past: str
    statuses: Sequence[Status]
    """Those of the runs that it can be done to."""
    perform: Callable[[Host, Saver, Sequence[bulk.Match]], Coroutine[Any, Any, bulk.Report]]


@dataclass(frozen=True)
class Selection:
    """Which runs a command was told to act on."""

    statuses: list[Status]
    flow: str | None
    labels: dict[str, str]
    parent: str | None
    no_children: bool
    limit: int
    yes: bool

    def check_against(self, thread: str | None) -> None:
        has_filter = any([self.statuses, self.labels, self.flow, self.parent, self.no_children])
        for option, text in (("--flow", self.flow), ("--parent", self.parent)):
            if text is not None:
                check_text(option, text)
        if thread is None and not has_filter:
            raise click.UsageError("Give a THREAD, or choose runs by --status, --flow or --label.")
        if thread is not None and (has_filter or self.limit):
            raise click.UsageError("Give either a THREAD or filters, not both.")

    def act(self, action: Action, db: str | None, as_json: bool) -> Exit:
        from flowfn._runs import bulk

        statuses = [each for each in action.statuses if each in (self.statuses or [each])]
        if not statuses:
            raise Refusal(
                f"Only runs that are {' or '.join(action.statuses)} can be {action.past}."
            )
        family = options.spawned_by(self.parent, self.no_children)
        saver, limit = open_database(db)._saver, self.limit or None
        matches = blocking(
            bulk.find,
            saver,
            statuses,
            flow=self.flow,
            labels=self.labels,
            spawned_by=family,
            limit=limit,
        )
        terminal.tell(_describe(matches))
        if matches and not self.yes:
            _confirm(f"{action.verb} {counted(len(matches), 'run')}?")
        report = blocking(action.perform, saver, matches)
        if as_json:
            terminal.write_json({"matched": len(matches), **asdict(report)})
        else:
            _say(action, report)
        return Exit.MISUSE if report.refused else Exit.DONE


def _listed(threads: Sequence[str]) -> str:
    more = f" and {len(threads) - _SHOWN:,} more" if len(threads) > _SHOWN else ""
    return ", ".join(threads[:_SHOWN]) + more


def _describe(matches: Sequence[bulk.Match]) -> str:
    if not matches:
        return "No runs match."
    counts = Counter(match.status for match in matches).most_common()
    kinds = ", ".join(f"{count:,} {status}" for status, count in counts)
    verb = "matches" if len(matches) == 1 else "match"
    threads = _listed([match.thread for match in matches])
    return f"{counted(len(matches), 'run')} {verb} ({kinds}): {threads}"


def _confirm(question: str) -> None:
    if not terminal.has_person():
        raise Refusal(
            "Nothing was changed, as there is no terminal to ask at. To go on, add --yes."
        )
    print(f"{question} [y/N] > ", end="", file=sys.stderr, flush=True)
    if sys.stdin.buffer.readline().strip().lower() not in (b"y", b"yes"):
        raise Refusal("Nothing was changed.")


def _say(action: Action, report: bulk.Report) -> None:
    terminal.say(f"{action.past.capitalize()} {counted(report.done, 'run')}.")
    if report.changed:
        runs = counted(len(report.changed), "run")
        terminal.say(f"Left {runs} alone that had changed meanwhile: {_listed(report.changed)}")
    sys.stdout.flush()
    for reason in list(report.refused.values())[:_SHOWN]:
        terminal.complain(terminal.in_cli_terms(reason))
    if len(report.refused) > _SHOWN:
        terminal.tell(f"... and {len(report.refused) - _SHOWN:,} more, which --json lists")
