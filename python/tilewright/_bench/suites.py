"""Choosing among the suites that the operations define."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from tilewright._bench.cases import Case
from tilewright._frameworks import Shape
from tilewright.ops import OPS

Work = dict[str, dict[str, Callable[[], Case]]]  # The keys are a suite's name, and then a case's label.

SUITES = {name: suite for op in OPS.values() for name, suite in op.suites.items()}


def select(names: list[str], shapes: list[Shape] | None, on_gpu: bool) -> Work:
    work: Work = {}
    for name in names or (["dense"] if shapes else [name for name in SUITES if name != "quick"]):
        if name not in SUITES:
            raise ValueError(f"no suite {name!r}: choose from {', '.join(SUITES)}")
        suite = SUITES[name]
        if any(len(shape) != len(suite.fields.split(",")) for shape in shapes or ()):
            raise ValueError(f"--shape must be {suite.fields} for suite {name}")
        work[name] = {
            f"{kind} {','.join(map(str, shape))}": partial(builder, *shape)
            for kind, builder in suite.builders.items()
            for shape in shapes or (suite.gpu_shapes if on_gpu else suite.cpu_shapes)
        }
    return work
