"""Find the code that would not survive a replay."""

from __future__ import annotations

from typing import Any

from flowfn._api.flow import BaseFlow
from flowfn._api.script import Answers, Script
from flowfn._checking.erasures import Erasure, Watch, is_branch
from flowfn._codec.format1.fingerprint import fingerprint
from flowfn._codec.preview import preview
from flowfn._hosts.calling import awaiting, blocking
from flowfn._lowlevel import AttemptHandle, Host, Settings
from flowfn._model.errors import ReplayMismatch, RunPaused
from flowfn._model.events import Event
from flowfn._model.tracebacks import show_site
from flowfn._model.typevars import T
from flowfn._runs.execution import Arguments
from flowfn.testing._script import in_memory, play

# A branch that a coin decides goes unnoticed once in a thousand checks.
_FINAL_REPLAYS = 10
_ADVICE = "Move what varies into a task, or take it from flowfn.now(), uuid() or random()."


class _Check:
    """One `check_replay`. It ends each attempt as soon as a step has ended."""

    def __init__(self, flow: BaseFlow[Any, Any, Any]) -> None:
        settings = Settings(listeners=(self._hear,))
        self._do = in_memory(flow, settings=settings, on_attempt=self._follow, keeps_scratch=True)
        self._flow = flow
        self._attempt: AttemptHandle | None = None
        self._sites: dict[str, tuple[str, int] | None] = {}
        self._files = Watch(on_loss=self._note_loss)
        self._loss: str | None = None

    def _follow(self, attempt: AttemptHandle) -> None:
        self._check_claims()
        self._attempt = attempt
        self._files.follow(attempt)

    def _note_loss(self, erasure: Erasure, task: str) -> None:
        self._loss = self._loss or erasure.explain(task)

    def _hear(self, event: Event) -> None:
        if event.path:
            self._sites.setdefault(event.path[-1].id, event.site)
            # What is submitted to a pool ends again in every attempt.
            if event.kind == "ended" and self._attempt and not is_branch(event.path[-1]):
                self._attempt.drain()

    def _where(self, site: tuple[str, int] | None) -> str:
        code = getattr(self._flow.fn, "__code__", None)
        site = site or (code and (code.co_filename, code.co_firstlineno))
        return show_site(site) if site else self._flow.name

    def _check_claims(self) -> None:
        if self._attempt is not None and self._attempt.left_unclaimed:
            entry = min(self._attempt.left_unclaimed, key=lambda entry: entry.began)
            site = self._sites.get(self._attempt.journal.step_id(entry.first.step))
            raise ReplayMismatch(
                f"{self._where(site)} calls {entry.describe()} in one attempt and not in another, "
                f"so the way to that line is not deterministic. {_ADVICE}"
            )

    async def run(self, host: Host, arguments: Arguments, script: Script) -> Any:
        try:
            with self._files.active():
                value = await self._replay_often(host, arguments, script)
        except Exception:
            if self._loss is None:  # Otherwise the lost file is the likely cause.
                raise
        if self._loss is not None:
            raise ReplayMismatch(self._loss)
        return value

    async def _replay_often(self, host: Host, arguments: Arguments, script: Script) -> Any:
        outcome = await play(host, self._do, arguments, script)
        if outcome.status in ("paused", "sleeping"):
            raise RunPaused(
                f"{self._flow.name}() waits for {outcome.summary or 'its timer'}, so the rest of "
                "it is unchecked. Pass answers= for its questions, and use a FakeClock for its "
                "sleeps and deadlines.",
                outcome,
            )
        first = outcome.value
        for _ in range(_FINAL_REPLAYS):
            await self._do.replay_again(host)
            again = await play(host, self._do, arguments, script)
            self._check_claims()
            if again.status != "done" or fingerprint(again.value) != fingerprint(first):
                raise ReplayMismatch(
                    f"The flow at {self._where(None)} returned {preview(first)}, but with the same "
                    f"steps it then {'returned' if again.status == 'done' else 'asked'} "
                    f"{again.summary}. {_ADVICE}"
                )
        return first


def check_replay(
    flow: BaseFlow[Any, T, Any], /, *args: Any, answers: Answers = (), **kwargs: Any
) -> T:
    """Run a flow in memory, replay it from the top after every step, and return its value.

    Raises `ReplayMismatch`, with the file and line of the first call that is not the same each
    time, or of a line that erases a file which finished tasks wrote. `answers` is as for
    `run_flow`. Tasks really run, so `fake` those that must not.
    """
    value: T = blocking(_Check(flow).run, (args, kwargs), Script(answers))
    return value


async def acheck_replay(
    flow: BaseFlow[Any, T, Any], /, *args: Any, answers: Answers = (), **kwargs: Any
) -> T:
    """`check_replay`, for async tests."""
    value: T = await awaiting(_Check(flow).run, (args, kwargs), Script(answers))
    return value
