"""The convolutions that `accelerate` leaves in a model. Each is still an instance of the class that it replaces."""

from __future__ import annotations

import functools
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

import tilewright as tw
from tilewright._torch import classes
from tilewright._torch.routes import precision_of


def convolve(layer: Any, x: Tensor, precision: str, **extras: Any) -> Tensor:
    padding = layer.padding
    if layer.padding_mode != "zeros":
        x, padding = F.pad(x, layer._reversed_padding_repeated_twice, mode=layer.padding_mode), 0
    operation: Any = tw.conv2d if isinstance(layer, nn.Conv2d) else tw.conv3d
    geometry = (layer.stride, padding, layer.dilation, layer.groups)
    return operation(x, layer.weight, layer.bias, *geometry, precision=precision, **extras)


class Conv2d(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        precision = precision_of(input, convolution=True)
        return super().forward(input) if precision is None else convolve(self, input, precision)


class Conv3d(nn.Conv3d):
    def forward(self, input: Tensor) -> Tensor:
        precision = precision_of(input, convolution=True)
        return super().forward(input) if precision is None else convolve(self, input, precision)


def is_convolution(layer: nn.Module) -> bool:
    return isinstance(layer, (nn.Conv2d, nn.Conv3d))


def is_plain(layer: nn.Module) -> bool:
    """Whether it is PyTorch's, or one of diffusers' causal layers, which pad and then call PyTorch's `forward`."""
    kind = type(layer)
    is_causal = kind.__bases__ == (nn.Conv3d,) and kind.__name__.endswith("CausalConv3d")
    return kind in (nn.Conv2d, nn.Conv3d) or (is_causal and kind.__module__.startswith("diffusers."))


@functools.cache
def _causal_class(base: type) -> type:
    """Ours comes after `base`, so that the layer's own `forward` ends in ours."""
    return classes.derived(base, (base, Conv3d), new_causal)


def new_causal(base: type) -> Any:
    return object.__new__(_causal_class(base))


def replace(layer: Any) -> None:
    kind: type = type(layer)
    if is_plain(layer):
        classes.change(layer, Conv2d if kind is nn.Conv2d else Conv3d if kind is nn.Conv3d else _causal_class(kind))
