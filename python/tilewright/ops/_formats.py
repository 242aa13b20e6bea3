"""Each weight format's reference decoding and samples. `tilewright check` and the tests read this table."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from tilewright._frameworks import Tensor
from tilewright._lazy import torch
from tilewright.ops._inputs import FP8, integers, powers_of_two

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
SCALE_BLOCK = 128

Samples = dict[str, dict[str, Any]]


class Format(NamedTuple):
    decode: Callable[..., Tensor]  # It takes a checkpoint's data and scale, and gives the float64 weight.
    samples: Callable[[int, int], Samples]  # It gives `pack_weight`'s tensors of shape (N, K), for each kind of scale.
    levels: tuple[float, ...]  # Codes can hold these values, of which the last is the largest.


def _blocks(n: int, k: int) -> tuple[int, int]:
    return -(-n // SCALE_BLOCK), -(-k // SCALE_BLOCK)


def _decode_bytes(data: Tensor, scale: Tensor) -> Tensor:
    (n, k), scale = data.shape, scale.double()
    rows, columns = _blocks(n, k)
    if scale.numel() == 1 or scale.shape not in ((rows, columns), (rows, 1, columns, 1)):
        return data.double() * scale.reshape(scale.numel(), 1)
    factors = scale.reshape(rows, columns).repeat_interleave(SCALE_BLOCK, 0).repeat_interleave(SCALE_BLOCK, 1)
    return data.double() * factors[:n, :k]


def _e2m1_values(data: Tensor) -> Tensor:
    codes = torch.stack((data & 15, data >> 4), dim=-1).flatten(1).long()
    return torch.tensor(E2M1, dtype=torch.float64, device=data.device)[codes]


def _decode_nvfp4(data: Tensor, scale: Tensor) -> Tensor:
    return _e2m1_values(data) * scale.double().repeat_interleave(16, dim=1)


def _decode_mxfp4(data: Tensor, scale: Tensor) -> Tensor:
    exponents = scale.view(torch.uint8) if scale.itemsize == 1 else scale
    return _e2m1_values(data) * torch.exp2(exponents.double() - 127).repeat_interleave(32, dim=1)


def _byte_samples(dtype: str, n: int, k: int) -> Samples:
    data = integers(dtype, n, k, bound=8)
    return {
        "row scales": {"data": data, "scale": powers_of_two(n)},
        "block scales": {"data": data, "scale": powers_of_two(*_blocks(n, k)), "global_scale": powers_of_two(n)},
    }


def _bytes(least: int, most: int, *shape: int) -> Tensor:
    return torch.randint(least, most + 1, shape, dtype=torch.uint8)


def _nvfp4_samples(n: int, k: int) -> Samples:
    data, scale = _bytes(0, 255, n, k // 2), integers(FP8, n, k // 16)
    return {"group scales": {"data": data, "scale": scale, "global_scale": powers_of_two(n)}}


def _mxfp4_samples(n: int, k: int) -> Samples:
    return {"group scales": {"data": _bytes(0, 255, n, k // 2), "scale": _bytes(125, 128, n, k // 32)}}


FORMATS = {
    "fp8": Format(_decode_bytes, partial(_byte_samples, FP8), (0, 0.125, -1.125, 20, -240, 448)),
    "int8": Format(_decode_bytes, partial(_byte_samples, "int8"), (0, 1, -2, 77, -127, 127)),
    "nvfp4": Format(_decode_nvfp4, _nvfp4_samples, tuple(sorted(E2M1))),
    "mxfp4": Format(_decode_mxfp4, _mxfp4_samples, tuple(sorted(E2M1))),
}


def dequantize(data: Tensor, scale: Tensor, format: str, global_scale: Tensor | float | None = None) -> Tensor:
    """The float64 weight that a checkpoint's tensors stand for."""
    weight = FORMATS[format].decode(data, scale)
    if isinstance(global_scale, torch.Tensor):
        return weight * global_scale.reshape(global_scale.numel(), 1)
    return weight if global_scale is None else weight * global_scale
