import pickle

import pytest
import torch
from helpers import BF16, F32, FORMATS, FP8, assert_matches, bits, normal, powers_of_two, quantized
from safetensors.torch import load_file, save_file

import tilewright as tw
from tilewright import _formats, reference


def through_a_file(tensors, folder, device):
    save_file({f"model.proj.{name}": tensor.contiguous() for name, tensor in tensors.items()}, folder / "w.safetensors")
    return load_file(folder / "w.safetensors", device=device)


def test_the_two_nvfp4_layouts_give_one_weight(device, tmp_path):
    data, scale = quantized("nvfp4", 24, 64, device)
    modelopt = {"weight": data, "weight_scale_2": torch.tensor(1 / 3584), "input_scale": torch.ones(())}
    compressed = {"weight_packed": data, "weight_global_scale": torch.tensor([3584.0]), "bias": torch.ones(24)}
    for tensors in (modelopt, compressed):
        packed = tw.load_weight(through_a_file(tensors | {"weight_scale": scale}, tmp_path, device), "model.proj")
        assert_matches(packed.dequantize(F32), reference.dequantize(data, scale, "nvfp4", 1 / 3584), 1e-6)


@pytest.mark.parametrize("format", ["fp8", "int8"])
@pytest.mark.parametrize("shape", [(), (256,), (256, 1), (2, 1, 3, 1)])
def test_eight_bit_layouts(device, tmp_path, shape, format):
    data, scale = quantized(format, 256, 384, device)[0], torch.rand(shape, device=device)
    tensors = through_a_file({"weight": data, "weight_scale": scale}, tmp_path, device)
    tensors["model.proj2.weight_zero_point"] = torch.ones(1)
    assert_matches(tw.load_weight(tensors, "model.proj.").dequantize(F32), reference.dequantize(data, scale, format))


@pytest.mark.parametrize(
    "tensors",
    [
        {"weight": torch.ones(4, 32)},
        {"qweight": torch.ones(4, 4, dtype=torch.int32), "scales": torch.ones(4)},
        {"weight_packed": torch.ones(4, 4, dtype=torch.int32), "weight_scale": torch.ones(4, 1)},
        {"weight": torch.ones(4, 16, dtype=torch.uint8), "weight_scale": torch.ones(4, 2).to(FP8)},
        {
            "weight": torch.ones(4, 32, dtype=torch.int8),
            "weight_scale": torch.ones(4),
            "weight_zero_point": torch.ones(4),
        },
    ],
    ids=["dense", "gptq", "int4", "no global scale", "asymmetric"],
)
def test_unknown_schemes_list_their_names(tensors):
    with pytest.raises(ValueError, match=".*".join(f"layer.{name}" for name in sorted(tensors))):
        tw.load_weight({f"layer.{name}": tensor for name, tensor in tensors.items()}, "layer")


