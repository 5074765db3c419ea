"""The commands that change a database, and run nothing."""

from __future__ import annotations

from dataclasses import asdict, replace
from functools import partial
from typing import Any

import click

from flowfn._api.operations import Records
from flowfn._checkpointers.opening import to_checkpointer
from flowfn._cli import options, showing, terminal
from flowfn._cli.database import open_database, open_thread, read_answer, snapshot_of, whole_id
from flowfn._cli.matching import Action, Selection, takes_filters
from flowfn._cli.options import Exit, Refusal, TakesValues
from flowfn._cli.values import read_value
from flowfn._codec.preview import preview
from flowfn._hosts.calling import blocking
from flowfn._lowlevel import MESSAGE
from flowfn._model.errors import SerializationError
from flowfn._model.options import to_thread_id
from flowfn._model.queueing import Queueing, When
from flowfn._model.records import FORMAT, Status
from flowfn._model.wording import counted
from flowfn._runs.execution import INPUT
from flowfn._runs.runs import Address
from flowfn._savers import copying

_THREADS_SHOWN = 20


def _report(records: Records, as_json: bool, news: str) -> None:
    outcome = records.present(snapshot_of(records))
    if as_json:
        terminal.write_json(outcome.to_json())
        return
    advice = ", for a worker or `flowfn resume`" if outcome.status == "queued" else ""
    terminal.say(f"{news} ", *showing.headline(outcome), advice)


@click.command(cls=TakesValues)
@click.argument("thread")
@click.argument("value")
@options.to
@options.by
@options.db
@options.as_json
def answer(
    thread: str, value: str, to: str | None, by: str | None, db: str | None, as_json: bool
) -> None:
    """Answer a run's question, and leave the run to a worker.

    VALUE is yes, no, a number, JSON, text or @file. The question's schema decides which.
    """
    records = open_thread(db, thread)
    given = read_answer(records, value, to, by)
    blocking(records.answer, [given])
    _report(records, as_json, f"Answered {preview(given.value)}.")


@click.command(cls=TakesValues)
@click.argument("thread")
@click.argument("topic")
@click.argument("value")
@click.option("--id", "name", help="Sending again with the same id does nothing.")
@options.db
@options.as_json
def send(
    thread: str, topic: str, value: str, name: str | None, db: str | None, as_json: bool
) -> None:
    """Leave a message for a thread's receive(TOPIC)."""
    records, message = open_thread(db, thread), read_value(value)
    arguments = blocking(records.read, lambda tables, run: tables.input(run.id))
    try:
        if arguments is not None:  # A message under the wrong secret would stop the run for good.
            records.checkpointer._codec.dump_beside(None, MESSAGE, arguments, INPUT)
    except SerializationError as error:
        raise Refusal(f"The message was not sent: {terminal.in_cli_terms(str(error))}.") from None
    blocking(records.send, topic, message, name)
    _report(records, as_json, f"Sent {preview(message)}.")


@click.command()
@click.argument("thread", required=False)
@takes_filters
@click.option("--no-rollback", is_flag=True, help="End it now, and give up on its undo calls.")
@options.db
@options.as_json
def cancel(
    thread: str | None, no_rollback: bool, db: str | None, as_json: bool, **filters: Any
) -> Exit:
    """End a thread's current run for good, or all the unfinished runs that match the filters."""
    (selection := Selection(**filters)).check_against(thread)
    if thread is None:
        from flowfn._runs import bulk

        act = partial(bulk.cancel, undo=not no_rollback)
        action = Action("Cancel", "cancelled", bulk.CANCELLABLE, act)
        return selection.act(action, db, as_json)
    records = open_thread(db, thread)
    is_cancelled = blocking(records.cancel, not no_rollback).status != "done"
    _report(records, as_json, "Cancelled its run." if is_cancelled else "Nothing to cancel.")
    return Exit.DONE


