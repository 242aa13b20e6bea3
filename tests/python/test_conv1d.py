import itertools

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    BF16,
    F16,
    F32,
    FLOATS,
    LAYOUTS,
    algos_of,
    assert_matches,
    assert_no_faults,
    expected_of,
    guards_intact,
    indices,
    integers,
    laid_out,
    mismatch,
    name_of,
    normal,
    poisoned,
)
from hypothesis import given
from hypothesis import strategies as st

import tilewright as tw

varlen, update = tw.causal_conv1d_varlen, tw.causal_conv1d_update
by_order = pytest.mark.parametrize("channel_last", [True, False], ids=["channel_last", "channel_first"])


def order_of(rank, channel_last):
    return (*range(rank - 2), rank - 1, rank - 2) if channel_last else None


def offsets_of(lengths, device, dtype=torch.int32):
    return indices([0, *itertools.accumulate(lengths)], device, dtype)


def check(op, x, states, channel_last=True, layout="dense", slack=0.0, dtype=None, expected=None, **kwargs):
    """Runs every algo on fresh states, and checks the output, the states and the bytes around both.

    `out_layout` and `states_last` (channel-last states) follow x unless they are given.
    """
    out_layout, states_last = kwargs.pop("out_layout", layout), kwargs.pop("states_last", channel_last)
    states_name = "conv_states" if op is varlen else "conv_state"
    order = order_of(x.dim(), channel_last and (op is varlen or x.dim() == 3))
    y, after = expected or expected_of(op, x, **{states_name: states}, **kwargs)
    x = laid_out(x, layout, order)

    def fresh():
        pool = None if states is None else laid_out(states, layout, order_of(3, states_last))
        return {states_name: pool, "out": poisoned(x.shape, dtype or x.dtype, x.device, out_layout, order)}

    def fault_of(algo):
        pool, out = (written := fresh()).values()
        op(x, **written, **kwargs, algo=algo)
        if pool is not None and (fault := mismatch(pool, after) or (not guards_intact(pool) and "wrote outside")):
            return f"states: {fault}"
        return mismatch(out, y, slack) or (not guards_intact(out) and "wrote outside the output")

    assert_no_faults({algo: fault_of(algo) for algo in algos_of(op, x, **fresh(), **kwargs)})


def prefill(lengths, channels, width, dtype, device, state_length=None):
    count = len(lengths)
    return {
        "x": integers((channels, sum(lengths)), dtype, device, 4),
        "states": integers((count + 2, channels, state_length or width - 1), dtype, device, 4),
        "weight": integers((channels, width), dtype, device),
        "bias": integers((channels,), dtype, device),
        "query_start_loc": offsets_of(lengths, device),
        "cache_indices": torch.randperm(count + 2, device=device)[:count].int(),
        "has_initial_state": torch.arange(count, device=device) % 3 != 1,
        "activation": None,
    }


def decode(shape, width, dtype, device, state_length=None):
    batch, channels = shape[:2]
    return {
        "x": integers(shape, dtype, device, 4),
        "states": integers((batch + 2, channels, state_length or width - 1), dtype, device, 4),
        "weight": integers((channels, width), dtype, device),
        "bias": integers((channels,), dtype, device),
        "conv_state_indices": torch.randperm(batch + 2, device=device)[:batch].int(),
    }


def test_the_reference_agrees_with_pytorch():
    x, states, w = (torch.randn(shape, dtype=torch.float64) for shape in [(2, 5, 7), (2, 5, 4), (5, 3)])
    y, after = expected_of(update, x, states, w)
    joined = torch.cat((states, x), dim=2)
    torch.testing.assert_close(y, F.conv1d(joined[..., 2:], w[:, None], groups=5))
    assert torch.equal(after, joined[..., -4:])
    _, ring = expected_of(update, x[..., :2], states, w, cache_seqlens=torch.tensor([7, 0]))
    assert torch.equal(ring[0], torch.stack((x[0, :, 1], states[0, :, 1], states[0, :, 2], x[0, :, 0]), dim=1))


