import pytest
import torch
from helpers import (
    ACTIVATIONS,
    BF16,
    F16,
    F32,
    FLOATS,
    GATED,
    LAYOUTS,
    UNGATED,
    algos_of,
    assert_matches,
    assert_no_faults,
    bits,
    check,
    expected_of,
    integers,
    laid_out,
    mismatch,
    name_of,
    normal,
    sized,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw

SHAPES = [(1, 1, 1), (1, 200, 520), (7, 72, 40), (16, 128, 256), (33, 65, 127), (64, 64, 64), (130, 264, 136)]
GPU_SHAPES = [
    (1, 6144, 4096),
    (16, 1000, 4104),
    (48, 4096, 1024),
    (128, 2056, 2048),
    (257, 513, 1031),
    (512, 512, 512),
    (2049, 4104, 264),
    (4096, 4096, 128),
    (64, 64, 32768),
    (1000, 5027, 768),
    (70001, 24, 72),
]


@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
@pytest.mark.parametrize("shape", SHAPES, ids=name_of)
def test_integers_are_exact(device, shape, dtype):
    m, n, k = shape
    check(tw.linear, integers((m, k), dtype, device), integers((n, k), dtype, device))


@pytest.mark.parametrize("dtype", [BF16, F16], ids=name_of)
@pytest.mark.parametrize("shape", GPU_SHAPES, ids=name_of)
def test_many_tiles(gpu, shape, dtype):
    m, n, k = shape
    x, w = integers((m, k), dtype, gpu), integers((n, k), dtype, gpu)
    check(tw.linear, x, w)
    check(tw.linear, x, w, integers((n,), F32, gpu), activation="relu", residual=integers((m, n), dtype, gpu))


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
@pytest.mark.parametrize("m", [9, 140])
def test_ragged_edges_with_an_epilogue(device, m, dtype):
    x, w = integers((m, 328), dtype, device), integers((136, 328), dtype, device)
    check(tw.linear, x, w, integers((136,), dtype, device), residual=integers((m, 136), dtype, device), most=None)


@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("shape", [(5, 208, 96), (150, 272, 72), (33, 70, 50)], ids=name_of)
def test_epilogue(device, shape, activation, dtype):
    m, n, k = shape
    x, w = normal((m, k), dtype, device), normal((n, k), dtype, device, k**-0.5)
    residual = normal((m, n // 2 if activation in GATED else n), dtype, device)
    check(tw.linear, x, w, activation=activation, slack=2e-5)
    check(tw.linear, x, w, normal((n,), dtype, device), activation=activation, residual=residual, slack=2e-5)


@pytest.mark.parametrize("activation", UNGATED[1:])
def test_activations_over_their_range(device, activation):
    bias = torch.cat((torch.linspace(-12, 12, 250), torch.tensor([-3e4, -200, -90, 90, 200, 3e4]))).to(device)
    x, w = torch.zeros(2, 16, dtype=BF16, device=device), torch.zeros(256, 16, dtype=BF16, device=device)
    for algo in algos_of(tw.linear, x, w, bias, activation=activation, out_dtype=F32):
        y = tw.linear(x, w, bias, activation=activation, out_dtype=F32, algo=algo)
        torch.testing.assert_close(y.double(), expected_of(tw.linear, x, w, bias, activation), rtol=1e-5, atol=4e-6)


@pytest.mark.parametrize("other", FLOATS, ids=name_of)
@pytest.mark.parametrize("out_dtype", FLOATS, ids=name_of)
@pytest.mark.parametrize("m", [3, 70])
def test_mixed_types(device, m, out_dtype, other):
    x, w = integers((m, 64), BF16, device, 8), integers((72, 64), BF16, device, 8)
    bias, residual = integers((72,), other, device), integers((m, 72), other, device)
    check(tw.linear, x, w, bias, residual=residual, dtype=out_dtype)
    assert tw.linear(x, w, out_dtype=out_dtype).dtype == out_dtype


@pytest.mark.parametrize("operand", ["x", "weight", "residual", "bias", "out"])
@pytest.mark.parametrize("layout", LAYOUTS[1:])
@pytest.mark.parametrize("m", [6, 136])
def test_layouts(device, m, layout, operand):
    shapes = {"x": (m, 104), "weight": (88, 104), "bias": (88,), "residual": (m, 88)}
    tensors = {name: integers(shape, BF16, device) for name, shape in shapes.items()}
    x, w, bias, residual = (laid_out(t, layout if name == operand else "dense") for name, t in tensors.items())
    check(tw.linear, x, w, bias, residual=residual, layout=layout if operand == "out" else "dense")


def test_any_shape_and_layout(device):
    @given(st.tuples(*[st.integers(0, 90)] * 3), st.tuples(*[st.sampled_from(LAYOUTS)] * 3), st.sampled_from(FLOATS))
    def holds(shape, layouts, dtype):
        m, n, k = shape
        x, w = (
            laid_out(integers((m, k), dtype, device), layouts[0]),
            laid_out(integers((n, k), dtype, device), layouts[1]),
        )
        check(tw.linear, x, w, integers((n,), dtype, device), layout=layouts[2])

    holds()


def test_broadcast_operands(device):
    x, w = integers((1, 64), BF16, device).expand(20, 64), integers((40, 1), BF16, device).expand(40, 64)
    check(
        tw.linear, x, w, integers((1,), F32, device).expand(40), residual=integers((40,), BF16, device).expand(20, 40)
    )


@pytest.mark.parametrize("dtype", [BF16, F32], ids=name_of)
@pytest.mark.parametrize("k", [40, 300])
def test_a_residual_that_repeats_along_each_row(device, dtype, k):
    x, w, bias = integers((37, k), dtype, device), integers((75, k), dtype, device), integers((75,), dtype, device)
    check(tw.linear, x, w, bias, residual=integers((37, 1), F32, device).expand(37, 75))


def test_leading_axes(device):
    x, w = integers((3, 5, 4, 32), F16, device), integers((24, 32), F16, device)
    for view in (x, x.transpose(0, 1), x[:, :3], x[0, 0, 0]):
        check(tw.linear, view, w, residual=integers((*view.shape[:-1], 24), F16, device))
    check(tw.linear, x, w, order=(2, 0, 1, 3))


@pytest.mark.parametrize("dtype", [BF16, F32], ids=name_of)
@pytest.mark.parametrize("a_layout", ["dense", "transposed", "odd"])
@pytest.mark.parametrize("b_layout", ["dense", "transposed", "odd"])
@pytest.mark.parametrize("batch", [((), ()), ((3,), ()), ((2, 3), (2, 3))], ids=["plain", "shared", "batched"])
def test_matmul(device, batch, a_layout, b_layout, dtype):
    a, b = integers((*batch[0], 40, 72), dtype, device), integers((*batch[1], 72, 56), dtype, device)
    check(tw.matmul, laid_out(a, a_layout), laid_out(b, b_layout))


def test_matmul_takes_vectors_and_broadcasts(device):
    @settings(max_examples=120)
    @given(
        st.lists(st.tuples(st.integers(0, 3), st.sampled_from(["a", "b", "both"])), max_size=4),
        st.tuples(*[st.sampled_from([1, 3, 8, 16])] * 3),
        st.tuples(*[st.integers(1, 6)] * 2),
        st.tuples(*[st.sampled_from(LAYOUTS)] * 2),
    )
    def holds(axes, sizes, ranks, layouts):
        m, n, k = sizes
        a_batch, b_batch = ([size if owner in (name, "both") else 1 for size, owner in axes] for name in "ab")
        shapes = (*a_batch, m, k)[-ranks[0] :], (*b_batch, k, n)[-ranks[1] :] if ranks[1] > 1 else (k,)
        a, b = (laid_out(integers(shape, BF16, device), layout) for shape, layout in zip(shapes, layouts, strict=True))
        assert_matches(tw.matmul(a, b), a.double() @ b.double())
        if max(ranks) > 1:
            check(tw.matmul, a, b, most=2)

    holds()


@pytest.mark.parametrize(
    ("a_batch", "b_batch"),
    [((), (5,)), ((5,), (1,)), ((2, 1), (3,)), ((4, 3), (4, 1)), ((2, 4, 3), (2, 4, 1))],
    ids=str,
)
def test_matmul_copies_no_operand_that_it_broadcasts(device, a_batch, b_batch):
    a, b = integers((*a_batch, 64, 128), BF16, device), integers((*b_batch, 128, 64), BF16, device)
    assert tw.explain(tw.matmul, a, b).staged == []
    check(tw.matmul, a, b)


def test_matmul_with_irregular_batches(device):
    a, b = integers((4, 3, 9, 16), BF16, device), integers((1, 1, 16, 8), BF16, device)
    check(tw.matmul, a.transpose(0, 1), b.expand(3, 4, 16, 8))
    check(
        tw.matmul, a[:1].expand(2, 3, 9, 16), integers((3, 2, 16, 8), BF16, device).transpose(0, 1), order=(1, 0, 2, 3)
    )


def test_more_batches_than_a_grid_axis_holds(gpu):
    check(tw.matmul, integers((70000, 2, 8), BF16, gpu), integers((70000, 8, 8), BF16, gpu))


@pytest.mark.parametrize("shape", [(0, 8, 8), (8, 0, 8), (8, 8, 0), (0, 0, 0)], ids=name_of)
def test_empty_work(device, shape):
    m, n, k = shape
    x, w, bias = integers((m, k), BF16, device), integers((n, k), BF16, device), integers((n,), BF16, device)
    check(tw.linear, x, w, bias, activation="relu", residual=integers((m, n), BF16, device))
    assert_matches(tw.matmul(x, w.T), torch.zeros(m, n, device=device))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("m", [4, 150])
def test_out_may_be_the_residual(device, m, layout):
    x, w, residual = (
        integers((m, 512), BF16, device),
        integers((72, 512), BF16, device),
        integers((m, 72), BF16, device),
    )
    expected, faults = expected_of(tw.linear, x, w, residual=residual), {}
    probe = laid_out(residual, layout)
    for algo in algos_of(tw.linear, x, w, residual=probe, out=probe):
        out = laid_out(residual, layout)
        faults[algo] = mismatch(tw.linear(x, w, residual=out, out=out, algo=algo), expected)
    assert_no_faults(faults)


def test_halves_of_one_buffer_do_not_overlap(device):
    both, w = integers((20, 128), BF16, device), integers((64, 64), BF16, device)
    expected = expected_of(tw.linear, both[:, :64], w)
    assert_matches(tw.linear(both[:, :64], w, out=both[:, 64:]), expected)


def test_nan_rows_stay_in_their_rows(device):
    x, w = normal((8, 200), BF16, device), normal((72, 200), BF16, device)
    dirty = x.clone()
    dirty[5:] = torch.nan
    for algo in algos_of(tw.linear, x, w):
        y = tw.linear(dirty, w, algo=algo)
        assert torch.equal(bits(y[:5]), bits(tw.linear(x, w, algo=algo)[:5])), algo
        assert y[5:].isnan().all(), algo


def test_results_repeat_bit_for_bit(device):
    m, n, k = sized(device, (70, 384, 7168), (5, 40, 1100))
    x, w = normal((m, k), BF16, device), normal((n, k), BF16, device)
    for algo in algos_of(tw.linear, x, w, out_dtype=F32):
        first, *others = (tw.linear(x, w, out_dtype=F32, algo=algo) for _ in range(4))
        assert all(torch.equal(first, other) for other in others), algo


@pytest.mark.parametrize("out_dtype", [BF16, F32], ids=name_of)
@pytest.mark.parametrize("format", [None, "fp8", "nvfp4"])
def test_batch_invariance(device, format, out_dtype):
    size = sized(device, 2048, 160)
    x, w = normal((1024, size), BF16, device), normal((size, size), BF16, device)
    w = tw.quantize_weight(w, format) if format else w
    alone = tw.linear(x[-1:], w, batch_invariant=True, out_dtype=out_dtype)[0]
    for m in (2, 17, 33, 128, 257, 1024):
        assert torch.equal(tw.linear(x[-m:], w, batch_invariant=True, out_dtype=out_dtype)[-1], alone), m


def test_fp32_keeps_its_precision_unless_asked(device):
    x, w = normal((70, 256), F32, device), normal((72, 256), F32, device)
    check(tw.linear, x, w, slack=5e-6)
    check(tw.linear, x, w, slack=5e-3, options={"precision": "fast"})


def test_explain_names_the_plan_that_runs(device):
    x, w = normal((40, 256), BF16, device), normal((64, 256), BF16, device)
    plan = tw.explain(tw.linear, x, w)
    assert plan.algo in plan.algos
    assert not plan.staged
    assert tw.explain("linear", x, w, algo=plan.algo) == plan
    assert torch.equal(tw.linear(x, w), tw.linear(x, w, algo=plan.algo))
    out = torch.ones(40, 64, dtype=BF16, device=device)
    tw.explain(tw.linear, x, w, out=out)
    assert (out == 1).all()


def test_scratch_is_at_most_one_padded_copy(device):
    x, w = normal((1023, 1031), BF16, device), normal((2049, 1031), BF16, device)
    assert tw.explain(tw.linear, x, w).workspace_bytes <= 1.06 * (x.nbytes + w.nbytes + 2 * 1023 * 2049)
    square = torch.empty(4096, 4096, dtype=BF16, device=device)
    assert tw.explain(tw.linear, square, square, batch_invariant=True).workspace_bytes == 0
