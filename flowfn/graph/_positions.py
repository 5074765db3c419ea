"""A graph's steps are identified by their position, and never by the state."""

from __future__ import annotations

from typing import Any

from flowfn._codec.calls import Binder, Call
from flowfn._engine.journal import step_key
from flowfn._engine.spec import BUILT_IN, Spec
from flowfn.graph._frontier import NO_SEND

BREAKPOINT = "__breakpoint__"
"""The `key` of the interrupt that a breakpoint is."""


def _position(superstep: int, send: int = NO_SEND, *, job: Any = None) -> None: ...


BINDER = Binder(_position, ignore=["job"])


def positional(name: str, label: str, **options: Any) -> Spec:
    """No other call can have meant its record, so it is never held."""
    options = {"fn": _position, "tag": BUILT_IN, **options}
    return Spec(name=name, label=label, binder=BINDER, on_mismatch="run", **options)


def routing_name(node: str) -> str:
    return f"{node}:edges"


STOP = positional(BUILT_IN + "breakpoint", "breakpoint", inline=True)
EDIT = positional(BUILT_IN + "command", "command", inline=True)
"""A `Command` from outside. Its record is written with the answers that came with it."""


def call_at(superstep: int, send: int = NO_SEND) -> Call:
    return BINDER.call((superstep, send), {})


def key_at(scope: bytes, name: str, superstep: int, send: int = NO_SEND) -> bytes:
    return step_key(scope, name, call_at(superstep, send).digest)
