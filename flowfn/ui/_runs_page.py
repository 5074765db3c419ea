"""Find runs, and act on all that match."""

from __future__ import annotations

from starlette.routing import Route

ROUTES: list[Route] = []
