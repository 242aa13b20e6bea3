"""The CUDA route that takes small or unaligned problems as they lie."""

import pytest
import torch
from helpers import BF16, F16, F32, FLOATS, assert_matches, check, integers, laid_out, name_of, normal

import tilewright as tw


def tiles_of(op, *args, **kwargs):
    algos = [algo for algo in tw.explain(op, *args, **kwargs).algos if algo.startswith("indexed:")]
    assert algos
    return algos


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
@pytest.mark.parametrize("layouts", [("odd", "transposed"), ("transposed", "odd")], ids="-".join)
def test_every_tile_multiplies(gpu, dtype, layouts):
    a, b = integers((2, 70, 601), dtype, gpu), integers((2, 601, 37), dtype, gpu)
    a, b = map(laid_out, (a, b), layouts)
    for algo in tiles_of(tw.matmul, a, b):
        assert_matches(tw.matmul(a, b, algo=algo), a.double() @ b.double())


def test_a_small_broadcast_is_one_launch_with_no_copy(gpu):
    a, b = integers((5, 16, 9, 45), BF16, gpu).mT, integers((5, 1, 9, 151), BF16, gpu)
    plan = tw.explain(tw.matmul, a, b)
    assert plan.algo.startswith("indexed:")
    assert (plan.staged, plan.workspace_bytes) == ([], 0)
    check(tw.matmul, a, b)


@pytest.mark.parametrize("precision", ["full", "fast"])
def test_split_fp32_keeps_its_accuracy_and_its_infinities(gpu, precision):
    x, w = normal((33, 75), F32, gpu), normal((21, 75), F32, gpu)
    x[0, 3], x[1, 4], w[2, 5] = torch.inf, torch.nan, -torch.inf
    expected = x.double() @ w.double().T
    bound = (2e-7 if precision == "full" else 1e-3) * (x.double().abs() @ w.double().abs().T)
    for algo in tiles_of(tw.linear, x, w):
        actual = tw.linear(x, w, precision=precision, algo=algo).double()
        finite = expected.isfinite()
        assert ((actual - expected).abs() <= bound)[finite].all()
        torch.testing.assert_close(actual[~finite], expected[~finite], equal_nan=True)


def test_what_is_past_its_limits_is_refused(gpu):
    x, w = integers((1, 1, 40, 40), F16, gpu), integers((1, 1, 15, 15), F16, gpu)
    with pytest.raises(ValueError, match="extents must add up to at most 30"):
        tw.conv2d(x, w, algo="indexed")
    assert_matches(tw.conv2d(x, w[..., 1:], algo="indexed"), torch.conv2d(x.double(), w[..., 1:].double()).round())