@by_order
@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
@pytest.mark.parametrize("width", range(1, 9))
def test_prefill_is_exact(device, width, dtype, channel_last):
    check(varlen, **prefill([70, 1, 0, 2, 3, 300, 1, 1, 14], 72, width, dtype, device), channel_last=channel_last)


@pytest.mark.sanitize
@by_order
@pytest.mark.parametrize("layout", ["dense", "pitched", "odd", "spaced"])
@pytest.mark.parametrize("channels", [37, 64])
def test_any_pitch_and_offset(device, channels, layout, channel_last):
    check(varlen, **prefill([5, 130, 1, 33], channels, 4, BF16, device), channel_last=channel_last, layout=layout)
    check(update, **decode((3, channels), 4, BF16, device), channel_last=channel_last, layout=layout)
    check(update, **decode((3, channels, 5), 4, BF16, device), channel_last=channel_last, layout=layout)


@pytest.mark.sanitize
@by_order
@pytest.mark.parametrize("dtype", [BF16, F32], ids=name_of)
@pytest.mark.parametrize("layouts", [("odd", "dense"), ("pitched", "odd")], ids="_to_".join)
def test_an_output_aligned_differently_from_x(device, layouts, dtype, channel_last):
    case = prefill([301, 2, 40], 139, 4, dtype, device)
    check(varlen, **case, channel_last=channel_last, layout=layouts[0], out_layout=layouts[1])


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [BF16, F32], ids=name_of)
@pytest.mark.parametrize(("before", "after"), [(0, 1), (0, 2), (4, 0), (2, 6), (4, 4)])
def test_a_slice_of_a_projection(device, before, after, dtype):
    case = prefill([40, 2, 1, 75], 264, 4, dtype, device)
    x, states = case.pop("x"), case.pop("states")
    y, new_states = expected_of(varlen, x, conv_states=states, **case)
    x = F.pad(x.T, (before, after), value=torch.nan).contiguous()[:, before : before + len(x)].T
    for algo in algos_of(varlen, x, conv_states=states, **case):
        pool = states.clone()
        assert_matches(varlen(x, conv_states=pool, **case, algo=algo), y)
        assert_matches(pool, new_states)


@by_order
@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
@pytest.mark.parametrize(("width", "state_length"), [(2, 1), (2, 2), (3, 2), (3, 4), (4, 3), (4, 4)])
def test_states_in_the_other_order_than_x(device, width, state_length, dtype, channel_last):
    case = prefill([70, 1, 2, 3, 300, 14], 264, width, dtype, device, state_length)
    check(varlen, **case, channel_last=channel_last, states_last=not channel_last)


