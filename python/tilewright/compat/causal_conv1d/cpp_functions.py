"""The package's functions below autograd, which mamba_ssm calls from autograd functions of its own."""

from __future__ import annotations

import torch
from torch import Tensor

from tilewright.compat.causal_conv1d.causal_conv1d_interface import causal_conv1d_fn, causal_conv1d_update


@torch.no_grad()
def causal_conv1d_fwd_function(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    seq_idx: Tensor | None,
    initial_states: Tensor | None,
    final_states_out: Tensor | None,
    silu_activation: bool,
) -> Tensor:
    """Returns the output, and fills `final_states_out` if there is one."""
    activation, final = "silu" if silu_activation else None, final_states_out is not None
    result = causal_conv1d_fn(x, weight, bias, seq_idx, initial_states, final, final_states_out, activation)
    return result[0] if final else result


@torch.no_grad()
def causal_conv1d_bwd_function(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dout: Tensor,
    seq_idx: Tensor | None,
    initial_states: Tensor | None,
    dfinal_states: Tensor | None,
    dx: Tensor | None,
    return_dinitial_states: bool,
    silu_activation: bool,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """The gradients of x, weight, bias and the initial states. The first is written to `dx` if there is one."""
    if dx is not None and dx.shape != x.shape:
        raise ValueError(f"dx has shape {tuple(dx.shape)} but must be {tuple(x.shape)}")
    if initial_states is None and return_dinitial_states:
        initial_states = x.new_zeros(*x.shape[:2], weight.shape[-1] - 1)
    given = {"x": x, "weight": weight, "bias": bias, "initial_states": initial_states}
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in given.items() if tensor is not None}
    activation, final = "silu" if silu_activation else None, dfinal_states is not None
    with torch.enable_grad():
        outputs = causal_conv1d_fn(**leaves, seq_idx=seq_idx, return_final_states=final, activation=activation)
    directions = dout if dfinal_states is None else (dout, dfinal_states)
    found = dict(zip(leaves, torch.autograd.grad(outputs, list(leaves.values()), directions), strict=True))
    dx = (torch.empty_like(x) if dx is None else dx).copy_(found["x"])
    return dx, found["weight"], found.get("bias"), found["initial_states"] if return_dinitial_states else None


@torch.no_grad()
def causal_conv1d_update_function(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    silu_activation: bool,
    cache_seqlens: Tensor | None,
    conv_state_indices: Tensor | None,
) -> Tensor:
    """Returns the output, and updates `conv_state` in place."""
    activation = "silu" if silu_activation else None
    return causal_conv1d_update(x, conv_state, weight, bias, activation, cache_seqlens, conv_state_indices)
