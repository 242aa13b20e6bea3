"""Saving and opening the models of transformers and diffusers, and giving them adapters."""

import copy
import json
import subprocess
import sys

import pytest
import torch
from helpers import BF16, F16, F32, normal
from safetensors.torch import load_file, save_file
from small_models import (
    WEIGHTS,
    assert_same_tensors,
    count_calls,
    dense_twin,
    is_ours,
    is_quantized,
    language_model,
    logits,
)

import tilewright as tw


def transformer(dtype=BF16):
    sizes = {"num_layers": 1, "num_single_layers": 1, "attention_head_dim": 16, "num_attention_heads": 2}
    model = pytest.importorskip("diffusers").FluxTransformer2DModel(
        **sizes, joint_attention_dim=32, pooled_projection_dim=40, axes_dims_rope=(4, 4, 8)
    )
    return torch.nn.Module.to(model, dtype).eval()


@torch.no_grad()
def sample(model):
    torch.manual_seed(0)
    shapes = [(1, 9, 64), (1, 5, 32), (1, 40), (1,), (9, 3), (5, 3)]
    return model(*(normal(shape, model.dtype, "cpu").to(model.device) for shape in shapes)).sample


def edit_config(folder, **entries):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


@pytest.mark.parametrize(
    ("kind", "weights"),
    [(kind, weights) for kind in ("llama", "gpt2") for weights in WEIGHTS]
    + [("t5", "mxfp4"), ("mamba2", "int8"), ("falcon_mamba", "int8"), ("mixtral", "nvfp4"), ("gpt_neox", "fp8")],
)
def test_a_saved_model_opens_with_the_same_bits(device, tmp_path, kind, weights):
    model = tw.accelerate(language_model(kind, device), weights, skip=["1.mlp"])
    model.save_pretrained(tmp_path / "first", max_shard_size="20KB")
    opened = tw.from_pretrained(tmp_path / "first").to(device)
    opened.save_pretrained(tmp_path / "second")
    for each in (opened, tw.from_pretrained(str(tmp_path), type(model), subfolder="second").to(device)):
        assert list(map(type, each.modules())) == list(map(type, model.modules()))
        assert_same_tensors(each.state_dict(), model.state_dict())
        assert torch.equal(logits(each, device), logits(model, device))
        assert each.num_parameters() == model.num_parameters()


def test_formats_may_be_mixed_and_the_head_quantised(tmp_path):
    model = tw.accelerate(language_model(tie_word_embeddings=True), "w8a8", skip=["mlp", "layers.0"])
    tw.accelerate(model, "int8", skip=["layers.0"])
    tw.accelerate(model, "mxfp4", quantize_head=True).save_pretrained(tmp_path)
    opened = tw.from_pretrained(tmp_path)
    assert is_quantized(opened.lm_head)
    assert torch.equal(logits(opened), logits(model))


def test_layers_that_transformers_keeps_in_fp32(tmp_path):
    language_model("t5", dtype=F32).save_pretrained(tmp_path / "dense")
    model = tw.from_pretrained(tmp_path / "dense", weights="nvfp4", dtype=F16)
    model.save_pretrained(tmp_path / "quantised")
    opened = tw.from_pretrained(tmp_path / "quantised")
    for each in (model, opened):
        block = each.encoder.block[0].layer[1].DenseReluDense
        assert (block.wi.weight.dtype, block.wo.weight.dtype) == (F16, F32)
    assert torch.equal(logits(opened), logits(model))


def test_keywords_go_to_the_library(tmp_path):
    transformers = pytest.importorskip("transformers")
    model = tw.accelerate(language_model(), "nvfp4")
    model.save_pretrained(tmp_path)
    options = {"dtype": F16, "attn_implementation": "eager", "use_cache": False, "output_loading_info": True}
    base, info = tw.from_pretrained(tmp_path, transformers.AutoModel, **options)
    assert (base.dtype, base.config._attn_implementation, base.config.use_cache) == (F16, "eager", False)
    assert not info["missing_keys"]
    assert_same_tensors(base.state_dict(), model.model.half().state_dict())


