"""A web page for runs, an inbox for their questions, and the same as a JSON API."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from flowfn._checkpointers.opening import CheckpointerLike, to_checkpointer
from flowfn._model.errors import UsageError
from flowfn._model.extras import how_to_install

try:
    import jinja2  # noqa: F401
    import regex  # type: ignore[import-untyped]  # noqa: F401
    import starlette  # noqa: F401
except ImportError as error:
    raise UsageError(f"The web page needs the extra `ui`. {how_to_install('ui')}") from error

from flowfn.ui._access import Action, Authorize, ThreadId, User
from flowfn.ui._app import App

if TYPE_CHECKING:
    from starlette.types import ASGIApp

__all__ = ["Action", "ThreadId", "User", "app"]


def app(
    checkpointer: CheckpointerLike,
    *,
    authorize: Authorize,
    is_stopping: Callable[[], bool] | None = None,
) -> ASGIApp:
    """The page and its API as an ASGI app, to mount under any path of your service.

    Args:
        checkpointer: A path, a URL or a saver. No pickle is loaded from it.
        authorize: A sync or async function `(request, action, thread)`, which returns the user's
            name, or None to refuse. Every request first asks for `"view"` with no thread.
        is_stopping: Says whether your server has begun to shut down. Open streams then end.
    """
    if not callable(authorize):
        raise UsageError(
            "authorize= takes a function (request, action, thread) that returns the user's name, "
            f"or None to refuse, not {authorize!r}."
        )
    if not (is_stopping is None or callable(is_stopping)):
        raise UsageError(
            f"is_stopping= takes a function like lambda: server.should_exit, not {is_stopping!r}."
        )
    made = App(to_checkpointer(checkpointer), authorize)
    made.is_stopping = is_stopping or made.is_stopping
    return made
