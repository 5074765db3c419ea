"""The app of `flowfn ui`, which has no service around it to say who the user is."""

from __future__ import annotations

import ipaddress
import socket
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.requests import Request
from starlette.responses import Response

from flowfn._checkpointers.base import Checkpointer
from flowfn.ui._access import Action, ThreadId, User
from flowfn.ui._app import App
from flowfn.ui._guards import bearer_token, is_same
from flowfn.ui._problems import Problem
from flowfn.ui._visit import Visit


class LocalApp(App):
    """Lets in whoever has the token, as `user`, if they call it by a name that it knows.

    Another name may be one that a stranger's site has pointed at this machine.
    """

    def __init__(
        self, checkpointer: Checkpointer, token: str, user: str, hosts: Collection[str] = ()
    ) -> None:
        super().__init__(checkpointer, self._name_user)
        self._token, self._user = token, User(user, sees_all=True)
        self._hosts = {"localhost", "127.0.0.1", "::1", *(host.lower() for host in hosts)}

    async def _name_user(self, request: Request, action: Action, thread: ThreadId | None) -> User:
        return self._user

    async def respond_at_door(self, visit: Visit) -> Response | None:
        request = visit.request
        try:
            called = urlsplit(f"//{request.headers.get('host', '')}")
            # A browser sends a cookie to every port of a host, so each port has its own.
            is_known, cookie = called.hostname in self._hosts, f"flowfn_token_{called.port or 0}"
        except ValueError:
            is_known, cookie = False, ""
        if not is_known:
            advice = "Open the address that it printed, or start it with --allow-host NAME."
            raise Problem(403, f"This server is not known by that name. {advice}")
        if request.method == "GET" and is_same(visit.query.get("token", ""), self._token):
            rest = {name: visit.query.getlist(name) for name in visit.query if name != "token"}
            # One slash, as an address that begins with two names another host.
            response = visit.redirect(visit.url("/" + visit.path.lstrip("/\\"), **rest))
            visit.set_cookie(response, cookie, self._token)
            return response
        given = bearer_token(request) or request.cookies.get(cookie, "")
        if not is_same(given, self._token) and visit.path not in self._static:
            raise _no_token(visit)
        return await super().respond_at_door(visit)


def _no_token(visit: Visit) -> Problem:
    advice = "Open the whole address that flowfn ui printed. Its token changes at each start."
    if visit.is_api:
        advice = "Send the token that flowfn ui printed, as Authorization: Bearer TOKEN."
    headers = {"www-authenticate": "Bearer"}
    return Problem(401, advice, title="This page needs its token", headers=headers)


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback
