"""algo="metal" through the real binding and runtime. CTest runs this on a module whose Metal is the host model."""

import numpy as np
import pytest
from helpers import BF16, F32, FORMATS, assert_matches, expected_of, guards_intact, integers, poisoned, quantized

import tilewright as tw
from tilewright import cli, reference


def test_info_lists_the_device(capsys):
    cli.main(["info"])
    assert "metal:0" in capsys.readouterr().out


def test_check_passes_with_every_route(capsys):
    assert cli.main(["check"]) == 0, capsys.readouterr().out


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


def test_numpy_arrays_with_negative_strides():
    a, b = (integers(shape, F32, "cpu").numpy()[::-1, ::-1] for shape in ((33, 70), (70, 21)))
    np.testing.assert_array_equal(tw.matmul(a, b, algo="metal"), a @ b)
