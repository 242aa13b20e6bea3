import copy
import io

import pytest
import torch
from helpers import (
    BF16,
    F16,
    F32,
    FORMATS,
    FP8,
    GATED,
    I8,
    LAYOUTS,
    assert_matches,
    bits,
    check,
    expected_of,
    integers,
    laid_out,
    name_of,
    normal,
    powers_of_two,
    quantized,
)

import tilewright as tw
from tilewright import reference

by_format = pytest.mark.parametrize("format", FORMATS)
by_type = pytest.mark.parametrize("dtype", [BF16, F16], ids=name_of)


def check_packed(
    x, data, scale, format, global_scale=None, gated=False, slack=0.0, dtype=None, layout="dense", most=12, **epilogue
):
    packed = tw.pack_weight(data, scale, format, global_scale=global_scale, gated=gated)
    expected = expected_of(tw.linear, x, reference.dequantize(data, scale, format, global_scale), **epilogue)
    check(tw.linear, x, packed, **epilogue, expected=expected, slack=slack, dtype=dtype, layout=layout, most=most)


def byte_tensor(values, device):
    return torch.tensor(values, dtype=torch.uint8, device=device)


@by_format
@by_type
@pytest.mark.parametrize(
    "shape", [(1, 1, 32), (1, 200, 544), (17, 65, 96), (130, 136, 160), (4, 8, 0), (0, 8, 32), (4, 0, 32)], ids=name_of
)
def test_integers_are_exact(device, shape, dtype, format):
    m, n, k = shape
    check_packed(integers((m, k), dtype, device), *quantized(format, n, k, device), format)


@by_format
@by_type
@pytest.mark.parametrize(
    "shape", [(1, 6144, 4096), (16, 1000, 4128), (64, 4096, 1024), (128, 2056, 2048), (2049, 4104, 288)], ids=name_of
)
def test_many_tiles(gpu, shape, dtype, format):
    m, n, k = shape
    check_packed(
        integers((m, k), dtype, gpu, 1), *quantized(format, n, k, gpu), format, bias=integers((n,), dtype, gpu)
    )


@pytest.mark.sanitize
@by_format
@pytest.mark.parametrize("m", [9, 140])
def test_ragged_edges_with_an_epilogue(device, m, format):
    epilogue = {"bias": integers((136,), BF16, device), "residual": integers((m, 136), BF16, device)}
    check_packed(
        integers((m, 352), BF16, device), *quantized(format, 136, 352, device), format, 0.25, **epilogue, most=None
    )


@pytest.mark.parametrize(("format", "k"), [("fp8", 77), ("int8", 1), ("nvfp4", 16), ("nvfp4", 208), ("fp8", 13653)])
def test_odd_depths(device, format, k):
    check_packed(integers((5, k), BF16, device, 1), *quantized(format, 27, k, device), format)


@by_format
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("activation", ["gelu", *GATED])
@pytest.mark.parametrize("shape", [(3, 256), (70, 74)], ids=name_of)
def test_either_arrangement_serves_any_activation(device, shape, activation, gated, format):
    m, n = shape
    x, by_row = integers((m, 64), BF16, device), powers_of_two((n,), device, -5, -3)
    epilogue = {"bias": normal((n,), F32, device), "activation": activation}
    check_packed(x, *quantized(format, n, 64, device), format, by_row, gated, slack=2e-5, **epilogue)


@by_format
@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_layouts(device, layout, format):
    data, scale = (laid_out(part, layout) for part in quantized(format, 40, 96, device))
    check_packed(laid_out(integers((20, 96), BF16, device), layout), data, scale, format, layout=layout)


@pytest.mark.parametrize("format", ["fp8", "int8"])
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("shape", [(), (1,), (300,), (300, 1), (3, 3), (3, 1, 3, 1)], ids=name_of)
def test_scale_shapes(device, shape, gated, format):
    data, _ = quantized(format, 300, 272, device)
    for m in (4, 70):
        x, scale = integers((m, 272), BF16, device), powers_of_two(shape, device).to(BF16)
        check_packed(x, data, scale, format, 0.5, gated)


@pytest.mark.parametrize("m", [4, 70])
def test_block_scales_are_not_rounded(device, m):
    data, scale = quantized("fp8", 256, 384, device)[0], torch.rand(2, 3, device=device) + 0.5
    check_packed(integers((m, 384), BF16, device), data, scale, "fp8", dtype=F32, slack=1e-5)


