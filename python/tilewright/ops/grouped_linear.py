"""`grouped_linear`: groups of rows, each with its own weight from a stack."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from tilewright import _native
from tilewright._bench.cases import Call, Case, Suite
from tilewright._frameworks import DType, Tensor, dtype_name
from tilewright._lazy import torch
from tilewright._weights import Description, PackedWeight, pack_weight
from tilewright.ops import _stacks
from tilewright.ops._activations import ACTIVATIONS, output_columns
from tilewright.ops._definition import Check, Op, Operator, torch_must_see
from tilewright.ops._gemm import ACTIVATION_SLACK, CHECK_K, CHECK_N, OPTIONS, empty_product, epilogue, option_checks
from tilewright.ops._inputs import FLOATS, FP8, indices, integers, normal


def grouped_linear(
    x: Tensor,
    weight: Tensor | PackedWeight,
    offsets: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    out: Tensor | None = None,
    out_dtype: DType = None,
    algo: str | None = None,
    precision: str = "full",
    batch_invariant: bool = False,
    quantize_input: str | None = None,
) -> Tensor:
    """activation(x[rows] @ weight[e].T + bias[e]) for rows offsets[e] to offsets[e + 1]. Other rows give zeros.

    x is (T, K), weight is (E, N, K), dense or packed, and bias is (E, N). The E + 1 offsets stay on the device. Each
    counts as the largest so far, kept within [0, T].
    """
    weight, description = _stacks.split(weight)
    options = (dtype_name(out_dtype), algo, precision, batch_invariant, quantize_input)
    run = _through_operator if torch_must_see(x, weight, offsets, bias) else _native.grouped_linear
    return run(x, weight, description, offsets, bias, activation, out, options)


def reference(
    x: Tensor, weight: Tensor, offsets: Tensor, bias: Tensor | None = None, activation: str | None = None
) -> Tensor:
    experts, n, _ = weight.shape
    bounds, row = offsets.long().cummax(0).values, torch.arange(x.shape[0], device=x.device)
    result = x.new_zeros(x.shape[0], output_columns(n, activation))
    for expert, (w, b) in enumerate(zip(weight.unbind(), _stacks.each_or_none(bias, experts), strict=True)):
        chosen = (row >= bounds[expert]) & (row < bounds[expert + 1])
        rows = _stacks.rows_that_may_be(chosen)
        y = epilogue(x[rows].where(chosen[rows, None], 0) @ w.T, b, activation, None)
        result.index_add_(0, rows, y.where(chosen[rows, None], 0))
    return result


def _fake(x: Tensor, weight: Tensor, weight_sizes: Sequence[int], activation: str | None, out_dtype: str | None) -> Any:
    return empty_product(x, (weight_sizes or weight.shape)[1], activation, out_dtype)


def _differentiable(
    x: Tensor, weight: Tensor, weight_format: str | None, offsets: Tensor, bias: Tensor | None, activation: str | None
) -> Tensor:
    _stacks.require_dense("grouped_linear", weight_format)
    return reference(x, weight, offsets, bias, activation)


_OPERATOR = Operator(
    f"grouped_linear(Tensor x, Tensor weight, {_stacks.description_schema('weight')}, Tensor offsets, Tensor? bias, "
    f"str? activation, {OPTIONS}, str? quantize_input) -> Tensor",
    fake=_fake,
    differentiable=_differentiable,
    autocasts=2,
    kernel=lambda x, weight, *rest: _native.grouped_linear(x, weight, _stacks.unflatten(*rest[:3]), *rest[3:]),
)


def _through_operator(x: Tensor, weight: Tensor, description: Description | None, *rest: Any) -> Tensor:
    return _OPERATOR(x, weight, *_stacks.flatten("weight", description), *rest)


def _checks() -> Iterator[Check]:
    """The groups have 1, 0, 70, 5 and 0 rows, and there are rows in no group on both sides."""
    m, experts, offsets = 80, _stacks.CHECK_EXPERTS, indices(2, 3, 3, 73, 78, 78)
    extras = {"offsets": offsets, "bias": integers("float32", experts, CHECK_N)}
    for dtype in FLOATS:
        operands = {"x": integers(dtype, m, CHECK_K), "weight": integers(dtype, experts, CHECK_N, CHECK_K)} | extras
        yield Check(dtype, operands)
    yield from option_checks("float32", operands, m, CHECK_N)
    shallow = {"x": integers("bfloat16", m, 32), "weight": integers("bfloat16", experts, CHECK_N, 32) / 4} | extras
    for name in filter(None, ACTIVATIONS):
        yield Check(name, shallow | {"activation": name}, ACTIVATION_SLACK)
    for label, weight in _stacks.packed_stacks(CHECK_N, 160, gated=False):
        yield Check(label, {"x": integers("bfloat16", m, 160), "weight": weight} | extras)
    # With a row's largest magnitude at 1 or 2, rounding to E4M3 changes nothing but the last bits of the scale.
    fp8 = pack_weight(integers(FP8, experts, CHECK_N, 32), 0.5, "fp8")
    yield Check("fp8 quantize_input", shallow | {"weight": fp8, "quantize_input": "fp8"}, 1e-3)


def _even_groups(experts: int, rows: int, n: int, k: int, routed_peer: bool = False) -> Case:
    """Every group has the same size, so a batched product can be the peer. PyTorch's own grouped one needs CUDA."""
    x, w = normal(experts * rows, k), normal(experts, n, k, scale=k**-0.5)
    offsets, batched = torch.arange(experts + 1) * rows, x.view(experts, rows, k)
    peers: dict[str, Call] = {"bmm": lambda: (batched @ w.mT).flatten(0, 1)}
    if routed_peer and x.is_cuda:
        ends = offsets[1:].int()
        peers = {"grouped_mm": lambda: torch._grouped_mm(x, w.mT, ends)}
    return Case(
        2 * experts * rows * n * k,
        2 * experts * (rows * k + n * k + rows * n),
        lambda: (batched.double() @ w.double().mT).flatten(0, 1),
        lambda: grouped_linear(x, w, offsets),
        peers,
    )


_SUITES = {
    "grouped": Suite(
        "bf16 groups of equal size",
        {"bf16": _even_groups},
        [(128, 16, 1536, 2048), (128, 512, 1536, 2048), (8, 2048, 4096, 7168)],
        [(8, 32, 512, 512)],
        "E,ROWS,N,K",
    )
}

OP = Op(grouped_linear, reference, _checks, (_OPERATOR,), _SUITES)
