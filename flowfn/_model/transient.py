"""Which errors are worth another try, and how soon. No client library is imported."""

from __future__ import annotations

import re
from typing import Any

from flowfn._model import clock
from flowfn._model.errors import FlowError, TaskTimeout, WorkerDied

# Trying again does not cure these.
_LASTING = (
    ArithmeticError,
    ImportError,
    LookupError,
    NameError,
    OSError,
    ReferenceError,
    RuntimeError,
    StopAsyncIteration,
    StopIteration,
    SyntaxError,
    TypeError,
    ValueError,
)

# Faults of the network, some of which derive from the classes above.
_DROPPED = {
    *("builtins.ConnectionError", "builtins.TimeoutError", "ssl.SSLEOFError"),
    *("requests.ConnectionError", "requests.Timeout", "requests.ChunkedEncodingError"),
    *("requests.RetryError", "urllib.ContentTooShortError", "aiohttp.ClientConnectionError"),
    *("botocore.ConnectionError", "botocore.HTTPClientError"),
}
# Each header, and how many of its units make a second.
_HEADERS = {"retry-after-ms": 1000, "retry-after": 1, "x-amz-retry-after": 1000}


def is_transient(error: Exception) -> bool:
    """Whether `RetryPolicy` tries again by default."""
    if isinstance(error, FlowError):
        return isinstance(error, TaskTimeout | WorkerDied)
    kinds = {
        f"{str(cls.__module__).partition('.')[0]}.{cls.__name__}" for cls in type(error).__mro__
    }
    # As LangGraph does, this retries every status from most clients, and from requests too.
    if kinds & _DROPPED or "requests.HTTPError" in kinds:
        return True
    response = getattr(error, "response", error)
    status = getattr(response, "status_code", getattr(response, "status", None))
    if isinstance(status, int) and (status >= 500 or status in (408, 429)):
        return True
    if "httpx.HTTPStatusError" in kinds:
        return False
    if "urllib.URLError" in kinds:
        reason = getattr(error, "reason", None)
        return isinstance(reason, OSError) and getattr(reason, "filename", None) is None
    return not isinstance(error, _LASTING)


def retry_after(error: Exception) -> float | None:
    """The seconds that the headers of an error, or of its response, ask to wait."""
    response = getattr(error, "response", None)
    headers: Any = getattr(response, "headers", getattr(error, "headers", None))
    if isinstance(response, dict):  # botocore's
        headers = response.get("ResponseMetadata", {}).get("HTTPHeaders", headers)
    if not hasattr(headers, "get"):
        return None
    texts = {name: str(headers.get(name) or headers.get(name.title())).strip() for name in _HEADERS}
    for name, text in texts.items():
        if re.fullmatch(r"\d{1,9}(\.\d*)?", text, re.ASCII):
            return float(text) / _HEADERS[name]
    from email.utils import mktime_tz, parsedate_tz

    try:
        date = parsedate_tz(texts["retry-after"])
        return None if date is None else max(0, mktime_tz(date) - clock.current.now())
    except (ValueError, OverflowError):
        return None
