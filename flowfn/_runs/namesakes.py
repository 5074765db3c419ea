"""Tell a flow that has moved to another module from another flow that has the same name."""

from __future__ import annotations

import os
import re
import sys
import weakref
from collections.abc import Iterable

from flowfn._codec.modules import is_same_module
from flowfn._model.records import Run

# So many scripts have a flow of this name that it alone says nothing.
COMMON_NAME = "main"

_known: weakref.WeakValueDictionary[int, FlowOrigin] = weakref.WeakValueDictionary()


class FlowOrigin:
    """Where a flow is defined. A flow or a run with no module goes by its name alone."""

    def __init__(self, name: str, function: str, module: str | None, file: str | None) -> None:
        self.name, self.module, self.file = name, module, file
        self._function = function
        if module is not None:
            _known[id(self)] = self

    def namesakes(self) -> list[str]:
        """The other modules in which this process has defined a flow of this name."""
        origins = filter(None, (ref() for ref in _known.valuerefs()))
        return [h.module or "" for h in origins if h.name == self.name and not self.is_same(h)]

    def is_same(self, other: FlowOrigin) -> bool:
        """A script that also imports itself defines its flows twice."""
        if self.module is None or other.module in (None, self.module):
            return True
        return self.file == other.file and is_same_module(self.module, other.module or "")

    def began(self, run: Run) -> bool:
        """Whether the run began in this module, as far as it says."""
        if self.module is None or run.module is None or run.module == self.module:
            return True
        return is_same_module(run.module, self.module) and not self._knows(run.module)

    def _knows(self, module: str) -> bool:
        return any(is_same_module(module, other) for other in self.namesakes())

    def is_foreign(self, run: Run) -> bool:
        """Whether the run is surely another flow's. A copy of a script may be its next version."""
        if self.began(run) or run.module is None:
            return False
        return self._knows(run.module) or (self.name == COMMON_NAME and self.has_rival(run))

    def has_rival(self, run: Run, file: str | None = None) -> bool:
        """Whether the run's own module is another, and still has such a flow.

        `file` is that module's, if the caller knows it.
        """
        if self.began(run) or run.module is None:
            return False
        files = self._possible_files(run.module) if file is None else [file]
        return self._knows(run.module) or any(map(self._is_defined_in, files))

    def _possible_files(self, module: str) -> list[str]:
        if file := getattr(sys.modules.get(module), "__file__", None):
            return [file]
        folders = [os.path.dirname(self.file or ""), *sys.path]
        stems = [os.path.join(folder, *module.split(".")) for folder in folders]
        return [stem + end for stem in stems for end in (".py", os.sep + "__init__.py")]

    def _is_defined_in(self, file: str) -> bool:
        """It reads the text, since importing a script may run it."""
        try:
            with open(file, encoding="utf-8", errors="replace") as opened:
                source = opened.read()
        except OSError:
            return False
        function, name = re.escape(self._function), re.escape(self.name)
        definition = rf"""\bdef {function}\b|\bname\s*=\s*["']{name}["']"""
        return file != self.file and "entrypoint" in source and bool(re.search(definition, source))

    def doubt_about(self, run: Run) -> str | None:
        """What to tell a user who goes on with a run that may not be this flow's."""
        if self.began(run) or not (self.name == COMMON_NAME or self.has_rival(run)):
            return None
        return (
            f"Thread {run.thread!r} was begun by {run.module}.{run.flow}(), and "
            f"{self.module}.{self.name}() is taken for it. If that is another flow, and not the "
            "same one moved, give each its own @entrypoint(name=...)."
        )


def flow_for_run(run: Run, origins: Iterable[FlowOrigin]) -> FlowOrigin | None:
    """The one of these flows that may take a run which nobody has pointed it to."""
    fitting = [
        origin
        for origin in origins
        if origin.name == run.flow
        and (origin.began(run) or not (origin.name == COMMON_NAME or origin.namesakes()))
    ]
    return fitting[0] if len(fitting) == 1 else None
