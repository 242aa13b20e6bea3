"""The norms over an image's channels that `accelerate` leaves in a model: GroupNorm, and Wan's RMS norm.

Each has `normalize`, through which a fused block adds an activation.
"""

from __future__ import annotations

import copy
import functools
import inspect
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

import tilewright as tw
from tilewright import reference
from tilewright._torch import classes, routes

_LEAST_LENGTH = 1e-12  # F.normalize divides by no less than this.


def _is_plain_call(x: Tensor) -> bool:
    """Autocast has rules of its own for the type of a norm's result."""
    return x.dtype in routes.FLOATS and not x.is_nested and (x.is_meta or not torch.is_autocast_enabled(x.device.type))


class GroupNorm(nn.GroupNorm):
    keeps_any_order = False  # Other code may view the result, so only a fused decoder sets this.

    def takes(self, x: Tensor) -> bool:
        return _is_plain_call(x)

    def normalize(self, x: Tensor, activation: str | None = None, out: Tensor | None = None) -> Tensor:
        if not self.keeps_any_order and not (x.dim() > 3 and x.movedim(1, -1).is_contiguous()):
            x = x.contiguous()
        return tw.group_norm(x, self.num_groups, self.weight, self.bias, self.eps, activation=activation, out=out)

    def forward(self, input: Tensor) -> Tensor:
        return self.normalize(input) if self.takes(input) else super().forward(input)


class ChannelRMSNorm(nn.Module):
    """`gamma` is (C, 1, ...), with as many axes as an image."""

    gamma: Tensor

    def takes(self, x: Tensor) -> bool:
        return _is_plain_call(x) and x.dtype == self.gamma.dtype and x.dim() == self.gamma.dim() + 1

    def normalize(self, x: Tensor, activation: str | None = None, out: Tensor | None = None) -> Tensor:
        eps = _LEAST_LENGTH**2 / len(self.gamma)
        return tw.rms_norm(x, self.gamma.flatten(), eps, activation=activation, axis=1, out=out)

    def forward(self, x: Tensor) -> Tensor:
        return self.normalize(x) if self.takes(x) else super().forward(x)


def is_norm(module: nn.Module) -> bool:
    kind = type(module)
    is_named_so = kind.__name__.endswith("RMS_norm") and kind.__module__.startswith("diffusers.")
    return is_named_so or isinstance(module, (nn.GroupNorm, ChannelRMSNorm))


def _normalizes_channels(module: Any) -> bool:
    """Tries a copy on pixels that are zero, small and large."""
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    if list(tensors) != ["gamma"] or module._modules or len(inspect.signature(type(module).forward).parameters) != 2:
        return False
    shape = module.gamma.shape
    if len(shape) < 2 or shape.numel() != shape[0]:
        return False
    draw = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    twin = copy.copy(module)
    twin._parameters = OrderedDict(gamma=draw(shape))
    x = draw(2, shape[0], *[4] * (len(shape) - 1))
    x *= x.new_tensor([0, 1e-8, 1, 1e6])
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        found = type(module).forward(twin, x)
    expected = reference.rms_norm(x.double(), twin.gamma.flatten(), _LEAST_LENGTH**2 / shape[0], axis=1)
    return found.shape == x.shape and torch.allclose(found.double(), expected, rtol=1e-5, atol=1e-5)


@functools.cache
def _class_for(base: type) -> type:
    return classes.derived(base, (ChannelRMSNorm, base), new_norm)


def new_norm(base: type) -> Any:
    return object.__new__(_class_for(base))


def replace(module: Any) -> str:
    """Gives a norm our class if it is recognised, and returns what became of it."""
    has_groups = isinstance(module, nn.GroupNorm)
    if not isinstance(module, (GroupNorm, ChannelRMSNorm)):
        base: type = type(module)
        if classes.is_wrapped(module):
            return "left (wrapped by another library)"
        if not (base is nn.GroupNorm if has_groups else _normalizes_channels(module)):
            return "left (a norm that is not recognised)"
        for parameter in module.parameters():
            if not routes.has_backend(parameter.device):
                return f"left (no back end for {parameter.device})"
        classes.change(module, GroupNorm if has_groups else _class_for(base))
    return f"replaced ({'group' if has_groups else 'RMS'} norm)"
