"""Checks of packing and rounding weights, for every format. These calls have no operators and no algos."""

from __future__ import annotations

from collections.abc import Iterator

from tilewright import _weights
from tilewright._frameworks import Tensor
from tilewright._lazy import torch
from tilewright.ops._definition import Check, Op
from tilewright.ops._formats import FORMATS, dequantize, stacked_samples
from tilewright.ops._gemm import CHECK_K, CHECK_N
from tilewright.ops._inputs import powers_of_two

_PARTS = ("data", "scale", "global_scale", "zero_point", "group_index")


def pack_weight(format: str, gated: bool, **tensors: Tensor) -> tuple[Tensor | None, ...]:
    packed = _weights.pack_weight(format=format, gated=gated, **tensors)
    return *map(packed.tensors().get, _PARTS), packed.dequantize()


def _as_given(
    data: Tensor,
    scale: Tensor,
    format: str,
    global_scale: Tensor | None = None,
    zero_point: Tensor | None = None,
    group_index: Tensor | None = None,
) -> tuple[Tensor, ...]:
    others = global_scale, zero_point, group_index
    return data, scale, *others, dequantize(data, scale, format, *others)


def _packing_checks() -> Iterator[Check]:
    for name, format in FORMATS.items():
        for kind, tensors in format.samples(CHECK_N, CHECK_K).items():
            for gated in (False, True):
                yield Check(f"{name} {kind}{' gated' if gated else ''}", {**tensors, "format": name, "gated": gated})
        for kind, tensors in stacked_samples(name, 3, CHECK_N, 160).items():
            yield Check(f"{name} {kind} stack", {**tensors, "format": name, "gated": True})


def quantize_weight(weight: Tensor, format: str) -> Tensor:
    return _weights.quantize_weight(weight, format).dequantize()


def _rounding_checks() -> Iterator[Check]:
    """Every scale group holds both extremes, so each weight is one that the format has, and must come back."""
    for name, format in FORMATS.items():
        weight = torch.tensor(format.levels, dtype=torch.float32)[torch.randint(len(format.levels), (CHECK_N, CHECK_K))]
        weight[:, ::16], weight[:, 1::16] = format.levels[-1], format.levels[0]
        yield Check(name, {"weight": weight * powers_of_two(CHECK_N, 1), "format": name}, slack=1e-6)


PACKING = (
    Op(
        pack_weight,
        _as_given,
        _packing_checks,
        outputs=("codes", "scales", "global scales", "zero points", "groups", "dense weight"),
    ),
    Op(quantize_weight, lambda weight: weight, _rounding_checks),
)
