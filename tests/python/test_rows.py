"""rms_norm, rotary_embedding and softmax_top_k."""

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    BF16,
    F16,
    F32,
    LAYOUTS,
    UNGATED,
    algos_of,
    assert_matches,
    bits,
    expected_of,
    guards_intact,
    laid_out,
    normal,
    poisoned,
)
from hypothesis import given
from hypothesis import strategies as st

import tilewright as tw

SLACK = 4e-6
floats = st.sampled_from([BF16, F16, F32])
layouts = st.sampled_from(LAYOUTS)


def check_norm(x, weight=None, layout="dense", slack=SLACK, **options):
    expected = expected_of(tw.rms_norm, x, weight, **options)
    for algo in algos_of(tw.rms_norm, x, weight, **options, out=poisoned(x.shape, x.dtype, x.device, layout)):
        out = poisoned(x.shape, x.dtype, x.device, layout)
        y = tw.rms_norm(x, weight, **options, out=out, algo=algo)
        if options.get("residual") is None:
            assert_matches(y, expected, slack)
        else:
            assert_matches(y[0], expected[0], slack)
            assert_matches(y[1], (x.float() + options["residual"].float()).double())
        assert guards_intact(out), algo


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [BF16, F16, F32])
@pytest.mark.parametrize("shape", [(300, 8), (37, 128), (1, 4096), (3, 1001), (2, 8200), (2, 16392)], ids=str)
def test_dense_rows(device, dtype, shape):
    x, weight = normal(shape, dtype, device), normal(shape[1], dtype, device)
    check_norm(x, weight)
    check_norm(x, weight.float(), residual=normal(shape, dtype, device), weight_offset=1.0, eps=0.25)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [BF16, F32])
@pytest.mark.parametrize("shape", [(5, 2048), (70, 2051)], ids=str)
def test_long_rows_of_a_column_major_matrix(device, dtype, shape):
    x, weight = normal(shape[::-1], dtype, device).T, normal(shape[1], dtype, device)
    check_norm(x, weight, "pitched")
    expected = expected_of(tw.rms_norm, x, weight)
    assert_matches(tw.rms_norm(x, weight), expected, SLACK)
    assert_matches(tw.rms_norm(x, weight, out=x), expected, SLACK)


@given(data=st.data(), shape=st.lists(st.sampled_from([1, 2, 3, 8, 24]), min_size=1, max_size=4))
def test_any_axis_layout_and_types(device, data, shape):
    def operand(shape):
        order = data.draw(st.permutations(range(len(shape))))
        return laid_out(normal(shape, data.draw(floats), device), data.draw(layouts), order)

    axis, activation = data.draw(st.integers(-len(shape), len(shape) - 1)), data.draw(st.sampled_from(UNGATED))
    weight, residual = (operand(each) if data.draw(st.booleans()) else None for each in ([shape[axis]], shape))
    check_norm(operand(shape), weight, data.draw(layouts), 2e-5, axis=axis, activation=activation, residual=residual)


def test_it_is_pytorchs_rms_norm_and_keeps_the_memory_order(device):
    x, weight = normal((2, 24, 3, 5), F32, device).to(memory_format=torch.channels_last), normal(24, F32, device)
    y = tw.rms_norm(x, weight, 1e-3, axis=1)
    torch.testing.assert_close(y, F.rms_norm(x.movedim(1, -1), [24], weight, 1e-3).movedim(-1, 1))
    assert y.stride() == x.stride()


def test_in_place_and_a_nan_row_harms_no_other(device):
    x = normal((9, 64), BF16, device)
    clean = tw.rms_norm(x)
    x[4, 7] = torch.nan
    assert tw.rms_norm(x, out=x) is x
    assert x[4].isnan().all()
    assert torch.equal(bits(x)[[0, 3, 5, 8]], bits(clean)[[0, 3, 5, 8]])


def test_empty_operands(device):
    new = torch.empty(0, device=device).new_empty
    assert tw.rms_norm(new(0, 8), new(8)).shape == (0, 8)
    assert tw.rms_norm(new(3, 0), residual=new(3, 0))[1].shape == (3, 0)
    assert tw.rotary_embedding(new(2, 3, 0, 8), new(2, 1, 0, 8), new(1, 0, 8), new(1, 0, 8))[1].shape == (2, 1, 0, 8)
    assert tw.softmax_top_k(new(4, 8), 0)[1].shape == (4, 0)


def heads(device, dtype, size, batch=2):
    """As one product for q, k and v leaves them."""
    q, k, _ = normal((2, 19, 7, size), dtype, device).transpose(1, 2).split([3, 2, 2], 1)
    return q, k, normal((batch, 19, size), dtype, device), normal((batch, 19, size), dtype, device)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [BF16, F16, F32])
@pytest.mark.parametrize(("size", "batch"), [(16, 1), (96, 2), (128, 1), (512, 2), (10, 2)])
def test_rotary_embedding(device, dtype, size, batch):
    plain = heads(device, dtype, size, batch)
    for operands in (plain, (*plain, normal(size, dtype, device), normal(size, dtype, device), 0.25)):
        expected = expected_of(tw.rotary_embedding, *operands)
        for algo in algos_of(tw.rotary_embedding, *operands):
            for found, right in zip(tw.rotary_embedding(*operands, algo=algo), expected, strict=True):
                assert_matches(found, right, SLACK)
                assert found.transpose(1, 2).is_contiguous()
                found.fill_(torch.nan)


