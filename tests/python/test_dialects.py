"""`load_weight(config=)`: each dialect's words, settings and refusals."""

import numpy as np
import pytest
import torch
from helpers import F16, FP8, assert_matches
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw

# With zero point 8 and scale 0.5, the codes 1, 2, 3, 4, 9, 10, 12 and 15 are these weights.
WEIGHTS = torch.tensor([-3.5, -3, -2.5, -2, 0.5, 1, 2, 3.5], dtype=torch.float64)
E2M1 = torch.tensor([0.5, 6, -1, 1.5, 2, -3, 4, -6], dtype=torch.float64)
E2M1_BYTES = torch.tensor([0x71, 0x3A, 0xD4, 0xF6], dtype=torch.uint8)

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "gemm"}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
GPTQ_V2 = GPTQ | {"checkpoint_format": "gptq_v2"}


def compressed(format="pack-quantized", **weights):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32} | weights
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


def words(word, *shape):
    return torch.full(shape, word, dtype=torch.int64).to(torch.int32)


def halves(*shape):
    return torch.full(shape, 0.5, dtype=F16)


def awq(zeros=0x88888888):
    return {"qweight": words(0xFA42C931, 32, 1), "qzeros": words(zeros, 1, 1), "scales": halves(1, 8)}


def gptq(zeros=0x77777777):
    return {"qweight": words(0xFCA94321, 4, 8), "qzeros": words(zeros, 1, 1), "scales": halves(1, 8)}


def packed(word=0xFCA94321, width=4, **others):
    shape = torch.tensor([8, 32])
    return {"weight_packed": words(word, 8, width), "weight_scale": halves(8, 1), "weight_shape": shape} | others


def load(tensors, config, device="cpu"):
    return tw.load_weight({f"layer.{name}": each.to(device) for name, each in tensors.items()}, "layer", config=config)


ALONG_K, ALONG_N = WEIGHTS.repeat(8, 4), WEIGHTS[:, None].repeat(1, 32)
WORDS = {
    "awq": (awq(), AWQ, ALONG_N),
    "awq zeros": (awq(0xFA42C931), AWQ, 0 * ALONG_N),
    "gptq v1": (gptq(), GPTQ | {"sym": True}, ALONG_K),
    "gptq v1 zeros": (gptq(0xEB983210), GPTQ, ALONG_K - ALONG_N),
    "gptq v1 borrows": (gptq(0x777773F2), GPTQ, ALONG_K + torch.tensor([5, 8, 3, 0, 0, 0, 0, 0])[:, None] / 2),
    "gptq v2": (gptq(0x88888888), GPTQ_V2, ALONG_K),
    "gptq v2 zeros": (gptq(0xFCA94321), GPTQ | {"format": "GPTQ_V2"}, ALONG_K - ALONG_N),
    "gptq int8": (
        {"qweight": words(0x7C7B7A79, 8, 8), "qzeros": words(0x7F7F7F7F, 1, 2), "scales": halves(1, 8)},
        GPTQ | {"bits": 8, "group_size": -1},
        WEIGHTS[:4].repeat(8, 8),
    ),
    "compressed": (packed(), compressed(), ALONG_K),
    "compressed zeros": (packed(weight_zero_point=words(0xFCA94321, 1, 1)), compressed(), ALONG_K - ALONG_N),
    "compressed old zeros": (
        packed(weight_zero_point=(2 * WEIGHTS[:, None]).to(torch.int8), weight_g_idx=words(-1, 32)),
        compressed(symmetric=False),
        ALONG_K - ALONG_N,
    ),
    "compressed int8": (packed(0x7C7B7A79, 8), compressed(num_bits=8, strategy="channel"), WEIGHTS[:4].repeat(8, 8)),
    "modelopt int4": (
        {"weight": torch.tensor([0xA9, 0xCB, 0x21, 0x74]).byte()[:, None].repeat(1, 32), "weight_scale": halves(8, 1)},
        {"quantization": {"quant_algo": "W4A16_AWQ", "group_size": 32}},
        ALONG_N,
    ),
    "modelopt mxfp4": (
        {"weight": E2M1_BYTES.repeat(8, 4), "weight_scale": torch.full((8, 1), 128).byte()},
        {"quant_algo": "mxfp4"},
        2 * E2M1.repeat(8, 4),
    ),
    "deepseek fp4": (
        {"weight": E2M1_BYTES.repeat(8, 4).view(torch.int8), "scale": halves(8, 1).to(torch.float8_e8m0fnu)},
        {"quant_method": "fp8", "expert_dtype": "fp4", "scale_fmt": "ue8m0"},
        E2M1.repeat(8, 4) / 2,
    ),
}


