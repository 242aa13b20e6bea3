"""Times whole models with random weights, before and after `accelerate(fuse=True)`. It needs no network.

A "step" is replayed from a CUDA graph on both sides, if there is a GPU: one token at batch 1, or 64 images.
"generate" is one token of transformers' plain `generate`, with no graph and no compiler.
"""

import argparse
import copy
import statistics
import time

import torch
import transformers

import tilewright as tw

CONTEXT = 128
HEADS = {"num_attention_heads": 32, "head_dim": 128}
# These are the shapes of Llama-3-8B, and of Qwen3-30B-A3B with a quarter of its layers and of its vocabulary.
LANGUAGE_MODELS = {
    "llama": HEADS
    | {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}
    | {"num_hidden_layers": 32, "vocab_size": 128256},
    "qwen3_moe": HEADS
    | {"hidden_size": 2048, "moe_intermediate_size": 768, "num_key_value_heads": 4, "norm_topk_prob": True}
    | {"num_experts": 128, "num_experts_per_tok": 8, "num_hidden_layers": 12, "vocab_size": 37984},
}
TINY = {"hidden_size": 128, "intermediate_size": 256, "moe_intermediate_size": 64, "head_dim": 16}
TINY |= {"num_experts": 8, "num_hidden_layers": 2, "vocab_size": 512}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--models", nargs="+", choices=[*LANGUAGE_MODELS, "resnet"], default=[*LANGUAGE_MODELS, "resnet"])
parser.add_argument("--weights", nargs="+", default=["bf16", "fp8", "int4"], help="of the language models")
parser.add_argument("--tokens", type=int, default=32, help="how many each call of generate makes")
parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
parser.add_argument("--compile", action="store_true", help="put each step through torch.compile, on both sides")
parser.add_argument("--tiny", action="store_true", help="shrink the models, to try the script")
args = parser.parse_args()


class Context:
    """A key-value cache that stays at one length, so that every replay does the same work."""

    def __init__(self, config):
        shape = (1, config.num_key_value_heads, CONTEXT, config.head_dim)
        self.layers = [[torch.randn(shape).bfloat16() for _ in "kv"] for _ in range(config.num_hidden_layers)]

    def update(self, key, value, layer, *_, **__):
        keys, values = self.layers[layer]
        keys[:, :, -1:], values[:, :, -1:] = key, value
        return keys, values


def language_model(kind):
    sizes = {name: TINY.get(name, size) if args.tiny else size for name, size in LANGUAGE_MODELS[kind].items()}
    config = transformers.AutoConfig.for_model(kind, eos_token_id=None, **sizes)
    token, position, context = torch.tensor([[7]]), torch.tensor([[CONTEXT - 1]]), Context(config)

    def step(model):
        hidden = model.model.embed_tokens(token)
        rotation = model.model.rotary_emb(hidden, position)
        for layer in model.model.layers:
            hidden = layer(hidden, position_embeddings=rotation, past_key_values=context)
        return model.lm_head(model.model.norm(hidden))

    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16), step


def resnet():
    config = transformers.ResNetConfig(num_labels=1000, **({"depths": [1, 1, 1, 1]} if args.tiny else {}))
    layout = {"dtype": torch.bfloat16, "memory_format": torch.channels_last}
    images = torch.randn((1, 3, 32, 32) if args.tiny else (64, 3, 224, 224)).to(**layout)
    return transformers.ResNetForImageClassification(config).to(**layout), lambda model: model(images).logits


def time_step(step, model):
    """The median time in milliseconds, and the result."""
    if args.compile:
        torch.compiler.reset()
        step = torch.compile(step)
    result = step(model).float()
    if not result.is_cuda:
        start = time.perf_counter()
        step(model)
        return (time.perf_counter() - start) * 1e3, result
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step(model)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(51)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])), result


def time_generate(model):
    """The median milliseconds for a token. The first call, which meets each length of the cache, is not counted."""
    prompt, times = torch.arange(8, device=model.device)[None], []
    for _ in range(4):
        start = time.perf_counter()
        made = len(model.generate(prompt, max_new_tokens=args.tokens, do_sample=False)[0, prompt.shape[1] :].tolist())
        times.append((time.perf_counter() - start) * 1e3 / made)
    return statistics.median(times[1:])


@torch.no_grad()
def compare(name):
    is_language = name in LANGUAGE_MODELS
    with torch.device(args.device):
        stock, step = language_model(name) if is_language else resnet()
    model = stock.eval()
    for weights in ["stock", *(args.weights if is_language else ["bf16"])]:
        if weights != "stock":
            model = copy.deepcopy(stock)
            tw.accelerate(model, None if weights == "bf16" else weights, verbose=False, fuse=True)
        taken, result = time_step(step, model)
        token = time_generate(model) if is_language else None
        if weights == "stock":
            stock_taken, expected, stock_token = taken, result, token
        line = f"{name:9} {weights:5}  step {taken:8.3f} ms, speed-up {stock_taken / taken:.2f}"
        if is_language:
            line += f"  generate {1e3 / token:6.1f} tokens a second, speed-up {stock_token / token:.2f}"
        print(f"{line}  relative difference {(result - expected).norm() / expected.norm():.3f}", flush=True)


torch.manual_seed(0)
torch.backends.cudnn.benchmark = True
for name in args.models:
    compare(name)