def test_rotary_embedding_multiplies_complex_numbers(device):
    q, k, angles, _ = heads(device, F32, 16)
    turn = torch.polar(torch.ones_like(angles[..., :8]), angles[..., :8])
    found = tw.rotary_embedding(q, k, turn.real.repeat(1, 1, 2), turn.imag.repeat(1, 1, 2))
    for x, y in zip((q, k), found, strict=True):
        torch.testing.assert_close(torch.complex(*y.chunk(2, -1)), torch.complex(*x.chunk(2, -1)) * turn[:, None])


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [BF16, F16, F32])
@pytest.mark.parametrize(("experts", "k"), [(1, 1), (2, 2), (7, 3), (60, 4), (128, 8), (513, 300), (1030, 2)])
def test_top_k_breaks_ties_by_id(device, dtype, experts, k):
    logits = laid_out((normal((2, 9, experts), F32, device) * 4).round().div(4).to(dtype), "pitched")
    logits[0, 0, 1:] = -torch.inf
    for renormalize in (False, True):
        weights, ids = expected_of(tw.softmax_top_k, logits, k, renormalize)
        for algo in algos_of(tw.softmax_top_k, logits, k):
            found = tw.softmax_top_k(logits, k, renormalize=renormalize, algo=algo)
            assert_matches(found[0], weights, SLACK)
            assert torch.equal(found[1], ids), algo
            found[0].fill_(torch.nan), found[1].fill_(-1)


def test_top_k_of_a_nan_row_has_real_ids(device):
    logits = torch.tensor([[1, torch.nan, 3, -torch.nan], [1, 2, 3, 0]], device=device)
    for algo in algos_of(tw.softmax_top_k, logits, 3):
        weights, ids = tw.softmax_top_k(logits, 3, algo=algo)
        assert ids.tolist() == [[1, 3, 2], [2, 1, 0]]
        assert weights.isnan().tolist() == [[True] * 3, [False] * 3]


def chain(ops, q, k, cos, sin, weight):
    q, k = ops.rotary_embedding(q, k, cos, sin, weight, weight)
    y, h = ops.rms_norm(q, weight, residual=q * 2, activation="silu")
    return ops.softmax_top_k(ops.rms_norm(y + h, axis=1) + k[:, :1], 3, renormalize=True)[0]


def test_gradients_and_compiling_with_dynamic_sizes(device):
    operands = [each.clone().requires_grad_() for each in (*heads(device, F32, 16), normal(16, F32, device))]
    expected = chain(tw.reference, *operands)
    direction = torch.randn_like(expected)
    gradients = torch.autograd.grad(expected, operands, direction)
    for operand in operands[:4]:
        torch._dynamo.mark_dynamic(operand, operand.dim() - 2)  # This is the axis of tokens.
    for run in (chain, torch.compile(chain, fullgraph=True, backend="aot_eager")):
        found = run(tw, *operands)
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(torch.autograd.grad(found, operands, direction), gradients, rtol=1e-3, atol=1e-4)


REFUSED = [
    (r"weight has shape \(8\) but must be \(4\)", lambda new: tw.rms_norm(new(4, 8), new(8), axis=0)),
    ("axis is 2", lambda new: tw.rms_norm(new(4, 8), axis=2)),
    (r"x has shape \(\)", lambda new: tw.rms_norm(new(()))),
    ("residual has shape", lambda new: tw.rms_norm(new(4, 8), residual=new(8))),
    ("activation is swiglu", lambda new: tw.rms_norm(new(4, 8), activation="swiglu")),
    ("eps must be", lambda new: tw.rms_norm(new(4, 8), None, torch.inf)),
    ("eps is None", lambda new: tw.rms_norm(new(4, 8), None, None)),
    ("weight_offset needs a weight", lambda new: tw.rms_norm(new(4, 8), weight_offset=1.0)),
    ("out is float16", lambda new: tw.rms_norm(new(4, 8), out=new(4, 8).half())),
    ("overlap residual", lambda new: tw.rms_norm(new(4, 8), residual=(r := new(4, 8)), out=r)),
    ("even D", lambda new: tw.rotary_embedding(new(1, 2, 3, 5), new(1, 2, 3, 5), new(1, 3, 5), new(1, 3, 5))),
    ("k has shape", lambda new: tw.rotary_embedding(new(1, 2, 3, 4), new(1, 2, 2, 4), new(1, 3, 4), new(1, 3, 4))),
    ("sin has shape", lambda new: tw.rotary_embedding(new(1, 2, 3, 4), new(1, 2, 3, 4), new(1, 3, 4), new(1, 3, 2))),
    ("together", lambda new: tw.rotary_embedding(*[new(1, 2, 3, 4)] * 2, *[new(1, 3, 4)] * 2, new(4))),
    ("k is 9", lambda new: tw.softmax_top_k(new(4, 8), 9)),
    ("at most 65536", lambda new: tw.softmax_top_k(new(1, 65537), 1)),
]


@pytest.mark.parametrize(("message", "call"), REFUSED, ids=[case[0] for case in REFUSED])
def test_bad_input_is_refused(message, call):
    with pytest.raises((ValueError, TypeError), match=message):
        call(torch.zeros)
