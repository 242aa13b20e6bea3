"""`accelerate` and `from_pretrained` on tiny mixtures of experts, built by transformers."""

import copy
import pickle

import pytest
import torch
from helpers import BF16, F32
from small_models import assert_same_tensors, by_weights, count_calls, is_ours, logits

import tilewright as tw
from tilewright import reference

transformers = pytest.importorskip("transformers")

FAMILIES = {
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 32},
    "mixtral": {"num_local_experts": 4},
    "deepseek_v3": {"n_routed_experts": 4, "moe_intermediate_size": 32, "n_group": 2, "topk_group": 1}
    | {"first_k_dense_replace": 0, "kv_lora_rank": 32, "q_lora_rank": 32, "v_head_dim": 16}
    | {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 32},
    "nemotron_h": {"n_routed_experts": 4, "moe_intermediate_size": 96, "moe_shared_expert_intermediate_size": 32}
    | {"layers_block_type": ["moe", "attention", "moe"], "head_dim": 32, "moe_latent_size": 32},
}
by_family = pytest.mark.parametrize("family", FAMILIES)
by_layout = pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])


def build(family, device="cpu", dtype=BF16, **options):
    """The stock initialisation leaves biases at zero, and experts too weak to show in the logits."""
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "num_key_value_heads": 2}
    sizes |= {"vocab_size": 96, "num_experts_per_tok": 2} | ({} if family == "nemotron_h" else {"num_hidden_layers": 2})
    config = transformers.AutoConfig.for_model(family, eos_token_id=1, **sizes | FAMILIES.get(family, {}) | options)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, experts_implementation="eager")
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if ".experts." in name:
                parameter.normal_(std=0.3)
            elif name.endswith(("gate.weight", "router.weight")):
                parameter.normal_()
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):  # transformers always loads it as fp32.
                buffer.data = buffer.float()
    return model.to(device).eval()


def experts_of(model):
    return [module for name, module in model.named_modules() if name.endswith(".experts")]


def inputs_of(module, device, dtype):
    stack = module.down_proj
    x = torch.randn(9, stack.shape[2 if module.is_transposed else 1], device=device).to(dtype)
    top, ids = torch.randn(9, stack.shape[0], device=device).topk(2)
    return x, ids, top.softmax(-1).to(dtype)


def assert_close(actual, expected, tolerance):
    assert actual.shape == expected.shape
    assert ((actual.double() - expected.double()).abs() <= tolerance * expected.abs().max()).all()


@by_family
def test_dense_models_give_the_stock_logits(device, family, monkeypatch, capsys):
    """In a narrow type, rounding can change a router's choice, so a GPU compares each experts module by itself."""
    stock = build(family, device, F32 if device == "cpu" else BF16)
    model = copy.deepcopy(stock)
    parameters, calls = list(model.parameters()), count_calls(monkeypatch, "moe")
    found = logits(tw.accelerate(model), device)
    assert len(calls) == 2
    assert "2 replaced (experts)" in capsys.readouterr().err
    if device == "cpu":
        assert_close(found, logits(stock), 1e-4)
    for ours, theirs in zip(experts_of(model), experts_of(stock), strict=True):
        assert isinstance(ours, type(theirs))
        x, ids, shares = inputs_of(ours, device, stock.dtype)
        with torch.no_grad():
            assert_close(ours(x, ids, shares), copy.deepcopy(theirs).float()(x.float(), ids, shares.float()), 0.02)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert_same_tensors(model.state_dict(), stock.state_dict())


def rounded_twin(stock, model):
    """The stock model in fp32, with the stacks that the state dict of `model` stands for."""
    twin, tensors = copy.deepcopy(stock).float(), model.state_dict()
    for name, parameter in twin.named_parameters():
        if f"{name}.weight_scale" in tensors:
            packed = tw.load_weight(tensors, name)
            weight = reference.dequantize(format=packed.format, **packed.tensors()).float()
            if stock.config.model_type == "gpt_oss":
                weight = (torch.stack(weight.chunk(2, 1), 2).flatten(1, 2) if "gate_up" in name else weight).mT
            assert (weight - parameter).norm() < 0.15 * parameter.norm()
            parameter.data = weight.contiguous()
    return twin


