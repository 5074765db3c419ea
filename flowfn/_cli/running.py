"""`run` and `resume`, which execute a flow here and ask its questions at the terminal."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import click

from flowfn._api import resumable
from flowfn._api.flow import AnyFlow
from flowfn._api.operations import Operations, Records
from flowfn._checking.erasures import Erasure, Watch
from flowfn._cli import options, showing, targets, terminal
from flowfn._cli.database import read_answer, require_runs, snapshot_in, snapshot_of
from flowfn._cli.families import family_lines, first_asking
from flowfn._cli.options import Exit, Refusal, TakesValues
from flowfn._cli.values import read_arguments, read_value
from flowfn._codec.answers.json_values import value_json
from flowfn._codec.preview import preview
from flowfn._hosts.calling import blocking
from flowfn._lowlevel import AttemptHandle, Host, describe_call
from flowfn._model.errors import (
    FlowError,
    InterruptClosed,
    InvalidAnswer,
    ReplayMismatch,
    UnknownThread,
)
from flowfn._model.outcome import Interrupt, Outcome
from flowfn._model.policies import OnMismatch
from flowfn._model.queueing import Queueing, When
from flowfn._model.records import Wait
from flowfn._runs import runs
from flowfn._runs.answers import Answer
from flowfn._runs.execution import Arguments
from flowfn._runs.runs import Address, Snapshot, new_uid
from flowfn._savers.memory import SqliteMemory
from flowfn._savers.tables import Tables

_IN_MEMORY = (
    "The flow's checkpointer is in memory, so its runs end with this command. To keep them, give "
    "it a file, as in @entrypoint(checkpointer='runs.db')."
)

_no_input = click.option("--no-input", is_flag=True, help="Ask nothing, even at a terminal.")


@click.command(cls=TakesValues)
@click.argument("target")
@click.argument("arguments", nargs=-1)
@click.option(
    "--thread", "-t", metavar="ID", help="Default: a new thread, or that of a resumable call."
)
@click.option("--new", is_flag=True, help="Begin another run on a thread that has one.")
@click.option("--enqueue", is_flag=True, help="Leave the run to a worker, and run nothing.")
@options.priority
@options.delay
@options.deadline
@click.option(
    "--if-unfinished",
    type=click.Choice(["skip", "replace"]),
    help="If the thread has an unfinished run: do nothing, or replace one that has not begun.",
)
@options.labels
@options.by
@options.on_mismatch
@_no_input
@options.db
@options.as_json
def run(
    target: str,
    arguments: tuple[str, ...],
    thread: str | None,
    new: bool,
    enqueue: bool,
    priority: int | None,
    delay: When | None,
    deadline: When | None,
    if_unfinished: str | None,
    labels: dict[str, str],
    on_mismatch: OnMismatch | None,
    **settings: Any,
) -> Exit:
    """Run a flow, or continue the thread's run of the same arguments.

    TARGET is app.py, app.py:flow or package.module:flow. Each of the ARGUMENTS is VALUE or
    NAME=VALUE, and is read as the flow's annotation says.
    """
    if not enqueue and (delay is not None or if_unfinished):
        raise click.UsageError("--delay and --if-unfinished go with --enqueue.")
    if if_unfinished and thread is None:
        raise click.UsageError("--if-unfinished is about a thread's runs. Give --thread too.")
    session = _Session(target, **settings)
    flow = session.target.only_flow()
    given = read_arguments(flow.fn, len(flow._receiver), arguments)
    try:
        flow._program.identify(flow._receiver, given)
    except TypeError as misfit:
        raise Refusal(f"{misfit}.") from None
    is_resumable = flow._options.get("resumable") and thread is None and not new
    thread = new_uid()[:12] if thread is None else thread
    do = session.open(
        flow,
        thread,
        labels=labels,
        on_mismatch=on_mismatch,
        if_unfinished=if_unfinished or "error",
        priority=priority,
        delay=delay,
        deadline=deadline,
    )
    if enqueue:
        if _is_in_memory(do):
            raise Refusal(f"No worker would find the run. {_IN_MEMORY}")
        if on_mismatch is not None:
            terminal.tell("--on-mismatch is not stored with a run. Give it to `flowfn worker`.")
        own = blocking(resumable.address, do, given) if is_resumable else do
        if not (new or if_unfinished) and (unfinished := blocking(_hand_over, own, given)):
            session.do = own
            terminal.tell("This run was begun already. To queue another as well, add --new.")
            session.report(unfinished)
        else:
            session.report(blocking(do.enqueue, given))
        return Exit.DONE
    if is_resumable:
        do = session.do = blocking(resumable.address, do, given)
        return session.see_through(partial(blocking, resumable.run, do, given))
    return session.see_through(partial(blocking, do.start if new else do.run, given))


@click.command(cls=TakesValues)
@click.argument("target")
@click.argument("thread")
@click.argument("value", required=False)
@options.to
@options.by
@options.on_mismatch
@_no_input
@options.db
@options.as_json
def resume(
    target: str,
    thread: str,
    value: str | None,
    to: str | None,
    on_mismatch: OnMismatch | None,
    **settings: Any,
) -> Exit:
    """Continue a thread's run, with VALUE as the answer to its question."""
    if value is None and to is not None:
        raise click.UsageError("--to goes with an answer. Give the VALUE too.")
    session = _Session(target, **settings)
    do = session.open(_owner(session.target, thread), thread, on_mismatch=on_mismatch)
    answers = [] if value is None else [read_answer(do, value, to, session.by)]
    if not answers and snapshot_of(do).run.finished:  # A worker may have been first.
        return session.see_through(partial(blocking, do.outcome))
    return session.see_through(partial(blocking, do.resume, answers))


