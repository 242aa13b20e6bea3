"""int4: groups of any size, zero points and activation order. test_packed.py has what every format shares."""

import pickle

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
    poisoned,
    powers_of_two,
    sized,
)

import tilewright as tw
from tilewright import reference

U8 = torch.uint8
by_type = pytest.mark.parametrize("dtype", [BF16, F16], ids=name_of)
by_order = pytest.mark.parametrize("ordered", [False, True], ids=["plain", "ordered"])
# These are (K, group size). No K but the last two is a whole number of the kernels' deepest steps.
GROUPINGS = [(160, 32), (192, 64), (288, 96), (384, 128), (768, 256), (70, 70), (416, 416), (512, 512), (1024, 128)]
by_grouping = pytest.mark.parametrize("grouping", GROUPINGS, ids=name_of)


def as_bytes(codes):
    return (codes[:, ::2] + 16 * codes[:, 1::2]).to(U8)


def checkpoint(codes, scale, zero_point, ordered=False):
    """`pack_weight`'s tensors, and the float64 weight, which is worked out from the codes before they are paired."""
    k, groups = codes.shape[1], scale.shape[1]
    group = (torch.randperm(k) if ordered else torch.arange(k)).to(codes.device) // (k // groups)
    tensors = {"data": as_bytes(codes), "scale": scale, "zero_point": zero_point.to(U8)}
    weight = (codes - zero_point[:, group]) * scale.double()[:, group]
    return tensors | ({"group_index": group.int()} if ordered else {}), weight


