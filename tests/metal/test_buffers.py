"""Tensors that are MTLBuffers. The `mps` device is that of model/pytorch_mps.cpp, behind PyTorch's own exporter."""

import copy
import ctypes
from types import SimpleNamespace

import pytest
import torch
from helpers import BF16, F32, FORMATS, assert_matches, expected_of, guards_intact, integers, poisoned
from small_models import by_weights, is_ours, language_model, logits, mlp

import tilewright as tw
from tilewright import _frameworks, _native, cli
from tilewright._bench import timing
from tilewright._torch import mps, routes


def operands(m=5, n=24, k=64):
    x, weight = integers((m, k), BF16, "cpu"), integers((n, k), BF16, "cpu")
    return x.to("mps"), weight.to("mps"), expected_of(tw.linear, x, weight)


class Untracked:
    """A library that exports as MLX does: it waits for its own work, has no queue to join, and tracks no hazards."""

    device = "gpu"
    float32, bfloat16, uint8 = F32, BF16, torch.uint8

    def __init__(self, tensor):
        self.tensor = tensor
        buffer = ctypes.c_void_p(tensor.untyped_storage().data_ptr())
        ctypes.CDLL(_native.__file__).metal_model_stop_tracking(buffer)

    def __array_namespace__(self):
        return self

    def empty(self, shape, dtype, device):
        return Untracked(torch.empty(shape, dtype=dtype, device="mps"))

    def __dlpack_device__(self):
        return self.tensor.__dlpack_device__()

    def __dlpack__(self, *, stream=None, **keywords):
        assert stream is None
        torch.mps.synchronize()
        return self.tensor.__dlpack__(**keywords)


class Shifted(Untracked):
    def __dlpack__(self, **keywords):
        capsule = super().__dlpack__(**keywords)
        signature = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_uint64), ctypes.py_object, ctypes.c_char_p)
        signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")[9] += 2  # byte_offset
        return capsule


def test_check_passes_with_every_route(capsys, monkeypatch):
    """The model is slow. So each case runs every route, but each variant runs only once for an operation."""
    seen = set()

    def explain_briefly(name, **arguments):
        algos = [algo for algo in tw.explain(name, **arguments).algos if ":" not in algo or (name, algo) not in seen]
        seen.update((name, algo) for algo in algos)
        return SimpleNamespace(algos=algos)

    monkeypatch.setattr("tilewright._check.explain", explain_briefly)
    assert cli.main(["check", "--device", "mps"]) == 0, capsys.readouterr().out


@pytest.mark.parametrize("suite", ["decode", "int4", "w4a16", "w8a16"])
def test_bench_checks_and_times(suite, capsys, monkeypatch):
    monkeypatch.setattr(timing, "THOROUGH", timing.THOROUGH._replace(most_copies=2))
    monkeypatch.setattr(timing, "_MOST_ROUNDS", 3)
    assert cli.main(["bench", suite, "--shape", "1,16,128"]) == 0, capsys.readouterr().out
    printed = capsys.readouterr().out
    assert printed.startswith("Model;")
    assert " correct" in printed


