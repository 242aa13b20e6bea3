import pytest
import torch
import torch.nn.functional as F
from helpers import BF16, F32, FLOATS, LAYOUTS, UNGATED, assert_matches, check, laid_out, name_of, normal, sized
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import tilewright as tw

SLACK = 2e-6
# These are a shape and its groups.
CASES = [
    ((2, 64, 9, 11), 32),
    ((1, 320, 8, 8), 32),
    ((3, 24, 40), 1),
    ((1, 16, 3, 8, 5), 16),
    ((2, 6, 5, 7), 2),
    ((1, 8, 190, 120), 2),
    ((2, 1048, 3), 4),
    ((5, 16), 2),
]


def order_of(shape, channels_last):
    return (0, *range(2, len(shape)), 1) if channels_last else tuple(range(len(shape)))


def check_against_pytorch(x, groups, weight=None, bias=None, eps=1e-5, slack=SLACK, **options):
    wide = [None if each is None else each.double() for each in (weight, bias)]
    expected = torch.group_norm(x.double().contiguous(), groups, *wide, eps)
    check(tw.group_norm, x, groups, weight, bias, eps, expected=expected, slack=slack, **options)


@pytest.mark.parametrize("channels_last", [True, False])
@pytest.mark.parametrize("dtype", [pytest.param(BF16, marks=pytest.mark.sanitize), *FLOATS[1:]], ids=name_of)
@pytest.mark.parametrize(("shape", "groups"), CASES, ids=name_of)
def test_it_means_what_pytorchs_does(device, shape, groups, dtype, channels_last):
    order = order_of(shape, channels_last)
    x = laid_out(normal(shape, dtype, device) + 3, "dense", order)
    check_against_pytorch(x, groups, normal(shape[1:2], dtype, device), normal(shape[1:2], F32, device), order=order)


@pytest.mark.parametrize("channels_last", [True, False])
def test_runs_that_shared_memory_cannot_hold_in_a_graph(gpu, channels_last):
    order = order_of("bchw", channels_last)
    x = laid_out(normal((2, 320, 200, 200), BF16, gpu), "dense", order)
    check_against_pytorch(x, 32, order=order)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = tw.group_norm(tw.group_norm(x, 32, activation="relu"), 32)
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert torch.equal(y, tw.group_norm(tw.group_norm(x, 32, activation="relu"), 32))


def test_any_shape_and_layout(device):
    @given(
        st.lists(st.integers(1, 9), min_size=2, max_size=4),
        st.sampled_from([1, 2, 3, 8, 12]),
        st.sampled_from([1, 2, 8]),
        st.tuples(*[st.sampled_from(LAYOUTS)] * 2),
        st.sampled_from(FLOATS),
        st.data(),
    )
    def holds(extents, per_group, groups, layouts, dtype, data):
        shape = (extents[0], per_group * groups, *extents[1:])
        orders = [data.draw(st.permutations(range(len(shape)))) for _ in layouts]
        x = laid_out(normal(shape, dtype, device), layouts[0], orders[0])
        check_against_pytorch(x, groups, normal(shape[1:2], dtype, device), eps=0.1, layout=layouts[1], order=orders[1])

    holds()


@pytest.mark.parametrize("activation", UNGATED)
def test_activations(device, activation):
    x = laid_out(normal((2, 32, 5, 5), F32, device), "dense", (0, 2, 3, 1))
    check(tw.group_norm, x, 4, None, normal((32,), F32, device), activation=activation, order=(0, 2, 3, 1), slack=2e-5)


@pytest.mark.parametrize("channels_last", [True, False])
def test_the_variance_does_not_cancel(device, channels_last):
    order = order_of("bchw", channels_last)
    signs = torch.tensor([-1.0, 1.0], device=device).repeat(64).view(1, 2, 8, 8)
    x = laid_out(1000.125 + signs / 8, "dense", order)
    check(tw.group_norm, x, 1, expected=0.99968015 * signs.double(), slack=SLACK, order=order)

    x = laid_out(1e4 + normal((1, 8, 150, 160), F32, device, 0.01), "dense", order)
    check_against_pytorch(x, 2, eps=0.0, order=order)
    x[0, 0, 0, 0] = 1e4 + 10  # Every sum's first term matters most, and this one is an outlier.
    check_against_pytorch(x, 2, eps=0.0, slack=1e-4, order=order)


def test_a_nan_or_an_infinity_spoils_only_its_group(device):
    x = laid_out(normal((2, 32, 9, 9), BF16, device), "dense", (0, 2, 3, 1))
    x[0, 3, 0, 0], x[1, 30, 8, 8] = torch.inf, torch.nan
    for algo in tw.explain(tw.group_norm, x, 8).algos:
        spoilt = tw.group_norm(x, 8, algo=algo).isnan().reshape(2, 8, -1)
        assert spoilt.any(-1).nonzero().tolist() == spoilt.all(-1).nonzero().tolist() == [[0, 0], [1, 7]]


def test_the_result_keeps_the_order_and_may_be_x(device):
    x = normal((2, 6, 7, 16), BF16, device).permute(0, 3, 1, 2)
    y = tw.group_norm(x, 4)
    assert y.stride() == x.stride()
    assert tw.explain(tw.group_norm, x, 4).staged == []
    assert torch.equal(tw.group_norm(x, 4, out=x), y)
    assert tw.group_norm(x[:0], 4).shape == (0, 16, 6, 7)
    assert tw.group_norm(x[:, :, :0], 4).shape == (2, 16, 0, 7)


def test_scratch_is_a_small_share_of_a_large_image(device):
    x = torch.empty(1, *sized(device, (1024, 1024), (256, 256)), 128, dtype=BF16, device=device).permute(0, 3, 1, 2)
    assert tw.explain(tw.group_norm, x, 32).workspace_bytes < 0.08 * x.nbytes


@pytest.mark.large
def test_an_image_past_four_gigabytes(gpu):
    tile = normal((1, 64, 64, 128), BF16, gpu)
    y = tw.group_norm(tile.repeat(1, 66, 64, 1).permute(0, 3, 1, 2), 32)
    assert y.nbytes > 2**32
    for corner in (y[..., :64, :64], y[..., -64:, -64:]):
        assert_matches(corner, F.group_norm(tile.permute(0, 3, 1, 2).double(), 32), SLACK)


@pytest.mark.parametrize(
    ("message", "arguments", "options"),
    [
        ("groups is 4, which does not divide x's 6 channels", (4,), {}),
        ("groups is 0", (0,), {}),
        (r"weight has shape \(2\) but must be \(6\)", (2, torch.ones(2)), {}),
        (r"bias has shape \(6, 1\)", (2, None, torch.ones(6, 1)), {}),
        ("eps must be finite", (2, None, None, torch.nan), {}),
        ("swiglu", (2,), {"activation": "swiglu"}),
    ],
)
def test_bad_arguments_are_named(message, arguments, options):
    with pytest.raises(ValueError, match=message):
        tw.group_norm(torch.ones(1, 6, 3), *arguments, **options)


@torch.no_grad()
def test_a_swapped_layer_gives_a_result_that_can_be_viewed_as_before(device):
    stock = nn.GroupNorm(2, 8, affine=False)
    layer = tw.accelerate(nn.GroupNorm(2, 8, affine=False), verbose=False)
    assert type(layer) is not nn.GroupNorm
    x = normal((2, 5, 8), F32, device).transpose(1, 2)
    assert layer(x).stride() == stock(x).stride()
    assert_matches(layer(x), stock(x.double()), SLACK)
