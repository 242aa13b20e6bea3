"""Times one layer of Qwen3-30B-A3B's experts over many tokens, with even and skewed routing, and shows its scratch.

Even routing deals the slots to the experts in turn. Zipf routing draws each token's experts with odds of 1 / rank, and
hot routing sends every token to the same k. On a GPU each call is replayed from a CUDA graph.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch

import tilewright as tw

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="cuda")
parser.add_argument("--weights", help="a packed format, in place of bf16")
parser.add_argument("--algo")
parser.add_argument("--tokens", type=int, nargs="+", default=[8192, 16384, 40960, 81920])
parser.add_argument("--layer", type=int, nargs=4, default=[128, 8, 2048, 768], metavar=("E", "k", "H", "I"))
args = parser.parse_args()
EXPERTS, SLOTS, HIDDEN, INNER = args.layer
ROUNDS = 9


def routings(tokens: int) -> dict[str, torch.Tensor]:
    odds = 1 / torch.arange(1, EXPERTS + 1)
    return {
        "even": torch.arange(tokens * SLOTS).view(tokens, SLOTS) % EXPERTS,
        "zipf": torch.multinomial(odds.expand(tokens, EXPERTS), SLOTS),
        "hot": torch.arange(SLOTS).repeat(tokens, 1),
    }


def timer(call: Callable[[], object]) -> Callable[[], float]:
    call()
    wait: Callable[[], None] = torch.cpu.synchronize
    if args.device != "cpu":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            call()
        call, wait = graph.replay, torch.cuda.synchronize

    def seconds() -> float:
        wait()
        start = time.perf_counter()
        for _ in range(3):
            call()
        wait()
        return (time.perf_counter() - start) / 3

    return seconds


def stack(n: int, k: int, gated: bool) -> torch.Tensor | tw.PackedWeight:
    dense = torch.randn(EXPERTS, n, k, dtype=torch.bfloat16) * k**-0.5
    return tw.quantize_weight(dense, args.weights, gated=gated) if args.weights else dense


def report(tokens: int, stacks: list[torch.Tensor | tw.PackedWeight]) -> None:
    """The routings take turns in one graph, which reads its ids from the device."""
    x, shares = torch.randn(tokens, HIDDEN, dtype=torch.bfloat16), torch.rand(tokens, SLOTS)
    choices = routings(tokens)
    ids = choices["even"].clone()
    seconds = timer(lambda: tw.moe(x, stacks[0], stacks[1], ids, shares, algo=args.algo))
    samples: dict[str, list[float]] = {name: [] for name in choices}
    for _ in range(ROUNDS):
        for name, chosen in choices.items():
            ids.copy_(chosen)
            samples[name].append(seconds())
    even, zipf, hot = map(statistics.median, samples.values())
    scratch = tw.explain(tw.moe, x, *stacks, ids, shares, algo=args.algo).workspace_bytes
    times = f"{even * 1e3:9.3f} {even * 1e9 / tokens:9.1f} {zipf / even:9.2f} {hot / even:9.2f}"
    print(f"{tokens:7} {times} {scratch / 1e6:11.1f} {scratch / (tokens * SLOTS):11.0f}")


with torch.device(args.device):
    torch.manual_seed(0)
    weights = [stack(2 * INNER, HIDDEN, gated=True), stack(HIDDEN, INNER, gated=False)]
    print(" tokens   even ms  ns/token zipf/even  hot/even  scratch MB  bytes/slot")
    for count in args.tokens:
        report(count, weights)
