"""`quantize_rows`: activations rounded to 8 bits, for `scaled_linear`."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from tilewright import _native
from tilewright._bench.cases import Case, Suite, copy_peers
from tilewright._frameworks import DType, Tensor, dtype_name
from tilewright._lazy import torch
from tilewright.ops._definition import Check, Op, Operator, torch_must_see
from tilewright.ops._formats import SCALE_BLOCK
from tilewright.ops._gemm import CHECK_K
from tilewright.ops._inputs import FLOATS, FP8, integers, normal


def quantize_rows(
    x: Tensor, dtype: DType, *, algo: str | None = None, group_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """(q, scale): x (..., K) rounded symmetrically to int8 or float8_e4m3fn, with one fp32 scale for each row.

    With `group_size`, each run of that many k has its own scale, and `scale` is (..., ceil(K / group_size)).
    """
    if not torch_must_see(x):
        return _native.quantize_rows(x, dtype_name(dtype), algo, group_size)
    return _ROWS(x, dtype_name(dtype), algo) if group_size is None else _GROUPS(x, dtype_name(dtype), algo, group_size)


_LARGEST_CODE = {"int8": 127, FP8: 448}


def reference(x: Tensor, dtype: DType, group_size: int | None = None) -> tuple[Tensor, Tensor]:
    """The codes and the scales, for groups that are finite and not all zeros."""
    if group_size is not None:
        codes, scales = zip(*(reference(group, dtype) for group in x.split(group_size, -1)), strict=True)
        return torch.cat(codes, -1), torch.stack(scales, -1)
    name = str(dtype_name(dtype))
    scale = x.abs().amax(-1) / _LARGEST_CODE[name]
    scaled = x / scale[..., None]
    return (scaled.round() if name == "int8" else scaled).to(getattr(torch, name)), scale


def _fake(x: Tensor, dtype: str, group_size: int | None = None) -> tuple[Tensor, Tensor]:
    groups = () if group_size is None else ((x.shape[-1] + group_size - 1) // group_size,)
    return x.new_empty(x.shape, dtype=getattr(torch, dtype)), x.new_empty((*x.shape[:-1], *groups), dtype=torch.float32)


_ROWS = Operator(
    "quantize_rows(Tensor x, str dtype, str? algo) -> (Tensor, Tensor)",
    fake=lambda x, dtype: _fake(x, dtype),
    kernel=lambda *arguments: _native.quantize_rows(*arguments, None),
)
_GROUPS = Operator(
    "quantize_groups(Tensor x, str dtype, str? algo, int group_size) -> (Tensor, Tensor)",
    fake=_fake,
    kernel=lambda *arguments: _native.quantize_rows(*arguments),
)


def _checks() -> Iterator[Check]:
    """Each scale is a power of two, so dividing by it is exact, and many of the quotients are ties."""
    for source in FLOATS:
        for dtype, largest in _LARGEST_CODE.items():
            x = integers("float32", 7, CHECK_K, bound=250) / 4
            x[:, 3::SCALE_BLOCK] = -largest
            x = (x * 2.0 ** (torch.arange(-3, 4)[:, None] - torch.arange(CHECK_K) // SCALE_BLOCK)).to(
                getattr(torch, source)
            )
            yield Check(f"{source} -> {dtype}", {"x": x, "dtype": dtype}, slack=1e-6)
            yield Check(
                f"{source} -> {dtype} in groups", {"x": x, "dtype": dtype, "group_size": SCALE_BLOCK}, slack=1e-6
            )


def _case(group_size: int | None, m: int, k: int) -> Case:
    """The peers move as many bytes."""
    x = normal(m, k)
    return Case(
        0,
        3 * m * k,
        lambda: reference(x.double(), FP8, group_size)[0].double(),
        lambda: quantize_rows(x, FP8, group_size=group_size)[0].double(),
        copy_peers(normal(3 * m * k // 4)),
    )


_SUITES = {
    "quantize_rows": Suite(
        "bf16 to FP8, beside a copy",
        {"rows": partial(_case, None), "groups": partial(_case, SCALE_BLOCK)},
        [(2048, 4096), (4096, 7168), (4096, 16384)],
        [(256, 1024)],
        "M,K",
    )
}

OP = Op(quantize_rows, reference, _checks, (_ROWS, _GROUPS), _SUITES, outputs=("q", "scale"))
