"""PyTorch's own sample inputs, against its own operations in float64."""

import pytest
import torch
import torch.nn.functional as F
from helpers import FLOATS, assert_matches, doubled, name_of

import tilewright as tw


def rms_norm(x, shape, weight=None, eps=None):
    """PyTorch may normalise several axes, which are one row here."""
    rows, eps = x.flatten(x.dim() - len(shape)), torch.finfo(torch.float32).eps if eps is None else eps
    return tw.rms_norm(rows, None if weight is None else weight.flatten(), eps).reshape(x.shape)


def pytorchs_rms_norm(x, shape, weight=None, eps=None):
    return F.rms_norm(x, shape, weight, torch.finfo(torch.float32).eps if eps is None else eps)


OPERATIONS = {
    "matmul": (tw.matmul, torch.matmul),
    "nn.functional.linear": (tw.linear, F.linear),
    "nn.functional.conv2d": (tw.conv2d, F.conv2d),
    "nn.functional.conv3d": (tw.conv3d, F.conv3d),
    "nn.functional.group_norm": (tw.group_norm, F.group_norm),
    "nn.functional.rms_norm": (rms_norm, pytorchs_rms_norm),
}


@pytest.fixture(scope="module")
def op_db():
    pytest.importorskip("expecttest")
    # The import forbids setting PyTorch's backend flags, which other tests do.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.backends, "disable_global_flags", lambda: None)
        from torch.testing._internal.common_methods_invocations import op_db

    return {info.name: info for info in op_db if not info.variant_test_name}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
@pytest.mark.parametrize("name", OPERATIONS)
def test_every_sample_passes(device, op_db, name, dtype):
    ours, theirs = OPERATIONS[name]
    samples = list(op_db[name].reference_inputs(device, dtype))
    assert samples
    for sample in samples:
        arguments = sample.input, *sample.args
        expected = theirs(*map(doubled, arguments), **{key: doubled(value) for key, value in sample.kwargs.items()})
        assert_matches(ours(*arguments, **sample.kwargs), expected, 2e-5)
