"""What a run has at hand and never stores: its context, store, cache and config."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import field
from typing import Any

from flowfn._model.structs import struct

FLOW = "flow"
"""The tag of a flow's step."""


@struct()
class Resources:
    """Each step has those of the nearest flow around it."""

    context: Any = None
    store: Any = None
    cache: Any = None
    config: Mapping[str, Any] = field(default_factory=dict)
    control: Any = None
    is_unheard: bool = False
    """Whether the run's caller has just found that no handler of LangChain's would hear it."""
