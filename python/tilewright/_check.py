"""`tilewright check`: every output of every operation and algo on this machine, against the float64 reference."""

from __future__ import annotations

import inspect
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tilewright import PackedWeight, explain
from tilewright._frameworks import dtype_name
from tilewright._torch import mps
from tilewright.ops import OPS
from tilewright.ops._definition import Check, Op
from tilewright.ops._formats import dequantize
from tilewright.ops._packing import PACKING

CHECKED = (*OPS.values(), *PACKING)


def _widened(value: Any) -> Any:
    """The reference runs on the CPU, so that it shares no fault with the device under test."""
    if isinstance(value, PackedWeight):
        return dequantize(format=value.format, **{key: _widened(part) for key, part in value.tensors().items()})
    if not isinstance(value, Tensor):
        return value
    value = mps.on_cpu(value)
    return value.double() if value.is_floating_point() or value.dtype == torch.int8 else value


def _as_tuple(results: Any) -> tuple[Tensor | None, ...]:
    return results if isinstance(results, tuple) else (results,)


def _expected(op: Op, arguments: dict[str, Any]) -> tuple[Tensor | None, ...]:
    named = inspect.signature(op.reference).parameters
    results = _as_tuple(op.reference(**{name: _widened(value) for name, value in arguments.items() if name in named}))
    return results + (None,) * (len(op.outputs) - len(results))


def _outputs(op: Op, arguments: dict[str, Any], algo: str | None) -> tuple[Tensor | None, ...]:
    """Runs the call on copies of the arguments that it writes. A residual that is `out` stays the same tensor."""
    copies = {id(arguments[name]): arguments[name].clone() for name in op.outputs if arguments.get(name) is not None}
    fresh = {name: copies.get(id(value), value) for name, value in arguments.items()}
    results = _as_tuple(op.function(**fresh, algo=algo) if algo else op.function(**fresh))
    results += (None,) * len(op.outputs)  # A call may leave out its last results.
    return tuple(fresh[name] if name in fresh else results[place] for place, name in enumerate(op.outputs))


def _matches(actual: Tensor | None, expected: Tensor | None, slack: float) -> bool:
    if actual is None or expected is None:
        return actual is expected
    if actual.shape != expected.shape:
        return False
    found = mps.on_cpu(actual).to(torch.float64, copy=True)
    # The next algo may be given the same memory, and must not find its result there.
    (actual.view(torch.uint8) if actual.itemsize == 1 else actual).fill_(1)
    if not slack or actual.itemsize == 1 or not actual.is_floating_point():
        return torch.equal(found, expected.to(actual.dtype).double())
    size = expected.abs()
    bound = torch.finfo(actual.dtype).eps / 2 * size + slack * (size + size.mean())
    return bool(((found - expected).abs() <= bound).all())


def faults(op: Op, case: Check, algos: list[str | None]) -> Iterator[str]:
    """Names each algo that goes wrong, and the outputs in which it does."""
    expected = _expected(op, case.arguments)
    for algo in algos:
        try:
            outputs = _outputs(op, case.arguments, algo)
        except (RuntimeError, TypeError, ValueError) as error:  # One broken route must not hide the others.
            yield f"{algo or 'default'} ({str(error).splitlines()[0]})"
            continue
        compared = zip(op.outputs, outputs, expected, strict=True)
        wrong = [name for name, actual, right in compared if not _matches(actual, right, case.slack)]
        if "out_dtype" in case.arguments and dtype_name(outputs[0].dtype) != case.arguments["out_dtype"]:  # type: ignore[union-attr]
            wrong.append("its type")
        if wrong:
            yield f"{algo or 'default'} ({', '.join(wrong)})"


def check(devices: list[str]) -> int:
    start, runs, failures = time.perf_counter(), 0, 0
    for device in devices:
        torch.manual_seed(0)
        for op in CHECKED:
            with torch.device("cpu" if device == "mps:0" else device):
                cases = list(op.checks())
            if device == "mps:0":
                cases = [case._replace(arguments=mps.moved(case.arguments)) for case in cases]
            for case in cases:
                algos = [None, *(explain(op.name, **case.arguments).algos if op.name in OPS else ())]
                wrong = list(faults(op, case, algos))
                label, verdict = f"{op.name} {case.label}", f"WRONG: {', '.join(wrong)}" if wrong else "ok"
                print(f"{device:7} {label:56} {len(algos):4} algos  {verdict}", flush=True)
                runs, failures = runs + len(algos), failures + len(wrong)
    print(f"{runs - failures} of {runs} runs match the reference ({time.perf_counter() - start:.1f} s)")
    return 1 if failures else 0
