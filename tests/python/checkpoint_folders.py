"""Other tools' checkpoints as folders, and stock models with the weights that their producers read from them."""

import copy
import json
import pathlib
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from small_models import logits

PRODUCERS = pathlib.Path(__file__).parent / "producers"


def read_tensors(folder):
    return {key: each.clone() for path in folder.glob("*.safetensors") for key, each in load_file(path).items()}


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


def config_of(model, quantization):
    config = json.loads(model.config.to_json_string())
    return config | {"architectures": [type(model).__name__], "quantization_config": quantization}


def write(folder, config, tensors, shards=1, **files):
    """With several shards, each layer's tensors are spread over them."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    names = [f"model-{shard + 1:05}-of-{shards:05}.safetensors" for shard in range(shards)]
    places = {key: names[i % shards] if shards > 1 else "model.safetensors" for i, key in enumerate(sorted(tensors))}
    for name in set(places.values()):
        save_file({key: tensors[key].contiguous() for key in tensors if places[key] == name}, folder / name)
    if shards > 1:
        files["model.safetensors.index"] = {"metadata": {}, "weight_map": places}
    for name, contents in (files | {"config": config}).items():
        (folder / f"{name}.json").write_text(json.dumps(contents))
    return folder


def stock_model(folder, weights):
    """transformers' own model of the checkpoint, with `weights` in place of its quantised layers."""
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.from_pretrained(folder)
    vars(config).pop("quantization_config", None)
    kind = getattr(transformers, config.architectures[0])
    layers = tuple(key.removesuffix("weight") for key in weights)
    tensors = read_tensors(folder)
    kept = {key: each for key, each in tensors.items() if not key.startswith(layers) or key.endswith("bias")}
    return kind.from_pretrained(None, config=config, state_dict=kept | weights, dtype=config.dtype)


def formats_in(model):
    return {name: each.format for name, each in model.named_parameters() if hasattr(each, "format")}


def assert_same_model(opened, stock, device, tolerance=0.03):
    """A producer may round a weight twice on its way to the model's type."""
    ours = dict(opened.named_parameters())
    assert ours.keys() == dict(stock.named_parameters()).keys()
    for name, expected in stock.named_parameters():
        rtol = 2 * torch.finfo(expected.dtype).eps if hasattr(ours[name], "format") else 0
        torch.testing.assert_close((ours[name] * 1).cpu(), expected, rtol=rtol, atol=0, msg=name)
    expected = logits(stock.float())
    actual = logits(opened, device).float().cpu()
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * expected.abs().max().item())


def compress(model, groups, ignore=("lm_head",)):
    """Has compressed-tensors round a model to nearest. Returns its config, its tensors, and its own dense weights."""
    quantization = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model, weights = copy.deepcopy(model), {}
    config = quantization.QuantizationConfig(config_groups=groups, ignore=list(ignore), quantization_status="frozen")
    quantization.apply_quantization_config(model, config)
    for name, layer in model.named_modules():
        if not hasattr(layer, "weight_scale"):
            continue
        dense, settings, extra = layer.weight.data, layer.quantization_scheme.weights, {}
        if hasattr(layer, "weight_global_scale"):
            extra["global_scale"] = layer.weight_global_scale.data = generate_gparam(dense.min(), dense.max())
        rows, columns = layer.weight_scale.shape if layer.weight_scale.dim() == 2 else (1, 1)
        blocks = dense.view(rows, -1, columns, dense.shape[1] // columns)
        scale, zero_point = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), settings, **extra)
        layer.weight_scale.data = scale.view(layer.weight_scale.shape)
        if hasattr(layer, "weight_zero_point"):
            layer.weight_zero_point.data = zero_point.view(layer.weight_scale.shape)
        weights[f"{name}.weight"] = quantization.fake_quantize(dense, scale, zero_point, settings, **extra).to(dense)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    return compressor.quantization_config.model_dump(mode="json"), model.state_dict(), weights
