"""PyTorch tensors that are not what DLPack shows of them, and sizes past the limits, in every argument."""

import inspect

import numpy as np
import pytest
import torch
from helpers import F32, I8, integers
from torch._subclasses import FakeTensorMode

import tilewright as tw
from tilewright._check import CHECKED, faults
from tilewright.ops import OPS

by_op = pytest.mark.parametrize("op", CHECKED, ids=[op.name for op in CHECKED])


def each_tensor(op, device, dtype=None):
    """Gives each tensor argument's name once, with the arguments of a case that has it."""
    with torch.device(device):
        cases = list(op.checks())
    found = {
        name: case
        for case in cases
        for name, value in case.arguments.items()
        if isinstance(value, torch.Tensor) and dtype in (None, value.dtype)
    }
    assert found
    return found.items()


SHRUNKEN = []  # These are kept, so that no later tensor is taken for one of them by its address.


@by_op
@pytest.mark.parametrize("bytes_left", [0, 4])
def test_a_shrunken_storage_is_refused(device, op, bytes_left):
    for name, case in each_tensor(op, device):
        view = torch.stack([case.arguments[name]] * 5)[4]
        SHRUNKEN.append(view)
        arguments = case.arguments | {name: view}
        op.function(**arguments)
        view.untyped_storage().resize_(bytes_left)
        with pytest.raises(ValueError, match=f"^{name} has shape .* but no memory"):
            op.function(**arguments)


@by_op
@pytest.mark.filterwarnings("ignore:Accessing the data pointer")
def test_a_fake_tensor_beside_real_ones_is_refused(op):
    for name, case in each_tensor(op, "cpu"):
        real = case.arguments[name]
        if op.operators and name == next(iter(case.arguments)):
            continue  # A fake first argument may ask for a fake result.
        with FakeTensorMode():
            fake = torch.empty(2, *real.shape, dtype=real.dtype)[1]
        with pytest.raises((ValueError, AssertionError), match=r"no memory|convert all Tensors to FakeTensors"):
            op.function(**case.arguments | {name: fake})


def negative_view(values):
    view = torch.complex(torch.zeros_like(values), -values).conj().imag
    assert view.is_neg()
    return view


@by_op
def test_a_negative_view_is_read_rightly_and_never_written(device, op):
    for name, case in each_tensor(op, device, F32):
        arguments = case.arguments | {name: negative_view(case.arguments[name])}
        if name in op.outputs:
            with pytest.raises(ValueError, match=f"{name} is written, so it must not be a negative view"):
                op.function(**arguments)
        else:
            assert not list(faults(op, case._replace(arguments=arguments), [None])), name


def test_a_negative_view_beside_a_numpy_array():
    w = integers((4, 4), F32, "cpu")
    np.testing.assert_array_equal(tw.matmul(np.eye(4, dtype=np.float32), negative_view(w)), w)


@pytest.mark.parametrize(
    "name", [name for name, op in OPS.items() if "out" in inspect.signature(op.function).parameters]
)
def test_an_out_in_an_autograd_graph_is_refused(device, name):
    op = OPS[name]
    case = dict(each_tensor(op, device))["out"]
    out = torch.ones_like(case.arguments["out"]).requires_grad_() * 2
    arguments = case.arguments | {"out": out}
    for autocast in (False, True):
        with torch.autocast(device, enabled=autocast), pytest.raises(ValueError, match="out requires a gradient"):
            op.function(**arguments)
    assert (out == 2).all()
    with torch.no_grad():
        result = op.function(**arguments)
    assert (result[0] if isinstance(result, tuple) else result) is out


def repeated(*shape, dtype=F32):
    return torch.ones((), dtype=dtype).expand(shape)


HUGE = 2**62
TOO_LARGE = [
    ("x", lambda: tw.linear(repeated(1, HUGE), repeated(1, HUGE))),
    ("x", lambda: tw.linear(repeated(1, 2**40 + 1), repeated(1, 2**40 + 1))),
    ("out", lambda: tw.linear(repeated(2**30, 0), repeated(2**30, 0))),
    ("a tensor", lambda: tw.linear(repeated(2**32, 1), repeated(2**32, 1))),
    ("b", lambda: tw.matmul(repeated(1, 0), repeated(0, HUGE))),
    ("a", lambda: tw.scaled_linear(repeated(HUGE, 1, dtype=I8), repeated(1, 1, dtype=I8), repeated(), repeated())),
    ("x", lambda: tw.quantize_rows(repeated(HUGE, 0), I8)),
    ("data", lambda: tw.pack_weight(repeated(HUGE, 0, dtype=I8), 1.0, "int8")),
    ("weight", lambda: tw.quantize_weight(repeated(HUGE, 0), "nvfp4")),
    ("out", lambda: tw.conv2d(repeated(1, 1, 1, 1), repeated(1, 1, 1, 1), padding=2**28)),
    ("x", lambda: tw.causal_conv1d_update(repeated(HUGE, 1), None, repeated(1, 4))),
    ("x", lambda: tw.causal_conv1d_varlen(repeated(1, HUGE), repeated(1, 4), None, None, torch.tensor([0, 1]))),
    ("out", lambda: tw.causal_conv1d_varlen_states(repeated(1, 1), torch.tensor([0, 1]), HUGE)),
    ("a", lambda: tw.matmul(np.broadcast_to(np.float32(1), (2**60, 1)), np.ones((1, 1), np.float32))),
]


@pytest.mark.parametrize(("name", "call"), TOO_LARGE, ids=[case[0] for case in TOO_LARGE])
def test_sizes_past_the_limit_are_refused(name, call):
    with pytest.raises(ValueError, match=rf"^{name} .* past the limit of 2\^40 elements"):
        call()


def test_strides_past_the_limit_are_refused():
    far = np.lib.stride_tricks.as_strided(np.ones(1, np.float32), (4, 1), (2**62, 4))
    with pytest.raises(ValueError, match=r"a has strides that reach past the limit of 2\^48"):
        tw.matmul(far, np.ones((1, 1), np.float32))


def test_the_largest_tensor_is_planned():
    row = repeated(1, 2**40)
    assert tw.explain(tw.linear, row, row).algo != "none"
