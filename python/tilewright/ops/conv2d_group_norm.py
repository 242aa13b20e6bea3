"""`conv2d_group_norm`: a convolution whose epilogue gathers the statistics of the group norm after it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

from tilewright import _native
from tilewright._bench.cases import Case, Suite
from tilewright._frameworks import Tensor
from tilewright.ops import _conv, group_norm
from tilewright.ops._conv import Integers, channels_last
from tilewright.ops._definition import Check, Op, Operator, torch_must_see
from tilewright.ops._gemm import ACTIVATION_SLACK, OPTIONS
from tilewright.ops._inputs import FLOATS, integers, normal, poison
from tilewright.ops.conv2d import conv2d


def conv2d_group_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Integers = 1,
    padding: Integers | str = 0,
    dilation: Integers = 1,
    groups: int = 1,
    *,
    norm_groups: int,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    eps: float = 1e-5,
    activation: str | None = None,
    out: Tensor | None = None,
    algo: str | None = None,
    precision: str = "full",
) -> Tensor:
    """group_norm(conv2d(x, weight, bias, ...), norm_groups, norm_weight, norm_bias, eps, activation=activation).

    The norm works in place, and on Hopper reads a large image only once.
    """
    geometry = _conv.geometry_of(2, weight, stride, padding, dilation, groups)
    run = _OPERATOR if torch_must_see(x, weight, bias, norm_weight, norm_bias) else _native.conv2d_group_norm
    norm = (norm_groups, norm_weight, norm_bias, eps, activation)
    return run(x, weight, geometry, bias, *norm, out, (None, algo, precision, False))


def reference(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    norm_groups: int,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    eps: float = 1e-5,
    activation: str | None = None,
) -> Tensor:
    y = _conv.reference(x, weight, bias, stride, padding, dilation, groups)
    return group_norm.reference(y, norm_groups, norm_weight, norm_bias, eps, activation)


_OPERATOR = Operator(
    "conv2d_group_norm(Tensor x, Tensor weight, SymInt[] geometry, Tensor? bias, int norm_groups, Tensor? norm_weight, "
    f"Tensor? norm_bias, float eps, str? activation, {OPTIONS}) -> Tensor",
    fake=_conv.operator("conv2d").fake,
    differentiable=lambda x, weight, geometry, bias, norm_groups, norm_weight, norm_bias, eps, activation: (
        group_norm.reference(
            _conv.reference(x, weight, bias, *_conv.parts(geometry)),
            norm_groups,
            norm_weight,
            norm_bias,
            eps,
            activation,
        )
    ),
    autocasts=2,
)


def _checks() -> Iterator[Check]:
    """Every type holds these convolutions' results exactly."""
    for dtype in FLOATS:
        x, weight = (channels_last(partial(integers, dtype), *shape) for shape in [(2, 8, 15, 17), (40, 8, 3, 3)])
        layer = {"x": x, "weight": weight, "bias": integers(dtype, 40), "padding": 1, "norm_groups": 5}
        norm = {"norm_weight": normal(40, dtype=dtype), "norm_bias": normal(40, dtype=dtype), "activation": "silu"}
        yield Check(dtype, layer | norm, ACTIVATION_SLACK)
        channels_first = {"x": x.contiguous(), "weight": weight.contiguous(), "stride": 2, "norm_groups": 8}
        out = {"out": poison(dtype, 2, 40, 8, 9)}
        yield Check(f"{dtype} channels-first", layer | channels_first | out, ACTIVATION_SLACK)
        grouped = {"weight": weight[:, :4], "dilation": 2, "groups": 2, "eps": 1e4, "precision": "fast"}
        yield Check(f"{dtype} in groups", layer | grouped, ACTIVATION_SLACK)


def _case(channels: int, size: int) -> Case:
    x, bias = channels_last(normal, 1, channels, size, size), normal(channels)
    w = channels_last(partial(normal, scale=(9 * channels) ** -0.5), channels, channels, 3, 3)
    return Case(
        2 * size**2 * w.numel(),
        2 * x.nbytes + w.nbytes,
        lambda: group_norm.reference(_conv.exactly(x, w, bias, 1, 1), 32, activation="silu"),
        lambda: conv2d_group_norm(x, w, bias, 1, 1, norm_groups=32, activation="silu"),
        {"two calls": lambda: group_norm.group_norm(conv2d(x, w, bias, 1, 1), 32, activation="silu")},
        products=2,
    )


_SUITE = Suite(
    "3 x 3, 32 groups and SiLU, beside conv2d and group_norm",
    {"bf16": _case},
    [(512, 256), (256, 512), (128, 1024)],
    [(128, 48)],
    "C,SIZE",
)

OP = Op(conv2d_group_norm, reference, _checks, (_OPERATOR,), {"conv2d_group_norm": _SUITE})
