import copy
import pickle
import weakref

import pytest
import torch
from helpers import BF16, F16, F32, assert_matches, integers, normal
from safetensors.torch import load_file, save_file
from small_models import by_weights, count_calls, dense_twin, is_ours, is_quantized, language_model, logits, mlp
from torch import nn

import tilewright as tw


def test_dense_layers_keep_their_keys_ties_and_results(device):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=99, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    model, tokens = transformers.GPT2LMHeadModel(config).to(device).eval(), torch.randint(99, (2, 7), device=device)
    keys, expected = list(model.state_dict()), model(tokens).logits
    assert tw.accelerate(model) is model
    assert list(model.state_dict()) == keys
    assert model.lm_head.weight is model.transformer.wte.weight
    is_tuned = device == "cpu" or torch.cuda.get_device_capability() == (9, 0)
    assert is_ours(model.lm_head) == is_ours(model.transformer.h[0].mlp.c_fc) == is_tuned
    for twin in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(twin(tokens).logits, expected)
    with torch.no_grad():
        torch.testing.assert_close(tw.accelerate(model, "int8")(tokens).logits, expected, rtol=0.05, atol=0.02)


@pytest.mark.parametrize("padding_mode", ["zeros", "reflect"])
def test_convolutions_still_train(device, padding_mode):
    first = nn.Conv2d(4, 8, 3, padding="same", padding_mode=padding_mode, groups=2)
    model = nn.Sequential(first, nn.Conv2d(8, 3, (1, 3), 2, bias=False)).to(device)
    twin, x = tw.accelerate(copy.deepcopy(model).cpu()).to(device), torch.randn(2, 4, 9, 9, device=device)
    for each in (model, twin):
        each(x).square().sum().backward()
    assert all(map(is_ours, twin))
    torch.testing.assert_close(twin[0].weight.grad, model[0].weight.grad, rtol=1e-4, atol=1e-4)


def test_each_dense_weight_is_freed_before_the_next_is_quantised(device, monkeypatch):
    model = nn.Sequential(*(nn.Linear(128, 128) for _ in range(4))).to(device, BF16)
    dense, alive, quantize = [weakref.ref(layer.weight.untyped_storage()) for layer in model], [], tw.quantize_weight

    def counting(*arguments, **options):
        alive.append(sum(storage() is not None for storage in dense))
        return quantize(*arguments, **options)

    monkeypatch.setattr(tw, "quantize_weight", counting)
    tw.accelerate(model, "int4")
    assert alive == [4, 3, 2, 1]
    assert all(storage() is None for storage in dense)


@by_weights
@torch.no_grad()
def test_quantised_layers_save_load_and_move(device, tmp_path, weights):
    model, x = mlp(device), normal((5, 64), BF16, device)
    dense, y = model(x), tw.accelerate(model, weights)(x)
    assert (y - dense).norm() < (0.2 if weights.endswith("4") else 0.06) * dense.norm()
    assert [name for name, _ in model.named_parameters()] == ["0.weight", "0.bias", "2.weight"]

    save_file(model.state_dict(), tmp_path / "model.safetensors")
    tensors, other = load_file(tmp_path / "model.safetensors"), tw.accelerate(mlp(device), weights)
    other.load_state_dict(tensors)
    assert torch.equal(other(x), y)
    assert torch.equal(tw.load_weight(tensors, "2").dequantize(BF16), model[2].weight.cpu())
    assert torch.equal(copy.deepcopy(model).cpu().to(device)(x), y)
    assert torch.equal(model.half()[2].state_dict()["weight_scale"].cpu().float(), tensors["2.weight_scale"].float())
    assert model(x.half()).dtype == F16
    assert model.float()(x.float()).dtype == torch.float32


@pytest.mark.parametrize("weights", [None, "int4", "nvfp4", "w8a8"])
@torch.no_grad()
def test_accelerated_models_compile(device, weights):
    torch.compiler.reset()
    model = tw.accelerate(mlp(device), weights)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for m in (3, 8):
        x = normal((m, 64), BF16, device)
        assert torch.equal(compiled(x), model(x))


def test_a_wrong_checkpoint_is_refused():
    model = tw.accelerate(mlp("cpu"), "fp8")
    with pytest.raises(RuntimeError, match="holds nvfp4"):
        model.load_state_dict(tw.accelerate(mlp("cpu"), "nvfp4").state_dict())
    with pytest.raises(RuntimeError, match=r"Missing key.*0\.weight_scale"):
        model.load_state_dict({})


