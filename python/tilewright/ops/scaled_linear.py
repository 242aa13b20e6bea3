"""`scaled_linear`: a product of two 8-bit operands, with their scales and a fused epilogue."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from tilewright import _native
from tilewright._bench import shapes
from tilewright._bench.cases import Call, Case, Suite, each, one_kernel
from tilewright._frameworks import DType, Tensor, dtype_name
from tilewright._lazy import torch
from tilewright.ops._definition import Check, Op, Operator, torch_must_see
from tilewright.ops._formats import SCALE_BLOCK, spread_blocks
from tilewright.ops._gemm import (
    ACTIVATION_SLACK,
    CHECK_K,
    CHECK_N,
    CHECK_ROWS,
    EPILOGUE,
    OPTIONS,
    activation_checks,
    empty_product,
    epilogue,
    option_checks,
)
from tilewright.ops._inputs import FP8, integers, normal, powers_of_two


def scaled_linear(
    a: Tensor,
    weight: Tensor,
    a_scale: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: DType = None,
    algo: str | None = None,
    precision: str = "full",
    batch_invariant: bool = False,
) -> Tensor:
    """`linear` of two int8 or two E4M3 operands. Each fp32 scale holds one value, or one for each row.

    E4M3 also takes block scales: `a_scale` (..., ceil(K / 128)) with `weight_scale` (ceil(N / 128), ceil(K / 128)).
    """
    options = (dtype_name(out_dtype), algo, precision, batch_invariant)
    run = _OPERATOR if torch_must_see(a, weight, a_scale, weight_scale, bias, residual) else _native.scaled_linear
    return run(a, weight, a_scale, weight_scale, bias, activation, residual, out, options)


def reference(
    a: Tensor,
    weight: Tensor,
    a_scale: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    n, k = weight.shape
    a_in_blocks = a_scale.numel() != 1 and a_scale.shape not in (a.shape[:-1], (*a.shape[:-1], 1))
    if a_in_blocks:
        a = a * a_scale.repeat_interleave(SCALE_BLOCK, -1)[..., :k]
    else:
        a = a * (a_scale.reshape(()) if a_scale.numel() == 1 else a_scale.reshape(*a.shape[:-1], 1))
    by_row = not a_in_blocks and weight_scale.numel() == n and (weight_scale.dim() < 2 or 1 in weight_scale.shape)
    factors = weight_scale.reshape(-1, 1) if by_row or weight_scale.numel() == 1 else spread_blocks(weight_scale, n, k)
    return epilogue(a @ (weight * factors).T, bias, activation, residual)


_OPERATOR = Operator(
    f"scaled_linear(Tensor a, Tensor weight, Tensor a_scale, Tensor weight_scale, {EPILOGUE}, {OPTIONS}) -> Tensor",
    fake=lambda a, weight, activation, out_dtype: empty_product(a, weight.shape[0], activation, out_dtype),
)


def _block_checks(m: int) -> Iterator[Check]:
    rows, columns = -(-CHECK_N // SCALE_BLOCK), -(-CHECK_K // SCALE_BLOCK)
    codes = {"a": integers(FP8, m, CHECK_K), "weight": integers(FP8, CHECK_N, CHECK_K)}
    operands = codes | {"a_scale": powers_of_two(m, columns), "weight_scale": powers_of_two(rows, columns)}
    extras = {"bias": integers("float32", CHECK_N), "residual": integers("bfloat16", m, CHECK_N)}
    yield Check(f"block scales M={m}", operands | extras)
    yield Check(f"block scales M={m} swiglu", operands | {"activation": "swiglu"}, ACTIVATION_SLACK)


def _checks() -> Iterator[Check]:
    for m in CHECK_ROWS:
        yield from _block_checks(m)
        for dtype in ("int8", FP8):
            codes = {"a": integers(dtype, m, CHECK_K), "weight": integers(dtype, CHECK_N, CHECK_K)}
            scales = {"a_scale": integers("float32", m), "weight_scale": integers("float32", CHECK_N)}
            extras = {"bias": integers("float32", CHECK_N), "residual": integers("bfloat16", m, CHECK_N)}
            yield Check(f"{dtype} M={m}", codes | scales | extras)
            codes = {"a": integers(dtype, m, 32), "weight": integers(dtype, CHECK_N, 32)}
            shallow = codes | {"a_scale": torch.tensor(0.5), "weight_scale": torch.tensor(0.25)}
            yield from option_checks(f"{dtype} M={m}", shallow, m, CHECK_N)
        yield from activation_checks(f"{dtype} M={m}", shallow, m, CHECK_N)


def _rescale(sums: Tensor, a_scale: Tensor, w_scale: Tensor, bias: Tensor) -> Tensor:
    return (sums.float() * a_scale[:, None] * w_scale + bias).bfloat16()


def _case(kind: str, m: int, n: int, k: int) -> Case:
    a_scale, w_scale, bias = torch.rand(m) / 40 + 0.01, (torch.rand(n) / 40 + 0.01) * k**-0.5, normal(n)
    dtype = torch.int8 if kind == "int8" else torch.float8_e4m3fn
    a, w = ((torch.randn(rows, k) * 40).clamp(-128, 127).round().to(dtype) for rows in (m, n))
    peers: dict[str, Call]
    if not a.is_cuda:
        peers = {"torch fp32": partial(torch.nn.functional.linear, a.float(), w.float())}
    elif kind == "int8":
        tall = torch.nn.functional.pad(a, (0, 0, 0, max(0, 32 - m)))  # _int_mm refuses M <= 16.
        peers = {"int_mm": lambda: one_kernel(_rescale, torch._int_mm(tall, w.T)[:m], a_scale, w_scale, bias)}
    else:
        scales = a_scale[:, None], w_scale[None]
        peers = {"scaled_mm": lambda: torch._scaled_mm(a, w.T, *scales, bias, out_dtype=torch.bfloat16)}
    return Case(
        2 * m * n * k,
        m * k + n * k + 2 * m * n,
        lambda: reference(a.double(), w.double(), a_scale, w_scale, bias),
        lambda: scaled_linear(a, w, a_scale, w_scale, bias),
        peers,
    )


def _block_case(m: int, n: int, k: int) -> Case:
    """The activations' scales are contiguous along M, because the peer needs them so."""
    a, w = normal(m, k, dtype=FP8, scale=40), normal(n, k, dtype=FP8, scale=40)
    rows, columns = -(-n // SCALE_BLOCK), -(-k // SCALE_BLOCK)
    a_scale, w_scale = (torch.rand(columns, m) / 40 + 0.01).T, (torch.rand(rows, columns) / 40 + 0.01) * k**-0.5
    peers: dict[str, Call]
    if a.is_cuda:
        peers = {"scaled_mm": lambda: torch._scaled_mm(a, w.T, a_scale, w_scale.T, out_dtype=torch.bfloat16)}
    else:
        peers = {"torch fp32": partial(torch.nn.functional.linear, a.float(), w.float())}
    return Case(
        2 * m * n * k,
        m * k + n * k + 2 * m * n,
        lambda: reference(a.double(), w.double(), a_scale, w_scale),
        lambda: scaled_linear(a, w, a_scale, w_scale),
        peers,
    )


_SUITES = {
    "int8": Suite("W8A8 prefill", each(_case, "int8"), shapes.PREFILL),
    "int8_decode": Suite("W8A8 decode", each(_case, "int8"), shapes.DECODE, shapes.ONE_ROW),
    "fp8": Suite("FP8 prefill", each(_case, "fp8"), shapes.PREFILL),
    "fp8_decode": Suite("FP8 decode", each(_case, "fp8"), shapes.DECODE, shapes.ONE_ROW),
    "fp8_block": Suite("FP8 with block scales", {"fp8_block": _block_case}, shapes.BLOCK_SCALED),
    "other_block": Suite(
        "the same, for other models", {"fp8_block": _block_case}, [(2048, *layer) for layer in shapes.OTHER_LAYERS]
    ),
}

OP = Op(scaled_linear, reference, _checks, (_OPERATOR,), _SUITES)
