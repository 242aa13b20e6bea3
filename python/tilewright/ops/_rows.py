"""What the operations on single rows share."""

from __future__ import annotations

from tilewright._frameworks import Tensor
from tilewright._lazy import torch

SLACK = 2e-6  # This allows for the rounding of a sum of squares, of its root and of a few products.


def empty_in_order_of(x: Tensor) -> Tensor:
    """A result with no gaps, whose axes lie in x's order. Those that are never stepped along keep their places."""
    steps = [stride if size > 1 else 0 for size, stride in zip(x.shape, x.stride(), strict=True)]
    order = list(range(x.dim()))
    for first in range(x.dim()):
        for second in range(first + 1, x.dim()):
            if 0 < steps[order[first]] < steps[order[second]]:
                order[first], order[second] = order[second], order[first]
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device)
