"""What `authorize` is asked, and what its answers mean."""

from __future__ import annotations

import inspect
import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request

from flowfn._model.options import is_storable
from flowfn._model.records import EVALUATION, IN_EVALUATION

Action = Literal[
    "view", "answer", "start", "send", "retry", "cancel", "redo", "fork", "view_workers"
]


class ThreadId(str):
    """A thread's id as `authorize` gets it: text, which also knows its `flow` and `labels`.

    For a thread that does not exist, `flow` is None and `labels` is empty.
    """

    flow: str | None
    labels: Mapping[str, str]

    def __new__(
        cls, thread: str, flow: str | None = None, labels: Mapping[str, str] | None = None
    ) -> ThreadId:
        self = super().__new__(cls, thread)
        self.flow, self.labels = flow, labels or {}
        return self


def shown_flow(flow: str, notes: str | None) -> str:
    """The flow whose data a run shows. An evaluation and its cases show the evaluated one's."""
    if flow == EVALUATION and notes:
        return str(json.loads(notes)["flow"])
    return flow.removesuffix(IN_EVALUATION)


@dataclass(frozen=True)
class User:
    """What `authorize` may return in place of a name.

    With `sees_all`, it is not asked which threads the user may view, so lists and counts are fast
    and whole at any size. It is still asked about each change.
    """

    name: str
    sees_all: bool = False


Verdict = str | User | Literal[False] | None
Authorize = Callable[[Request, Action, ThreadId | None], Verdict | Awaitable[Verdict]]


async def ask(
    authorize: Authorize, request: Request, action: Action, threads: Sequence[ThreadId | None]
) -> list[User | HTTPException | None]:
    """For each thread, the user who is let in, or else the refusal that was raised, if any."""

    def call(thread: ThreadId | None) -> Any:
        try:
            return authorize(request, action, thread)
        except (HTTPException, PermissionError) as refusal:
            return refusal

    named = cache(_to_user)

    async def settle(verdict: Any) -> User | HTTPException | None:
        if verdict is None or type(verdict) is str:  # A list asks thousands of times.
            return named(verdict)
        try:
            return _to_user(await verdict if inspect.isawaitable(verdict) else verdict)
        except (HTTPException, PermissionError) as refusal:
            return _to_user(refusal)

    if inspect.iscoroutinefunction(authorize):
        return [await settle(call(thread)) for thread in threads]
    # A sync function may block, as on a query, so it is kept off the event loop.
    return [await settle(each) for each in await run_in_threadpool(list, map(call, threads))]


def _to_user(verdict: object) -> User | HTTPException | None:
    if isinstance(verdict, HTTPException):
        return verdict
    if verdict in (None, False, "") or isinstance(verdict, PermissionError):
        return None
    user = User(verdict) if isinstance(verdict, str) else verdict
    if isinstance(user, User) and isinstance(name := user.name, str) and name and is_storable(name):
        return user
    raise TypeError(
        f"authorize must return the user's name as text, or None to refuse, not {verdict!r}."
    )
