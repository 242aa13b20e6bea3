"""All that Python knows of each weight format. Layers, saving and loading read it from here."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Part:
    """One of a weight's tensors."""

    name: str  # in a state dict
    dtype: str | None  # None allows any float type
    covers: int | Literal["row", "weight"]  # how many k of a row one element stands for, as `quantize_weight` writes it

    def shape(self, n: int, k: int) -> tuple[int, ...]:
        if isinstance(self.covers, int):
            return n, k // self.covers
        return (n, 1) if self.covers == "row" else ()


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
        return max(part.covers for part in self.parts.values() if isinstance(part.covers, int))

    @property
    def has_group_scales(self) -> bool:
        return isinstance(self.parts["scale"].covers, int)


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
    "w8a8": Format("int8", _bytes_of("int8"), packed=False),
}


def require_weights(weights: object) -> None:
    if weights is not None and not (isinstance(weights, str) and weights in FORMATS):
        raise ValueError(f"weights is {weights!r} but must be one of {', '.join(map(repr, (None, *FORMATS)))}")
