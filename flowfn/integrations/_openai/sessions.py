"""Each read and write of a session is a step, so a resume reads the history as it first was."""

from __future__ import annotations

from functools import partial, wraps
from types import SimpleNamespace
from typing import Any

from agents import OpenAIConversationsSession, Session

from flowfn._lowlevel import step_in_flow
from flowfn._model.errors import UsageError
from flowfn.integrations._openai.run import the_run


def recorded(session: Session) -> Any:
    if isinstance(session, OpenAIConversationsSession) or hasattr(session, "run_compaction"):
        raise UsageError(
            f"A durable agent cannot use {type(session).__name__}, which rewrites its items. Use "
            "a session that keeps them as they are given, such as SQLiteSession."
        )
    settings = getattr(session, "session_settings", None)
    names = "get_items", "add_items", "pop_item", "clear_session"
    methods = {name: _as_step(session, name) for name in names}
    return SimpleNamespace(session_id=session.session_id, session_settings=settings, **methods)


def _as_step(session: Session, name: str) -> Any:
    method = getattr(session, name)

    @wraps(method)  # The SDK reads its signature.
    async def call(*args: Any, **kwargs: Any) -> Any:
        if name != "add_items":
            return await the_run().step(f"session.{name}", partial(method, *args, **kwargs))
        items = args[0] if args else kwargs.pop("items")
        work = partial(_add_once, session, items, kwargs)
        return await the_run().step("session.add_items", work, count=len(items))

    return call


async def _add_once(session: Session, items: list[Any], options: dict[str, Any]) -> None:
    step = step_in_flow("A session")
    was_cut_off = step.entry is not None
    if was_cut_off and await session.get_items(limit=len(items), **options) == items:
        return
    await step.make_durable()  # So that the next attempt knows that this one began.
    await session.add_items(items, **options)