def test_the_report_says_what_was_left(capsys):
    layers = {"a": nn.Linear(32, 8), "odd": nn.Linear(20, 8), "wide": nn.Linear(32, 8).double()}
    model = nn.ModuleDict({**layers, "block": mlp("cpu"), "attention": nn.MultiheadAttention(32, 2)})
    tw.accelerate(model, "nvfp4", skip=["block", "typo"])
    report = capsys.readouterr().err
    for line in [
        "1 replaced (nvfp4 linear): a",
        "K is 20",
        "float64): wide",
        "2 left (in skip): block.0, block.2",
        "subclass): attention.out_proj",
        "'typo' matches no layer",
    ]:
        assert line in report
    assert not is_ours(model["block"][0])


def test_the_report_gives_the_share_of_bytes(capsys):
    model = nn.Sequential(nn.Embedding(64, 64), nn.Linear(64, 128, bias=False), nn.Conv2d(64, 64, 1, bias=False))
    tw.accelerate(model, "w8a8")
    report = capsys.readouterr().err
    assert "1 left (Embedding is not a linear or convolutional layer): 0" in report
    assert f"reached 75% of the model's 65536 bytes and quantised 50%; it now takes {32768 + 128 * 68} bytes" in report


def test_a_second_call_says_that_it_rounds_nothing_again(capsys):
    model = tw.accelerate(mlp(), "fp8", skip=["2"], verbose=False)
    tw.accelerate(model, "nvfp4")
    report = capsys.readouterr().err
    assert "1 left (already fp8, and not rounded again to nvfp4): 0" in report
    assert "1 replaced (nvfp4 linear): 2" in report
    with pytest.warns(UserWarning, match="already fp8"):
        tw.accelerate(model, "int8", verbose=False)
    assert model.state_dict()["0.weight"].dtype == torch.float8_e4m3fn


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "int3"}, "weights is 'int3'"),
        ({"weights": ["fp8"]}, r"weights is \['fp8'\]"),
        ({"weights": "fp8", "skip": None}, "skip is None"),
        ({"weights": "fp8", "skip": [nn.Linear]}, "skip holds a type"),
    ],
)
def test_bad_arguments_are_named_and_change_nothing(options, message):
    model = mlp()
    with pytest.raises((TypeError, ValueError), match=message):
        tw.accelerate(model, **options)
    assert not any(map(is_ours, model))


def test_neighbours_in_a_state_dict_load_or_are_refused():
    source, model, x = tw.accelerate(mlp(), "fp8"), tw.accelerate(mlp(), "fp8"), normal((5, 64), BF16, "cpu")
    model.load_state_dict(source.state_dict() | {"0.input_scale": torch.ones(())})
    assert torch.equal(model(x), source(x))
    for name, value in {"0.pre_quant_scale": torch.ones(64), "0.weight_scale": None}.items():
        with pytest.raises(RuntimeError, match=name):
            model.load_state_dict(source.state_dict() | {name: value}, strict=False)
    assert torch.equal(model(x), source(x))


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_the_head_stays_dense_unless_asked(device, capsys, kind, tied):
    dense = language_model(kind, device, tie_word_embeddings=tied)
    model = tw.accelerate(copy.deepcopy(dense), "nvfp4")
    assert "(the output head, and quantize_head is off): lm_head" in capsys.readouterr().err
    assert torch.equal(model.lm_head.weight, dense.lm_head.weight)
    assert [each.shape for each in model.parameters()] == [each.shape for each in dense.parameters()]
    assert model.get_memory_footprint() == pytest.approx(sum(t.nbytes for t in (*model.parameters(), *model.buffers())))
    torch.testing.assert_close(logits(model, device), logits(dense_twin(dense, model), device), rtol=0.02, atol=0.01)

    model.resize_token_embeddings(104, mean_resizing=False)
    model.tie_weights()
    assert (model.get_output_embeddings().weight is model.get_input_embeddings().weight) == tied
    assert logits(model, device).shape[-1] == 104
    assert is_quantized(tw.accelerate(model, "nvfp4", quantize_head=True).lm_head)
    assert type(model.get_input_embeddings().weight) is nn.Parameter


def test_a_weight_tied_to_any_embedding_stays_tied():
    model = nn.Sequential(nn.Embedding(64, 32), nn.Linear(32, 32), nn.Linear(32, 64))
    model[2].weight = model[0].weight
    tw.accelerate(model, "fp8")
    assert model[2].weight is model[0].weight
    assert list(map(is_quantized, model)) == [False, True, False]


