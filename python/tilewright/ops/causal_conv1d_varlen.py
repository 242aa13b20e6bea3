"""`causal_conv1d_varlen`: prefill of packed sequences."""

from __future__ import annotations

from collections.abc import Iterator

from tilewright import _native
from tilewright._bench.cases import Case, Suite, copy_peers, each, portable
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
from tilewright.ops._inputs import indices, integers, normal, poison


def causal_conv1d_varlen(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    conv_states: Tensor | None,
    query_start_loc: Tensor,
    cache_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    activation: str | None = "silu",
    pad_slot_id: int = -1,
    *,
    write_indices: Tensor | None = None,
    out: Tensor | None = None,
    algo: str | None = None,
) -> Tensor:
    """A depthwise causal filter (D, W) over sequences packed end to end in x (D, T).

    Sequence b is tokens query_start_loc[b] to query_start_loc[b + 1]. Its last inputs are left in conv_states
    (slots, D, Z), in slot write_indices[b], else cache_indices[b], else b.
    """
    sequences = (query_start_loc, cache_indices, has_initial_state, write_indices)
    pad_slot_id = -1 if pad_slot_id is None else pad_slot_id
    run = _OPERATOR if torch_must_see(x, weight, bias, conv_states) else _native.causal_conv1d_varlen
    return run(x, weight, bias, conv_states, *sequences, activation, pad_slot_id, out, (None, algo))


def reference(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    conv_states: Tensor | None,
    query_start_loc: Tensor,
    cache_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    activation: str | None = "silu",
    pad_slot_id: int = -1,
    write_indices: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The output, and the pool of states as the call leaves it."""
    offsets, count = query_start_loc.long().contiguous(), query_start_loc.shape[0] - 1
    read, live = real_slots(cache_indices, count, pad_slot_id, x)
    write, writable = (read, live) if write_indices is None else real_slots(write_indices, count, pad_slot_id, x)
    history = x.new_zeros(count, x.shape[0], weight.shape[1] - 1 if conv_states is None else conv_states.shape[2])
    if conv_states is not None and has_initial_state is not None:
        history = torch.where(has_initial_state.bool()[:, None, None], conv_states[read], history)
    y, after = filter_sequences(x, offsets, history, live & writable, weight, bias, activation)
    return y, None if conv_states is None else stored(conv_states, write, after, live & writable & (offsets.diff() > 0))


_OPERATOR = Operator(
    f"causal_conv1d_varlen({FILTER}, Tensor query_start_loc, Tensor? cache_indices, Tensor? has_initial_state, "
    f"Tensor? write_indices, {OPTIONS}) -> Tensor",
    fake=empty_like_tokens,
    differentiable=reference,
    aliases={"conv_states": "states"},
)


def _checks() -> Iterator[Check]:
    """The sequences are: one token, a long one, an empty one, padding, and another long one. Tokens are left over."""
    for label, dtype, taps, slack in check_filters():
        sequences = {
            "query_start_loc": indices(0, 1, 90, 90, 100, 195),
            "cache_indices": indices(4, 0, 2, 7, 1),
            "has_initial_state": indices(1, 1, 1, 1, 0),
            "pad_slot_id": 7,
        }
        first, last = integers(dtype, CHECK_CHANNELS, 200), integers(dtype, 200, CHECK_CHANNELS).T
        for order, x in (("first", first), ("last", last)):
            operands = {"x": x, "conv_states": integers(dtype, 8, 3, CHECK_CHANNELS).mT, **taps, **sequences}
            yield Check(f"{label} channel-{order}", operands, slack)
        moved = {"write_indices": indices(3, 5, 2, 7, 6), "out": poison(dtype, 200, CHECK_CHANNELS).T}
        yield Check(f"{label} moved", operands | moved | {"conv_states": integers(dtype, 8, CHECK_CHANNELS, 5)}, slack)
    yield Check("no states", {"x": x, "conv_states": None, "query_start_loc": indices(0, 77, 200), **taps}, slack)


def _case(layout: str, channels: int, tokens: int, sequences: int, algo: str | None = None) -> Case:
    """The yardstick is a copy of x: the same bytes in and out, and no arithmetic."""
    x = normal(tokens, channels).T if layout == "channel-last" else normal(channels, tokens)
    w, bias, states = normal(channels, 4, scale=0.5), normal(channels), normal(sequences, 3, channels).mT
    cuts = torch.randint(tokens + 1, (sequences - 1,)).sort().values
    offsets = torch.cat((torch.tensor([0]), cuts, torch.tensor([tokens]))).int()
    packing = (offsets, torch.randperm(sequences).int(), torch.ones(sequences, dtype=torch.bool))
    return Case(
        8 * channels * tokens,
        2 * x.nbytes,
        lambda: reference(x.double(), w, bias, states.double(), *packing)[0],
        lambda: causal_conv1d_varlen(x, w, bias, states, *packing, algo=algo),
        copy_peers(x),
    )


_SUITE = Suite(
    "packed prefill, beside a copy",
    each(_case, "channel-last", "channel-first"),
    [(8192, 8192, 1), (8192, 8192, 64), (6144, 16384, 512), (5376, 2047, 7)],
    [(1024, 1024, 16)],
    "CHANNELS,TOKENS,SEQUENCES",
)
_SUITES = {
    "conv1d": _SUITE,
    "conv1d_short": _SUITE._replace(about="the same, with very short sequences", gpu_shapes=[(4096, 4096, 1500)]),
    "portable_conv1d": _SUITE._replace(
        about="the same, on shared kernels",
        builders={layout: portable(builder) for layout, builder in _SUITE.builders.items()},
        gpu_shapes=[(8192, 8192, 64)],
    ),
}

OP = Op(causal_conv1d_varlen, reference, _checks, (_OPERATOR,), _SUITES, outputs=("out", "conv_states"))
