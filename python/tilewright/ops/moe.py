"""`moe`: a whole layer of routed experts."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

from tilewright import _native
from tilewright._bench.cases import Case, Suite, each, one_kernel, portable
from tilewright._frameworks import DType, Tensor, dtype_name
from tilewright._lazy import torch
from tilewright._weights import Description, PackedWeight, pack_weight, quantize_weight
from tilewright.ops import _stacks
from tilewright.ops._activations import ACTIVATIONS
from tilewright.ops._definition import Check, Op, Operator, torch_must_see
from tilewright.ops._gemm import ACTIVATION_SLACK, OPTIONS, empty_product, epilogue, option_checks
from tilewright.ops._inputs import FLOATS, FP8, indices, integers, normal, powers_of_two


def moe(
    x: Tensor,
    gate_up: Tensor | PackedWeight,
    down: Tensor | PackedWeight,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    activation: str | None = "swiglu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    expert_map: Tensor | None = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: DType = None,
    algo: str | None = None,
    precision: str = "full",
    batch_invariant: bool = False,
    quantize_input: str | None = None,
) -> Tensor:
    """The sum over a row's k slots of weight * (down(activation(gate_up(x) + bias)) + down_bias), plus residual.

    x is (..., H), and the ids and weights are (..., k). gate_up is (E, 2I, H), or (E, I, H) if the activation has no
    gate, and down is (E, H, I). Each may be dense or packed. `expert_map` turns an id into a local one. An id that is
    negative, out of range, or mapped to such a value adds nothing.
    """
    (gate_up, first), (down, second) = _stacks.split(gate_up), _stacks.split(down)
    options = (dtype_name(out_dtype), algo, precision, batch_invariant, quantize_input)
    others = gate_up_bias, down_bias, expert_map, residual
    run = _through_operator if torch_must_see(x, gate_up, down, expert_ids, expert_weights, *others) else _native.moe
    return run(x, gate_up, down, first, second, expert_ids, expert_weights, activation, *others, out, options)


def _local_ids(ids: Tensor, expert_map: Tensor | None) -> Tensor:
    if expert_map is None:
        return ids
    known = (ids >= 0) & (ids < expert_map.shape[0])
    return torch.cat([expert_map, expert_map.new_full((1,), -1)])[ids.where(known, expert_map.shape[0])]


def reference(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    activation: str | None = "swiglu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    expert_map: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    tokens, ids, weights = (
        each[None].flatten(0, -2) for each in (x, _local_ids(expert_ids, expert_map), expert_weights)
    )
    total = torch.zeros_like(tokens)
    stacks = [_stacks.each_or_none(stack, down.shape[0]) for stack in (gate_up, gate_up_bias, down, down_bias)]
    for expert, (w1, b1, w2, b2) in enumerate(zip(*stacks, strict=True)):
        slots = ids == expert
        rows = _stacks.rows_that_may_be(slots.any(-1))
        chosen, share = slots[rows].any(-1, keepdim=True), weights[rows].where(slots[rows], 0).sum(-1, keepdim=True)
        y = epilogue(epilogue(tokens[rows].where(chosen, 0) @ w1.T, b1, activation, None) @ w2.T, b2, None, None)
        total.index_add_(0, rows, (share * y).where(chosen, 0))
    return epilogue(total.reshape(x.shape), None, None, residual)


def _differentiable(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gate_up_format: str | None,
    down_format: str | None,
    expert_ids: Tensor,
    expert_weights: Tensor,
    activation: str | None,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    expert_map: Tensor | None,
    residual: Tensor | None,
) -> Tensor:
    _stacks.require_dense("moe", gate_up_format, down_format)
    others = gate_up_bias, down_bias, expert_map, residual
    return reference(x, gate_up, down, expert_ids, expert_weights, activation, *others)


def _kernel(x: Tensor, gate_up: Tensor, down: Tensor, *rest: Any) -> Tensor:
    return _native.moe(x, gate_up, down, _stacks.unflatten(*rest[:3]), _stacks.unflatten(*rest[3:6]), *rest[6:])


_OPERATOR = Operator(
    f"moe(Tensor x, Tensor gate_up, Tensor down, {_stacks.description_schema('gate_up')}, "
    f"{_stacks.description_schema('down')}, Tensor expert_ids, Tensor expert_weights, str? activation, "
    f"Tensor? gate_up_bias, Tensor? down_bias, Tensor? expert_map, Tensor? residual, {OPTIONS}, str? quantize_input) "
    "-> Tensor",
    fake=lambda x, out_dtype: empty_product(x, x.shape[-1], None, out_dtype),
    differentiable=_differentiable,
    autocasts=3,
    kernel=_kernel,
)


def _through_operator(
    x: Tensor, gate_up: Tensor, down: Tensor, first: Description | None, second: Description | None, *rest: Any
) -> Tensor:
    return _OPERATOR(x, gate_up, down, *_stacks.flatten("gate_up", first), *_stacks.flatten("down", second), *rest)


_HIDDEN, _INNER, _SLOTS = 96, 32, 3
_FLOAT16_SLACK = 0.01  # Intermediates may be rounded.


def _routed(dtype: str, tokens: int) -> dict[str, Any]:
    """Some ids name no expert."""
    ids = torch.randint(-1, _stacks.CHECK_EXPERTS + 1, (tokens, _SLOTS))
    return {"x": integers(dtype, tokens, _HIDDEN), "expert_ids": ids, "expert_weights": powers_of_two(tokens, _SLOTS)}


def _one_hot(dtype: str, *shape: int) -> Tensor:
    return torch.eye(shape[-1])[torch.randint(shape[-1], shape[:-1])].to(getattr(torch, dtype))


def _dense_stacks(dtype: str, activation: str | None) -> dict[str, Any]:
    """gate_up only picks elements of x, so with "relu" every intermediate is a small integer in any type."""
    experts, n = _stacks.CHECK_EXPERTS, _INNER * (2 if ACTIVATIONS[activation].gated else 1)
    return {
        "gate_up": _one_hot(dtype, experts, n, _HIDDEN),
        "down": integers(dtype, experts, _HIDDEN, _INNER),
        "gate_up_bias": integers("float32", experts, n),
        "down_bias": integers(dtype, experts, _HIDDEN),
        "activation": activation,
    }


def _packed_checks(tokens: int) -> Iterator[Check]:
    """In bf16, x picks a column of gate_up and the bias lets one row through, so that nothing needs rounding."""
    downs = _stacks.packed_stacks(_HIDDEN, _INNER, gated=False)
    plain, gated = _stacks.packed_stacks(_INNER, _HIDDEN, False), _stacks.packed_stacks(2 * _INNER, _HIDDEN, True)
    for (label, down), (_, up), (_, gate_up) in zip(downs, plain, gated, strict=True):
        arguments: dict[str, Any] = _routed("float16", tokens) | {
            "gate_up": gate_up,
            "down": down,
            "activation": "swiglu_clamped",
        }
        small = {"x": arguments["x"] / 64, "expert_weights": arguments["expert_weights"] / 16}
        yield Check(
            f"{label} T={tokens} float16", arguments | small | {"residual": torch.ones(tokens, _HIDDEN)}, _FLOAT16_SLACK
        )
        bias = 1024 * (_one_hot("float32", _stacks.CHECK_EXPERTS, _INNER) - 1)
        picks = {"x": _one_hot("bfloat16", tokens, _HIDDEN), "gate_up": up, "gate_up_bias": bias, "activation": "relu"}
        yield Check(f"{label} T={tokens} bfloat16", arguments | picks)


def _rounded_input_check(tokens: int) -> Check:
    """Both products' inputs are 0, or a half or all of their row's largest, and E4M3 holds those."""
    experts = _stacks.CHECK_EXPERTS
    codes = {"gate_up": _one_hot(FP8, experts, _INNER, _HIDDEN), "down": integers(FP8, experts, _HIDDEN, _INNER)}
    stacks = {name: pack_weight(data, 0.5, "fp8") for name, data in codes.items()}
    arguments = _routed("bfloat16", tokens) | stacks | {"activation": "relu", "quantize_input": "fp8"}
    return Check(f"fp8 T={tokens} quantize_input", arguments, 1e-3)


def _checks() -> Iterator[Check]:
    for tokens in (2, 50):
        for dtype in FLOATS:
            extras = {"expert_map": indices(4, -1, 0, 1, 2), "residual": integers(dtype, tokens, _HIDDEN)}
            yield Check(f"{dtype} T={tokens}", _routed(dtype, tokens) | _dense_stacks(dtype, "relu") | extras)
        yield from _packed_checks(tokens)
        yield _rounded_input_check(tokens)
    for name in ACTIVATIONS:
        yield Check(str(name), _routed("float32", 7) | _dense_stacks("float32", name), 5 * ACTIVATION_SLACK)
    yield from option_checks("float32", _routed("float32", 7) | _dense_stacks("float32", "relu"), 7, _HIDDEN)


def _swiglu(x: Tensor) -> Tensor:
    return ACTIVATIONS["swiglu"].apply(x)


def _layer(kind: str, tokens: int, experts: int, slots: int, hidden: int, inner: int, **options: Any) -> Case:
    """The peer has no routing: it is batched bf16 products over the experts in use, with the rows dealt evenly."""
    seeded = torch.Generator().manual_seed(tokens)  # Every copy of the case routes alike.
    logits = torch.randn(tokens, experts, generator=seeded, device="cpu").to(torch.get_default_device())
    top, ids = logits.topk(slots)
    x, shares, used = normal(tokens, hidden), top.softmax(-1), len(ids.unique())
    dense = [normal(experts, n, k, scale=k**-0.5) for n, k in ((2 * inner, hidden), (hidden, inner))]
    stacks = [w if kind == "bf16" else quantize_weight(w, kind, gated=w is dense[0]) for w in dense]
    dealt, (first, second) = normal(used, -(-tokens * slots // used), hidden), (w[:used].clone().mT for w in dense)

    def expected() -> Tensor:
        gate_up, down = ((w.dequantize() if isinstance(w, PackedWeight) else w).double() for w in stacks)
        return reference(x.double(), gate_up, down, ids, shares.double())

    return Case(
        6 * tokens * slots * hidden * inner,
        sum(stack.nbytes for stack in stacks) * used / experts + 2 * x.nbytes,
        expected,
        lambda: moe(x, stacks[0], stacks[1], ids, shares, **options),
        {"bmm": lambda: one_kernel(_swiglu, dealt @ first) @ second},
        "quantize_input" in options,
        products=2,
    )


_MODELS = [(128, 8, 2048, 768), (8, 2, 4096, 14336), (32, 4, 2880, 2880)]  # Qwen3-30B-A3B, Mixtral, gpt-oss-20b


def _suite(about: str, builders: dict[str, Any], tokens: list[int], models: int = len(_MODELS)) -> Suite:
    gpu_shapes = [(count, *model) for model in _MODELS[:models] for count in tokens]
    return Suite(about, builders, gpu_shapes, [(min(tokens[0], 256), 16, 4, 512, 256)], "T,E,k,H,I")


_DECODE, _ROUNDED = [1, 16, 128], each(partial(_layer, quantize_input="fp8"), "fp8")
_SUITES = {
    "moe_decode": _suite("bf16 experts, 1 to 128 tokens", each(_layer, "bf16"), _DECODE),
    "moe_prefill": _suite("bf16 experts, in prefill", each(_layer, "bf16"), [1024, 8192]),
    "moe_4bit": _suite("4-bit experts, beside bf16", each(_layer, "mxfp4"), _DECODE),
    "moe_fp8": _suite("FP8 experts with quantize_input", _ROUNDED, [16, 1024, 8192], models=2),
    "portable_moe": _suite("bf16 experts on shared kernels", {"bf16": portable(partial(_layer, "bf16"))}, _DECODE, 1),
}

OP = Op(moe, reference, _checks, (_OPERATOR,), _SUITES)
