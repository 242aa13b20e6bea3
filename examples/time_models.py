"""Times whole models with random weights, before and after `accelerate`. On a GPU both sides replay a CUDA graph.

The models are one decode step of eight Llama-3-8B layers and their head at batch 1, and ResNet-50 at batch 64.
"""

import argparse
import copy
import statistics
import time

import torch
import transformers

import tilewright as tw

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="cuda")
parser.add_argument("--compile", action="store_true", help="let torch.compile fuse the other layers, on both sides")
parser.add_argument("--tiny", action="store_true", help="shrink the models, to try the script")
args = parser.parse_args()
CONTEXT = 128


class Context:
    """A key-value cache that stays at one length, so that every replay does the same work."""

    def __init__(self, config):
        shape = (1, config.num_key_value_heads, CONTEXT, config.head_dim)
        self.layers = [[torch.randn(shape).bfloat16() for _ in "kv"] for _ in range(config.num_hidden_layers)]

    def update(self, key, value, layer, *_):
        keys, values = self.layers[layer]
        keys[:, :, -1:], values[:, :, -1:] = key, value
        return keys, values


def llama():
    sizes = (256, 512, 2, 1000) if args.tiny else (4096, 14336, 8, 128256)
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "vocab_size")
    config = transformers.LlamaConfig(**dict(zip(names, sizes, strict=True)), num_key_value_heads=8)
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


def measure(step, model):
    """The median time in milliseconds, and the result."""
    torch.compiler.reset()
    step = torch.compile(step) if args.compile else step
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


torch.manual_seed(0)
torch.backends.cudnn.benchmark = True
for build, formats in ((llama, [None, "fp8", "nvfp4"]), (resnet, [None])):
    with torch.device(args.device):
        stock, step = build()
    with torch.no_grad():
        baseline, expected = measure(step, stock.eval())
        print(f"{build.__name__:7} stock {baseline:8.3f} ms  speed-up 1.00  relative difference 0.000", flush=True)
        for weights in formats:
            taken, result = measure(
                step, tw.accelerate(copy.deepcopy(stock), weights, verbose=False, quantize_head=True)
            )
            difference = (result - expected).norm() / expected.norm()
            figures = f"speed-up {baseline / taken:.2f}  relative difference {difference:.3f}"
            print(f"{build.__name__:7} {weights or 'bf16':5} {taken:8.3f} ms  {figures}", flush=True)