def every_code(format, device):
    """One row for each finite scale, holding every finite code."""
    codes = torch.arange(256, device=device).to(torch.uint8)
    finite = codes[codes & 127 != 127]
    if format in ("fp8", "int8"):
        row = finite.view(FP8) if format == "fp8" else codes.view(I8)
        return row.expand(8, -1), powers_of_two((8,), device)
    pairs = codes[:16] * 16 + codes[:16].flip(0)
    if format == "int4":
        scales = torch.tensor([0, 2**-14, 0.375, -1.5, 15, 4096], device=device)
        return pairs.expand(len(scales), -1), scales[:, None]
    # mxfp4's largest scales overflow fp32, and its smallest give subnormals, which tensor cores may flush.
    scales = finite.view(FP8)[:, None].expand(-1, 2) if format == "nvfp4" else codes[2:253, None]
    return pairs.expand(len(scales), -1), scales


@by_format
@by_type
def test_every_code_with_every_scale(device, dtype, format):
    data, scale = every_code(format, device)
    packed = tw.pack_weight(data, scale, format)
    assert_matches(packed.dequantize(F32), reference.dequantize(data, scale, format))
    identity = torch.eye(packed.shape[1], dtype=dtype, device=device)
    for x in (identity, identity[:16], identity[16:32]):
        check_packed(x, data, scale, format, dtype=F32)


@pytest.mark.sanitize
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("m", [3, 40, 300])
def test_mxfp4_beyond_the_range_of_fp16(device, m, gated):
    """Rows lie far above and below fp16's range, and the groups of each differ by up to 2^6."""
    data, scale = quantized("mxfp4", 138, 352, device)
    by_row = torch.randint(-90, 90, (138, 1), device=device)
    scale = (torch.randint_like(scale, 124, 131) + by_row).to(torch.uint8)
    check_packed(integers((m, 352), F16, device), data, scale, "mxfp4", gated=gated, dtype=F32)
    x, undone = integers((m, 352), F16, device), 2.0 ** (-by_row[:, 0] - 6)
    check_packed(x, data, scale, "mxfp4", undone, gated, slack=2e-5, activation="swiglu", dtype=F32)


def test_the_low_nibble_comes_first(device):
    packed = tw.pack_weight(byte_tensor([[0x71] * 8], device), torch.ones(1, 1, device=device).to(FP8), "nvfp4")
    assert packed.dequantize(F32)[0, :2].tolist() == [0.5, 6.0]
    assert tw.linear(torch.eye(16, dtype=BF16, device=device)[:2], packed).flatten().tolist() == [0.5, 6.0]


def test_fused_layers_keep_their_own_global_scales(device):
    by_row = torch.tensor([1.0, 2.14], device=device).repeat_interleave(24) / 7
    x = integers((3, 64), BF16, device)
    check_packed(x, *quantized("nvfp4", 48, 64, device), "nvfp4", by_row, True, slack=2e-5, activation="swiglu")


