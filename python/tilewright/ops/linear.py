"""`linear`: a product with a dense or packed weight, and a fused epilogue."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

from tilewright import _native
from tilewright._bench import shapes
from tilewright._bench.cases import Call, Case, Suite, blas_peers, each, one_kernel, portable
from tilewright._frameworks import DType, Tensor, dtype_name
from tilewright._lazy import torch
from tilewright._weights import PackedWeight, pack_weight, quantize_weight
from tilewright.ops._activations import ACTIVATIONS
from tilewright.ops._definition import Check, Op, Operator, torch_must_see
from tilewright.ops._formats import FORMATS, SCALE_BLOCK, dequantize, spread_blocks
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
from tilewright.ops._inputs import FLOATS, FP8, integers, normal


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
    quantize_input: str | None = None,
) -> Tensor:
    """activation(x @ weight.T + bias) + residual, in fp32, rounded once. x is (..., K); weight is (N, K) or packed.

    `quantize_input="fp8"` permits rounding x to E4M3, where that makes a product with a packed fp8 weight faster.
    """
    description = None
    if isinstance(weight, PackedWeight):
        weight, description = weight._storage, weight._description
    options = (dtype_name(out_dtype), algo, precision, batch_invariant, quantize_input)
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
_WEIGHT = "Tensor storage, SymInt n, SymInt k, str format, bool gated, bool blocks"
_PACKED = Operator(
    f"packed_linear_v2(Tensor x, {_WEIGHT}, SymInt groups, str scale_type, bool has_group_index, "
    f"{EPILOGUE}, {OPTIONS}, str? quantize_input) -> Tensor",
    fake=empty_product,
    autocasts=1,
    kernel=lambda x, storage, *rest: _native.linear(x, storage, rest[:8], *rest[8:]),
)
# A released schema cannot grow. This one serves the calls that it can describe.
_RELEASED_PACKED = Operator(
    f"packed_linear(Tensor x, {_WEIGHT}, {EPILOGUE}, {OPTIONS}) -> Tensor",
    fake=empty_product,
    autocasts=1,
    kernel=lambda x, storage, *rest: _native.linear(x, storage, rest[:5], *rest[5:]),
)


def _either_operator(x: Tensor, weight: Tensor, description: tuple[Any, ...] | None, *rest: Any) -> Tensor:
    *operands, options = rest
    if description is None:
        if options[-1] is not None:
            raise ValueError("quantize_input needs a packed fp8 weight, but weight is not packed")
        return _DENSE(x, weight, *operands, options[:-1])
    if len(description) > 8:
        raise ValueError(
            f"weight is a stack of {description[8]} experts but must be (N, K): grouped_linear and moe take stacks"
        )
    if len(description) > 5:
        return _PACKED(x, weight, *description, *rest)
    if options[-1] is not None:
        return _PACKED(x, weight, *description, 0, "float32", False, *rest)
    return _RELEASED_PACKED(x, weight, *description, *operands, options[:-1])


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


def _rounded_input_checks(m: int) -> Iterator[Check]:
    """Each 128 k of x hold E4M3's largest value and small integers, so rounding them changes nothing."""
    x = integers("bfloat16", m, CHECK_K)
    x[:, ::SCALE_BLOCK] = FORMATS["fp8"].levels[-1]
    for kind, tensors in FORMATS["fp8"].samples(CHECK_N, CHECK_K).items():
        tensors["data"].view(torch.uint8)[:, ::SCALE_BLOCK] = 0  # FP8 tensor cores keep few bits of a large sum.
        arguments = {"x": x, "weight": pack_weight(format="fp8", **tensors), "quantize_input": "fp8"}
        yield Check(f"fp8 {kind} M={m} quantize_input", arguments)


def _checks() -> Iterator[Check]:
    for m in CHECK_ROWS:
        yield from _dense_checks(m)
        yield from _packed_checks(m)
        yield from _rounded_input_checks(m)


