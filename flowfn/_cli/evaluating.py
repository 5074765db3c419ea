"""`backtest` and `eval`. They import `flowfn.evals` only once they are run."""

from __future__ import annotations

import logging
import math
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from flowfn._cli import options, showing, targets, terminal
from flowfn._cli.database import SHORT_ID, open_database, require_runs, whole_id
from flowfn._cli.importing import import_code, member
from flowfn._cli.options import Exit, Refusal
from flowfn._model.typevars import T

if TYPE_CHECKING:
    from flowfn.evals import Report

_ROWS = 20
_IN_CODE = re.compile(r"(.+):([\w.]+)")


def _to_bounds(context: click.Context, parameter: click.Parameter, given: Sequence[str]) -> Any:
    bounds = {}
    for text in given:
        name, _, typed = map(str.strip, text.rpartition("="))
        try:
            bound = float(typed[:-1]) / 100 if typed.endswith("%") else float(typed)
        except ValueError:
            bound = math.nan
        if not name or not math.isfinite(bound):
            raise click.BadParameter(f"{text!r} is not SCORE=NUMBER, as in correct=0.9.")
        if name in bounds:
            raise click.BadParameter(f"{name!r} is given twice.")
        bounds[name] = bound
    return bounds


def _bound(*names: str, help: str) -> Any:
    return click.option(*names, multiple=True, metavar="SCORE=X", callback=_to_bounds, help=help)


def _together(*decorators: Any) -> Callable[[T], T]:
    def decorate(command: T) -> T:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


_scorers = click.option(
    *("--scorer", "-s", "scorers"),
    multiple=True,
    metavar="NAME",
    help="A scorer, or a list of them, in the target's module or as in scorers.py:exact.",
)
_against = click.option(
    "--against", metavar="EVALUATION", help="Compare with this one: a name, an id or a .json file."
)
_change_bounds = _together(
    _bound("--max-drop", help="Fail if the mean fell by more than X."),
    _bound("--max-rise", help="Fail if the mean rose by more than X. Lower then counts as better."),
)
_judging = _together(
    _bound("--min", "at_least", help="Fail if the mean is below X."),
    _bound("--max", "at_most", help="Fail if the mean is above X. Lower then counts as better."),
    click.option(
        "--max-errors",
        type=click.IntRange(0),
        default=0,
        metavar="N",
        help="Let N results pass that did not finish, or whose scorer raised. Default: 0.",
    ),
    click.option("--all", "-a", "shows_all", is_flag=True, help=f"List more than {_ROWS} rows."),
    options.db,
    options.as_json,
)


@dataclass
class _Judge:
    """Prints a report as the options ask, and gives the exit code that its thresholds set."""

    at_least: Mapping[str, float]
    at_most: Mapping[str, float]
    max_errors: int
    shows_all: bool
    as_json: bool
    max_drop: Mapping[str, float]
    max_rise: Mapping[str, float]
    max_changed: int | None = None

    def judge(self, report: Report, baseline: Report | None = None, *, both: bool = True) -> Exit:
        """With a baseline, the comparison is printed too, and without `both` only that."""
        from flowfn.evals._comparing import compare, regressions
        from flowfn.evals._thresholds import shortfalls

        rows, lower = None if self.shows_all else _ROWS, {*self.at_most, *self.max_rise}
        bounds = self.at_least, self.at_most, self.max_changed, self.max_errors
        problems = list(shortfalls(report, *bounds))
        change = None if baseline is None else compare(baseline, report, lower_is_better=lower)
        if change is not None and (self.max_drop or self.max_rise or not change.pairs):
            problems += regressions(change, self.max_drop, self.max_rise, self.max_errors)
        problems = list(map(terminal.in_cli_terms, problems))
        if self.as_json:
            data = report.to_json() if both else {}
            if change is not None:
                data |= {"comparison": change.to_json()} if both else change.to_json()
            terminal.write_json({**data, "problems": problems})
        else:
            tables = [report.table(rows, lower_is_better=lower)] if both else []
            tables += [] if change is None else [change.table(rows)]
            terminal.write([line] for line in "\n\n".join(tables).split("\n"))
        sys.stdout.flush()
        for problem in problems:
            terminal.tell(("Failed: ", "bold red"), problem)
        return Exit.FAILED if problems else Exit.DONE


