"""Random inputs for checks and benchmarks, on PyTorch's default device. Types go by name."""

from __future__ import annotations

from tilewright._frameworks import Tensor
from tilewright._lazy import torch

FLOATS = ("bfloat16", "float16", "float32")
FP8 = "float8_e4m3fn"


def integers(dtype: str, *shape: int, bound: int = 2) -> Tensor:
    """Sums of these are exact in any order, so there is one right result."""
    return torch.randint(-bound, bound + 1, shape).float().to(getattr(torch, dtype))


def powers_of_two(*shape: int) -> Tensor:
    return 2.0 ** torch.randint(-3, 1, shape)


def indices(*values: int) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


def poison(dtype: str, *shape: int) -> Tensor:
    return torch.full(shape, torch.nan, dtype=getattr(torch, dtype))


def normal(*shape: int, dtype: str = "bfloat16", scale: float = 1.0) -> Tensor:
    return (torch.randn(*shape) * scale).to(getattr(torch, dtype))
