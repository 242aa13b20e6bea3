"""Opens a language model, quantised or dense, answers a prompt, and prints how many tokens it makes a second."""

import argparse
import time

import torch
from transformers import AutoTokenizer

import tilewright as tw

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder or a hub name")
parser.add_argument("--weights", help="quantise a dense checkpoint as it loads: fp8, int8, int4, nvfp4, ...")
parser.add_argument("--prompt", default="What is the capital of France, and what is it known for?")
parser.add_argument("--tokens", type=int, default=64, help="the most tokens to generate")
parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
args = parser.parse_args()

model = tw.from_pretrained(args.model, weights=args.weights, device_map=args.device)

tokenizer = AutoTokenizer.from_pretrained(args.model)
if tokenizer.chat_template:
    chat = [{"role": "user", "content": args.prompt}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(model.device)
else:
    prompt = tokenizer(args.prompt, return_tensors="pt").to(model.device)

model.generate(**prompt, max_new_tokens=2)  # The first call loads kernels and plans each shape.
start = time.perf_counter()
tokens = model.generate(**prompt, max_new_tokens=args.tokens, do_sample=False)[0, prompt.input_ids.shape[1] :].tolist()
seconds = time.perf_counter() - start
print(tokenizer.decode(tokens, skip_special_tokens=True))
print(f"{len(tokens) / seconds:.1f} tokens a second on {model.device}, over {len(tokens)} tokens and their prompt")
