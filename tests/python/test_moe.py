"""`moe`, on every route."""

import math

import numpy as np
import pytest
import torch
from helpers import (
    ACTIVATIONS,
    BF16,
    F16,
    F32,
    FLOATS,
    FORMATS,
    FP8,
    GATED,
    LAYOUTS,
    ROUNDING,
    algos_of,
    assert_matches,
    bits,
    check,
    expected_of,
    indices,
    integers,
    laid_out,
    name_of,
    normal,
    powers_of_two,
    sized,
)
from hypothesis import given
from hypothesis import strategies as st

import tilewright as tw
from tilewright import reference
from tilewright.ops._formats import stacked_samples

NAN = math.nan


def exact_layer(device, dtype, tokens, experts=5, slots=3, hidden=72, inner=40):
    """A row of each weight has three elements of size 1, so every intermediate is a small integer in any type."""

    def sparse(n, k):
        places = torch.rand(experts, n, k, device=device).argsort(-1) < 3
        return (places * (2 * torch.randint(2, places.shape, device=device) - 1)).to(dtype)

    operands = [
        integers((tokens, hidden), dtype, device),
        sparse(inner, hidden),
        sparse(hidden, inner),
        torch.randint(-1, experts + 1, (tokens, slots), device=device),
        powers_of_two((tokens, slots), device),
    ]
    biases = {"gate_up_bias": (experts, inner), "down_bias": (experts, hidden)}
    return operands, {name: integers(shape, dtype, device) for name, shape in biases.items()} | {"activation": "relu"}


def random_layer(device, dtype, tokens, experts=6, slots=2, hidden=128, inner=64, gated=True):
    top, ids = normal((tokens, experts), F32, device, 0.3).topk(slots)
    gate_up = normal((experts, inner * (1 + gated), hidden), dtype, device, hidden**-0.5)
    down = normal((experts, hidden, inner), dtype, device, inner**-0.5)
    return [normal((tokens, hidden), dtype, device), gate_up, down, ids.int(), top.softmax(-1)]


def test_the_reference_follows_the_formula():
    x, w1, w2, ids, shares = (each.double() for each in random_layer("cpu", F32, 4, 3, 2, 6, 5))
    b1, b2, residual = torch.randn(3, 10).double(), torch.randn(3, 6).double(), torch.randn(4, 6).double()
    expected, local = residual.clone(), [2, 0, 1]
    for token, slot in np.ndindex(4, 2):
        e = local[int(ids[token, slot])]
        gate, up = (w1[e] @ x[token] + b1[e]).chunk(2)
        expected[token] += shares[token, slot] * (w2[e] @ (gate * gate.sigmoid() * up) + b2[e])
    found = reference.moe(x, w1, w2, ids.long(), shares, "swiglu", b1, b2, torch.tensor(local), residual)
    torch.testing.assert_close(found, expected)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
@pytest.mark.parametrize(
    ("experts", "x", "ids", "shares", "expert_map", "expected"),
    [
        pytest.param(2, [10], [[3, -1, 0]], [[0.5, 0.3, 0.2]], [-1, -1, 0, 1], [10], id="expert parallelism"),
        pytest.param(2, [1, NAN], [[0, 1], [0, 0]], [[0.5, 0.5], [NAN, NAN]], None, [1.5, NAN], id="padding"),
        pytest.param(2, [1, NAN], [[0, 1], [2, 2]], [[0.5, 0.5], [NAN, NAN]], None, [1.5, 0], id="padding with id E"),
        pytest.param(3, [1], [[2, 0, 2]], [[0.5, 0.25, 0.25]], None, [2.5], id="a repeated expert"),
        pytest.param(2, [1], [[0, 1, 2]], [[1, 1, NAN]], [7, 1], [2], id="a map that is short and out of range"),
        pytest.param(2, [1], [[0]], [[1.0]], [], [0], id="an empty map"),
    ],
)
def test_scalar_experts(device, dtype, experts, x, ids, shares, expert_map, expected):
    """Expert e multiplies by e + 1."""
    gate_up = torch.arange(1, experts + 1, device=device).to(dtype).view(experts, 1, 1)
    x, expected = (torch.tensor(each, device=device).double()[:, None] for each in (x, expected))
    routing = indices(ids, device), torch.tensor(shares, device=device)
    options = {"activation": None, "expert_map": None if expert_map is None else indices(expert_map, device)}
    check(tw.moe, x.to(dtype), gate_up, torch.ones_like(gate_up), *routing, expected=expected, **options)


