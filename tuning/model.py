"""The cost models, compiled from this checkout, and the files of problems and timings beside this one."""

import ctypes
import dataclasses
import functools
import pathlib
import subprocess
from typing import NamedTuple

HERE = pathlib.Path(__file__).resolve().parent
ROOT = HERE.parent
STREAM = "stream:"  # This marks the variants and the constants that are not Hopper's.
OTHER = "other"  # This stands for the fastest route but `indexed`.


class Timings(NamedTuple):
    """One card's nanoseconds, by problem and then by variant."""

    bandwidth: float
    times: dict[str, dict[str, float]]


class Model(NamedTuple):
    folder: str  # Its sources, and its fitted headers, are in this folder of src.
    sources: tuple[str, ...]
    namespace: str
    variable: str
    prefix: str = ""


def _table(lines: bytes) -> dict[str, float]:
    return {name: float(value) for name, value in map(str.split, lines.decode().splitlines())}


@dataclasses.dataclass
class Family:
    """Models that are fitted together, the first with a correction. The folder has their probe, problems and times."""

    route: str
    folder: pathlib.Path
    models: list[Model]

    def build(self) -> pathlib.Path:
        target = ROOT / "build" / f"{self.route}_model.so"
        target.parent.mkdir(exist_ok=True)
        names = [f"core/{name}" for name in ("errors", "staging", "views")]
        names += [f"{model.folder}/{name}" for model in self.models for name in model.sources]
        sources = [self.folder / "probe.cpp", *(ROOT / "src" / f"{name}.cpp" for name in names)]
        flags = ["-std=c++20", "-O2", "-shared", "-fPIC", f"-I{ROOT / 'include'}", f"-I{ROOT / 'src'}"]
        subprocess.run(["c++", *flags, *map(str, sources), "-o", str(target)], check=True)
        return target

    @functools.cached_property
    def library(self) -> ctypes.CDLL:
        probe = ctypes.CDLL(str(self.build()))
        probe.list_constants.restype = probe.list_candidates.restype = ctypes.c_char_p
        probe.list_candidates.argtypes = [ctypes.c_char_p, ctypes.c_double]
        probe.add_row.argtypes = [ctypes.c_char_p, ctypes.c_double, ctypes.c_char_p]
        return probe

    def guesses(self) -> dict[str, float]:
        """The value from which the fit starts each constant."""
        return _table(self.library.list_constants())

    def ranked(self, problem: str, bandwidth: float) -> dict[str, float]:
        """Each candidate's estimate in nanoseconds, the least first."""
        estimates = _table(self.library.list_candidates(problem.encode(), bandwidth))
        return dict(sorted(estimates.items(), key=lambda pair: pair[1]))

    def problems(self, name: str) -> list[str]:
        return [line for line in (self.folder / name).read_text().splitlines() if line and not line.startswith("#")]


_HOPPER = "can_implement", "cost_model", "kernel_config", "problem_key", "search"
FAMILIES = [
    Family(
        "hopper",
        HERE,
        [
            Model("cuda/gemm/sm90/host", _HOPPER, "cuda::sm90", "CostConstants kFittedConstants"),
            Model(
                "kernels/gemm/stream/host", ("config", "cost_model"), "gpu", "StreamConstants kStreamConstants", STREAM
            ),
        ],
    ),
    Family(
        "indexed",
        HERE / "indexed",
        [
            Model(
                "cuda/gemm/indexed/host",
                ("config", "cost_model", "describe"),
                "cuda::indexed",
                "CostConstants kFittedConstants",
            )
        ],
    ),
]


def read_timings(path: pathlib.Path) -> Timings:
    """The first line is the card's bytes a second. Each other has a problem and "variant time" fields, between tabs."""
    bandwidth, *lines = path.read_text().splitlines()
    rows = (line.split("\t") for line in lines)
    return Timings(float(bandwidth), {problem: _table("\n".join(fields).encode()) for problem, *fields in rows})


def write_timings(path: pathlib.Path, timings: Timings) -> None:
    lines = [
        "\t".join([problem, *(f"{name} {time:.0f}" for name, time in sorted(times.items(), key=lambda pair: pair[1]))])
        for problem, times in timings.times.items()
    ]
    path.write_text("\n".join([f"{timings.bandwidth:.4g}", *lines, ""]))
