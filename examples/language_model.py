"""Quantises a language model in each weight format, and prints its perplexity and a sample."""

import argparse
import copy
import pathlib

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tilewright as tw

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="openai-community/gpt2")
parser.add_argument("--text", type=pathlib.Path, default=pathlib.Path(__file__).parent.parent / "LICENSE")
parser.add_argument("--tokens", type=int, default=1024, help="how much of the text to score")
parser.add_argument("--weights", nargs="+", default=["fp8", "fp8_dynamic", "int8", "w8a8", "int4", "nvfp4", "mxfp4"])
parser.add_argument("--sample", type=int, default=8, help="how many tokens to generate")
parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.model)
stock = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(args.device)
text = " ".join(args.text.read_text(encoding="utf-8").split())
tokens = tokenizer(text, return_tensors="pt", truncation=True, max_length=args.tokens).input_ids.to(args.device)
prompt = tokenizer("The capital of France is", return_tensors="pt").to(args.device)


def rounded(layer: torch.nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
    """Only Hopper rounds the inputs of fp8_dynamic, and only where that is faster. This shows what it costs at most."""
    (x,) = inputs
    codes, scale = tw.quantize_rows(x.flatten(0, -2).bfloat16(), torch.float8_e4m3fn)
    return (codes.float() * scale.view(-1, 1)).view_as(x)


with torch.inference_mode():
    for weights in ["stock", *args.weights]:
        model = stock if weights == "stock" else tw.accelerate(copy.deepcopy(stock), weights, verbose=False)
        for layer in model.modules():
            if weights == "fp8_dynamic" and getattr(getattr(layer, "weight", None), "format", None) is not None:
                layer.register_forward_pre_hook(rounded)
        perplexity = torch.nn.functional.cross_entropy(model(tokens).logits[0, :-1], tokens[0, 1:]).exp()
        sample = model.generate(**prompt, max_new_tokens=args.sample, pad_token_id=tokenizer.eos_token_id)[0]
        print(f"{weights:11} {perplexity:7.2f}  {tokenizer.decode(sample)!r}", flush=True)
