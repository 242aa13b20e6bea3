"""The package's public functions. Callers inspect these signatures, so they spell out every argument."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import tilewright as tw
from tilewright import reference


def _by_ids(x: Tensor, weight: Tensor, bias: Tensor | None, seq_idx: Tensor, activation: str | None) -> Tensor:
    """Each run of one id is a sequence. Their number stays on the device, so spare sequences are left empty."""
    batch, channels, length = x.shape
    if seq_idx.shape != (batch, length):
        raise ValueError(f"seq_idx has shape {tuple(seq_idx.shape)} but must be {(batch, length)}")
    if seq_idx.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"seq_idx is {seq_idx.dtype} but must be int32 or int64")
    if seq_idx.device != x.device:
        raise ValueError(f"seq_idx is on device {seq_idx.device} but x is on {x.device}")
    tokens = batch * length
    position = torch.arange(tokens + 1, dtype=torch.int32, device=x.device)
    ids = seq_idx.flatten()
    continues = (ids == ids.roll(1)) & (position[:-1] % max(length, 1) != 0)
    starts = position[:-1].masked_fill(continues, tokens).sort().values
    offsets = torch.cat((starts, position[-1:]))
    slots = ids[starts.clamp(max=tokens - 1)]  # There are no states, so only their signs count.
    packed = x.transpose(1, 2).reshape(tokens, channels).T
    y = tw.causal_conv1d_varlen(packed, weight, bias, None, offsets, slots, activation=activation)
    return y.unflatten(1, (batch, length)).transpose(0, 1)


def _prefill(
    update: Callable[..., Tensor],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    initial_states: Tensor | None,
    return_final_states: bool,
    final_states_out: Tensor | None,
    activation: str | None,
) -> Any:
    shape = (x.shape[0], x.shape[1], weight.shape[-1] - 1)
    for name, given in (("initial_states", initial_states), ("final_states_out", final_states_out)):
        if given is not None and given.shape != shape:
            raise ValueError(f"{name} has shape {tuple(given.shape)} but must be {shape}")
    if initial_states is None and not return_final_states:
        return update(x, None, weight, bias, activation)
    states = x.new_empty((shape[0], shape[2], shape[1])).mT
    states = states.zero_() if initial_states is None else states.copy_(initial_states)
    y = update(x, states, weight, bias, activation)
    if not return_final_states:
        return y
    return y, states if final_states_out is None else final_states_out.copy_(states)


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Any:
    """Filters x (B, D, L) with weight (D, W). States are (B, D, W - 1), and seq_idx is (B, L)."""
    if x.dim() != 3:
        raise ValueError(f"x has shape {tuple(x.shape)} but must be (B, D, L)")
    if seq_idx is None:
        states = (initial_states, return_final_states, final_states_out)
        return _prefill(tw.causal_conv1d_update, x, weight, bias, *states, activation)
    if initial_states is not None or return_final_states:
        raise ValueError("seq_idx cannot go with initial or final states; tilewright.causal_conv1d_varlen has both")
    return _by_ids(x, weight, bias, seq_idx, activation)


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """Continues each sequence by x (B, D) or (B, D, L), and updates conv_state in place."""
    return tw.causal_conv1d_update(x, conv_state, weight, bias, activation, cache_seqlens, conv_state_indices)


def causal_conv1d_update_ref(
    x: Tensor,
    conv_state: Tensor | None,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
) -> Tensor:
    """`causal_conv1d_update` in plain PyTorch."""
    before = None if conv_state is None else conv_state.float()
    y, after = reference.causal_conv1d_update(x.float(), before, weight, bias, activation, cache_seqlens)
    if conv_state is not None and after is not None:
        conv_state.copy_(after)
    return y.to(x.dtype)


def causal_conv1d_ref(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Any:
    """`causal_conv1d_fn` in plain PyTorch."""
    states = (initial_states, return_final_states, final_states_out)
    return _prefill(causal_conv1d_update_ref, x, weight, bias, *states, activation)
