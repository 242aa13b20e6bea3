"""What the matrix products and convolutions share: their epilogue and their options."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from tilewright._frameworks import DType, Tensor
from tilewright._lazy import torch
from tilewright.ops._activations import ACTIVATIONS, output_columns
from tilewright.ops._definition import Check
from tilewright.ops._inputs import integers, poison

EPILOGUE = "Tensor? bias, str? activation, Tensor? residual"
OPTIONS = "str? out_dtype, str? algo, str precision, bool batch_invariant"

# Checks use one decode size and one prefill size. No tile divides them.
CHECK_ROWS = (5, 140)
CHECK_N, CHECK_K = 136, 352
ACTIVATION_SLACK = 2e-5  # The kernels approximate exp, erf and tanh.


def epilogue(sums: Tensor, bias: Tensor | None, activation: str | None, residual: Tensor | None) -> Tensor:
    result = ACTIVATIONS[activation].apply(sums if bias is None else sums + bias)
    return result if residual is None else result + residual


def result_dtype(out_dtype: str | None, x: Tensor) -> DType:
    if out_dtype is not None:
        return getattr(torch, out_dtype)
    return x.dtype if x.itemsize > 1 else torch.bfloat16


def empty_product(x: Tensor, n: int, activation: str | None, out_dtype: str | None) -> Tensor:
    return x.new_empty((*x.shape[:-1], output_columns(n, activation)), dtype=result_dtype(out_dtype, x))


def option_checks(label: str, operands: dict[str, Any], *shape: int) -> Iterator[Check]:
    """The options, for a result of `shape`. Exact sums are the same under all of them."""
    options = {"out_dtype": "float16", "precision": "fast", "batch_invariant": True}
    yield Check(f"{label} options", operands | options)
    yield Check(f"{label} out", operands | {"out": poison("float32", *shape)})


def activation_checks(label: str, operands: dict[str, Any], m: int, n: int) -> Iterator[Check]:
    """Each activation, added in place to a residual. The bias moves the sums off the integers."""
    for name in ACTIVATIONS:
        if name is not None:
            out = integers("float32", m, output_columns(n, name))
            extras = {"bias": torch.randn(n), "activation": name, "residual": out, "out": out}
            yield Check(f"{label} {name}", operands | extras, ACTIVATION_SLACK)