@pytest.mark.parametrize("weights", [None, "int4", "nvfp4", "w8a8"])
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_dense_checkpoint_is_quantised_as_it_loads(device, tmp_path, kind, weights):
    pytest.importorskip("accelerate")
    dense = language_model(kind, device)
    dense.save_pretrained(tmp_path)
    opened = tw.from_pretrained(tmp_path, weights=weights, device_map=device)
    expected = tw.accelerate(dense, weights, fuse=True)
    assert list(map(type, opened.modules())) == list(map(type, expected.modules()))
    assert_same_tensors(opened.state_dict(), expected.state_dict())
    assert torch.equal(logits(opened, device), logits(expected, device))
    assert hasattr(opened.config, "quantization_config") == (weights is not None)


@pytest.mark.parametrize("weights", ["fp8", "mxfp4"])
@pytest.mark.parametrize("way", ["accelerate", "weights", "saved"])
def test_a_model_with_a_device_map(device, tmp_path, way, weights):
    pytest.importorskip("accelerate")
    dense, main = language_model(device=device), 0 if device == "cuda" else "cpu"
    expected = tw.accelerate(copy.deepcopy(dense), weights)
    (expected if way == "saved" else dense).save_pretrained(tmp_path / "model")
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"], main)
    options = {"device_map": places | {"model.layers.0": "cpu", "model.layers.1": "disk"}, "offload_folder": tmp_path}
    if way == "accelerate":
        model = tw.accelerate(type(dense).from_pretrained(tmp_path / "model", **options), weights)
    else:
        model = tw.from_pretrained(tmp_path / "model", weights=weights, **options)
    assert sum(map(is_ours, model.modules())) == 15 + 5  # linear layers and norms
    assert torch.equal(logits(model, device), logits(expected, device))
    assert model.model.layers[1].mlp.up_proj.weight.is_meta
    with pytest.warns(UserWarning, match="offloaded"):
        model.save_pretrained(tmp_path / "again")
    assert_same_tensors(tw.from_pretrained(tmp_path / "again").state_dict(), expected.state_dict())


@pytest.mark.parametrize("weights", WEIGHTS)
def test_a_diffusers_model_opens_with_the_same_bits(tmp_path, weights):
    model = transformer()
    model.save_pretrained(tmp_path / "dense")
    tw.accelerate(model, weights).save_pretrained(tmp_path / "first", max_shard_size="3KB")
    opened = tw.from_pretrained(tmp_path / "first")
    opened.save_pretrained(tmp_path / "second", safe_serialization=False)
    for each in (
        opened,
        tw.from_pretrained(tmp_path, type(model), subfolder="second", torch_dtype=BF16),
        tw.from_pretrained(tmp_path / "dense", weights=weights, torch_dtype=BF16),
        type(model).from_pretrained(tmp_path / "first"),
    ):
        assert_same_tensors(each.state_dict(), model.state_dict())
        assert torch.equal(sample(each), sample(model))


def test_diffusers_folders_with_no_quantization_config(tmp_path):
    model = transformer(F32)
    model.save_pretrained(tmp_path / "dense")
    opened = tw.from_pretrained(tmp_path / "dense")
    assert "quantization_config" not in opened.config
    assert is_ours(opened.proj_out)
    torch.testing.assert_close(sample(opened), sample(model), rtol=1e-4, atol=1e-4)

    tw.accelerate(model, "w8a8").save_pretrained(tmp_path / "old")
    edit_config(tmp_path / "old", quantization_config=None)
    assert torch.equal(sample(tw.from_pretrained(tmp_path / "old", weights="w8a8")), sample(model))


