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
    decode: Callable[..., Tensor]  # It takes a checkpoint's data, scale and any others, and gives the float64 weight.
    samples: Callable[[int, int], Samples]  # It gives `pack_weight`'s tensors of shape (N, K), for each kind of scale.
    levels: tuple[float, ...]  # Codes can hold these values, from the least to the largest.


def _blocks(n: int, k: int) -> tuple[int, int]:
    return -(-n // SCALE_BLOCK), -(-k // SCALE_BLOCK)


def spread_blocks(scale: Tensor, n: int, k: int) -> Tensor:
    """Each element's scale, from one for each 128 x 128 block."""
    return scale.reshape(_blocks(n, k)).repeat_interleave(SCALE_BLOCK, 0).repeat_interleave(SCALE_BLOCK, 1)[:n, :k]


def _decode_bytes(data: Tensor, scale: Tensor) -> Tensor:
    (n, k), scale = data.shape, scale.double()
    rows, columns = _blocks(n, k)
    if scale.numel() == 1 or scale.shape not in ((rows, columns), (rows, 1, columns, 1)):
        return data.double() * scale.reshape(scale.numel(), 1)
    return data.double() * spread_blocks(scale, n, k)


def _nibbles(data: Tensor) -> Tensor:
    return torch.stack((data & 15, data >> 4), dim=-1).flatten(1).long()


def _decode_int4(
    data: Tensor, scale: Tensor, zero_point: Tensor | None = None, group_index: Tensor | None = None
) -> Tensor:
    k, groups = 2 * data.shape[1], scale.shape[1]
    group = torch.arange(k, device=data.device) * groups // max(k, 1) if group_index is None else group_index.long()
    return (_nibbles(data) - (8 if zero_point is None else zero_point.long()[:, group])) * scale.double()[:, group]


def _e2m1_values(data: Tensor) -> Tensor:
    return torch.tensor(E2M1, dtype=torch.float64, device=data.device)[_nibbles(data)]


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


def _int4_samples(n: int, k: int) -> Samples:
    def sample(groups: int, dtype: str) -> dict[str, Any]:
        scale = powers_of_two(n, groups).to(getattr(torch, dtype))
        return {"data": _bytes(0, 255, n, k // 2), "scale": scale, "zero_point": _bytes(0, 15, n, groups)}

    return {
        "groups of 32": sample(k // 32, "bfloat16"),
        "one group": sample(1, "float32") | {"global_scale": powers_of_two(n)},
        "activation order": sample(k // 32, "float16") | {"group_index": (torch.randperm(k) // 32).int()},
    }


FORMATS = {
    "fp8": Format(_decode_bytes, partial(_byte_samples, FP8), (-240, -1.125, 0, 0.125, 20, 448)),
    "int8": Format(_decode_bytes, partial(_byte_samples, "int8"), (-127, -2, 0, 1, 77, 127)),
    "nvfp4": Format(_decode_nvfp4, _nvfp4_samples, tuple(sorted(E2M1))),
    "mxfp4": Format(_decode_mxfp4, _mxfp4_samples, tuple(sorted(E2M1))),
    "int4": Format(_decode_int4, _int4_samples, tuple(range(-5, 11))),
}


def stacked_samples(format: str, experts: int, n: int, k: int) -> Samples:
    """Samples in which every expert has tensors of its own."""
    each = [FORMATS[format].samples(n, k) for _ in range(experts)]
    return {
        kind: {key: torch.stack([samples[kind][key] for samples in each]) for key in tensors}
        for kind, tensors in each[0].items()
    }


def _of_expert(part: Any, expert: int) -> Any:
    """A part with one value serves every expert."""
    is_stacked = isinstance(part, torch.Tensor) and part.dim() > 0 and part.shape[0] > 1
    return part[expert] if is_stacked else part[0] if getattr(part, "ndim", 0) else part


def dequantize(
    data: Tensor,
    scale: Tensor,
    format: str,
    global_scale: Tensor | float | None = None,
    zero_point: Tensor | None = None,
    group_index: Tensor | None = None,
) -> Tensor:
    """The float64 weight that a checkpoint's tensors stand for. They may be a stack's."""
    if data.dim() == 3:
        parts = data, scale, format, global_scale, zero_point, group_index
        return torch.stack([dequantize(*(_of_expert(part, e) for part in parts)) for e in range(len(data))])
    others = {"zero_point": zero_point, "group_index": group_index}
    weight = FORMATS[format].decode(data, scale, **{key: value for key, value in others.items() if value is not None})
    if isinstance(global_scale, torch.Tensor):
        return weight * global_scale.reshape(global_scale.numel(), 1)
    return weight if global_scale is None else weight * global_scale
