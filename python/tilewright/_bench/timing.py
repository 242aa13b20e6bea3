"""Paired timing. Contenders take turns in shuffled order, and the median of the paired ratios counts."""

from __future__ import annotations

import contextlib
import math
import random
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright._bench.cases import Call, Case
from tilewright._torch import mps

Timer = Callable[[], float]

_LEAST_ROUNDS, _MOST_ROUNDS = 3, 25


class Effort(NamedTuple):
    cold_bytes: float  # A GPU cycles through copies of the inputs that take this much.
    most_copies: int
    graph_seconds: float  # A replay takes about this long at the card's peak rates.
    seconds: float  # No further round starts after this.


# A model reads 1.2 GB before it returns to a weight. A few times the L2 cache is not enough: kernels that stream their
# weights are then timed some percent faster than they run in a model. That matters little to a search for cliffs.
THOROUGH = Effort(1.2e9, 48, 4e-3, 2.0)
QUICK = Effort(2e8, 8, 1e-4, 0.02)


def gpu_timer(calls: list[Call], launches: int) -> Timer:
    graph, outputs = torch.cuda.CUDAGraph(), {}
    with torch.cuda.graph(graph):
        for launch in range(launches):
            outputs[launch % len(calls)] = calls[launch % len(calls)]()  # kept alive, so that outputs rotate too
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

    def seconds() -> float:
        graph.replay()  # settles the clocks, and hides the launch of the timed replay
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / launches

    return seconds


def _mps_timer(calls: list[Call]) -> Timer:
    """There are no graphs to replay, so this includes whatever time the GPU spends waiting for the host."""

    def seconds() -> float:
        torch.mps.synchronize()
        start = time.perf_counter()
        for call in calls:
            call()
        torch.mps.synchronize()
        return (time.perf_counter() - start) / len(calls)

    return seconds


def _cpu_timer(calls: list[Call]) -> Timer:
    def seconds() -> float:
        time.sleep(0.02)  # lets the previous contender's threads stop spinning
        start = time.perf_counter()
        for call in calls:
            call()
        return (time.perf_counter() - start) / len(calls)

    return seconds


def _matches(actual: Tensor, expected: Tensor, case: Case) -> bool:
    """Close as a whole, and in every element. Rounding to bf16 alone costs 1.7e-3, and rounding x to E4M3 2.7e-2."""
    is_exact = actual.dtype == torch.float32 and not case.uses_tf32
    tolerance = case.products * (4e-2 if case.rounds_input else 1e-5 if is_exact else 4e-3)
    error, size = (actual.double() - expected).abs(), expected.abs()
    return bool(error.norm() <= tolerance * size.norm() and (error <= 8 * tolerance * (size + size.mean())).all())


def _accepts(peer: Call) -> bool:
    try:
        peer()
    except RuntimeError:  # as PyTorch's 8-bit products do with odd shapes
        return False
    return True


def _fastest(peers: dict[str, Timer]) -> str:
    """It is chosen on samples of its own, since the lower of two noisy medians would flatter it."""
    if len(peers) == 1:
        return next(iter(peers))
    return min(peers, key=lambda name: statistics.median(peers[name]() for _ in range(3)))


def measure(build: Callable[[], Case], kind: str, effort: Effort) -> dict[str, Any]:
    """`kind` is the type of PyTorch's default device, on which `build` makes its tensors."""
    first = build()
    with mps.Float64OnCpu() if kind == "mps" else contextlib.nullcontext():
        expected = first.expected()
    actual = mps.on_cpu(first.ours()) if kind == "mps" else first.ours()
    correct = _matches(actual, expected, first)
    row: dict[str, Any] = {"flops": first.flops, "bytes": first.bytes, "correct": correct}
    copies = min(effort.most_copies, math.ceil(effort.cold_bytes / first.bytes)) if kind != "cpu" else 2
    every = [first, *(build() for _ in range(copies - 1))]
    estimate = max(first.flops / 700e12, first.bytes / 3e12, 2e-6)
    launches = copies * max(1, min(400 // copies, round(effort.graph_seconds / estimate / copies)))

    def timer(calls: list[Call]) -> Timer:
        for call in calls:
            call()
        if kind == "cuda":
            return gpu_timer(calls, launches)
        return _mps_timer(calls) if kind == "mps" else _cpu_timer(calls)

    peers = {name: timer([case.peers[name] for case in every]) for name, peer in first.peers.items() if _accepts(peer)}
    timers = {"ours": timer([case.ours for case in every])}
    if peers:
        row["peer"] = _fastest(peers)
        timers[row["peer"]] = peers[row["peer"]]
    samples: dict[str, list[float]] = {name: [] for name in timers}
    deadline = time.perf_counter() + effort.seconds
    for turn in range(_MOST_ROUNDS):
        if turn >= _LEAST_ROUNDS and time.perf_counter() > deadline:
            break
        for name in random.Random(turn).sample(list(timers), len(timers)):
            samples[name].append(timers[name]())
    row["seconds"] = {name: statistics.median(times) for name, times in samples.items()}
    if peers:
        pairs = zip(samples[row["peer"]], samples["ours"], strict=True)
        row["ratio"] = statistics.median(theirs / ours for theirs, ours in pairs)
    return row