@pytest.mark.sanitize
@pytest.mark.parametrize("tokens", [1, 7, 90])
@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
def test_exact_layers(device, dtype, tokens):
    operands, options = exact_layer(device, dtype, tokens)
    extras = {"residual": integers((tokens, 72), F32, device), "expert_map": indices([3, -1, 0, 4, 1], device)}
    check(tw.moe, *operands, **options)
    check(tw.moe, *operands, **options, **extras, dtype=F32, most=2)


@pytest.mark.sanitize
@pytest.mark.parametrize("layout", LAYOUTS[1:])
@pytest.mark.parametrize("tokens", [2, 30])
def test_any_layout(device, tokens, layout):
    operands, options = exact_layer(device, BF16, tokens, hidden=37, inner=19)
    operands[4] = operands[4].to(F16)
    options |= {"residual": integers((tokens, 37), BF16, device), "expert_map": indices([4, 3, 2, 1], device).long()}
    options = {name: value if name == "activation" else laid_out(value, layout) for name, value in options.items()}
    check(tw.moe, *(laid_out(each, layout) for each in operands), **options, layout=layout, most=4)


@pytest.mark.sanitize
def test_leading_axes(device):
    """Where they have no single stride, the tensors pass through copies."""
    (x, gate_up, down, ids, shares), options = exact_layer(device, BF16, 6)
    check(tw.moe, x[0], gate_up, down, ids[0], shares[0], **options, most=2)
    for order, staged in (([0, 1, 2], set()), ([1, 0, 2], {"x", "expert_ids", "expert_weights", "residual"})):
        rows, *routing = (laid_out(each.view(2, 3, -1), "pitched", order) for each in (x, ids, shares))
        operands = rows, gate_up, down, *routing
        assert {
            name for name in tw.explain(tw.moe, *operands, **options, residual=rows).staged if " " not in name
        } == staged
        check(tw.moe, *operands, **options, residual=rows, order=order, most=2)
        residual = laid_out(rows, "dense", order)
        tw.moe(*operands, **options, residual=residual, out=residual)
        assert_matches(residual, expected_of(tw.moe, *operands, **options, residual=rows))


@pytest.mark.sanitize
@pytest.mark.parametrize("empty", ["tokens", "experts", "slots", "hidden", "inner"])
def test_empty_axes(device, empty):
    operands, options = exact_layer(device, BF16, **{"tokens": 4, empty: 0})
    check(tw.moe, *operands, **options, residual=integers(operands[0].shape, BF16, device))


@pytest.mark.sanitize
@pytest.mark.parametrize("expert", [0, 4, -1])
def test_every_slot_names_one_expert(device, expert):
    operands, options = exact_layer(device, BF16, 100)
    operands[3].fill_(expert)
    check(tw.moe, *operands, **options)


@pytest.mark.parametrize(("tokens", "experts", "slots"), [(1500, 3, 2), (300, 128, 8), (700, 1100, 2), (3, 1100, 4)])
def test_many_tokens_or_experts(device, tokens, experts, slots):
    operands, options = exact_layer(device, BF16, tokens, experts, slots, hidden=16, inner=8)
    check(tw.moe, *operands, **options, algos=sized(device, None, ["grouped"]))


WILD = st.integers(-2, 6) | st.sampled_from([-(2**63), -(2**32), -(2**31), 2**31 - 1, 2**32 + 1, 2**63 - 1])


@pytest.mark.sanitize
@given(
    values=st.lists(WILD, min_size=1, max_size=8),
    expert_map=st.none() | st.lists(WILD, max_size=7),
    tokens=st.sampled_from([1, 5, 30]),
    dtype=st.sampled_from([torch.int32, torch.int64]),
)
def test_ids_and_maps_may_hold_anything(device, values, expert_map, tokens, dtype):
    operands, options = exact_layer(device, BF16, tokens, hidden=16, inner=8)
    operands[3] = indices(values, device, torch.int64)[torch.randint(len(values), (tokens, 3))].to(dtype)
    if expert_map is not None:
        options["expert_map"] = indices(expert_map, device, torch.int64)
    check(tw.moe, *operands, **options, most=2)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(device, activation):
    operands = random_layer(device, F32, 20, gated=activation in GATED)
    operands[0] *= 4
    check(tw.moe, *operands, activation=activation, slack=5e-5, most=2)


