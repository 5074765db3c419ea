"""What a task drew from the global random generators, so that later calls do not draw it again.

Replay moves a generator on only if it stands where the task found it, as when the flow seeds it.
"""

from __future__ import annotations

import math
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from flowfn._codec.identity.walk import short_digest
from flowfn._engine.step import Step

_BLOCK = 128
# A Mersenne Twister's table, its place in it, and a normal variate that it has kept, or NaN.
_TWISTER = struct.Struct("<625Id")
_TAIL = struct.Struct("<Id")


def _read_standard(random: Any) -> bytes:
    _, words, kept = random.getstate()
    return _TWISTER.pack(*words, math.nan if kept is None else kept)


def _write_standard(random: Any, data: bytearray) -> None:
    *words, kept = _TWISTER.unpack(data)
    random.setstate((random.Random.VERSION, tuple(words), None if math.isnan(kept) else kept))


def _read_numpy(random: Any) -> bytes:
    state = random.get_state(legacy=False)
    if state["bit_generator"] != "MT19937":
        return b""
    kept = state["gauss"] if state["has_gauss"] else math.nan
    return bytes(state["state"]["key"].astype("<u4")) + _TAIL.pack(state["state"]["pos"], kept)


def _write_numpy(random: Any, data: bytearray) -> None:
    *words, place, kept = _TWISTER.unpack(data)
    random.set_state(("MT19937", words, place, not math.isnan(kept), kept))


# For each module, how to read its state and how to write it.
_BY_MODULE: dict[str, tuple[Callable[[Any], bytes], Callable[[Any, bytearray], None]]] = {
    "random": (_read_standard, _write_standard),
    "numpy.random": (_read_numpy, _write_numpy),
    "torch": (
        lambda torch: bytes(torch.get_rng_state().numpy()),
        lambda torch, data: torch.set_rng_state(torch.frombuffer(data, dtype=torch.uint8)),
    ),
}


def has_them_to_itself(step: Step) -> bool:
    """Its callers wait for it. Otherwise their own draws would be taken for the task's."""
    while not step.is_root:
        if not step.spec.inline or step.spec.is_async or step.spec.is_branch:
            return False
        step = step.scope.step
    return True


def states() -> dict[str, bytes]:
    found = {}
    for name, (read, _) in _BY_MODULE.items():
        if (module := sys.modules.get(name)) is not None:
            with suppress(AttributeError):  # Another thread is still importing it.
                found[name] = read(module)
    return found


def since(before: dict[str, bytes]) -> dict[str, Any]:
    """For each generator that has moved, a digest of its old state and the blocks that differ."""
    moved = {}
    for name, new in states().items():
        if (old := before.get(name)) and old != new and len(old) == len(new):
            blocks = ((at, new[at : at + _BLOCK]) for at in range(0, len(new), _BLOCK))
            changed = [[at, block.hex()] for at, block in blocks if block != old[at : at + _BLOCK]]
            moved[name] = [short_digest(old), changed]
    return moved


def repeat(moved: dict[str, Any]) -> None:
    for name, state in states().items():
        if name in moved and moved[name][0] == short_digest(state):
            data = bytearray(state)
            for at, block in moved[name][1]:
                data[at : at + _BLOCK] = bytes.fromhex(block)
            _, write = _BY_MODULE[name]
            write(sys.modules[name], data)