@pytest.mark.parametrize("case", WORDS)
def test_words_that_the_producers_pack(device, case):
    tensors, config, expected = WORDS[case]
    assert_matches(load(tensors, config, device).dequantize(), expected.to(device))


@pytest.mark.parametrize("case", [case for case in WORDS if "deepseek" not in case])
def test_numpy_arrays_give_the_same_weights(case):
    tensors, config, expected = WORDS[case]
    weight = tw.load_weight({name: each.numpy() for name, each in tensors.items()}, "", config=config)
    np.testing.assert_array_equal(weight.dequantize(), expected.numpy())


def test_gpt_oss_stacks_come_with_the_gate_first(device):
    exponents = torch.arange(120, 128).byte().view(2, 4, 1)
    tensors = {"_blocks": E2M1_BYTES.repeat(2, 4, 1, 4), "_scales": exponents, "_bias": torch.ones(2, 4)}
    tensors = {
        stack + name: each.to(device) for stack in ("gate_up_proj", "down_proj") for name, each in tensors.items()
    }
    expected = (E2M1.repeat(4) * torch.exp2(exponents.double() - 127)).to(device)
    for stack, rows in (("gate_up_proj", [0, 2, 1, 3]), ("down_proj", [0, 1, 2, 3])):
        assert_matches(tw.load_weight(tensors, stack, config={"quant_method": "mxfp4"}).dequantize(), expected[:, rows])


def in_words(codes, order=range(8)):
    """Packs the last axis by the layouts' own definition: nibble i holds member `order[i]` of each eight."""
    eights = codes.unflatten(-1, (-1, 8))
    return sum(eights[..., member] << 4 * nibble for nibble, member in enumerate(order)).to(torch.int32)


@settings(max_examples=25)
@given(
    st.sampled_from(["awq", "gptq", "compressed"]),
    st.integers(1, 10),
    st.sampled_from([32, 64, 128, -1]),
    st.booleans(),
)
def test_any_groups_in_any_order(device, dialect, width, size, is_shuffled):
    n, k = 16, 32 * width
    index = torch.arange(k) // (k if size == -1 else size)
    index = index[torch.randperm(k)] if is_shuffled and dialect != "awq" else index
    groups = int(index.max()) + 1
    codes, zeros, scale = torch.randint(16, (n, k)), torch.randint(16, (n, groups)), torch.rand(n, groups).half()
    if dialect == "awq":
        order, config = (0, 2, 4, 6, 1, 3, 5, 7), AWQ | {"group_size": size}
        tensors = {"qweight": in_words(codes.T, order), "qzeros": in_words(zeros.T, order), "scales": scale.T}
    elif dialect == "gptq":
        config = GPTQ_V2 | {"group_size": size}
        tensors = {"qweight": in_words(codes).T, "qzeros": in_words(zeros.T), "scales": scale.T, "g_idx": index.int()}
    else:
        config = compressed(group_size=size, symmetric=False, actorder="group")
        tensors = {"weight_packed": in_words(codes), "weight_zero_point": in_words(zeros.T).T, "weight_scale": scale}
        tensors |= {"weight_g_idx": index.int(), "weight_shape": torch.tensor([n, k])}
    weight = load({name: each.contiguous() for name, each in tensors.items()}, config, device)
    assert_matches(weight.dequantize(), ((codes - zeros[:, index]) * scale.double()[:, index]).to(device))
    assert ("group_index" in weight.tensors()) == bool((index.diff() < 0).any())