@by_format
@pytest.mark.parametrize("gated", [False, True])
def test_unpack_gives_back_the_checkpoint(device, gated, format):
    data, scale = quantized(format, 70, 96, device)
    packed = tw.pack_weight(data, scale, format, global_scale=0.5 if format == "nvfp4" else None, gated=gated)
    assert (packed.shape, packed.format) == ((70, 96), format)
    torch.save(packed, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for twin in (packed, packed.to("cpu").to(device), copy.deepcopy(packed), loaded):
        new_data, new_scale, global_scale = twin.unpack()
        assert torch.equal(bits(new_data), bits(data))
        assert torch.equal(bits(new_scale), bits(scale))
        assert global_scale.tolist() == 0.5 if format == "nvfp4" else global_scale is None
    assert packed.to(device) is packed


@by_format
def test_packing_adds_little_memory(device, format):
    data, scale = quantized(format, 1024, 4096, device)
    # An int4 group's scale and zero point share four bytes.
    scale_bytes = 4 * scale.numel() if format == "int4" else scale.nbytes
    assert tw.pack_weight(data, scale, format).nbytes <= 1.03 * (data.nbytes + scale_bytes)


@pytest.mark.parametrize(("format", "error"), [("fp8", 0.03), ("int8", 0.01), ("nvfp4", 0.1), ("mxfp4", 0.13)])
def test_quantize_weight_rounds_to_nearest(device, format, error):
    weight = normal((48, 256), BF16, device, 0.02)
    weight[3], weight[5, :32] = 0, 0
    packed = tw.quantize_weight(weight, format)
    restored = packed.dequantize(F32)
    assert (restored - weight).norm() < error * weight.float().norm()
    assert not restored[3].any()
    assert not restored[5, :32].any()
    data, scale, global_scale = packed.unpack()
    for code in range(16) if "fp4" in format else range(256):
        other = torch.full_like(bits(data), code * 17 if "fp4" in format else code).view(data.dtype)
        distance = (reference.dequantize(other, scale, format, global_scale) - weight).abs()
        assert not (distance < (restored - weight).abs() - 1e-7).any()


@by_format
def test_repacking_in_place(device, format):
    packed, (data, scale) = (
        tw.pack_weight(*quantized(format, 24, 64, device), format),
        quantized(format, 24, 64, device),
    )
    assert tw.pack_weight(data, scale, format, out=packed) is packed
    assert_matches(packed.dequantize(F32), reference.dequantize(data, scale, format))
    with pytest.raises(ValueError, match=r"out holds.*\(24, 64\).*\(16, 64\)"):
        tw.pack_weight(*quantized(format, 16, 64, device), format, out=packed)
    with pytest.raises(ValueError, match="global_scale holds NaN"):
        tw.pack_weight(*quantized(format, 24, 64, device), format, global_scale=torch.nan, out=packed)
    assert_matches(packed.dequantize(F32), reference.dequantize(data, scale, format))


@pytest.mark.parametrize("format", ["fp8", "int8"])
@pytest.mark.parametrize("shape", [(), (136,), (2, 2)], ids=name_of)
def test_scales_whose_product_overflows_are_refused(device, shape, format):
    data, scale = quantized(format, 136, 160, device)[0], powers_of_two(shape, device)
    packed = tw.pack_weight(data, scale, format)
    with pytest.raises(ValueError, match="scale"):
        tw.pack_weight(data, scale * 1e30, format, global_scale=1e30, out=packed)
    assert_matches(packed.dequantize(F32), reference.dequantize(data, scale, format))


@pytest.mark.parametrize("format", ["fp8", "int8"])
@pytest.mark.parametrize("k", [144, 512])
def test_batch_invariance_with_block_scales(device, k, format):
    scale = torch.rand(2, -(-k // 128), device=device) + 0.5
    packed, x = tw.pack_weight(quantized(format, 256, k, device)[0], scale, format), normal((5000, k), BF16, device)
    alone = tw.linear(x[-1:], packed, batch_invariant=True, out_dtype=F32)[0]
    for m in (2, 17, 129, 5000):
        assert torch.equal(tw.linear(x[-m:], packed, batch_invariant=True, out_dtype=F32)[-1], alone), m


def test_bad_weights_are_named(device):
    nibbles, ones = torch.zeros(4, 16, dtype=torch.uint8, device=device), torch.ones(4, device=device)
    nan_codes = byte_tensor([[0, 0x7F]] * 4, device).view(FP8)
    cases = [
        (r"232.*16", (nibbles.new_zeros(4, 116), nibbles.new_zeros(4, 14).view(FP8), "nvfp4")),
        (r"scale has shape \(4, 1\).*\(4, 2\)", (nibbles, nibbles[:, :1].view(FP8), "nvfp4")),
        (r"scale has shape \(3\)", (nibbles.view(FP8), ones[:3], "fp8")),
        ("data holds a NaN code", (nan_codes, ones, "fp8")),
        ("scale holds a NaN code", (nibbles, nan_codes, "nvfp4")),
        ("scale holds a NaN code", (nibbles, nibbles[:, :1] + 255, "mxfp4")),
        ("scale holds NaN or infinity", (nibbles.view(I8), ones / 0, "int8")),
        ("FNUZ", (nibbles.view(torch.float8_e4m3fnuz), ones, "fp8")),
        ("format is 'int3'", (nibbles, ones, "int3")),
    ]
    for message, arguments in cases:
        with pytest.raises((ValueError, TypeError), match=message):
            tw.pack_weight(*arguments)
    with pytest.raises(ValueError, match="weight holds NaN"):
        tw.quantize_weight(ones.expand(4, 4) * torch.nan, "fp8")
