"""Views of PyTorch's objects. A pickled tensor holds its address in memory, so it cannot serve."""

from __future__ import annotations

import sys
from typing import Any


def raw(tensor: Any) -> Any:
    """A dense tensor's bytes as a numpy array, which has fewer dtypes."""
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().reshape(-1)
    if flat.stride() != (1,):
        flat = flat.new_empty(flat.shape).copy_(flat)
    return flat.view(sys.modules["torch"].uint8).numpy()


def is_dense(tensor: Any) -> bool:
    is_special = tensor.is_quantized or tensor.is_nested or tensor.is_meta
    is_lazy = sys.modules["torch"].nn.parameter.is_lazy(tensor)
    return tensor.layout is sys.modules["torch"].strided and not (is_special or is_lazy)


def gradient(tensor: Any) -> Any:
    return tensor.grad if tensor.is_leaf else None  # Asking any other tensor warns.


def view(tensor: Any) -> object:
    """The view of a tensor. Its device does not count, so a run may go on with another."""
    if is_dense(tensor):
        values = raw(tensor)
    elif tensor.is_quantized:
        values = raw(tensor.dequantize())
    else:
        entries = tensor.detach().to_sparse_coo().coalesce()
        values = raw(entries.indices()), raw(entries.values())
    form = {"dtype": str(tensor.dtype), "shape": tuple(tensor.shape)}
    return {**form, "values": values, "grad": gradient(tensor)}


def sample(tensor: Any, count: int) -> bytes:
    if not is_dense(tensor):
        return b""
    return bytes(raw(tensor.detach().reshape(-1)[:: max(tensor.numel() // count, 1)]))


def generator(value: Any) -> object:
    return {"state": raw(value.get_state())}
