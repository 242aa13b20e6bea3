"""What `grouped_linear` and `moe` share: stacks of weights, as operators, references and checks see them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from tilewright._frameworks import Tensor
from tilewright._lazy import torch
from tilewright._weights import Description, PackedWeight, pack_weight
from tilewright.ops._formats import FORMATS, stacked_samples

CHECK_EXPERTS = 5


def split(weight: Tensor | PackedWeight) -> tuple[Tensor, Description | None]:
    """The tensor and the description that the binding takes. A dense stack has no description."""
    return (weight._storage, weight._description) if isinstance(weight, PackedWeight) else (weight, None)


def description_schema(name: str) -> str:
    """A schema has no optional tuples, so a description travels as names and numbers. Dense stacks have none."""
    return f"str? {name}_format, str? {name}_scale_type, SymInt[] {name}_sizes"


def flatten(name: str, description: Description | None) -> tuple[str | None, str | None, list[int]]:
    if description is None:
        return None, None, []
    if len(description) < 9:
        raise ValueError(f"{name} has shape ({description[0]}, {description[1]}) but must be a stack (E, N, K)")
    n, k, format, gated, blocks, groups, scale_type, has_group_index, experts = description
    return format, scale_type, [experts, n, k, groups, int(gated), int(blocks), int(has_group_index)]


def unflatten(format: str | None, scale_type: str | None, sizes: Sequence[int]) -> Description | None:
    if format is None:
        return None
    experts, n, k, groups, gated, blocks, has_group_index = sizes
    return n, k, format, bool(gated), bool(blocks), groups, scale_type, bool(has_group_index), experts


def require_dense(operation: str, *formats: str | None) -> None:
    if any(formats):
        raise RuntimeError(f"tilewright's {operation} is quantised and has no gradient: use torch.no_grad(), or detach")


def rows_that_may_be(chosen: Tensor) -> Tensor:
    """The indices of the chosen rows. Tracing cannot know them, so it gets every row, and the caller masks them."""
    if chosen.is_meta or torch._guards.active_fake_mode() is not None:
        return torch.arange(chosen.shape[0], device=chosen.device)
    return chosen.nonzero()[:, 0]


def each_or_none(stack: Tensor | None, experts: int) -> Sequence[Any]:
    return [None] * experts if stack is None else stack.unbind()


def packed_stacks(n: int, k: int, gated: bool) -> Iterator[tuple[str, PackedWeight]]:
    """A stack of each format and kind of scale, with its label."""
    for format in FORMATS:
        for kind, tensors in stacked_samples(format, CHECK_EXPERTS, n, k).items():
            yield f"{format} {kind}", pack_weight(format=format, gated=gated, **tensors)
