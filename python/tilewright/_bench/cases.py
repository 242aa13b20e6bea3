"""What a benchmark is made of, and the peers that several operations share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tilewright._frameworks import Shape, Tensor
from tilewright._lazy import torch

Call = Callable[[], Any]


class Case(NamedTuple):
    """Inputs for one measurement, and every way of computing the same result from them."""

    flops: float
    bytes: float  # Each input is read once, and each output written once.
    expected: Call  # It gives float64, and is asked before `ours` first runs.
    ours: Call
    peers: dict[str, Call]
    rounds_input: bool = False  # `ours` may round x to E4M3, which `expected` does not.
    products: int = 1  # So many follow one another, and each may round.
    uses_tf32: bool = False


Builder = Callable[..., Case]


class Suite(NamedTuple):
    """Each builder is called with each shape, whose numbers `fields` names."""

    about: str
    builders: Mapping[str, Builder]
    gpu_shapes: Sequence[Shape]
    cpu_shapes: Sequence[Shape] = ((256, 1024, 1024),)
    fields: str = "M,N,K"


def each(builder: Builder, *kinds: str) -> dict[str, Builder]:
    return {kind: functools.partial(builder, kind) for kind in kinds}


def portable(builder: Builder) -> Builder:
    """On a GPU, the builder is asked for the kernels that all GPUs share."""
    return lambda *shape: builder(*shape, algo=None if torch.get_default_device().type == "cpu" else "portable")


def blas_peers(call: Call, x: Tensor, w: Tensor) -> dict[str, Call]:
    """Both of PyTorch's GPU libraries. Many CPUs have no bf16 or int8 arithmetic, so there fp32 competes too."""
    if not x.is_cuda:
        return {"torch": call, "torch fp32": functools.partial(torch.nn.functional.linear, x.float(), w.float())}

    def through(library: str) -> Any:
        torch.backends.cuda.preferred_blas_library(library)
        return call()

    return {library: functools.partial(through, library) for library in ("cublas", "cublaslt")}


def copy_peers(source: Tensor) -> dict[str, Call]:
    """At some sizes an elementwise kernel moves the bytes faster than the driver's copy."""
    target = torch.empty_like(source)
    return {"copy": lambda: target.copy_(source), "negate": lambda: torch.neg(source, out=target)}


@functools.cache
def _compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return torch.compile(function, dynamic=False)


def one_kernel(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """Runs a peer's elementwise steps, which on a GPU are compiled into one kernel."""
    return (_compiled(function) if tensors[0].is_cuda else function)(*tensors)
