"""The registry, and the `torch.ops.tilewright` that it defines."""

import functools
import pathlib
import pickle

import pytest
import torch
from torch._subclasses import FakeTensorMode

import tilewright as tw
import tilewright._torch.operators
from tilewright import reference
from tilewright.ops import OPS


def test_every_operation_is_public_and_has_a_reference():
    for name, op in OPS.items():
        assert getattr(tw, name) is op.function
        assert getattr(reference, name) is op.reference


def test_released_schemas_stay():
    for schema in pathlib.Path(__file__).with_name("released_schemas.txt").read_text().splitlines():
        assert str(getattr(torch.ops.tilewright, schema.partition("(")[0]).default._schema) == f"tilewright::{schema}"


def test_released_pickles_find_their_names():
    assert pickle.loads(b"ctilewright._ops\nlinear\n.") is tw.linear
    assert pickle.loads(b"ctilewright._ops\nPlan\n.") is tw.Plan


def on_meta(value):
    if isinstance(value, tw.PackedWeight):
        return tw.PackedWeight(on_meta(value._storage), value._description, "none")
    if isinstance(value, torch.Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return value


def layouts_of(results):
    """The stride of an axis of one element means nothing."""
    return [
        (y.dtype, y.shape, [stride for size, stride in zip(y.shape, y.stride(), strict=True) if size > 1])
        for y in (results if isinstance(results, tuple) else [results])
    ]


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_fakes_give_the_real_types_shapes_and_strides(op):
    """Symbolic sizes need each rule in Python too. Every check case runs with each operand's last axes swapped."""
    for case in op.checks():
        given = {name: value for name, value in case.arguments.items() if name != "out"}
        matrices = [name for name, value in given.items() if isinstance(value, torch.Tensor) and value.dim() > 1]
        for arguments in (given, *(given | {name: given[name].mT.contiguous().mT} for name in matrices)):
            fake = op.function(**{name: on_meta(value) for name, value in arguments.items()})
            assert layouts_of(fake) == layouts_of(op.function(**arguments)), case.label


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_a_meta_tensor_beside_real_ones_is_refused(op):
    seen = set()
    for case in op.checks():
        tensors = [name for name, value in case.arguments.items() if on_meta(value) is not value]
        for name in set(tensors) - seen if len(tensors) > 1 else ():
            seen.add(name)
            for wants_gradient in (False, True):
                meta = on_meta(case.arguments[name])
                if isinstance(meta, torch.Tensor) and meta.is_floating_point():
                    meta.requires_grad_(wants_gradient)
                with pytest.raises(ValueError, match=r"is on device (meta|cpu)"):
                    op.function(**case.arguments | {name: meta})
    assert seen or op.name in ("quantize_rows", "softmax_top_k")


BAD_SHAPES = [
    (r"x has shape \(4, 7\)", lambda new: tw.linear(new(4, 7), new(6, 8))),
    (r"bias has shape \(5\)", lambda new: tw.linear(new(4, 8), new(6, 8), new(5))),
    ("residual has shape", lambda new: tw.linear(new(4, 8), new(6, 8), residual=new(4, 8))),
    ("activation is 'tanh'", lambda new: tw.linear(new(4, 8), new(6, 8), activation="tanh")),
    ("second to last", lambda new: tw.matmul(new(4, 8), new(6, 8))),
    ("a is float32", lambda new: tw.scaled_linear(new(4, 8), new(6, 8), new(1), new(1))),
    ("dtype is float16", lambda new: tw.quantize_rows(new(4, 8), torch.half)),
    ("group_size is 0", lambda new: tw.quantize_rows(new(4, 8), torch.int8, group_size=0)),
    ("quantize_input needs", lambda new: tw.linear(new(4, 8), new(6, 8), quantize_input="fp8")),
    ("input channels", lambda new: tw.conv2d(new(1, 4, 5, 5), new(6, 3, 3, 3))),
    ("Z at least 2", lambda new: tw.causal_conv1d_update(new(2, 4), new(2, 4, 1), new(4, 3))),
    ("weight has shape", lambda new: tw.causal_conv1d_varlen(new(4, 8), new(5, 3), None, None, new(2).int())),
    ("state_len is -1", lambda new: tw.causal_conv1d_varlen_states(new(8, 4), new(2).int(), -1)),
]


@pytest.mark.parametrize(("message", "call"), BAD_SHAPES, ids=[case[0] for case in BAD_SHAPES])
def test_fakes_refuse_what_the_kernels_refuse(message, call):
    with pytest.raises((ValueError, TypeError), match=message):
        call(functools.partial(torch.empty, device="meta"))
    with FakeTensorMode(), pytest.raises((ValueError, TypeError), match=message):
        call(torch.empty)


def test_a_packed_weight_cannot_describe_sizes_that_wrap():
    x, storage = torch.ones(0, 2**32, dtype=torch.bfloat16), torch.empty(2**10, dtype=torch.uint8)
    with pytest.raises(ValueError, match=r"weight has shape.*2\^40"):
        torch.ops.tilewright.packed_linear(
            x, storage, 2**32, 2**32, "fp8", False, False, None, None, None, None, None, "full", False
        )
