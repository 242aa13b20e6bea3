"""`causal_conv1d_update` as speculative decoding calls it: rejected drafts, and sequences packed end to end."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from helpers import BF16, F16, F32, assert_matches, indices, integers
from test_conv1d import by_order, check, decode, offsets_of

import tilewright as tw

update = tw.causal_conv1d_update


def by_the_window_rule(pieces, states, weight, bias, conv_state_indices, num_accepted_tokens):
    """Each sequence's output (D, L), and the pool afterwards. It shares nothing with the library's reference."""
    states, outputs, width = states.double(), [], weight.shape[1]
    for x, slot, accepted in zip(pieces, conv_state_indices.tolist(), num_accepted_tokens.tolist(), strict=True):
        if slot < 0 or x.shape[1] == 0:
            outputs.append(torch.zeros_like(x).double())
            continue
        window = torch.cat([states[slot, :, accepted - 1 : accepted + width - 2], x.double()], 1)
        outputs.append(F.conv1d(window, weight.double()[:, None], bias.double(), groups=len(weight)))
        states[slot, :, : window.shape[1] - 1] = window[:, 1:]
    return outputs, states


def drafts(shape, sequences, width, spare, dtype, device):
    case = decode((sequences, shape[1]), width, dtype, device, width - 1 + spare)
    accepted = torch.randint(1, spare + 2, (sequences,), device=device)
    return case | {"x": integers(shape, dtype, device, 4), "num_accepted_tokens": accepted}


def without_x(case):
    return {key: value for key, value in case.items() if key != "x"}


@pytest.mark.parametrize(("accepted", "expected"), [(1, 16), (2, 19), (3, 22)])
def test_a_step_continues_from_the_last_accepted_token(device, accepted, expected):
    state, taps = torch.tensor([[[1.0, 2, 3, 0, 0]]], device=device), torch.ones(1, 4, device=device)
    first = update(state.new_tensor([[[4, 5, 6]]]), state, taps, num_accepted_tokens=indices([1], device))
    assert (first.tolist(), state.tolist()) == ([[[10, 14, 18]]], [[[2, 3, 4, 5, 6]]])
    second = update(state.new_tensor([[7]]), state, taps, num_accepted_tokens=indices([accepted], device))
    assert second.item() == expected
    assert state.tolist() == [[[accepted + 2, accepted + 3, 7, 5, 6]]]


@pytest.mark.sanitize
@by_order
@pytest.mark.parametrize(
    ("width", "spare", "tokens"), [(2, 1, 2), (3, 4, 1), (4, 0, 1), (4, 2, 3), (4, 5, 4), (7, 3, 4)]
)
def test_rollback_is_exact(device, width, spare, tokens, channel_last):
    case = drafts((5, 40, tokens), 5, width, spare, BF16, device)
    case["conv_state_indices"][3] = -1
    outputs, after = by_the_window_rule(case["x"], **without_x(case))
    check(update, **case, channel_last=channel_last, expected=(torch.stack(outputs), after))


@pytest.mark.sanitize
@pytest.mark.parametrize("layout", ["dense", "odd", "transposed"])
@pytest.mark.parametrize(("width", "dtype"), [(2, F32), (4, BF16), (5, F16)])
def test_packed_tokens_with_rollback(device, width, dtype, layout):
    lengths = [4, 0, 1, 3, 2]
    case = drafts((sum(lengths) + 2, 72), len(lengths), width, 3, dtype, device)
    case["conv_state_indices"][3] = -1
    outputs, after = by_the_window_rule(case["x"][:-2].T.split(lengths, 1), **without_x(case))
    y = F.pad(torch.cat(outputs, 1), (0, 2)).T  # The last two tokens are in no sequence.
    check(update, **case, query_start_loc=offsets_of(lengths, device), layout=layout, expected=(y, after))


@pytest.mark.parametrize("state_length", [3, 6])
def test_packed_tokens_alone_are_one_update_for_each_sequence(device, state_length):
    lengths = [2, 9, 1]
    case = decode((3, 24), 4, BF16, device, state_length) | {"x": integers((sum(lengths), 24), BF16, device, 4)}
    after, slots = case["states"].clone(), case["conv_state_indices"].split(1)
    outputs = [
        update(x.T[None], after, case["weight"], case["bias"], conv_state_indices=slot)[0].T
        for x, slot in zip(case["x"].split(lengths), slots, strict=True)
    ]
    expected = torch.cat(outputs).double(), after.double()
    check(update, **case, query_start_loc=offsets_of(lengths, device, torch.int64), expected=expected)


def test_the_accepted_tokens_equal_one_pass_over_them(device):
    """A prefill writes the state's first entries, through a slice. Each later call brings three tokens."""
    weight, state = integers((16, 4), BF16, device), torch.zeros(1, 5, 16, dtype=BF16, device=device).mT
    prompt = integers((16, 6), BF16, device, 4)
    kept = [(prompt, tw.causal_conv1d_varlen(prompt, weight, None, state[..., :3], offsets_of([6], device)))]
    for before, after in itertools.pairwise([1, 3, 1, 2, 2, 3]):
        x = integers((1, 16, 3), BF16, device, 4)
        y = update(x, state, weight, activation="silu", num_accepted_tokens=indices([before], device))
        kept.append((x[0, :, :after], y[0, :, :after]))
    x, y = (torch.cat(each, 1).double() for each in zip(*kept, strict=True))
    assert_matches(y.to(BF16), F.silu(F.conv1d(F.pad(x, (3, 0)), weight.double()[:, None], groups=16)), 1e-5)


