"""A graph's steps are identified by their position, and never by the state."""

from __future__ import annotations

import struct
from typing import Any

from flowfn._codec.calls import Binder, Call
from flowfn._lowlevel import BUILT_IN, RunningStep, Spec
from flowfn._lowlevel.positions import Work, positional, step_key
from flowfn.graph._frontier import NO_SEND

BREAKPOINT = "__breakpoint__"
"""The `key` of the interrupt that a breakpoint is."""


_pack = struct.Struct("<qq").pack


class Position(Call):
    """A superstep and a send, in place of a fingerprint. The digest is in the storage format."""

    __slots__ = ("_send", "_superstep")

    def __init__(self, superstep: int, send: int = NO_SEND) -> None:
        self._superstep, self._send = superstep, send
        self.digest, self.hints, self.watches = _pack(superstep, send), b"", False
        self.reader, self.counted = None, {}

    def preview(self) -> str:
        shown = f"superstep={self._superstep}"
        return shown if self._send == NO_SEND else f"{shown}, send={self._send}"


class _PositionBinder(Binder):
    def call(self, args: tuple[Any, ...], *unused: Any, **also_unused: Any) -> Call:
        return Position(*args)


def _position(superstep: int, send: int = NO_SEND, *, call: Any = None) -> None:
    """The arguments of each step. Those of a node's carry its call too."""


BINDER = _PositionBinder(_position)
BINDER.defaults = {}  # They are no part of a position, so no record needs to pin them.


def graph_step(name: str, work: Work | None = None, **options: Any) -> Spec:
    return positional(name, BINDER, work, **{"fn": _position, **options})


def routing_name(node: str) -> str:
    return f"{node}:edges"


def handler_name(node: str) -> str:
    return f"__error_handler__{node}"


async def _given(step: RunningStep) -> Any:
    return step.kwargs["call"]


RECALL = graph_step(BUILT_IN + "recall", _given, label="recall", inline=True)
"""Records the state that a subgraph with `checkpointer=True` begins with."""
STOP = graph_step(BUILT_IN + "breakpoint", label="breakpoint", inline=True)
EDIT = graph_step(BUILT_IN + "command", label="command", inline=True)
"""A `Command` from outside. Its record is written with the answers that came with it."""
JUMP = graph_step(BUILT_IN + "update", label="update", inline=True)
"""An `update_state` or a fork in a subgraph, whose record stands for a whole superstep."""


def key_at(scope: bytes, name: str, superstep: int, send: int = NO_SEND) -> bytes:
    return step_key(scope, name, _pack(superstep, send))
