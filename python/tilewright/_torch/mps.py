"""What `check` and `bench` need on PyTorch's `mps` device, which has no float64 and no FP8 arithmetic."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tilewright import PackedWeight
from tilewright._frameworks import framework_of


def on_cpu(tensor: Tensor) -> Tensor:
    return framework_of("tensor", tensor).move(tensor, "cpu")


def _with_same_layout(tensor: Tensor) -> Tensor:
    memory = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).to("mps")
    return memory.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def moved(arguments: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments on `mps`. Views keep their strides and offsets, and a tensor that comes twice stays one."""
    copies: dict[int, Any] = {
        id(value): _with_same_layout(value) for value in arguments.values() if isinstance(value, Tensor)
    }
    copies |= {id(value): value.to("mps") for value in arguments.values() if isinstance(value, PackedWeight)}
    return {name: copies.get(id(value), value) for name, value in arguments.items()}


class Float64OnCpu(TorchFunctionMode):
    """Moves a reference's work to the CPU from the point at which it asks for float64."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        values = tree_leaves((args, kwargs))
        widens = function is Tensor.double or any(value is torch.float64 for value in values)
        if widens or any(isinstance(value, Tensor) and value.is_cpu for value in values):
            args, kwargs = tree_map_only(Tensor, on_cpu, (args, kwargs))
            if "device" in kwargs:
                kwargs["device"] = "cpu"
        return function(*args, **kwargs)
