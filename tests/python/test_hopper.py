"""Every width of every Hopper tile, since `explain` lists only those that suit a shape."""

import itertools
import re

import pytest
import torch
from helpers import (
    BF16,
    F16,
    F32,
    FORMATS,
    FP8,
    GATED,
    I8,
    check,
    expected_of,
    indices,
    integers,
    name_of,
    normal,
    powers_of_two,
)

import tilewright as tw
from tilewright import reference
from tilewright.ops._formats import stacked_samples

M, N, K = 530, 608, 272


def widths_beside(rows, listed, step):
    """A kernel wider than 64 serves every multiple of `step` in its band of 64. Tiles of 256 rows end at 160."""
    if listed <= 64:
        return [listed]
    band = (listed - 1) // 64 * 64
    return range(band + step, min(band + 64, 160 if rows == 256 else 256) + 1, step)


def every_width(op, *args, **kwargs):
    """The widths that docs/hopper.md promises. Running one that the planner refuses fails the test."""
    listed = (re.fullmatch(r"hopper:(\d+)x(\d+)([-a-z]*)", name) for name in tw.explain(op, *args, **kwargs).algos)
    tiles = {match.groups() for match in listed if match}
    if not tiles:
        built = any("hopper" in routes for _, routes, _ in tw._native.backends())
        assert not built or torch.cuda.get_device_capability() != (9, 0), "a Hopper GPU lists no tile"
        pytest.skip("no Hopper GPU")
    names = set()
    for rows, width, traits in tiles:
        by_sixteen = args[0].dtype == I8 or (kwargs.get("activation") in GATED and "swapped" not in traits)
        widths = widths_beside(int(rows), int(width), 16 if by_sixteen else 8)
        names |= {f"hopper:{rows}x{each}{traits}" for each in widths}

    def accepts(algo):
        try:
            return tw.explain(op, *args, **kwargs, algo=algo)
        except ValueError:
            if algo.endswith((",q=2", ",blocks=2")) and not re.search(",p=|:48x", algo):  # All others take these.
                raise
            return False

    settings = itertools.cycle([",p=2", ",q=2", ",k=2", ",blocks=2", ",splits=2", ",p=4", ",p=4,q=2"])
    with_settings = list(filter(accepts, map(str.__add__, sorted(names), settings)))
    assert len(with_settings) > len(names) / 2
    return sorted(names) + with_settings


@pytest.mark.sanitize
@pytest.mark.parametrize(("dtype", "layout"), [(BF16, "pitched"), (F16, "odd")], ids=name_of)
def test_plain_products(gpu, dtype, layout):
    args = integers((M, K), dtype, gpu), integers((N, K), dtype, gpu), integers((N,), dtype, gpu)
    check(tw.linear, *args, layout=layout, algos=every_width(tw.linear, *args))


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [BF16, F16], ids=name_of)
@pytest.mark.parametrize(("m", "n"), [(1, 8), (9, 72), (41, 200)])
def test_narrow_tiles_store_nothing_past_an_edge(gpu, m, n, dtype):
    a, b = integers((3, m, K), dtype, gpu), integers((3, n, K), dtype, gpu).mT
    narrow = [name for name in tw.explain(tw.matmul, a, b).algos if re.match(r"hopper:64x(16|32)-", name)]
    if not narrow:
        pytest.skip("no Hopper GPU")
    check(tw.matmul, a, b, layout="pitched", algos=narrow)


@pytest.mark.sanitize
@pytest.mark.parametrize("m", [1, 23])
def test_idle_warps_change_no_result(gpu, m):
    args = integers((m, K), BF16, gpu), integers((N, K), BF16, gpu)
    narrow = [name for name in tw.explain(tw.linear, *args).algos if re.match(r"hopper:(48|64)x(16|32)-", name)]
    if not narrow:
        pytest.skip("no Hopper GPU")
    check(tw.linear, *args, algos=[f"{name},idle_warps=1" for name in narrow])


