"""PyTorch's tensors. One is filled in place, so its model and its optimizer both see the change."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from flowfn._codec.changes.contents import Bytes
from flowfn._codec.changes.holders import Keyed
from flowfn._codec.changes.kind import Parts
from flowfn._codec.identity.views import tensors


class Tensor(Bytes):
    name = "tensor"

    def save(self, node: Any) -> tuple[Any, bytes]:
        return [str(node.dtype).removeprefix("torch."), list(node.shape)], bytes(tensors.raw(node))

    def write(self, node: Any, form: Any, data: bytearray) -> None:
        torch = sys.modules["torch"]
        dtype = getattr(torch, form[0])
        flat = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
        if (node.dtype, list(node.shape)) == (dtype, form[1]):
            node.data.copy_(flat.reshape(form[1]))
        else:
            node.data = flat.reshape(form[1]).to(node.device, copy=True)


class Gradient(Keyed):
    name = "gradient"

    def read(self, nodes: Sequence[Any]) -> Parts:
        return Parts([1] * len(nodes), ["grad"] * len(nodes), list(map(tensors.gradient, nodes)))

    def get(self, node: Any, key: Any) -> Any:
        return tensors.gradient(node)

    def put(self, node: Any, key: Any, value: Any) -> None:
        node.grad = value