@click.command()
@click.argument("thread", required=False)
@takes_filters
@options.priority
@options.delay
@options.deadline
@options.db
@options.as_json
def retry(
    thread: str | None,
    priority: int | None,
    delay: When | None,
    deadline: When | None,
    db: str | None,
    as_json: bool,
    **filters: Any,
) -> Exit:
    """Hand a thread's failed run back to the workers, or all that match the filters."""
    (selection := Selection(**filters)).check_against(thread)
    queueing = Queueing(priority, delay, deadline)
    if thread is None:
        from flowfn._runs import bulk

        action = Action("Retry", "retried", bulk.RETRIABLE, partial(bulk.retry, queueing=queueing))
        return selection.act(action, db, as_json)
    records = replace(open_thread(db, thread), queueing=queueing)
    has_failed = snapshot_of(records).status == "failed"
    blocking(records.retry)
    _report(records, as_json, "Retried its run." if has_failed else "Nothing to retry.")
    return Exit.DONE


@click.command()
@click.argument("thread")
@click.argument("step", required=False)
@click.option("--failed", is_flag=True, help="Every failed step, in place of STEP.")
@options.db
@options.as_json
def redo(thread: str, step: str | None, failed: bool, db: str | None, as_json: bool) -> None:
    """Void a step and all that came of it, so that they run again.

    STEP is an id from `show`, or the name of a task that was called once.
    """
    if (step is not None) == failed:
        raise click.UsageError("Give either a STEP or --failed.")
    records = open_thread(db, thread)
    before = {each.id for each in blocking(records.steps)}
    blocking(records.redo, None if step is None else _whole_step_id(records, step))
    voided = before - {each.id for each in blocking(records.steps)}
    _report(records, as_json, f"Voided {counted(len(voided), 'step')}.")


@click.command()
@click.argument("thread")
@click.argument("new_thread")
@click.option("--before", metavar="STEP", help="Copy only what came before this step.")
@options.db
@options.as_json
def fork(thread: str, new_thread: str, before: str | None, db: str | None, as_json: bool) -> None:
    """Copy a thread's current run to a new thread."""
    records, new = open_thread(db, thread), Address(to_thread_id(new_thread))
    blocking(records.fork, new.thread, None if before is None else _whole_step_id(records, before))
    _report(replace(records, address=new), as_json, "Forked.")


@click.command()
@click.option(
    "--older-than",
    required=True,
    metavar="AGE",
    callback=options.to_age,
    help="The time since a run last changed, such as 12h or 30d.",
)
@options.statuses
@options.flow
@click.option("--dry-run", is_flag=True, help="Say what would go, and delete nothing.")
@options.db
@options.as_json
def prune(
    older_than: float,
    statuses: list[Status],
    flow: str | None,
    dry_run: bool,
    db: str | None,
    as_json: bool,
) -> None:
    """Delete old runs: by default, those that are done or cancelled."""
    from flowfn._checkpointers import pruning

    pruned = pruning.prune(
        open_database(db),
        older_than=older_than,
        status=statuses or pruning.FINISHED,
        flow=flow,
        dry_run=dry_run,
    )
    if as_json:
        terminal.write_json({**asdict(pruned), "dry_run": dry_run})
        return
    if dry_run:
        lines = [*pruned.threads, *(f"{thread} (older runs only)" for thread in pruned.shortened)]
        terminal.write([line] for line in lines[:_THREADS_SHOWN])
        if more := lines[_THREADS_SHOWN:]:
            terminal.say(f"... and {len(more):,} more, which --json lists")
    runs, threads = counted(pruned.runs, "run"), len(pruned.threads)
    verb = "Would delete" if dry_run else "Deleted"
    terminal.say(f"{verb} {runs}, and with that {counted(threads, 'whole thread')}.")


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
            raise Refusal(
                f"{name} takes a file's path, or a URL such as postgresql://user@host/database."
            )
    copied = copying.copy(open_database(source)._saver, to_checkpointer(target)._saver)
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


def _whole_step_id(records: Records, given: str) -> str:
    steps = blocking(records.steps)
    is_name = any(given in (step.name, step.name.rpartition(".")[2]) for step in steps)
    return given if is_name else whole_id(given, (step.id for step in steps))
