"""A quantised layer's `weight` as PyTorch and the accelerate library use a parameter."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from helpers import BF16, F16, F32, FP8, assert_matches, integers, normal, powers_of_two
from safetensors.torch import save
from small_models import assert_same_tensors, by_weights, count_calls, is_quantized, mlp, stored_weight
from torch import nn

import tilewright as tw

by_store = pytest.mark.parametrize("weights", ["int4", "nvfp4", "w8a8"])
by_mode = pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])


def quantized_mlp(device, weights):
    model, x = tw.accelerate(mlp(device), weights, verbose=False), normal((5, 64), BF16, device)
    return model, x, model(x)


@by_weights
def test_it_is_counted_and_its_metadata_is_free(device, weights, monkeypatch):
    layer = tw.accelerate(nn.Linear(1024, 256, bias=False).to(device, F16), weights)
    copies = count_calls(monkeypatch, "dequantize")
    (weight,) = layer.parameters()
    assert weight is layer.weight
    assert isinstance(weight, nn.Parameter)
    assert (weight.shape, weight.dtype, weight.device.type, weight.requires_grad) == ((256, 1024), F16, device, False)
    stored = sum(tensor.nbytes for tensor in layer.state_dict().values())
    assert stored <= weight.nbytes <= 1.01 * stored
    assert weight.numel() * weight.element_size() == pytest.approx(weight.nbytes)
    assert not copies


@by_weights
@by_mode
def test_reading_it_gives_the_rounded_weight(device, weights, mode):
    layer, x = tw.accelerate(nn.Linear(64, 32).to(device), weights), torch.randn(3, 64, device=device)
    expected = stored_weight(layer)
    with mode():
        weight = layer.weight
        assert_matches(weight.dequantize(), expected, 1e-7)
        assert_matches(weight.T[3:9].contiguous() + 0, expected.T[3:9], 1e-7)
        assert_matches(weight.detach().clone().reshape(-1).dequantize(), expected.flatten(), 1e-7)
        assert_matches(torch.tensor(weight.cpu().numpy(), device=device), expected, 1e-7)
        assert weight.tolist() == weight.dequantize().tolist()
        assert f"{weight[1, 2]:.4f}" == f"{expected[1, 2]:.4f}"
        for product in (F.linear, tw.linear):
            assert_matches(product(x, weight), x.double() @ expected.T, 1e-5)
        again = tw.quantize_weight(weight, "int8").dequantize()
        assert torch.equal(again, tw.quantize_weight(weight.dequantize(), "int8").dequantize())


def add_through_data(weight):
    weight.data += 0.5


WRITES = {
    "data +=": add_through_data,
    "data =": lambda weight: setattr(weight, "data", torch.ones_like(weight)),
    "copy_": lambda weight: weight.copy_(torch.ones_like(weight)),
    "item": lambda weight: weight.__setitem__((0, 0), 1.0),
    "mask": lambda weight: weight.data.__setitem__(weight > 0, 0.0),
    "view of a view": lambda weight: weight.data.T[2].zero_(),
    "reshape": lambda weight: weight.detach().reshape(-1).mul_(2),
    "chunk": lambda weight: weight.chunk(2)[1].fill_(1),
    "out": lambda weight: torch.mul(torch.ones_like(weight), 2, out=weight),
    "foreach": lambda weight: torch._foreach_add_([weight], 1),
    "init": nn.init.xavier_uniform_,
}


@by_mode
@pytest.mark.parametrize("write", WRITES)
def test_a_write_raises_and_loses_nothing(device, write, mode):
    model, x, y = quantized_mlp(device, "fp8")
    with mode(), pytest.raises(RuntimeError, match="would write to a quantised weight"):
        WRITES[write](model[0].weight)
    assert torch.equal(model(x), y)


def test_its_memory_is_never_saved_as_dense_values():
    with pytest.raises(RuntimeError):
        save(dict(quantized_mlp("cpu", "int8")[0].named_parameters()))


@by_weights
@torch.no_grad()
def test_another_quantised_weight_or_a_dense_parameter_counts(device, weights):
    (model, x, _), other = quantized_mlp(device, weights), tw.accelerate(mlp(device), weights)
    snapshot, before = model[0].weight.float(), stored_weight(model[0])
    for mine, theirs in zip(model.parameters(), other.parameters(), strict=True):
        mine.data.copy_(theirs)
    assert torch.equal(model(x), other(x))
    assert_matches(snapshot.dequantize(), before, 1e-7)

    dense = model[2].weight = nn.Parameter(integers((32, 96), BF16, device))
    x = integers((3, 96), BF16, device)
    assert_matches(model[2](x), x.double() @ dense.double().T)
    assert_same_tensors(model[2].state_dict(), {"weight": dense})


@by_weights
def test_copies_are_whole_and_independent(device, weights):
    model, x, y = quantized_mlp(device, weights)
    torch.save(model, file := io.BytesIO())
    twins = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    twins += (torch.load(io.BytesIO(file.getvalue()), weights_only=False),)
    model.load_state_dict(tw.accelerate(mlp(device), weights).state_dict())
    assert not torch.equal(model(x), y)
    for twin in twins:
        assert isinstance(twin[0].weight, nn.Parameter)
        assert torch.equal(twin(x), y)


@by_store
def test_it_moves_by_its_data(device, weights):
    model, x, y = quantized_mlp(device, weights)
    for place in ("cpu", device):
        for parameter in model.parameters():
            parameter.data = parameter.data.to(place, copy=True)
        assert {tensor.device.type for tensor in model.state_dict().values()} == {place}
    assert torch.equal(model(x), y)
    assert model.cpu().share_memory()[0].weight.is_shared()


@by_store
def test_it_is_offloaded_through_pinned_memory(gpu, weights):
    model, x, y = quantized_mlp(gpu, weights)
    pinned = model[0].weight.data.cpu().pin_memory()
    assert pinned.is_pinned()
    model[0].weight.data = pinned.to(gpu, non_blocking=True)
    model[0].weight.record_stream(torch.cuda.current_stream())
    assert torch.equal(model(x), y)


@by_store
def test_layers_that_share_a_weight_still_do(device, weights):
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    model[1].weight = model[0].weight
    tw.accelerate(model, weights).to(device, F16)
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert each[0].weight is each[1].weight
        assert is_quantized(each[1])
        assert (each[1].weight.dtype, each[1].weight.device.type) == (F16, device)


@by_weights
@pytest.mark.parametrize("way", ["built on meta", "moved to meta", "to_empty"])
def test_a_model_on_meta_loads_with_no_dense_copy(device, weights, way, monkeypatch):
    source, x, y = quantized_mlp(device, weights)
    model = copy.deepcopy(source).to("meta") if way == "moved to meta" else tw.accelerate(mlp("meta"), weights)
    copies, tensors = count_calls(monkeypatch, "dequantize"), source.state_dict()
    layouts = [{name: (t.shape, t.dtype) for name, t in each.items()} for each in (model.state_dict(), tensors)]
    assert layouts[0] == layouts[1]
    assert model(x.to("meta")).shape == y.shape
    with pytest.raises(ValueError, match="meta device"):
        model(x)
    if way == "to_empty":
        model.to_empty(device=device).load_state_dict(tensors)
    else:
        model.load_state_dict(tensors, assign=True)
    assert torch.equal(model(x), y)
    assert not copies


class ReadsItsWeight(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(64, 32), nn.Linear(32, 32)

    def forward(self, x):
        y = self.first(x.to(self.first.weight.device, self.first.weight.dtype))
        return y.view(-1, self.first.weight.shape[0]) @ self.second.weight.T[:, :8]


@by_store
@torch.no_grad()
def test_a_model_that_reads_it_compiles_and_follows_loads(device, weights):
    torch.compiler.reset()
    model, other = (tw.accelerate(ReadsItsWeight().to(device), weights) for _ in range(2))
    compiled, x = torch.compile(model, fullgraph=True, backend="aot_eager"), torch.randn(4, 64, device=device)
    assert torch.equal(compiled(x), model(x))
    model.load_state_dict(other.state_dict())
    assert torch.equal(compiled(x), other(x))
    model.half()
    assert torch.equal(compiled(x), other.half()(x))


@by_store
@pytest.mark.parametrize("strict", [False, True])
def test_a_model_is_exported(device, weights, strict):
    model, x, y = quantized_mlp(device, weights)
    program = torch.export.export(model, (x,), strict=strict, dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    assert "0.weight" in program.graph_signature.parameters
    torch.export.save(program, file := io.BytesIO())
    for each in (program, torch.export.load(io.BytesIO(file.getvalue())), program.run_decompositions({})):
        assert torch.equal(each.module()(x), y)
        assert torch.equal(each.module()(x[:3]), model(x[:3]))


@by_store
def test_gradients_pass_through_the_layer(device, weights):
    layer = tw.accelerate(nn.Linear(64, 32).to(device), weights)
    x, upstream = torch.randn(2, 3, 64, device=device, requires_grad=True), integers((2, 3, 32), F32, device)
    layer.bias.requires_grad_()
    layer(x).backward(upstream)
    assert_matches(x.grad, upstream.double() @ stored_weight(layer), 1e-5)
    assert_matches(layer.bias.grad, upstream.double().sum((0, 1)))
    with pytest.raises(RuntimeError, match="has no gradient"):
        layer.requires_grad_()(x).sum().backward()


def block_scaled(device):
    return {"weight": integers((256, 256), FP8, device), "weight_scale": powers_of_two((2, 2), device)}


def test_block_scales_load_into_a_layer_and_its_aliases(device):
    layer = tw.accelerate(nn.Linear(256, 256, bias=False).to(device, BF16), "fp8")
    alias, tensors, x = layer.weight.data, block_scaled(device), integers((3, 256), BF16, device)
    layer.load_state_dict(tensors)
    assert_same_tensors(layer.state_dict(), tensors)
    assert_matches(layer(x), x.double() @ stored_weight(layer).T)
    assert_matches(alias.dequantize(), stored_weight(layer))


@pytest.mark.parametrize("compiled", [False, True])
@torch.no_grad()
def test_a_captured_graph_never_replays_an_old_weight(gpu, compiled):
    torch.compiler.reset()
    layer, x = tw.accelerate(nn.Linear(256, 256, bias=False).to(gpu, BF16), "fp8"), integers((3, 256), BF16, gpu)
    run = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    run(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = run(x)
    layer.load_state_dict(block_scaled(gpu) | {"weight_scale": powers_of_two((256, 1), gpu)})
    with pytest.raises(RuntimeError, match="CUDA graph"):
        layer.load_state_dict(block_scaled(gpu))
    graph.replay()
    assert_matches(y, x.double() @ stored_weight(layer).T)


@by_weights
@pytest.mark.parametrize("first", ["quantise", "offload"])
@pytest.mark.parametrize("place", ["cpu", "disk"])
@torch.no_grad()
def test_the_accelerate_library_offloads_it(device, tmp_path, weights, first, place):
    accelerate = pytest.importorskip("accelerate")
    model, x = mlp(device), normal((5, 64), BF16, device)
    twin = tw.accelerate(copy.deepcopy(model), weights)
    if first == "quantise":
        tw.accelerate(model, weights)
    if place == "cpu":
        accelerate.cpu_offload(model, device)
    else:
        accelerate.disk_offload(model, tmp_path, device)
    tw.accelerate(model, weights)
    for _ in range(2):
        assert torch.equal(model(x), twin(x))
        assert model[0].weight.is_meta
    assert_same_tensors(model[2].state_dict(), twin[2].state_dict())
    accelerate.hooks.remove_hook_from_submodules(model)
    assert torch.equal(model(x), twin(x))
