"""Has a producer's own package quantise a tiny model, and saves the checkpoint with the producer's reading of it.

Run `python make.py NAME...` where that producer is installed. README.md gives the versions.
"""

import functools
import pathlib
import shutil
import sys
import tempfile
from unittest import mock

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

HERE = pathlib.Path(__file__).parent
CONFIGS = ("config.json", "quantize_config.json", "hf_quant_config.json")
VOCABULARY = 32
SIZES = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
FAMILIES = {
    "llama": {"intermediate_size": 96},
    "qwen3_moe": {"moe_intermediate_size": 64, "num_experts": 2, "num_experts_per_tok": 2},
}


def save_dense(family, dtype, folder):
    config = transformers.AutoConfig.for_model(
        family, vocab_size=VOCABULARY, initializer_range=0.1, bos_token_id=0, eos_token_id=1, **SIZES | FAMILIES[family]
    )
    transformers.AutoModelForCausalLM.from_config(config).to(dtype).save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(VOCABULARY)}, unk_token="0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="1", pad_token="0")
    tokenizer.save_pretrained(folder)
    return tokenizer


def samples():
    return torch.randint(2, VOCABULARY, (8, 64))


def examples():
    return [{"input_ids": row.tolist(), "attention_mask": [1] * len(row)} for row in samples()]


def autoawq(dense, tokenizer, folder):
    from awq import AutoAWQForCausalLM
    from awq.utils.packing_utils import dequantize_gemm

    model = AutoAWQForCausalLM.from_pretrained(dense, device_map="cpu")
    settings = {"q_group_size": 32, "w_bit": 4, "zero_point": True, "version": "GEMM"}
    model.modules_to_not_convert = ["mlp.gate"]
    model.quantize(tokenizer, settings, calib_data=samples().tolist(), max_calib_seq_len=64, apply_clip=False)
    model.save_quantized(str(folder))
    packed = {name: layer for name, layer in model.model.named_modules() if hasattr(layer, "qweight")}
    return {name: dequantize_gemm(each.qweight, each.qzeros, each.scales, 4, 32).T for name, each in packed.items()}


def autogptq(dense, tokenizer, folder, **settings):
    from auto_gptq import BaseQuantizeConfig
    from auto_gptq.modeling import LlamaGPTQForCausalLM, _base

    stock = transformers.AutoModelForCausalLM.from_pretrained(dense, torch_dtype=torch.float16)
    stock.seqlen = 64
    model = LlamaGPTQForCausalLM(stock, False, BaseQuantizeConfig(**settings))
    # It asks for a GPU, but needs none.
    with mock.patch.object(_base, "CUDA_0", torch.device("cpu")), mock.patch("torch.cuda.synchronize"):
        model.quantize(examples())
    model.save_quantized(str(folder))
    packed = {name: layer for name, layer in model.model.named_modules() if hasattr(layer, "qweight")}
    return {name: each(torch.eye(each.infeatures).half()).T for name, each in packed.items()}


def gptqmodel(dense, tokenizer, folder, **settings):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    config = QuantizeConfig(device="cpu", offload_to_disk=False, act_group_aware=False, **settings)
    with mock.patch("os.cpu_count", return_value=4):  # It cannot make its pool of threads on two cores.
        model = GPTQModel.load(dense, config)
    model.quantize(examples(), backend=BACKEND.TORCH)
    model.save(str(folder))
    opened = GPTQModel.load(str(folder), device="cpu", backend=BACKEND.TORCH, dtype=torch.float16).model
    return {name: each.dequantize_weight().T for name, each in opened.named_modules() if hasattr(each, "qweight")}


def llmcompressor(dense, tokenizer, folder):
    import llmcompressor
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationScheme
    from llmcompressor.modifiers.quantization import QuantizationModifier

    weights = {"num_bits": 4, "symmetric": False, "strategy": "group", "group_size": 32}
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    recipe = QuantizationModifier(config_groups={"group_0": scheme}, ignore=["lm_head", "re:.*mlp.gate$"])
    llmcompressor.oneshot(model=dense, recipe=recipe, output_dir=str(folder))
    return {
        name: PackedQuantizationCompressor.decompress(tensors, scheme)["weight"]
        for name, tensors in saved_layers(folder, "weight_packed").items()
    }


def saved_layers(folder, marker):
    tensors = load_file(folder / "model.safetensors")
    names = [key.removesuffix(f".{marker}") for key in tensors if key.endswith(f".{marker}")]
    return {
        name: {key.removeprefix(f"{name}."): value for key, value in tensors.items() if key.startswith(f"{name}.")}
        for name in names
    }


def modelopt(dense, tokenizer, folder, recipe):
    import modelopt.torch.quantization as quantization
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.export.quant_utils import from_quantized_weight
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    model = transformers.AutoModelForCausalLM.from_pretrained(dense)
    quantization.quantize(model, getattr(quantization, recipe), lambda model: model(samples()))
    export_hf_checkpoint(model, export_dir=folder)

    def dequantized(weight, weight_scale, weight_scale_2=None, **_):
        if weight_scale_2 is None:
            return from_quantized_weight(weight, weight_scale, "fp8", torch.bfloat16)
        packed = NVFP4QTensor((len(weight), 2 * weight.shape[1]), torch.bfloat16, weight)
        return packed.dequantize(scale=weight_scale, double_scale=weight_scale_2, block_sizes={-1: 16})

    return {name: dequantized(**tensors) for name, tensors in saved_layers(folder, "weight_scale").items()}


F16, BF16, bind = torch.float16, torch.bfloat16, functools.partial
OVERRIDES = {r"-:.*\.o_proj": {}, r"+:.*\.q_proj": {"bits": 8, "group_size": -1, "sym": True}}
CHECKPOINTS = {
    "autoawq": ("qwen3_moe", F16, autoawq),
    "autogptq": ("llama", F16, bind(autogptq, bits=4, group_size=64, desc_act=True)),
    "gptqmodel-v1": ("qwen3_moe", F16, bind(gptqmodel, group_size=32, sym=False, desc_act=True)),
    "gptqmodel-v2": ("llama", F16, bind(gptqmodel, group_size=32, sym=False, format="gptq_v2", dynamic=OVERRIDES)),
    "llmcompressor": ("qwen3_moe", BF16, llmcompressor),
    "modelopt-fp8": ("qwen3_moe", BF16, bind(modelopt, recipe="FP8_DEFAULT_CFG")),
    "modelopt-nvfp4": ("qwen3_moe", BF16, bind(modelopt, recipe="NVFP4_DEFAULT_CFG")),
}

if __name__ == "__main__":
    for name in sys.argv[1:]:
        torch.manual_seed(0)
        (family, dtype, produce), folder = CHECKPOINTS[name], HERE / name
        shutil.rmtree(folder, ignore_errors=True)
        with tempfile.TemporaryDirectory() as dense, torch.no_grad():
            weights = produce(dense, save_dense(family, dtype, dense), folder)
        for path in folder.iterdir():
            if path.suffix != ".safetensors" and path.name not in CONFIGS:
                path.unlink()
        expected = {f"{layer}.weight": weight.to(dtype).contiguous() for layer, weight in weights.items()}
        save_file(expected, HERE / f"{name}.safetensors")
