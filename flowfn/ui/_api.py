"""The JSON API: all of its endpoints, and their description."""

from __future__ import annotations

from flowfn.ui import _api_acts, _api_questions, _api_run, _api_runs, _openapi
from flowfn.ui._api_endpoints import Endpoints, Json
from flowfn.ui._api_shapes import of
from flowfn.ui._visit import Visit, get, post

ENDPOINTS = Endpoints(
    [*_api_questions.ENDPOINTS, *_api_runs.ENDPOINTS, *_api_run.ENDPOINTS, *_api_acts.ENDPOINTS]
)


@ENDPOINTS.get("/openapi.json", of("object"))
async def get_description(visit: Visit) -> Json:
    """Read this description."""
    return _openapi.describe(ENDPOINTS, visit.url(""))


ROUTES = [(get if each.method == "GET" else post)(each.path, each.serve) for each in ENDPOINTS]
