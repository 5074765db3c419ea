"""A map's progress bar."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager
from typing import Any

from flowfn._codec.preview import preview
from flowfn._concurrency import locks

_lock = locks.Lock()
_display: Any = None
"""A terminal has room for one live display, which the maps that run at once share."""


def _is_terminal(stream: object) -> bool:
    """A stream may be None, or a stand-in that can only write."""
    return hasattr(stream, "isatty") and bool(stream.isatty())


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def _new_display() -> Any:
    from rich import console, progress

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.fields[failed]}", style="red"),
        progress.TimeRemainingColumn(),
    )
    if _in_notebook():
        from flowfn._api.notebook import NotebookProgress

        return NotebookProgress(*columns)
    return progress.Progress(
        *columns,
        console=console.Console(stderr=True),
        redirect_stdout=_is_terminal(sys.stdout),
    )


class Progress:
    """The bar of one map. It does nothing unless it is asked for and has a place to show."""

    def __init__(self, option: bool | str | None, name: str, items: object) -> None:
        # A live display stands in for stderr, and in older rich denies being a terminal.
        self._is_wanted = bool(option) and (
            _display is not None or _is_terminal(sys.stderr) or _in_notebook()
        )
        title = option if isinstance(option, str) else name
        self._title = title if title.isprintable() else preview(title)
        self._total = len(items) if self._is_wanted and isinstance(items, Sized) else None
        self._bar: Any = None
        self._done = self._failed = 0
        self._counted_ahead = 0

    @contextmanager
    def shown(self, count_recorded: Callable[[], int]) -> Iterator[None]:
        global _display
        if not self._is_wanted:
            yield
            return
        self._counted_ahead = count_recorded()
        with _lock:
            _display = _display or _new_display()
            self._bar = _display.add_task(
                self._title, total=self._total, completed=self._counted_ahead, failed=""
            )
            _display.start()
        try:
            yield
        finally:
            with _lock:
                if len(_display.tasks) > 1:  # Or those of inner maps would fill the screen.
                    _display.remove_task(self._bar)
                else:
                    _display.update(self._bar, completed=self._done)
                    _display.stop()
                    _display = None

    def advance(self, *, replayed: bool, failed: bool) -> None:
        self._done += 1
        self._failed += failed
        if replayed and self._counted_ahead:
            self._counted_ahead -= 1
        elif self._bar is not None:
            _display.advance(self._bar)
        if failed and self._bar is not None:
            _display.update(self._bar, failed=f"{self._failed} failed")
