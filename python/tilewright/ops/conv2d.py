"""`conv2d`: a convolution as an implicit matrix product, with a fused epilogue."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from tilewright._bench.cases import Case, Suite
from tilewright._frameworks import DType, Tensor, dtype_name
from tilewright._lazy import torch
from tilewright.ops._activations import ACTIVATIONS
from tilewright.ops._conv import Integers, channels_last, exactly, geometry_of, operator, reference
from tilewright.ops._definition import Check, Op, torch_must_see
from tilewright.ops._gemm import ACTIVATION_SLACK, option_checks
from tilewright.ops._inputs import FLOATS, integers, normal

_PLAIN, _UPSAMPLED = operator("conv2d"), operator("upsampled_conv2d", upsample=2)


def conv2d(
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
    upsample: int = 1,
) -> Tensor:
    """PyTorch's conv2d of x (B, C, H, W) and weight (F, C / groups, R, S), with `linear`'s epilogue.

    Channels-last strides are the fast path. `padding` may also be (top, bottom, left, right). With `upsample=2`, each
    pixel of x counts twice along both axes, as after `F.interpolate(x, scale_factor=2)`.
    """
    if upsample not in (1, 2):
        raise ValueError(f"upsample is {upsample!r} but must be 1 or 2")
    geometry = geometry_of(2, weight, stride, padding, dilation, groups)
    options = (dtype_name(out_dtype), algo, precision, batch_invariant)
    found = _PLAIN if upsample == 1 else _UPSAMPLED
    run = found if torch_must_see(x, weight, bias, residual) else found.kernel
    return run(x, weight, geometry, bias, activation, residual, out, options)


def _channels_last(dtype: str, *shape: int) -> Tensor:
    return channels_last(partial(integers, dtype), *shape)


def _checks() -> Iterator[Check]:
    """Wide layers, few channels, few filters and depthwise layers may each have kernels of their own."""
    for channels, filters, groups in ((64, 40, 1), (3, 64, 1), (64, 3, 1), (16, 16, 16)):
        label = f"{channels}->{filters} /{groups}"
        for dtype in reversed(FLOATS):
            x = _channels_last(dtype, 2, channels, 9, 11)
            weight = _channels_last(dtype, filters, channels // groups, 3, 3)
            layer = {"x": x, "weight": weight, "padding": 1, "groups": groups}
            extras = {"bias": integers(dtype, filters), "residual": _channels_last(dtype, 2, filters, 9, 11)}
            yield Check(f"{dtype} {label}", layer | extras)
        doubled = {"upsample": 2, "residual": _channels_last(dtype, 2, filters, 18, 22)}
        yield Check(f"{label} upsampled", layer | extras | doubled)
        yield Check(f"{label} strided", layer | {"stride": (2, 1), "padding": (0, 1, 2, 1), "dilation": (1, 2)})
        for name, activation in ACTIVATIONS.items():
            if name is not None and not activation.gated:
                extras = {"x": x[:1, :, :4] / 8, "bias": torch.randn(filters), "activation": name}
                yield Check(f"{label} {name}", layer | extras, ACTIVATION_SLACK)
    channels_first = {"x": integers("bfloat16", 2, 16, 7, 6), "weight": integers("bfloat16", 24, 8, 2, 3), "groups": 2}
    yield from option_checks("channels-first", channels_first, 2, 24, 6, 4)


def _case(with_bias: bool, images: int, channels: int, size: int, filters: int, taps: int, stride: int) -> Case:
    x = channels_last(normal, images, channels, size, size)
    w = channels_last(partial(normal, scale=(channels * taps * taps) ** -0.5), filters, channels, taps, taps)
    bias, padding = normal(filters) if with_bias else None, taps // 2
    pixels = images * ((size + 2 * padding - taps) // stride + 1) ** 2
    return Case(
        2 * pixels * w.numel(),
        x.nbytes + w.nbytes + 2 * pixels * filters,
        lambda: exactly(x, w, bias, stride, padding),
        lambda: conv2d(x, w, bias, stride, padding),
        {"cudnn" if x.is_cuda else "torch": lambda: torch.conv2d(x, w, bias, stride, padding)},
    )


def _upsampled_case(channels: int, size: int) -> Case:
    """The flops are those of the peer, which convolves the large image."""
    x, bias = channels_last(normal, 1, channels, size, size), normal(channels)
    w = channels_last(partial(normal, scale=(9 * channels) ** -0.5), channels, channels, 3, 3)
    return Case(
        8 * size**2 * w.numel(),
        5 * x.nbytes + w.nbytes,
        lambda: exactly(x, w, bias, 1, 1, upsample=2),
        lambda: conv2d(x, w, bias, 1, 1, upsample=2),
        {"interpolate": lambda: torch.conv2d(torch.nn.functional.interpolate(x, scale_factor=2), w, bias, 1, 1)},
        products=2,
    )


_FIELDS = "B,C,SIZE,FILTERS,TAPS,STRIDE"
_FLUX_DECODER = [
    (1, 512, 128, 512, 3, 1),
    (1, 512, 256, 512, 3, 1),
    (1, 256, 512, 256, 3, 1),
    (1, 128, 1024, 128, 3, 1),
    (1, 16, 128, 512, 3, 1),
    (1, 128, 1024, 3, 3, 1),
]
_RESNET = [
    (64, 3, 224, 64, 7, 2),
    (64, 64, 56, 64, 3, 1),
    (64, 128, 56, 128, 3, 2),
    (64, 256, 14, 256, 3, 1),
    (64, 256, 56, 64, 1, 1),
]
_SMALL = [(1, 64, 56, 64, 3, 1), (1, 3, 224, 64, 7, 2)]
_SUITES = {
    "conv2d": Suite("channels-last bf16", {"bf16": partial(_case, False)}, _FLUX_DECODER + _RESNET, _SMALL, _FIELDS),
    "conv2d_bias": Suite("with a bias", {"bf16": partial(_case, True)}, _FLUX_DECODER, _SMALL, _FIELDS),
    "upsample": Suite(
        "3 x 3 after doubling", {"bf16": _upsampled_case}, [(512, 128), (512, 256), (256, 512)], [(128, 48)], "C,SIZE"
    ),
}

OP = Op(conv2d, reference, _checks, (_PLAIN, _UPSAMPLED), _SUITES)
