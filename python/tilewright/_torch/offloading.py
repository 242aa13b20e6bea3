"""Living with the hooks of the accelerate library, which `device_map` and `cpu_offload` put on a model's layers."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tilewright._formats import FORMATS
from tilewright._torch import stores
from tilewright._torch.parameter import QuantizedWeight


def hook_of(module: nn.Module) -> Any:
    """The hook that keeps the module's parameters on the meta device between calls, if there is one."""
    hook = vars(module).get("_hf_hook")
    return next((each for each in getattr(hook, "hooks", [hook]) if getattr(each, "offload", False)), None)


def own_forward(layer: nn.Module) -> str | None:
    """The instance attribute that holds the layer's own `forward`, if a hook has made one. It outlasts the hook."""
    name = "_old_forward" if "_hf_hook" in vars(layer) else "forward"
    return name if getattr(vars(layer).get(name), "__func__", None) is type(layer).forward else None


class Repacking(Mapping[str, Tensor]):
    """A hook's map of offloaded tensors. They are a state dict's, so `weight` is packed from them when it is wanted."""

    def __init__(self, stored: Mapping[str, Tensor], template: QuantizedWeight, device: Any) -> None:
        self.stored, self.template, self.device = stored, template, device

    def weight_on(self, device: Any) -> QuantizedWeight:
        format = self.template.format
        tensors = {part.name: self.stored.get(part.name) for part in FORMATS[format].parts.values()}
        required = [part.name for part in FORMATS[format].required_parts.values()]
        if any(tensors[name] is None for name in required):
            whole = self.stored["weight"]
            if not isinstance(whole, QuantizedWeight):
                raise ValueError(f"the offloaded tensors of a {format} layer must be {', '.join(required)}")
            return whole
        moved = {name: tensor.to(device) for name, tensor in tensors.items() if tensor is not None}
        return self.template.like(stores.from_checkpoint(moved, "", format, self.template.store.shape))

    def __getitem__(self, name: str) -> Tensor:
        return self.weight_on(self.device) if name == "weight" else self.stored[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored)

    def __len__(self) -> int:
        return len(self.stored)


def adapt(layer: Any, tensors: Mapping[str, Tensor] | None = None) -> None:
    """Makes the layer's hook, if it offloads, give a quantised weight. `tensors` replace those that it holds."""
    hook = hook_of(layer)
    if hook is None or not isinstance(layer.weight, QuantizedWeight) or isinstance(hook.weights_map, Repacking):
        return
    stored = collections.ChainMap(dict(tensors or {}), hook.weights_map)
    hook.weights_map = Repacking(stored, layer.weight, hook.execution_device)
    devices = {"weight": torch.device("cpu")} | hook.original_devices
    hook.original_devices = {name: device for name, device in devices.items() if hasattr(layer, name)}
