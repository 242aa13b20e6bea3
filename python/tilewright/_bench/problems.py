"""Seeded random problems over operations, types, formats, layouts and sizes, each with PyTorch's way as its peer."""

from __future__ import annotations

import math
import random
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import tilewright as tw
from tilewright import reference
from tilewright._bench.cases import Case
from tilewright._bench.suites import SUITES
from tilewright._torch import routes
from tilewright.ops._conv import channels_last, exactly
from tilewright.ops._inputs import normal


class Problem(NamedTuple):
    kind: str  # Problems of one kind tend to be slow for one reason.
    label: str
    build: Callable[[], Case]
    flops: float
    elements: float  # The largest tensor has this many, the reference's among them.


class Draw(random.Random):
    def size(self, least: int, most: int) -> int:
        """Sizes are even on a logarithmic scale."""
        return round(math.exp(self.uniform(math.log(least), math.log(most))))

    def width(self, least: int, most: int) -> int:
        """Most layers are a multiple of 64 wide, and some of 8 or of nothing."""
        size = self.size(least, most)
        unit = self.choices([64, 8, 1], [6, 2, 1])[0]
        return size if size < unit else size // unit * unit

    def dtype(self) -> str:
        return self.choices(["bfloat16", "float16", "float32"], [2, 1, 1])[0]

    def layout(self) -> str:
        return self.choices(["rows", "columns", "sliced"], [6, 2, 1])[0]

    def memory_format(self) -> str:
        return self.choice(["channels-last", "channels-first"])


def _matrix(layout: str, *shape: int, **options: Any) -> Tensor:
    if layout == "columns":
        return normal(*shape[:-2], shape[-1], shape[-2], **options).mT
    return normal(*shape[:-1], shape[-1] + 8, **options)[..., :-8] if layout == "sliced" else normal(*shape, **options)


def _image(memory_format: str, *shape: int, **options: Any) -> Tensor:
    make = partial(normal, **options)
    return channels_last(make, *shape) if memory_format == "channels-last" else make(*shape)


def _text(*shapes: Any) -> str:
    return " ".join("x".join(map(str, shape)) if isinstance(shape, (tuple, list)) else str(shape) for shape in shapes)


def _linear(draw: Draw) -> Problem:
    m, n, k, dtype = draw.size(1, 8192), draw.width(16, 32768), draw.width(16, 16384), draw.dtype()
    layouts, activation = (draw.layout(), draw.layout()), draw.choice([None, None, None, "gelu", "relu"])

    def build() -> Case:
        x, w = _matrix(layouts[0], m, k, dtype=dtype), _matrix(layouts[1], n, k, dtype=dtype, scale=k**-0.5)
        bias, activate = normal(n, dtype=dtype), reference.ACTIVATIONS[activation]
        return Case(
            2 * m * n * k,
            x.itemsize * (m * k + n * k + m * n),
            lambda: reference.linear(x.double(), w.double(), bias, activation),
            lambda: tw.linear(x, w, bias, activation=activation),
            {"torch": lambda: activate(F.linear(x, w, bias))},
        )

    label = _text((m, n, k), *layouts, activation or "")
    return Problem(f"linear {dtype}", label, build, 2 * m * n * k, max(m * k, n * k, m * n))


def _matmul(draw: Draw) -> Problem:
    m, n, k, dtype = draw.size(1, 2048), draw.width(8, 2048), draw.width(8, 2048), draw.dtype()
    outer, inner, layouts = draw.size(1, 16), draw.size(1, 64), (draw.layout(), draw.layout())
    a_batch, b_batch = draw.choice([((outer, inner),) * 2] * 3 + [((outer, inner), (outer, 1)), ((), (outer * inner,))])
    flops = 2 * outer * inner * m * n * k

    def build() -> Case:
        a = _matrix(layouts[0], *a_batch, m, k, dtype=dtype)
        b = _matrix(layouts[1], *b_batch, k, n, dtype=dtype, scale=k**-0.5)
        moved = a.nbytes + b.nbytes + outer * inner * m * n * a.itemsize
        return Case(flops, moved, lambda: a.double() @ b.double(), lambda: tw.matmul(a, b), {"torch": lambda: a @ b})

    label = _text((*a_batch, m, k), (*b_batch, k, n), *layouts)
    return Problem(f"matmul {dtype}", label, build, flops, outer * inner * max(m * k, n * k, m * n))


