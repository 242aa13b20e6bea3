import pytest
import torch
from helpers import (
    ACTIVATIONS,
    BF16,
    F32,
    FLOATS,
    FP8,
    GATED,
    I8,
    LAYOUTS,
    algos_of,
    assert_matches,
    bits,
    check,
    integers,
    laid_out,
    name_of,
    normal,
    powers_of_two,
    sized,
)

import tilewright as tw

by_type = pytest.mark.parametrize("dtype", [I8, FP8], ids=name_of)


def operands(m, n, k, dtype, device):
    """FP8 tensor cores keep few bits of a sum, so those values are smaller."""
    bound = 127 if dtype == I8 and k <= 1024 else 2
    a, w = integers((m, k), dtype, device, bound), integers((n, k), dtype, device, bound)
    return a, w, powers_of_two((m,), device, -8, -6), powers_of_two((n,), device)


@by_type
@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 200, 528), (33, 65, 127), (130, 264, 144), (4, 8, 0)], ids=name_of)
def test_integers_are_exact(device, shape, dtype):
    check(tw.scaled_linear, *operands(*shape, dtype, device))


@by_type
@pytest.mark.parametrize(
    "shape",
    [(1, 6144, 4096), (16, 1000, 4112), (128, 2056, 2048), (2049, 4104, 272), (40, 13653, 256), (300, 72, 13653)],
    ids=name_of,
)
def test_many_tiles(gpu, shape, dtype):
    check(tw.scaled_linear, *operands(*shape, dtype, gpu), integers(shape[1:2], BF16, gpu))


@pytest.mark.sanitize
@by_type
@pytest.mark.parametrize("m", [9, 140])
def test_ragged_edges_with_an_epilogue(device, m, dtype):
    bias, residual = integers((136,), BF16, device), integers((m, 136), BF16, device)
    check(tw.scaled_linear, *operands(m, 136, 400, dtype, device), bias, residual=residual, most=None)


def test_every_small_m(device):
    for m in range(34):
        check(tw.scaled_linear, *operands(m, 64, 64, I8, device), dtype=F32)


@by_type
@pytest.mark.parametrize("out_dtype", FLOATS, ids=name_of)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_epilogue(device, activation, out_dtype, dtype):
    for m in (5, 70):
        a, w, a_scale, w_scale = operands(m, 80, 64, dtype, device)
        a_scale = a_scale * (0.01 if dtype == I8 else 10)
        residual = normal((m, 40 if activation in GATED else 80), out_dtype, device)
        epilogue = {"bias": normal((80,), F32, device), "activation": activation, "residual": residual}
        check(tw.scaled_linear, a, w, a_scale, w_scale, **epilogue, dtype=out_dtype, slack=2e-5)


@by_type
def test_scale_shapes(device, dtype):
    a, w, a_scale, w_scale = operands(12, 40, 32, dtype, device)
    for scales in [
        (a_scale[0], w_scale[:1]),
        (a_scale[:, None], w_scale[None]),
        (laid_out(a_scale, "spaced"), w_scale[:, None]),
    ]:
        check(tw.scaled_linear, a, w, *scales)
    check(tw.scaled_linear, a.view(3, 4, 32), w, a_scale.view(4, 3).T, laid_out(w_scale, "spaced"))
    assert tw.scaled_linear(a, w, a_scale, w_scale).dtype == BF16


@by_type
@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_layouts(device, layout, dtype):
    a, w, *scales = operands(70, 56, 112, dtype, device)
    check(tw.scaled_linear, laid_out(a, layout), w, *scales)
    check(tw.scaled_linear, a, laid_out(w, layout), *scales, layout=layout)


def test_the_deepest_int8_sum_is_exact(device):
    a, one = torch.full((2, 131071), -128, dtype=I8, device=device), torch.ones((), device=device)
    check(tw.scaled_linear, a, a, one, one, dtype=F32)
    deeper = torch.full((2, 131072), -128, dtype=I8, device=device)
    with pytest.raises(ValueError, match=r"131072.*131071"):
        tw.scaled_linear(deeper, deeper, one, one)


