"""An endpoint of the JSON API. One declaration gives its route, its checks and its description."""

from __future__ import annotations

import inspect
import json
import math
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from starlette.responses import Response

from flowfn._codec.answers.validation import problem
from flowfn._model.options import is_storable
from flowfn.ui._problems import Problem
from flowfn.ui._visit import Visit

Json = dict[str, Any]
Handler = Callable[..., Awaitable[Json | Response]]

_DEEPEST = 64


@dataclass(frozen=True)
class Endpoint:
    """The handler's name is the operation's id, and its docstring describes it."""

    method: Literal["GET", "POST"]
    path: str
    handler: Handler
    takes: Mapping[str, Json]
    """The schema of each field: of the query for a GET, and of the body for a POST."""
    gives: Json | Mapping[int, Json]
    """The schema of its reply, or else its responses by status, as OpenAPI writes them."""

    @property
    def required(self) -> list[str]:
        parameters = inspect.signature(self.handler).parameters
        return [
            name
            for name in self.takes
            if name in parameters and parameters[name].default is inspect.Parameter.empty
        ]

    async def serve(self, visit: Visit) -> Response:
        given = self._query(visit) if self.method == "GET" else self._body(visit)
        wrong = {name: f"`{name}` is missing" for name in self.required if name not in given}
        wrong |= {name: why for name, value in given.items() if (why := self._misfit(name, value))}
        if wrong:
            raise invalid(wrong)
        found = await self.handler(visit, **given)
        return found if isinstance(found, Response) else reply(found)

    def _query(self, visit: Visit) -> Json:
        given: Json = {}
        for name in visit.query:
            kind, texts = self.takes.get(name, {}).get("type"), visit.query.getlist(name)
            given[name] = texts if kind == "array" or len(texts) > 1 else texts[0]
            if kind in ("integer", "number", "boolean") and len(texts) == 1:
                with suppress(ValueError, RecursionError):
                    given[name] = json.loads(texts[0].lower())
        return given

    def _body(self, visit: Visit) -> Json:
        if visit.query:  # A filter that went unread there would widen an act.
            raise invalid({name: f"`{name}` belongs in the JSON body" for name in visit.query})
        # Clients send null for what they leave out. A schema may claim it as a value, or bar it.
        optional = {name for name, it in self.takes.items() if "type" in it and "not" not in it}
        given = _parse(visit.body)
        return {k: v for k, v in given.items() if v is not None or k not in optional}

    def _misfit(self, name: str, value: Any) -> str | None:
        if (schema := self.takes.get(name)) is None:
            return f"`{name}` is not known here, only: {', '.join(self.takes) or 'nothing'}"
        if "type" in schema and isinstance(value, str) and not is_storable(value):
            return f"`{name}` must have no NUL and no lone surrogate"
        if isinstance(value, float) and not math.isfinite(value):
            return f"`{name}` must be a finite number"
        found = problem(value, schema, f"`{name}`")
        return None if found is None else str(found)


def _parse(body: bytes) -> Json:
    """Python's own reader would take NaN and 1e999, and the last of a name that is given twice."""
    try:
        found = json.loads(
            body or b"{}", parse_constant=_finite, parse_float=_finite, object_pairs_hook=_unique
        )
    except (ValueError, RecursionError) as error:
        raise Problem(400, f"The body is not valid JSON: {error}.") from None
    if not isinstance(found, dict):
        raise Problem(400, "The body must be a JSON object.")
    level: list[Any] = [found]
    for _ in range(_DEEPEST):
        inner = (x for each in level for x in (each.values() if type(each) is dict else each))
        level = [each for each in inner if type(each) in (dict, list)]
    if level:
        raise Problem(400, f"The body is nested more than {_DEEPEST} deep.")
    return found


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text:.30} is not a finite number")
    return number


def _unique(pairs: list[tuple[str, Any]]) -> Json:
    if len(found := dict(pairs)) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"{name!r:.60} is given twice")
    return found


def invalid(fields: Mapping[str, str], type: str = "InvalidRequest") -> Problem:
    """A refusal that says what is wrong with each field."""
    told = {name: f"{why.rstrip('.')}." for name, why in list(fields.items())[:20]}
    return Problem(422, " ".join(told.values()), type=type, fields=told)


def reply(data: Json, status: int = 200) -> Response:
    # In ASCII, which can also spell the lone surrogates that a label may have.
    return Response(json.dumps(data, allow_nan=False), status, media_type="application/json")


class Endpoints(list[Endpoint]):
    """Those of one module, which its decorators add to."""

    def get(self, path: str, gives: Any, /, **takes: Json) -> Callable[[Handler], None]:
        return lambda handler: self.append(Endpoint("GET", f"/api{path}", handler, takes, gives))

    def post(self, path: str, gives: Any, /, **takes: Json) -> Callable[[Handler], None]:
        return lambda handler: self.append(Endpoint("POST", f"/api{path}", handler, takes, gives))
