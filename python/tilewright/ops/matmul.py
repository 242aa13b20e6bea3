"""`matmul`: a matrix product, with or without batch axes."""

from __future__ import annotations

from collections.abc import Iterator

from tilewright import _native
from tilewright._frameworks import DType, Tensor, dtype_name
from tilewright._lazy import torch
from tilewright.ops._definition import Check, Op, Operator, torch_must_see
from tilewright.ops._gemm import (
    CHECK_ROWS,
    OPTIONS,
    option_checks,
    result_dtype,
)
from tilewright.ops._inputs import FLOATS, integers


def matmul(
    a: Tensor,
    b: Tensor,
    *,
    out: Tensor | None = None,
    out_dtype: DType = None,
    algo: str | None = None,
    precision: str = "full",
    batch_invariant: bool = False,
) -> Tensor:
    """`torch.matmul`: (..., M, K) @ (..., K, N), whose batch axes broadcast. Either may be a vector."""
    run = _OPERATOR if torch_must_see(a, b) else _native.matmul
    return run(a, b, out, (dtype_name(out_dtype), algo, precision, batch_invariant))


def reference(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


def _fake(a: Tensor, b: Tensor, out_dtype: str | None) -> Tensor:
    shape = (
        *torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]),
        *a.shape[-2:-1],
        *(b.shape[-1:] if b.dim() > 1 else ()),
    )
    return a.new_empty(shape, dtype=result_dtype(out_dtype, a))


_OPERATOR = Operator(
    f"matmul(Tensor a, Tensor b, {OPTIONS}) -> Tensor",
    _fake,
    differentiable=reference,
    autocasts=2,
)


def _checks() -> Iterator[Check]:
    for m in CHECK_ROWS:
        for dtype in FLOATS:
            yield Check(f"{dtype} M={m}", {"a": integers(dtype, 2, m, 77), "b": integers(dtype, 2, 77, 41)})
    yield Check("broadcast", {"a": integers("bfloat16", 2, 1, 24, 72), "b": integers("bfloat16", 3, 72, 40)})
    yield Check("vectors", {"a": integers("bfloat16", 72), "b": integers("bfloat16", 72)})
    shared = {"a": integers("bfloat16", 2, 72, 24).mT, "b": integers("bfloat16", 72, 40)}
    yield from option_checks("transposed", shared, 2, 24, 40)


OP = Op(matmul, reference, _checks, (_OPERATOR,))
