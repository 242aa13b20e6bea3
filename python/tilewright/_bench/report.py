"""Running suites, and showing their results as a table, JSON and a plot."""

from __future__ import annotations

import contextlib
import json
import pathlib
import statistics
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from tqdm import tqdm

from tilewright import _native
from tilewright._bench import suites, timing

Results = dict[str, Any]
Writer = Callable[[Results, pathlib.Path], None]

_COLUMNS = "{:17} {:30} {:>10} {:>10} {:>7}  {:10} {:>10} {:>8}  {}"
_HEADING = _COLUMNS.format("suite", "case", "time, us", "TFLOP/s", "GB/s", "peer", "time, us", "speed-up", "result")


def _line(suite: str, row: dict[str, Any]) -> str:
    if "error" in row:
        return f"{suite:17} {row['shape']:30} FAILED: {row['error']}"
    seconds = row["seconds"]["ours"]
    ours = f"{seconds * 1e6:.1f}", f"{row['flops'] / seconds / 1e12:.4g}", f"{row['bytes'] / seconds / 1e9:.1f}"
    peer = ("none", "", "")
    if "peer" in row:
        peer = row["peer"], f"{row['seconds'][row['peer']] * 1e6:.1f}", f"{row['ratio']:.2f}"
    return _COLUMNS.format(suite, row["shape"], *ours, *peer, "correct" if row["correct"] else "WRONG")


def _ratios(suite: dict[str, Any]) -> list[float]:
    return [row["ratio"] for row in suite["rows"] if "ratio" in row and row["correct"]]


def _write_json(results: Results, path: pathlib.Path) -> None:
    path.write_text(json.dumps(results, indent=1) + "\n")


def plot(results: Results, path: pathlib.Path) -> None:
    """A bar for each suite's geometric mean, and a dot for each shape."""
    from matplotlib.figure import Figure

    ratios = {name: found for name, suite in results["suites"].items() if (found := _ratios(suite))}
    figure = Figure(figsize=(8, 1.2 + 0.26 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    labels = []
    for place, (name, found) in enumerate(ratios.items()):
        mean = statistics.geometric_mean(found)
        axes.barh(place, mean, color="#8db4dd", height=0.7)
        axes.plot(found, [place] * len(found), ".", color="#16324f")
        peers = {row["peer"] for row in results["suites"][name]["rows"] if "peer" in row}
        labels.append(f"{name} ({min(peers)})  {mean:.2f}")
    axes.axvline(1, color="#b3402a", linewidth=1)
    axes.set_yticks(range(len(ratios)), labels)
    axes.invert_yaxis()
    axes.set(xlabel="peer's time / Tilewright's time: geometric mean, and each shape", title=results["device"])
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=130)


def row_of(label: str, measure: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    try:
        return {"shape": label, **measure()}
    except (RuntimeError, TypeError, ValueError) as error:  # one shape must not cost the whole run
        return {"shape": label, "correct": False, "error": str(error).partition("\n")[0]}


def _run(work: suites.Work, kind: str, results: Results) -> None:
    total = sum(map(len, work.values()))
    with tqdm(total=total, unit="case", leave=False, disable=None) as progress:
        for name, builders in work.items():
            rows = results["suites"].setdefault(name, {"rows": []})["rows"]
            for label, build in builders.items():
                rows.append(row_of(label, partial(timing.measure, build, kind, timing.THOROUGH)))
                progress.write(_line(name, rows[-1]))
                progress.update()


def _name_of(device: str, kind: str) -> str:
    if kind == "cuda":
        return torch.cuda.get_device_name(device)
    name = next(
        found[0][1] for backend, _, found in _native.backends() if backend == ("metal" if kind == "mps" else kind)
    )
    return name if kind == "mps" else f"{name}, {torch.get_num_threads()} threads"


def heading(device: str) -> Results:
    """Prints what is measured, and returns that."""
    name = _name_of(device, torch.device(device).type)
    print(f"{name}; Tilewright {_native.version}, PyTorch {torch.__version__}", flush=True)
    return {"device": name, "tilewright": _native.version, "torch": torch.__version__}


def on_device(device: str, run: Callable[[str], None], tunes_cudnn: bool) -> int:
    """Gives `run` the type of the device, which is then PyTorch's default. It returns 130 if that was interrupted."""
    kind = torch.device(device).type
    torch.manual_seed(0)
    with contextlib.ExitStack() as settings:
        settings.enter_context(torch.device(device))
        if kind == "cuda":
            settings.enter_context(torch.cuda.device(device))
            settings.enter_context(torch.backends.cudnn.flags(enabled=True, benchmark=tunes_cudnn))
            settings.enter_context(torch._dynamo.config.patch(cache_size_limit=256))
        try:
            run(kind)
        except KeyboardInterrupt:  # what was measured is still written
            return 130
    return 0


def write(results: Results, json_path: pathlib.Path | None, plot_path: pathlib.Path | None, draw: Writer) -> int:
    status = 0
    for option, path, writer in (("--json", json_path, _write_json), ("--plot", plot_path, draw)):
        try:
            if path is not None:
                writer(results, path)
        except OSError as error:
            print(f"tilewright: {option} {path} cannot be written: {error.strerror or error}", file=sys.stderr)
            status = 2
    return status


def bench(work: suites.Work, device: str, json_path: pathlib.Path | None, plot_path: pathlib.Path | None) -> int:
    results: Results = heading(device) | {"suites": {}}
    print(_HEADING, flush=True)
    status = on_device(device, lambda kind: _run(work, kind, results), tunes_cudnn=True)
    for suite_name, suite in results["suites"].items():
        if found := _ratios(suite):
            suite |= {"geomean": statistics.geometric_mean(found), "worst": min(found)}
            print(f"{suite_name}: speed-up {suite['geomean']:.2f} by geometric mean, {suite['worst']:.2f} at worst")
    status = write(results, json_path, plot_path, plot) or status
    return status or int(not all(row["correct"] for suite in results["suites"].values() for row in suite["rows"]))
