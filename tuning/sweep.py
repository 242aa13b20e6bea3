"""Times the variants of `hopper` and `stream` for every problem on this card: sweep.py timings/CARD.tsv [PATTERN]

It times the variants that the model likes best, and a seeded sample of the next ones, with weights that come from
memory. Problems that are already in the file are timed again only if the model's choice is missing there; delete the
file after a change to the kernel. PATTERN is a regular expression that picks problems.
"""

import functools
import math
import pathlib
import random
import re
import statistics
import sys
from collections.abc import Callable

import model
import torch

import tilewright as tw

FAVOURITES, SAMPLED, SAMPLED_FROM = 14, 6, 60
ROUNDS, COLD_BYTES, MOST_COPIES, LEAST_NANOSECONDS = 3, 1.2e9, 48, 3e5
BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn


class Pool:
    """Hands out views of random memory, since making fresh inputs would take longer than timing them."""

    def __init__(self) -> None:
        count = 1 << 31
        self.memory = {BF16: torch.randn(count, dtype=BF16, device="cuda")}
        self.memory[FP8] = (self.memory[BF16] * 40).to(FP8)
        self.memory[torch.int8] = (self.memory[BF16] * 40).clamp_(-127, 127).to(torch.int8)
        self.memory[torch.float32] = torch.randn(count, device="cuda")
        self.outputs = {dtype: torch.empty(count, dtype=dtype, device="cuda") for dtype in (BF16, torch.float32)}
        self.used = 0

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


def copier_of(problem: str, pool: Pool) -> tuple[int, Callable[[], Callable[..., torch.Tensor]]]:
    """The bytes that the problem moves, and a function that makes one more copy of its call."""
    kind, *words = problem.split()
    if kind == "conv":
        images, channels, size, filters, taps, stride = map(int, words)
        side = (size + taps // 2 * 2 - taps) // stride + 1
        shapes = [(images, size, size, channels), (filters, taps, taps, channels), (images, side, side, filters)]

        def convolution() -> Callable[..., torch.Tensor]:
            x, w, out = (pool.take(*shape, output=i == 2).permute(0, 3, 1, 2) for i, shape in enumerate(shapes))
            return functools.partial(tw.conv2d, x, w, None, stride, taps // 2, out=out)

        return 2 * sum(map(math.prod, shapes)), convolution
    stack = [int(words.pop().removeprefix("experts="))] if words[-1].startswith("experts=") else []
    m, n, k = map(int, words[:3])
    activation = {"gelu": "gelu_tanh", "swiglu": "swiglu"}.get(words[-1])
    cols = n // 2 if activation == "swiglu" else n
    dtype = {"int8": torch.int8, "fp8": FP8, "fp8_scaled": FP8, "fp32": torch.float32}.get(kind, BF16)
    out_type = BF16 if dtype.itemsize == 1 else dtype
    format, _, scaling = kind.partition("_")
    packed, gated = None, activation == "swiglu"
    blocks = torch.rand(*stack, -(-n // 128), -(-k // 128), device="cuda") + 0.5
    if scaling == "weights":
        group_size = 32 if words[-1] == "g32" else None
        packed = tw.quantize_weight(pool.take(*stack, n, k), format, gated=gated, group_size=group_size)
    elif scaling == "blocks":
        packed = tw.pack_weight(pool.take(*stack, n, k, dtype=FP8), blocks, format, gated=gated)
    scales = [torch.rand(rows, device="cuda") / 40 for rows in (m, n)] if dtype != out_type else []
    if scaling == "scaled":
        scales = [torch.rand(blocks.shape[1], m, device="cuda").T / 40, blocks]
    options = {"quantize_input": "fp8"} if words[-1] == "rounded" else {}

    offsets = [random_offsets(m, experts) for experts in stack]

    def product() -> Callable[..., torch.Tensor]:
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


def timed(problem: str, variants: list[str], estimate: float, pool: Pool) -> dict[str, float]:
    size, make = copier_of(problem, pool)
    calls = [make() for _ in range(min(MOST_COPIES, math.ceil(COLD_BYTES / size)))]
    calls *= math.ceil(LEAST_NANOSECONDS / estimate / len(calls))
    graphs = {name: torch.cuda.CUDAGraph() for name in variants}
    for name, graph in graphs.items():
        graph.capture_begin()
        for call in calls:
            call(algo=name if name.startswith(model.STREAM) else f"hopper:{name}")
        graph.capture_end()
    for graph in graphs.values():
        graph.replay()
    order = [name for _ in range(ROUNDS) for name in random.sample(variants, len(variants))]
    events = [torch.cuda.Event(enable_timing=True) for _ in range(len(order) + 1)]
    events[0].record()
    for name, event in zip(order, events[1:], strict=True):
        graphs[name].replay()
        event.record()
    events[-1].synchronize()
    samples: dict[str, list[float]] = {name: [] for name in variants}
    for name, start, end in zip(order, events, events[1:], strict=False):
        samples[name].append(start.elapsed_time(end) * 1e6 / len(calls))
    return {name: statistics.median(times) for name, times in samples.items()}


def main(file: str, pattern: str = "") -> None:
    path, card = pathlib.Path(file), torch.cuda.get_device_properties()
    timings = model.Timings(250 * card.memory_clock_rate * card.memory_bus_width, {})
    if path.exists():
        timings = model.read_timings(path)
    pool = Pool()
    torch.cuda.synchronize()
    torch.cuda.set_stream(torch.cuda.Stream())
    try:
        for problem in model.read_problems("held_out.txt") + model.read_problems("problems.txt"):
            if not re.search(pattern, problem):
                continue
            estimates = model.ranked(problem, timings.bandwidth)
            names, known = list(estimates), timings.times.get(problem, {})
            if names[0] in known:
                continue
            variants = list(known)
            for streams in (False, True):
                own = [name for name in names if name.startswith(model.STREAM) == streams]
                others = [] if known else own[FAVOURITES:SAMPLED_FROM]
                variants += own[:FAVOURITES] + random.Random(problem).sample(others, min(SAMPLED, len(others)))
            variants = list(dict.fromkeys(variants))
            timings.times[problem] = timed(problem, variants, estimates[names[0]], pool)
    finally:
        model.write_timings(path, timings)


if __name__ == "__main__":
    main(*sys.argv[1:])