def _packed(draw: Draw) -> Problem:
    """The peer is the dense product."""
    m, n, k = draw.size(1, 4096), draw.width(256, 32768), 32 * draw.width(8, 512)
    format, dtype = draw.choice(["fp8", "int8", "int4", "nvfp4", "mxfp4"]), draw.choice(["bfloat16", "float16"])

    def build() -> Case:
        x, w = normal(m, k, dtype=dtype), normal(n, k, dtype=dtype, scale=k**-0.5)
        packed = tw.quantize_weight(w, format)
        return Case(
            2 * m * n * k,
            w.nbytes + 2 * m * (k + n),
            lambda: x.double() @ reference.dequantize(format=format, **packed.tensors()).T,
            lambda: tw.linear(x, packed),
            {"torch": lambda: F.linear(x, w)},
        )

    return Problem(f"linear {format}", _text((m, n, k), dtype), build, 2 * m * n * k, max(m * k, n * k, m * n))


def _scaled(draw: Draw) -> Problem:
    """PyTorch takes only multiples of 16."""
    m, n, k, kind = draw.size(1, 8192), 16 * draw.width(4, 2048), 16 * draw.width(4, 1024), draw.choice(["int8", "fp8"])
    build = partial(SUITES[kind].builders[kind], m, n, k)
    return Problem(f"scaled_linear {kind}", _text((m, n, k)), build, 2 * m * n * k, max(m * k, n * k, m * n))


