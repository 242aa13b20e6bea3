"""`grouped_linear`, on every route."""

import itertools

import pytest
import torch
from helpers import (
    ACTIVATIONS,
    BF16,
    F16,
    F32,
    FLOATS,
    FORMATS,
    FP8,
    LAYOUTS,
    algos_of,
    check,
    expected_of,
    indices,
    integers,
    laid_out,
    name_of,
    normal,
    sized,
)
from hypothesis import given
from hypothesis import strategies as st

import tilewright as tw
from tilewright import reference
from tilewright.ops._formats import stacked_samples

COUNTS = [1, 0, 70, 5, 0, 64, 3]


def offsets_of(counts, device, first=0, dtype=torch.int32):
    return indices(list(itertools.accumulate(counts, initial=first)), device, dtype)


def test_the_reference_is_a_linear_for_each_group():
    x, w, b = torch.randn(9, 4).double(), torch.randn(3, 6, 4).double(), torch.randn(3, 6).double()
    groups = [x.new_zeros(1, 6), x[1:3] @ w[0].T + b[0], x[3:7] @ w[2].T + b[2], x.new_zeros(2, 6)]
    torch.testing.assert_close(reference.grouped_linear(x, w, torch.tensor([1, 3, 3, 7]), b), torch.cat(groups))


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
def test_empty_groups_and_no_rows(device, dtype):
    weight = torch.arange(1, 5, device=device).to(dtype).view(4, 1, 1)
    x = torch.tensor([[1], [2], [3]], dtype=dtype, device=device)
    expected = torch.tensor([[2.0], [4], [12]], device=device).double()
    check(tw.grouped_linear, x, weight, offsets_of([0, 2, 0, 1], device), expected=expected)
    assert tw.grouped_linear(x[:0], weight, offsets_of([0] * 4, device)).shape == (0, 1)


@pytest.mark.sanitize
@pytest.mark.parametrize(("experts", "n", "k"), [(0, 8, 8), (2, 0, 8), (2, 8, 0)])
def test_empty_axes(device, experts, n, k):
    x, w, b = (
        integers((5, k), BF16, device),
        integers((experts, n, k), BF16, device),
        integers((experts, n), F32, device),
    )
    check(tw.grouped_linear, x, w, offsets_of([2] * experts, device), b)


@pytest.mark.sanitize
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
def test_any_layout(device, dtype, layout):
    """The rows in no group hold NaN, which must reach no result."""
    experts, rows, n, k = len(COUNTS), sum(COUNTS) + 5, 72, 88
    x, w = integers((rows, k), dtype, device), integers((experts, n, k), dtype, device)
    x[:2] = x[-3:] = torch.nan
    operands = x, w, offsets_of(COUNTS, device, 2, torch.int64), integers((experts, n), F32, device)
    check(tw.grouped_linear, *(laid_out(each, layout) for each in operands), layout=layout)


def test_experts_that_lie_out_of_alignment_or_share_their_memory(device):
    x, offsets = integers((sum(COUNTS), 64), BF16, device), offsets_of(COUNTS, device)
    values = integers((len(COUNTS) * (32 * 64 + 1),), BF16, device)
    for stride in (0, 32 * 64 + 1):
        check(tw.grouped_linear, x, values.as_strided((len(COUNTS), 32, 64), (stride, 64, 1)), offsets)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(device, activation):
    x, w = integers((sum(COUNTS), 32), BF16, device), integers((len(COUNTS), 80, 32), BF16, device) / 2
    bias = normal((len(COUNTS), 80), F32, device)
    check(tw.grouped_linear, x, w, offsets_of(COUNTS, device), bias, activation=activation, dtype=F32, slack=2e-5)


