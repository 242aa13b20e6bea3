"""The way of a call that PyTorch must see. `torch.compile` traces this file."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

import tilewright._torch.operators  # noqa: F401
from tilewright import _native
from tilewright._frameworks import DryRun, dtype_name
from tilewright._torch.autocast import autocast
from tilewright.ops._definition import Operator


def call(operator: Operator, given: Sequence[Any]) -> Any:
    """Takes the binding's arguments, applies autocast, and uses `torch.ops` only if the binding will not do."""
    arguments = (*[autocast(value) for value in given[: operator.autocasts]], *given[operator.autocasts :])
    operands, out, options = arguments, None, ()
    if "out_dtype" in operator.parameters:
        operands, out, options = arguments[:-2], arguments[-2], arguments[-1]
    if not torch.compiler.is_compiling():
        _refuse_tangents(arguments)
        if _binding_can_read(arguments):
            if not _wants_gradient(operands):
                return operator.kernel(*arguments)
            operator.kernel(DryRun(arguments[0]), *arguments[1:])  # Its errors are clearer than the dispatcher's.
    named = dict(zip(operator.parameters, (*operands, *options), strict=True))
    if out is None:
        return _dispatch(operator, named)
    if not isinstance(out, Tensor):
        raise TypeError(f"out is a {type(out).__name__} but must be a PyTorch tensor when PyTorch records the call")
    if out.device != operands[0].device:
        raise ValueError(f"out is on device {out.device} but {operator.parameters[0]} is on {operands[0].device}")
    if named["out_dtype"] is None:
        named["out_dtype"] = dtype_name(out.dtype)
    if named.get("residual") is not None and torch.is_grad_enabled():
        named["residual"] = named["residual"].clone()  # Autograd keeps the residual, which `out` may overwrite.
    result = _dispatch(operator, named)
    return (_copy_into(out, result[0]), *result[1:]) if isinstance(result, tuple) else _copy_into(out, result)


def _dispatch(operator: Operator, named: dict[str, Any]) -> Any:
    functional = getattr(torch.ops.tilewright, operator.name)
    if operator.mutated is None:
        return functional(*named.values())
    states = named[operator.mutated]
    if states is None:
        return functional(*named.values())[0]
    if not _wants_gradient(named.values()):
        return getattr(torch.ops.tilewright, operator.name + "_")(*named.values())
    named[operator.mutated] = states.clone()  # Autograd keeps the old states.
    result, after = functional(*named.values())
    states.copy_(after)
    return result


def _copy_into(out: Tensor, result: Tensor) -> Tensor:
    if out.shape != result.shape:
        raise ValueError(f"out has shape {tuple(out.shape)} but must be {tuple(result.shape)}")
    if out.dtype != result.dtype:
        raise TypeError(f"out is {out.dtype} but must be {result.dtype}")
    return out.copy_(result)


def _wants_gradient(arguments: Iterable[Any]) -> bool:
    return torch.is_grad_enabled() and any(isinstance(value, Tensor) and value.requires_grad for value in arguments)


def _binding_can_read(arguments: Sequence[Any]) -> bool:
    """Whether these are plain tensors, with nothing in PyTorch recording what is done to them."""
    return not _native.torch_is_recording() and all(
        type(value) in (Tensor, torch.nn.Parameter) and not value.is_meta
        for value in arguments
        if isinstance(value, Tensor)
    )


def _refuse_tangents(arguments: Sequence[Any]) -> None:
    """An operator would drop them without a word."""
    if any(isinstance(value, Tensor) and unpack_dual(value).tangent is not None for value in arguments):
        raise NotImplementedError("Tilewright's operations have reverse-mode gradients only")
