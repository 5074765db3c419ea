"""`worker` and `check`."""

from __future__ import annotations

import logging
from collections import Counter
from dataclasses import asdict
from typing import Any, get_args

import click

from flowfn._checking.runs import Finding, check_runs
from flowfn._cli import options, targets, terminal
from flowfn._cli.database import require_runs
from flowfn._cli.options import Exit, Refusal
from flowfn._model.policies import Durability
from flowfn._model.wording import counted

_SHOWN_OF_EACH_VERDICT = 20
_VERDICTS = {
    "mismatch": "would mismatch",
    "fails": "would fail",
    "skips": "would skip an answer",
    "repeats": "would repeat work",
    "doubts": "in doubt",
    "unchecked": "not fully checked",
    "ok": "ok",
}


@click.command()
@click.argument("names", metavar="[TARGET]...", nargs=-1)
@click.option(
    *("--concurrency", "-c"),
    type=click.IntRange(1),
    default=10,
    metavar="N",
    help="How many runs to execute at once. Default: 10.",
)
@click.option(
    "--grace",
    type=click.FloatRange(0),
    default=25.0,
    metavar="SECONDS",
    help="How long steps in flight get to finish after SIGTERM. Default: 25.",
)
@click.option(
    "--durability",
    type=click.Choice(get_args(Durability)),
    default="sync",
    help="When a step's result is committed. Default: sync.",
)
@options.on_mismatch
@click.option("--until-idle", is_flag=True, help="Stop when no run is due.")
@click.option("--quiet", "-q", is_flag=True, help="Log only warnings and errors.")
@options.db
def worker(
    names: tuple[str, ...], until_idle: bool, quiet: bool, db: str | None, **settings: Any
) -> None:
    """Execute the runs that are queued, answered, due or crashed.

    It serves each flow and each Schedule in TARGET, or just the flow of app.py:flow. With no
    TARGET, it serves the graphs of langgraph.json.
    """
    from flowfn._worker.schedules import Schedule
    from flowfn._worker.worker import Worker

    loaded = targets.load_all(names, db)
    flows = list({id(flow): flow for target in loaded for flow in target.flows}.values())
    schedules = {
        id(schedule): schedule
        for target in loaded
        for schedule in targets.every(target.module, Schedule)
        if (target.is_whole_module and db is None)
        or any(schedule.flow._program is flow._program for flow in target.flows)
    }
    working = Worker(*flows, schedules=schedules.values(), **settings)
    terminal.show_log(logging.WARNING if quiet else logging.INFO, "%(asctime)s %(message)s")
    if not quiet:
        for flow in flows:
            terminal.tell(f"Serving {flow.name} from {flow._storage()!r}")
        for schedule in schedules.values():
            terminal.tell(f"Keeping {schedule!r}")
    working.run(until_idle=until_idle)


@click.command()
@click.argument("names", metavar="[TARGET]...", nargs=-1)
@click.option(
    "--strict", is_flag=True, help="Also fail if a run has doubts or is not fully checked."
)
@options.db
@options.as_json
def check(names: tuple[str, ...], strict: bool, db: str | None, as_json: bool) -> Exit:
    """Tell which unfinished runs the present code would break.

    It replays the flows' bodies, but runs no task and writes nothing.
    """
    with terminal.prints_to_stderr(as_json):
        findings = _findings(targets.load_all(names, db))
    if as_json:
        terminal.write_json(list(map(asdict, findings)))
    else:
        _print(findings)
    passing = ("ok",) if strict else ("ok", "unchecked", "doubts")
    return Exit.DONE if all(each.verdict in passing for each in findings) else Exit.FAILED


def _findings(loaded: list[targets.Target]) -> list[Finding]:
    flows, missing = [], {}
    for flow in (flow for target in loaded for flow in target.flows):
        try:
            require_runs(flow._storage())
            flows.append(flow)
        except Refusal as refusal:
            missing[flow.name] = refusal
    if not flows:  # Most likely it is the wrong folder, which must not pass for all being well.
        raise next(iter(missing.values()))
    for name, problem in missing.items():
        terminal.tell(f"{name} has no runs to check. {problem.message}")
    terminal.show_log(logging.ERROR)
    return check_runs(*flows, others=all(target.is_whole_module for target in loaded))


def _print(findings: list[Finding]) -> None:
    for verdict in list(_VERDICTS)[:-1]:
        found = [each for each in findings if each.verdict == verdict]
        for each in found[:_SHOWN_OF_EACH_VERDICT]:
            terminal.say(terminal.status(verdict), f": thread {each.thread_id} of {each.flow}")
            terminal.write([f"  {terminal.in_cli_terms(reason)}"] for reason in each.reasons)
        if more := found[_SHOWN_OF_EACH_VERDICT:]:
            terminal.say(terminal.status(verdict), f": {len(more):,} more, which --json lists")
    counts = Counter[str](each.verdict for each in findings)
    tally = ", ".join(
        f"{counts[name]:,} {text}" for name, text in _VERDICTS.items() if counts[name]
    )
    terminal.say(counted(len(findings), "unfinished run"), tally and f": {tally}", ".")
