"""Progress bars in a Jupyter notebook. Rich's own live display would need ipywidgets there."""

from __future__ import annotations

import sys
from typing import Any

from rich.progress import Progress

from flowfn._concurrency import background, locks

_SECONDS_BETWEEN_UPDATES = 0.2


class NotebookProgress(Progress):
    """Shows its bars in one output of the cell, which it replaces in place."""

    def __init__(self, *columns: Any) -> None:
        super().__init__(*columns, auto_refresh=False)
        self._showing = locks.Lock()  # So that an older picture cannot overtake the last.
        self._output: Any = None
        self._timer: background.Timer | None = None

    def start(self) -> None:
        with self._showing:
            if self._output is None:
                self._output = sys.modules["IPython.display"].display(
                    self.make_tasks_table(self.tasks), display_id=True
                )
                self._timer = background.after(_SECONDS_BETWEEN_UPDATES, self._tick)

    def _tick(self) -> None:
        with self._showing:
            if self._timer is not None:
                self._output.update(self.make_tasks_table(self.tasks))
                self._timer = background.after(_SECONDS_BETWEEN_UPDATES, self._tick)

    def stop(self) -> None:
        with self._showing:
            if self._timer is not None:
                self._timer.cancel()
                self._timer = None
                self._output.update(self.make_tasks_table(self.tasks))
