"""Every activation, in every operation that has an epilogue."""

import math

import pytest
import torch
from helpers import ACTIVATIONS, BF16, F32, FORMATS, GATED, I8, UNGATED, algos_of, assert_no_faults, quantized

import tilewright as tw
from tilewright import reference


def zeros(device, *shape, dtype=BF16):
    return torch.zeros(shape, dtype=dtype, device=device)


def assert_every_algo_gives_infinity(op, *args, **kwargs):
    expected = 7 * 8 if kwargs.get("activation") == "swiglu_clamped" else math.inf  # It clamps infinity too.
    results = {algo: op(*args, **kwargs, algo=algo) for algo in algos_of(op, *args, **kwargs)}
    assert_no_faults({algo: not (y == expected).all() and f"gave {y.flatten()[0]}" for algo, y in results.items()})


def test_the_binding_and_the_reference_know_the_same_activations():
    with pytest.raises(ValueError, match="must be one of") as refusal:
        tw.linear(torch.ones(1, 2), torch.ones(2, 2), activation="")
    assert set(str(refusal.value).partition("one of ")[2].split(", ")) == set(ACTIVATIONS) - {None}


def silu(x):
    return x / (1 + math.exp(-x))


def gelu_tanh(x):
    return x / 2 * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


@pytest.mark.parametrize(
    ("activation", "expected"),
    [
        ("relu", [0, 3]),
        ("relu2", [0, 9]),
        ("gelu", [x / 2 * (1 + math.erf(x / math.sqrt(2))) for x in (-1, 3)]),
        ("gelu_tanh", [gelu_tanh(-1), gelu_tanh(3)]),
        ("silu", [silu(-1), silu(3)]),
        ("swiglu", [silu(-1) * 3]),
        ("geglu", [gelu_tanh(-1) * 3]),
        ("swiglu_clamped", [-1 / (1 + math.exp(1.702)) * (3 + 1)]),
    ],
)
def test_the_reference_follows_the_formula(activation, expected):
    found = reference.ACTIVATIONS[activation](torch.tensor([-1.0, 3.0], dtype=torch.float64))
    assert found.tolist() == pytest.approx(expected, rel=1e-12)


def test_swiglu_clamped_clamps_the_gate_from_above_and_up_on_both_sides(device):
    pairs = [(9, 9), (9, -9), (-9, 0), (7, 6.5), (1, -7.5), (math.nan, 0), (0, math.nan), (-200, 3)]
    bias = torch.tensor(pairs, device=device).T.flatten()
    gates, ups = [7, 7, -9, 7, 1, math.nan, 0, -200], [7, -7, 0, 6.5, -7, 0, math.nan, 3]
    expected = [(u + 1) * g / (1 + math.exp(-1.702 * g)) for g, u in zip(gates, ups, strict=True)]
    assert reference.ACTIVATIONS["swiglu_clamped"](bias.double()).tolist() == pytest.approx(expected, nan_ok=True)
    operands, options = (zeros(device, 1, 64), zeros(device, 16, 64), bias), {"activation": "swiglu_clamped"}
    for algo in algos_of(tw.linear, *operands, **options):
        found = tw.linear(*operands, **options, out_dtype=F32, algo=algo)[0].tolist()
        assert found == pytest.approx(expected, rel=2e-5, nan_ok=True), algo


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("m", [3, 140])
def test_products_keep_infinity(device, m, activation):
    x, one = zeros(device, m, 64), torch.ones((), device=device)
    epilogue = {"bias": zeros(device, 128, dtype=F32) + math.inf, "activation": activation}
    assert_every_algo_gives_infinity(tw.linear, x, zeros(device, 128, 64), **epilogue)
    assert_every_algo_gives_infinity(tw.scaled_linear, x.to(I8), zeros(device, 128, 64, dtype=I8), one, one, **epilogue)
    for format in FORMATS:
        packed = tw.pack_weight(*quantized(format, 128, 64, device), format, gated=activation in GATED)
        assert_every_algo_gives_infinity(tw.linear, x, packed, **epilogue)


@pytest.mark.parametrize("activation", UNGATED)
@pytest.mark.parametrize(("channels", "filters", "groups"), [(64, 64, 1), (3, 64, 1), (64, 3, 1), (16, 16, 16)])
def test_conv2d_keeps_infinity(device, channels, filters, groups, activation):
    x, w = zeros(device, 1, 9, 9, channels), zeros(device, filters, 3, 3, channels // groups)
    operands = x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2), zeros(device, filters) + math.inf
    assert_every_algo_gives_infinity(tw.conv2d, *operands, padding=1, groups=groups, activation=activation)


@pytest.mark.parametrize("activation", GATED)
def test_conv2d_refuses_gated_activations(activation):
    with pytest.raises(ValueError, match=f"activation is {activation}"):
        tw.conv2d(torch.ones(1, 2, 3, 3), torch.ones(2, 2, 1, 1), activation=activation)


def test_conv1d_keeps_infinity(device):
    w, bias = zeros(device, 64, 4), zeros(device, 64) + math.inf
    for x in (zeros(device, 2, 64), zeros(device, 2, 64, 200), zeros(device, 2, 200, 64).mT):
        assert_every_algo_gives_infinity(tw.causal_conv1d_update, x, zeros(device, 2, 3, 64).mT, w, bias, "silu")
