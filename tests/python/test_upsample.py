"""conv2d(upsample=2)."""

import pytest
import torch
import torch.nn.functional as F
from helpers import BF16, F32, FLOATS, LAYOUTS, assert_matches, check, integers, laid_out, name_of, normal
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import tilewright as tw

CHANNELS_LAST = (0, 2, 3, 1)


def operands(device, images, channels, height, width, filters, taps=(3, 3), groups=1, dtype=BF16):
    x = laid_out(integers((images, channels, height, width), dtype, device), "dense", CHANNELS_LAST)
    w = laid_out(integers((filters, channels // groups, *taps), dtype, device), "dense", CHANNELS_LAST)
    return x, w, integers((filters,), dtype, device)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "shape",
    [
        (2, 64, 5, 7, 72),
        (1, 32, 3, 128, 64),
        (2, 64, 2, 104, 96),
        (1, 3, 6, 9, 16),
        (1, 64, 1, 1, 3),
        (2, 259, 5, 4, 24),
        (9, 32, 8, 6, 40),
    ],
    ids=name_of,
)
def test_it_is_interpolate_and_then_conv2d(device, shape):
    x, w, bias = operands(device, *shape)
    expected = F.conv2d(F.interpolate(x.double(), scale_factor=2), w.double(), bias.double(), 1, 1).round()
    check(tw.conv2d, x, w, bias, 1, 1, upsample=2, expected=expected, order=CHANNELS_LAST)


@pytest.mark.parametrize("shape", [(1, 128, 96, 256, 256), (3, 192, 40, 208, 96), (2, 64, 70, 130, 136)], ids=name_of)
def test_many_tiles(gpu, shape):
    x, w, bias = operands(gpu, *shape)
    residual = laid_out(integers((shape[0], shape[4], 2 * shape[2], 2 * shape[3]), BF16, gpu), "dense", CHANNELS_LAST)
    expected = F.conv2d(F.interpolate(x.double(), scale_factor=2), w.double(), bias.double(), 1, 1).round()
    check(tw.conv2d, x, w, bias, 1, 1, upsample=2, expected=expected, order=CHANNELS_LAST, most=40)
    check(tw.conv2d, x, w, bias, 1, 1, upsample=2, residual=residual, expected=expected + residual, order=CHANNELS_LAST)


@pytest.mark.sanitize
def test_channels_first(device):
    x, w, bias = (operand.contiguous() for operand in operands(device, 2, 24, 5, 37, 40))
    check(tw.conv2d, x, w, bias, 1, 1, upsample=2)
    residual = integers((2, 40, 10, 74), BF16, device)
    check(tw.conv2d, x, w, bias, 1, 1, upsample=2, residual=residual, layout="pitched", most=6)


def test_any_geometry(device):
    def pairs(least, most):
        return st.tuples(st.integers(least, most), st.integers(least, most))

    @settings(max_examples=150)
    @given(
        st.tuples(
            st.integers(1, 2), st.sampled_from([1, 3, 8, 19]), st.sampled_from([1, 8]), st.sampled_from([1, 1, 3])
        ),
        pairs(1, 6),
        pairs(1, 4),
        pairs(1, 4),
        st.tuples(*[st.integers(0, 4)] * 4),
        st.sampled_from([(1, 1), (1, 1), (2, 1), (1, 4), (3, 2)]),
        st.sampled_from(FLOATS),
        st.sampled_from(LAYOUTS),
        st.sampled_from([None, CHANNELS_LAST]),
    )
    def holds(counts, image, taps, stride, padding, dilation, dtype, layout, order):
        images, c, f, groups = counts
        assume(all(dilation[i] * (taps[i] - 1) < 2 * image[i] + sum(padding[2 * i : 2 * i + 2]) for i in (0, 1)))
        x, w, bias = operands(device, images, c * groups, *image, f * groups, taps, groups, dtype)
        arguments = laid_out(x, layout, order), laid_out(w, layout, order), bias, stride, padding, dilation, groups
        check(tw.conv2d, *arguments, upsample=2, layout=layout, order=order, most=2)
        algo = tw.explain(tw.conv2d, *arguments, upsample=2).algo
        assert tw.explain(tw.conv2d, *arguments, upsample=2, algo=algo).algo == algo

    holds()


def test_folded_taps_are_rounded_once(device):
    x, w = normal((1, 1, 6, 6), BF16, device), torch.zeros(1, 1, 3, 3, dtype=BF16, device=device)
    w[0, 0, 1:, 1:] = torch.tensor([[1, 2**-8], [2**-8, 2**-7]])  # Added one by one in bf16, the middle two vanish.
    y = tw.conv2d(x, w, None, 1, 1, upsample=2, out_dtype=F32)
    assert_matches(y[..., ::2, ::2], x.double() * (1 + 2**-6))


def test_an_activation_and_a_residual_in_place(device):
    x, w, bias = operands(device, 2, 16, 4, 5, 24)
    out = laid_out(normal((2, 24, 8, 10), F32, device), "dense", CHANNELS_LAST)
    expected = F.silu(F.conv2d(F.interpolate(x.double(), scale_factor=2), w.double(), bias.double(), 1, 1)) + out
    assert_matches(tw.conv2d(x, w, bias, 1, 1, upsample=2, activation="silu", residual=out, out=out), expected, 2e-5)


def test_the_large_image_is_never_stored(device):
    x, w, _ = operands(device, 1, 64, 128, 128, 16)
    plan = tw.explain(tw.conv2d, x, w, None, 1, 1, upsample=2)
    assert "input" not in plan.staged
    assert plan.workspace_bytes < x.nbytes / 2


def test_empty_images_gradients_and_bad_factors(device):
    x, w, bias = operands(device, 1, 4, 3, 3, 4, dtype=F32)
    assert_matches(tw.conv2d(x[:, :, :0], w, bias, 1, 2, upsample=2), bias[:, None, None].expand(1, 4, 2, 8))
    x = x.clone().requires_grad_()
    ours, theirs = tw.conv2d(x, w, padding=1, upsample=2), F.conv2d(F.interpolate(x, scale_factor=2), w, padding=1)
    assert_matches(torch.autograd.grad(ours.sum(), x)[0], torch.autograd.grad(theirs.sum(), x)[0].round())
    with pytest.raises(ValueError, match="upsample is 3 but must be 1 or 2"):
        tw.conv2d(x, w, upsample=3)