def assert_quantized_experts_match(family, weights, device, dtype=BF16):
    stock = build(family, device, dtype)
    model = tw.accelerate(copy.deepcopy(stock), weights, verbose=False)
    for ours, theirs in zip(experts_of(model), experts_of(rounded_twin(stock, model)), strict=True):
        assert "down_proj.weight_scale" in ours.state_dict()
        x, ids, shares = inputs_of(ours, device, dtype)
        with torch.no_grad():
            found = ours(x, ids, shares)
            assert found.dtype == dtype
            rounds_input = weights == "fp8_dynamic" and device != "cpu"
            assert_close(found, theirs(x.float(), ids, shares.float()), 0.15 if rounds_input else 0.02)
    assert logits(model, device).isfinite().all()


@by_family
def test_each_family_is_quantised(device, family):
    assert_quantized_experts_match(family, "int4", device)


@by_weights
def test_each_format_reaches_experts(device, weights):
    assert_quantized_experts_match("gpt_oss", weights, device, F32)


@by_family
@pytest.mark.parametrize("weights", [None, "nvfp4"])
def test_saving_and_opening_keeps_the_bits(device, family, weights, tmp_path):
    stock = build(family, device)
    model = tw.accelerate(copy.deepcopy(stock), weights, verbose=False, fuse=True)
    model.save_pretrained(tmp_path)
    opened = tw.from_pretrained(tmp_path).to(device)
    assert all(map(is_ours, experts_of(opened)))
    assert_same_tensors(opened.state_dict(), model.state_dict())
    assert torch.equal(logits(opened, device), logits(model, device))
    if weights is None:
        assert_same_tensors(type(stock).from_pretrained(tmp_path).state_dict(), stock.state_dict())
    else:
        with pytest.raises(ValueError, match="quant_method"):
            type(stock).from_pretrained(tmp_path)


@pytest.mark.parametrize("weights", ["w8a8", "fp8_dynamic", "mxfp4", "int4"])
@by_layout
def test_a_dense_checkpoint_is_quantised_as_it_loads(family, weights, tmp_path):
    stock = build(family)
    stock.save_pretrained(tmp_path / "dense")
    model = tw.from_pretrained(tmp_path / "dense", weights=weights)
    assert_same_tensors(model.state_dict(), tw.accelerate(stock, weights, verbose=False, fuse=True).state_dict())
    model.save_pretrained(tmp_path / "quantised")
    for options in ({}, {"weights": weights}):
        opened = tw.from_pretrained(tmp_path / "quantised", **options)
        assert repr(opened) == repr(model)
        assert torch.equal(logits(opened), logits(stock))


@pytest.mark.parametrize("weights", [None, "int4", "fp8"])
@by_layout
def test_state_dicts_copies_and_casts(device, family, weights):
    model = tw.accelerate(build(family, device), weights, verbose=False)
    source, other = experts_of(model)
    operands = inputs_of(source, device, BF16)
    with torch.no_grad():
        expected = source(*operands)
        on_meta = copy.deepcopy(other).to("meta")
        assert {k: v.shape for k, v in on_meta.state_dict().items()} == {
            k: v.shape for k, v in other.state_dict().items()
        }
        emptied = copy.deepcopy(on_meta).to_empty(device=device)
        for target, assign in ((other, False), (emptied, False), (on_meta, True)):
            target.load_state_dict(source.state_dict(), assign=assign)
            assert torch.equal(target(*operands), expected)
        for each in (copy.deepcopy(source), pickle.loads(pickle.dumps(source)), source.float().cpu().to(device, BF16)):
            assert torch.equal(each(*operands), expected)


def test_a_state_dict_of_another_kind_is_refused():
    dense, int4, fp8 = (experts_of(tw.accelerate(build("mixtral"), w, verbose=False))[0] for w in (None, "int4", "fp8"))
    for source, message in ((dense.state_dict(), "holds it dense"), (fp8.state_dict(), "holds fp8"), ({}, "Missing")):
        with pytest.raises(RuntimeError, match=message):
            int4.load_state_dict(source)


@pytest.mark.parametrize("weights", [None, "mxfp4"])
@by_layout
def test_compiling_and_gradients(device, family, weights):
    stock = build(family, device)
    model = tw.accelerate(copy.deepcopy(stock), weights, verbose=False)
    ours, theirs = experts_of(model)[0], experts_of(rounded_twin(stock, model))[0]
    x, ids, shares = inputs_of(ours, device, BF16)
    with torch.no_grad():
        assert torch.equal(
            torch.compile(ours, fullgraph=True, backend="aot_eager")(x, ids, shares), ours(x, ids, shares)
        )
    inputs = x.requires_grad_(), shares.requires_grad_()
    found = torch.autograd.grad(ours(x, ids, shares).sum(), inputs)
    expected = torch.autograd.grad(theirs(x.float(), ids, shares.float()).sum(), inputs)
    for actual, right in zip(found, expected, strict=True):
        assert_close(actual, right, 0.02)


