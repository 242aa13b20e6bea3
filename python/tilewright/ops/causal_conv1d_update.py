"""`causal_conv1d_update`: decoding steps for a batch of sequences."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from tilewright import _native
from tilewright._bench.cases import Case, Suite, copy_peers
from tilewright._frameworks import Tensor
from tilewright._lazy import torch
from tilewright.ops._conv1d import (
    CHECK_CHANNELS,
    FILTER,
    OPTIONS,
    check_filters,
    empty_like_tokens,
    filter_sequences,
    real_slots,
    stored,
)
from tilewright.ops._definition import Check, Op, Operator, torch_must_see
from tilewright.ops._gemm import result_dtype
from tilewright.ops._inputs import indices, integers, normal, poison


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor | None,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
    pad_slot_id: int = -1,
    *,
    out: Tensor | None = None,
    algo: str | None = None,
    num_accepted_tokens: Tensor | None = None,
    query_start_loc: Tensor | None = None,
) -> Tensor:
    """Continues each sequence by x (B, D) or (B, D, L), and updates conv_state (slots, D, Z) in place.

    With cache_seqlens, each sequence's count of earlier tokens, the states are circular. With query_start_loc, x is
    (T, D), and holds the sequences end to end. num_accepted_tokens rolls back rejected draft tokens: a sequence with
    a of them continues from entries a - 1 to a + W - 3, and its state then starts with the last W - 2 of those, and x.
    """
    sequences = (cache_seqlens, conv_state_indices, num_accepted_tokens, query_start_loc)
    pad_slot_id = -1 if pad_slot_id is None else pad_slot_id
    run = _either_operator if torch_must_see(x, weight, bias, conv_state) else _native.causal_conv1d_update
    return run(x, weight, bias, conv_state, *sequences, activation, pad_slot_id, out, (None, algo))


def _rolled_back(
    x: Tensor, offsets: Tensor, states: Tensor, accepted: Tensor, live: Tensor, weight: Tensor, *rest: Any
) -> tuple[Tensor, Tensor]:
    """The outputs of packed x (D, T), and the states (B, D, Z) after it."""
    length, kept = states.shape[2], weight.shape[1] - 1
    first = torch.where(live & (offsets.diff() > 0), accepted.long() - 1, 0)[:, None, None]
    entries = torch.arange(length, device=x.device)
    y = filter_sequences(
        x, offsets, states.gather(2, (first + entries[:kept]).expand(-1, x.shape[0], -1)), live, weight, *rest
    )[0]
    times, counts = entries + 1 - kept, offsets.diff()[:, None, None]
    old = states.gather(2, (first + entries + 1).clamp(max=max(length - 1, 0)).expand_as(states))
    new = torch.cat((x, x.new_zeros(x.shape[0], 1)), 1)[:, (offsets[:-1, None] + times).clamp(0, x.shape[1])]
    return y, torch.where((times < counts) & (counts > 0), torch.where(times < 0, old, new.transpose(0, 1)), states)


def reference(
    x: Tensor,
    conv_state: Tensor | None,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
    pad_slot_id: int = -1,
    num_accepted_tokens: Tensor | None = None,
    query_start_loc: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The output, and the pool of states as the call leaves it."""
    steps = x[..., None] if x.dim() == 2 else x
    count, channels, tokens = steps.shape
    offsets = torch.arange(count + 1, device=x.device) * tokens
    if query_start_loc is not None:
        count, offsets = query_start_loc.shape[0] - 1, query_start_loc.long()
    slots, live = real_slots(conv_state_indices, count, pad_slot_id, x)
    history = x.new_zeros(count, channels, weight.shape[1] - 1) if conv_state is None else conv_state[slots]

    def rotated(states: Tensor, sign: int, shift: int) -> Tensor:
        if cache_seqlens is None:
            return states
        entries = torch.arange(states.shape[2], device=x.device) + sign * (cache_seqlens.long()[:, None, None] + shift)
        return states.gather(2, (entries % states.shape[2]).expand_as(states))

    packed = steps.transpose(0, 1).flatten(1)
    if num_accepted_tokens is None:
        y, after = filter_sequences(packed, offsets, rotated(history, 1, 0), live, weight, bias, activation)
    else:
        y, after = _rolled_back(packed, offsets, history, num_accepted_tokens, live, weight, bias, activation)
    y = y.reshape(channels, x.shape[0], tokens).transpose(0, 1).reshape(x.shape)
    return y, None if conv_state is None else stored(conv_state, slots, rotated(after, -1, tokens), live)