@pytest.mark.sanitize
@pytest.mark.parametrize(("dtype", "tokens"), [(BF16, 2), (BF16, 50), (F16, 9)], ids=name_of)
@pytest.mark.parametrize("format", FORMATS)
def test_packed_stacks(device, format, dtype, tokens):
    x, _, _, ids, shares = random_layer(device, dtype, tokens, 3, hidden=160)
    with torch.device(device):
        samples = stacked_samples(format, 3, 2 * 96, 160), stacked_samples(format, 3, 160, 96)
    for kind in samples[0]:
        first, second = (reference.dequantize(format=format, **each[kind]) for each in samples)
        small = (x / first.square().sum(-1).mean().sqrt().item()).to(dtype)
        stacks = [tw.pack_weight(format=format, gated=each is samples[0], **each[kind]) for each in samples]
        bias = {"gate_up_bias": normal((3, 2 * 96), F32, device), "down_bias": normal((3, 160), dtype, device)}
        expected = expected_of(tw.moe, small, first, second, ids, shares, **bias)
        check(tw.moe, small, *stacks, ids, shares, **bias, expected=expected, slack=12 * ROUNDING[dtype], most=4)


def test_one_stack_may_be_dense_and_the_other_packed(device):
    (x, gate_up, down, *routing), options = exact_layer(device, BF16, 9, hidden=64, inner=32)
    expected = expected_of(tw.moe, x, gate_up, down, *routing, **options)
    check(tw.moe, x, tw.pack_weight(gate_up.to(FP8), 1.0, "fp8"), down, *routing, **options, expected=expected)
    check(tw.moe, x, gate_up, tw.pack_weight(down.to(torch.int8), 1.0, "int8"), *routing, **options, expected=expected)