@pytest.mark.parametrize("m", [8, 136])
def test_long_fp8_sums_keep_their_precision(device, m):
    k = sized(device, 32768, 2048)
    a, w = (torch.rand(rows, k, device=device).to(FP8) for rows in (m, 64))
    one = torch.ones((), device=device)
    check(tw.scaled_linear, a, w, one, one, dtype=F32, slack=1e-3)
    check(tw.scaled_linear, a[:, :256], w[:, :256], one, one, dtype=F32, slack=4e-3, options={"precision": "fast"})


def test_every_fp8_code(device):
    codes = torch.arange(256, device=device).to(torch.uint8)
    codes[codes & 127 == 127] = 0
    diagonal, one = torch.diag(codes).view(FP8), torch.ones((), device=device)
    identity = torch.eye(256, device=device).to(FP8)
    check(tw.scaled_linear, diagonal, identity, one, one, dtype=F32)
    check(tw.scaled_linear, identity, diagonal, one, one, dtype=F32)


@by_type
def test_zero_rows_give_the_bias(device, dtype):
    x, w, bias = normal((4, 64), BF16, device), normal((16, 64), BF16, device), normal((16,), BF16, device)
    x[1], w[3] = 0, 0
    (a, a_scale), (q, w_scale) = tw.quantize_rows(x, dtype), tw.quantize_rows(w, dtype)
    y = tw.scaled_linear(a, q, a_scale, w_scale, bias)
    assert torch.equal(y[1], bias)
    assert (y[:, 3] == bias[3]).all()


def check_rows(x, dtype):
    limit = 127 if dtype == I8 else 448
    largest = x.float().abs().amax(-1, keepdim=True).cpu()
    scaled = x.float().cpu() * (torch.full_like(largest, limit) / largest)
    expected = scaled.nan_to_num(0).clamp(-limit, limit)
    expected = (expected.round() if dtype == I8 else expected).to(dtype)
    for algo in algos_of(tw.quantize_rows, x, dtype):
        q, scale = tw.quantize_rows(x, dtype, algo=algo)
        assert q.dtype == dtype
        assert_matches(q.float().cpu(), expected.double())
        torch.testing.assert_close(scale.cpu(), largest[..., 0] / limit, rtol=3e-7, atol=0)


@pytest.mark.sanitize
@by_type
@pytest.mark.parametrize("source", FLOATS, ids=name_of)
@pytest.mark.parametrize("shape", [(1, 1), (5, 77), (3, 4096), (2, 40008), (2, 3, 256), (64,)], ids=name_of)
def test_quantize_rows(device, shape, source, dtype):
    check_rows(normal(shape, source, device, 3), dtype)


@by_type
@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_quantize_rows_in_any_layout(device, layout, dtype):
    check_rows(laid_out(normal((9, 136), BF16, device), layout), dtype)
    check_rows(laid_out(normal((3, 4, 24), BF16, device), layout, order=(1, 0, 2)), dtype)


def test_quantize_rows_rounds_ties_to_even(device):
    x = torch.tensor([[127, 0.5, 1.5, 2.5, -0.5, -1.5, -126.5, -127]], device=device)
    assert tw.quantize_rows(x, I8)[0].tolist() == [[127, 0, 2, 2, 0, -2, -126, -127]]
    x = torch.tensor([[448, 17, 19, -17, 432, 2**-10, 3 * 2**-10, 0]], device=device)
    assert tw.quantize_rows(x, FP8)[0].float().tolist() == [[448, 16, 20, -16, 448, 0, 2**-8, 0]]


@by_type
def test_quantize_special_rows(device, dtype):
    x = torch.ones(6, 64, device=device)
    x[0], x[1, 7], x[2, 63], x[3], x[4] = 0, torch.nan, -torch.inf, 1e-38, 3e38
    for algo in algos_of(tw.quantize_rows, x, dtype):
        q, scale = tw.quantize_rows(x, dtype, algo=algo)
        assert not bits(q[0]).any()
        assert scale.isnan().tolist() == [False, True, True, False, False, False]
        assert scale[0].isfinite()
        assert (q[3:].float() == (127 if dtype == I8 else 448)).all()
    assert tw.quantize_rows(x[:0], dtype)[1].shape == (0,)
    assert tw.quantize_rows(x[:, :0], dtype)[1].isfinite().all()