async def _hand_over(host: Host, do: Operations, given: Arguments) -> Outcome[Any] | None:
    """Leave the thread's unfinished run to the workers, if it has one with these arguments."""
    call = do.program.run_call(do.receiver, given)

    async def transaction(tables: Tables) -> Snapshot | None:
        run = runs.check_flow(do.address, await tables.lock(do.address.thread))
        if run is None or run.finished or not call.is_of(run):
            return None
        run.labels = {**run.labels, **do.labels}
        if run.status == "failed":
            await runs.retry_run(tables, run, do.queueing.from_now())
        elif do.queueing != Queueing():
            raise Refusal(
                "This run is queued or under way already, and keeps its priority, delay and "
                "deadline. Add --if-unfinished replace or skip, or --new to queue another."
            )
        await tables.update_run(run)
        return await snapshot_in(tables, run)

    found = await do.write(host, transaction)
    return found and do.present(found)


def _is_in_memory(do: Operations) -> bool:
    return isinstance(do.checkpointer._saver, SqliteMemory)


def _owner(target: targets.Target, thread: str) -> AnyFlow:
    """The flow that the thread belongs to."""
    problems: list[Exception] = []
    for flow in target.flows:
        try:
            require_runs(flow._storage())
            snapshot_of(flow._operations(thread))
        except (FlowError, Refusal) as problem:
            problems.append(problem)
        else:
            return flow
    raise min(problems, key=lambda each: (isinstance(each, Refusal), type(each) is UnknownThread))


