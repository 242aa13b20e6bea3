"""A convolution and its group norm in one call."""

import pytest
import torch
import torch.nn.functional as F
from helpers import BF16, F16, F32, check, integers, name_of, normal

import tilewright as tw

CHANNELS_LAST = (0, 2, 3, 1)

# These are images, channels, height, width, filters and the norm's groups.
LAYERS = [(1, 16, 5, 7, 8, 2), (3, 8, 21, 19, 136, 17), (2, 16, 24, 16, 128, 32), (1, 8, 90, 113, 264, 2)]


def operands(layer, dtype, device):
    """Every type holds the convolution's results exactly."""
    images, channels, height, width, filters, _ = layer
    x, w = (
        integers(shape, dtype, device, 1) for shape in [(images, channels, height, width), (filters, channels, 3, 3)]
    )
    return x.contiguous(memory_format=torch.channels_last), w, integers((filters,), dtype, device, 20), 1, 1


@pytest.mark.parametrize("dtype", [pytest.param(BF16, marks=pytest.mark.sanitize), F16, F32], ids=name_of)
@pytest.mark.parametrize("layer", LAYERS, ids=name_of)
def test_it_means_what_pytorchs_two_calls_do(device, layer, dtype):
    x, w, bias, *geometry = operands(layer, dtype, device)
    scale, shift = (normal(bias.shape, dtype, device) for _ in "ab")
    y = F.conv2d(x.double(), w.double(), bias.double(), *geometry)
    expected = F.silu(F.group_norm(y, layer[-1], scale.double(), shift.double(), 1e-3))
    norm = {"norm_groups": layer[-1], "norm_weight": scale, "norm_bias": shift, "eps": 1e-3, "activation": "silu"}
    check(tw.conv2d_group_norm, x, w, bias, *geometry, expected=expected, slack=2e-5, order=CHANNELS_LAST, **norm)


def test_hoppers_moments_do_not_cancel_and_repeat(gpu):
    x, w, bias, *geometry = operands(LAYERS[-1], F16, gpu)
    arguments = x, w, bias + 1500, *geometry
    if "moments" not in tw.explain(tw.conv2d_group_norm, *arguments, norm_groups=2).algos:
        assert torch.cuda.get_device_capability() != (9, 0)
        pytest.skip("no Hopper GPU")
    check(tw.conv2d_group_norm, *arguments, norm_groups=2, slack=2e-5, order=CHANNELS_LAST, algos=["moments"])
    first, second = (tw.conv2d_group_norm(*arguments, norm_groups=2, algo="moments") for _ in "ab")
    assert torch.equal(first, second)


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("norm_groups is 3, which does not divide the convolution's 8 channels", {"norm_groups": 3}),
        (r"norm_weight has shape \(16,?\)", {"norm_groups": 2, "norm_weight": torch.ones(16)}),
        ("algo 'moments' cannot run this call", {"norm_groups": 8, "algo": "moments"}),
    ],
)
def test_bad_arguments_are_named(message, options):
    with pytest.raises(ValueError, match=message):
        tw.conv2d_group_norm(*operands(LAYERS[0], F32, "cpu"), **options)