def _judge_from(settings: dict[str, Any], *, compares: bool = False) -> _Judge:
    """Take the judge's options out of a command's."""
    own = {each.name: settings.pop(each.name) for each in fields(_Judge) if each.name in settings}
    judge = _Judge(**{"max_drop": {}, "max_rise": {}, **own})
    if (judge.max_drop or judge.max_rise) and not compares:
        raise click.UsageError("--max-drop and --max-rise go with --against.")
    return judge


@click.command()
@click.argument("target")
@click.option("--rerun", "-r", multiple=True, metavar="TASK", help="A task that may really run.")
@_scorers
@options.labels
@options.since
@click.option("--limit", "-n", type=click.IntRange(1), metavar="N", help="Only the newest N runs.")
@click.option(
    "--max-changed", type=click.IntRange(0), metavar="N", help="Fail if more than N runs differ."
)
@_judging
def backtest(
    target: str,
    rerun: Sequence[str],
    scorers: Sequence[str],
    db: str | None,
    **settings: Any,
) -> Exit:
    """Replay a flow's finished runs against the present code, and tell which would differ.

    It runs the flow's body and the tasks named with --rerun, and writes nothing.
    """
    from flowfn import evals

    judge = _judge_from(settings)
    with terminal.prints_to_stderr(judge.as_json):
        loaded = targets.load(target, db)
        flow = loaded.only_flow()
        require_runs(flow._storage())
        terminal.show_log(logging.WARNING)
        tasks = [_task_named(loaded, name) for name in rerun]
        report = evals.backtest(
            flow, rerun=tasks, scorers=_scorers_named(loaded, scorers), **settings
        )
    return judge.judge(report)


