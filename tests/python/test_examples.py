import os
import pathlib
import re
import runpy
import subprocess
import sys

import pytest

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


def test_whole_models_are_timed(device):
    pytest.importorskip("transformers")
    lines = run("examples/time_models.py", "--tiny", f"--device={device}")
    assert [line.split()[1] for line in lines] == ["stock", "bf16", "fp8", "nvfp4", "stock", "bf16"]
    assert all(float(line.split()[-1]) < 0.3 for line in lines)


def test_experts_are_timed(device, capsys, monkeypatch):
    arguments = f"--device={device} --weights=int4 --tokens 64 128 --layer 8 2 64 32".split()
    lines = run_here("examples/time_experts.py", *arguments, capsys=capsys, monkeypatch=monkeypatch)
    assert [line.split()[0] for line in lines] == ["tokens", "64", "128"]
    assert all(float(line.split()[-1]) >= 2 * 32 for line in lines[1:])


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
def test_an_image_model_keeps_its_labels():
    require_model("microsoft/resnet-50")
    before, after = (line.split(maxsplit=1)[1] for line in run("examples/image_model.py"))
    assert after == before