class _Session:
    """One run, from the command's first attempt to its report."""

    def __init__(
        self, target: str, *, by: str | None, no_input: bool, db: str | None, as_json: bool
    ) -> None:
        with terminal.prints_to_stderr(as_json):
            self.target = targets.load(target, db)
        terminal.show_log(logging.WARNING)
        self.by, self._db, self._as_json = by, db, as_json
        self._may_ask = terminal.has_person() and not no_input
        self._has_begun = False
        self._files = Watch(on_risk=self._doubt_erasure)

    def _doubt_erasure(self, erasure: Erasure, task: str) -> None:
        if (attempt := self._files.attempt) is not None and erasure.may_happen_again():
            place = f"erases:{erasure.site or erasure.path}"
            attempt.doubt(place, erasure.explain(task), erasure.site)

    def open(self, flow: AnyFlow, thread: str, **settings: Any) -> Operations:
        def note_attempt(attempt: AttemptHandle) -> None:
            self._has_begun = True
            self._files.follow(attempt)

        self._flow = flow
        self.do = replace(flow.thread(thread, **settings)._do, on_attempt=note_attempt)
        return self.do

    def see_through(self, attempt: Callable[[], Outcome[Any]]) -> Exit:
        try:
            with terminal.prints_to_stderr(self._as_json), self._files.active():
                outcome, has_failed = self._attempt(attempt)
                while not has_failed and self._may_ask and (go_on := self._ask(outcome)):
                    outcome, has_failed = self._attempt(go_on)
        except KeyboardInterrupt:
            if self._has_begun:
                self._tell_how_to_continue(preface="What has finished is kept. ")
            raise
        self.report(outcome)
        return Exit.FAILED if has_failed else Exit.of(outcome.status)

    def _attempt(self, attempt: Callable[[], Outcome[Any]]) -> tuple[Outcome[Any], bool]:
        """Make an attempt, and show the flow's errors. Those from before it began are refusals."""
        self._has_begun = False
        try:
            return attempt(), False
        except (Exception, SystemExit) as error:
            if isinstance(error, FlowError) and not self._has_begun:
                raise
            outcome = self._present()
            # Only the flow could check this answer against the schema's own type.
            is_asked_again = isinstance(error, InvalidAnswer) and outcome.status == "paused"
            if is_asked_again or isinstance(error, ReplayMismatch):
                terminal.complain(terminal.in_cli_terms(str(error)))
            else:
                terminal.show_traceback(error)
            if is_asked_again and not self._may_ask:
                raise click.exceptions.Exit(Exit.MISUSE) from None
            return outcome, not is_asked_again

    def _ask(self, outcome: Outcome[Any]) -> Callable[[], Outcome[Any]] | None:
        """Commit an answer to the first question, and return how to go on. None is to stop."""
        if (asking := first_asking(outcome)) is None:
            return None
        with suppress(ImportError):
            if sys.stdout.isatty():
                import readline  # noqa: F401 (it gives input() line editing)
        question = asking.interrupts[0]
        asked = Records(self.do.checkpointer, Address(asking.thread_id))
        if asking is not outcome:
            child = describe_call(asking.flow, snapshot_of(asked).run.args)
            terminal.tell((f"The child {child} asks:", "dim"))
        terminal.write(([(line, "bold")] for line in _lines_of(question.value)), sys.stderr)
        while (typed := _prompt(question)) is not None:
            try:
                given = [Answer(read_value(typed, question.response_schema), question.id, self.by)]
                blocking(asked.answer, given)
            except (Refusal, InvalidAnswer) as refusal:
                terminal.complain(str(refusal))
                continue
            except InterruptClosed as closed:  # Someone else was first, or the deadline.
                terminal.complain(str(closed))
                return self._resume_if_free
            if asking is not outcome:
                return self._resume_if_free
            # With the answer again, it waits for the outcome if a worker has taken the run.
            return partial(blocking, self.do.resume, given)
        return None

    def _resume_if_free(self) -> Outcome[Any]:
        is_free = snapshot_of(self.do).status in ("paused", "queued")
        return blocking(self.do.resume, []) if is_free else self._present()

    def _present(self) -> Outcome[Any]:
        return self.do.present(snapshot_of(self.do))

    def report(self, outcome: Outcome[Any]) -> None:
        snapshot = snapshot_of(self.do)
        is_current = snapshot.run.uid == outcome.run_id  # The thread may have other runs in line.
        if self._as_json:
            # This process has the value itself, so it is not cut short as a stored view is.
            shown = outcome.to_json()
            if outcome.status == "done":
                shown |= {"value": value_json(outcome.value), "value_is_whole": True}
            terminal.write_json(shown)
            return
        if outcome.status == "done" and outcome.value is not None:
            terminal.write([line] for line in _lines_of(outcome.value))
        sys.stdout.flush()
        is_explained = outcome.status in ("queued", "cancelled") and outcome.summary
        why = f": {showing.summary(outcome)}" if is_explained else ""
        terminal.tell(f"Thread {outcome.thread_id} is ", terminal.status(outcome.status), f"{why}.")
        if outcome.status in ("done", "cancelled"):
            return
        if not is_current:
            ahead = describe_call(snapshot.run.flow, snapshot.run.args)
            status = terminal.status(snapshot.status)
            terminal.tell(f"It waits behind {ahead}, which is ", status, ".")
        if is_current:
            terminal.write(family_lines(outcome, self._db), sys.stderr)
        terminal.write(showing.wait_lines(snapshot.waits), sys.stderr)
        if snapshot.status != "running":
            self._tell_how_to_continue(snapshot.waits)

    def _tell_how_to_continue(self, waits: Sequence[Wait] = (), preface: str = "") -> None:
        if _is_in_memory(self.do):
            terminal.tell(_IN_MEMORY)
            return
        asked = sum(wait.kind == "interrupt" for wait in waits)
        topics = [wait.key for wait in waits if wait.kind == "receive" and wait.key]
        thread, to = self.do.address.thread, ["--to", "QUESTION"] * (asked > 1)
        words = self.target.typed, thread, *["ANSWER"] * bool(asked)
        command = showing.command("resume", *words, options=to, db=self._db)
        if topics and not asked:
            # It imports no code, so it must be told of a checkpointer that the flow names.
            db = self._db or getattr(self._flow.checkpointer, "path", None)
            if db is not None or self._flow.checkpointer is None:
                send = showing.command("send", thread, topics[0], "VALUE", db=db)
                command = f"{send} && {command}"
        terminal.tell(f"{preface}To continue: ", command)


def _prompt(question: Interrupt) -> str | None:
    """Ask for an answer. None if the person leaves the question for later."""
    schema = question.response_schema
    if schema is not None:
        terminal.tell((f"Answer with {showing.expected(schema)}.", "dim"))
    while True:
        try:
            if sys.stdout.isatty() and sys.stdout is sys.__stdout__:
                typed = input("> ")
            else:
                print("> ", end="", file=sys.stderr, flush=True)
                typed = input()
        except EOFError:
            terminal.tell()
            return None
        except UnicodeError:
            typed = ""
        if typed.strip():
            return typed
        terminal.tell(("Type an answer, or press Ctrl-D to answer later.", "dim"))


def _lines_of(value: Any) -> list[str]:
    from pprint import pformat

    try:
        text = value if isinstance(value, str) else pformat(value, width=100, sort_dicts=False)
    except Exception:  # Its repr() is the user's code.
        text = preview(value)
    return text.expandtabs().removesuffix("\n").split("\n")
