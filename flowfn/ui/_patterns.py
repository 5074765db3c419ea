"""A limit on the time that one request spends on matching answers against a schema's patterns.

`re` cannot be stopped. With a pattern that backtracks, one mistyped line would keep it busy for
hours, and with it the whole service in which the page is mounted.
"""

from __future__ import annotations

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager

import regex  # type: ignore[import-untyped]

from flowfn._codec.answers.validation import SEARCH

_SECONDS = 0.25
_LEAST = 0.002  # So that the fields after a slow one are still judged fairly.


@contextmanager
def bounded() -> Iterator[None]:
    """Within it, text that takes too long to match counts as not matching."""
    left = _SECONDS

    def search(pattern: str, text: str) -> object:
        nonlocal left
        re.compile(pattern)  # What `re` cannot read is left to the flow, as everywhere else.
        began = time.process_time()
        try:
            return regex.search(pattern, text, timeout=max(left, _LEAST))
        except TimeoutError:
            return None
        finally:
            left -= time.process_time() - began

    token = SEARCH.set(search)
    try:
        yield
    finally:
        SEARCH.reset(token)