def random_checkpoint(n, k, size, device, ordered=False, scale_type=BF16):
    codes, zero_point = (torch.randint(16, (n, columns), device=device) for columns in (k, k // size))
    return checkpoint(codes, powers_of_two((n, k // size), device, -4, -2).to(scale_type), zero_point, ordered)


def check_int4(x, tensors, weight, gated=False, slack=0.0, dtype=None, most=12, **epilogue):
    packed = tw.pack_weight(format="int4", gated=gated, **tensors)
    expected = expected_of(tw.linear, x, weight, **epilogue)
    check(tw.linear, x, packed, **epilogue, expected=expected, slack=slack, dtype=dtype, most=most)


@by_type
@pytest.mark.parametrize("scale_type", FLOATS, ids=name_of)
@pytest.mark.parametrize("grouping", GROUPINGS[:-2], ids=name_of)
def test_every_code_zero_point_and_group_boundary(device, grouping, scale_type, dtype):
    """Rows of the identity read single weights. At every k, the 256 rows hold each pair of a code and a zero point."""
    k, size = grouping
    rows, columns = torch.arange(256, device=device)[:, None], torch.arange(k, device=device)
    zero_point = (rows // 16 + 5 * columns[: k // size]) % 16
    scale = ((torch.rand(256, k // size, device=device) + 0.25) * (rows % 3 - 0.5)).to(scale_type)
    tensors, weight = checkpoint((rows + columns + columns // 16) % 16, scale, zero_point)
    packed = tw.pack_weight(format="int4", **tensors)
    assert_matches(reference.dequantize(format="int4", **tensors), weight)
    assert_matches(packed.dequantize(F32), weight)

    edges = columns[(columns % size == 0) | (columns % size == size - 1)]
    some = columns[(columns % 32 == 0) | (columns % 32 == 31) | (columns % 7 == 0)]
    for picked in (sized(device, columns, some), edges, edges[-1:]):
        x, exact = torch.eye(k, dtype=dtype, device=device)[picked], weight.T[picked]
        # A weight may be rounded once to x's type. An fp32 scale first loses its last four bits.
        near = [exact * (1 + error) for error in ((0, -(2**-19)) if scale_type == F32 else (0,))]
        faults = {}
        for algo in algos_of(tw.linear, x, packed, out_dtype=F32):
            y = tw.linear(x, packed, out=poisoned(exact.shape, F32, device), algo=algo)
            # A route that keeps the weight exact may round in fp32 once or twice for each later group.
            right = (y - exact).abs() <= (2**-18 if scale_type == F32 else k // size * 2**-23) * exact.abs()
            for each in near:
                right |= y == each.to(dtype)
            faults[algo] = mismatch(y, torch.where(right, y, exact))
        assert_no_faults(faults)


@by_type
@by_grouping
@pytest.mark.parametrize("m", [1, 7, 48, 330])
def test_integers_are_exact(device, m, grouping, dtype):
    n = sized(device, 330, 37)
    tensors = random_checkpoint(n, *grouping, device, scale_type=FLOATS[m % 3])
    check_int4(integers((m, grouping[0]), dtype, device), *tensors, dtype=F32)


@by_type
@pytest.mark.parametrize("size", [32, 64, 128, 4096])
@pytest.mark.parametrize(
    "shape", [(1, 6144), (16, 1000), (96, 4096), (160, 2056), (600, 4104), (2049, 520)], ids=name_of
)
def test_many_tiles(gpu, shape, size, dtype):
    m, n = shape
    x, bias = integers((m, 4096), dtype, gpu, 1), integers((n,), dtype, gpu)
    check_int4(x, *random_checkpoint(n, 4096, size, gpu, ordered=m % 32 == 0), bias=bias)


@pytest.mark.parametrize("grouping", [(8320, 128), (8256, 64), (4128, 96), (4166, 4166)], ids=name_of)
def test_deep_rows(device, grouping):
    check_int4(integers((3, grouping[0]), BF16, device, 1), *random_checkpoint(21, *grouping, device), dtype=F32)


@pytest.mark.sanitize
@by_order
@pytest.mark.parametrize("grouping", [(352, 32), (384, 128), (70, 70)], ids=name_of)
@pytest.mark.parametrize("m", [9, 140])
def test_ragged_edges_with_an_epilogue(device, m, grouping, ordered):
    epilogue = {"bias": integers((136,), BF16, device), "residual": integers((m, 136), BF16, device)}
    x = integers((m, grouping[0]), BF16, device)
    check_int4(x, *random_checkpoint(136, *grouping, device, ordered), **epilogue, most=None if m < 16 else 12)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_epilogue(device, activation, gated):
    for m, n, grouping in ((3, 150, (192, 64)), (70, 74, (256, 128))):
        x = integers((m, grouping[0]), BF16, device) / 8
        residual = normal((m, n // 2 if activation in GATED else n), BF16, device)
        epilogue = {"bias": normal((n,), F32, device), "activation": activation, "residual": residual}
        check_int4(x, *random_checkpoint(n, *grouping, device, ordered=m > 3), gated, slack=2e-5, **epilogue)


@pytest.mark.parametrize("k", [2, 70, 96])
def test_padding_adds_nothing(device, k):
    """Every code is its zero point. Any other code with this scale would overflow fp16."""
    codes, scale = torch.full((5, k), 13, device=device), torch.full((5, 1), 2.0**20, device=device)
    check_int4(integers((3, k), F16, device), *checkpoint(codes, scale, codes[:, :1]))


def test_an_infinite_input_keeps_its_sign(device):
    codes, scale = torch.tensor([[3], [12]], device=device).expand(2, 256), torch.ones(2, 2, device=device)
    x = torch.ones(1, 256, dtype=BF16, device=device)
    x[0, 77] = torch.inf
    check_int4(x, *checkpoint(codes, scale, torch.full((2, 2), 8, device=device)))


@pytest.mark.parametrize(("code", "zero", "right"), [(3, 0, 1.5), (8, 8, 0), (8, None, 0), (8, 7, 0.5), (0, 15, -7.5)])
def test_zero_points_are_taken_as_given(device, code, zero, right):
    zero_point = None if zero is None else torch.full((1, 1), zero, dtype=U8, device=device)
    data, scale = as_bytes(torch.full((1, 32), code, device=device)), torch.full((1, 1), 0.5, device=device)
    packed, x = tw.pack_weight(data, scale, "int4", zero_point=zero_point), torch.eye(1, 32, dtype=BF16, device=device)
    check(tw.linear, x, packed, expected=torch.full((1, 1), right, dtype=torch.float64, device=device))


@pytest.mark.parametrize("index_type", [torch.int32, torch.int64], ids=name_of)
def test_activation_order_is_followed(device, index_type):
    group_index = torch.tensor([1, 0, 1, 0, 0, 1, 0, 1], dtype=index_type, device=device).repeat_interleave(32)
    data, scale = as_bytes(torch.full((1, 256), 9, device=device)), torch.tensor([[1.0, 10.0]], device=device)
    x = torch.arange(1, 9, device=device).repeat_interleave(32)[None].to(BF16)
    for index, right in ((group_index, 32 * 198), (None, 32 * 270)):
        expected = torch.full((1, 1), right, dtype=torch.float64, device=device)
        check(tw.linear, x, tw.pack_weight(data, scale, "int4", group_index=index), expected=expected, dtype=F32)


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_activation_order_in_any_layout(device, layout):
    tensors, weight = random_checkpoint(40, 96, 32, device, ordered=True)
    tensors = {key: laid_out(tensor, layout) for key, tensor in tensors.items()}
    for shape, order in (((96,), None), ((20, 96), None), ((3, 1, 4, 2, 96), (2, 0, 3, 1, 4)), ((0, 96), None)):
        check_int4(laid_out(integers(shape, BF16, device), layout, order), tensors, weight)


def test_activation_order_keeps_the_route_and_reports_its_copy(device):
    x = integers((1, 256), BF16, device)
    weights = (tw.pack_weight(format="int4", **random_checkpoint(64, 256, 128, device, each)[0]) for each in (0, 1))
    plain, ordered = (tw.explain(tw.linear, x, weight) for weight in weights)
    assert (ordered.algo, ordered.staged) == (plain.algo, ["input"])
    assert ordered.workspace_bytes == plain.workspace_bytes + x.nbytes


def test_a_replay_follows_a_new_activation_order(gpu):
    x = integers((4, 256), BF16, gpu)
    packed = tw.pack_weight(format="int4", **random_checkpoint(72, 256, 64, gpu, ordered=True)[0])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = tw.linear(x, packed)
    tensors, weight = random_checkpoint(72, 256, 64, gpu, ordered=True)
    tw.pack_weight(format="int4", out=packed, **tensors)
    graph.replay()
    assert_matches(y, x.double() @ weight.T)


@by_order
@pytest.mark.parametrize("size", [32, 128])
def test_batch_invariance(device, size, ordered):
    most, k = sized(device, (3000, 2048), (300, 512))
    tensors, _ = random_checkpoint(200, k, size, device, ordered)
    tensors["scale"] = torch.rand_like(tensors["scale"])
    packed, x = tw.pack_weight(format="int4", **tensors), normal((most, k), BF16, device)
    alone = tw.linear(x[-1:], packed, batch_invariant=True, out_dtype=F32)[0]
    for m in (2, 17, 129, most):
        assert torch.equal(tw.linear(x[-m:], packed, batch_invariant=True, out_dtype=F32)[-1], alone), m


@by_order
@pytest.mark.parametrize("scale_type", FLOATS, ids=name_of)
@pytest.mark.parametrize("grouping", GROUPINGS[:-2], ids=name_of)
def test_tensors_gives_back_the_checkpoint(device, grouping, scale_type, ordered):
    tensors, _ = random_checkpoint(70, *grouping, device, ordered)
    tensors["scale"] = normal(tensors["scale"].shape, scale_type, device)
    packed = tw.pack_weight(format="int4", gated=scale_type != F16, **tensors)
    for twin in (packed, packed.to("cpu").to(device), pickle.loads(pickle.dumps(packed))):
        found = twin.tensors()
        assert {key: each.dtype for key, each in found.items()} == {key: each.dtype for key, each in tensors.items()}
        assert all(torch.equal(bits(found[key]), bits(tensors[key])) for key in tensors)
    assert_matches(packed.dequantize(F32), reference.dequantize(format="int4", **tensors))
    with pytest.raises(ValueError, match=r"tensors\(\)"):
        packed.unpack()


@pytest.mark.parametrize("source", FLOATS, ids=name_of)
@pytest.mark.parametrize(
    ("k", "asked", "size"), [(256, None, 128), (192, None, 64), (96, None, 32), (192, 96, 96), (70, 70, 70)]
)
def test_quantize_weight_rounds_to_nearest(device, k, asked, size, source):
    weight = normal((48, k), F32, device, 0.02)
    weight[3], weight[4], weight[5], weight[6], weight[7, 1] = 0, weight[4].abs(), -weight[5].abs(), weight[6] / 1e4, 0
    weight = weight.to(source)
    packed = tw.quantize_weight(weight, "int4", group_size=asked)
    scale, groups = packed.tensors()["scale"], weight.double().view(48, -1, size)
    assert (scale.dtype, scale.shape) == (F16 if source == F16 else BF16, (48, k // size))
    step = (groups.amax(-1).clamp(min=0) - groups.amin(-1).clamp(max=0)) / 15
    assert ((scale >= step * (1 - 2**-22)) & (scale <= step * (1 + 2**-7) + 2**-24)).all()
    restored = reference.dequantize(format="int4", **packed.tensors())
    assert ((restored.view_as(groups) - groups).abs() <= scale.double()[..., None] * (0.5 + 1e-5)).all()
    assert not restored[weight == 0].any()


def test_bad_arguments_are_named(device):
    tensors, weight = random_checkpoint(4, 128, 64, device, ordered=True)
    packed = tw.pack_weight(format="int4", **tensors)
    scale, zero_point, index = tensors["scale"], tensors["zero_point"], tensors["group_index"]

    def changed(tensor, value):
        tensor = tensor.clone()
        tensor.view(-1)[-1] = value
        return tensor

    cases = [
        (r"scale has shape \(4, 3\).*K = 128.*group size", {"scale": scale.new_ones(4, 3)}),
        (r"scale has shape \(4, 8\).*multiple of 32", {"scale": scale.new_ones(4, 8)}),
        (r"scale has shape \(4, 0\)", {"scale": scale[:, :0]}),
        (r"scale has shape \(2, 4\) but must be \(4, G\)", {"scale": scale.T}),
        (r"scale has shape \(4\)", {"scale": scale[:, 0]}),
        ("scale is uint8", {"scale": zero_point}),
        ("scale holds NaN", {"scale": changed(scale, torch.nan)}),
        ("scale overflows", {"scale": changed(scale, 3e38)}),
        ("zero_point holds a value above 15", {"zero_point": changed(zero_point, 16)}),
        (r"zero_point has shape \(4, 1\) but must be \(4, 2\)", {"zero_point": zero_point[:, :1]}),
        ("zero_point is int32", {"zero_point": zero_point.int()}),
        (r"group_index has shape \(64\) but must be \(128\)", {"group_index": index[:64]}),
        ("group_index is float32", {"group_index": index.float()}),
        ("group_index must hold.*0 to 1 exactly 64 times", {"group_index": changed(index, 1 - index[-1])}),
        ("group_index must hold", {"group_index": changed(index, 2)}),
        ("group_index must hold", {"group_index": changed(index, -1)}),
        ("group_index must hold", {"group_index": index.long() + 2**32}),
        ("out holds.*and a group_index but", {"group_index": None}),
        ("out holds.*bfloat16 scales.*float16 scales", {"scale": scale.half()}),
    ]
    for message, change in cases:
        with pytest.raises((ValueError, TypeError), match=message):
            tw.pack_weight(format="int4", out=packed, **tensors | change)
    assert_matches(packed.dequantize(F32), weight)
    for name in ("zero_point", "group_index"):
        with pytest.raises(ValueError, match=f"{name} was given, but int8 has no"):
            tw.pack_weight(tensors["data"].view(torch.int8), 1.0, "int8", **{name: tensors[name]})


@pytest.mark.parametrize(
    ("format", "k", "size", "message"),
    [
        ("int4", 192, 128, "group_size is 128.*divide K = 192"),
        ("int4", 192, 48, "group_size is 48.*multiple of 32"),
        ("int4", 192, 0, "group_size is 0"),
        ("int4", 192, -1, "group_size is -1"),
        ("int4", 192, 32.0, "group_size is 32.0"),
        ("int4", 48, None, "K is 48.*group_size = 48"),
        ("int4", 7, 7, "K is 7 but must be even"),
        ("nvfp4", 64, 32, "group_size is 32.*always 16"),
        ("fp8", 64, 32, "group_size is 32 but fp8 has no groups"),
    ],
)
def test_bad_group_sizes_are_named(device, format, k, size, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tw.quantize_weight(torch.ones(4, k, device=device), format, group_size=size)


@by_order
def test_checkpoint_names(device, ordered):
    tensors, _ = random_checkpoint(8, 128, 32, device, ordered)
    tensors["zero_point"].zero_()  # Formats without zero points pass over such a tensor.
    names = {
        "data": "weight",
        "scale": "weight_scale",
        "zero_point": "weight_zero_point",
        "group_index": "weight_g_idx",
    }
    stored = {names[key]: tensor for key, tensor in tensors.items()}
    layer = tw.accelerate(torch.nn.Linear(128, 8, bias=False, device=device), "int4", verbose=False)
    layer.load_state_dict(stored)
    for dense in (tw.load_weight(stored, "").dequantize(F32), layer.weight.dequantize()):
        assert_matches(dense, reference.dequantize(format="int4", **tensors))
    assert layer.state_dict().keys() == stored.keys()
    assert all(torch.equal(layer.state_dict()[name], tensor) for name, tensor in stored.items())
    del stored["weight_zero_point"]  # Other tools store signed codes under these names.
    with pytest.raises(ValueError, match="weight_scale"):
        tw.load_weight(stored, "")
