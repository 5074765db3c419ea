"""The ASGI app. It lets a request in before it looks for the route, so no route can forget to."""

from __future__ import annotations

import json
from collections.abc import Callable

from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Router
from starlette.types import Message, Receive, Scope, Send

from flowfn._checkpointers.base import Checkpointer
from flowfn._codec.codec import Codec
from flowfn._codec.serializers import JsonSerializer
from flowfn.ui import (
    _api,
    _evaluation_pages,
    _fleet_page,
    _guards,
    _inbox,
    _patterns,
    _run_page,
    _runs_page,
)
from flowfn.ui._access import Authorize
from flowfn.ui._problems import Problem
from flowfn.ui._templates import STATIC
from flowfn.ui._visit import Visit

_PARTS = _inbox, _runs_page, _run_page, _evaluation_pages, _fleet_page, _api
ROUTES = [route for part in _PARTS for route in part.ROUTES]
_MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}


class App:
    def __init__(self, checkpointer: Checkpointer, authorize: Authorize) -> None:
        own = checkpointer._codec
        codec = Codec(JsonSerializer(), secret=own._secret, max_bytes=own._max_bytes)
        self._checkpointer = Checkpointer(checkpointer._saver, codec, checkpointer._lease_seconds)
        self._authorize = authorize
        self.is_stopping: Callable[[], bool] = bool
        self._router = Router(ROUTES, redirect_slashes=False, default=_not_found)
        self._static = {f"/static/{file.name}": file for file in STATIC.iterdir()}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._router(scope, receive, send)
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})
        has_begun = False

        async def send_guarded(message: Message) -> None:
            nonlocal has_begun
            if message["type"] == "http.response.start":
                has_begun, headers = True, MutableHeaders(scope=message)
                for name, value in _guards.HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        scope.setdefault("app", self)  # With one, the router raises its refusals.
        visit = Visit(Request(scope, receive), self._checkpointer, self._authorize)
        scope["flowfn.visit"], visit.is_stopping = visit, self.is_stopping
        try:
            response = await self.respond_at_door(visit)
            with _patterns.bounded():
                await (response or self._router)(scope, receive, send_guarded)
        except ClientDisconnect:
            pass
        except Exception as error:
            if has_begun:
                raise
            await _explain(visit, Problem.of(error))(scope, receive, send_guarded)
        return None

    async def respond_at_door(self, visit: Visit) -> Response | None:
        """Let the user in, or answer at once. Static files are public, as refusals need them."""
        if (file := self._static.get(visit.path)) and visit.request.method in ("GET", "HEAD"):
            headers = {"cache-control": "max-age=31536000, immutable"}
            return Response(file.read_bytes(), 200, headers, _MEDIA_TYPES[file.suffix])
        await visit.admit()
        return None


async def _not_found(scope: Scope, receive: Receive, send: Send) -> None:
    raise Problem(404, "The address may be mistyped, or out of date.")


def _explain(visit: Visit, problem: Problem) -> Response:
    if visit.is_api:
        body = json.dumps(problem.to_json())
        response = Response(body, problem.status, media_type="application/json")
    else:
        response = visit.render("problem.html", problem.status, problem=problem)
    response.headers.update(problem.headers or {})
    return response