@by_layout
def test_generation_and_a_type_with_no_tuned_route(family):
    stock = build(family, dtype=F32)
    model, prompt = tw.accelerate(copy.deepcopy(stock), verbose=False), torch.tensor([[2, 3, 4]])
    options = {"max_new_tokens": 3, "do_sample": False}
    assert torch.equal(model.generate(prompt, **options), stock.generate(prompt, **options))
    assert_close(logits(model.double()), logits(stock.double()), 1e-6)


@pytest.mark.parametrize("weights", [None, "int4"])
@pytest.mark.parametrize("first", ["accelerate", "offload"])
def test_offloading(weights, first, capsys):
    offload = pytest.importorskip("accelerate").cpu_offload
    stock = build("gpt_oss")
    only_dense_experts = {"skip": ["self_attn"], "weights": weights if first == "accelerate" else None}
    expected = tw.accelerate(copy.deepcopy(stock), **only_dense_experts, verbose=False)
    if first == "accelerate":
        model = offload(copy.deepcopy(expected), "cpu")
    else:
        model = tw.accelerate(offload(stock, "cpu"), weights, skip=["self_attn"])
        assert ("not quantised: offloaded" in capsys.readouterr().err) == (weights is not None)
    assert all(is_ours(each) and each.down_proj.is_meta for each in experts_of(model))
    assert torch.equal(logits(model), logits(expected))


def test_a_parameter_in_the_stock_order_is_not_taken_for_a_rearranged_one():
    model = tw.accelerate(build("gpt_oss"), verbose=False)
    module = experts_of(model)[0]
    module.gate_up_proj.data = module.state_dict()["gate_up_proj"]
    with pytest.raises(RuntimeError, match="order is not known"):
        logits(model)


def with_subclass(**members):
    return lambda module: setattr(module, "__class__", type("Custom", (type(module),), members))


@pytest.mark.parametrize(
    ("family", "change", "reason"),
    [
        ("gpt_oss", lambda module: setattr(module, "limit", 1.0), "activation or layout is not known"),
        ("mixtral", lambda module: setattr(module, "act_fn", torch.nn.Mish()), "activation or layout is not known"),
        ("mixtral", with_subclass(_apply_gate=lambda self, x: x.chunk(2, -1)[0]), "activation or layout is not known"),
        ("mixtral", with_subclass(forward=lambda self, x, *_: x), "a forward of their own"),
        ("mixtral", lambda module: setattr(module, "forward", lambda x, *_: x), "wrapped by another library"),
        ("mixtral", lambda module: module.register_buffer("scale", torch.ones(1)), "other tensors"),
    ],
)
def test_a_module_that_is_not_understood_is_left_and_reported(family, change, reason, capsys):
    model = build(family)
    changed, other = experts_of(model)
    change(changed)
    kind, before = type(changed), copy.deepcopy(changed.state_dict())
    tw.accelerate(model, "fp8")
    report = capsys.readouterr().err
    assert any(reason in line and "1 left" in line and "layers.0" in line for line in report.splitlines()), report
    assert "1 replaced (fp8 experts)" in report
    assert type(changed) is kind
    assert is_ours(other)
    assert_same_tensors(changed.state_dict(), before)


def test_skip_and_a_stack_whose_k_cuts_a_group(capsys):
    stock = build("qwen3_moe", moe_intermediate_size=48)
    model = tw.accelerate(copy.deepcopy(stock), "mxfp4", skip=["layers.1.mlp"])
    assert "1 replaced (mxfp4 experts; down_proj not quantised: K is 48" in capsys.readouterr().err
    ours, skipped = experts_of(model)
    assert not is_ours(skipped)
    x, ids, shares = inputs_of(ours, "cpu", BF16)
    with torch.no_grad():
        expected = experts_of(rounded_twin(stock, model))[0](x.float(), ids, shares.float())
        assert_close(ours(x, ids, shares), expected, 0.02)


def test_a_router_that_is_a_linear_layer_stays_dense(capsys):
    model = tw.accelerate(build("afmoe", num_experts=4, moe_intermediate_size=32, num_dense_layers=0), "int8")
    assert "2 replaced but not quantised (a router)" in capsys.readouterr().err
    assert [tensor.dtype for name, tensor in model.state_dict().items() if "router" in name] == [BF16] * 2
