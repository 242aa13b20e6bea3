"""`from_pretrained` on checkpoints that other tools wrote. producers/README.md says how the stored ones were made."""

import functools
import gc
import itertools

import pytest
import torch
from checkpoint_folders import (
    PRODUCERS,
    assert_same_model,
    compress,
    config_of,
    formats_in,
    read_config,
    read_tensors,
    stock_model,
    write,
)
from helpers import BF16, F16, F32
from safetensors.torch import load_file
from small_models import assert_same_tensors, count_calls, language_model, logits
from test_accelerate_experts import build
from test_pretrained import sample, transformer

import tilewright as tw
from tilewright import reference

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")

# The formats of each stored checkpoint, and how many of its parameters are packed.
STORED = {
    "autoawq": ({"int4"}, 6),
    "autogptq": ({"int4"}, 7),
    "gptqmodel-v1": ({"int4"}, 6),
    "gptqmodel-v2": ({"int4", "int8"}, 6),
    "llmcompressor": ({"int4"}, 6),
    "modelopt-fp8": ({"fp8_dynamic"}, 6),
    "modelopt-nvfp4": ({"nvfp4"}, 6),
}
EXPERT, QUERY = "model.layers.0.mlp.experts.1.up_proj", "model.layers.0.self_attn.q_proj"


def assert_saves_with_the_same_bits(model, folder, device):
    model.save_pretrained(folder)
    again = tw.from_pretrained(folder, device_map=device)
    assert formats_in(again) == formats_in(model)
    assert_same_tensors(again.state_dict(), model.state_dict())
    assert torch.equal(logits(again, device), logits(model, device))


def tolerance_for(formats, device):
    return 0.15 if "w8a8" in formats or ("fp8_dynamic" in formats and device != "cpu") else 0.03


@pytest.mark.parametrize("name", STORED)
def test_what_the_producers_wrote(device, tmp_path, name, monkeypatch):
    folder, weights = PRODUCERS / name, load_file(PRODUCERS / f"{name}.safetensors")
    rounded, expanded = count_calls(monkeypatch, "quantize_weight"), count_calls(monkeypatch, "dequantize")
    model, info = tw.from_pretrained(folder, device_map=device, output_loading_info=True)
    assert not any([rounded, expanded, *info.values()])
    assert (set(formats_in(model).values()), len(formats_in(model))) == STORED[name]
    assert_same_model(model, stock_model(folder, weights), device, tolerance_for(STORED[name][0], device))
    assert_saves_with_the_same_bits(model, tmp_path, device)

    tensors, config = read_tensors(folder), read_config(folder)["quantization_config"]
    for key, expected in weights.items():
        layer = tw.load_weight(tensors, key.removesuffix("weight"), config=config)
        rtol = 2 * torch.finfo(expected.dtype).eps
        torch.testing.assert_close(layer.dequantize(), expected.float(), rtol=rtol, atol=0)


def int_scheme(targets, **weights):
    return {"targets": targets, "weights": {"type": "int", "strategy": "channel"} | weights}


@pytest.mark.parametrize(
    ("groups", "formats"),
    [
        ({"W4A16": ["Linear"]}, {"int4"}),
        ({"FP8_BLOCK": ["Linear"]}, {"fp8_dynamic"}),
        ({"NVFP4A16": ["re:.*self_attn.*"], "MXFP4A16": ["re:.*mlp.*_proj"]}, {"nvfp4", "mxfp4"}),
        ({"W8A8": ["Linear"], "FP8_DYNAMIC": [QUERY]}, {"w8a8", "fp8_dynamic"}),
        (
            {
                "a": int_scheme(["Linear"], num_bits=8),
                "b": int_scheme(["re:.*down_proj"], num_bits=4, symmetric=False),
                "W8A8": [QUERY],
            },
            {"int8", "int4", "w8a8"},
        ),
    ],
    ids=["int4", "fp8 blocks", "fp4", "dynamic", "mixed widths"],
)
def test_what_compressed_tensors_writes(device, tmp_path, groups, formats):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2}
    dense = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(vocab_size=32, **sizes), dtype=BF16)
    config, tensors, weights = compress(dense, groups, ignore=["lm_head", "re:.*k_proj$"])
    folder = write(tmp_path / "model", config_of(dense, config), tensors, shards=3)
    model = tw.from_pretrained(folder, device_map=device)
    assert formats_in(model).keys() == weights.keys()
    assert set(formats_in(model).values()) == formats
    assert_same_model(model, stock_model(folder, weights), device, tolerance_for(formats, device))
    assert_saves_with_the_same_bits(model, tmp_path / "saved", device)