@pytest.mark.sanitize
@pytest.mark.parametrize(("dtype", "activation"), [(BF16, None), (F16, None), (BF16, "swiglu")], ids=name_of)
@pytest.mark.parametrize("format", FORMATS)
def test_packed_stacks(device, format, dtype, activation):
    counts, n, k = [2, 0, 66, 5], 136, 160
    x, bias = laid_out(integers((sum(counts) + 2, k), dtype, device) / 8, "pitched"), integers((4, n), F32, device)
    offsets = offsets_of(counts, device, 1)
    with torch.device(device):
        samples = stacked_samples(format, 4, n, k)
    for tensors in samples.values():
        dense = reference.dequantize(format=format, **tensors)
        expected = expected_of(tw.grouped_linear, x, dense, offsets, bias, activation=activation)
        stack = tw.pack_weight(format=format, gated=activation is not None, **tensors)
        options = {"activation": activation, "slack": 2e-5 if activation else 0}
        check(tw.grouped_linear, x, stack, offsets, bias, expected=expected, **options)


def test_groups_that_fill_the_device(device):
    counts = sized(device, [700, 0, 1, 129, 2000, 255, 256, 17], [300, 0, 1, 17])
    n, k = sized(device, (1024, 512), (288, 300))
    x, w = integers((sum(counts), k), BF16, device), integers((len(counts), n, k), BF16, device)
    check(tw.grouped_linear, x, w, offsets_of(counts, device), algos=sized(device, None, ["grouped", "loops"]))


WILD = st.integers(-3, 43) | st.sampled_from([-(2**63), -(2**31), 2**31 - 1, 2**32 + 5, 2**63 - 1])


@pytest.mark.sanitize
@given(values=st.lists(WILD, min_size=2, max_size=7), narrow=st.booleans())
def test_offsets_may_hold_anything(device, values, narrow):
    offsets = indices(values, device, torch.int64).to(torch.int32 if narrow else torch.int64)
    x, w = integers((40, 16), BF16, device), integers((len(values) - 1, 8, 16), BF16, device)
    check(tw.grouped_linear, x, w, offsets, most=2)


