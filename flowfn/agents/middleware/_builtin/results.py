"""Keeping a model's tokens out of streams."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from langchain_core.runnables.config import var_child_runnable_config


@contextmanager
def unstreamed() -> Iterator[None]:
    """The tokens of models that are called in here reach no stream."""
    config = var_child_runnable_config.get() or {}
    token = var_child_runnable_config.set({**config, "tags": [*config.get("tags", ()), "nostream"]})
    try:
        yield
    finally:
        var_child_runnable_config.reset(token)