@pytest.mark.sanitize
@pytest.mark.parametrize("blocks", [False, True])
@pytest.mark.parametrize("tokens", [3, 300])
def test_quantize_input(device, tokens, blocks):
    x, gate_up, down, *routing = random_layer(device, BF16, tokens, 3, hidden=256, inner=128)
    stacks = []
    for dense in (gate_up, down):
        experts, n, k = dense.shape
        scale = (torch.rand((experts, n // 128, k // 128) if blocks else (experts, n), device=device) + 0.5) / 256
        stacks.append(tw.pack_weight((dense * 256).to(FP8), scale, "fp8", gated=dense is gate_up))
    expected = expected_of(tw.moe, x, *(stack.dequantize() for stack in stacks), *routing)
    options = {"options": {"quantize_input": "fp8"}, "algos": sized(device, None, ["grouped"])}
    check(tw.moe, x, *stacks, *routing, expected=expected, slack=sized(device, 0.4, 0.05), **options)


def test_a_layer_that_fills_the_device(device):
    sizes = sized(device, (2000, 16, 4, 1024, 384), (200, 4, 2, 256, 160))
    operands, options = exact_layer(device, BF16, *sizes)
    check(tw.moe, *operands, **options, algos=sized(device, None, ["grouped"]))


@pytest.mark.parametrize("tokens", [3, 150])
def test_every_run_gives_the_same_bits_and_a_nan_row_harms_no_other(device, tokens):
    x, *others = random_layer(device, BF16, tokens, slots=4, hidden=64, inner=32)
    spoiled = x.clone()
    spoiled[1] = NAN
    for algo in algos_of(tw.moe, x, *others, most=4):
        first, again, with_nan = (tw.moe(each, *others, out_dtype=F32, algo=algo) for each in (x, x, spoiled))
        assert torch.equal(first, again), algo
        assert with_nan[1].isnan().all(), algo
        with_nan[1] = first[1]
        assert torch.equal(first, with_nan), algo


def test_slots_are_added_in_their_order_in_fp32(device):
    """2^24 + 1 is 2^24 in fp32, so the two orders give 0 and 1."""
    one = torch.ones(3, 1, 1, dtype=BF16, device=device)
    ids = indices([[2, 0, 1], [2, 1, 0]], device)
    shares = torch.tensor([[2.0**24, 1, -(2.0**24)], [2.0**24, -(2.0**24), 1]], device=device)
    expected = torch.tensor([[0.0], [1.0]], device=device).double()
    check(tw.moe, one[:2, 0], one, one, ids, shares, activation=None, expected=expected)


@pytest.mark.parametrize("weights", [None, "int4", "fp8"])
def test_batch_invariant(device, weights):
    x, gate_up, down, ids, shares = random_layer(device, BF16, 300, hidden=512, inner=128)
    if weights:
        gate_up, down = tw.quantize_weight(gate_up, weights, gated=True), tw.quantize_weight(down, weights)
    options = {"batch_invariant": True, "out_dtype": F32, "quantize_input": "fp8" if weights == "fp8" else None}
    whole = tw.moe(x, gate_up, down, ids, shares, **options)
    for rows in (slice(0, 1), slice(5, 9), slice(100, 170)):
        assert torch.equal(tw.moe(x[rows], gate_up, down, ids[rows], shares[rows], **options), whole[rows])


def test_explain_names_each_step_and_algo_reaches_each(device):
    operands = random_layer(device, BF16, 200)
    plan = tw.explain(tw.moe, *operands, algo="sorted")
    assert tw.explain(tw.moe, *operands, algo=plan.algo) == plan
    first, second, sort, combine = plan.algo.removeprefix("sorted:").split("+")
    assert tw.explain(tw.moe, *operands, algo="direct").algo == f"sorted:direct+direct+{sort}+{combine}"
    assert tw.explain(tw.moe, *operands, algo="direct+").algo.startswith(f"sorted:direct+{second}+")
    assert tw.explain(tw.moe, *operands, algo="+direct:index64").algo.startswith(f"sorted:{first}+direct:index64+")
    assert tw.explain(tw.moe, *operands, algo="portable").algo.endswith("+simple+simple")
    assert not tw.explain(tw.moe, *operands, algo="direct").staged
    for algo in ("none such", "direct+none such", "++none such", "+++none such"):
        with pytest.raises(ValueError, match="algo 'none such' cannot run"):
            tw.moe(*operands, algo=algo)


@pytest.mark.parametrize("experts", [8, 512])
@pytest.mark.parametrize("tokens", [1, 8192, 81920])
def test_scratch_stays_within_its_bound(device, tokens, experts):
    slots, hidden, inner = 8, 2048, 768

    def shaped(dtype, *shape):
        """Planning reads no memory, so one row stands for all."""
        return torch.empty(shape[1:], dtype=dtype, device=device).expand(shape)

    x = torch.empty(tokens, hidden, dtype=BF16, device=device)
    stacks = shaped(BF16, experts, 2 * inner, hidden), shaped(BF16, experts, hidden, inner)
    plan = tw.explain(tw.moe, x, *stacks, shaped(torch.int32, tokens, slots), shaped(F32, tokens, slots), algo="sorted")
    copy = hidden if "gate_up input" in plan.staged else 0
    assert plan.workspace_bytes <= tokens * slots * (2 * (hidden + inner + copy) + 12) + 20 * experts + 2048


def test_numpy_arrays():
    operands, options = exact_layer("cpu", F32, 5)
    found = tw.moe(*(each.numpy() for each in operands), activation="relu")
    assert isinstance(found, np.ndarray)
    assert_matches(torch.from_numpy(found), expected_of(tw.moe, *operands, activation=options["activation"]))


@pytest.mark.parametrize("weights", [None, "int4"])
def test_compile_with_any_number_of_tokens(device, weights):
    x, gate_up, down, ids, shares = random_layer(device, BF16, 40)
    if weights:
        gate_up, down = tw.quantize_weight(gate_up, weights, gated=True), tw.quantize_weight(down, weights)
    graphs = []

    def layer(x, ids, shares):
        return tw.moe(x, gate_up, down, ids, shares, residual=x)

    compiled = torch.compile(
        layer, fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    for tokens in (40, 7, 3):
        operands = [each[:tokens].clone() for each in (x, ids, shares)]
        assert torch.equal(bits(compiled(*operands)), bits(layer(*operands)))
    assert len(graphs) == 1


def test_autocast_casts_x_and_both_stacks(device):
    operands = random_layer(device, F32, 5)
    with torch.autocast(device, BF16):
        found = tw.moe(*operands)
    assert torch.equal(found, tw.moe(*(each.to(BF16) for each in operands[:3]), *operands[3:]))


def test_gradients(device):
    x, w1, w2, ids, shares = random_layer(device, F32, 6, 3, hidden=8, inner=4)
    inputs = [each.requires_grad_() for each in (x, w1, w2, shares)]
    gate, up = torch.einsum("tsnh,th->tsn", w1[ids], x).chunk(2, -1)
    y = torch.einsum("tshi,tsi,ts->th", w2[ids], gate * gate.sigmoid() * up, shares)
    upstream = torch.randn_like(y)
    expected = torch.autograd.grad(y, inputs, upstream)
    for call in (tw.moe, torch.compile(tw.moe, fullgraph=True, backend="aot_eager")):
        torch.testing.assert_close(torch.autograd.grad(call(x, w1, w2, ids, shares), inputs, upstream), expected)
    y = tw.moe(x.to(BF16), tw.quantize_weight(w1.detach(), "fp8"), w2.to(BF16), ids, shares)
    with pytest.raises(RuntimeError, match="moe is quantised and has no gradient"):
        y.sum().backward()


@pytest.mark.parametrize("tokens", [2, 200])
def test_a_graph_replays_with_new_ids(gpu, tokens):
    operands, options = exact_layer(gpu, BF16, tokens, hidden=128, inner=64)
    ids = operands[3]
    for algo in algos_of(tw.moe, *operands, **options, most=4):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = tw.moe(*operands, **options, algo=algo)
        for new in (torch.full_like(ids, 2), torch.full_like(ids, -1), torch.randint_like(ids, 5)):
            ids.copy_(new)
            graph.replay()
            assert_matches(y, expected_of(tw.moe, *operands, **options))


def test_errors_name_the_argument():
    x, gate_up, down, ids, shares = random_layer("cpu", BF16, 4, 3, 2, 32, 16)
    good = {"x": x, "gate_up": gate_up, "down": down, "expert_ids": ids, "expert_weights": shares}
    many = {"x": x[:1].expand(2**29 + 1, 32), "expert_ids": ids[:1].expand(2**29 + 1, 2)}
    for message, change in {
        r"x has shape \(4, 31\)": {"x": x[:, :31]},
        r"x has shape \(\)": {"x": x[0, 0]},
        "gate_up is float32": {"gate_up": gate_up.float()},
        r"gate_up has shape \(32, 32\)": {"gate_up": gate_up[0]},
        "gate_up has 31": {"gate_up": gate_up[:, :31]},
        r"down has shape \(2, 32, 16\) but must be \(3, 32, 16\)": {"down": down[:2]},
        r"down has shape \(3, 32, 16\) but must be \(3, 32, 32\).*relu2": {"activation": "relu2"},
        r"down has shape \(32, 16\) but must be a stack": {"down": tw.quantize_weight(down[0], "fp8")},
        "expert_ids is float32": {"expert_ids": shares},
        r"expert_ids has shape \(3, 2\)": {"expert_ids": ids[:3]},
        "expert_weights is int32": {"expert_weights": ids},
        r"expert_weights has shape \(4, 1\)": {"expert_weights": shares[:, :1]},
        "gate_up_bias has shape": {"gate_up_bias": torch.ones(3, 16)},
        "down_bias has shape": {"down_bias": torch.ones(32)},
        "expert_map has shape": {"expert_map": ids},
        "expert_map is float32": {"expert_map": torch.ones(3)},
        "residual has shape": {"residual": x[:2]},
        "activation is 'tanh'": {"activation": "tanh"},
        "must not overlap x": {"out": x},
        "fp8 weight, but down is not": {"gate_up": tw.quantize_weight(gate_up, "fp8"), "quantize_input": "fp8"},
        r"limit of 2\^30": many | {"expert_weights": shares[:1].expand(2**29 + 1, 2)},
    }.items():
        with pytest.raises((ValueError, TypeError), match=message):
            tw.moe(**good | change)
