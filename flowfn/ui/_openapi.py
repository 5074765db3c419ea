"""The OpenAPI description of the JSON API, made from its endpoints."""

from __future__ import annotations

import inspect
from collections.abc import Iterable

from flowfn.ui._api_endpoints import Endpoint, Json
from flowfn.ui._api_shapes import SHAPES, json_reply, ref

_ABOUT = (
    "Start, follow and answer durable runs. Replies may gain fields. `flowfn ui` takes its token "
    "as a bearer token, and a mounted app takes whatever its `authorize` function reads."
)


def describe(endpoints: Iterable[Endpoint], root: str) -> Json:
    """`root` is the mount's path. It is relative to the host, which a proxy may have renamed."""
    paths: Json = {}
    for each in endpoints:
        paths.setdefault(each.path, {})[each.method.lower()] = _operation(each)
    return {
        "openapi": "3.1.0",
        "info": {"title": "flowfn", "version": "1", "description": _ABOUT},
        "servers": [{"url": root or "/"}],
        "security": [{"token": []}, {}],
        "paths": paths,
        "components": {
            "schemas": SHAPES,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(endpoint: Endpoint) -> Json:
    summary, _, more = (inspect.getdoc(endpoint.handler) or "").partition("\n\n")
    gives: Json = {str(key): value for key, value in endpoint.gives.items()}
    responses = gives if "200" in gives else {"200": json_reply("It is done.", gives)}
    operation = {
        "operationId": endpoint.handler.__name__,
        "summary": summary,
        **({"description": more.replace("\n", " ")} if more else {}),
        "responses": {**responses, "default": json_reply("It was refused.", ref("Error"))},
    }
    required = endpoint.required
    if endpoint.method == "GET":
        parameters = [
            {"name": name, "in": "query", "required": name in required, "schema": schema}
            for name, schema in endpoint.takes.items()
        ]
        return {**operation, "parameters": parameters}
    body = {
        "type": "object",
        "properties": dict(endpoint.takes),
        "required": required,
        "additionalProperties": False,
    }
    content = {"application/json": {"schema": body}}
    return {**operation, "requestBody": {"required": True, "content": content}}
