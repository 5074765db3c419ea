"""Why a request was not served: one form for the page and for the API."""

from __future__ import annotations

from collections.abc import Mapping
from http import HTTPStatus

from starlette.exceptions import HTTPException

from flowfn._model import errors
from flowfn._model.log import log

_TITLES = {
    400: "That did not work",
    401: "Please sign in",
    403: "You are not allowed to do that",
    404: "Nothing is here",
    405: "This address cannot be opened like that",
    409: "That cannot be done now",
    413: "That is too large",
    500: "Something went wrong",
    503: "The database cannot be used just now",
}
_STATUSES: dict[type[Exception], int] = {
    errors.UnknownThread: 404,
    errors.ThreadConflict: 409,
    errors.ThreadBusy: 409,
    errors.InterruptClosed: 409,
    errors.InvalidAnswer: 422,
}


class Problem(Exception):
    """A refusal, which is shown as a page, or under /api as its `to_json`."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        title: str | None = None,
        type: str | None = None,
        headers: Mapping[str, str] | None = None,
        fields: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.message, self.headers = status, message, headers
        self.title = title or _TITLES.get(status, _TITLES[400])
        self.type = type or HTTPStatus(status).name.title().replace("_", "")
        self.fields = dict(fields or {})

    def to_json(self) -> dict[str, object]:
        return {"error": {"type": self.type, "message": self.message, "fields": self.fields}}

    @classmethod
    def of(cls, error: Exception) -> Problem:
        if isinstance(error, Problem):
            return error
        if isinstance(error, HTTPException):
            return cls(error.status_code, str(error.detail), headers=error.headers)
        kind = errors.InvalidAnswer if isinstance(error, errors.InvalidAnswer) else type(error)
        name = kind.__name__
        if isinstance(error, errors.StorageError) and "read-only" in str(error):
            return cls(409, "The database is read-only, so nothing was changed.", type=name)
        if isinstance(error, errors.StorageError):
            # Its text names the database, which is not for every user to see.
            log.error("The web page cannot use the database: %s", error)
            message = "Try again in a moment. The server's log says what is wrong."
            return cls(503, message, type=name)
        if isinstance(error, errors.FlowError):
            statuses = (status for kind, status in _STATUSES.items() if isinstance(error, kind))
            return cls(next(statuses, 400), str(error), type=name)
        log.error("The web page failed.", exc_info=error)
        return cls(500, "The server's log has the details.")