class _RunsByDefault(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        is_implied = args and args[0] not in (*self.commands, *ctx.help_option_names)
        return super().parse_args(ctx, ["run", *args] if is_implied else args or ["--help"])


@click.group("eval", cls=_RunsByDefault)
def evaluation() -> None:
    """Score a flow on cases, and list, show and compare evaluations.

    `flowfn eval TARGET CASES` is short for `flowfn eval run TARGET CASES`.
    """


@evaluation.command("run")
@click.argument("target")
@click.argument("cases")
@_scorers
@click.option("--name", metavar="NAME", help="What the evaluation is listed as.")
@click.option(
    "--repetitions",
    type=click.IntRange(1),
    default=1,
    metavar="N",
    help="Runs of each case. Default: 1.",
)
@click.option("--concurrency", type=click.IntRange(1), metavar="N", help="Cases at once.")
@click.option("--new", is_flag=True, help="Begin anew, even if this evaluation is unfinished.")
@_against
@_change_bounds
@_judging
def _run(
    target: str,
    cases: str,
    scorers: Sequence[str],
    new: bool,
    against: str | None,
    db: str | None,
    **settings: Any,
) -> Exit:
    """Run a flow on each case, and score it. If this is cut short, the same command goes on.

    CASES is a .csv or .jsonl file, or a list in your code, as in app.py:CASES.
    """
    from flowfn import evals

    judge = _judge_from(settings, compares=against is not None)
    with terminal.prints_to_stderr(judge.as_json):
        loaded = targets.load(target, db)
        flow = loaded.only_flow()
        terminal.show_log(logging.WARNING)
        # Before the run, which may be costly, and may take over the name.
        baseline = None if against is None else _load(against, flow._storage, flow.name)
        is_in_code = _IN_CODE.fullmatch(cases) and not os.path.exists(cases)
        given = _find(loaded, cases) if is_in_code else cases
        scoring = _scorers_named(loaded, scorers)
        report = evals.evaluate(flow, given, scoring, resume=not new, progress=True, **settings)
    return judge.judge(report, baseline)


@evaluation.command("ls")
@click.option("--flow", metavar="NAME", help="Only the evaluations of this flow.")
@click.option("--limit", "-n", type=click.IntRange(1), metavar="N", help="Only the newest N.")
@options.db
@options.as_json
def _ls(flow: str | None, limit: int | None, db: str | None, as_json: bool) -> None:
    """List the stored evaluations, newest first."""
    from flowfn.evals import evaluations
    from flowfn.evals._json import means_json
    from flowfn.evals._tables import number, tally

    found = evaluations(open_database(db), flow=flow, limit=limit)
    if as_json:
        plain = ("id", "thread_id", "flow", "name", "status", "total", "counts")
        terminal.write_json(
            [
                {name: getattr(each, name) for name in plain}
                | {"created_at": each.created_at.isoformat(), "means": means_json(each.means)}
                for each in found
            ]
        )
    elif found:
        rows = [
            [
                *(each.id[:SHORT_ID], each.name or "", each.flow, terminal.status(each.status)),
                *(showing.local_time(each.created_at), tally(each.counts) if each.counts else ""),
                ", ".join(f"{name} {number(mean.value)}" for name, mean in each.means.items()),
            ]
            for each in found
        ]
        terminal.table(["ID", "NAME", "FLOW", "STATUS", "BEGAN", "RESULTS", "MEANS"], rows)
    else:
        terminal.tell("No evaluations found.")


@evaluation.command("show")
@click.argument("name", metavar="EVALUATION")
@_judging
def _show(name: str, db: str | None, **settings: Any) -> Exit:
    """Show the report of an EVALUATION: a name, an id, or a file that --json wrote."""
    return _judge_from(settings).judge(_load(name, lambda: open_database(db)))


@evaluation.command("compare")
@click.argument("before")
@click.argument("after")
@_change_bounds
@_judging
def _compare(before: str, after: str, db: str | None, **settings: Any) -> Exit:
    """Compare two evaluations case by case. Each is a name, an id, or a file that --json wrote."""
    old, new = (_load(name, lambda: open_database(db)) for name in (before, after))
    return _judge_from(settings, compares=True).judge(new, old, both=False)


def _load(typed: str, storage: Callable[[], Any], flow: str | None = None) -> Report:
    """The report in a file, or that of the newest evaluation with this name or id."""
    from flowfn.evals import Report, evaluations

    if typed.lower().endswith(".json"):
        try:
            return Report.from_json(Path(typed).expanduser().read_bytes())
        except OSError as error:
            raise Refusal(f"The file {typed!r} cannot be read: {error.strerror}.") from None
    require_runs(checkpointer := storage())
    stored = evaluations(checkpointer)
    id = whole_id(typed, (each.id for each in stored))
    found = [x for x in stored if x.name == typed] or [x for x in stored if x.id == id]
    if not found:
        raise Refusal(f"No evaluation has the name or the id {typed!r}. See `flowfn eval ls`.")
    found = [each for each in found if each.flow == flow] or found
    if len(flows := sorted({each.flow for each in found})) > 1:
        raise Refusal(f"{typed!r} names evaluations of {' and '.join(flows)}. Give an id.")
    if found[0].status != "done":  # A part of its cases must not pass for all of them.
        raise Refusal(
            f"The evaluation {typed!r} is {found[0].status}. Run it again to finish it, or give "
            "the id of one that is done."
        )
    return found[0].report()


def _find(loaded: targets.Target, typed: str) -> Any:
    """What `name` stands for in the target's module, or `file.py:name` in another."""
    place = _IN_CODE.fullmatch(typed)
    module, name = (import_code(place[1]), place[2]) if place else (loaded.module, typed)
    if module is None or (found := member(module, name)) is None:
        where = place[1] if place else loaded.typed
        raise Refusal(f"There is no `{name}` in {where}. For another file, write FILE.py:{name}.")
    return found


def _scorers_named(loaded: targets.Target, names: Iterable[str]) -> dict[str, Any]:
    from flowfn.evals._scoring import by_name

    scorers: dict[str, Any] = {}
    for typed in names:
        found = _find(loaded, typed)
        named = {typed.rpartition(":")[2]: found} if callable(found) else by_name(found)
        for name in named.keys() & scorers.keys():
            raise Refusal(f"Two scorers are named {name!r}. Leave one out, or rename it.")
        scorers |= named
    return scorers


def _task_named(loaded: targets.Target, typed: str) -> Any:
    """A task of the user's code, and else the name itself, which may be that of a node."""
    from flowfn._api.task import Task

    if _IN_CODE.fullmatch(typed) and ".py:" in typed:
        return _find(loaded, typed)
    found = loaded.module and member(loaded.module, typed)
    return found if isinstance(found, Task) else typed
