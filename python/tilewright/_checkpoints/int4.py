"""What the dialects of int4 share: nibbles in little-endian words, and groups along K."""

from __future__ import annotations

import math
from typing import Any

from tilewright._checkpoints import arrays
from tilewright._checkpoints.dialect import Arguments
from tilewright._formats import GROUP_SIZES
from tilewright._frameworks import Tensor

_LEAST_GROUP = GROUP_SIZES[-1]


def nibbles(words: Tensor) -> Tensor:
    """A matrix with a uint8 for each nibble of these rows, lowest first."""
    pairs = arrays.view(words, "uint8")
    return arrays.namespace(pairs).stack([pairs & 15, pairs >> 4], -1).reshape(pairs.shape[0], -1)


def paired(codes: Tensor) -> Tensor:
    """Our (N, K / 2) bytes, from (N, K) codes."""
    return codes[:, 0::2] | (codes[:, 1::2] << 4)


def require_group_size(size: Any) -> None:
    if not isinstance(size, int) or (size != -1 and (size <= 0 or size % _LEAST_GROUP)):
        raise ValueError(f"config has group_size {size!r}, which is not supported: only multiples of 32, and -1")


def group_counts(name: str, k: int, size: int) -> tuple[int, int]:
    """How many groups the checkpoint has, and how many `regrouped` makes of them."""
    if size == -1 or size >= k:
        return 1, 1
    if k % _LEAST_GROUP:
        raise ValueError(f"{name} has K = {k} in groups of {size}, but int4 groups need K to be a multiple of 32")
    return -(-k // size), k // math.gcd(k, size)


def regrouped(name: str, arguments: Arguments, size: int) -> Arguments:
    """Our groups have one size. Where the last is short, all are cut into smaller ones that repeat their scales."""
    k, scale = 2 * arguments["data"].shape[1], arguments["scale"]
    stored, groups = group_counts(name, k, size)
    if stored == groups:
        return arguments
    source = arrays.arange(groups, scale) * (k // groups) // size
    result = arguments | {key: arguments[key][:, source] for key in ("scale", "zero_point") if key in arguments}
    if "group_index" in arguments:
        index = arguments["group_index"]
        order = arrays.namespace(index).argsort(index, stable=True)
        if (index[order] != arrays.arange(k, index) // size).any():
            raise ValueError(
                f"the group index of {name} does not give each group {size} members, and the last the rest"
            )
        result["group_index"] = arrays.cast(order.argsort() // (k // groups), "int32")
    return result


def is_in_order(index: Tensor, scale: Tensor) -> bool:
    """Whether each k is in the group that it would be in with no index. Packing refuses an index that is malformed."""
    if not index.shape or not scale.shape or 0 in (k := index.shape[-1], groups := scale.shape[-1]) or k % groups:
        return False
    return bool((index == arrays.arange(k, index) // (k // groups)).all())
