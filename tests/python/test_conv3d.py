import pytest
import torch
from helpers import (
    BF16,
    F16,
    F32,
    FLOATS,
    LAYOUTS,
    assert_matches,
    check,
    expected_of,
    integers,
    laid_out,
    name_of,
    normal,
)
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn

import tilewright as tw

CHANNELS_LAST = (0, 2, 3, 4, 1)
CAUSAL = (2, 0, 1, 1, 1, 1)
# images, channels, (frames, height, width), filters, filter, stride, padding, dilation, groups
LAYERS = [
    (2, 96, (3, 5, 7), 96, (3, 3, 3), 1, CAUSAL, 1, 1),
    (1, 192, (4, 4, 5), 40, (3, 3, 3), 1, (0, 0, 1, 1, 1, 1), 1, 1),
    (1, 16, (1, 9, 8), 72, (3, 3, 3), 1, CAUSAL, 1, 1),
    (2, 64, (5, 3, 4), 128, (3, 1, 1), (2, 1, 1), 0, 1, 1),
    (2, 32, (3, 6, 7), 3, (1, 3, 3), 1, (0, 0, 1, 1, 1, 1), 1, 1),
    (2, 40, (5, 9, 35), 3, (3, 3, 3), 1, CAUSAL, 1, 1),
    (2, 136, (7, 6, 7), 5, (2, 3, 3), (2, 1, 2), (1, 2, 1, 1, 0, 1), (3, 1, 1), 1),
    (2, 24, (2, 5, 5), 16, (1, 1, 1), 1, 0, 1, 1),
    (3, 3, (4, 28, 14), 48, (2, 14, 14), (2, 14, 14), 0, 1, 1),
    (1, 128, (6, 7, 8), 16, (2, 3, 2), (2, 1, 3), (1, 3, 0, 2, 2, 1), (3, 2, 1), 2),
    (1, 8, (4, 4, 4), 8, (3, 3, 3), 1, 1, 1, 8),
    (1, 8, (2, 2, 2), 8, (2, 2, 2), 7, 17, 16, 1),
]
GPU_LAYERS = [
    (1, 96, (4, 48, 104), 96, (3, 3, 3), 1, CAUSAL, 1, 1),
    (2, 192, (4, 30, 52), 192, (3, 3, 3), 1, (0, 0, 1, 1, 1, 1), 1, 1),
    (1, 96, (4, 120, 208), 3, (3, 3, 3), 1, CAUSAL, 1, 1),
    (1, 384, (1, 30, 52), 384, (3, 3, 3), 1, CAUSAL, 1, 1),
    (3, 64, (9, 31, 33), 136, (3, 3, 3), 2, 1, 1, 1),
]


