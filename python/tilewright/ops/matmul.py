"""`matmul`: a matrix product, with or without batch axes."""

from __future__ import annotations

from collections.abc import Iterator

from tilewright import _native
from tilewright._frameworks import DType, Tensor, dtype_name
from tilewright.ops._definition import Check, Op, Operator, torch_must_see
from tilewright.ops._gemm import (
    CHECK_ROWS,
    OPTIONS,
    empty_product,
    option_checks,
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
    """(..., M, K) @ (K, N), or with equal batch axes on both."""
    run = _OPERATOR if torch_must_see(a, b) else _native.matmul
    return run(a, b, out, (dtype_name(out_dtype), algo, precision, batch_invariant))


def reference(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


_OPERATOR = Operator(
    f"matmul(Tensor a, Tensor b, {OPTIONS}) -> Tensor",
    fake=lambda a, b, out_dtype: empty_product(a, b.shape[-1], None, out_dtype),
    differentiable=reference,
    autocasts=2,
)


def _checks() -> Iterator[Check]:
    for m in CHECK_ROWS:
        for dtype in FLOATS:
            yield Check(f"{dtype} M={m}", {"a": integers(dtype, 2, m, 77), "b": integers(dtype, 2, 77, 41)})
    shared = {"a": integers("bfloat16", 2, 72, 24).mT, "b": integers("bfloat16", 72, 40)}
    yield from option_checks("transposed", shared, 2, 24, 40)


OP = Op(matmul, reference, _checks, (_OPERATOR,))
