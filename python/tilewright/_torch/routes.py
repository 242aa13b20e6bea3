"""Whether a dense layer's call has a tuned route, and with which precision."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from tilewright import _native
from tilewright._frameworks import exports_mps

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_NARROW = (torch.bfloat16, torch.float16)
_HOPPER = 90


@functools.cache
def _device_facts(kind: str, index: int) -> tuple[list[str], int] | None:
    """The device's routes and architecture, if this build has a back end for it."""
    if kind == "mps" and not exports_mps(torch):
        return None
    backend = {"cuda": "hip" if torch.version.hip else "cuda", "mps": "metal"}.get(kind, kind)
    for name, routes, devices in _native.backends():
        if name == backend and index < len(devices):
            return routes, devices[index][2]
    return None


def has_backend(device: torch.device) -> bool:
    return device.type == "meta" or _device_facts(device.type, device.index or 0) is not None


def _allows_tf32(convolution: bool) -> bool:
    backends = torch.backends
    if not hasattr(backends.cuda.matmul, "fp32_precision"):  # PyTorch has had it since 2.9.
        return backends.cudnn.allow_tf32 if convolution else backends.cuda.matmul.allow_tf32
    switches = backends.cudnn.conv if convolution else backends.cuda.matmul  # type: ignore[attr-defined]
    return switches.fp32_precision == "tf32"


@torch.compiler.assume_constant_result
def precision(device: torch.device, dtype: torch.dtype, convolution: bool) -> str | None:
    """The `precision` that PyTorch's TF32 switches ask for, or None if PyTorch should run the call itself."""
    kind = device.type
    facts = _device_facts(kind, device.index or 0)
    if dtype not in FLOATS or (facts is None and kind != "meta"):
        return None
    if facts is None or kind != "cuda" or dtype != torch.float32:
        return "full"
    # Only Hopper's kernel is tuned for fp32. On other cards it runs on `direct`.
    routes, architecture = facts
    if "hopper" not in routes or architecture != _HOPPER:
        return None
    return "fast" if _allows_tf32(convolution) else "full"


@torch.compiler.assume_constant_result
def takes_experts(device: torch.device, dtype: torch.dtype) -> bool:
    """Not even Hopper has a tuned route for a dense stack of fp32."""
    return precision(device, dtype, False) is not None and (device.type != "cuda" or dtype != torch.float32)


def dtype_of_call(x: Tensor) -> torch.dtype:
    kind = "cuda" if x.is_cuda else "cpu" if x.is_cpu else x.device.type
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else x.dtype


def precision_of(x: Tensor, convolution: bool = False) -> str | None:
    """Asked on every call, as a model may be moved or cast, and the switches set, after it was accelerated."""
    dtype = x.dtype
    if dtype in _NARROW or (dtype == torch.float32 and x.is_cpu):
        return "full"
    return precision(x.device, dtype_of_call(x) if dtype == torch.float32 else dtype, convolution)
