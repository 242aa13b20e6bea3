"""`conv2d`: a convolution as an implicit matrix product, with a fused epilogue."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

from tilewright import _native
from tilewright._bench.cases import Case, Suite
from tilewright._frameworks import DType, Tensor, dtype_name
from tilewright._lazy import torch
from tilewright.ops._activations import ACTIVATIONS
from tilewright.ops._definition import Check, Op, Operator, torch_must_see
from tilewright.ops._gemm import (
    ACTIVATION_SLACK,
    EPILOGUE,
    OPTIONS,
    epilogue,
    option_checks,
    result_dtype,
)
from tilewright.ops._inputs import FLOATS, integers, normal

Integers = int | tuple[int, ...] | list[int]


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
) -> Tensor:
    """PyTorch's conv2d of x (B, C, H, W) and weight (F, C / groups, R, S), with `linear`'s epilogue.

    Channels-last strides are the fast path. `padding` may also be (top, bottom, left, right).
    """
    stride, dilation = _pair("stride", stride), _pair("dilation", dilation)
    geometry = (*stride, *_padding(padding, weight, stride, dilation), *dilation, groups)
    options = (dtype_name(out_dtype), algo, precision, batch_invariant)
    run = _OPERATOR if torch_must_see(x, weight, bias, residual) else _native.conv2d
    return run(x, weight, geometry, bias, activation, residual, out, options)


def _pair(name: str, value: Integers) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    if len(values) not in (1, 2):
        raise ValueError(f"{name} is {value!r} but must be an integer or a pair of them")
    return values if len(values) == 2 else values * 2


def _padding(
    padding: Integers | str, weight: Tensor, stride: tuple[int, ...], dilation: tuple[int, ...]
) -> tuple[int, ...]:
    """Returns (top, bottom, left, right)."""
    if not isinstance(padding, str):
        values = tuple(padding) if isinstance(padding, (tuple, list)) else (padding,)
        if len(values) == 4:
            return values
        if len(values) in (1, 2):
            vertical, horizontal = values[0], values[-1]
            return vertical, vertical, horizontal, horizontal
    elif padding == "same" and not all(hasattr(value, "__index__") for value in (*stride, *dilation)):
        return 0, 0, 0, 0  # The binding says which of them is not an integer.
    elif padding == "same" and stride != (1, 1):
        raise ValueError(f"padding is 'same', which needs stride 1, but stride is {stride}")
    elif padding == "same" and len(getattr(weight, "shape", ())) == 4:
        tall, wide = dilation[0] * (weight.shape[2] - 1), dilation[1] * (weight.shape[3] - 1)
        return tall // 2, tall - tall // 2, wide // 2, wide - wide // 2
    elif padding in ("same", "valid"):
        return 0, 0, 0, 0
    raise ValueError(
        f"padding is {padding!r} but must be an integer, a pair, (top, bottom, left, right), 'same' or 'valid'"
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
) -> Tensor:
    """`padding` is one number or (top, bottom, left, right)."""
    top, bottom, left, right = (padding,) * 4 if isinstance(padding, int) else padding
    padded = torch.nn.functional.pad(x, (left, right, top, bottom))
    sums = torch.conv2d(padded, weight, None, stride, 0, dilation, groups)
    return epilogue(sums, None if bias is None else bias[:, None, None], activation, residual)


def _parts(geometry: Sequence[int]) -> tuple[Sequence[int], Sequence[int], Sequence[int], int]:
    """The stride, padding, dilation and groups that the schema holds as one list."""
    return geometry[:2], geometry[2:6], geometry[6:8], geometry[8]


def _fake(x: Tensor, weight: Tensor, geometry: Sequence[int], out_dtype: str | None) -> Tensor:
    stride, (top, bottom, left, right), dilation, _ = _parts(geometry)
    height = (x.shape[-2] + top + bottom - dilation[0] * (weight.shape[2] - 1) - 1) // stride[0] + 1
    width = (x.shape[-1] + left + right - dilation[1] * (weight.shape[3] - 1) - 1) // stride[1] + 1
    order = list(range(x.dim()))
    if any(tensor.stride(-3) == 1 and tensor.shape[-2] * tensor.shape[-1] > 1 for tensor in (x, weight)):
        order.append(order.pop(-3))
    shape = (*x.shape[:-3], weight.shape[0], height, width)
    return torch.empty_permuted(shape, order, dtype=result_dtype(out_dtype, x), device=x.device)


_OPERATOR = Operator(
    f"conv2d(Tensor x, Tensor weight, SymInt[] geometry, {EPILOGUE}, {OPTIONS}) -> Tensor",
    _fake,
    differentiable=lambda x, weight, geometry, bias, activation, residual: reference(
        x, weight, bias, *_parts(geometry), activation, residual
    ),
    autocasts=2,
)


def _channels_last(dtype: str, images: int, channels: int, height: int, width: int) -> Tensor:
    return integers(dtype, images, height, width, channels).permute(0, 3, 1, 2)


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
        yield Check(f"{label} strided", layer | {"stride": (2, 1), "padding": (0, 1, 2, 1), "dilation": (1, 2)})
        for name, activation in ACTIVATIONS.items():
            if name is not None and not activation.gated:
                extras = {"x": x[:1, :, :4] / 8, "bias": torch.randn(filters), "activation": name}
                yield Check(f"{label} {name}", layer | extras, ACTIVATION_SLACK)
    channels_first = {"x": integers("bfloat16", 2, 16, 7, 6), "weight": integers("bfloat16", 24, 8, 2, 3), "groups": 2}
    yield from option_checks("channels-first", channels_first, 2, 24, 6, 4)


def _case(with_bias: bool, images: int, channels: int, size: int, filters: int, taps: int, stride: int) -> Case:
    x = normal(images, size, size, channels).permute(0, 3, 1, 2)
    w = normal(filters, taps, taps, channels, scale=(channels * taps * taps) ** -0.5).permute(0, 3, 1, 2)
    bias, padding = normal(filters) if with_bias else None, taps // 2
    pixels = images * ((size + 2 * padding - taps) // stride + 1) ** 2

    def expected() -> Tensor:
        with torch.backends.cudnn.flags(enabled=False):  # cuDNN takes minutes over a large image in float64.
            return reference(x.double(), w.double(), bias, stride, padding)

    return Case(
        2 * pixels * w.numel(),
        x.nbytes + w.nbytes + 2 * pixels * filters,
        expected,
        lambda: conv2d(x, w, bias, stride, padding),
        {"cudnn" if x.is_cuda else "torch": lambda: torch.conv2d(x, w, bias, stride, padding)},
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
}

OP = Op(conv2d, reference, _checks, (_OPERATOR,), _SUITES)