def fine_grained(dense, folder, is_quantized):
    """transformers' own FP8 quantiser makes the codes, for each of the layers that it saves."""
    from transformers.integrations.finegrained_fp8 import Fp8Quantize
    from transformers.quantizers import AutoHfQuantizer

    settings = transformers.FineGrainedFP8Config()
    quantize = Fp8Quantize(AutoHfQuantizer.from_config(settings, pre_quantized=False))
    dense.save_pretrained(folder)
    tensors, weights = read_tensors(folder), {}
    for key in list(filter(is_quantized, tensors)):
        tensors |= quantize.convert({key: [tensors[key]]})
        weights[key] = reference.dequantize(tensors[key], tensors[key + "_scale_inv"], "fp8").to(BF16)
    return write(folder, config_of(dense, settings.to_dict()), tensors), weights


@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3", "nemotron_h"])
def test_fine_grained_fp8_experts(device, tmp_path, family):
    sizes = {"hidden_size": 256, "intermediate_size": 128} | (
        {} if family == "mixtral" else {"moe_intermediate_size": 128}
    )
    sizes |= (
        {"moe_latent_size": 256, "layers_block_type": ["moe", "attention"]}
        if family == "nemotron_h"
        else {"num_hidden_layers": 1}
    )
    folder, weights = fine_grained(build(family, **sizes), tmp_path / "model", lambda key: ".experts." in key)
    model = tw.from_pretrained(folder, device_map=device, weights="fp8")
    assert list(formats_in(model).values()) == ["fp8", "fp8"]
    assert_same_model(model, stock_model(folder, weights), device)
    assert_saves_with_the_same_bits(model, tmp_path / "saved", device)