@pytest.mark.parametrize("scheme", ["NVFP4A16", "MXFP4A16", "FP8_DYNAMIC", "FP8_BLOCK", "W8A8"])
def test_files_that_compressed_tensors_writes(tmp_path, scheme):
    quantization = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = torch.nn.Sequential(torch.nn.Linear(256, 256, bias=False, dtype=torch.bfloat16))
    layer, dense = model[0], normal((256, 256), torch.bfloat16, "cpu", 0.02)
    config = quantization.QuantizationConfig(config_groups={scheme: ["Linear"]}, quantization_status="frozen")
    quantization.apply_quantization_config(model, config)
    settings, extra = layer.quantization_scheme.weights, {}
    layer.weight.data = dense.clone()
    if scheme == "NVFP4A16":
        extra["global_scale"] = layer.weight_global_scale.data = generate_gparam(dense.min(), dense.max())
    rows, cols = layer.weight_scale.shape
    largest = dense.view(rows, 256 // rows, cols, 256 // cols).abs().amax((1, 3))
    layer.weight_scale.data = calculate_qparams(-largest, largest, settings, **extra)[0]
    expected = quantization.fake_quantize(dense, layer.weight_scale, None, settings, **extra)
    ModelCompressor.from_pretrained_model(model).compress_model(model)

    tensors = through_a_file(layer.state_dict(), tmp_path, "cpu")
    packed = tw.load_weight(tensors, "model.proj")
    with_config = tw.load_weight(tensors, "model.proj", config=config.model_dump())
    assert torch.equal(with_config.dequantize(), packed.dequantize())
    torch.testing.assert_close(packed.dequantize(F32), expected.float(), rtol=2**-7, atol=0)
    assert (packed.dequantize(F32) - dense).norm() < 0.15 * dense.float().norm()


def test_every_format_has_a_reference():
    assert {format.codes for format in _formats.FORMATS.values()} == set(FORMATS)


def fp8_layer(n, k, device="cpu", **others):
    data, scale = quantized("fp8", n, k, device)
    return {f"layer.{name}": tensor for name, tensor in ({"weight": data, "weight_scale": scale} | others).items()}


@pytest.mark.parametrize(
    "name", ["pre_quant_scale", "svdquant_lora_a", "v_input.weight", "input_quantizer._pre_quant_scale", "weight_g_idx"]
)
def test_neighbours_that_could_change_the_product_are_refused(name):
    with pytest.raises(ValueError, match=f"layer.{name}"):
        tw.load_weight(fp8_layer(8, 32, **{name: torch.ones(32)}), "layer")


def test_harmless_neighbours_are_passed_over():
    others = dict.fromkeys(["input_scale", "input_zero_point", "input_global_scale", "k_scale"], torch.ones(()))
    tensors = fp8_layer(8, 32, bias=None, weight_zero_point=torch.zeros(8), **others)
    expected = reference.dequantize(tensors["layer.weight"], tensors["layer.weight_scale"], "fp8")
    assert_matches(tw.load_weight(tensors, "layer").dequantize(), expected)


def with_blocks(block):
    weights = {"strategy": "block" if block else "channel", "block_structure": block}
    return {"quant_method": "compressed-tensors", "config_groups": {"all": {"weights": weights}}}


@pytest.mark.parametrize(
    ("shape", "scales", "config", "message"),
    [
        ((64, 4096), (1, 64), None, "could be for rows or for blocks"),
        ((64, 4096), (1, 1, 64, 1), None, "could be for rows or for blocks"),
        ((64, 4096), (1, 64), with_blocks([64, 64]), "blocks of 64 x 64"),
        ((64, 4096), (1, 64), with_blocks("64x64"), "blocks of 64 x 64"),
        ((200, 200), (2, 2), {"quant_method": "fp8", "weight_block_size": [100, 100]}, "blocks of 100 x 100"),
        ((256, 256), (2, 2), with_blocks(None), "neither"),
        ((8, 32), (8,), {"quant_method": "awq"}, "quant_method 'awq'"),
        ((8, 32), (8,), {"quant_method": "hqq"}, "quant_method 'hqq'"),
        ((8, 32), (8,), with_blocks(None) | {"transform_config": {"config_groups": {}}}, "transform_config"),
        ((8, 32), (8,), "fp8", "config is a str"),
    ],
)
def test_scales_that_would_be_misread_are_refused(shape, scales, config, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tw.load_weight(fp8_layer(*shape, weight_scale=torch.ones(scales)), "layer", config=config)


@pytest.mark.parametrize(("k", "config"), [(4096, with_blocks(None)), (8192, with_blocks(None)), (64, None)])
def test_a_row_of_row_scales(device, k, config):
    tensors = fp8_layer(64, k, device, weight_scale=powers_of_two((1, 64), device))
    expected = tensors["layer.weight"].double() * tensors["layer.weight_scale"].T
    assert_matches(tw.load_weight(tensors, "layer", config=config).dequantize(), expected)


@pytest.mark.parametrize("dtype", [F32, BF16, torch.float8_e8m0fnu])
@pytest.mark.parametrize("name", ["weight_scale", "weight_scale_inv"])
def test_block_scales_of_any_type_multiply(device, tmp_path, name, dtype):
    data, scale = quantized("fp8", 200, 300, device)[0], powers_of_two((2, 3), device)
    tensors = through_a_file({"weight": data, name: scale.cpu().to(dtype)}, tmp_path, device)
    for config in (None, {"quant_method": "fp8", "weight_block_size": [128, 128]}):
        packed = tw.load_weight(tensors, "model.proj", config=config)
        assert_matches(packed.dequantize(), reference.dequantize(data, scale, "fp8"))


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_a_narrow_global_scale_is_inverted_in_fp32(device, dtype):
    data, scale = quantized("nvfp4", 8, 32, device)
    tensors = {
        "weight_packed": data,
        "weight_scale": scale,
        "weight_global_scale": scale.new_full((1,), 3, dtype=dtype),
    }
    assert tw.load_weight(tensors, "").unpack()[2].item() == pytest.approx(1 / 3, rel=2**-23)


def test_tensors_that_a_file_leaves_misaligned():
    def misaligned(tensor):
        contents = bytearray(1) + bits(tensor).numpy().tobytes()
        return torch.frombuffer(contents, dtype=tensor.dtype, offset=1).view(tensor.shape)

    weight, (data, scale) = normal((8, 32), BF16, "cpu"), quantized("int8", 8, 32, "cpu")
    assert misaligned(weight).data_ptr() % 2
    expected = tw.quantize_weight(weight, "fp8").dequantize()
    assert torch.equal(tw.quantize_weight(misaligned(weight), "fp8").dequantize(), expected)
    assert (tw.quantize_weight(misaligned(weight.float()).numpy(), "fp8").dequantize() == expected.numpy()).all()
    packed = tw.pack_weight(data, misaligned(scale), "int8", global_scale=misaligned(scale))
    assert_matches(packed.dequantize(), reference.dequantize(data, scale, "int8", scale))


@pytest.mark.parametrize(
    ("tensors", "prefix", "message"),
    [
        (fp8_layer(8, 32, weight_scale=None), "layer", r"tensors\['layer.weight_scale'\] is None"),
        (fp8_layer(8, 32, weight=[1]), "layer", r"tensors\['layer.weight'\] is a list"),
        (None, "layer", "tensors is a NoneType"),
        ({}, None, "prefix is None"),
    ],
)
def test_what_is_no_tensor_is_named(tensors, prefix, message):
    with pytest.raises(TypeError, match=message):
        tw.load_weight(tensors, prefix)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("global_scale", [None, 0.5])
def test_tensors_and_pickles_give_the_weight_back(device, format, global_scale):
    data, scale = quantized(format, 24, 64, device)
    packed = tw.pack_weight(data, scale, format, global_scale=global_scale, gated=True)
    unpickled = pickle.loads(pickle.dumps(packed))
    assert unpickled.gated
    for twin in (unpickled, tw.pack_weight(format=packed.format, **packed.tensors())):
        assert_matches(twin.dequantize(), reference.dequantize(data, scale, format, global_scale))