def operands(layer, dtype, device):
    images, channels, extents, filters, taps, *geometry = layer
    x = laid_out(integers((images, channels, *extents), dtype, device), "dense", CHANNELS_LAST)
    w = laid_out(integers((filters, channels // geometry[-1], *taps), dtype, device), "dense", CHANNELS_LAST)
    return x, w, integers((filters,), dtype, device), *geometry


@pytest.mark.parametrize("dtype", [pytest.param(BF16, marks=pytest.mark.sanitize), F16, F32], ids=name_of)
@pytest.mark.parametrize("layer", LAYERS, ids=name_of)
def test_integers_are_exact(device, layer, dtype):
    options = {"precision": "fast"}  # TF32 holds these integers.
    check(tw.conv3d, *operands(layer, dtype, device), order=CHANNELS_LAST, options=options)


@pytest.mark.parametrize("layer", GPU_LAYERS, ids=name_of)
def test_many_tiles(gpu, layer):
    arguments = operands(layer, BF16, gpu)
    check(tw.conv3d, *arguments, expected=expected_of(tw.conv3d, *arguments).round(), order=CHANNELS_LAST, most=40)


def test_epilogue(device):
    arguments = operands(LAYERS[0], BF16, device)
    residual = laid_out(normal((2, 96, 3, 5, 7), BF16, device), "dense", CHANNELS_LAST)
    check(tw.conv3d, *arguments, activation="silu", residual=residual, order=CHANNELS_LAST, slack=2e-5)


@pytest.mark.parametrize("order", [None, CHANNELS_LAST, (0, 2, 1, 3, 4), (2, 0, 3, 4, 1)], ids=name_of)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("layer", [LAYERS[i] for i in (2, 4, 5)], ids=name_of)
def test_layouts(device, layer, layout, order):
    x, w, *rest = operands(layer, BF16, device)
    check(tw.conv3d, laid_out(x, layout, order), w, *rest, order=CHANNELS_LAST, most=3)
    check(tw.conv3d, x, laid_out(w, layout, order), *rest, layout=layout, order=order, most=3)


def test_any_geometry(device):
    def triples(least, most):
        return st.tuples(*[st.integers(least, most)] * 3)

    @given(
        st.tuples(
            st.integers(1, 3), st.sampled_from([1, 3, 8, 24, 64]), st.sampled_from([1, 8, 20]), st.integers(1, 2)
        ),
        triples(1, 7),
        triples(1, 3),
        triples(1, 3),
        st.tuples(*[st.integers(0, 3)] * 6),
        triples(1, 2),
        st.sampled_from(FLOATS),
    )
    def holds(counts, extents, taps, stride, padding, dilation, dtype):
        images, c, f, groups = counts
        assume(all(dilation[i] * (taps[i] - 1) < extents[i] + sum(padding[2 * i : 2 * i + 2]) for i in range(3)))
        layer = (images, c * groups, extents, f * groups, taps, stride, padding, dilation, groups)
        check(tw.conv3d, *operands(layer, dtype, device), order=CHANNELS_LAST, most=6)

    holds()


def test_the_result_keeps_the_memory_format_and_may_be_empty(device):
    x, w, bias, *_ = operands(LAYERS[1], BF16, device)
    assert tw.conv3d(x, w).is_contiguous(memory_format=torch.channels_last_3d)
    assert tw.conv3d(x.contiguous(), w.contiguous()).is_contiguous()
    assert tw.explain(tw.conv3d, x, w).staged == []
    assert tw.conv3d(x[:0], w).shape == (0, 40, 2, 2, 3)
    assert_matches(tw.conv3d(x[:, :, :0], w, bias, padding=(2, 0, 0)), bias[:, None, None, None].expand(1, 40, 2, 2, 3))


@pytest.mark.large
def test_a_video_past_four_gigabytes(gpu):
    frame, w = integers((1, 1, 512, 512, 64), BF16, gpu), integers((64, 3, 3, 3, 64), BF16, gpu).movedim(-1, 1)
    x = frame.repeat(1, 132, 1, 1, 1).movedim(-1, 1)
    x[:, :, -1] *= -1
    y = tw.conv3d(x, w, padding=(0, 1, 1))
    assert y.nbytes > 2**32
    assert_matches(y[:, :, -2:, -9:], expected_of(tw.conv3d, x[:, :, -4:, -10:], w, padding=(0, 0, 0, 1, 1, 1)).round())


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("the filter's depth with dilation is 5, larger than the padded image's, 4", {"dilation": (2, 1, 1)}),
        ("groups is 4, which does not divide x's 6 channels", {"groups": 4}),
        (r"padding is \(1, 1\) but must be an integer, a triple, \(front, back", {"padding": (1, 1)}),
        (r"stride is \(1, 1\) but must be an integer or a triple", {"stride": (1, 1)}),
    ],
)
def test_bad_arguments_are_named(message, options):
    with pytest.raises(ValueError, match=message):
        tw.conv3d(torch.ones(1, 6, 4, 5, 5), torch.ones(4, 6, 3, 3, 3), **options)


@torch.no_grad()
def test_swapped_layers(capsys):
    stock = nn.Sequential(nn.Conv3d(4, 8, 3, padding=1, padding_mode="replicate"), nn.Conv3d(8, 8, 3, groups=8))
    x = torch.randn(2, 4, 3, 5, 6)
    expected = stock(x)
    torch.testing.assert_close(tw.accelerate(stock)(x), expected)
    assert [type(layer) is nn.Conv3d for layer in stock] == [False, True]
    assert "1 left (no tuned route for conv3d in groups): 1" in capsys.readouterr().err
