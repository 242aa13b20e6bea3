"""Times the variants of every problem on this card: sweep.py [indexed/]timings/CARD.tsv [PATTERN]

It times the variants that the model likes best, and a seeded sample of the next ones, with weights that come from
memory. Problems that are already in the file are timed again only if the model's choice is missing there; delete the
file after a change to the kernel. PATTERN is a regular expression that picks problems.
"""

import itertools
import math
import pathlib
import random
import re
import statistics
import sys

import model
import torch
from calls import Call, Pool, copier_of

import tilewright as tw

FAVOURITES, SAMPLED, SAMPLED_FROM = 14, 6, 60
ROUNDS, COLD_BYTES, MOST_COPIES, LEAST_NANOSECONDS = 3, 1.2e9, 48, 3e5
HOST_MILLISECONDS = 0.08  # The host can delay an eager call by this.


def other_routes(call: Call) -> list[str]:
    """One call of each shows which are far too slow to be worth timing."""
    algos = tw.explain(call.func, *call.args, **call.keywords).algos
    routes = [name for name in algos if ":" not in name and name != "indexed"]
    for name in routes:
        call(algo=name)  # This loads the kernel and plans the call.
    events = [torch.cuda.Event(enable_timing=True) for _ in range(len(routes) + 1)]
    events[0].record()
    for name, event in zip(routes, events[1:], strict=True):
        call(algo=name)
        event.record()
    events[-1].synchronize()
    times = [start.elapsed_time(end) for start, end in itertools.pairwise(events)]
    return [name for name, time in zip(routes, times, strict=True) if time < 2 * min(times) + HOST_MILLISECONDS]


def timed(calls: list[Call], algos: list[str], pool: Pool) -> dict[str, float]:
    graphs = {name: torch.cuda.CUDAGraph() for name in algos}
    for name, graph in graphs.items():
        graph.capture_begin(pool.graph.pool())
        for call in calls:
            call(algo=name)
        graph.capture_end()
    for graph in graphs.values():
        graph.replay()
    order = [name for _ in range(ROUNDS) for name in random.sample(algos, len(algos))]
    events = [torch.cuda.Event(enable_timing=True) for _ in range(len(order) + 1)]
    events[0].record()
    for name, event in zip(order, events[1:], strict=True):
        graphs[name].replay()
        event.record()
    events[-1].synchronize()
    samples: dict[str, list[float]] = {name: [] for name in algos}
    for name, start, end in zip(order, events, events[1:], strict=False):
        samples[name].append(start.elapsed_time(end) * 1e6 / len(calls))
    return {name: statistics.median(times) for name, times in samples.items()}


def time_variants(route: str, problem: str, variants: list[str], estimate: float, pool: Pool) -> dict[str, float]:
    size, make = copier_of(problem, pool)
    calls = [make() for _ in range(min(MOST_COPIES, math.ceil(COLD_BYTES / size)))]
    calls *= math.ceil(LEAST_NANOSECONDS / estimate / len(calls))
    algos = {name: [name if name.startswith(model.STREAM) else f"{route}:{name}"] for name in variants}
    if model.OTHER in algos:
        algos[model.OTHER] = other_routes(calls[0])
    times = timed(calls, [algo for names in algos.values() for algo in names], pool)
    return {name: min(times[algo] for algo in names) for name, names in algos.items()}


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
                others = [] if known else own[FAVOURITES:SAMPLED_FROM]
                variants += own[:FAVOURITES] + random.Random(problem).sample(others, min(SAMPLED, len(others)))
            variants = list(dict.fromkeys(variants))
            timings.times[problem] = time_variants(family.route, problem, variants, estimates[names[0]], pool)
    finally:
        model.write_timings(path, timings)


if __name__ == "__main__":
    main(*sys.argv[1:])
