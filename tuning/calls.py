"""Turns the lines of the problem files into calls on a GPU. problems.hpp and indexed/probe.cpp describe the lines."""

import functools
import math
from collections.abc import Callable

import torch

import tilewright as tw

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
TYPES = {"bf16": BF16, "fp16": torch.float16, "fp32": torch.float32, "tf32": torch.float32}

Call = functools.partial[torch.Tensor]
Copier = tuple[
    int, Callable[[], Call]
]  # The bytes that a problem moves, and a function that makes one more copy of it.


class Pool:
    """Hands out views of random memory, since making fresh inputs would take longer than timing them."""

    def __init__(self) -> None:
        count = 1 << 31
        self.memory = {BF16: torch.randn(count, dtype=BF16, device="cuda")}
        self.memory[FP8] = (self.memory[BF16] * 40).to(FP8)
        self.memory[torch.int8] = (self.memory[BF16] * 40).clamp_(-127, 127).to(torch.int8)
        self.memory[torch.float32] = torch.randn(count, device="cuda")
        self.outputs = {dtype: torch.empty(count, dtype=dtype, device="cuda") for dtype in (BF16, torch.float32)}
        for tensors in (self.memory, self.outputs):
            tensors[torch.float16] = tensors[BF16].view(torch.float16)
        self.used = 0
        # The timed graphs share this one's memory. Each would otherwise allocate its own workspace, and keep it.
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            torch.zeros(1, device="cuda")

    def take(self, *shape: int, dtype: torch.dtype = BF16, output: bool = False) -> torch.Tensor:
        size = math.prod(shape)
        first = self.used if self.used + size <= len(self.memory[dtype]) else 0
        self.used = first + -(-size // 512) * 512
        return (self.outputs if output else self.memory)[dtype][first : first + size].view(shape)


def clone(weight: tw.PackedWeight) -> tw.PackedWeight:
    """Copies the packed bytes, which is much quicker than packing again."""
    other = object.__new__(tw.PackedWeight)
    vars(other).update(vars(weight), _storage=weight._storage.clone())
    return other


def random_offsets(rows: int, experts: int) -> torch.Tensor:
    """Some experts are more popular than others, as in real models."""
    seeded = torch.Generator().manual_seed(rows)
    chosen = torch.multinomial((0.4 * torch.randn(experts, generator=seeded)).exp(), rows, True, generator=seeded)
    return torch.searchsorted(chosen.sort().values, torch.arange(experts + 1)).cuda()


def strided_product(words: list[str], pool: Pool) -> Copier:
    dtype, (batch, m, n, k) = TYPES[words[0]], map(int, words[1:5])
    a_batch = 1 if words[-1] == "shared" else batch

    def matrix(layout: str, count: int, rows: int) -> torch.Tensor:
        slow, fast = (k, rows) if layout.endswith("columns") else (rows, k)
        stored = pool.take(count, slow, fast + 8 * layout.startswith("sliced"), dtype=dtype)[..., :fast]
        return stored.mT if layout.endswith("columns") else stored

    def product() -> Call:
        out = pool.take(batch, m, n, dtype=dtype, output=True)
        return functools.partial(tw.matmul, matrix(words[5], a_batch, m), matrix(words[6], batch, n).mT, out=out)

    return dtype.itemsize * (a_batch * m * k + batch * n * (k + m)), product


def strided_convolution(words: list[str], pool: Pool, has_bias: bool = True) -> Copier:
    dtype, (images, channels, depth, size, filters, taps, stride, groups, upsample) = (
        TYPES[words[0]],
        map(int, words[1:10]),
    )
    extents = [depth, size, size] if depth else [size, size]
    outputs = [(upsample * extent - 1) // stride + 1 for extent in extents]
    shapes = [
        (images, channels, *extents),
        (filters, channels // groups, *[taps] * len(extents)),
        (images, filters, *outputs),
    ]
    operation = tw.conv3d if depth else functools.partial(tw.conv2d, upsample=upsample)

    def image(first: int, second: int, *rest: int, output: bool) -> torch.Tensor:
        if words[10] == "first":
            return pool.take(first, second, *rest, dtype=dtype, output=output)
        return pool.take(first, *rest, second, dtype=dtype, output=output).movedim(-1, 1)

    def convolution() -> Call:
        x, w, out = (image(*shape, output=i == 2) for i, shape in enumerate(shapes))
        arguments = x, w, pool.take(filters, dtype=dtype) if has_bias else None, stride, taps // 2, 1, groups
        return functools.partial(operation, *arguments, out=out, precision="fast" if words[0] == "tf32" else "full")

    return dtype.itemsize * sum(map(math.prod, shapes)), convolution


def copier_of(problem: str, pool: Pool) -> Copier:
    kind, *words = problem.split()
    if kind in ("product", "convolution"):
        return (strided_product if kind == "product" else strided_convolution)(words, pool)
    if kind == "conv":
        images, channels, size, *layer = words[:6]
        type_name = "tf32" if words[-1] == "tf32" else "bf16"
        return strided_convolution([type_name, images, channels, "0", size, *layer, "1", "1", "last"], pool, False)
    stack = [int(words.pop().removeprefix("experts="))] if words[-1].startswith("experts=") else []
    half = TYPES[words.pop()] if words[-1] == "fp16" else BF16
    m, n, k = map(int, words[:3])
    activation = {"gelu": "gelu_tanh", "swiglu": "swiglu"}.get(words[-1])
    cols = n // 2 if activation == "swiglu" else n
    dtype = {"int8": torch.int8, "fp8": FP8, "fp8_scaled": FP8, "fp32": torch.float32}.get(kind, half)
    out_type = BF16 if dtype.itemsize == 1 else dtype
    format, _, scaling = kind.partition("_")
    packed, gated = None, activation == "swiglu"
    blocks = torch.rand(*stack, -(-n // 128), -(-k // 128), device="cuda") + 0.5
    if scaling == "weights":
        group_size = {"g32": 32, "g64": 64}.get(words[-1])
        packed = tw.quantize_weight(pool.take(*stack, n, k, dtype=half), format, gated=gated, group_size=group_size)
    elif scaling == "blocks":
        packed = tw.pack_weight(pool.take(*stack, n, k, dtype=FP8), blocks, format, gated=gated)
    scales = [torch.rand(rows, device="cuda") / 40 for rows in (m, n)] if dtype != out_type else []
    if scaling == "scaled":
        scales = [torch.rand(blocks.shape[1], m, device="cuda").T / 40, blocks]
    options = {"quantize_input": "fp8"} if words[-1] == "rounded" else {}

    offsets = [random_offsets(m, experts) for experts in stack]

    def product() -> Call:
        weight = clone(packed) if packed else pool.take(*stack, n, k, dtype=dtype)
        if stack:
            arguments = pool.take(m, k), weight, *offsets
            return functools.partial(
                tw.grouped_linear, *arguments, activation=activation, out=pool.take(m, cols, output=True), **options
            )
        return functools.partial(
            tw.scaled_linear if scales else tw.linear,
            *(pool.take(m, k, dtype=dtype), weight, *scales),
            activation=activation,
            residual=pool.take(m, n, dtype=out_type) if words[-1] == "residual" else None,
            out=pool.take(m, cols, dtype=out_type, output=True),
            **options,
        )

    weight_bytes = packed.nbytes if packed else math.prod(stack) * n * k * dtype.itemsize
    share = min(m / stack[0], 1) if stack else 1
    return int(weight_bytes * share) + m * k * dtype.itemsize + m * cols * out_type.itemsize, product
