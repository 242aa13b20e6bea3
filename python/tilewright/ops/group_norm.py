"""`group_norm`: each group of an image's channels brought to mean 0 and variance 1, with an activation after."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

from tilewright import _native
from tilewright._bench.cases import Case, Suite, one_kernel
from tilewright._frameworks import Tensor
from tilewright._lazy import torch
from tilewright.ops._activations import ACTIVATIONS
from tilewright.ops._conv import channels_last
from tilewright.ops._definition import Check, Op, Operator, torch_must_see
from tilewright.ops._gemm import ACTIVATION_SLACK
from tilewright.ops._inputs import FLOATS, normal, poison
from tilewright.ops._rows import SLACK, empty_in_order_of


def group_norm(
    x: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    out: Tensor | None = None,
    algo: str | None = None,
) -> Tensor:
    """activation(F.group_norm(x, groups, weight, bias, eps)) for x (B, C, ...), in fp32, rounded once.

    The result has x's type and order of axes. Channels-last strides are the fast path.
    """
    run = _OPERATOR if torch_must_see(x, weight, bias) else _native.group_norm
    return run(x, groups, weight, bias, eps, activation, out, (None, algo))


def reference(
    x: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    activation: str | None = None,
) -> Tensor:
    rows = x.reshape(x.shape[0], groups, math.prod(x.shape[1:]) // groups)
    rows = rows - rows.mean(-1, keepdim=True)
    y = (rows / (rows.square().mean(-1, keepdim=True) + eps).sqrt()).reshape(x.shape).movedim(1, -1)
    y = y if weight is None else y * weight
    return ACTIVATIONS[activation].apply(y if bias is None else y + bias).movedim(-1, 1)


_OPERATOR = Operator(
    "group_norm(Tensor x, int groups, Tensor? weight, Tensor? bias, float eps, str? activation, str? out_dtype, "
    "str? algo) -> Tensor",
    fake=empty_in_order_of,
    differentiable=reference,
)


def _checks() -> Iterator[Check]:
    for dtype in FLOATS:
        new = partial(normal, dtype=dtype)
        layer = {"x": channels_last(new, 2, 40, 23, 29) + 3, "groups": 4, "weight": new(40), "bias": new(40)}
        yield Check(dtype, layer, SLACK)
        channels_first = {"x": new(2, 40, 3, 8, 9), "out": poison(dtype, 2, 40, 3, 8, 9)}
        yield Check(f"{dtype} channels-first", layer | channels_first, SLACK)
        yield Check(f"{dtype} odd", {"x": new(3, 6, 9, 7)[:, :, 1:, 2:], "groups": 2, "eps": 0.5}, SLACK)
    yield Check("large mean", layer | {"x": layer["x"] / 8 + 1000}, SLACK)
    for name, activation in ACTIVATIONS.items():
        if name is not None and not activation.gated:
            yield Check(name, layer | {"activation": name}, ACTIVATION_SLACK)


def _norm_and_silu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return torch.nn.functional.silu(torch.nn.functional.group_norm(x, 32, weight, bias, 1e-6))


def _case(images: int, channels: int, size: int) -> Case:
    x, weight, bias = channels_last(normal, images, channels, size, size) + 3, normal(channels), normal(channels)
    return Case(
        0,
        2 * x.nbytes,
        lambda: reference(x.double(), 32, weight, bias, 1e-6, "silu"),
        lambda: group_norm(x, 32, weight, bias, 1e-6, activation="silu"),
        {"compiled" if x.is_cuda else "torch": lambda: one_kernel(_norm_and_silu, x, weight, bias)},
    )


_SUITE = Suite(
    "32 groups and SiLU, channels last",
    {"bf16": _case},
    [(1, 512, 128), (1, 512, 256), (1, 128, 1024), (2, 320, 128)],
    [(1, 512, 64), (1, 128, 256)],
    "B,C,SIZE",
)

OP = Op(group_norm, reference, _checks, (_OPERATOR,), {"group_norm": _SUITE})
