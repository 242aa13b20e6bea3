"""Times the Hopper variants that the cost model favours: sweep.py PROBLEMS > timings.jsonl

PROBLEMS is a file of the lines that model.py describes.
"""

import functools
import json
import math
import pathlib
import random
import statistics
import sys
from collections.abc import Callable

import model
import torch

import tilewright as tw
from tilewright._bench.timing import gpu_timer

VARIANTS, ROUNDS, COLD_BYTES, NANOSECONDS = 16, 5, 130e6, 3e5


def normal(*shape: int, scale: float = 1.0) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda") * scale


def call_for(problem: str) -> Callable[..., torch.Tensor]:
    kind, *words = problem.split()
    if kind == "conv":
        images, channels, size, filters, taps, stride = map(int, words)
        x, w = normal(images, size, size, channels), normal(filters, taps, taps, channels, scale=1 / 64)
        return functools.partial(tw.conv2d, x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2), None, stride, taps // 2)
    m, n, k = map(int, words[:3])
    x, w = normal(m, k), normal(n, k, scale=1 / 64)
    if kind in ("int8", "fp8"):
        dtype = torch.int8 if kind == "int8" else torch.float8_e4m3fn
        (a, a_scale), (q, w_scale) = tw.quantize_rows(x, dtype), tw.quantize_rows(w, dtype)
        return functools.partial(tw.scaled_linear, a, q, a_scale, w_scale)
    weight = w if kind == "bf16" else tw.quantize_weight(w, kind.removesuffix("_weights"))
    activation = {"gelu": "gelu_tanh", "swiglu": "swiglu"}.get(words[-1])
    residual = normal(m, n) if words[-1] == "residual" else None
    return functools.partial(tw.linear, x, weight, activation=activation, residual=residual)


def timed(problem: str, estimates: dict[str, float]) -> dict[str, float]:
    """The median nanoseconds of the best few variants, with inputs that do not stay in L2."""
    before = torch.cuda.memory_allocated()
    calls = [call_for(problem)]
    while len(calls) < 48 and torch.cuda.memory_allocated() - before < COLD_BYTES:
        calls.append(call_for(problem))
    launches = len(calls) * math.ceil(NANOSECONDS / min(estimates.values()) / len(calls))
    timers = {
        name: gpu_timer([functools.partial(call, algo=f"hopper:{name}") for call in calls], launches)
        for name in list(estimates)[:VARIANTS]
    }
    samples: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(ROUNDS):
        for name in random.sample(list(timers), len(timers)):
            samples[name].append(timers[name]() * 1e9)
    return {name: statistics.median(times) for name, times in samples.items()}


def main(problems: str) -> None:
    library, card = model.compiled(), torch.cuda.get_device_properties()
    bandwidth = 250 * card.memory_clock_rate * card.memory_bus_width
    for problem in pathlib.Path(problems).read_text().splitlines():
        times = timed(problem, model.ranked(library, problem, bandwidth))
        print(json.dumps({"problem": problem, "bandwidth": bandwidth, "times": times}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
