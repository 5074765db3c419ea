"""`ls` and `show`."""

from __future__ import annotations

import sys
from dataclasses import asdict

import click

from flowfn._api.flow import list_threads
from flowfn._cli import options, showing, terminal
from flowfn._cli.database import open_database, open_thread, snapshot_of
from flowfn._cli.families import family_lines
from flowfn._cli.options import Exit
from flowfn._hosts.calling import blocking
from flowfn._model.records import Status
from flowfn._model.reports import step_json
from flowfn._runs.failures import traceback_of


@click.command()
@options.statuses
@options.flow
@options.labels
@options.parent
@options.no_children
@click.option(
    *("--limit", "-n"),
    type=click.IntRange(0, 2**31),
    default=50,
    metavar="N",
    help="How many to list. Default: 50. 0 lists all.",
)
@options.db
@options.as_json
def ls(
    statuses: list[Status],
    flow: str | None,
    labels: dict[str, str],
    parent: str | None,
    no_children: bool,
    limit: int,
    db: str | None,
    as_json: bool,
) -> None:
    """List the threads, newest run first."""
    family = options.spawned_by(parent, no_children)
    query = open_database(db), flow, statuses, labels, limit + 1 if limit else None, None
    found = blocking(list_threads, *query, newest_first=True, spawned_by=family)
    listed = found[: limit or None]
    has_parents = parent is None and any(each.parent is not None for each in listed)
    if as_json:
        terminal.write_json([each.to_json(details=False) for each in listed])
    elif listed:
        rows = [
            [
                each.thread_id,
                *[each.parent or ""] * has_parents,
                *(each.flow, terminal.status(each.status)),
                *(showing.local_time(each.updated_at), showing.summary(each)),
            ]
            for each in listed
        ]
        names = ["THREAD", *["PARENT"] * has_parents, "FLOW", "STATUS", "UPDATED", "SUMMARY"]
        terminal.table(names, rows)
    else:
        terminal.tell("No threads found.")
    if len(found) > len(listed):
        sys.stdout.flush()
        advice = " To leave out children, add --no-children." * has_parents
        terminal.tell(f"These are the newest {limit:,}. For all, add --limit 0.{advice}")


@click.command()
@click.argument("thread")
@click.option("--all", "-a", "unfolded", is_flag=True, help="Fold no loop, map or list.")
@click.option("--mermaid", is_flag=True, help="Print a Mermaid diagram.")
@click.option("--exit-status", is_flag=True, help="Exit with the code of the run's status.")
@options.db
@options.as_json
def show(
    thread: str, unfolded: bool, mermaid: bool, exit_status: bool, db: str | None, as_json: bool
) -> Exit:
    """Show a thread's run: its steps, its doubts, and what it waits for or failed with."""
    if mermaid and as_json:
        raise click.UsageError("Choose one of --mermaid and --json.")
    records = open_thread(db, thread)
    snapshot = snapshot_of(records)
    outcome = records.present(snapshot)
    traceback: str | None = blocking(records.read, traceback_of)
    if as_json:
        steps = list(map(step_json, blocking(records.steps)))
        doubts = list(map(asdict, blocking(records.doubts)))
        run = outcome.to_json()
        run["children"] = [child.to_json(details=False) for child in outcome.children]
        terminal.write_json({**run, "steps": steps, "doubts": doubts, "traceback": traceback})
    elif mermaid:
        sys.stdout.write(blocking(records.graph, not unfolded).draw_mermaid())
    else:
        terminal.say(*showing.headline(outcome))
        times = map(showing.local_time, (outcome.created_at, outcome.updated_at))
        terminal.say(("Began {}, last changed {}".format(*times), "dim"))
        if outcome.priority:
            terminal.say(f"Priority: {outcome.priority}")
        if outcome.deadline is not None:
            terminal.say(f"Deadline: {showing.local_time(outcome.deadline)}")
        if outcome.labels:
            terminal.say("Labels: ", ", ".join(map("=".join, outcome.labels.items())))
        terminal.write(showing.tree_lines(blocking(records.graph, not unfolded)))
        terminal.write(map(showing.doubt_line, blocking(records.doubts)))
        terminal.write(family_lines(outcome, db, in_full=unfolded))
        terminal.write(showing.wait_lines(snapshot.waits))
        if traceback is not None:
            terminal.write([line] for line in terminal.in_cli_terms(traceback).split("\n"))
    return Exit.of(outcome.status) if exit_status else Exit.DONE