def test_it_compiles_whole_and_has_gradients(device):
    case = drafts((7, 8), 3, 4, 3, F32, device) | {"query_start_loc": offsets_of([4, 1, 2], device)}
    x, states = case.pop("x"), case.pop("states")
    operands = {key: value for key, value in case.items() if key != "query_start_loc"}
    outputs, after = by_the_window_rule(x.requires_grad_().T.split([4, 1, 2], 1), states, **operands)
    expected = torch.cat(outputs, 1).T
    for run in (update, torch.compile(update, fullgraph=True, backend="aot_eager")):
        with torch.no_grad():
            assert_matches(run(x, pool := states.clone(), **case), expected)
        assert_matches(pool, after.detach())
    found = torch.autograd.grad(update(x, states, **case).square().sum(), x)
    torch.testing.assert_close(found, torch.autograd.grad(expected.square().sum(), x))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_accepted_tokens": [1, 0]}, r"num_accepted_tokens\[1\] is 0"),
        ({"num_accepted_tokens": [1, 4]}, r"num_accepted_tokens\[1\] is 4 but must be from 1 to 3"),
        ({"num_accepted_tokens": [1]}, "num_accepted_tokens has shape"),
        ({"query_start_loc": [0, 1, 5]}, "4 tokens needs Z at least 6"),
        ({"query_start_loc": [0, 3, 6]}, r"query_start_loc\[2\] is 6"),
        ({"cache_seqlens": [0, 0]}, "cache_seqlens cannot be given"),
    ],
)
def test_bad_counts_are_refused_on_the_cpu_and_lose_nothing(change, message):
    case = drafts((5, 8), 2, 4, 2, BF16, "cpu") | {"query_start_loc": offsets_of([3, 2], "cpu")}
    states, out = case.pop("states"), torch.ones(5, 8)
    before = states.clone()
    with pytest.raises(ValueError, match=message):
        update(**case | {key: indices(values, "cpu") for key, values in change.items()}, conv_state=states, out=out)
    assert torch.equal(states, before)
    assert (out == 1).all()


@pytest.mark.sanitize
@pytest.mark.parametrize("count", [0, 4, -1, 2**31 - 1])
def test_a_bad_count_gives_nan_and_keeps_its_state_on_a_gpu(gpu, count):
    case = drafts((3, 64, 2), 3, 4, 2, BF16, gpu)
    padded = case["conv_state_indices"].clone()
    padded[1], case["num_accepted_tokens"][1] = -1, count
    outputs, after = by_the_window_rule(case["x"], **without_x(case) | {"conv_state_indices": padded})
    outputs[1].fill_(torch.nan)
    check(update, **case, expected=(torch.stack(outputs), after))
