import pytest
import torch
import torch.nn.functional as F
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

import tilewright as tw

CHANNELS_LAST = (0, 2, 3, 1)
# images, channels, height, width, filters, filter size, stride, padding, dilation, groups
LAYERS = [
    (2, 64, 9, 11, 72, 3, 1, 1, 1, 1),
    (2, 32, 13, 12, 40, 3, 2, 1, 1, 1),
    (2, 3, 23, 20, 64, 7, 2, 3, 1, 1),
    (1, 4, 12, 17, 24, 3, 1, 1, 1, 1),
    (1, 16, 10, 10, 136, 3, 1, 1, 1, 1),
    (1, 64, 12, 19, 3, 3, 1, 1, 1, 1),
    (3, 40, 7, 7, 24, 1, 1, 0, 1, 1),
    (2, 24, 8, 9, 16, 1, 2, 0, 1, 1),
    (1, 8, 15, 15, 8, 3, 1, 4, 4, 1),
    (2, 16, 9, 10, 16, 3, 1, 1, 1, 16),
    (1, 6, 11, 11, 12, 5, 2, 2, 1, 6),
    (2, 32, 6, 6, 48, 3, 1, 1, 1, 2),
    (1, 3, 32, 32, 48, 16, 16, 0, 1, 1),
    (2, 24, 5, 6, 24, 1, 1, 0, 1, 24),
    (2, 24, 9, 10, 24, 3, 1, 1, 1, 6),
    (1, 16, 19, 7, 16, 5, 2, 3, 2, 4),
    (2, 5, 19, 6, 5, 7, 1, 3, 1, 5),
    (2, 7, 21, 6, 14, 3, 2, 1, 1, 7),
    (1, 3, 17, 5, 3, 5, 1, 2, 1, 3),
    (2, 5, 37, 9, 5, 7, 2, 3, 1, 5),
    (2, 32, 9, 10, 32, 1, 1, 0, 1, 8),
]
GPU_LAYERS = [
    (1, 128, 96, 160, 128, 3, 1, 1, 1, 1),
    (1, 16, 128, 128, 512, 3, 1, 1, 1, 1),
    (1, 128, 200, 300, 3, 3, 1, 1, 1, 1),
    (8, 3, 224, 224, 64, 7, 2, 3, 1, 1),
    (16, 64, 56, 56, 64, 3, 1, 1, 1, 1),
    (9, 128, 56, 56, 128, 3, 2, 1, 1, 1),
    (33, 256, 14, 14, 256, 3, 1, 1, 1, 1),
    (1, 512, 7, 7, 512, 3, 1, 1, 1, 1),
    (4, 96, 56, 56, 96, 7, 1, 3, 1, 96),
    (1, 64, 300, 20, 64, 3, 9, 140, 70, 1),
    (8, 128, 28, 28, 128, 3, 1, 1, 1, 32),
]


