"""The few array operations that PyTorch and NumPy's family spell differently."""

from __future__ import annotations

import sys
from typing import Any

from tilewright._frameworks import Tensor


def namespace(tensor: Tensor) -> Any:
    if hasattr(tensor, "__array_namespace__"):
        return tensor.__array_namespace__()
    library = next(base for base in reversed(type(tensor).__mro__) if base is not object).__module__
    return sys.modules[library.partition(".")[0]]


def view(tensor: Tensor, dtype: str) -> Tensor:
    """The same bytes as another type, along the last axis. Flattening first makes a transposed tensor's rows dense."""
    viewed = tensor.reshape(-1).view(getattr(namespace(tensor), dtype))
    return viewed.reshape(*tensor.shape[:-1], tensor.shape[-1] * tensor.itemsize // viewed.itemsize)


def cast(tensor: Tensor, dtype: str) -> Tensor:
    xp = namespace(tensor)
    return xp.asarray(tensor, dtype=getattr(xp, dtype))


def arange(count: int, like: Tensor) -> Tensor:
    xp = namespace(like)
    return xp.arange(count, device=like.device) if xp.__name__ == "torch" else xp.arange(count)
