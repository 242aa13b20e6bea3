"""`quantize_rows`: activations rounded to 8 bits, for `scaled_linear`."""

from __future__ import annotations

from collections.abc import Iterator

from tilewright import _native
from tilewright._frameworks import DType, Tensor, dtype_name
from tilewright._lazy import torch
from tilewright.ops._definition import Check, Op, Operator, torch_must_see
from tilewright.ops._gemm import (
    CHECK_K,
)
from tilewright.ops._inputs import FLOATS, FP8, integers


def quantize_rows(x: Tensor, dtype: DType, *, algo: str | None = None) -> tuple[Tensor, Tensor]:
    """(q, scale): x (..., K) rounded symmetrically to int8 or float8_e4m3fn, with one fp32 scale for each row."""
    run = _OPERATOR if torch_must_see(x) else _native.quantize_rows
    return run(x, dtype_name(dtype), algo)


_LARGEST_CODE = {"int8": 127, FP8: 448}


def reference(x: Tensor, dtype: DType) -> tuple[Tensor, Tensor]:
    """The codes and the scales, for rows that are finite and not all zeros."""
    name = str(dtype_name(dtype))
    scale = x.abs().amax(-1) / _LARGEST_CODE[name]
    scaled = x / scale[..., None]
    return (scaled.round() if name == "int8" else scaled).to(getattr(torch, name)), scale


def _fake(x: Tensor, dtype: str) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=getattr(torch, dtype)), x.new_empty(x.shape[:-1], dtype=torch.float32)


_OPERATOR = Operator("quantize_rows(Tensor x, str dtype, str? algo) -> (Tensor, Tensor)", _fake)


def _checks() -> Iterator[Check]:
    """Each row's scale is a power of two, so dividing by it is exact, and many of the quotients are ties."""
    for source in FLOATS:
        for dtype, largest in _LARGEST_CODE.items():
            x = integers("float32", 7, CHECK_K, bound=250) / 4
            x[:, 3] = -largest
            x = (x * 2.0 ** torch.arange(-3, 4)[:, None]).to(getattr(torch, source))
            yield Check(f"{source} -> {dtype}", {"x": x, "dtype": dtype}, slack=1e-6)


OP = Op(quantize_rows, reference, _checks, (_OPERATOR,), outputs=("q", "scale"))