@pytest.mark.parametrize("kind", ["t5", "mamba2"])
def test_models_that_read_a_weights_type_make_no_dense_copy(device, kind, monkeypatch):
    dense = language_model(kind, device)
    model, copies = tw.accelerate(copy.deepcopy(dense), "int8"), count_calls(monkeypatch, "dequantize")
    actual, expected = logits(model, device), logits(dense_twin(dense, model), device)
    assert not copies
    torch.testing.assert_close(actual, expected, rtol=0.02, atol=0.03 * expected.abs().max().item())


@torch.no_grad()
def test_t5_compiles_whole(device):
    torch.compiler.reset()
    block = tw.accelerate(language_model("t5", device), "fp8").encoder.block[0].layer[1]
    x = normal((1, 6, 64), BF16, device)
    assert torch.equal(torch.compile(block, fullgraph=True, backend="aot_eager")(x), block(x))


@torch.no_grad()
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("weights", [None, "int8"])
@pytest.mark.parametrize("padded", [False, True])
def test_pytorchs_encoder_calls_our_layers(device, weights, padded, monkeypatch):
    dense = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 2, 96, batch_first=True), 2).to(device, F16).eval()
    model, x = tw.accelerate(copy.deepcopy(dense), weights), normal((2, 5, 64), F16, device)
    mask = torch.arange(5, device=device) >= torch.tensor([[5], [3]], device=device) if padded else None
    calls, copies = count_calls(monkeypatch, "linear"), count_calls(monkeypatch, "dequantize")
    y = model(x, src_key_padding_mask=mask)
    assert (len(calls), len(copies)) == (4, 0)
    torch.testing.assert_close(y, dense_twin(dense, model)(x, src_key_padding_mask=mask), rtol=0.01, atol=0.01)


@torch.no_grad()
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("weights", [None, "fp8"])
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_input(device, weights, layout):
    layer = tw.accelerate(nn.Linear(32, 8).to(device, BF16), weights)
    parts = [integers((rows, 2, 32), BF16, device) for rows in (3, 1, 4)]
    results = layer(torch.nested.nested_tensor(parts, layout=layout)).unbind()
    for part, y in zip(parts, results, strict=True):
        assert_matches(y, part.double() @ layer.weight.double().T + layer.bias.double(), 1e-5)


@torch.no_grad()
def test_a_layer_that_is_cast_past_our_types_runs_on_pytorch():
    model, x = tw.accelerate(nn.Sequential(nn.Conv2d(2, 2, 1), nn.Linear(4, 4))).double(), torch.randn(2, 4, 4).double()
    expected = nn.functional.conv2d(x, model[0].weight, model[0].bias) @ model[1].weight.T + model[1].bias
    torch.testing.assert_close(model(x), expected)


@torch.no_grad()
@pytest.mark.parametrize("op", ["linear", "conv2d"])
def test_fp32_on_a_gpu_follows_the_tf32_switches(gpu, op, monkeypatch, capsys):
    dense = (nn.Linear(64, 64) if op == "linear" else nn.Conv2d(64, 64, 3)).to(gpu)
    switch = torch.backends.cuda.matmul if op == "linear" else torch.backends.cudnn
    x = normal((2, 64, 8, 64), F32, gpu)
    moved, calls = tw.accelerate(copy.deepcopy(dense).cpu()).to(gpu), count_calls(monkeypatch, op)

    expected, is_tuned = copy.deepcopy(dense).double()(x.double()), torch.cuda.get_device_capability() == (9, 0)
    assert is_ours(tw.accelerate(dense)) == is_tuned
    assert ("left (no tuned route for torch.float32 on cuda:0)" in capsys.readouterr().err) != is_tuned

    monkeypatch.setattr(switch, "allow_tf32", False)
    assert (moved(x) - expected).abs().max() < 1e-5
    monkeypatch.setattr(switch, "allow_tf32", True)
    assert 1e-5 * is_tuned <= (moved(x) - expected).abs().max() < 0.01
    assert len(calls) == 2 * is_tuned


@pytest.mark.pretrained
@torch.no_grad()
@pytest.mark.parametrize("name", ["openai-community/gpt2", "microsoft/resnet-50"])
def test_pretrained_models_keep_their_predictions(device, name):
    transformers = pytest.importorskip("transformers")
    try:
        if "gpt2" in name:
            model = transformers.AutoModelForCausalLM.from_pretrained(name)
            x = transformers.AutoTokenizer.from_pretrained(name)(
                "The capital of France is", return_tensors="pt"
            ).input_ids
        else:
            model, x = transformers.AutoModelForImageClassification.from_pretrained(name), torch.randn(1, 3, 96, 96)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    expected = model.to(device)(x.to(device)).logits
    actual = tw.accelerate(model)(x.to(device)).logits
    assert torch.equal(actual.topk(5).indices, expected.topk(5).indices)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)
