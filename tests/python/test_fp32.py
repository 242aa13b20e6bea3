"""Full-precision fp32, which Hopper multiplies as six bf16 products."""

import pytest
import torch
from helpers import F32, GATED, algos_of, assert_no_faults, check, expected_of, integers, laid_out, name_of, normal

import tilewright as tw

SHAPES = [(1, 200, 520), (20, 72, 16), (70, 136, 100), (300, 264, 260)]


def wide(shape, device):
    return normal(shape, F32, device) * 2.0 ** torch.randint(-40, 41, shape, device=device)


def cancelling(shape, device):
    """Against an operand that is nearly constant, the large terms of each pair cancel."""
    return normal(shape, F32, device) + 1000 * (-1) ** torch.arange(shape[1], device=device)


INPUTS = {
    "normal": lambda x, w, device: (normal(x, F32, device), normal(w, F32, device)),
    "positive": lambda x, w, device: (torch.rand(x, device=device), torch.rand(w, device=device)),
    "wide": lambda x, w, device: (wide(x, device), wide(w, device)),
    "cancelling": lambda x, w, device: (cancelling(x, device), 1 + normal(w, F32, device, 1e-3)),
    "extreme": lambda x, w, device: (normal(x, F32, device, 1e-30), normal(w, F32, device, 1e30)),
}


def by_fma(x, w):
    total = torch.zeros(len(x), len(w), device=x.device)
    for column, row in zip(x.double().T, w.double().T, strict=True):
        total = (total + column[:, None] * row).float()
    return total


@pytest.mark.parametrize("k", [8, 16, 64, 1000])
@pytest.mark.parametrize("kind", INPUTS)
def test_the_error_is_within_twice_that_of_fma(gpu, kind, k):
    x, w = INPUTS[kind]((150, k), (200, k), gpu)
    exact, size = x.double() @ w.double().T, x.double().abs() @ w.double().abs().T
    bound = 2 * ((by_fma(x, w) - exact) / size).norm()
    errors = {algo: ((tw.linear(x, w, algo=algo) - exact) / size).norm() for algo in algos_of(tw.linear, x, w)}
    assert_no_faults({algo: not error <= bound and f"{error:.3g} > {bound:.3g}" for algo, error in errors.items()})


@pytest.mark.sanitize
@pytest.mark.parametrize("large", ["x", "weight"])
@pytest.mark.parametrize(
    "layouts", [("dense", "pitched"), ("transposed", "dense"), ("pitched", "transposed")], ids=name_of
)
@pytest.mark.parametrize("shape", SHAPES, ids=name_of)
def test_integers_that_need_several_parts_are_exact(gpu, shape, layouts, large):
    m, n, k = shape
    x = laid_out(integers((m, k), F32, gpu, 30000 if large == "x" else 1), layouts[0])
    w = laid_out(integers((n, k), F32, gpu, 1 if large == "x" else 30000), layouts[1])
    check(tw.linear, x, w, integers((n,), F32, gpu), residual=integers((m, n), F32, gpu), most=40)


@pytest.mark.sanitize
@pytest.mark.parametrize("layout", ["dense", "transposed", "odd"])
@pytest.mark.parametrize("shape", [(1, 4, 1), (3, 36, 7), (4, 100, 301), (1, 2200, 70), (2, 64, 1100)], ids=name_of)
def test_few_rows_by_a_transposed_weight(gpu, shape, layout):
    m, n, k = shape
    a, b = laid_out(integers((3, m, k), F32, gpu, 300), layout), integers((3, k, n), F32, gpu)
    assert not tw.explain(tw.matmul, a, b, algo="gemv").staged
    check(tw.matmul, a, b, layout="pitched", algos=["gemv"])
    bias, residual = integers((n,), F32, gpu), integers((m, n), F32, gpu)
    check(tw.linear, a[0], b[0].T, bias, activation="relu", residual=residual, algos=["gemv"])


def test_infinities_nans_and_the_largest_numbers_propagate(device):
    x, w = integers((40, 64), F32, device), integers((48, 64), F32, device)
    x[0, 3], x[1, 3], x[2, 5], x[3, 7], x[3, 9] = torch.inf, -torch.inf, torch.nan, torch.inf, torch.inf
    w[0, 3], w[1, 11], w[2, 13] = torch.inf, -torch.inf, torch.nan
    x[4], w[3:, 20] = 0, w[3:, 20].clamp(-1, 1)
    x[4, 20] = torch.finfo(F32).max
    check(tw.linear, x, w, expected=(x.double()[:, None] * w.double()).sum(-1), slack=0, most=40)


@pytest.mark.parametrize("activation", GATED)
def test_gated_activations(gpu, activation):
    check(tw.linear, normal((150, 96), F32, gpu), normal((208, 96), F32, gpu, 0.1), activation=activation, slack=1e-5)


@pytest.mark.parametrize("batches", [(3, 3), (1, 3), (3, 1)], ids=name_of)
def test_batches(gpu, batches):
    a, b = integers((batches[0], 70, 48), F32, gpu, 30000), integers((batches[1], 48, 136), F32, gpu, 1)
    check(tw.matmul, a, b, most=40)


@pytest.mark.sanitize
@pytest.mark.parametrize(("channels", "filters", "groups"), [(48, 136, 1), (3, 24, 1), (64, 6, 2)])
def test_convolutions(gpu, channels, filters, groups):
    x, w = integers((2, channels, 13, 11), F32, gpu, 5000), integers((filters, channels // groups, 3, 3), F32, gpu, 1)
    args = x, w, None, 1, 1, 1, groups
    check(tw.conv2d, *args, expected=expected_of(tw.conv2d, *args).round(), order=(0, 2, 3, 1), most=40)


def test_batch_invariance(gpu):
    x, w = normal((2048, 512), F32, gpu), normal((320, 512), F32, gpu)
    alone = tw.linear(x[-1:], w, batch_invariant=True)[0]
    for m in (2, 33, 128, 257, 2048):
        assert torch.equal(tw.linear(x[-m:], w, batch_invariant=True)[-1], alone), m
