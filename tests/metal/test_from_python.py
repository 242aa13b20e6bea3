"""algo="metal" through the real binding and runtime. CTest runs this on a module whose Metal is the host model."""

import numpy as np
import pytest
import torch
from helpers import BF16, F32, FORMATS, assert_matches, expected_of, guards_intact, integers, poisoned, quantized

import tilewright as tw
from tilewright import _check, cli, reference
from tilewright.ops import OPS


def test_info_lists_the_device(capsys):
    cli.main(["info"])
    assert "metal:0" in capsys.readouterr().out


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_every_operand_of_the_checks_is_lent(op):
    lent = [case for case in op.checks() if "metal" in tw.explain(op.name, **case.arguments).algos]
    assert [fault for case in lent for fault in _check.faults(op, case, ["metal"])] == []
    assert lent or op.name == "causal_conv1d_varlen_states"


def test_metal_runs_only_when_named():
    x, weight = integers((4, 64), BF16, "cpu"), integers((24, 64), BF16, "cpu")
    plan = tw.explain(tw.linear, x, weight)
    assert not plan.algo.startswith("metal")
    assert {"metal", "metal:gemv", "metal:direct_split_k"} <= set(plan.algos)
    assert tw.explain(tw.linear, x, weight, algo="metal").algo == "metal:gemv"
    with pytest.raises(ValueError, match="does not take dense weights"):
        tw.linear(x, weight, algo="metal:direct_staged")


@pytest.mark.parametrize("m", [1, 9, 70])
@pytest.mark.parametrize("format", FORMATS)
def test_packed_weights_into_a_strided_output(format, m):
    data, scale = quantized(format, 50, 96, "cpu")
    x, out = integers((m, 96), BF16, "cpu"), poisoned((m, 50), F32, "cpu", "odd")
    tw.linear(x, tw.pack_weight(data, scale, format), out=out, algo="metal")
    assert_matches(
        out,
        expected_of(tw.linear, x, reference.dequantize(data, scale, format)),
    )
    assert guards_intact(out)


@pytest.mark.parametrize("library", [torch.from_numpy, np.asarray])
def test_a_packed_weight_is_mapped_once_and_for_as_long_as_it_lives(model, library):
    x, codes = library(np.ones((1, 4096), np.float16)), np.ones((64, 4096), np.int8)
    weight = tw.pack_weight(library(codes), 0.25, "int8")
    buffers = model.buffers
    assert tw.linear(x, weight, algo="metal").tolist() == [[1024] * 64]
    assert model.buffers == buffers + 1
    tw.pack_weight(library(2 * codes), 0.25, "int8", out=weight)
    model.refuses_host_pages, model.largest_buffer = True, 0
    assert tw.linear(x, weight, algo="metal").tolist() == [[2048] * 64]
    assert 0 < model.largest_buffer < weight.nbytes
    del weight
    assert model.buffers == buffers


def test_a_weight_that_moves_is_mapped_again():
    x, codes = torch.ones(1, 64, dtype=BF16), torch.ones(8, 64, dtype=torch.int8)
    weight = tw.pack_weight(codes, 1.0, "int8")
    tw.linear(x, weight, algo="metal")
    weight._storage.share_memory_()
    tw.pack_weight(2 * codes, 1.0, "int8", out=weight)
    assert tw.linear(x, weight, algo="metal").tolist() == [[128] * 8]


def test_memory_that_metal_refuses_is_copied(model, tmp_path):
    model.refuses_host_pages = True
    x, weight = integers((5, 64), F32, "cpu"), integers((24, 64), F32, "cpu")
    np.save(tmp_path / "weight.npy", weight.numpy())
    out = poisoned((5, 24), F32, "cpu", "spaced")
    tw.linear(x, np.load(tmp_path / "weight.npy", mmap_mode="r"), out=out, algo="metal")
    assert_matches(out, expected_of(tw.linear, x, weight))
    assert guards_intact(out)


def test_numpy_arrays_with_negative_strides():
    a, b = (integers(shape, F32, "cpu").numpy()[::-1, ::-1] for shape in ((33, 70), (70, 21)))
    np.testing.assert_array_equal(tw.matmul(a, b, algo="metal"), a @ b)
