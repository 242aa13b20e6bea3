"""Times the variants of every problem on this card: sweep.py [indexed/]timings/CARD.tsv [PATTERN]

It times the variants that the model likes best, and a seeded sample of the next ones, with weights that come from
memory. Problems that are already in the file are timed again only if the model's choice is missing there; delete the
file after a change to the kernel. PATTERN is a regular expression that picks problems.
"""

import functools
import itertools
import math
import pathlib
import random
import re
import statistics
import sys
from collections.abc import Callable

import model
import torch
from calls import Call, Pool, copier_of

import tilewright as tw

FAVOURITES, SAMPLED, SAMPLED_FROM = 14, 6, 60
ROUNDS, NEAR, HOPELESS = 3, 1.2, 3  # The last two are ratios to the least time, and to the least estimate.
COLD_BYTES, MOST_COPIES = 1.2e9, 48
LEAST_NANOSECONDS, MOST_NANOSECONDS = 2e5, 5e5  # A call that takes the second for fewer bytes is not bound by memory.
HOST_NANOSECONDS = 8e4  # The host can delay an eager call by this.

Algos = dict[str, list[str]]  # A variant's time is that of the fastest of these.


def other_routes(call: Call) -> list[str]:
    """One call of each shows which are far too slow to be worth timing."""
    algos = tw.explain(call.func, *call.args, **call.keywords).algos
    routes = [name for name in algos if ":" not in name and name != "indexed"]
    for name in routes:
        call(algo=name)  # This loads the kernel and plans the call.
    times = nanoseconds_of([functools.partial(call, algo=name) for name in routes])
    return [name for name, time in zip(routes, times, strict=True) if time < 2 * min(times) + HOST_NANOSECONDS]


def captured(calls: list[Call], algo: str, pool: Pool) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool.graph.pool())
    for call in calls:
        call(algo=algo)
    graph.capture_end()
    return graph


def nanoseconds_of(steps: list[Callable[[], object]]) -> list[float]:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(len(steps) + 1)]
    events[0].record()
    for step, event in zip(steps, events[1:], strict=True):
        step()
        event.record()
    events[-1].synchronize()
    return [start.elapsed_time(end) * 1e6 for start, end in itertools.pairwise(events)]


def timed(graphs: dict[str, torch.cuda.CUDAGraph]) -> dict[str, float]:
    """The better of two replays shows which are near the fastest. Only those are worth more rounds."""
    samples: dict[str, list[float]] = {name: [] for name in graphs}

    def run(names: list[str], rounds: int) -> None:
        order = [name for _ in range(rounds) for name in random.sample(names, len(names))]
        # The GPU waits for the host before the first replay, so that one does not count.
        times = nanoseconds_of([graphs[name].replay for name in [order[-1], *order]])
        for name, time in zip(order, times[1:], strict=True):
            samples[name].append(time)

    run(list(graphs), 2)
    for times in samples.values():
        times.remove(max(times))
    least = min(times[0] for times in samples.values())
    run([name for name, times in samples.items() if times[0] < NEAR * least], ROUNDS - 1)
    return {name: statistics.median(times) for name, times in samples.items()}


def prepared(route: str, problem: str, variants: list[str], estimate: float, pool: Pool) -> tuple[list[Call], Algos]:
    size, make = copier_of(problem, pool)
    copies = min(MOST_COPIES, math.ceil(COLD_BYTES / size), math.ceil(MOST_NANOSECONDS / estimate))
    calls = [make() for _ in range(copies)] * math.ceil(LEAST_NANOSECONDS / estimate / copies)
    algos = {name: [name if name.startswith(model.STREAM) else f"{route}:{name}"] for name in variants}
    if model.OTHER in algos:
        algos[model.OTHER] = other_routes(calls[0])
    return calls, algos


def time_variants(calls: list[Call], algos: Algos, pool: Pool) -> dict[str, float]:
    times = timed({algo: captured(calls, algo, pool) for names in algos.values() for algo in names})
    return {name: min(times[algo] for algo in names) / len(calls) for name, names in algos.items()}


def main(file: str, pattern: str = "") -> None:
    path, card = pathlib.Path(file).resolve(), torch.cuda.get_device_properties()
    (family,) = (family for family in model.FAMILIES if family.folder == path.parents[1])
    timings = model.Timings(250 * card.memory_clock_rate * card.memory_bus_width, {})
    if path.exists():
        timings = model.read_timings(path)
    pool = Pool()
    torch.cuda.synchronize()
    torch.cuda.set_stream(torch.cuda.Stream())
    try:
        for problem in family.problems("held_out.txt") + family.problems("problems.txt"):
            if not re.search(pattern, problem):
                continue
            estimates = family.ranked(problem, timings.bandwidth)
            names, known = list(estimates), timings.times.get(problem, {})
            if not names or names[0] in known:
                continue
            variants = list(known)
            for is_rival in (False, True):
                own = [name for name in names if name.startswith((model.STREAM, model.OTHER)) == is_rival]
                own[1:] = [name for name in own[1:] if estimates[name] < HOPELESS * estimates[names[0]]]
                others = [] if known else own[FAVOURITES:SAMPLED_FROM]
                variants += own[:FAVOURITES] + random.Random(problem).sample(others, min(SAMPLED, len(others)))
            calls, algos = prepared(family.route, problem, list(dict.fromkeys(variants)), estimates[names[0]], pool)
            timings.times[problem] = time_variants(calls, algos, pool)
    finally:
        model.write_timings(path, timings)


if __name__ == "__main__":
    main(*sys.argv[1:])