def _fake(x: Tensor, out_dtype: str | None) -> Tensor:
    return empty_like_tokens(x, out_dtype) if x.dim() == 3 else x.new_empty(x.shape, dtype=result_dtype(out_dtype, x))


def _released_reference(
    x: Tensor,
    conv_state: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    cache_seqlens: Tensor | None,
    conv_state_indices: Tensor | None,
    pad_slot_id: int,
) -> tuple[Tensor, Tensor | None]:
    return reference(x, conv_state, weight, bias, activation, cache_seqlens, conv_state_indices, pad_slot_id)


_SLOTS = f"{FILTER}, Tensor? cache_seqlens, Tensor? conv_state_indices"
_OPERATOR = Operator(
    f"causal_conv1d_update_v2({_SLOTS}, Tensor? num_accepted_tokens, Tensor? query_start_loc, {OPTIONS}) -> Tensor",
    _fake,
    differentiable=reference,
    kernel=lambda *arguments: _native.causal_conv1d_update(*arguments),
    aliases={"conv_state": "states"},
)
# A released schema cannot grow. This one serves the calls that it can describe.
_RELEASED = Operator(
    f"causal_conv1d_update({_SLOTS}, {OPTIONS}) -> Tensor",
    _fake,
    differentiable=_released_reference,
    kernel=lambda *arguments: _native.causal_conv1d_update(*arguments[:6], None, None, *arguments[6:]),
    aliases={"conv_state": "states"},
)


def _either_operator(*arguments: Any) -> Tensor:
    if arguments[6] is None and arguments[7] is None:
        return _RELEASED(*arguments[:6], *arguments[8:])
    return _OPERATOR(*arguments)


def _checks() -> Iterator[Check]:
    for label, dtype, taps, slack in check_filters():
        step = {"x": integers(dtype, 3, CHECK_CHANNELS), "conv_state": integers(dtype, 5, 3, CHECK_CHANNELS).mT, **taps}
        yield Check(label, step, slack)
        slots = {"conv_state_indices": indices(4, 2, 0), "pad_slot_id": 2}
        yield Check(f"{label} slots", step | slots | {"out": poison(dtype, 3, CHECK_CHANNELS)}, slack)
        ring = {"conv_state": integers(dtype, 3, CHECK_CHANNELS, 6), "cache_seqlens": indices(0, 5, 14)}
        yield Check(f"{label} circular", step | ring | {"x": integers(dtype, 3, CHECK_CHANNELS, 2)}, slack)
        drafts = {"conv_state": integers(dtype, 3, 7, CHECK_CHANNELS).mT, "num_accepted_tokens": indices(1, 5, 3)}
        yield Check(f"{label} rollback", step | drafts | {"x": integers(dtype, 3, CHECK_CHANNELS, 2)}, slack)
        packed = {"x": integers(dtype, 9, CHECK_CHANNELS), "query_start_loc": indices(0, 5, 6, 8)}
        yield Check(f"{label} packed", step | packed, slack)
        yield Check(f"{label} packed rollback", step | packed | drafts, slack)
        yield Check(f"{label} L=40", step | {"x": integers(dtype, 3, 40, CHECK_CHANNELS).mT}, slack)
    yield Check("no states", {"x": integers(dtype, 3, CHECK_CHANNELS, 40), "conv_state": None, **taps}, slack)


def _case(batch: int, channels: int) -> Case:
    """The yardstick is a copy of as many bytes as the step reads and writes."""
    x, w, bias = normal(batch, channels), normal(channels, 4, scale=0.5), normal(channels)
    states, slots = normal(batch, 3, channels).mT, torch.randperm(batch).int()
    return Case(
        8 * channels * batch,
        8 * x.nbytes,
        lambda: reference(x.double(), states.double(), w, bias, "silu", None, slots)[0],
        lambda: causal_conv1d_update(x, states, w, bias, "silu", None, slots),
        copy_peers(normal(batch, 4, channels)),
    )


_SUITE = Suite(
    "one step, beside a copy", {"bf16": _case}, [(1, 8192), (64, 8192), (256, 10240)], [(16, 4096)], "B,CHANNELS"
)

OP = Op(
    causal_conv1d_update, reference, _checks, (_RELEASED, _OPERATOR), {"conv1d_decode": _SUITE}, ("out", "conv_state")
)