def test_diffusers_offloads_groups_of_quantised_layers():
    model = tw.accelerate(transformer(), "nvfp4")
    expected = sample(model)
    model.enable_group_offload(torch.device("cpu"), offload_type="leaf_level")
    assert torch.equal(sample(model), expected)


OPEN_WITHOUT_TILEWRIGHT = """
import importlib, pathlib, sys
for folder in sorted(pathlib.Path(sys.argv[1]).iterdir()):
    library, name, _ = folder.name.split("-")
    try:
        getattr(importlib.import_module(library), name).from_pretrained(folder, ignore_mismatched_sizes=True)
        print("opened", folder.name)
    except ValueError as error:
        print("refused" if "quant" in str(error) else error, folder.name)
assert "tilewright" not in sys.modules
"""


def test_the_libraries_alone_refuse_a_quantised_folder(tmp_path):
    for weights in WEIGHTS:
        tw.accelerate(language_model(), weights).save_pretrained(tmp_path / f"transformers-AutoModel-{weights}")
    tw.accelerate(transformer(), "fp8").save_pretrained(tmp_path / "diffusers-FluxTransformer2DModel-fp8")
    model = transformer()
    tw.accelerate(model.transformer_blocks, "fp8")
    model.save_pretrained(tmp_path / "diffusers-FluxTransformer2DModel-part")
    for part in ("model", "model.layers.0.mlp.up_proj"):
        model = language_model()
        tw.accelerate(model.get_submodule(part), "fp8")
        model.save_pretrained(tmp_path / f"transformers-AutoModel-{part}")
        assert torch.equal(logits(tw.from_pretrained(tmp_path / f"transformers-AutoModel-{part}")), logits(model))
    dense = language_model()
    tw.accelerate(type(dense)(dense.config), "fp8")
    tw.accelerate(dense).save_pretrained(tmp_path / "transformers-AutoModel-dense")

    command = [sys.executable, "-c", OPEN_WITHOUT_TILEWRIGHT, tmp_path]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert len(lines) == len(WEIGHTS) + 5
    assert [line for line in lines if not line.startswith("refused")] == ["opened transformers-AutoModel-dense"]


@pytest.mark.parametrize("method", ["bitsandbytes", "hqq"])
def test_unknown_tools_checkpoints_are_refused_by_name(tmp_path, method):
    language_model().save_pretrained(tmp_path)
    edit_config(tmp_path, quantization_config={"quant_method": method})
    with pytest.raises(ValueError, match=f"quantised by '{method}'"):
        tw.from_pretrained(tmp_path)


def test_what_cannot_be_opened_is_named(tmp_path):
    def refused(message, *arguments, **options):
        with pytest.raises((OSError, RuntimeError, TypeError, ValueError), match=message):
            tw.from_pretrained(*arguments or [tmp_path], **options)

    refused("no config.json")
    (tmp_path / "model_index.json").write_text("{}")
    refused("is a pipeline")
    tw.accelerate(language_model(), "fp8").save_pretrained(tmp_path)
    refused("name_or_path is a NoneType", None)
    refused("neither a folder", tmp_path / "typo")
    refused("model_class is", tmp_path, torch.nn.Linear)
    refused("does not take skip", skip=["lm_head"])
    refused("already fp8 and is never rounded again", weights="nvfp4")
    refused(r"holds fp8 \(64, 128\), not fp8 \(64, 96\)", intermediate_size=96)
    refused(r"embed_tokens.weight has shape \(96, 64\)|ignore_mismatched_sizes", vocab_size=99)

    file = tmp_path / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file(tensors | {"model.layers.0.mlp.up_proj.pre_quant_scale": torch.ones(64)}, file)
    refused("another tool.*pre_quant_scale")
    save_file({name: tensor for name, tensor in tensors.items() if "0.mlp.up_proj.weight_scale" not in name}, file)
    refused(r"damaged.*0.mlp.up_proj.weight \(float8_e4m3fn\)")
    edit_config(tmp_path, quantization_config={"quantized_by": "tilewright", "version": 2})
    refused("version 2")
    edit_config(tmp_path, quantization_config=None)
    (tmp_path / "hf_quant_config.json").write_text("[]")
    refused("hf_quant_config.json holds a list")