def test_more_experts_than_a_scan_has_spans(device):
    offsets = (torch.arange(2501, device=device) // 25 + torch.randint(-2, 3, (2501,), device=device)).int()
    x, w = integers((100, 8), BF16, device), integers((2500, 8, 8), BF16, device)
    expert = torch.searchsorted(offsets.cummax(0).values, torch.arange(100, device=device).int(), right=True) - 1
    expected = (w.double()[expert % 2500] @ x.double()[..., None])[..., 0] * ((expert >= 0) & (expert < 2500))[:, None]
    check(tw.grouped_linear, x, w, offsets, expected=expected, algos=sized(device, None, ["grouped"]))


def test_a_batch_invariant_row_ignores_the_size_of_its_group(device):
    x, w = normal((300, 520), BF16, device), normal((2, 64, 520), BF16, device)
    options = {"batch_invariant": True, "out_dtype": F32}
    whole = tw.grouped_linear(x, w, offsets_of([0, 300], device), **options)
    for rows in (1, 3, 70):
        assert torch.equal(tw.grouped_linear(x[:rows], w, offsets_of([0, rows], device), **options), whole[:rows])


def test_gradients(device):
    x, w, b = (normal(shape, F32, device).requires_grad_() for shape in ((9, 8), (3, 6, 8), (3, 6)))
    offsets, upstream = indices([1, 3, 3, 7], device), normal((9, 3), F32, device)
    groups = [reference.linear(x[first:end], w[e], b[e], "swiglu") for e, first, end in ((0, 1, 3), (2, 3, 7))]
    expected = torch.autograd.grad(torch.cat(groups), (x, w, b), upstream[1:7])
    for call in (tw.grouped_linear, torch.compile(tw.grouped_linear, fullgraph=True, backend="aot_eager")):
        found = torch.autograd.grad(call(x, w, offsets, b, activation="swiglu"), (x, w, b), upstream)
        torch.testing.assert_close(found, expected)


def test_a_graph_replays_with_new_offsets(gpu):
    x, w = integers((200, 128), BF16, gpu), integers((4, 128, 128), BF16, gpu)
    offsets = offsets_of([50] * 4, gpu)
    for algo in algos_of(tw.grouped_linear, x, w, offsets, most=2):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = tw.grouped_linear(x, w, offsets, algo=algo)
        for counts in ([0, 200, 0, 0], [1, 2, 3, 4], [50] * 4):
            offsets.copy_(offsets_of(counts, gpu))
            graph.replay()
            assert torch.equal(y, expected_of(tw.grouped_linear, x, w, offsets).to(BF16)), algo


@pytest.mark.large
@pytest.mark.parametrize("packed", [False, True])
def test_a_stack_of_more_than_4_gib(gpu, packed):
    experts, n, k = 1030 if packed else 520, 2048, 2048
    weight = torch.zeros((experts, n, k), dtype=FP8 if packed else BF16, device=gpu)
    weight[-2:] = integers((2, n, k), weight.dtype, gpu)
    x, offsets = integers((75, k), BF16, gpu), offsets_of([0] * (experts - 2) + [70, 5], gpu)
    expected = expected_of(tw.grouped_linear, x, weight[-2:], offsets[-3:])
    stack = tw.pack_weight(weight, 1.0, "fp8") if packed else weight
    assert stack.nbytes > 2**32
    check(tw.grouped_linear, x, stack, offsets, expected=expected, dtype=F32, most=4)
    down = integers((experts, k, 8), BF16, gpu)
    ids = indices([[experts - 2]] * 70 + [[experts - 1]] * 5, gpu)
    first = tw.pack_weight(weight[:, :8], 1.0, "fp8") if packed else weight[:, :8]
    shares = torch.ones(75, 1, device=gpu)
    expected = expected_of(tw.moe, x, weight[-2:, :8], down[-2:], ids - experts + 2, shares, activation=None)
    check(tw.moe, x, first, down, ids, shares, activation=None, expected=expected, slack=0.02, most=4)


def test_errors_name_the_argument():
    x, w, offsets = torch.ones(5, 8), torch.ones(2, 6, 8), torch.zeros(3).int()
    one = tw.quantize_weight(w[0], "fp8")
    for message, call in {
        r"x has shape \(5, 7\)": lambda: tw.grouped_linear(x[:, :7], w, offsets),
        r"x has shape \(1, 5, 8\)": lambda: tw.grouped_linear(x[None], w, offsets),
        r"weight has shape \(6, 8\) but must be \(E": lambda: tw.grouped_linear(x, w[0], offsets),
        r"weight has shape \(6, 8\) but must be a stack": lambda: tw.grouped_linear(x.half(), one, offsets),
        "weight is float16": lambda: tw.grouped_linear(x, w.half(), offsets),
        "x is float32": lambda: tw.grouped_linear(x, tw.quantize_weight(w, "fp8"), offsets),
        r"offsets has shape \(2\) but must be \(3\)": lambda: tw.grouped_linear(x, w, offsets[:2]),
        "offsets is float32": lambda: tw.grouped_linear(x, w, offsets.float()),
        r"bias has shape \(6\)": lambda: tw.grouped_linear(x, w, offsets, torch.ones(6)),
        "weight has 5": lambda: tw.grouped_linear(x, w[:, :5], offsets, activation="geglu"),
        "out has shape": lambda: tw.grouped_linear(x, w, offsets, out=torch.ones(5, 5)),
        "must not overlap x": lambda: tw.grouped_linear(x, w, offsets, out=x[:, :6]),
        "quantize_input needs": lambda: tw.grouped_linear(x, w, offsets, quantize_input="fp8"),
        "does not take rows in groups": lambda: tw.grouped_linear(x, w, offsets, algo="direct_split_k"),
        r"limit of 2\^30": lambda: tw.grouped_linear(x[:1].expand(2**30 + 1, 8), w, offsets),
        "limit of 65536": lambda: tw.grouped_linear(x, w[:1].expand(2**16 + 1, 6, 8), offsets),
    }.items():
        with pytest.raises((ValueError, TypeError), match=message):
            call()