def operands(layer, dtype, device):
    images, channels, height, width, filters, size, stride, padding, dilation, groups = layer
    x = laid_out(integers((images, channels, height, width), dtype, device), "dense", CHANNELS_LAST)
    w = laid_out(integers((filters, channels // groups, size, size), dtype, device), "dense", CHANNELS_LAST)
    return x, w, integers((filters,), dtype, device), stride, padding, dilation, groups


@pytest.mark.parametrize("dtype", [pytest.param(BF16, marks=pytest.mark.sanitize), F16, F32], ids=name_of)
@pytest.mark.parametrize("layer", LAYERS, ids=name_of)
def test_integers_are_exact(device, layer, dtype):
    most = None if layer in LAYERS[:3] else 12
    check(tw.conv2d, *operands(layer, dtype, device), order=CHANNELS_LAST, most=most)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    "layer", [*LAYERS, (2, 64, 20, 35, 64, 3, 1, 1, 1, 8), (1, 7, 9, 9, 70, 5, 1, 2, 1, 1)], ids=name_of
)
def test_integers_are_exact_in_tf32(gpu, layer):
    check(tw.conv2d, *operands(layer, F32, gpu), order=CHANNELS_LAST, options={"precision": "fast"})


@pytest.mark.sanitize
@pytest.mark.parametrize("order", [None, CHANNELS_LAST], ids=["channels_first", "channels_last"])
@pytest.mark.parametrize(("dtype", "channels"), [(BF16, 29), (F16, 72), (F32, 42)], ids=name_of)
@pytest.mark.parametrize(("stride", "padding"), [(1, 3), (2, (0, 1, 0, 4)), (3, (1, 0, 5, 0)), (1, 0)], ids=name_of)
def test_a_row_of_taps_can_count_as_channels(gpu, dtype, channels, stride, padding, order):
    x = laid_out(integers((3, channels, 13, 22), dtype, gpu), "dense", order)
    w, bias = laid_out(integers((24, channels, 3, 5), dtype, gpu), "dense", order), integers((24,), dtype, gpu)
    check(tw.conv2d, x, w, bias, stride, padding, order=order, most=0, options={"precision": "fast"})


@pytest.mark.parametrize("dtype", [BF16, F16], ids=name_of)
@pytest.mark.parametrize("layer", GPU_LAYERS, ids=name_of)
def test_many_tiles(gpu, layer, dtype):
    arguments = operands(layer, dtype, gpu)
    check(tw.conv2d, *arguments, expected=expected_of(tw.conv2d, *arguments).round(), order=CHANNELS_LAST)


@pytest.mark.parametrize("activation", ["relu", "silu"])
@pytest.mark.parametrize("layer", [LAYERS[i] for i in (0, 2, 5, 6, 9, 11)], ids=name_of)
def test_epilogue(device, layer, activation):
    arguments = operands(layer, BF16, device)
    residual = laid_out(normal(expected_of(tw.conv2d, *arguments).shape, BF16, device), "dense", CHANNELS_LAST)
    for dtype in (BF16, F32):
        check(
            tw.conv2d,
            *arguments,
            activation=activation,
            residual=residual,
            order=CHANNELS_LAST,
            slack=2e-5,
            dtype=dtype,
        )


@pytest.mark.parametrize("order", [None, CHANNELS_LAST], ids=["channels_first", "channels_last"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("layer", [LAYERS[i] for i in (1, 2, 6, 9)], ids=name_of)
def test_layouts(device, layer, layout, order):
    x, w, *rest = operands(layer, BF16, device)
    check(tw.conv2d, laid_out(x, layout, order), w, *rest, order=CHANNELS_LAST)
    check(tw.conv2d, x, laid_out(w, layout, order), *rest, layout=layout, order=order)


@pytest.mark.parametrize("channels", [[1, 2, 3, 5], [8, 16, 24, 64]], ids=["thin", "aligned"])
def test_any_geometry(device, channels):
    def pairs(least, most):
        return st.tuples(st.integers(least, most), st.integers(least, most))

    @given(
        st.tuples(
            st.integers(1, 3), st.sampled_from(channels), st.sampled_from([1, 3, 8, 20]), st.sampled_from([1, 1, 3])
        ),
        pairs(1, 12),
        pairs(1, 4),
        pairs(1, 3),
        st.tuples(*[st.integers(0, 3)] * 4),
        pairs(1, 2),
        st.sampled_from(FLOATS),
        st.fixed_dictionaries({"precision": st.sampled_from(["full", "fast"])}),
    )
    def holds(counts, image, size, stride, padding, dilation, dtype, options):
        images, c, f, groups = counts
        assume(all(dilation[i] * (size[i] - 1) < image[i] + sum(padding[2 * i : 2 * i + 2]) for i in (0, 1)))
        x = laid_out(integers((images, c * groups, *image), dtype, device), "dense", CHANNELS_LAST)
        w = laid_out(integers((f * groups, c, *size), dtype, device), "dense", CHANNELS_LAST)
        check(tw.conv2d, x, w, None, stride, padding, dilation, groups, order=CHANNELS_LAST, options=options)

    holds()


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("padding", ["same", "valid", 2, (1, 2), [1]])
def test_arguments_mean_what_they_do_in_pytorch(device, padding):
    x, w = integers((2, 4, 9, 8), F32, device), integers((6, 2, 4, 2), F32, device)
    for image in (x, x[0]):
        expected = F.conv2d(image.double(), w.double(), None, 1, padding, (1, 3), 2)
        assert_matches(tw.conv2d(image, w, None, 1, padding, (1, 3), 2), expected)


def test_the_result_keeps_the_memory_format(device):
    x, w = integers((2, 8, 6, 6), BF16, device), integers((8, 8, 3, 3), BF16, device)
    assert tw.conv2d(x, w).is_contiguous()
    assert tw.conv2d(x.to(memory_format=torch.channels_last), w).is_contiguous(memory_format=torch.channels_last)


def test_empty_work(device):
    x, w, bias, *_ = operands(LAYERS[0], BF16, device)
    assert tw.conv2d(x[:0], w, bias).shape == (0, 72, 7, 9)
    assert tw.conv2d(x, w[:0]).shape == (2, 0, 7, 9)
    assert_matches(tw.conv2d(x[:, :0], w[:, :0], bias), bias[:, None, None].expand(2, 72, 7, 9))
    assert_matches(tw.conv2d(x[:, :, :0], w, bias, padding=2), bias[:, None, None].expand(2, 72, 2, 13))


@pytest.mark.parametrize("layer", [LAYERS[i] for i in (0, 2, 3, 5, 9)], ids=name_of)
def test_a_nan_reaches_only_the_outputs_that_read_it(device, layer):
    x, w, *rest = operands(layer, BF16, device)
    expected, marker = expected_of(tw.conv2d, x, w, *rest), torch.zeros_like(x)
    x[0, 0, 4, 5], marker[0, 0, 4, 5] = torch.nan, 1
    expected[expected_of(tw.conv2d, marker, torch.ones_like(w), None, *rest[1:]) > 0.5] = torch.nan
    check(tw.conv2d, x, w, *rest, expected=expected, order=CHANNELS_LAST)


def test_scratch_does_not_grow_with_the_filter(device):
    x, w = integers((4, 16, 128, 128), BF16, device), integers((16, 16, 9, 9), BF16, device)
    assert tw.explain(tw.conv2d, x, w, padding=4).workspace_bytes <= 2.1 * x.nbytes + w.nbytes


def test_a_channels_first_depthwise_layer_stages_no_more_than_its_tensors(device):
    x, w = integers((2, 32, 9, 10), BF16, device), integers((32, 1, 3, 3), BF16, device)
    residual = integers(x.shape, BF16, device)
    assert tw.explain(tw.conv2d, x, w, None, 1, 1, 1, 32, residual=residual).workspace_bytes < 2.2 * x.nbytes
    check(tw.conv2d, x, w, None, 1, 1, 1, 32, residual=residual)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [BF16, F32], ids=name_of)
@pytest.mark.parametrize(("images", "filters"), [(3, 3), (1, 40), (2, 72)])
def test_channels_first_images_are_a_batch_of_matrices(device, dtype, images, filters):
    x, w = integers((images, 40, 24, 24), dtype, device), integers((filters, 40, 1, 1), dtype, device)
    bias, residual = integers((filters,), F32, device), integers((images, filters, 24, 24), dtype, device)
    algos = [algo for algo in tw.explain(tw.conv2d, x, w).algos if algo == "pointwise"]
    for layout in ("dense", "odd"):
        check(tw.conv2d, x, w, bias, layout=layout, algos=algos)
        check(tw.conv2d, x, w, bias, layout=layout, algos=algos, options={"precision": "fast"})
        check(tw.conv2d, x, w, activation="relu", residual=residual, layout=layout, algos=algos)
        check(tw.conv2d, x, w, bias, activation="relu", residual=residual, layout=layout, algos=algos)


@pytest.mark.parametrize(("layout", "order"), [("pitched", None), ("odd", None), ("dense", CHANNELS_LAST)])
def test_a_channels_first_product_takes_a_residual_in_any_layout(device, layout, order):
    x, w = integers((2, 40, 32, 18), F32, device), integers((48, 40, 1, 1), F32, device)
    check(tw.conv2d, x, w, residual=laid_out(integers((2, 48, 32, 18), F32, device), layout, order))
