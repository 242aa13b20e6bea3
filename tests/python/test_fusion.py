"""`accelerate(fuse=True)` on tiny models of transformers' own, beside the stock ones."""

import copy
import functools
import io

import pytest
import torch
from helpers import BF16, F32
from small_models import WEIGHTS, assert_same_tensors, count_calls, is_ours, language_model, logits
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import tilewright as tw

transformers = pytest.importorskip("transformers")

QWEN_MOE = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LOCAL_MOE = {"num_local_experts": 4, "num_experts_per_tok": 2}
SHARED_MOE = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "first_k_dense_replace": 1}
GROUPS = {"n_group": 1, "topk_group": 1}
LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
HEAD = {"head_dim": 32}

# Each has its options, and the calls of one layer that show what was fused: products, rotations and routers.
ARCHITECTURES = {
    "llama": ({"attention_bias": True, "mlp_bias": True}, 4, 1, 0),
    "mistral": ({"sliding_window": 4}, 4, 1, 0),
    "qwen2": ({}, 4, 1, 0),
    "qwen3": (HEAD, 4, 1, 0),
    "qwen3_moe": (QWEN_MOE | {"norm_topk_prob": True}, 3, 1, 1),
    "qwen2_moe": (QWEN_MOE | {"shared_expert_intermediate_size": 32}, 6, 1, 1),
    "mixtral": (LOCAL_MOE, 3, 1, 1),
    "olmoe": ({"num_experts": 4, "num_experts_per_tok": 2, "clip_qkv": 0.1}, 5, 1, 1),
    "gpt_oss": (LOCAL_MOE | HEAD, 2, 0, 0),
    "deepseek_v3": (SHARED_MOE | GROUPS | LATENT, 7, 0, 0),
    "glm4_moe": (SHARED_MOE | GROUPS, 6, 0, 0),
    "gemma": (HEAD, 4, 1, 0),
    "gemma2": (HEAD | {"attn_logit_softcapping": 0.5}, 4, 1, 0),
    "gemma3_text": (HEAD, 4, 1, 0),
    "granite": ({"residual_multiplier": 0.5}, 4, 1, 0),
    "phi3": ({}, 4, 1, 0),
    "phi": ({}, 6, 0, 0),
    "olmo": ({"clip_qkv": 0.1}, 6, 1, 0),
    "olmo2": ({}, 6, 1, 0),
    "cohere": ({"use_qk_norm": True}, 6, 0, 0),
    "glm4": (HEAD, 4, 0, 0),
    "helium": (HEAD, 4, 0, 0),
    "ernie4_5": (HEAD, 4, 0, 0),
    "nanochat": ({}, 4, 0, 0),
    "smollm3": ({}, 4, 1, 0),
    "exaone4": ({}, 4, 1, 0),
    "apertus": ({}, 4, 1, 0),
    "bitnet": ({}, 4, 1, 0),
    "starcoder2": ({}, 4, 1, 0),
    "stablelm": ({}, 6, 0, 0),
    "diffllama": ({}, 4, 1, 0),
    "gpt2": ({}, 4, 0, 0),
}


def tiny(kind="llama", device="cpu", dtype=BF16, **options):
    """Norms start as ones and biases as zeros, which would hide a mistake in either."""
    options = ARCHITECTURES[kind][0] | {"pad_token_id": 0, "initializer_range": 0.1} | options
    model = language_model(kind, device, dtype, **options)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter.add_(torch.randn_like(parameter), alpha=0.2)
    return model


def accelerated(model, weights=None, fuse=True):
    return tw.accelerate(copy.deepcopy(model), weights, verbose=False, fuse=fuse)


def assert_close(found, expected, tolerance=0.03):
    """Element by element, beside the largest: a model's sums cancel."""
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance * expected.abs().max().item())


def products_of(model, monkeypatch, device="cpu"):
    calls = count_calls(monkeypatch, "linear")
    logits(model, device)
    return len(calls)