def test_activation_order_reaches_the_product(device):
    index = torch.tensor([1, 0, 1, 0, 0, 1, 0, 1]).repeat_interleave(32).int()
    scales = torch.tensor([[1], [10]]).half().repeat(1, 8)
    tensors = {"qweight": words(0x99999999, 32, 8), "qzeros": words(0x77777777, 2, 1), "scales": scales, "g_idx": index}
    x = torch.arange(1, 9, device=device).repeat_interleave(32).half()[None]
    y = tw.linear(x, load(tensors, GPTQ | {"group_size": 128, "desc_act": True}, device))
    assert y.tolist() == [[32 * 198] * 8]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (AWQ | {"bits": 3}, "bits 3"),
        (AWQ | {"version": "GEMV"}, "version 'gemv'"),
        (AWQ | {"format": "marlin"}, "format 'marlin'"),
        (AWQ | {"backend": "llm-awq"}, "llm-awq"),
        (AWQ | {"group_size": 16}, "group_size 16"),
        (AWQ | {"group_size": "128"}, "group_size '128'"),
        (GPTQ | {"bits": 2}, "bits 2"),
        (GPTQ | {"bits": 8}, "bits 8 with group_size 32"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format"),
        (GPTQ | {"rotation": "hadamard"}, "rotation"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype 'int16'"),
        (GPTQ | {"dynamic": {"+:.*": {"bits": 3}}}, "bits 3"),
        (GPTQ | {"dynamic": {"(": {}}}, "no regex"),
        (GPTQ | {"dynamic": ["q_proj"]}, "dynamic is a list"),
        (compressed(num_bits=6), "num_bits 6"),
        (compressed(num_bits=8), "8-bit weights with strategy 'group'"),
        (compressed(num_bits=8, strategy="channel", symmetric=False), "asymmetric 8-bit"),
        (compressed("marlin-24"), "format 'marlin-24'"),
        (compressed("dense"), "format 'dense'"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        ({"quant_method": "fp8", "weight_block_size": [1, 32]}, "blocks of 1 x 32"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt 'e5m2'"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_SVD"}, "quant_algo 'NVFP4_SVD'"),
        ({"quant_algo": "NVFP4", "group_size": 32}, "group_size 32"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "MXFP8"}}}, "'MXFP8'"),
        ({"bits": 4}, "quant_method None"),
    ],
)
def test_configs_are_refused_by_name_before_any_tensor_is_looked_at(config, message):
    with pytest.raises(ValueError, match=message):
        tw.load_weight({}, "layer", config=config)


@pytest.mark.parametrize(
    ("tensors", "config", "message"),
    [
        (awq(), None, "need config"),
        (awq(), GPTQ, "layer.qweight has N = 1"),
        (gptq(), AWQ, r"layer.scales has shape \(1, 8\)"),
        (awq() | {"g_idx": words(0, 32)}, AWQ, "layer.g_idx"),
        (gptq(0xFFFFFFF2), GPTQ, "layer.qzeros has lost zero points"),
        (gptq(0x88888888), GPTQ | {"sym": True}, "checkpoint_format is wrong"),
        (gptq() | {"g_idx": words(0, 31)}, GPTQ, "layer.g_idx has shape"),
        (gptq() | {"g_idx": words(1, 32)}, GPTQ, "group_index"),
        (packed(), compressed(symmetric=False), "layer.weight_zero_point is missing"),
        (packed(), compressed(actorder=True), "layer.weight_g_idx is missing"),
        (packed(width=3), compressed(), "no group of config"),
        (packed(weight_shape=torch.ones(3)), compressed(), "needs layer.weight_shape"),
        ({"weight": halves(8, 32).to(FP8), "weight_scale": halves()}, {"quant_algo": "NVFP4"}, "stored as fp8"),
        (WORDS["modelopt int4"][0] | {"pre_quant_scale": halves(32)}, {"quant_algo": "W4A16_AWQ"}, "pre_quant_scale"),
    ],
)
def test_tensors_that_would_be_misread_are_refused(tensors, config, message):
    with pytest.raises(ValueError, match=message):
        load(tensors, config)