@by_order
@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
@pytest.mark.parametrize("longest", [4, 36, 700])
def test_the_usual_filter_on_random_lengths(device, longest, dtype, channel_last):
    """Width 4 with SiLU has code of its own. Tiles have from no sequence starts to more than registers hold."""
    case = prefill(torch.randint(longest, (2400 // longest + 5,)).tolist(), 40, 4, dtype, device)
    for layout in ["pitched", "odd"]:
        check(varlen, **case | {"activation": "silu"}, channel_last=channel_last, layout=layout, slack=2e-5)


@by_order
@pytest.mark.parametrize("dtype", [BF16, F32], ids=name_of)
@pytest.mark.parametrize("layout", ["dense", "odd"])
def test_a_sequence_starts_at_each_place_near_a_tile_edge(device, layout, dtype, channel_last):
    """Starts run from 14 tokens before a multiple of 512 to 9 after one."""
    case = prefill([498] + [513] * 23 + [1, 0, 2], 40, 4, dtype, device)
    check(varlen, **case, channel_last=channel_last, layout=layout)
    case["cache_indices"][2::5] = -1
    check(varlen, **case, channel_last=channel_last, layout=layout)


@by_order
@pytest.mark.parametrize("lengths", [[1] * 400 + [900], [700] + [0] * 300 + [70], [600, *[2] * 300]], ids=len)
def test_sequences_far_from_evenly_spread(device, lengths, channel_last):
    check(varlen, **prefill(lengths, 40, 4, BF16, device), channel_last=channel_last)


@by_order
@pytest.mark.parametrize("lengths", [[8192], [2047, 1, 1, 900, 0, 5000], [1] * 700, [3, 0, 9, 40] * 150], ids=len)
def test_many_tiles(gpu, lengths, channel_last):
    check(varlen, **prefill(lengths, 1288, 4, BF16, gpu), channel_last=channel_last)
    check(update, **decode((len(lengths), 4104), 4, BF16, gpu), channel_last=channel_last)
    check(update, **decode((2, 264, max(lengths)), 4, BF16, gpu), channel_last=channel_last)


@by_order
@pytest.mark.parametrize(
    "types", [(BF16, F32, F32, BF16), (F16, BF16, F32, F32), (F32, F16, BF16, F16), (BF16,) * 4], ids=name_of
)
def test_silu_with_mixed_types(device, types, channel_last):
    x_type, weight_type, state_type, out_type = types
    for op, case in [(varlen, prefill([9, 1, 40], 48, 4, F32, device)), (update, decode((4, 48), 4, F32, device))]:
        case |= {"x": normal(case["x"].shape, x_type, device), "weight": normal((48, 4), weight_type, device)}
        case |= {"states": case["states"].to(state_type), "activation": "silu"}
        check(op, **case, channel_last=channel_last, dtype=out_type, slack=2e-5)


@by_order
@pytest.mark.parametrize("absent", ["bias", "states", "cache_indices", "has_initial_state"])
def test_optional_arguments(device, absent, channel_last):
    check(varlen, **prefill([6, 2, 20], 32, 4, BF16, device) | {absent: None}, channel_last=channel_last)


@by_order
@pytest.mark.parametrize("state_length", [3, 4, 11])
def test_short_chunks_written_to_other_slots(device, state_length, channel_last):
    case = prefill([1, 2, 30], 40, 4, BF16, device, state_length)
    case |= {"states": integers((6, 40, state_length), BF16, device), "query_start_loc": case["query_start_loc"].long()}
    slots = {"cache_indices": indices([0, 2, 4], device), "write_indices": indices([5, 1, 4], device, torch.int64)}
    check(varlen, **case | slots, channel_last=channel_last)


@by_order
def test_padding_and_empty_sequences(device, channel_last):
    case = prefill([0, 5, 0, 9, 4, 3], 24, 4, BF16, device) | {"cache_indices": indices([0, 1, 2, -1, 7, -5], device)}
    check(varlen, **case, pad_slot_id=7, channel_last=channel_last)
    check(
        varlen,
        **prefill([4, 6], 24, 4, BF16, device) | {"query_start_loc": indices([2, 4, 7], device)},
        channel_last=channel_last,
    )
    check(varlen, **prefill([], 24, 4, BF16, device), channel_last=channel_last)
    rows = decode((8, 24), 4, BF16, device) | {"conv_state_indices": indices([3, 0, -1, -1, 4, -1, -1, -2], device)}
    check(update, **rows | {"states": rows["states"][:5]}, channel_last=channel_last)


@by_order
@pytest.mark.parametrize("circular", [False, True], ids=["linear", "circular"])
@pytest.mark.parametrize("tokens", [(), (1,), (3,), (13,)], ids=name_of)
@pytest.mark.parametrize(("width", "state_length"), [(1, 1), (2, 1), (3, 3), (4, 3), (4, 4), (4, 9), (8, 7)])
def test_decode_is_exact(device, width, state_length, tokens, circular, channel_last):
    case = decode((3, 40, *tokens), width, BF16, device, state_length)
    check(update, **case, cache_seqlens=indices([0, 5, 1001], device) if circular else None, channel_last=channel_last)


def test_any_chunking_equals_one_pass(device):
    @given(
        st.lists(st.tuples(st.integers(1, 9), st.booleans()), min_size=1, max_size=6),
        st.integers(1, 8),
        st.integers(0, 2),
        st.booleans(),
    )
    def holds(chunks, width, spare, channel_last):
        lengths = [length for length, _ in chunks]
        x = laid_out(normal((16, sum(lengths)), BF16, device), "dense", order_of(2, channel_last))
        w, bias, resume = normal((16, width), BF16, device), normal((16,), BF16, device), indices([1], device)
        whole = normal((1, 16, width - 1 + spare), BF16, device)
        pieces = whole.clone()
        expected = varlen(x, w, bias, whole, offsets_of([sum(lengths)], device), None, resume)
        outputs = [
            update(chunk[None], pieces, w, bias, "silu")[0]
            if as_decode
            else varlen(chunk, w, bias, pieces, offsets_of([length], device), None, resume)
            for chunk, (length, as_decode) in zip(x.split(lengths, dim=1), chunks, strict=True)
        ]
        assert torch.equal(torch.cat(outputs, dim=1), expected)
        assert torch.equal(pieces, whole)

    holds()


@by_order
def test_nan_does_not_cross_a_boundary(device, channel_last):
    case = prefill([6, 5, 7], 32, 4, BF16, device)
    case["x"][:, 5] = torch.nan
    case["states"][case["cache_indices"][1]] = torch.nan  # that sequence has no initial state
    check(varlen, **case, channel_last=channel_last)


BAD_INDICES = [
    ("cache_indices", [0, 99, 2]),
    ("cache_indices", [0, 2**31 - 1, 2]),
    ("write_indices", [0, 5, 2]),
    ("query_start_loc", [0, 4, 9, 2**30]),
    ("query_start_loc", [-7, 4, 9, 12]),
    ("query_start_loc", [0, 9, 4, 12]),
]


@pytest.mark.parametrize(("name", "values"), BAD_INDICES)
def test_bad_indices_are_refused_on_the_cpu(name, values):
    case = prefill([4, 5, 3], 8, 4, BF16, "cpu") | {name: indices(values, "cpu")}
    states, out = case.pop("states"), torch.ones(8, 12)
    before = states.clone()
    with pytest.raises(ValueError, match=name):
        varlen(**case, conv_states=states, out=out)
    assert torch.equal(states, before)
    assert (out == 1).all()


@pytest.mark.sanitize
@by_order
@pytest.mark.parametrize(("name", "values"), BAD_INDICES)
def test_bad_indices_touch_nothing_outside_on_a_gpu(gpu, name, values, channel_last):
    case = prefill([4, 5, 3], 64, 4, BF16, gpu) | {"cache_indices": indices([0, 1, 2], gpu), name: indices(values, gpu)}
    order = order_of(2, channel_last)
    case["x"], states = (
        laid_out(case["x"], "dense", order),
        laid_out(case.pop("states"), "dense", order_of(3, channel_last)),
    )
    out = laid_out(case["x"], "dense", order)
    for algo in algos_of(varlen, **case, conv_states=states, out=out):
        varlen(**case, conv_states=states, out=out.zero_(), algo=algo)
        assert guards_intact(out), algo
        assert guards_intact(states), algo
        if values != sorted(values) and name == "query_start_loc":
            continue  # the faulty sequence has no tokens of its own
        faulty = range(4, 9) if name != "query_start_loc" else range(4) if values[0] else range(9, 12)
        assert out.isnan().all(0).tolist() == [token in faulty for token in range(12)], algo


@pytest.mark.sanitize
def test_a_bad_decode_slot_gives_nan_on_a_gpu(gpu):
    case = decode((3, 64), 4, BF16, gpu) | {"conv_state_indices": indices([1, -1, 0], gpu)}
    y, after = expected_of(update, conv_state=case["states"], **{k: v for k, v in case.items() if k != "states"})
    y[1] = torch.nan
    check(update, **case | {"conv_state_indices": indices([1, 5, 0], gpu)}, expected=(y, after))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("length", [0, 3, 9])
def test_last_tokens(device, length, layout):
    x, offsets = laid_out(normal((20, 24), BF16, device), layout), offsets_of([2, 0, 11, 7], device)
    states = tw.causal_conv1d_varlen_states(x, offsets, length)
    assert_matches(states, expected_of(tw.causal_conv1d_varlen_states, x, offsets, length))
    if length:
        assert torch.equal(states[2], x[13 - length : 13].T)
