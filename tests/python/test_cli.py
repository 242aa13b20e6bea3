import importlib.metadata
import json
import os
import subprocess
import sys

import pytest
import torch

import tilewright as tw
from tilewright import _native
from tilewright._bench import report, suites, timing
from tilewright._bench.problems import draw_problems
from tilewright._frameworks import DryRun
from tilewright.cli import main

TINY = {
    "M,N,K": "32,48,64",
    "B,C,SIZE,FILTERS,TAPS,STRIDE": "1,8,9,8,3,2",
    "CHANNELS,TOKENS,SEQUENCES": "16,40,3",
    "B,CHANNELS": "2,16",
    "C,SIZE": "32,9",
    "C,FRAMES,H,W,FILTERS": "8,2,5,6,16",
    "B,C,SIZE": "2,64,5",
}


@pytest.fixture(autouse=True)
def _short_measurements(monkeypatch):
    monkeypatch.setattr(timing, "_MOST_ROUNDS", 2)


def test_info():
    output = subprocess.check_output([sys.executable, "-m", "tilewright", "info"], text=True)
    assert f"Tilewright {tw.__version__}\ncpu back end" in output


def test_the_wheel_and_the_library_have_one_version():
    installed = [distribution.version for distribution in importlib.metadata.distributions(name="tilewright")]
    if not installed:
        pytest.skip("imported from a build folder")
    assert installed[0] == tw.__version__


def test_check(device, capsys):
    assert main(["check", "--device", device]) == 0
    assert "nvfp4" in capsys.readouterr().out


def test_wrong_results_fail_both_commands(monkeypatch, capsys):
    linear = _native.linear

    def off_by_one(*arguments):
        result = linear(*arguments)
        return result if isinstance(arguments[0], DryRun) else result.add_(1)

    monkeypatch.setattr(_native, "linear", off_by_one)
    assert main(["check", "--device", "cpu"]) == 1
    assert "WRONG: default" in capsys.readouterr().out
    assert main(["bench", "--device", "cpu", "--shape", "2,8,8"]) == 1
    assert "WRONG" in capsys.readouterr().out


@pytest.mark.parametrize("fields", TINY)
def test_bench_runs_every_suite_on_a_given_shape(device, fields, tmp_path):
    names = [name for name, suite in suites.SUITES.items() if suite.fields == fields]
    files = ["--json", str(tmp_path / "results.json"), "--plot", str(tmp_path / "results.png")]
    assert main(["bench", *names, "--device", device, "--shape", TINY[fields], *files]) == 0
    results = json.loads((tmp_path / "results.json").read_text())["suites"]
    assert list(results) == names
    assert all(row["correct"] and row["seconds"]["ours"] > 0 for suite in results.values() for row in suite["rows"])
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")


def test_the_cliff_finder_prints_the_worst_first_and_then_a_histogram(device, tmp_path, capsys):
    files = ["--json", str(tmp_path / "results.json"), "--plot", str(tmp_path / "results.png")]
    assert main(["bench", "--cliffs", "12", "--seed", "5", "--device", device, *files]) == 0
    rows = json.loads((tmp_path / "results.json").read_text())["problems"]
    assert {row["shape"] for row in rows} == {each.label for each in draw_problems(12, 5, device != "cpu")}
    lines = capsys.readouterr().out.splitlines()
    assert [float(line.split()[0]) for line in lines[2:14]] == sorted(round(row["ratio"], 2) for row in rows)
    assert sum(int(line[12:18]) for line in lines[-12:-1]) == 12
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")


def test_every_kind_of_random_problem_is_right_and_a_wrong_one_fails(monkeypatch, capsys):
    smallest = sorted(draw_problems(1500, 0, on_gpu=False), key=lambda each: -each.elements - each.flops / 100)
    for problem in {each.kind: each for each in smallest}.values():
        case = problem.build()
        assert timing._matches(case.ours(), case.expected(), case), problem.kind
    monkeypatch.setattr(timing, "_matches", lambda *arguments: False)
    assert main(["bench", "--cliffs", "1", "--device", "cpu"]) == 1
    assert "WRONG" in capsys.readouterr().out


def test_small_rates_are_printed_whole():
    row = {"shape": "8,8,8", "seconds": {"ours": 1e-4}, "flops": 8448, "bytes": 1, "correct": True}
    assert "8.448e-05" in report._line("dense", row).split()


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="no /dev/full")
def test_a_file_that_cannot_be_written_is_named_and_costs_no_other(capsys, tmp_path):
    files = ["--json", "/dev/full", "--plot", str(tmp_path / "results.svg")]
    assert main(["bench", "--device", "cpu", "--shape", "8,8,8", *files]) == 2
    assert capsys.readouterr().err == "tilewright: --json /dev/full cannot be written: No space left on device\n"
    assert (tmp_path / "results.svg").stat().st_size > 0


def test_an_interrupted_check_ends_with_one_line(monkeypatch, capsys):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(_native, "matmul", interrupt)
    assert main(["check", "--device", "cpu"]) == 130
    assert capsys.readouterr().err == "tilewright: interrupted\n"


def test_a_refused_shape_does_not_end_the_run(capsys):
    assert main(["bench", "w4a16", "--device", "cpu", "--shape", "1,8,24", "--shape", "1x8x32"]) == 1
    output = capsys.readouterr().out
    assert "FAILED: K is 24" in output
    assert "correct" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("bench nothing", "no suite 'nothing'"),
        ("bench --shape 1,2", "must be M,N,K"),
        ("bench --shape 1,0,2", "positive integers"),
        ("bench --cliffs 0", "not a positive integer"),
        ("bench dense --cliffs", "takes no suite"),
        ("bench --seed 3", "--seed needs --cliffs"),
        ("bench --json missing/results.json", "existing folder"),
        ("bench --plot results.txt", "must end in .png"),
        ("check --device cuda:99", "no device 'cuda:99'"),
    ],
)
def test_bad_usage_is_explained(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("noise", "correct"), [(0, True), (0.05, False)])
def test_bench_allows_for_rounded_inputs_and_no_more(noise, correct):
    def build():
        case = suites.SUITES["fp8_input"].builders["fp8"](64, 256, 512)
        x, w = torch.randn(64, 512), torch.randn(256, 512)
        codes, scale = tw.quantize_rows(x, torch.float8_e4m3fn)
        y = (codes.float() * scale.view(-1, 1)) @ w.T
        y = (y + noise * y.std() * torch.randn_like(y)).bfloat16()
        return case._replace(expected=lambda: x.double() @ w.double().T, ours=lambda: y, peers={})

    assert timing.measure(build, "cpu", timing.QUICK)["correct"] == correct
