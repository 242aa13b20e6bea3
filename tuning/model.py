"""The cost models, compiled from this checkout, and the files of problems and timings beside this one."""

import ctypes
import functools
import pathlib
import subprocess
from typing import NamedTuple

HERE = pathlib.Path(__file__).resolve().parent
ROOT = HERE.parent
HOST = ROOT / "src" / "cuda" / "gemm" / "sm90" / "host"
STREAM_HOST = ROOT / "src" / "kernels" / "gemm" / "stream" / "host"
STREAM = "stream:"  # This marks the variants and the constants that are not Hopper's.


class Timings(NamedTuple):
    """One card's nanoseconds, by problem and then by variant."""

    bandwidth: float
    times: dict[str, dict[str, float]]


def build() -> pathlib.Path:
    target = ROOT / "build" / "cost_model.so"
    target.parent.mkdir(exist_ok=True)
    sources = [HERE / "probe.cpp", *(ROOT / "src" / "core" / f"{name}.cpp" for name in ("errors", "staging", "views"))]
    sources += [
        HOST / f"{name}.cpp" for name in ("can_implement", "cost_model", "kernel_config", "problem_key", "search")
    ]
    sources += [STREAM_HOST / "config.cpp", STREAM_HOST / "cost_model.cpp"]
    flags = ["-std=c++20", "-O2", "-shared", "-fPIC", f"-I{ROOT / 'include'}", f"-I{ROOT / 'src'}"]
    subprocess.run(["c++", *flags, *map(str, sources), "-o", str(target)], check=True)
    return target


@functools.cache
def library() -> ctypes.CDLL:
    probe = ctypes.CDLL(str(build()))
    probe.list_constants.restype = probe.list_candidates.restype = ctypes.c_char_p
    probe.list_candidates.argtypes = [ctypes.c_char_p, ctypes.c_double]
    probe.add_row.argtypes = [ctypes.c_char_p, ctypes.c_double, ctypes.c_char_p]
    return probe


def _table(lines: bytes) -> dict[str, float]:
    return {name: float(value) for name, value in map(str.split, lines.decode().splitlines())}


def guesses() -> dict[str, float]:
    """The value from which the fit starts each constant."""
    return _table(library().list_constants())


def ranked(problem: str, bandwidth: float) -> dict[str, float]:
    """Each candidate's estimate in nanoseconds, the least first."""
    return dict(
        sorted(_table(library().list_candidates(problem.encode(), bandwidth)).items(), key=lambda pair: pair[1])
    )


def read_problems(name: str) -> list[str]:
    return [line for line in (HERE / name).read_text().splitlines() if line and not line.startswith("#")]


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
