"""`conv3d`: a convolution over frames, on the same kernels as `conv2d`."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from tilewright import _native
from tilewright._bench.cases import Case, Suite
from tilewright._frameworks import DType, Tensor, dtype_name
from tilewright._lazy import torch
from tilewright.ops._conv import Integers, channels_last, exactly, geometry_of, operator, reference
from tilewright.ops._definition import Check, Op, torch_must_see
from tilewright.ops._gemm import ACTIVATION_SLACK, option_checks
from tilewright.ops._inputs import FLOATS, integers, normal

_OPERATOR = operator("conv3d")


def conv3d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Integers = 1,
    padding: Integers | str = 0,
    dilation: Integers = 1,
    groups: int = 1,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: DType = None,
    algo: str | None = None,
    precision: str = "full",
    batch_invariant: bool = False,
) -> Tensor:
    """PyTorch's conv3d of x (B, C, D, H, W) and weight (F, C / groups, T, R, S), with `linear`'s epilogue.

    Channels-last strides are the fast path. `padding` may also be (front, back, top, bottom, left, right).
    """
    geometry = geometry_of(3, weight, stride, padding, dilation, groups)
    options = (dtype_name(out_dtype), algo, precision, batch_invariant)
    run = _OPERATOR if torch_must_see(x, weight, bias, residual) else _native.conv3d
    return run(x, weight, geometry, bias, activation, residual, out, options)


def _checks() -> Iterator[Check]:
    for dtype in reversed(FLOATS):
        new = partial(channels_last, partial(integers, dtype))
        layer = {"x": new(2, 96, 3, 5, 7), "weight": new(40, 96, 3, 3, 3), "padding": (2, 0, 1, 1, 1, 1)}
        yield Check(f"{dtype} causal", layer | {"bias": integers(dtype, 40), "residual": new(2, 40, 3, 5, 7)})
    yield Check("strided", layer | {"stride": (2, 1, 3), "padding": (1, 2, 0, 1, 2, 1), "dilation": (2, 1, 2)})
    yield Check("silu", layer | {"x": layer["x"] / 8, "bias": torch.randn(40), "activation": "silu"}, ACTIVATION_SLACK)
    channels_first = {"x": integers(dtype, 2, 6, 4, 7, 6), "weight": integers(dtype, 24, 3, 2, 2, 3), "groups": 2}
    yield from option_checks("channels-first", channels_first, 2, 24, 3, 6, 4)


def _case(channels: int, frames: int, height: int, width: int, filters: int) -> Case:
    """x begins with two frames of history, as in a causal video decoder."""
    x, bias = channels_last(normal, 1, channels, frames + 2, height, width), normal(filters)
    w = channels_last(partial(normal, scale=(27 * channels) ** -0.5), filters, channels, 3, 3, 3)
    pixels, padding = frames * height * width, (0, 1, 1)

    def expected() -> Tensor:
        """PyTorch stores each patch of an image, and those of all the frames would not fit."""
        frame_by_frame = sum(exactly(x[0, :, t : t + frames].transpose(0, 1), w[:, :, t], None, 1, 1) for t in range(3))
        return (frame_by_frame + bias[:, None, None]).transpose(0, 1)[None]

    return Case(
        2 * pixels * w.numel(),
        x.nbytes + w.nbytes + 2 * pixels * filters,
        expected,
        lambda: conv3d(x, w, bias, 1, padding),
        {"cudnn" if x.is_cuda else "torch": lambda: torch.conv3d(x, w, bias, 1, padding)},
    )


_WAN_DECODER = [
    (384, 1, 60, 104, 384),
    (384, 2, 120, 208, 384),
    (192, 4, 240, 416, 192),
    (96, 4, 480, 832, 96),
    (96, 4, 480, 832, 3),
]
_SUITE = Suite("3 x 3 x 3, channels last", {"bf16": _case}, _WAN_DECODER, [(96, 2, 30, 52, 96)], "C,FRAMES,H,W,FILTERS")

OP = Op(conv3d, reference, _checks, (_OPERATOR,), {"conv3d": _SUITE})
