import os
import pathlib
import re
import runpy
import subprocess
import sys

import pytest
import torch
from checkpoint_folders import compress, config_of, write

import tilewright as tw

ROOT = pathlib.Path(__file__).parents[2]


def run(*arguments):
    finished = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert finished.returncode == 0, finished.stderr[-3000:]
    return finished.stdout.splitlines()


def run_here(script, *arguments, capsys, monkeypatch):
    """Spares the time that a new process takes to import the libraries."""
    monkeypatch.setattr(sys, "argv", [script, *arguments])
    runpy.run_path(str(ROOT / script), run_name="__main__")
    return capsys.readouterr().out.splitlines()


def require_model(name):
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download(name, "config.json")
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")


@pytest.mark.parametrize("page", ["README.md", "docs/api.md", "docs/experts.md", "docs/formats.md", "docs/models.md"])
def test_the_code_in_the_docs_runs(page, tmp_path, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    assert blocks
    if "models" in page:
        pytest.importorskip("peft")
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks), {})


def test_two_ranks_give_the_unsharded_result(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if os.uname().sysname == "Darwin" else "lo")
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    output = "".join(run(*launcher, "examples/sharded_mlp.py"))
    assert output.count("has the unsharded result") == 2


def test_whole_models_are_timed(device, capsys, monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)  # This undoes the script's own setting afterwards.
    arguments = "--tiny", "--tokens=2", f"--device={device}"
    lines = run_here("examples/time_models.py", *arguments, capsys=capsys, monkeypatch=monkeypatch)
    assert [line.split()[1] for line in lines] == [*["stock", "bf16", "fp8", "int4"] * 2, "stock", "bf16"]
    assert sum("tokens a second" in line for line in lines) == 8
    assert all(float(line.split()[-1]) < 0.3 for line in lines)


def test_decoders_are_timed(device, capsys, monkeypatch):
    pytest.importorskip("diffusers")
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    arguments = f"--device={device} --tiny --dtype=float32 --sizes 16 32 --frames 5 --video-size 16 24".split()
    lines = run_here("examples/time_decoders.py", *arguments, capsys=capsys, monkeypatch=monkeypatch)
    assert [line[20:].split()[0] for line in lines] == ["pixels", "16x16", "16x16", "32x32", "5x16x24"]
    assert all(float(line.split()[-1]) < 1e-3 for line in lines[1:])


def test_an_image_is_decoded_and_its_time_drawn(device, tmp_path, capsys, monkeypatch):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    pytest.importorskip("diffusers").AutoencoderKL(block_out_channels=(32, 32), **blocks).save_pretrained(tmp_path)
    plot = tmp_path / "time.png"
    arguments = f"--model={tmp_path}", "--size=32", f"--device={device}", f"--plot={plot}"
    for image in ((), (str(plot),)):
        lines = run_here("examples/decode_image.py", *image, *arguments, capsys=capsys, monkeypatch=monkeypatch)
        assert [line.split()[0] for line in lines] == ["PyTorch", "Tilewright", "relative"]
        assert float(lines[-1].split()[-1]) < (1e-4 if device == "cpu" else 0.05)
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_experts_are_timed(device, capsys, monkeypatch):
    arguments = f"--device={device} --weights=int4 --tokens 64 128 --layer 8 2 64 32".split()
    lines = run_here("examples/time_experts.py", *arguments, capsys=capsys, monkeypatch=monkeypatch)
    assert [line.split()[0] for line in lines] == ["tokens", "64", "128"]
    assert all(float(line.split()[-1]) >= 2 * 32 for line in lines[1:])


def test_fp32_errors_are_printed(device, capsys, monkeypatch):
    lines = run_here(
        "examples/fp32_error.py", f"--device={device}", "--size=40", capsys=capsys, monkeypatch=monkeypatch
    )
    assert len(lines) == 9
    assert all(0 < float(line.split()[2]) < 2e-6 for line in lines[1:])


@pytest.mark.pretrained
def test_gpt2_keeps_its_perplexity_by_default(capsys, monkeypatch):
    require_model("openai-community/gpt2")
    lines = run_here("examples/language_model.py", "--sample=1", capsys=capsys, monkeypatch=monkeypatch)
    perplexity = {line.split()[0]: float(line.split()[1]) for line in lines}
    losses = {"fp8": 0.02, "fp8_dynamic": 0.04, "int8": 0.02, "w8a8": 0.02, "int4": 0.2, "nvfp4": 0.1, "mxfp4": 0.2}
    for weights, loss in losses.items():
        assert perplexity[weights] == pytest.approx(perplexity["stock"], rel=loss), weights


@pytest.mark.pretrained
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_quantised_model_and_its_lora_generate_in_a_fresh_process(name, tmp_path, capsys, monkeypatch):
    pytest.importorskip("peft")
    require_model(name)
    script = "examples/quantize_and_adapt.py"
    before = run_here(script, "save", str(tmp_path), f"--model={name}", capsys=capsys, monkeypatch=monkeypatch)
    learnt, known = run(script, "generate", tmp_path)
    assert [learnt, known] == before
    assert learnt == repr("Tilewright is a library of kernels.")
    assert known.startswith("'One, two, three, four")


@pytest.mark.pretrained
@torch.no_grad()
def test_a_producers_int4_model_has_the_producers_perplexity_and_answers(device, tmp_path, capsys, monkeypatch):
    transformers, name = pytest.importorskip("transformers"), "HuggingFaceTB/SmolLM2-135M-Instruct"
    require_model(name)
    dense = transformers.AutoModelForCausalLM.from_pretrained(name)
    weights = {"num_bits": 4, "symmetric": False, "strategy": "group", "group_size": 64}
    config, tensors, _ = compress(dense, {"group_0": {"targets": ["Linear"], "weights": weights}})
    del tensors["lm_head.weight"]  # It is tied.
    folder = write(tmp_path / "model", config_of(dense, config), tensors)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.save_pretrained(folder)

    text = " ".join((ROOT / "LICENSE").read_text(encoding="utf-8").split())
    tokens = tokenizer(text, return_tensors="pt").input_ids[:, :512].to(device)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, device_map=device, dtype=torch.float32)
    ours = tw.from_pretrained(folder, device_map=device)
    found, expected = (each(tokens, labels=tokens).loss.exp().item() for each in (ours, theirs))
    assert found == pytest.approx(expected, rel=0.005)

    arguments = str(folder), "--tokens=12", f"--device={device}"
    *answer, speed = run_here("examples/generate.py", *arguments, capsys=capsys, monkeypatch=monkeypatch)
    assert "Paris" in " ".join(answer)
    assert "tokens a second" in speed


@pytest.mark.pretrained
def test_an_image_model_keeps_its_labels():
    require_model("microsoft/resnet-50")
    before, after = (line.split(maxsplit=1)[1] for line in run("examples/image_model.py"))
    assert after == before