@pytest.mark.parametrize("dtype", [BF16, F32], ids=name_of)
def test_batches_with_a_residual(gpu, dtype):
    a, b = integers((2, M, K), BF16, gpu), integers((2, N, K), BF16, gpu).mT
    check(tw.matmul, a, b, dtype=dtype, algos=every_width(tw.matmul, a, b))
    x, w, residual = a[0], b[0].T, integers((M, N), BF16, gpu)
    check(tw.linear, x, w, residual=residual, dtype=dtype, algos=every_width(tw.linear, x, w))


@pytest.mark.parametrize("activation", GATED)
def test_gated_activations(gpu, activation):
    x, w, bias = normal((M, K), BF16, gpu), normal((N, K), BF16, gpu, K**-0.5), normal((N,), BF16, gpu)
    algos = every_width(tw.linear, x, w, activation=activation)
    check(tw.linear, x, w, bias, activation=activation, slack=2e-5, algos=algos)


def test_int8(gpu):
    args = integers((M, K), I8, gpu), integers((N, K), I8, gpu), powers_of_two((M,), gpu), powers_of_two((N,), gpu)
    check(tw.scaled_linear, *args, algos=every_width(tw.scaled_linear, *args))


@pytest.mark.parametrize("channels", [24, 64, pytest.param(96, marks=pytest.mark.sanitize)])
def test_convolutions(gpu, channels):
    """A tap of 24 or 96 channels ends in half a k-tile."""
    x, w = (
        integers(shape, BF16, gpu).contiguous(memory_format=torch.channels_last)
        for shape in [(2, channels, 17, 17), (280, channels, 3, 3)]
    )
    args = x, w, None, 1, 1
    expected = expected_of(tw.conv2d, *args).round()
    check(tw.conv2d, *args, expected=expected, order=(0, 2, 3, 1), algos=every_width(tw.conv2d, *args))


# Some groups are empty, some end within a warp's rows, and one has more tiles than a raster group.
GROUPS = [3, 0, 130, 2400, 64, 0, 191, 33]


@pytest.mark.sanitize
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("weights", [BF16, F16, *FORMATS, "rounded", "rounded blocks"], ids=name_of)
def test_every_grouped_tile(gpu, weights, gated):
    """x holds only what E4M3 does, whatever a row or a block of it is scaled by."""
    rows, n, k = sum(GROUPS) + 9, 384, 288
    dtype = weights if weights in (BF16, F16) else BF16
    x = (torch.randint(-1, 2, (rows, k), device=gpu) / 8).to(dtype)
    offsets = indices(list(itertools.accumulate(GROUPS, initial=4)), gpu)
    bias, activation = integers((len(GROUPS), n), F32, gpu), "swiglu" if gated else None
    options = {"quantize_input": "fp8"} if "rounded" in str(weights) else {}
    stack = dense = integers((len(GROUPS), n, k), dtype, gpu)
    if isinstance(weights, str):
        format = "fp8" if options else weights
        with torch.device(gpu):
            samples = list(stacked_samples(format, len(GROUPS), n, k).values())
        blocks = {"data": dense.to(FP8), "scale": powers_of_two((len(GROUPS), 3, 3), gpu)}
        tensors = blocks if weights == "rounded blocks" else samples[0]
        dense = reference.dequantize(format=format, **tensors)
        stack = tw.pack_weight(format=format, gated=gated, **tensors)
    listed = tw.explain(tw.grouped_linear, x, stack, offsets, bias, activation=activation, **options).algos
    algos = [name + setting for name in listed if name.startswith("hopper:") for setting in ("", ",ctas=3,band=2")]
    if not algos:
        pytest.skip("no Hopper GPU")
    expected = expected_of(tw.grouped_linear, x, dense, offsets, bias, activation=activation)
    checks = {"expected": expected, "slack": 1e-3 if options else 2e-5 * gated, "algos": algos, "options": options}
    check(tw.grouped_linear, x, stack, offsets, bias, activation=activation, **checks)
