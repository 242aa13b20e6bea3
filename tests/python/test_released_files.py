"""What version 0.1.0 stored still opens whole."""

import pathlib

import pytest
import torch
from helpers import BF16
from safetensors.torch import load_file
from small_models import assert_same_tensors, is_quantized
from torch import nn

import tilewright as tw

FOLDER = pathlib.Path(__file__).parent / "released" / "0.1.0"
FORMATS = ["fp8", "int8", "nvfp4", "mxfp4"]


def assert_expected(actual, name):
    expected = load_file(FOLDER / "expected.safetensors")[name]
    torch.testing.assert_close(actual.cpu(), expected, rtol=2**-7, atol=2**-7 * expected.abs().max().item())


@pytest.mark.parametrize("weights", [*FORMATS, "w8a8"])
@torch.no_grad()
def test_state_dicts_and_pickled_models(device, weights):
    tensors, x = load_file(FOLDER / f"mlp-{weights}.safetensors"), load_file(FOLDER / "expected.safetensors")["x"]
    built = tw.accelerate(nn.Sequential(nn.Linear(64, 32), nn.GELU(), nn.Linear(32, 16)).to(device, BF16), weights)
    built.load_state_dict(tensors)
    for model in (built, torch.load(FOLDER / f"mlp-{weights}.pt", weights_only=False, map_location=device)):
        assert_expected(model(x.to(device)), f"mlp-{weights}")
        assert_same_tensors(model.state_dict(), tensors)
        assert len(list(model.parameters())) == 4


@pytest.mark.parametrize("format", FORMATS)
def test_pickled_weights(device, format):
    weight = torch.load(FOLDER / f"weight-{format}.pt", weights_only=False, map_location=device)
    assert (weight.format, weight.gated) == (format, True)
    assert torch.equal(weight.dequantize().cpu(), load_file(FOLDER / "expected.safetensors")[f"weight-{format}"])


@torch.no_grad()
@pytest.mark.parametrize("way", ["load_state_dict", "assign", "from_pretrained"])
def test_a_folder_whose_tied_head_is_quantised(device, tmp_path, way):
    transformers = pytest.importorskip("transformers")
    tensors = load_file(FOLDER / "llama-fp8" / "model.safetensors")
    if way == "from_pretrained":
        model = tw.from_pretrained(FOLDER / "llama-fp8").to(device)
    else:
        config = transformers.AutoConfig.from_pretrained(FOLDER / "llama-fp8")
        model = tw.accelerate(transformers.AutoModelForCausalLM.from_config(config).to(device), "fp8")
        assert not is_quantized(model.lm_head)
        model.load_state_dict({name: each.to(device) for name, each in tensors.items()}, assign=way == "assign")
    model.save_pretrained(tmp_path)
    for each in (model, tw.from_pretrained(tmp_path).to(device)):
        assert_same_tensors(each.state_dict(), tensors)
        assert_expected(each(torch.arange(8, device=device)[None]).logits, "llama-fp8")
