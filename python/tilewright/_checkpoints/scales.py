"""The scales of 8-bit codes: one for the tensor, for each row, or for each block."""

from __future__ import annotations

import math
from typing import Any, TypeAlias

Block: TypeAlias = tuple[int, ...]

BLOCK = (128, 128)
_TALLEST_BLOCK, _NARROWEST_BLOCK = 256, 16


def stated_blocks(key: str, size: Any) -> list[Block]:
    """The config's block size, which may be written "128x128", as a list of none or one."""
    if not size:
        return []
    sides = [str(side) for side in (size if isinstance(size, list | tuple) else str(size).split("x"))]
    if sides != [str(side) for side in BLOCK]:
        raise ValueError(f"config's {key} gives blocks of {' x '.join(sides)}, but only 128 x 128 are supported")
    return [BLOCK]


def checked_shape(
    name: str, shape: tuple[int, ...], weight: tuple[int, ...], blocks: list[Block] | None
) -> tuple[tuple[int, ...], bool]:
    """The shape with which to pack a scale, and whether it is for blocks.

    Packing tells row scales from 128 x 128 block scales by shape, which other blocks can share with either.
    """
    if len(weight) == 3:
        if len(shape) <= 2:
            return shape, False
        of_one, is_blocked = checked_shape(name, shape[1:], weight[1:], blocks)
        return (shape[0], *of_one), is_blocked
    n, k = weight
    if len(shape) == 4 and shape[1] == shape[3] == 1:
        shape = shape[::2]
    if math.prod(shape) == 1 or shape in ((n,), (n, 1)):
        return shape, False
    if shape == (-(-n // BLOCK[0]), -(-k // BLOCK[1])) and blocks != []:
        return shape, True
    if shape != (1, n):
        raise ValueError(
            f"{name} has shape {shape}, which fits neither the ({n}, {k}) weight's rows nor "
            f"{'128 x 128 blocks' if blocks is None else 'the blocks that config states'}"
        )
    if blocks is None and n <= _TALLEST_BLOCK and -(-k // _NARROWEST_BLOCK) >= n:
        raise ValueError(
            f"{name} has shape {shape}, which could be for rows or for blocks other than 128 x 128. "
            f"If it is for rows, reshape it to ({n}, 1) or pass a config that has no blocks"
        )
    return (n,), False