def lora(kind="llama"):
    targets = {"gpt2": ["c_attn", "c_proj"], "llama": ["q_proj", "down_proj"], "flux": ["to_q", "to_v"]}[kind]
    config = pytest.importorskip("peft").LoraConfig
    return config(r=4, lora_alpha=32, target_modules=targets, init_lora_weights=False, fan_in_fan_out=kind == "gpt2")


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@pytest.mark.parametrize("first", ["quantise", "adapt"])
def test_a_lora_runs_trains_and_is_saved(device, tmp_path, kind, first, monkeypatch):
    peft = pytest.importorskip("peft")
    dense = language_model(kind, device)
    base = tw.accelerate(copy.deepcopy(dense), "nvfp4")
    base.save_pretrained(tmp_path / "base")
    twin, before = dense_twin(dense, base), logits(base, device)
    if first == "quantise":
        model = peft.get_peft_model(base, lora(kind)).eval()
    else:
        model = tw.accelerate(peft.get_peft_model(dense, lora(kind)), "nvfp4").eval()
    model.save_pretrained(tmp_path / "adapter")
    twin = peft.PeftModel.from_pretrained(twin, tmp_path / "adapter", is_trainable=True).eval()

    copies, actual = count_calls(monkeypatch, "dequantize"), logits(model, device)
    assert not copies
    assert (actual - before).abs().max() > 0.1
    torch.testing.assert_close(actual, logits(twin, device), rtol=0.02, atol=0.02)
    opened = peft.PeftModel.from_pretrained(tw.from_pretrained(tmp_path / "base").to(device), tmp_path / "adapter")
    torch.testing.assert_close(logits(opened, device), actual, rtol=0, atol=0 if first == "quantise" else 0.02)

    tokens = torch.arange(8, device=device)[None]
    for each in (model, twin):
        each(input_ids=tokens, labels=tokens).loss.backward()
    ours, theirs = ([p.grad for p in each.parameters() if p.requires_grad] for each in (model, twin))
    for gradient, expected in zip(ours, theirs, strict=True):
        torch.testing.assert_close(gradient, expected, rtol=0, atol=0.1 * expected.abs().max().item())


def test_an_adapter_saved_beside_its_model_is_loaded(tmp_path):
    peft = pytest.importorskip("peft")
    base = tw.accelerate(language_model(), "fp8")
    base.save_pretrained(tmp_path)
    model = peft.get_peft_model(base, lora(), autocast_adapter_dtype=False)
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(logits(tw.from_pretrained(tmp_path)), logits(model), rtol=0.02, atol=0.02)


@pytest.mark.parametrize("safely", [False, True])
def test_a_merge_raises_and_the_lora_goes_on_counting(safely):
    model = pytest.importorskip("peft").get_peft_model(tw.accelerate(language_model(), "fp8"), lora())
    expected = logits(model)
    with pytest.raises(RuntimeError, match="keep a LoRA unmerged"):
        model.merge_and_unload(safe_merge=safely)
    assert torch.equal(logits(model), expected)


def test_diffusers_runs_a_lora_and_refuses_to_fuse_it():
    dense = transformer(F32)
    model = tw.accelerate(copy.deepcopy(dense), "int8")
    twin, before = dense_twin(dense, model), sample(model)
    for each in (model, twin):
        torch.manual_seed(1)
        each.add_adapter(lora("flux"))
    expected = sample(model)
    assert (expected - before).abs().max() > 0.1
    torch.testing.assert_close(expected, sample(twin), rtol=0.02, atol=0.02)
    with pytest.raises(RuntimeError, match="keep a LoRA unmerged"):
        model.fuse_lora()
    assert torch.equal(sample(model), expected)
