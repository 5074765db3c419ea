"""`Visit`: one request, with all that its handler needs. `get` and `post` make routes."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable
from functools import cached_property
from typing import Any, Literal
from urllib.parse import parse_qsl, quote, unquote, urlencode

from starlette.datastructures import ImmutableMultiDict
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from flowfn._api.operations import Records
from flowfn._checkpointers.base import Checkpointer
from flowfn._hosts.calling import Operation, awaiting
from flowfn._model.options import to_thread_id
from flowfn._model.records import Run
from flowfn._model.typevars import P, T
from flowfn._runs import runs
from flowfn._savers.saver import Transaction
from flowfn._savers.tables import Tables
from flowfn.ui import _guards
from flowfn.ui._access import Action, Authorize, ThreadId, User, ask, shown_flow
from flowfn.ui._problems import Problem
from flowfn.ui._templates import environment, version_of

Tone = Literal["good", "info", "warn", "bad"]
_NOTICE_COOKIE, _LONGEST_NOTICE = "flowfn_notice", 300


class Visit:
    """One request. By the time that a handler gets it, the user has been let in."""

    def __init__(self, request: Request, checkpointer: Checkpointer, authorize: Authorize) -> None:
        self.request, self.query = request, request.query_params
        self.checkpointer = checkpointer
        """It loads only JSON, and raises `SerializationError` for a pickle."""
        self._authorize = authorize
        self.root = request.scope.get("root_path", "").rstrip("/")
        self.path: str = request.scope["path"].removeprefix(self.root)
        self.csrf = _guards.csrf_token(request)
        self.user, self.sees_all = "", False
        self.body = b""
        self.is_stopping: Callable[[], bool] = bool
        """Whether the server has begun to shut down, and so waits for this response to end."""

    async def admit(self) -> None:
        """Name the user, and check and read what a POST has sent."""
        [user] = await ask(self._authorize, self.request, "view", [None])
        if not isinstance(user, User):
            raise user or Problem(403, "Sign in, or ask for access.", title="You have no access")
        self.user, self.sees_all = user.name, user.sees_all
        if self.request.method in ("GET", "HEAD"):
            return
        _guards.check_origin(self.request)
        self.body = await _guards.read_body(self.request)
        if _guards.is_unlike_a_form(self.request):
            return
        if self.is_api:
            raise Problem(403, "Send the header Content-Type: application/json with each POST.")
        if not _guards.is_same(self.form.get("csrf", ""), self.csrf):
            message = "Nothing was changed. Go back, load the page again, and repeat it."
            raise Problem(403, message, title="This form has expired")

    # What was sent

    @property
    def is_api(self) -> bool:
        return f"{self.path}/".startswith("/api/")

    @cached_property
    def form(self) -> ImmutableMultiDict[str, str]:
        try:
            fields = parse_qsl(self.body.decode(), keep_blank_values=True, errors="strict")
        except ValueError:
            raise Problem(400, "The form is not in UTF-8.") from None
        return ImmutableMultiDict(fields)

    def number(self, name: str) -> int:
        """A whole number in the address, or 0 if it has none of that name."""
        given = self.query.get(name) or "0"
        if not (given.isascii() and given.isdigit() and len(given) < 10):
            raise Problem(400, f"In the address, {name}= takes a whole number below a billion.")
        return int(given)

    # Who may do what

    async def allow(self, action: Action, thread: str | Run | None = None) -> None:
        """Refuse the request unless the user may do this. To change a thread, one must see it.

        For a thread that is yet to be made, pass a `ThreadId` with its flow and labels.
        """
        if not await self.may(action, thread):
            what = "see this" if action.startswith("view") else f"{action} here"
            raise Problem(403, f"You are signed in as {self.user}, who may not {what}.")

    async def may(self, action: Action, thread: str | Run | None = None) -> bool:
        if isinstance(thread, str) and not isinstance(thread, ThreadId):
            name = to_thread_id(thread)
            thread = await self.read(lambda tables: tables.current_run(name)) or ThreadId(name)
        return bool(await self.visible([thread], action=action))

    async def visible(
        self,
        items: Iterable[T],
        key: Callable[[Any], Any] = lambda item: item,
        action: Action = "view",
    ) -> list[T]:
        """Those items that the user may see and do this with. Each, or its key, is a `Run`.

        It may be a `ThreadId` too. Unless `sees_all`, this asks about each, so pass a page of them.
        """
        kept = list(items)
        for each in dict.fromkeys(("view", action)):
            if kept and not (each == "view" and self.sees_all):
                threads = [_to_id(key(item)) for item in kept]
                users = await ask(self._authorize, self.request, each, threads)
                kept = [x for x, user in zip(kept, users, strict=True) if isinstance(user, User)]
        return kept

    # The database

    async def read(self, transaction: Transaction[T]) -> T:
        async def look(tables: Tables) -> T:
            # A plan that is kept suits a run of ten steps, and is slow for one of 100,000.
            if tables.dialect.plan_anew is not None:
                await tables.change(tables.dialect.plan_anew)
            return await transaction(tables)

        return await awaiting(runs.read_statuses, self.checkpointer._saver, look)

    async def write(self, transaction: Transaction[T]) -> T:
        return await awaiting(Records(self.checkpointer, runs.Address("")).write, transaction)

    def records(self, thread: str) -> Records:
        """A thread's operations, as in `await visit.do(visit.records(thread).cancel)`."""
        return Records(self.checkpointer, runs.Address(to_thread_id(thread)))

    async def do(self, operation: Operation[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call an operation whose first parameter is the host."""
        return await awaiting(operation, *args, **kwargs)

    # The response

    def url(self, path: str, /, **query: Any) -> str:
        """An address under the mount. A list repeats its name, and None or "" is left out."""
        given = {name: value for name, value in query.items() if value not in (None, "")}
        encoded = urlencode(given, doseq=True, errors="replace")
        return f"{quote(self.root)}{path}{'?' * bool(encoded)}{encoded}"

    def static(self, name: str) -> str:
        return self.url(f"/static/{name}", v=version_of(name))

    def render(self, template: str, /, status_code: int = 200, **context: Any) -> Response:
        """A page. Every template has `visit` and `url`."""
        tone, _, text = unquote(self.request.cookies.get(_NOTICE_COOKIE, "")).partition(":")
        shared = {"visit": self, "url": self.url, "flash": (text, tone) if text else None}
        page = environment.get_template(template).render(shared | context)
        response = Response(page.encode(errors="replace"), status_code, media_type="text/html")
        if self.user and self.request.cookies.get(_guards.CSRF_COOKIE) != self.csrf:
            self.set_cookie(response, _guards.CSRF_COOKIE, self.csrf)
        if text:
            self.set_cookie(response, _NOTICE_COOKIE, "", seconds=0)
        return response

    def redirect(self, url: str, notice: str | None = None, tone: Tone = "good") -> Response:
        """Go on to an address from `url`. The next page shows the notice, once."""
        response = RedirectResponse(url, 303)
        if notice:
            text = quote(f"{tone}:{notice[:_LONGEST_NOTICE]}", safe="", errors="replace")
            self.set_cookie(response, _NOTICE_COOKIE, text, seconds=60)
        return response

    def set_cookie(
        self, response: Response, name: str, value: str, seconds: int | None = None
    ) -> None:
        is_secure = self.request.scope.get("scheme") == "https"
        path = quote(self.root) or "/"
        response.set_cookie(name, value, seconds, path=path, secure=is_secure, httponly=True)


def _to_id(thread: Run | ThreadId | None) -> ThreadId | None:
    if isinstance(thread, Run):
        return ThreadId(thread.thread, shown_flow(thread.flow, thread.notes), dict(thread.labels))
    return thread


Handler = Callable[[Visit], Awaitable[Response]]


def get(path: str, handler: Handler) -> Route:
    return _route("GET", path, handler)


def post(path: str, handler: Handler) -> Route:
    return _route("POST", path, handler)


def _route(method: str, path: str, handler: Handler) -> Route:
    async def endpoint(request: Request) -> Response:
        return await handler(request.scope["flowfn.visit"])

    return Route(path, endpoint, methods=[method])
