"""`explain`: the plan of a call that is not run."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from tilewright._frameworks import DryRun
from tilewright.ops import OPS


class Plan(NamedTuple):
    """What a call would run."""

    algo: str  # This name forces this very plan. It is "none" if the result is empty.
    algos: list[str]  # All these names can run the call.
    staged: list[str]  # These operands are copied through scratch memory.
    workspace_bytes: int


def explain(op: Callable[..., Any] | str, *args: Any, **kwargs: Any) -> Plan:
    """Validates and plans `op(*args, **kwargs)`, and runs nothing. `op` is an operation or its name."""
    found = next((known for name, known in OPS.items() if op is known.function or op == name), None)
    if found is None:
        raise ValueError(f"op is {op!r} but must be one of {', '.join(OPS)}")
    arguments = inspect.signature(found.function).bind(*args, **kwargs).arguments
    names = list(arguments)
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(arguments[names[0]], torch.Tensor):
        from tilewright._torch.autocast import autocast

        arguments |= {name: autocast(arguments[name]) for name in names[: found.operators[0].autocasts]}
    arguments[names[0]] = dry_run = DryRun(arguments[names[0]])
    found.function(**arguments)
    return Plan(*dry_run.plan)