def _convolution(axes: int, draw: Draw) -> Problem:
    sort = draw.choices(["dense", "thin", "grouped", "depthwise", "upsampled"], [6, 2, *[axes == 2] * 3])[0]
    channels, filters, groups = draw.width(16, 1024), draw.width(16, 1024), 1
    if sort == "thin":
        channels, filters = draw.choice([(draw.randint(1, 4), filters), (channels, draw.randint(1, 4))])
    elif sort in ("grouped", "depthwise"):
        groups = channels if sort == "depthwise" else draw.choice([2, 4, 8, 32])
        channels = filters = groups if sort == "depthwise" else groups * draw.choice([4, 8, 16, 32, 64])
    taps = 3 if sort == "upsampled" else draw.choice([1, 3, 3, 3, 5, 7] if axes == 2 else [1, 3, 3, 3])
    stride, upsample = (1, 2) if sort == "upsampled" else (draw.choice([1, 1, 1, 2]), 1)
    extents = [*[draw.size(1, 16)] * (axes - 2), *[draw.size(7, 512)] * 2]
    images, dtype, memory_format = draw.size(1, 64 if axes == 2 else 4), draw.dtype(), draw.memory_format()
    x_shape, w_shape = (images, channels, *extents), (filters, channels // groups, *[taps] * axes)
    pixels = images * math.prod((upsample * extent - 1) // stride + 1 for extent in extents)
    depth, geometry = math.prod(w_shape[1:]), (stride, taps // 2, 1, groups)

    def build() -> Case:
        x, w = (
            _image(memory_format, *x_shape, dtype=dtype),
            _image(memory_format, *w_shape, dtype=dtype, scale=depth**-0.5),
        )
        bias, precision = normal(filters, dtype=dtype), routes.precision(x.device, x.dtype, True) or "full"
        ours = partial(tw.conv2d, upsample=upsample) if axes == 2 else tw.conv3d
        theirs = F.conv2d if axes == 2 else F.conv3d
        return Case(
            2 * pixels * filters * depth,
            x.nbytes + w.nbytes + pixels * filters * x.itemsize,
            lambda: exactly(x, w, bias, *geometry, upsample=upsample),
            lambda: ours(x, w, bias, *geometry, precision=precision),
            {"torch": lambda: theirs(F.interpolate(x, scale_factor=2) if upsample == 2 else x, w, bias, *geometry)},
            products=upsample,
            uses_tf32=precision == "fast",
        )

    label = _text(x_shape, w_shape, f"stride {stride}", dtype)
    elements = max(math.prod(x_shape), pixels * filters, pixels * depth // (8 * (images if axes == 2 else 1)))
    return Problem(f"conv{axes}d {sort} {memory_format}", label, build, 2 * pixels * filters * depth, elements)


def _group_norm(draw: Draw) -> Problem:
    groups, dtype, memory_format = draw.choice([1, 8, 32, 32, 32]), draw.dtype(), draw.memory_format()
    shape = (draw.size(1, 64), 32 * draw.size(1, 64), *[draw.size(4, 512)] * 2)

    def build() -> Case:
        x = _image(memory_format, *shape, dtype=dtype)
        weight, bias = normal(shape[1], dtype=dtype), normal(shape[1], dtype=dtype)
        return Case(
            0,
            2 * x.nbytes,
            lambda: reference.group_norm(x.double(), groups, weight, bias),
            lambda: tw.group_norm(x, groups, weight, bias),
            {"torch": lambda: F.group_norm(x, groups, weight, bias)},
        )

    return Problem(f"group_norm {memory_format}", _text(shape, f"{groups} groups", dtype), build, 0, math.prod(shape))


def _rms_norm(draw: Draw) -> Problem:
    m, k, dtype, layout = draw.size(1, 65536), draw.width(32, 16384), draw.dtype(), draw.layout()

    def build() -> Case:
        x, weight = _matrix(layout, m, k, dtype=dtype), normal(k, dtype=dtype)
        return Case(
            0,
            2 * x.nbytes,
            lambda: reference.rms_norm(x.double(), weight),
            lambda: tw.rms_norm(x, weight),
            {"torch": lambda: F.rms_norm(x, (k,), weight, 1e-6)},
        )

    return Problem(f"rms_norm {layout}", _text((m, k), dtype), build, 0, m * k)


def _conv1d(draw: Draw) -> Problem:
    """The sequences have one length, so that PyTorch can take them as a batch."""
    channels, length, sequences, taps = draw.width(64, 8192), draw.size(1, 8192), draw.size(1, 512), draw.randint(2, 4)
    dtype, layout = draw.dtype(), draw.choice(["rows", "columns"])

    def build() -> Case:
        x = _matrix(layout, channels, sequences * length, dtype=dtype)
        w, bias = normal(channels, taps, dtype=dtype, scale=0.5), normal(channels, dtype=dtype)
        offsets, batch = torch.arange(sequences + 1) * length, x.unflatten(1, (sequences, length)).transpose(0, 1)

        def theirs(x: Tensor, w: Tensor, bias: Tensor) -> Tensor:
            return F.silu(F.conv1d(x, w[:, None], bias, padding=taps - 1, groups=channels)[..., :length])

        return Case(
            0,
            2 * x.nbytes,
            lambda: theirs(batch.double(), w.double(), bias.double()).transpose(0, 1).flatten(1),
            lambda: tw.causal_conv1d_varlen(x, w, bias, None, offsets),
            {"torch": lambda: theirs(batch, w, bias)},
        )

    label = _text((channels, sequences, length), f"{taps} taps", dtype)
    return Problem(f"causal_conv1d {layout}", label, build, 0, channels * sequences * (length + taps))


def _grouped(draw: Draw) -> Problem:
    shape = experts, rows, n, k = (
        draw.size(4, 256),
        draw.size(1, 1024),
        8 * draw.width(16, 1024),
        8 * draw.width(16, 1024),
    )
    build = partial(SUITES["grouped"].builders["bf16"], *shape, routed_peer=True)
    return Problem(
        "grouped_linear", _text(shape), build, 2 * math.prod(shape), experts * max(n * k, rows * n, rows * k)
    )


_SHARES: dict[Callable[[Draw], Problem], int] = {
    _linear: 25,
    _matmul: 12,
    _packed: 14,
    _scaled: 7,
    _grouped: 3,
    partial(_convolution, 2): 20,
    partial(_convolution, 3): 5,
    _group_norm: 5,
    _rms_norm: 5,
    _conv1d: 4,
}


def draw_problems(count: int, seed: int, on_gpu: bool) -> list[Problem]:
    """Those that would take more than a few milliseconds are drawn again."""
    most_flops, most_elements = (3e11, 2**27) if on_gpu else (1e9, 2**22)
    draw, problems = Draw(seed), []
    for make in draw.choices(list(_SHARES), list(_SHARES.values()), k=count):
        problem = make(draw)
        while problem.flops > most_flops or problem.elements > most_elements:
            problem = make(draw)
        problems.append(problem)
    return problems
