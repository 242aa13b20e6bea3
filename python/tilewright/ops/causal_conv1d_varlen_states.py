"""`causal_conv1d_varlen_states`: the states that packed sequences leave."""

from __future__ import annotations

from collections.abc import Iterator

from tilewright import _native
from tilewright._frameworks import Tensor
from tilewright._lazy import torch
from tilewright.ops._conv1d import (
    CHECK_CHANNELS,
)
from tilewright.ops._definition import Check, Op, Operator, torch_must_see
from tilewright.ops._inputs import FLOATS, indices, integers


def causal_conv1d_varlen_states(x: Tensor, cu_seqlens: Tensor, state_len: int) -> Tensor:
    """From x (T, D), each sequence's last `state_len` tokens as (B, D, state_len), right-aligned over zeros."""
    run = _OPERATOR if torch_must_see(x) else _native.causal_conv1d_varlen_states
    return run(x, cu_seqlens, state_len)


def reference(x: Tensor, cu_seqlens: Tensor, state_len: int) -> Tensor:
    token = cu_seqlens[1:, None].long() - state_len + torch.arange(state_len, device=x.device)
    over_zeros = torch.nn.functional.pad(x, (0, 0, 0, 1))
    return over_zeros[torch.where(token >= cu_seqlens[:-1, None], token, x.shape[0])].transpose(1, 2)


def _fake(x: Tensor, cu_seqlens: Tensor, state_len: int) -> Tensor:
    shape = (cu_seqlens.shape[0] - 1, x.shape[1], state_len)
    return torch.empty_permuted(shape, (0, 2, 1), dtype=x.dtype, device=x.device)


_OPERATOR = Operator(
    "causal_conv1d_varlen_states(Tensor x, Tensor cu_seqlens, SymInt state_len) -> Tensor", _fake, reference
)


def _checks() -> Iterator[Check]:
    for dtype in FLOATS:
        x = integers(dtype, 200, CHECK_CHANNELS)
        yield Check(dtype, {"x": x, "cu_seqlens": indices(0, 1, 90, 90, 200), "state_len": 3})


OP = Op(causal_conv1d_varlen_states, reference, _checks, (_OPERATOR,))
