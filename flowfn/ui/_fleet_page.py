"""The page of workers, schedules, queues and limits."""

from __future__ import annotations

from starlette.routing import Route

ROUTES: list[Route] = []