@pytest.mark.parametrize("layout", ["pitched", "odd", "transposed"])
def test_views_at_an_offset_are_used_in_place(model, layout):
    x, weight = integers((9, 70), BF16, "cpu")[2:, 3:], integers((30, 70), BF16, "cpu")[1:, 3:]
    out = poisoned((7, 29), F32, "cpu", layout)
    arguments = mps.moved({"x": x, "weight": weight, "out": out})
    assert tw.linear(**arguments) is arguments["out"]
    whole = arguments["out"].as_strided((out.untyped_storage().nbytes() // 4,), (1,), 0).cpu()
    written = whole.as_strided(out.shape, out.stride(), out.storage_offset())
    assert_matches(written, expected_of(tw.linear, x, weight))
    assert guards_intact(written)


def test_work_joins_pytorchs_queue_and_outlives_its_tensors(model):
    tw.linear(*operands()[:2]).cpu()
    buffers, dispatches = model.buffers, model.dispatches
    x, weight, expected = operands()
    y = tw.linear(x, weight, out_dtype=F32)
    x.copy_(torch.zeros(x.shape))
    del x, weight
    assert model.dispatches == dispatches, "the call waited"
    assert y.is_mps
    assert_matches(y.cpu(), expected)
    del y
    assert model.buffers == buffers


@pytest.mark.parametrize("format", FORMATS)
def test_a_second_call_makes_only_its_result(model, format):
    x, weight, _ = operands(m=1)
    packed = tw.quantize_weight(weight, format)
    on_cpu = tw.quantize_weight(weight.cpu(), format)
    assert torch.equal(packed.to("cpu").dequantize(), on_cpu.dequantize())
    tw.linear(x, packed).cpu()
    before = model.compilations, model.queues, model.buffers
    y = tw.linear(x, packed, out_dtype=F32)
    assert (model.compilations, model.queues, model.buffers - 1) == before
    assert_matches(y.cpu(), expected_of(tw.linear, x.cpu(), on_cpu.dequantize()), slack=4e-3)


def test_another_librarys_untracked_buffers_are_ordered_and_waited_for(model):
    x, weight, expected = operands(m=20, k=1024)
    y = tw.linear(Untracked(x), Untracked(weight), out_dtype="float32", algo="direct_split_k")
    assert_matches(y.tensor.cpu(), expected)
    queues, model.gpu_fails = model.queues, True
    with pytest.raises(RuntimeError, match="the model's GPU fault"):
        tw.linear(Untracked(x), Untracked(weight))
    assert model.queues == queues


def test_libraries_may_be_mixed(model):
    x, weight, expected = operands()
    theirs, out = Untracked(x), Untracked(torch.empty(5, 24, device="mps"))
    theirs.__dlpack__()
    theirs.__dlpack__ = x.__dlpack__  # From here on, only the binding can wait for PyTorch's copy of the weight.
    tw.linear(theirs, (-weight.cpu()).to("mps"), out=out)
    assert_matches(out.tensor.cpu(), -expected)
    dispatches = model.dispatches
    y = tw.linear(x, Untracked(weight), out_dtype=F32)
    assert model.dispatches > dispatches, "the other library may reuse its buffer once the call returns"
    assert_matches(y.cpu(), expected)


def test_empty_tensors_have_no_buffer():
    x, weight = torch.empty(3, 0, device="mps"), torch.empty(4, 0, device="mps")
    assert tw.linear(x, weight).cpu().tolist() == [[0] * 4] * 3
    assert tw.matmul(x.T, torch.empty(3, 2, device="mps")).shape == (0, 2)


def test_tensors_that_cannot_be_served_are_refused(monkeypatch):
    x, weight, _ = operands()
    with pytest.raises(ValueError, match="weight is on device cpu but x is on metal:0"):
        tw.linear(x, weight.cpu())
    with pytest.raises(ValueError, match="weight is on device metal:0 but x is on cpu"):
        tw.linear(x.cpu(), weight)
    with pytest.raises(ValueError, match=r"weight has shape \(24, 64\) but reaches outside its Metal buffer of 3072"):
        tw.linear(x, Shifted(weight))
    monkeypatch.setattr(torch, "__version__", "2.9.1")
    monkeypatch.setattr(_frameworks.framework_of("x", x), "exports_mps", _frameworks.exports_mps(torch))
    with pytest.raises(TypeError, match=r"x cannot be read .* need PyTorch 2.10 or later, not 2.9.1"):
        tw.linear(x, weight)
    assert routes._device_facts.__wrapped__("mps", 0) is None


@by_weights
@pytest.mark.parametrize("moved_first", [True, False])
@torch.no_grad()
def test_accelerate_quantises_a_model_on_mps(model, weights, moved_first):
    dense, x = mlp(), torch.randn(3, 64, dtype=BF16)
    on_cpu = tw.accelerate(copy.deepcopy(dense), weights, verbose=False)
    on_mps = tw.accelerate(dense.to("mps" if moved_first else "cpu"), weights, verbose=False).to("mps")
    dispatches = model.dispatches
    y = on_mps(x.to("mps")).cpu()
    assert model.dispatches >= dispatches + 2
    torch.testing.assert_close(y, on_cpu(x), rtol=0, atol=0.03)
    assert torch.equal(on_mps.cpu()(x), on_cpu(x))


@pytest.mark.parametrize("weights", [None, "int4"])
def test_accelerate_runs_a_language_model_on_mps(weights):
    llama = language_model(attn_implementation="eager")
    expected = logits(tw.accelerate(copy.deepcopy(llama), weights, verbose=False))
    tw.accelerate(llama.to("mps"), weights, verbose=False)
    assert all(is_ours(layer) for layer in llama.modules() if isinstance(layer, torch.nn.Linear))
    torch.testing.assert_close(logits(llama, "mps").cpu(), expected, rtol=0, atol=0.02)
