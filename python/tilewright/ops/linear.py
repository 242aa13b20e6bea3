"""`linear`: a product with a dense or packed weight, and a fused epilogue."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

from tilewright import _native
from tilewright._bench import shapes
from tilewright._bench.cases import Call, Case, Suite, blas_peers, each, one_kernel
from tilewright._frameworks import DType, Tensor, dtype_name
from tilewright._lazy import torch
from tilewright._weights import PackedWeight, pack_weight, quantize_weight
from tilewright.ops._activations import ACTIVATIONS
from tilewright.ops._definition import Check, Op, Operator, torch_must_see
from tilewright.ops._formats import FORMATS, dequantize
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
from tilewright.ops._inputs import FLOATS, integers, normal


def linear(
    x: Tensor,
    weight: Tensor | PackedWeight,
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
    """activation(x @ weight.T + bias) + residual, in fp32, rounded once. x is (..., K); weight is (N, K) or packed."""
    description = None
    if isinstance(weight, PackedWeight):
        weight, description = weight._storage, weight._description
    options = (dtype_name(out_dtype), algo, precision, batch_invariant)
    run = _either_operator if torch_must_see(x, weight, bias, residual) else _native.linear
    return run(x, weight, description, bias, activation, residual, out, options)


def reference(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None, residual: Tensor | None = None
) -> Tensor:
    return epilogue(x @ weight.T, bias, activation, residual)


# The binding has one function for both kinds of weight. A schema cannot hold its optional description of a packed one.
_DENSE = Operator(
    f"linear(Tensor x, Tensor weight, {EPILOGUE}, {OPTIONS}) -> Tensor",
    fake=lambda x, weight, activation, out_dtype: empty_product(x, weight.shape[0], activation, out_dtype),
    differentiable=reference,
    autocasts=2,
    kernel=lambda x, weight, *rest: _native.linear(x, weight, None, *rest),
)
_PACKED = Operator(
    "packed_linear(Tensor x, Tensor storage, SymInt n, SymInt k, str format, bool gated, bool blocks, "
    f"{EPILOGUE}, {OPTIONS}) -> Tensor",
    fake=empty_product,
    autocasts=1,
    kernel=lambda x, storage, n, k, format, gated, blocks, *rest: _native.linear(
        x, storage, (n, k, format, gated, blocks), *rest
    ),
)


def _either_operator(x: Tensor, weight: Tensor, description: tuple[Any, ...] | None, *rest: Any) -> Tensor:
    return _DENSE(x, weight, *rest) if description is None else _PACKED(x, weight, *description, *rest)


def _dense_checks(m: int) -> Iterator[Check]:
    for dtype in FLOATS:
        operands = {"x": integers(dtype, m, CHECK_K), "weight": integers(dtype, CHECK_N, CHECK_K)}
        extras = {"bias": integers("float32", CHECK_N), "residual": integers(dtype, m, CHECK_N)}
        yield Check(f"{dtype} M={m}", operands | extras)
    shallow = {"x": integers("bfloat16", m, 32), "weight": integers("bfloat16", CHECK_N, 32) / 4}
    yield from activation_checks(f"M={m}", shallow, m, CHECK_N)
    yield from option_checks(f"float32 M={m}", operands, m, CHECK_N)


def _packed_checks(m: int) -> Iterator[Check]:
    gated = next(name for name, activation in ACTIVATIONS.items() if activation.gated)
    for name, format in FORMATS.items():
        for kind, tensors in format.samples(CHECK_N, CHECK_K).items():
            label, bias = f"{name} {kind} M={m}", integers("float32", CHECK_N)
            for dtype in FLOATS[:2]:
                operands = {"x": integers(dtype, m, CHECK_K), "weight": pack_weight(format=name, **tensors)}
                yield Check(f"{label} {dtype}", operands | {"bias": bias, "residual": integers(dtype, m, CHECK_N)})
            x, weight = integers("bfloat16", m, CHECK_K) / 32, pack_weight(format=name, gated=True, **tensors)
            arguments = {"x": x, "weight": weight, "bias": bias, "activation": gated}
            yield Check(f"{label} {gated}", arguments, ACTIVATION_SLACK)
    name, format = next(iter(FORMATS.items()))
    weight = pack_weight(format=name, **next(iter(format.samples(CHECK_N, 32).values())))
    shallow = {"x": integers("bfloat16", m, 32) / 8, "weight": weight}
    yield from activation_checks(f"{name} M={m}", shallow, m, CHECK_N)
    yield from option_checks(f"{name} M={m}", shallow, m, CHECK_N)


def _checks() -> Iterator[Check]:
    for m in CHECK_ROWS:
        yield from _dense_checks(m)
        yield from _packed_checks(m)


def _dense(dtype: str, m: int, n: int, k: int) -> Case:
    x, w = normal(m, k, dtype=dtype), normal(n, k, dtype=dtype, scale=k**-0.5)
    return Case(
        2 * m * n * k,
        x.itemsize * (m * k + n * k + m * n),
        lambda: reference(x.double(), w.double()),
        lambda: linear(x, w),
        blas_peers(lambda: torch.nn.functional.linear(x, w), x, w),
    )


def _swiglu(x: Tensor) -> Tensor:
    return ACTIVATIONS["swiglu"].apply(x)


def _fused(kind: str, m: int, n: int, k: int) -> Case:
    x, w, b, r = normal(m, k), normal(n, k, scale=k**-0.5), normal(n), normal(m, n)
    choices: dict[str, tuple[dict[str, Any], Call, int]] = {
        "gelu": ({"bias": b, "activation": "gelu_tanh"}, lambda: torch._addmm_activation(b, x, w.T, use_gelu=True), 2),
        "swiglu": ({"activation": "swiglu"}, lambda: one_kernel(_swiglu, torch.nn.functional.linear(x, w)), 1),
        "residual": ({"bias": b, "residual": r}, lambda: torch.nn.functional.linear(x, w, b).add_(r), 4),
    }
    extras, peer, out_bytes = choices[kind]
    return Case(
        2 * m * n * k,
        2 * (m * k + n * k) + out_bytes * m * n,
        lambda: reference(x.double(), w.double(), **extras),
        lambda: linear(x, w, **extras),
        blas_peers(peer, x, w),
    )


def _weight_only(format: str, m: int, n: int, k: int) -> Case:
    """The peer is the dense bf16 product, which quantising has to beat."""
    x, w = normal(m, k), normal(n, k, scale=k**-0.5)
    packed = quantize_weight(w, format)

    def expected() -> Tensor:
        data, scale, global_scale = packed.unpack()
        return reference(x.double(), dequantize(data, scale, format, global_scale))

    peers = blas_peers(lambda: torch.nn.functional.linear(x, w), x, w)
    return Case(2 * m * n * k, packed.nbytes + 2 * (m * k + m * n), expected, lambda: linear(x, packed), peers)


_BF16 = {"bf16": partial(_dense, "bfloat16")}
_BOTH = each(_weight_only, "fp8", "nvfp4")
_SUITES = {
    "quick": Suite("one bf16 product", _BF16, [(2048, 6144, 4096)]),
    "dense": Suite("bf16 prefill", _BF16, [*shapes.PREFILL, (8192,) * 3, (1024,) * 3]),
    "decode": Suite("bf16, 1 to 128 rows", _BF16, shapes.DECODE + shapes.BATCHED, shapes.ONE_ROW),
    "ragged": Suite("bf16, odd or deep shapes", _BF16, shapes.RAGGED, [(333, 1001, 777)]),
    "fp32": Suite("fp32 at full precision", {"fp32": partial(_dense, "float32")}, [(2048,) * 3]),
    "fused": Suite("bf16 with an epilogue", each(_fused, "gelu", "swiglu", "residual"), shapes.FUSED),
    "w8a16": Suite("FP8 weights in decode, beside bf16", each(_weight_only, "fp8"), shapes.DECODE, shapes.ONE_ROW),
    "w4a16": Suite("NVFP4 weights in decode, beside bf16", each(_weight_only, "nvfp4"), shapes.DECODE, shapes.ONE_ROW),
    "wq_batched": Suite("both, 64 and 128 rows", _BOTH, shapes.BATCHED, [(64, 1024, 1024)]),
    "wq_prefill": Suite("both, in prefill", _BOTH, shapes.PREFILL[:3]),
}

OP = Op(linear, reference, _checks, (_DENSE, _PACKED), _SUITES)