@pytest.mark.parametrize("is_swapped", [False, True])
def test_fine_grained_fp8_stacks_that_are_stored_whole(tmp_path, is_swapped):
    dense = build("qwen3_moe", hidden_size=160, moe_intermediate_size=136, num_hidden_layers=1)
    tensors = dense.state_dict()
    for key in [key for key in tensors if ".experts." in key]:
        codes, (n, k) = (16 * tensors[key]).to(torch.float8_e4m3fn), tensors[key].shape[1:]
        scale = torch.rand(4, -(-n // 128), -(-k // 128)) / 16
        tensors[key].copy_(reference.dequantize(codes, scale, "fp8"))
        tensors |= {key: codes.mT if is_swapped else codes, key + "_scale_inv": scale.mT if is_swapped else scale}
    model = tw.from_pretrained(write(tmp_path / "model", config_of(dense, {"quant_method": "fp8"}), tensors))
    assert len(formats_in(model)) == 2
    assert_same_model(model, dense, "cpu")


def test_gpt_oss(device, tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    dense = build("gpt_oss", num_hidden_layers=1)
    tensors = dense.state_dict()
    for key in [key for key in tensors if key.endswith(("gate_up_proj", "down_proj"))]:
        experts, k, n = tensors[key].shape
        blocks = torch.randint(256, (experts, n, k // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 125, (experts, n, k // 32), dtype=torch.uint8)
        tensors.pop(key).copy_(convert_moe_packed_tensors(blocks, scales))
        tensors |= {key + "_blocks": blocks, key + "_scales": scales}
    config = config_of(dense, {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]})
    model = tw.from_pretrained(write(tmp_path / "model", config, tensors, shards=2), device_map=device)
    assert list(formats_in(model).values()) == ["mxfp4", "mxfp4"]
    assert_same_model(model, dense_in_our_order(dense), device)
    assert_saves_with_the_same_bits(model, tmp_path / "saved", device)


def dense_in_our_order(model):
    """`accelerate` puts gpt-oss's gate rows first, as a quantised stack has them."""
    stock = logits(model.float())
    torch.testing.assert_close(logits(tw.accelerate(model)), stock, rtol=1e-3, atol=1e-3)
    return model.to(BF16)


def test_a_diffusers_model(tmp_path):
    dense = transformer()
    config, tensors, weights = compress(dense, {"group_0": int_scheme(["re:.*to_[qkv]"], num_bits=4)}, ignore=[])
    dense.save_config(tmp_path)
    folder = write(tmp_path / "model", read_config(tmp_path) | {"quantization_config": config}, tensors)
    (folder / "model.safetensors").rename(folder / "diffusion_pytorch_model.safetensors")
    model = tw.from_pretrained(folder)
    assert formats_in(model) == dict.fromkeys(weights, "int4")
    dense.load_state_dict(weights, strict=False)
    torch.testing.assert_close(sample(model), sample(dense), rtol=0.03, atol=0.03)
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(sample(tw.from_pretrained(tmp_path / "saved")), sample(model))


def as_gptq(dense, names):
    """Symmetric GPTQ tensors of random codes, whose weights the dense model is given."""
    tensors = dense.state_dict()
    for name in names:
        weight = tensors.pop(f"{name}.weight")
        weight = weight if type(dense.get_submodule(name)).__name__ == "Conv1D" else weight.T
        codes, scales = torch.randint(16, weight.shape), torch.full((1, weight.shape[1]), 2**-6, dtype=F16)
        weight.copy_((codes - 8) * scales)
        words = sum(codes[nibble::8] << 4 * nibble for nibble in range(8)).int()
        zeros = torch.full((1, weight.shape[1] // 8), 0x77777777, dtype=torch.int32)
        tensors |= {f"{name}.qweight": words, f"{name}.qzeros": zeros, f"{name}.scales": scales}
    return config_of(dense, {"quant_method": "gptq", "sym": True}), {key: each.clone() for key, each in tensors.items()}


def test_conv1d_layers_and_a_head_that_was_tied(tmp_path):
    dense = language_model("gpt2")
    dense.lm_head.weight = torch.nn.Parameter(dense.lm_head.weight.clone())
    names = ["transformer.h.0.attn.c_attn", "transformer.h.1.attn.c_proj", "lm_head"]
    model = tw.from_pretrained(write(tmp_path / "model", *as_gptq(dense, names)))
    assert list(formats_in(model)) == [f"{name}.weight" for name in names]
    assert_same_model(model, dense, "cpu")
    assert_saves_with_the_same_bits(model, tmp_path / "saved", "cpu")


def test_a_quantised_router_is_expanded_with_a_warning(tmp_path):
    dense = build("qwen3_moe", num_experts=8, num_hidden_layers=1)
    with pytest.warns(UserWarning, match=r"expanded.*mlp\.gate\.weight"):
        model = tw.from_pretrained(write(tmp_path / "model", *as_gptq(dense, ["model.layers.0.mlp.gate"])))
    assert_same_model(model, dense, "cpu")


def test_layers_that_transformers_keeps_in_fp32(tmp_path):
    name = "encoder.block.0.layer.1.DenseReluDense"
    folder = write(tmp_path / "model", *as_gptq(language_model("t5", dtype=F16), [f"{name}.wi", f"{name}.wo"]))
    block = tw.from_pretrained(folder).get_submodule(name)
    assert (block.wi.weight.dtype, block.wo.weight.dtype, block.wo.weight.format) == (F16, F32, "int4")


def test_a_part_of_the_model_in_another_type():
    whole = tw.from_pretrained(PRODUCERS / "autoawq")
    base = tw.from_pretrained(PRODUCERS / "autoawq", transformers.AutoModel, dtype=BF16)
    assert base.layers[0].self_attn.q_proj.state_dict()["weight_scale"].dtype == F16
    assert_same_tensors(base.state_dict(), whole.model.to(BF16).state_dict())


def test_layers_may_stay_in_host_memory(gpu):
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"], 0)
    model = tw.from_pretrained(PRODUCERS / "autoawq", device_map=places | {"model.layers": "cpu"})
    expected = logits(tw.from_pretrained(PRODUCERS / "autoawq", device_map=gpu), gpu)
    torch.testing.assert_close(logits(model, gpu), expected, rtol=0.01, atol=0.01)


OLD_AWQ = {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"}
MIXED = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {QUERY: {"quant_algo": "nvfp4"}}}


@pytest.mark.parametrize(
    ("name", "rewrite"),
    [
        ("autoawq", lambda own: {"quantization_config": own | {"quant_method": "AWQ", "version": "Gemm"}}),
        ("autoawq", lambda own: {"quantization_config": OLD_AWQ}),
        ("autoawq", lambda own: {"quant_config": OLD_AWQ}),
        ("autogptq", lambda own: {"quantize_config": {"bits": 4, "group_size": 64, "model_file_base_name": "gone"}}),
        ("llmcompressor", lambda own: {"compression_config": own | {"quantization_status": "frozen"}}),
        ("modelopt-nvfp4", lambda own: {"hf_quant_config": {"quantization": MIXED | {"exclude_modules": ["lm_*"]}}}),
    ],
)
def test_configs_as_producers_have_written_them(tmp_path, name, rewrite):
    config = read_config(PRODUCERS / name)
    entries = rewrite(config.pop("quantization_config"))
    is_inside = entries.keys() <= {"quantization_config", "compression_config"}
    config, files = (config | entries, {}) if is_inside else (config, entries)
    model = tw.from_pretrained(write(tmp_path / "model", config, read_tensors(PRODUCERS / name), shards=4, **files))
    assert_same_tensors(model.state_dict(), tw.from_pretrained(PRODUCERS / name).state_dict())
    assert "compression_config" not in model.config.to_dict()


def test_harmless_tensors_in_a_pickled_file(tmp_path):
    tensors = read_tensors(PRODUCERS / "autogptq")
    tensors |= {f"{QUERY}.bias": torch.zeros(64), "model.layers.0.self_attn.k_scale": torch.ones(())}
    folder = write(tmp_path / "model", read_config(PRODUCERS / "autogptq"), {})
    torch.save(tensors, folder / "pytorch_model.bin")
    model, info = tw.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values())
    assert_same_tensors(model.state_dict(), tw.from_pretrained(PRODUCERS / "autogptq").state_dict())


def without(tensors, prefix):
    return {key: each for key, each in tensors.items() if not key.startswith(prefix)}


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda t: t | {"model.layers.0.mlp.act.scales": torch.ones(64)}, {}, r"unknown tensors.*mlp\.act\.scales"),
        (lambda t: t | {f"{QUERY}.bias": torch.ones(64)}, {}, r"unknown tensors.*q_proj\.bias"),
        (lambda t: t | {f"{EXPERT}.pre_quant_scale": torch.ones(64)}, {}, r"1\.up_proj\.pre_quant_scale"),
        (lambda t: without(t, f"{QUERY}.qzeros"), {}, r"found .*q_proj\.qweight"),
        (lambda t: without(t, EXPERT), {}, "expert 1 is dense or missing"),
        (lambda t: without(t, EXPERT) | {f"{EXPERT}.weight": torch.ones(64, 64)}, {}, r"1\.up_proj\.weight is dense"),
        (lambda t: {key.replace("q_proj", "w_proj"): each for key, each in t.items()}, {}, "no such layer"),
        (dict, {"moe_intermediate_size": 32}, r"\(2, \d+, 64\), but the model needs"),
        (dict, {"hidden_act": "tanh"}, "cannot run experts whose activation"),
        (dict, {"weights": "fp8"}, "already int4 and is never rounded again"),
        (dict, {"device_map": {"model": "disk", "lm_head": "cpu"}}, "to disk"),
    ],
)
def test_refusals_come_before_any_weight_is_packed(tmp_path, change, options, message, monkeypatch):
    folder = write(tmp_path / "model", read_config(PRODUCERS / "autoawq"), change(read_tensors(PRODUCERS / "autoawq")))
    packed = count_calls(monkeypatch, "pack")
    with pytest.raises(ValueError, match=message):
        tw.from_pretrained(folder, **options)
    assert not packed


def test_gate_and_up_in_different_orders_are_refused(tmp_path):
    tensors = read_tensors(PRODUCERS / "gptqmodel-v1")
    tensors[f"{EXPERT}.g_idx"] = 1 - tensors[f"{EXPERT}.g_idx"]
    with pytest.raises(ValueError, match=r"1\.up_proj differ in g_idx"):
        tw.from_pretrained(write(tmp_path / "model", read_config(PRODUCERS / "gptqmodel-v1"), tensors))


@pytest.mark.parametrize("shard", [1, 2])
def test_a_cut_or_missing_shard_is_named(tmp_path, shard):
    config = without(read_config(PRODUCERS / "autoawq"), ("dtype", "torch_dtype"))
    folder = write(tmp_path / "model", config, read_tensors(PRODUCERS / "autoawq"), shards=2)
    path = folder / f"model-{shard:05}-of-00002.safetensors"
    for contents in (path.read_bytes()[:-1], path.read_bytes()[:20], b""):
        path.write_bytes(contents)
        with pytest.raises(OSError, match=f"{path.name} is cut short"):
            tw.from_pretrained(folder)
    path.unlink()
    with pytest.raises(FileNotFoundError, match=path.name):
        tw.from_pretrained(folder)


def test_a_long_load_shows_its_progress(monkeypatch, capsys):
    monkeypatch.setattr("tilewright._torch.accelerate._QUIET_SECONDS", 0)
    model = tw.from_pretrained(PRODUCERS / "autoawq")
    shown, count = capsys.readouterr().err, len(list(model.parameters()))
    assert f"{count}/{count}" in shown  # This is transformers' own bar, within whose loop each weight is packed.
    assert f"0/{len(list(model.modules()))} [" in shown
    tw.accelerate(model, verbose=False)
    assert not capsys.readouterr().err


def peak_bytes(action, device, file):
    """The most that PyTorch's allocator holds at once. A mapped file is the system's cache, and does not count."""
    gc.collect()  # An earlier test's model could otherwise be freed meanwhile.
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before, result = torch.cuda.memory_allocated(), action()
        return torch.cuda.max_memory_allocated() - before, result
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        result = action()
    mapped = file.stat().st_size
    events = sorted((e for e in profile.kineto_results.events() if e.name() == "[memory]"), key=lambda e: e.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events if abs(event.nbytes()) != mapped)), result


@pytest.mark.parametrize("way", ["gptq", "weights"])
def test_peak_memory_is_the_packed_model_and_one_layer(device, tmp_path, way):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 4, "num_attention_heads": 2}
    dense = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(vocab_size=32, **sizes), dtype=F16)
    if way == "gptq":
        write(tmp_path, *as_gptq(dense, [name for name, _ in dense.named_modules() if name.endswith("_proj")]))
    else:
        dense.save_pretrained(tmp_path)
    # Another type than the file's makes each dense tensor a real copy.
    opening = functools.partial(tw.from_pretrained, tmp_path, weights="int4", dtype=BF16, device_map=device)
    peak, model = peak_bytes(opening, device, tmp_path / "model.safetensors")
    packed = model.get_memory_footprint()
    assert packed < dense.get_memory_footprint() / 3
    assert packed / 2 < peak < packed + 256 * 256 * F32.itemsize
