"""FP8 on both sides with block scales: `scaled_linear`, `quantize_rows(group_size=)` and `quantize_input`."""

import pytest
import torch
from helpers import (
    ACTIVATIONS,
    BF16,
    F16,
    F32,
    FLOATS,
    FP8,
    GATED,
    I8,
    LAYOUTS,
    algos_of,
    assert_matches,
    assert_no_faults,
    bits,
    check,
    expected_of,
    integers,
    laid_out,
    name_of,
    normal,
    poisoned,
    powers_of_two,
    sized,
)

import tilewright as tw

ROUNDED = {"quantize_input": "fp8"}
by_scales = pytest.mark.parametrize("in_blocks", [False, True], ids=["rows", "blocks"])
by_type = pytest.mark.parametrize("dtype", [BF16, F16], ids=name_of)


def blocks(extent):
    return -(-extent // 128)


def spread(scale, shape, rows):
    """Each element's scale, where one serves `rows` rows and 128 columns."""
    i, j = (torch.arange(extent, device=scale.device) for extent in shape)
    return scale.double()[i[:, None] // rows, j // 128]


def operands(m, n, k, device):
    scales = powers_of_two((m, blocks(k)), device, -4, -1), powers_of_two((blocks(n), blocks(k)), device, -3, 0)
    return integers((m, k), FP8, device), integers((n, k), FP8, device), *scales


def check_blocks(a, w, a_scale, w_scale, slack=0.0, dtype=None, most=12, **epilogue):
    scaled = a.double() * spread(a_scale, a.shape, 1), w.double() * spread(w_scale, w.shape, 128)
    expected = expected_of(tw.linear, *scaled, **epilogue)
    check(tw.scaled_linear, a, w, a_scale, w_scale, **epilogue, expected=expected, slack=slack, dtype=dtype, most=most)


@pytest.mark.parametrize(
    "shape",
    [
        (1, 1, 129),
        (3, 200, 528),
        (33, 257, 255),
        (130, 264, 384),
        (300, 70, 144),
        (2, 9, 4240),
        (4, 130, 0),
        (0, 8, 256),
    ],
    ids=name_of,
)
def test_integers_are_exact(device, shape):
    check_blocks(*operands(*shape, device), dtype=F32)


@pytest.mark.parametrize(
    "shape",
    [(1, 6144, 4096), (16, 1000, 4112), (64, 4096, 7168), (128, 2056, 2048), (2049, 4104, 272), (300, 72, 13653)],
    ids=name_of,
)
def test_many_tiles(gpu, shape):
    check_blocks(*operands(*shape, gpu), bias=integers(shape[1:2], BF16, gpu))


@pytest.mark.sanitize
@pytest.mark.parametrize("m", [9, 140])
def test_partial_blocks_with_an_epilogue(device, m):
    epilogue = {"bias": integers((136,), BF16, device), "residual": integers((m, 136), BF16, device)}
    check_blocks(*operands(m, 136, 400, device), **epilogue, most=None)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("shape", [(5, 300), (70, 300), (70, 512)], ids=name_of)
def test_every_epilogue(device, shape, activation):
    """With 300 rows, the up rows start inside a block."""
    m, n = shape
    residual = normal((m, n // 2 if activation in GATED else n), BF16, device)
    epilogue = {"bias": normal((n,), F32, device), "activation": activation, "residual": residual}
    check_blocks(*operands(m, n, 144, device), slack=2e-5, **epilogue)


def test_scales_are_not_powers_of_two(device):
    ones = torch.ones(1, 256, device=device).to(FP8)
    scales = torch.tensor([[0.3, 0.6]], device=device), torch.tensor([[0.7, 1.1]], device=device)
    expected = torch.full((1, 1), 111.36, dtype=torch.float64, device=device)
    check(tw.scaled_linear, ones, ones, *scales, expected=expected, dtype=F32, slack=2e-6)
    for m in (4, 70):
        a, w, a_scale, w_scale = operands(m, 200, 400, device)
        check_blocks(a, w, torch.rand_like(a_scale), torch.rand_like(w_scale), dtype=F32, slack=1e-5)


@pytest.mark.parametrize("layout", LAYOUTS[1:])
@pytest.mark.parametrize("m", [3, 70])
def test_layouts(device, m, layout):
    a, w, *scales = operands(m, 264, 272, device)
    check_blocks(a, w, *(laid_out(scale, layout) for scale in scales))
    check_blocks(laid_out(a, layout), laid_out(w, layout), *scales)


def test_leading_axes_and_repeated_scales(device):
    a, w, a_scale, w_scale = operands(12, 136, 272, device)
    check(tw.scaled_linear, a.view(3, 4, -1), w, a_scale.view(4, 3, -1).transpose(0, 1), w_scale)
    check(tw.scaled_linear, a[0], w, a_scale[0], w_scale)
    check_blocks(a, w, a_scale[:1].expand(12, -1), w_scale[:, :1].expand(-1, 3))


@pytest.mark.parametrize("m", [1, 5, 70])
def test_pairs_that_mix_rows_and_blocks(device, m):
    for n, k in ((300, 128), (300, 48), (100, 384), (2, 256), (3, 384)):
        check_blocks(*operands(m, n, k, device))
    a, w, a_scale, w_scale = operands(m, 300, 272, device)
    for pair in ((a_scale[:, 0], w_scale), (a_scale[0, 0], w_scale), (a_scale, w_scale[0, 0])):
        check(tw.scaled_linear, a, w, *pair)


def test_row_scales_keep_their_meaning(device):
    """A (1, 2) scale could also be the two blocks of this weight."""
    a, w, *_ = operands(5, 2, 256, device)
    one, by_row = torch.ones(5, device=device), torch.tensor([[1.0, 4.0]], device=device)
    check(tw.scaled_linear, a, w, one, by_row, expected=a.double() @ w.double().T * by_row)


def test_bad_scales_are_named(device):
    a, w, a_scale, w_scale = operands(5, 300, 272, device)
    cases = [
        (r"a_scale has shape \(5, 2\).*\(5, 3\)", (a, w, a_scale[:, :2], w_scale)),
        (r"weight_scale has shape \(2, 3\).*\(3, 3\)", (a, w, a_scale, w_scale[:2])),
        (r"weight_scale has shape \(300\).*block scales in a_scale", (a, w, a_scale, a_scale.new_ones(300))),
        ("block scales.*e4m3.*int8", (a.view(I8), w.view(I8), a_scale, w_scale)),
        ("a_scale is bfloat16", (a, w, a_scale.to(BF16), w_scale)),
    ]
    for message, arguments in cases:
        with pytest.raises((ValueError, TypeError), match=message):
            tw.scaled_linear(*arguments)


def assert_invariant(run, most):
    """`run` takes a count of the last rows."""
    alone = run(1)[0]
    for m in (2, 17, 129, most):
        assert torch.equal(run(m)[-1], alone), m


@pytest.mark.parametrize("k", [400, 2048])
def test_batch_invariance(device, k):
    most = sized(device, 3000, 200)
    a, a_scale = tw.quantize_rows(normal((most, k), BF16, device), FP8, group_size=128)
    w, w_scale = normal((264, k), FP8, device), torch.rand(3, blocks(k), device=device)
    assert_invariant(
        lambda m: tw.scaled_linear(a[-m:], w, a_scale[-m:], w_scale, batch_invariant=True, out_dtype=F32), most
    )


def check_groups(x, dtype, size):
    limit = 127 if dtype == I8 else 448
    largest = torch.stack([group.abs().amax(-1) for group in x.float().cpu().split(size, -1)], -1)
    factors = (torch.full_like(largest, limit) / largest)[..., torch.arange(x.shape[-1]) // size]
    expected = (x.float().cpu() * factors).clamp(-limit, limit)
    expected = (expected.round() if dtype == I8 else expected).to(dtype)
    for algo in algos_of(tw.quantize_rows, x, dtype, group_size=size):
        q, scale = tw.quantize_rows(x, dtype, group_size=size, algo=algo)
        assert_matches(q.float().cpu(), expected.double())
        torch.testing.assert_close(scale.cpu(), largest / limit, rtol=3e-7, atol=0)
        bits(q).fill_(1), scale.fill_(1)  # The next algo may be given the same memory.


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [I8, FP8], ids=name_of)
@pytest.mark.parametrize("source", FLOATS, ids=name_of)
@pytest.mark.parametrize("shape", [(1, 1), (5, 77), (37, 400), (3, 4096), (2, 40008), (2, 3, 256), (130,)], ids=name_of)
def test_quantize_groups(device, shape, source, dtype):
    check_groups(normal(shape, source, device, 3), dtype, 128)


@pytest.mark.parametrize("size", [1, 50, 4500, 2**62])
def test_groups_of_any_size(device, size):
    check_groups(normal((3, 9001), F32, device), FP8, size)


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_quantize_groups_in_any_layout(device, layout):
    check_groups(laid_out(normal((9, 264), BF16, device), layout), FP8, 128)
    check_groups(laid_out(normal((3, 4, 136), BF16, device), layout, order=(1, 0, 2)), FP8, 128)


def test_special_groups_harm_no_others(device):
    x = torch.ones(2, 512, device=device)
    x[0, :128], x[0, 130], x[1, 511] = 0, torch.nan, torch.inf
    for algo in algos_of(tw.quantize_rows, x, FP8, group_size=128):
        q, scale = tw.quantize_rows(x, FP8, group_size=128, algo=algo)
        assert scale.isnan().tolist() == [[False, True, False, False], [False, False, False, True]]
        assert q.float().view(8, 128).mean(1).tolist() == [0, 0, 448, 448, 448, 448, 448, 0]
    assert tw.quantize_rows(x[:0], FP8, group_size=128)[1].shape == (0, 4)
    assert tw.quantize_rows(x[:, :0], FP8, group_size=128)[1].shape == (2, 0)
    for size in (0, -128, 1.5):
        with pytest.raises((ValueError, TypeError), match=f"group_size is {size}"):
            tw.quantize_rows(x, FP8, group_size=size)


def fp8_weight(data, in_blocks, gated=False):
    """The packed weight, and its float64 values."""
    n, k = data.shape
    scale = powers_of_two((blocks(n), blocks(k)) if in_blocks else (n, 1), data.device, -5, -2)
    dense = data.double() * (spread(scale, data.shape, 128) if in_blocks else scale)
    return tw.pack_weight(data, scale, "fp8", gated=gated), dense


def exact_in_e4m3(m, k, dtype, device):
    """Each 128 k are integers up to 7, and hold a 7, times a power of two. So each scale is a power of two too."""
    x = integers((m, k), F32, device, 3)
    x[:, ::128] = 7
    return (x * spread(powers_of_two((m, blocks(k)), device, -2, -1), (m, k), 1)).to(dtype)


def check_rounded(m, n, k, in_blocks, device, dtype=BF16, gated=False, slack=0.0, most=12, **epilogue):
    x, (packed, dense) = exact_in_e4m3(m, k, dtype, device), fp8_weight(integers((n, k), FP8, device), in_blocks, gated)
    expected = expected_of(tw.linear, x, dense, **epilogue)
    check(tw.linear, x, packed, **epilogue, options=ROUNDED, expected=expected, slack=slack, most=most)


@by_scales
@by_type
@pytest.mark.parametrize("shape", [(1, 200, 528), (33, 65, 77), (300, 136, 260), (4, 8, 0)], ids=name_of)
def test_inputs_that_e4m3_holds_are_exact(device, shape, dtype, in_blocks):
    check_rounded(*shape, in_blocks and shape[2] > 0, device, dtype)


@by_scales
@pytest.mark.parametrize(
    "shape", [(16, 1000, 4112), (600, 2056, 2048), (2049, 4104, 272), (1024, 72, 13653)], ids=name_of
)
def test_many_tiles_of_rounded_inputs(gpu, shape, in_blocks):
    check_rounded(*shape, in_blocks, gpu, bias=integers(shape[1:2], BF16, gpu))


@pytest.mark.sanitize
@by_scales
@pytest.mark.parametrize("m", [9, 140])
def test_rounded_inputs_with_ragged_edges(device, m, in_blocks):
    epilogue = {"bias": integers((136,), BF16, device), "residual": integers((m, 136), BF16, device)}
    check_rounded(m, 136, 400, in_blocks, device, most=None, **epilogue)


@by_scales
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_rounded_inputs_with_every_epilogue(device, activation, in_blocks):
    for m, gated in ((5, True), (sized(device, 600, 20), True), (sized(device, 600, 20), False)):
        residual = normal((m, 150 if activation in GATED else 300), BF16, device)
        epilogue = {"bias": normal((300,), F32, device), "activation": activation, "residual": residual}
        check_rounded(m, 300, 144, in_blocks, device, gated=gated, slack=2e-5, **epilogue)


@by_scales
@by_type
@pytest.mark.parametrize("layout", ["dense", "odd", "transposed"])
def test_rounding_costs_no_more_than_e4m3_does(device, layout, dtype, in_blocks):
    m, n, k = sized(device, (700, 520, 1000), (20, 136, 300))
    x = normal((m, k), dtype, device) * powers_of_two((m, 1), device, -6, 6).to(dtype)
    x[1], x[2, 5] = 0, torch.nan
    x, (packed, dense) = laid_out(x, layout), fp8_weight(normal((n, k), FP8, device, 40), in_blocks)
    expected = x.double() @ dense.T
    # Each input is off by at most 2^-4 of itself, and those errors are independent.
    bound = 4 * 2**-4 * (x.double().square() @ dense.square().T).sqrt()
    faults = {}
    for algo in algos_of(tw.linear, x, packed, out_dtype=F32, **ROUNDED):
        y = tw.linear(x, packed, out=poisoned((m, n), F32, device), algo=algo, **ROUNDED)
        right = torch.where(expected.isnan(), y.isnan(), (y - expected).abs() <= bound)
        error = ((y - expected)[3:].norm(dim=1) / expected[3:].norm(dim=1)).mean()
        faults[algo] = (not right.all() or not error < 0.03) and f"{(~right).sum()} wrong, with a mean error of {error}"
    assert_no_faults(faults)


@by_scales
def test_batch_invariance_of_rounded_inputs(device, in_blocks):
    most, k = sized(device, (3000, 2064), (200, 400))
    x, (packed, _) = normal((most, k), BF16, device), fp8_weight(normal((264, k), FP8, device), in_blocks)
    assert_invariant(lambda m: tw.linear(x[-m:], packed, batch_invariant=True, out_dtype=F32, **ROUNDED), most)


@pytest.mark.parametrize("wants_gradient", [False, True])
def test_quantize_input_needs_fp8(device, wants_gradient):
    x, weight = normal((4, 64), BF16, device).requires_grad_(wants_gradient), normal((8, 64), BF16, device)
    for other, came in ((weight, "not packed"), (tw.quantize_weight(weight, "int8"), "int8")):
        with pytest.raises(ValueError, match=f"quantize_input needs a packed fp8 weight, but weight is {came}"):
            tw.linear(x, other, **ROUNDED)
    with pytest.raises(ValueError, match="quantize_input is 'int8' but must be one of fp8"):
        tw.linear(x, tw.quantize_weight(weight, "fp8"), quantize_input="int8")
