"""The RMS norms that `accelerate` leaves in a model. Each is still an instance of the class that it replaces.

Every model has its own class of norm, and they differ in small ways. So one is recognised by what it computes.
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

_LIBRARIES = ("torch.nn.", "transformers.", "diffusers.")
_EPS_NAMES = ("variance_epsilon", "eps")


class RMSNorm(nn.Module):
    eps_name: str
    weight_offset: float

    def operands(self, x: Tensor) -> tuple[Tensor, float] | None:
        """The weight and eps, unless the call mixes types, for which each class has a rule of its own."""
        weight, eps = self._parameters.get("weight"), getattr(self, self.eps_name)
        if weight is None or weight.dtype != x.dtype or x.dtype not in routes.FLOATS or x.is_nested:
            return None
        return weight, eps

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        """The classes have different names for their one argument."""
        x = args[0] if args else next(iter(kwargs.values()))
        operands = self.operands(x)
        if operands is None:
            return super().forward(*args, **kwargs)
        return tw.rms_norm(x, *operands, weight_offset=self.weight_offset)


def is_norm(module: nn.Module) -> bool:
    kind = type(module)
    is_named_so = "RMSNorm" in kind.__name__ or kind.__name__.endswith("T5LayerNorm")
    return isinstance(module, RMSNorm) or (is_named_so and kind.__module__.startswith(_LIBRARIES))


def _eps_name(module: nn.Module) -> str | None:
    return next((name for name in _EPS_NAMES if isinstance(getattr(module, name, None), float)), None)


def _computes(module: Any, eps: float, offset: float) -> bool:
    """Tries a copy on rows so small that eps matters, and so large that a clamp would."""
    generator = torch.Generator().manual_seed(0)
    draw = functools.partial(torch.randn, generator=generator, dtype=torch.float32, device="cpu")
    weight, size = draw(module.weight.shape), module.weight.shape[0]
    x = draw(2, 1, 3, size) * torch.tensor([eps**0.5 or 1e-3, 1, 1e6], dtype=torch.float32, device="cpu")[:, None]
    twin = copy.copy(module)
    for dtype, tolerance in ((torch.float32, 1e-5), (torch.bfloat16, 3e-2)):
        twin._parameters = OrderedDict(weight=weight.to(dtype))
        found = type(module).forward(twin, x.to(dtype))
        expected = reference.rms_norm(x.to(dtype).double(), twin.weight.double(), eps, offset)
        if not isinstance(found, Tensor) or (found.dtype, found.shape) != (dtype, x.shape):
            return False
        if not torch.allclose(found.double(), expected, rtol=tolerance, atol=tolerance):
            return False
    return True


def _offset_of(module: Any) -> float | None:
    """What the module adds to its weight, if it is an RMS norm over the last axis and nothing more."""
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    name, weight = _eps_name(module), tensors.get("weight")
    if name is None or len(tensors) > 1 or type(weight) is not nn.Parameter or weight.dim() != 1 or len(weight) < 2:
        return None
    if module._modules or len(inspect.signature(type(module).forward).parameters) != 2:
        return None
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return next((offset for offset in (0.0, 1.0) if _computes(module, getattr(module, name), offset)), None)
    except (RuntimeError, ValueError):  # It wants other axes.
        return None


@functools.cache
def _class_for(base: type) -> type:
    return classes.derived(base, (RMSNorm, base), new_norm)


def new_norm(base: type) -> Any:
    return object.__new__(_class_for(base))


def replace(module: Any) -> str:
    """Gives a norm our class if it is recognised, and returns what became of it."""
    if not isinstance(module, RMSNorm):
        if classes.is_wrapped(module):
            return "left (wrapped by another library)"
        if (offset := _offset_of(module)) is None:
            return "left (a norm that is not recognised)"
        if not routes.has_backend(module.weight.device):
            return f"left (no back end for {module.weight.device})"
        base: type = type(module)
        module.eps_name, module.weight_offset = _eps_name(module), offset
        classes.change(module, _class_for(base))
    return "replaced (RMS norm)"