def held_bytes(model):
    """All the memory that the layers and their joined weights refer to."""
    holders = [getattr(each, "store", each) for each in model.parameters()]
    holders += [each.joined.weight for each in model.modules() if getattr(each, "joined", None)]
    tensors = [[each] if isinstance(each, torch.Tensor) else vars(each).values() for each in holders]
    storages = [each.untyped_storage() for group in tensors for each in group if isinstance(each, torch.Tensor)]
    return sum({each.data_ptr(): each.nbytes() for each in storages}.values())


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_architectures_give_the_stock_logits(kind, monkeypatch):
    stock = tiny(kind, dtype=F32)
    fused = accelerated(stock)
    calls = [count_calls(monkeypatch, name) for name in ("linear", "rotary_embedding", "softmax_top_k")]
    assert_close(logits(fused), logits(stock), 2e-5)
    assert (len(calls[0]) // 2, len(calls[1]) // 2, len(calls[2]) // 2) == ARCHITECTURES[kind][1:]
    assert_same_tensors(fused.state_dict(), stock.state_dict())


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_generate_gives_the_stock_tokens(kind):
    stock, tokens = tiny(kind, dtype=F32), torch.tensor([[0, 0, 5, 6], [7, 8, 9, 3]])
    options = {"attention_mask": tokens > 0, "max_new_tokens": 5, "do_sample": False}
    for cache in ("dynamic", "static"):
        expected = stock.generate(tokens, cache_implementation=cache, **options)
        assert torch.equal(accelerated(stock).generate(tokens, cache_implementation=cache, **options), expected)


@pytest.mark.parametrize("weights", [None, *WEIGHTS])
def test_joining_keeps_the_state_dict_and_holds_nothing_twice(device, weights, monkeypatch):
    stock = tiny(device=device)
    apart, fused = accelerated(stock, weights, fuse=False), accelerated(stock, weights)
    assert_same_tensors(fused.state_dict(), apart.state_dict())
    assert held_bytes(fused) <= held_bytes(apart)
    assert_close(logits(fused, device), logits(apart, device), 0.1 if weights in ("w8a8", "fp8_dynamic") else 0.03)
    x = torch.randn(3, 64, device=device).to(BF16)
    for name in ("self_attn.k_proj", "mlp.up_proj"):
        layer, alone = (each.model.layers[0].get_submodule(name) for each in (fused, apart))
        assert torch.equal(layer.weight * 1, alone.weight * 1)
        assert_close(layer(x), alone(x), 0.05 if weights == "fp8_dynamic" else 0.01)
    assert products_of(fused, monkeypatch, device) == (1 if weights == "w8a8" else 9)


class Recorded(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view and operator is not torch.ops.aten.is_set_to.default:  # These launch nothing.
            self.names.append(operator._schema.name.partition("::")[2])
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("weights", [None, "int4"])
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_a_step_has_no_kernel_of_pytorchs_but_attention(device, kind, weights):
    model = accelerated(tiny(kind, device), weights).model
    hidden = torch.randn(2, 1, 64, device=device).to(BF16)
    rotation = model.rotary_emb(hidden, torch.ones(1, 1, device=device))
    with torch.no_grad(), Recorded() as recorded:
        model.layers[0](hidden, position_embeddings=rotation)
    names = [each for each in recorded.names if "attention" not in each]
    product = "packed_linear_v2" if weights else "linear"
    second = [product, product] if kind == "llama" else ["linear", "softmax_top_k", "moe"]
    assert names == ["rms_norm", product, "rotary_embedding", product, "rms_norm", *second]


@pytest.mark.parametrize("kind", ["llama", "qwen3", "gemma3_text"])
@pytest.mark.parametrize("dtype", [BF16, F32])
def test_cos_and_sin_have_the_stock_bits_in_three_kernels(device, kind, dtype):
    stock = tiny(kind, device, dtype)
    x, positions = torch.ones(1, device=device, dtype=dtype), torch.randint(100_000, (3, 5), device=device)
    arguments = (x, positions, "sliding_attention") if kind == "gemma3_text" else (x, positions)
    fused = accelerated(stock)
    with Recorded() as recorded:
        found = fused.model.rotary_emb(*arguments)
    assert [each for each in recorded.names if "empty" not in each] == ["mul", "cos", "sin"]
    torch.testing.assert_close(found, stock.model.rotary_emb(*arguments), rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["dynamic", "yarn"])
def test_frequencies_that_change_or_are_scaled(kind):
    rope = {"rope_type": kind, "rope_theta": 100.0, "factor": 4.0}
    stock = tiny(dtype=F32, rope_parameters=rope, max_position_embeddings=4)
    assert_close(logits(accelerated(stock)), logits(stock), 2e-5)


def checkpoint(kind, n, order):
    """A layer's tensors, with scales that are its own."""
    codes = torch.randint(256, (n, 64), dtype=torch.uint8)
    fp8, one = torch.randn(n, 128).to(torch.float8_e4m3fn), torch.rand(()) / 10 + 0.02
    if kind == "nvfp4":
        return {"weight": codes, "weight_scale": torch.rand(n, 8).to(fp8.dtype), "weight_scale_2": one}
    if kind == "int4":
        groups = {"weight_scale": torch.rand(n, 4).half() / 30, "weight_zero_point": codes[:, :4] % 4 + 6}
        return {"weight": codes, "weight_g_idx": order, **groups}
    return {"weight": fp8, "weight_scale": one if kind == "fp8" else torch.rand(-(-n // 128), 1) / 10}


@pytest.mark.parametrize(
    ("kind", "rows", "shares_order", "products"),
    [
        ("fp8", 96, True, 2),
        ("nvfp4", 96, True, 2),
        ("fp8 blocks", 256, True, 2),
        ("fp8 blocks", 192, True, 3),
        ("int4", 96, True, 2),
        ("int4", 96, False, 3),
    ],
)
def test_each_projection_keeps_its_own_scales(device, kind, rows, shares_order, products, monkeypatch):
    modeling = transformers.models.llama.modeling_llama
    stock = modeling.LlamaMLP(transformers.LlamaConfig(hidden_size=128, intermediate_size=rows)).to(device, BF16)
    apart, fused = (accelerated(stock, kind.split()[0], fuse) for fuse in (False, True))
    x = torch.randn(3, 128, device=device).to(BF16)
    for _ in range(2):  # The second load finds the scales of the first one's kind, and so writes in place.
        tensors, order = apart.state_dict(), torch.randperm(128).int() // 32
        tensors = {key: value for key, value in tensors.items() if key.startswith("down")}
        for name in ("gate_proj", "up_proj"):
            order = order if shares_order else torch.randperm(128).int() // 32
            tensors |= {f"{name}.{key}": value for key, value in checkpoint(kind, rows, order).items()}
        for each in (apart, fused):
            each.load_state_dict(tensors)
        assert_same_tensors(fused.state_dict(), apart.state_dict())
        with torch.no_grad():
            expected, calls = apart(x), count_calls(monkeypatch, "linear")
            assert_close(fused(x), expected)
        assert len(calls) == products


def through_torch_save(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("weights", [None, "int4", "w8a8"])
def test_copies_casts_and_loads_stay_fused(device, weights, monkeypatch):
    model, other = (accelerated(tiny(device=device), weights) for _ in range(2))
    expected, products, size = logits(model, device), products_of(model, monkeypatch, device), held_bytes(model)
    address = other.model.layers[0].mlp.up_proj.weight.data_ptr()
    other.load_state_dict(model.state_dict())
    assert other.model.layers[0].mlp.up_proj.weight.data_ptr() == address
    with torch.device("meta"):
        empty = accelerated(tiny(device="meta"), weights)
    empty.model.rotary_emb = model.model.rotary_emb
    empty.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    cast = copy.deepcopy(model)
    cast.model.layers.float().cpu().to(device, BF16)
    for each in (other, empty, cast, copy.deepcopy(model), through_torch_save(model)):
        assert torch.equal(logits(each, device), expected)
        assert (products_of(each, monkeypatch, device), held_bytes(each)) == (products, size)


@pytest.mark.parametrize(("kind", "weights"), [("llama", None), ("llama", "nvfp4"), ("qwen3_moe", "int4")])
def test_save_pretrained_gives_the_same_bits(kind, weights, tmp_path):
    model = accelerated(tiny(kind), weights)
    model.save_pretrained(tmp_path)
    opened = tw.from_pretrained(tmp_path)
    assert_same_tensors(opened.state_dict(), model.state_dict())
    assert torch.equal(logits(opened), logits(model))


def test_from_pretrained_fuses_unless_that_would_change_a_saved_models_bits(tmp_path, monkeypatch, capsys):
    tiny().save_pretrained(tmp_path / "dense")
    apart = tw.from_pretrained(tmp_path / "dense", weights="int4", fuse=False)
    fused = tw.from_pretrained(tmp_path / "dense", weights="int4")
    assert (products_of(apart, monkeypatch), products_of(fused, monkeypatch)) == (15, 9)
    apart.save_pretrained(tmp_path / "apart")
    opened = tw.from_pretrained(tmp_path / "apart")
    assert "not fused (as it was when saved)" in capsys.readouterr().err
    assert torch.equal(logits(opened), logits(apart))
    assert torch.equal(logits(tw.accelerate(opened, fuse=True)), logits(fused))


def test_later_changes_to_a_weight_are_seen():
    stock = tiny(dtype=F32)
    fused = accelerated(stock)
    for model in (stock, fused):
        first, second = model.model.layers
        first.mlp.up_proj.weight.data.mul_(2)
        first.self_attn.v_proj.weight.data = first.self_attn.v_proj.weight.data * 3
        second.self_attn.k_proj.weight = nn.Parameter(second.self_attn.k_proj.weight.detach() * 3)
        second.mlp.act_fn = nn.Tanh()
    assert_close(logits(fused), logits(stock), 2e-5)


def test_quantising_a_fused_model_joins_it_again():
    stock = tiny()
    twice = tw.accelerate(accelerated(stock), "fp8", verbose=False)
    assert torch.equal(logits(twice), logits(accelerated(stock, "fp8")))


@pytest.mark.parametrize("weights", [None, "fp8"])
def test_a_lora_trains_as_it_does_unfused(weights):
    peft = pytest.importorskip("peft")
    stock, tokens, results = tiny(dtype=F32), torch.arange(2, 10)[None], []
    for fuse in (False, True):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
        model = peft.get_peft_model(accelerated(stock, weights, fuse), config)
        model(input_ids=tokens, labels=tokens).loss.backward()
        results.append([logits(model), *(each.grad for each in model.parameters() if each.requires_grad)])
    for apart, fused in zip(*results, strict=True):
        assert_close(fused, apart, 0.05 if weights else 1e-4)


def test_gradients_and_recorded_outputs_are_the_stock_ones():
    stock, tokens, results = tiny("qwen3_moe", dtype=F32), torch.arange(2, 10)[None], []
    stock.set_attn_implementation("eager")
    for model in (accelerated(stock), stock):
        seen = []
        model.model.layers[0].mlp.register_forward_hook(lambda module, args, y, seen=seen: seen.append(y))
        out = model(tokens, labels=tokens, output_hidden_states=True, output_attentions=True, output_router_logits=True)
        out.loss.backward()
        gradients = [each.grad for each in model.parameters()]
        results.append([*seen, *out.hidden_states, *out.attentions, *out.router_logits, *gradients])
    for found, expected in zip(*results, strict=True):
        assert_close(found, expected, 1e-4)


def test_gradient_checkpointing_still_runs_each_layer_again(monkeypatch):
    stock, tokens = tiny(dtype=F32).train(), torch.arange(2, 10)[None]
    fused, calls = accelerated(stock), count_calls(monkeypatch, "rotary_embedding")
    for model in (stock, fused):
        model.gradient_checkpointing_enable()
        loss, before = model(tokens, labels=tokens, use_cache=False).loss, len(calls)
        loss.backward()
    assert len(calls) == 2 * before > 0
    for found, expected in zip(fused.parameters(), stock.parameters(), strict=True):
        assert_close(found.grad, expected.grad, 1e-4)


def test_autocast_keeps_the_residual_in_fp32():
    stock = tiny("qwen3", dtype=F32)
    with torch.autocast("cpu"), torch.no_grad():
        found, expected = (each.model(torch.arange(8)[None])[0] for each in (accelerated(stock), stock))
    assert_close(found, expected, 0.05)


@pytest.mark.parametrize(("kind", "weights"), [("llama", None), ("llama", "int4"), ("qwen3_moe", "fp8")])
def test_it_compiles_whole(device, kind, weights):
    model = accelerated(tiny(kind, device), weights).model
    hidden = torch.randn(2, 3, 64, device=device).to(BF16)
    rotation = model.rotary_emb(hidden, torch.arange(3, device=device)[None])
    compiled = torch.compile(model.layers[0], fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        assert_close(*(layer(hidden, position_embeddings=rotation) for layer in (compiled, model.layers[0])))


def test_a_cuda_graph_captures_the_first_step(gpu):
    model = accelerated(tiny("qwen3_moe", gpu), "int4").model
    hidden = torch.randn(2, 1, 64, device=gpu).to(BF16)
    rotation, graph = model.rotary_emb(hidden, torch.ones(1, 1, device=gpu)), torch.cuda.CUDAGraph()
    with torch.no_grad():
        with torch.cuda.graph(graph):
            found = model.layers[0](hidden, position_embeddings=rotation)
        hidden.normal_()
        graph.replay()
        assert torch.equal(found, model.layers[0](hidden, position_embeddings=rotation))


def test_a_forward_that_another_library_has_changed_is_left(monkeypatch, capsys):
    stock, kind = tiny(dtype=F32), transformers.models.llama.modeling_llama.LlamaMLP
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", functools.wraps(forward)(lambda self, x: forward(self, x) * 2))
    fused = tw.accelerate(copy.deepcopy(stock), skip=["layers.1"], fuse=True)
    assert_close(logits(fused), logits(stock), 2e-5)
    assert "1 not fused (LlamaMLP is not recognised): model.layers.0.mlp" in capsys.readouterr().err
    assert not any(map(is_ours, fused.model.layers[1].modules()))


def test_norms_are_swapped_one_for_one_if_they_compute_an_rms_norm(device, capsys):
    models = transformers.models
    known = [
        models.llama.modeling_llama.LlamaRMSNorm(64, 0.1),
        models.gemma.modeling_gemma.GemmaRMSNorm(64),
        models.t5.modeling_t5.T5LayerNorm(64),
        nn.RMSNorm(64, 1e-3),
    ]
    others = [models.zamba2.modeling_zamba2.Zamba2RMSNormGated(64, 32), nn.RMSNorm([3, 64], 1e-3)]
    stock = nn.Sequential(*known, *others).to(device)
    for parameter in stock.parameters():
        nn.init.normal_(parameter)
    model, x = tw.accelerate(copy.deepcopy(stock)), torch.randn(2, 3, 64, device=device)
    assert [is_ours(each) for each in model] == [True] * 4 + [False] * 2
    assert "2 left (a norm that is not recognised): 4, 5" in capsys.readouterr().err
    for ours, theirs in zip(model, stock, strict=True):
        assert isinstance(ours, type(theirs))
        torch.testing.assert_close(ours(x), theirs(x))
    assert torch.equal(model[0](x.to(BF16)), stock[0](x.to(BF16)))
