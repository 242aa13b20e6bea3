"""The cliff finder: random problems beside PyTorch, printed worst first, then by kind, and then as a histogram."""

from __future__ import annotations

import bisect
import collections
import pathlib
import statistics
from functools import partial
from typing import Any

from tqdm import tqdm

from tilewright._bench import report, timing
from tilewright._bench.problems import draw_problems

Row = dict[str, Any]

_EDGES = (0.3, 0.45, 0.6, 0.75, 0.9, 1.0, 1.15, 1.5, 2.0, 3.0)
_BINS = [f"below {_EDGES[0]}", *(f"{edge} or more" for edge in _EDGES)]
_BAR = 50


def _ratio(row: Row) -> float:
    """A wrong result is worse than any slow one."""
    return row["ratio"] if row["correct"] else 0.0


def _histogram(rows: list[Row]) -> list[int]:
    counts = collections.Counter(bisect.bisect_right(_EDGES, _ratio(row)) for row in rows)
    return [counts[place] for place in range(len(_BINS))]


def _line(row: Row) -> str:
    if "error" in row:
        return f"{'FAILED':>8} {'':21}  {row['kind']:34} {row['shape']}: {row['error']}"
    ours, theirs = (row["seconds"][name] * 1e6 for name in ("ours", row["peer"]))
    ratio = f"{row['ratio']:.2f}" if row["correct"] else "WRONG"
    return f"{ratio:>8} {ours:10.1f} {theirs:10.1f}  {row['kind']:34} {row['shape']}"


def _print(rows: list[Row]) -> None:
    print(f"speed-up {'ours, us':>10} {'peer, us':>10}  {'kind':34} problem", *map(_line, rows), sep="\n")
    kinds = collections.defaultdict(list)
    for row in rows:
        kinds[row["kind"]].append(_ratio(row))
    print(f"\n{'kind':34} problems below 0.9 median  worst")
    for kind, ratios in kinds.items():
        slow = sum(ratio < 0.9 for ratio in ratios)
        print(f"{kind:34} {len(ratios):8} {slow:9} {statistics.median(ratios):6.2f} {ratios[0]:6.2f}")
    print()
    counts = _histogram(rows)
    for name, count in zip(_BINS, counts, strict=True):
        print(f"{name:>12} {count:5} {'#' * -(-count * _BAR // max(counts))}")
    fast = sum(_ratio(row) >= 0.9 for row in rows)
    print(
        f"{fast / len(rows):.1%} of {len(rows)} problems run at 0.9 or better; the worst runs at {_ratio(rows[0]):.2f}"
    )


def _plot(results: report.Results, path: pathlib.Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(_BINS, _histogram(results["problems"]), color="#8db4dd"))
    axes.set(xlabel="problems", ylabel="PyTorch's time / Tilewright's time", title=results["device"])
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=130)


def find(count: int, seed: int, device: str, json_path: pathlib.Path | None, plot_path: pathlib.Path | None) -> int:
    rows: list[Row] = []

    def run(kind: str) -> None:
        for problem in tqdm(draw_problems(count, seed, kind != "cpu"), unit="problem", leave=False, disable=None):
            row = report.row_of(problem.label, partial(timing.measure, problem.build, kind, timing.QUICK))
            if "ratio" in row or not row["correct"]:  # PyTorch refuses a few.
                rows.append({"kind": problem.kind} | row)

    results = report.heading(device) | {"seed": seed, "problems": rows}
    status = report.on_device(device, run, tunes_cudnn=False)
    rows.sort(key=_ratio)
    if rows:
        _print(rows)
    status = report.write(results, json_path, plot_path, _plot) or status
    return status or int(not all(row["correct"] for row in rows))
