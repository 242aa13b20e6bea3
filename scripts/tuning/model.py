"""The Hopper cost model, compiled from this checkout.

A problem is a line such as "bf16 M N K", "fp8 M N K", "bf16 M N K swiglu" or "conv IMAGES CHANNELS SIZE FILTERS TAPS
STRIDE".
"""

import ctypes
import pathlib
import subprocess

ROOT = pathlib.Path(__file__).resolve().parents[2]
SOURCES = ROOT / "src" / "cuda" / "hopper"
KINDS = ["bf16", "int8", "fp8", "fp8_weights", "nvfp4_weights", "conv"]
FINISHES = ["", "gelu", "swiglu", "residual"]

Problem = ctypes.c_int64 * 7


def compiled() -> ctypes.CDLL:
    target = ROOT / "build" / "cost_model.so"
    target.parent.mkdir(exist_ok=True)
    files = [
        pathlib.Path(__file__).with_name("probe.cpp"),
        *(SOURCES / f"{name}.cpp" for name in ("choice", "cost", "planner")),
    ]
    flags = ["-std=c++20", "-O2", "-shared", "-fPIC", f"-I{ROOT / 'include'}", f"-I{ROOT / 'src'}"]
    subprocess.run(["c++", *flags, *map(str, files), "-o", str(target)], check=True)
    library = ctypes.CDLL(str(target))
    library.list_candidates.restype = ctypes.c_char_p
    return library


def described(problem: str, bandwidth: int) -> ctypes.Array[ctypes.c_int64]:
    kind, *words = problem.split()
    if kind != "conv":
        finish = FINISHES.index("".join(words[3:]))
        return Problem(KINDS.index(kind), finish, *map(int, words[:3]), 1, bandwidth)
    images, channels, size, filters, taps, stride = map(int, words)
    pixels = images * ((size + taps // 2 * 2 - taps) // stride + 1) ** 2
    kind = "bf16" if taps == stride == 1 else "conv"
    return Problem(KINDS.index(kind), 0, pixels, filters, channels, taps * taps, bandwidth)


def ranked(library: ctypes.CDLL, problem: str, bandwidth: int) -> dict[str, float]:
    """Each candidate's estimate in nanoseconds, the least first."""
    lines = library.list_candidates(described(problem, bandwidth)).decode().splitlines()
    return dict(sorted(((name, float(time)) for name, time in map(str.split, lines)), key=lambda pair: pair[1]))
