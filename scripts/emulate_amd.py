"""Runs the library's real AMD code objects in tinygrad's instruction emulator, and compares each element with NumPy.

It needs the Python package built with TILEWRIGHT_HIP=ON, ml_dtypes, and clang, with which tinygrad compiles.
docs/backends.md lists three corrections that the emulator needs for CDNA.
"""

from __future__ import annotations

import argparse
import faulthandler
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from emulated_hip import POISON, TARGETS, Array, Emulator
from ml_dtypes import bfloat16, float8_e4m3fn

import tilewright as tw

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
INPUTS = {"bf16": bfloat16, "fp16": np.float16, "int8": np.int8}


class Case(NamedTuple):
    target: str
    algo: str
    input: str
    weight: str
    shape: tuple[int, int, int]  # M, N and K

    def __str__(self) -> str:
        return f"{self.target} {self.algo} {self.input} {self.weight}"


# Each weight with each input type. mxfp4 exceeds fp16's range, so neither route takes that pair.
OPERANDS = [
    (input, weight)
    for input in ("bf16", "fp16")
    for weight in ("dense", "int4", "nvfp4", "mxfp4", "int8", "fp8")
    if (input, weight) != ("fp16", "mxfp4")
]
UNPACKED = [("bf16", "dense"), ("fp16", "dense"), ("int8", "dense")]
# Every shape has several blocks and ragged edges. The emulator lacks `global_load_lds`, so `pingpong` skips gfx950.
CASES = [
    *(Case(target, "stream", *operands, (13, 72, 1152)) for target in TARGETS for operands in OPERANDS),
    *(Case("gfx942", "pingpong:128x128", *operands, (130, 136, 384)) for operands in [*OPERANDS, UNPACKED[-1]]),
    *(Case("gfx942", "pingpong:256x256", *operands, (260, 200, 336)) for operands in UNPACKED),
    Case("gfx942", "pingpong:128x128_split2", "bf16", "dense", (130, 72, 2048)),
    *(Case(target, "direct", "bf16", weight, (70, 72, 128)) for target in TARGETS for weight in ("dense", "int4")),
]


def checkpoint(format: str, n: int, k: int, random: np.random.Generator) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """`pack_weight`'s tensors, and the weight that they stand for. Scales are powers of two, so sums are exact."""

    def scales(group: int) -> tuple[np.ndarray, np.ndarray]:
        scale = 2.0 ** random.integers(-1, 2, (n, k // group))
        return scale, scale.repeat(group, axis=1)

    if format in ("int8", "fp8"):
        values = random.integers(-128, 128, (n, k)).astype(np.int8 if format == "int8" else float8_e4m3fn)
        scale, spread = scales(k)
        return {"data": values, "scale": scale.astype(np.float32)}, values.astype(np.float64) * spread
    codes = random.integers(0, 16, (n, k))
    data = (codes[:, 0::2] | codes[:, 1::2] << 4).astype(np.uint8)
    if format == "int4":
        scale, spread = scales(128)
        zeros = random.integers(0, 16, scale.shape)
        tensors = {"data": data, "scale": scale.astype(np.float32), "zero_point": zeros.astype(np.uint8)}
        return tensors, (codes - zeros.repeat(128, axis=1)) * spread
    scale, spread = scales(16 if format == "nvfp4" else 32)
    stored = scale.astype(float8_e4m3fn) if format == "nvfp4" else (np.log2(scale) + 127).astype(np.uint8)
    return {"data": data, "scale": stored}, E2M1[codes] * spread


def fault_of(case: Case) -> str | None:
    """Runs the product twice, since fp32 outputs show every bit of a sum and 16-bit ones have their own stores."""
    device, dtype, (m, n, k) = TARGETS.index(case.target), INPUTS[case.input], case.shape
    random = np.random.default_rng(0)
    x, bias = random.integers(-3, 4, (m, k)), random.integers(-8, 9, n)
    weight: Any
    if case.weight == "dense":
        values = random.integers(-3, 4, (n, k))
        weight = Array.of(values.astype(dtype), device)
    else:
        tensors, values = checkpoint(case.weight, n, k, random)
        weight = tw.pack_weight(format=case.weight, **{key: Array.of(part, device) for key, part in tensors.items()})
    half = bfloat16 if case.input == "int8" else dtype
    rows, offsets = Array.of(x.astype(dtype), device), Array.of(bias.astype(half), device)
    for out_dtype in (np.float32, half):
        out = Array((m, n), out_dtype, device)
        if case.input == "int8":
            one = Array.of(np.ones(1, np.float32), device)
            tw.scaled_linear(rows, weight, one, one, offsets, out=out, algo=case.algo)
        else:
            tw.linear(rows, weight, offsets, out=out, algo=case.algo)
        expected = (x @ values.T.astype(np.float64) + bias).astype(out_dtype)
        if len(wrong := np.argwhere(out.values != expected)):
            row, column = wrong[0]
            first = f"[{row}, {column}] is {out.values[row, column]}, not {expected[row, column]}"
            return f"{len(wrong)} of {m * n} {out.dtype} elements are wrong: {first}"
        if any((margin != POISON).any() for margin in out.margins):
            return "it wrote outside the output"
    return None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tinygrad", type=Path, help="a checkout of tinygrad's repository")
    parser.add_argument("words", nargs="*", help="run only the cases whose names have all these, such as gfx942 int4")
    arguments = parser.parse_args()
    cases = [case for case in CASES if all(word in str(case) for word in arguments.words)]
    if not cases:
        parser.error(f"no case has the words {' '.join(arguments.words)}: the first is named '{CASES[0]}'")
    try:
        emulator = Emulator(arguments.tinygrad)
    except FileNotFoundError as error:
        parser.error(str(error))
    faulthandler.enable()  # The emulator reads host memory unchecked, so a wild address ends the process.
    faults = 0
    for case in cases:
        emulator.kernels.clear()
        emulator.failure = ""
        try:
            fault = fault_of(case)
        except (RuntimeError, ValueError) as error:
            fault = emulator.failure or str(error)
        faults += fault is not None
        print(f"{case}: {fault or 'exact'} ({', '.join(dict.fromkeys(emulator.kernels))})", flush=True)
    print(f"{len(cases)} cases, {faults} faults")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
