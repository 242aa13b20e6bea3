"""What conv2d and conv3d share. `axes` counts those along which the filter moves."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from tilewright._frameworks import Tensor
from tilewright._lazy import torch
from tilewright.ops._definition import Operator
from tilewright.ops._gemm import EPILOGUE, OPTIONS, epilogue, result_dtype

Integers = int | tuple[int, ...] | list[int]

_TUPLES = {2: "a pair", 3: "a triple"}
_SIDES = {2: "(top, bottom, left, right)", 3: "(front, back, top, bottom, left, right)"}


def geometry_of(
    axes: int, weight: Tensor, stride: Integers, padding: Integers | str, dilation: Integers, groups: int
) -> tuple[int, ...]:
    """The stride, the padding on each side, the dilation and the groups, as the schemas hold them."""
    stride, dilation = _for_each_axis(axes, "stride", stride), _for_each_axis(axes, "dilation", dilation)
    return (*stride, *_padding(axes, padding, weight, stride, dilation), *dilation, groups)


def parts(geometry: Sequence[int]) -> tuple[Sequence[int], Sequence[int], Sequence[int], int]:
    axes = len(geometry) // 4
    return geometry[:axes], geometry[axes : 3 * axes], geometry[3 * axes : -1], geometry[-1]


def _for_each_axis(axes: int, name: str, value: Integers) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    if len(values) not in (1, axes):
        raise ValueError(f"{name} is {value!r} but must be an integer or {_TUPLES[axes]} of them")
    return values if len(values) == axes else values * axes


def _padding(
    axes: int, padding: Integers | str, weight: Tensor, stride: tuple[int, ...], dilation: tuple[int, ...]
) -> tuple[int, ...]:
    if not isinstance(padding, str):
        values = tuple(padding) if isinstance(padding, (tuple, list)) else (padding,)
        if len(values) in (1, 2 * axes):
            return values * (2 * axes // len(values))
        if len(values) == axes:
            return tuple(values[side // 2] for side in range(2 * axes))
    elif padding == "same" and not all(hasattr(value, "__index__") for value in (*stride, *dilation)):
        return (0, 0) * axes  # The binding says which of them is not an integer.
    elif padding == "same" and stride != (1,) * axes:
        raise ValueError(f"padding is 'same', which needs stride 1, but stride is {stride}")
    elif padding == "same" and len(getattr(weight, "shape", ())) == axes + 2:
        reaches = [step * (taps - 1) for step, taps in zip(dilation, weight.shape[2:], strict=True)]
        return tuple(side for reach in reaches for side in (reach // 2, reach - reach // 2))
    elif padding in ("same", "valid"):
        return (0, 0) * axes
    raise ValueError(
        f"padding is {padding!r} but must be an integer, {_TUPLES[axes]}, {_SIDES[axes]}, 'same' or 'valid'"
    )


def reference(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    activation: str | None = None,
    residual: Tensor | None = None,
    upsample: int = 1,
) -> Tensor:
    """`padding` is one number, or two for each axis."""
    axes = weight.dim() - 2
    sides = (padding,) * 2 * axes if isinstance(padding, int) else padding
    if upsample > 1:
        x = x.repeat_interleave(upsample, -1).repeat_interleave(upsample, -2)
    padded = torch.nn.functional.pad(x, [sides[2 * axis + end] for axis in reversed(range(axes)) for end in (0, 1)])
    sums = (torch.conv2d if axes == 2 else torch.conv3d)(padded, weight, None, stride, 0, dilation, groups)
    return epilogue(sums, None if bias is None else bias[(..., *[None] * axes)], activation, residual)


def operator(name: str, upsample: int = 1) -> Operator:
    def fake(x: Tensor, weight: Tensor, geometry: Sequence[int], out_dtype: str | None) -> Tensor:
        stride, padding, dilation, _ = parts(geometry)
        axes = len(stride)
        shape = [*x.shape[: -axes - 1], weight.shape[0]]
        for axis, (extent, taps) in enumerate(zip(x.shape[-axes:], weight.shape[2:], strict=True)):
            padded = upsample * extent + padding[2 * axis] + padding[2 * axis + 1]
            shape.append((padded - dilation[axis] * (taps - 1) - 1) // stride[axis] + 1)
        order = list(range(x.dim()))
        if any(tensor.stride(-axes - 1) == 1 and math.prod(tensor.shape[-axes:]) > 1 for tensor in (x, weight)):
            order.append(order.pop(-axes - 1))
        return torch.empty_permuted(shape, order, dtype=result_dtype(out_dtype, x), device=x.device)

    return Operator(
        f"{name}(Tensor x, Tensor weight, SymInt[] geometry, {EPILOGUE}, {OPTIONS}) -> Tensor",
        fake,
        differentiable=lambda x, weight, geometry, bias, activation, residual: reference(
            x, weight, bias, *parts(geometry), activation, residual, upsample
        ),
        autocasts=2,
    )


def channels_last(make: Callable[..., Tensor], first: int, channels: int, *extents: int) -> Tensor:
    """`make` is given the extents in their order in memory."""
    return make(first, *extents, channels).movedim(-1, 1)


def exactly(x: Tensor, weight: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
    """A benchmark's reference. cuDNN takes minutes over a large image in float64."""
    with torch.backends.cudnn.flags(enabled=False):
        return reference(x.double(), weight.double(), *arguments, **keywords)
