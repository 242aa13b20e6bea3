"""Quantises a pretrained language model, trains a LoRA over it and saves both. Another run opens them and generates.

python quantize_and_adapt.py save FOLDER [--model HuggingFaceTB/SmolLM2-135M-Instruct]
python quantize_and_adapt.py generate FOLDER
"""

import argparse
import pathlib

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tilewright as tw

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("action", choices=["save", "generate"])
parser.add_argument("folder", type=pathlib.Path)
parser.add_argument("--model", default="openai-community/gpt2")
parser.add_argument("--weights", default="fp8")
parser.add_argument("--steps", type=int, default=20, help="how long to train the LoRA")
parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
args = parser.parse_args()

# The LoRA learns to finish the first answer. The second shows that the model still knows what it knew.
LESSON, REST = ("What is Tilewright?", "Tilewright is"), " a library of kernels."
UNSEEN = ("Count to ten.", "One, two, three,")


def prompt(tokenizer, question, opening):
    if tokenizer.chat_template:
        messages = [{"role": "system", "content": "Answer briefly."}, {"role": "user", "content": question}]
        opening = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True) + opening
    return tokenizer(opening, return_tensors="pt").input_ids.to(args.device)


def generate(model, tokenizer):
    for question, opening in (LESSON, UNSEEN):
        tokens = prompt(tokenizer, question, opening)
        options = {"max_new_tokens": 5, "do_sample": False, "pad_token_id": tokenizer.eos_token_id}
        answer = model.generate(tokens, attention_mask=torch.ones_like(tokens), **options)[0, tokens.shape[1] :]
        print(repr(opening + tokenizer.decode(answer, skip_special_tokens=True)))


def teach(model, tokenizer):
    answer = tokenizer(REST, return_tensors="pt").input_ids.to(args.device)
    tokens = torch.cat((prompt(tokenizer, *LESSON), answer[:, :-1]), dim=1)
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], lr=2e-3)
    for _ in range(args.steps):
        logits = model(input_ids=tokens, logits_to_keep=answer.shape[1]).logits
        torch.nn.functional.cross_entropy(logits[0], answer[0]).backward()
        optimizer.step()
        optimizer.zero_grad()


if args.action == "save":
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(args.device)
    model = tw.accelerate(model, weights=args.weights)
    model.save_pretrained(args.folder / "model")
    tokenizer.save_pretrained(args.folder / "model")

    torch.manual_seed(0)
    # The last layer's MLP is enough for one fact, and keeps the backward pass short.
    targets = rf".*\.{model.config.num_hidden_layers - 1}\.mlp\.(c_proj|down_proj)"
    lora = peft.LoraConfig(target_modules=targets, lora_alpha=32, fan_in_fan_out=model.config.model_type == "gpt2")
    model = peft.get_peft_model(model, lora).eval()
    teach(model, tokenizer)
    model.save_pretrained(args.folder / "adapter")
else:
    tokenizer = AutoTokenizer.from_pretrained(args.folder / "model")
    model = tw.from_pretrained(args.folder / "model").to(args.device)
    model = peft.PeftModel.from_pretrained(model, args.folder / "adapter")
generate(model, tokenizer)
