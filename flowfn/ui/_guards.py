"""What every request must pass: a limit on its body, and proof that no other site sent it."""

from __future__ import annotations

import hmac
import re
import secrets
from urllib.parse import urlsplit

from starlette.requests import Request

from flowfn.ui._problems import Problem

MAX_BODY_BYTES = 2**20
CSRF_COOKIE = "flowfn_csrf"

HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "x-frame-options": "DENY",
    "referrer-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "cache-control": "no-store",
}

_CROSS_SITE = "This request came from another site, so nothing was changed."


def is_same(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), secret.encode())


def csrf_token(request: Request) -> str:
    """The browser's token, or a new one. Forms repeat it, which another site cannot do."""
    token = request.cookies.get(CSRF_COOKIE, "")
    return token if re.fullmatch("[0-9a-f]{32}", token) else secrets.token_hex(16)


def check_origin(request: Request) -> None:
    """Browsers say where a request comes from. Other clients send neither header."""
    site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin")
    if site is not None:
        is_ours = site in ("same-origin", "none")
    else:
        try:
            is_ours = origin is None or urlsplit(origin).netloc == request.headers.get("host")
        except ValueError:
            is_ours = False
    if not is_ours:
        raise Problem(403, _CROSS_SITE)


def is_unlike_a_form(request: Request) -> bool:
    """Whether it has a header that no page of another site can send without our consent."""
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    return kind == "application/json" or bearer_token(request) is not None


def bearer_token(request: Request) -> str | None:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else None


async def read_body(request: Request) -> bytes:
    too_large = Problem(
        413,
        f"A request may hold at most {MAX_BODY_BYTES:,} bytes. Nothing was changed.",
        type="TooLarge",
        headers={"connection": "close"},
    )
    stated = request.headers.get("content-length", "")
    if stated.isdecimal() and float(stated) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    return bytes(body)
