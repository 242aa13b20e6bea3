"""Small models, and an independent reading of a quantised model's state dict."""

import copy

import pytest
import torch
from helpers import BF16, FORMATS
from torch import nn

from tilewright import _native, reference

WEIGHTS = [*FORMATS, "w8a8", "fp8_dynamic"]
by_weights = pytest.mark.parametrize("weights", WEIGHTS)


def mlp(device="cpu"):
    return nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 32, bias=False)).to(device, BF16)


def is_ours(layer):
    return type(layer).__module__.startswith("tilewright.")


def is_quantized(layer):
    return "weight_scale" in layer.state_dict()


def stored_weight(layer):
    """The float64 (N, K) weight that a layer's state dict stands for."""
    tensors = layer.state_dict()
    data = tensors.get("weight", tensors.get("weight_packed"))
    if "weight_zero_point" in tensors:
        return reference.dequantize(data, tensors["weight_scale"], "int4", zero_point=tensors["weight_zero_point"])
    format = "mxfp4" if "weight_packed" in tensors else "nvfp4" if "weight_scale_2" in tensors else "int8"
    return reference.dequantize(data, tensors["weight_scale"], format, tensors.get("weight_scale_2"))


def dense_twin(dense, quantized):
    """A copy of PyTorch's own model, with the rounded weights of `quantized`."""
    twin = copy.deepcopy(dense)
    for name, layer in twin.named_modules():
        if is_quantized(source := quantized.get_submodule(name)):
            weight = stored_weight(source).to(layer.weight)
            layer.weight = nn.Parameter(weight if isinstance(layer, nn.Linear) else weight.T.contiguous())
    return twin


def assert_same_tensors(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(actual[name].cpu().double(), tensor.cpu().double()), name


def language_model(kind="llama", device="cpu", dtype=BF16, **options):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 96}
    if kind == "t5":
        sizes |= {"d_ff": 128, "d_kv": 32, "num_decoder_layers": 1, "decoder_start_token_id": 0}
    elif kind == "mamba2":
        sizes |= {"num_heads": 4, "head_dim": 32, "n_groups": 1, "state_size": 16, "chunk_size": 8}
    elif kind != "gpt2":
        sizes |= {"intermediate_size": 128, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(kind, bos_token_id=0, eos_token_id=1, **sizes, **options)
    auto = transformers.AutoModelForSeq2SeqLM if kind == "t5" else transformers.AutoModelForCausalLM
    return auto.from_config(config, dtype=dtype).to(device).eval()


@torch.no_grad()
def logits(model, device="cpu"):
    tokens = torch.arange(2, 10, device=device)[None]
    extra = {"decoder_input_ids": tokens} if model.config.model_type == "t5" else {}
    return model(input_ids=tokens, use_cache=False, **extra).logits


def count_calls(monkeypatch, name):
    """A list that gains an entry whenever the binding's function is called."""
    calls, function = [], getattr(_native, name)
    monkeypatch.setattr(_native, name, lambda *arguments: calls.append(name) or function(*arguments))
    return calls
