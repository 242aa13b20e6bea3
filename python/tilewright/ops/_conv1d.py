"""What the causal conv1d operations share."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from tilewright._frameworks import Tensor
from tilewright._lazy import torch
from tilewright.ops._gemm import ACTIVATION_SLACK, epilogue, result_dtype
from tilewright.ops._inputs import FLOATS, integers

FILTER = "Tensor x, Tensor weight, Tensor? bias, Tensor(a!)? states"
OPTIONS = "str? activation, int pad_slot_id, str? out_dtype, str? algo"
CHECK_CHANNELS = 72


def empty_like_tokens(x: Tensor, out_dtype: str | None) -> Tensor:
    """A result for x (..., D, T), which keeps x's order of channels and tokens."""
    order = list(range(x.dim()))
    if x.shape[-1] > 1 and x.stride(-2) < x.stride(-1):
        order[-2], order[-1] = order[-1], order[-2]
    return torch.empty_permuted(x.shape, order, dtype=result_dtype(out_dtype, x), device=x.device)


def filter_sequences(
    x: Tensor, offsets: Tensor, history: Tensor, live: Tensor, weight: Tensor, bias: Tensor | None, act: str | None
) -> tuple[Tensor, Tensor]:
    """The outputs of packed x (D, T), and the histories (B, D, Z) after it."""
    sequences, length, tokens, width = history.shape[0], history.shape[2], x.shape[1], weight.shape[1]
    if sequences == 0:
        return torch.zeros_like(x), history
    table = torch.cat((x, history.transpose(0, 1).flatten(1), x.new_zeros(x.shape[0], 1)), dim=1)

    def column(sequence: Tensor, time: Tensor) -> Tensor:
        return torch.where(time >= 0, offsets[sequence] + time, tokens + (sequence + 1) * length + time)

    token = torch.arange(tokens, device=x.device)
    owner = (torch.searchsorted(offsets, token, right=True) - 1).clamp(0, sequences - 1)
    wanted = live[owner] & (token >= offsets[0]) & (token < offsets[-1])
    sums = torch.zeros_like(x)
    for tap in range(width):
        columns = column(owner, token - offsets[owner] + tap + 1 - width)
        sums = sums + weight[:, tap, None] * table[:, torch.where(wanted, columns, -1)]
    y = torch.where(wanted, epilogue(sums, None if bias is None else bias[:, None], act, None), 0)
    last = offsets.diff()[:, None] - length + torch.arange(length, device=x.device)
    return y, table[:, column(torch.arange(sequences, device=x.device)[:, None], last)].transpose(0, 1)


def real_slots(given: Tensor | None, count: int, pad_slot_id: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Each sequence's slot, and whether it is a real one."""
    if given is None:
        slots = torch.arange(count, device=like.device)
        return slots, slots >= 0
    real = (given >= 0) & (given != pad_slot_id)
    return torch.where(real, given.long(), 0), real


def stored(pool: Tensor, slots: Tensor, states: Tensor, writes: Tensor) -> Tensor:
    """The pool with `states` in their slots. Sequences that write nothing go to a spare slot, which is dropped."""
    spare = pool.shape[0]
    return torch.cat((pool, pool.new_zeros(1, *pool.shape[1:]))).index_put(
        (torch.where(writes, slots, spare),), states
    )[:spare]


def check_filters() -> Iterator[tuple[str, str, dict[str, Any], float]]:
    """A label, a type, a filter's arguments and their slack. Kernels treat four taps with SiLU as a special case."""
    for dtype in FLOATS:
        for width, activation in ((4, "silu"), (4, None), (3, None)):
            taps = {"weight": integers(dtype, CHECK_CHANNELS, width), "bias": integers(dtype, CHECK_CHANNELS)}
            slack = ACTIVATION_SLACK if activation else 0.0
            yield f"{dtype} W={width} {activation or 'plain'}", dtype, taps | {"activation": activation}, slack
