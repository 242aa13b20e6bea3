"""The definition of each weight format, which packing, layers, saving and loading read.

The references in `ops/_formats.py` check these, and so share nothing with them.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

GROUP_SIZES = (128, 64, 32)  # Where groups may have any size, `quantize_weight` takes the first that divides K.


@dataclass(frozen=True)
class Part:
    """One of a weight's tensors."""

    name: str  # in a state dict
    dtype: str | None  # None allows any float type
    # How many k of a row one element stands for, as `quantize_weight` writes it. A "column" serves one k of every row.
    covers: int | Literal["group", "row", "column", "weight"]
    optional: bool = False  # `quantize_weight` does not write it

    def shape(self, n: int, k: int) -> tuple[int, ...]:
        if isinstance(self.covers, int):
            return n, k // self.covers
        if self.covers == "group":
            return n, k // next(size for size in GROUP_SIZES if k % size == 0)
        return {"row": (n, 1), "column": (k,), "weight": ()}[self.covers]


@dataclass(frozen=True)
class Format:
    """A value of `accelerate`'s argument `weights`."""

    codes: str  # the format that `pack_weight` and `quantize_weight` are given
    parts: Mapping[str, Part]  # by the keys of `PackedWeight.tensors()`
    packed: bool = True  # if not, a layer keeps the plain tensors and calls `scaled_linear`
    options: Mapping[str, Any] = field(default_factory=dict)  # for the layer's product

    @property
    def group(self) -> int:
        """K must be a multiple of this."""
        covers = [GROUP_SIZES[-1] if part.covers == "group" else part.covers for part in self.parts.values()]
        return max(each for each in covers if isinstance(each, int))

    @property
    def required_parts(self) -> dict[str, Part]:
        return {key: part for key, part in self.parts.items() if not part.optional}

    @property
    def has_group_scales(self) -> bool:
        return self.parts["scale"].covers != "row"


def _bytes_of(dtype: str) -> dict[str, Part]:
    return {"data": Part("weight", dtype, 1), "scale": Part("weight_scale", None, "row")}


FORMATS = {
    "fp8": Format("fp8", _bytes_of("float8_e4m3fn")),
    "int8": Format("int8", _bytes_of("int8")),
    "nvfp4": Format(
        "nvfp4",
        {
            "data": Part("weight", "uint8", 2),
            "scale": Part("weight_scale", "float8_e4m3fn", 16),
            "global_scale": Part("weight_scale_2", None, "weight"),
        },
    ),
    "mxfp4": Format("mxfp4", {"data": Part("weight_packed", "uint8", 2), "scale": Part("weight_scale", "uint8", 32)}),
    "int4": Format(
        "int4",
        {
            "data": Part("weight", "uint8", 2),
            "scale": Part("weight_scale", None, "group"),
            "zero_point": Part("weight_zero_point", "uint8", "group"),
            "group_index": Part("weight_g_idx", "int32", "column", optional=True),
        },
    ),
    "w8a8": Format("int8", _bytes_of("int8"), packed=False),
    "fp8_dynamic": Format("fp8", _bytes_of("float8_e4m3fn"), options={"quantize_input": "fp8"}),
}


def require_weights(weights: object) -> None:
    if weights is not None and not (isinstance(weights, str) and weights in FORMATS):
        raise ValueError(f"weights is {weights!r} but must be one of {', '.join(map(repr, (None, *FORMATS)))}")
