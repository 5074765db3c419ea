"""The page of one run."""

from __future__ import annotations

from starlette.routing import Route

ROUTES: list[Route] = []