def _dense(dtype: str, m: int, n: int, k: int, **options: Any) -> Case:
    x, w = normal(m, k, dtype=dtype), normal(n, k, dtype=dtype, scale=k**-0.5)
    return Case(
        2 * m * n * k,
        x.itemsize * (m * k + n * k + m * n),
        lambda: reference(x.double(), w.double()),
        lambda: linear(x, w, **options),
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


def _in_blocks(weight: Tensor) -> PackedWeight:
    """FP8 with a scale for each 128 x 128 block."""
    largest = torch.nn.functional.max_pool2d(weight.float().abs()[None], SCALE_BLOCK, ceil_mode=True)[0]
    scale = largest / FORMATS["fp8"].levels[-1]
    return pack_weight((weight / spread_blocks(scale, *weight.shape)).to(getattr(torch, FP8)), scale, "fp8")


def _weight_only(kind: str, m: int, n: int, k: int, **options: Any) -> Case:
    """The peer is the dense bf16 product, which quantising has to beat."""
    x, w = normal(m, k), normal(n, k, scale=k**-0.5)
    packed = _in_blocks(w) if kind == "fp8_block" else quantize_weight(w, kind)

    def expected() -> Tensor:
        return reference(x.double(), dequantize(format=packed.format, **packed.tensors()))

    peers = blas_peers(lambda: torch.nn.functional.linear(x, w), x, w)
    moved = packed.nbytes + 2 * (m * k + m * n)
    return Case(
        2 * m * n * k, moved, expected, lambda: linear(x, packed, **options), peers, "quantize_input" in options
    )


_BF16 = {"bf16": partial(_dense, "bfloat16")}
_BOTH = each(_weight_only, "fp8", "nvfp4")
_SUITES = {
    "quick": Suite("one bf16 product", _BF16, [(2048, 6144, 4096)]),
    "dense": Suite("bf16 prefill", _BF16, [*shapes.PREFILL, (8192,) * 3, (1024,) * 3]),
    "decode": Suite("bf16, 1 to 128 rows", _BF16, shapes.DECODE + shapes.BATCHED, shapes.ONE_ROW),
    "ragged": Suite("bf16, odd or deep shapes", _BF16, shapes.RAGGED, [(333, 1001, 777)]),
    "fp32": Suite("fp32 at full precision", {"fp32": partial(_dense, "float32")}, shapes.FP32),
    "fused": Suite("bf16 with an epilogue", each(_fused, "gelu", "swiglu", "residual"), shapes.FUSED),
    "w8a16": Suite("FP8 weights in decode, beside bf16", each(_weight_only, "fp8"), shapes.DECODE, shapes.ONE_ROW),
    "w4a16": Suite("NVFP4 weights in decode, beside bf16", each(_weight_only, "nvfp4"), shapes.DECODE, shapes.ONE_ROW),
    "int4": Suite("int4 weights in decode, beside bf16", each(_weight_only, "int4"), shapes.DECODE, shapes.ONE_ROW),
    "wq_batched": Suite("FP8 and NVFP4, 64 and 128 rows", _BOTH, shapes.BATCHED, [(64, 1024, 1024)]),
    "wq_prefill": Suite("FP8 and NVFP4, in prefill", _BOTH, shapes.PREFILL[:3]),
    "wq_sweep": Suite(
        "packed weights, 32 to 1024 rows",
        each(_weight_only, "nvfp4", "fp8_block", "int4"),
        shapes.SWEEP,
        [(96, 1024, 1024)],
    ),
    "fp8_input": Suite(
        "FP8 weights with quantize_input, in prefill",
        each(partial(_weight_only, quantize_input="fp8"), "fp8", "fp8_block"),
        shapes.PREFILL[:3],
    ),
    "other_int4": Suite(
        "int4 weights of other models, 16 rows",
        each(_weight_only, "int4"),
        [(16, *layer) for layer in shapes.OTHER_LAYERS],
        shapes.ONE_ROW,
    ),
    "portable": Suite("bf16 prefill on shared kernels", {"bf16": portable(_BF16["bf16"])}, shapes.PREFILL[0:4:3]),
    "portable_decode": Suite(
        "bf16 decode on shared kernels", {"bf16": portable(_BF16["bf16"])}, shapes.DECODE, shapes.ONE_ROW
    ),
    "portable_4bit": Suite(
        "int4 decode on shared kernels",
        {"int4": portable(partial(_weight_only, "int4"))},
        shapes.DECODE,
        shapes.ONE_ROW,
    ),
}

OP = Op(linear, reference, _checks, (_DENSE, _PACKED, _RELEASED_PACKED), _SUITES)
