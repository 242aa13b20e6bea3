"""Packed stacks of experts: each expert must be what it would be alone."""

import pickle

import pytest
import torch
from helpers import BF16, F32, FORMATS, FP8, bits, integers, laid_out, normal, powers_of_two

import tilewright as tw
from tilewright import reference
from tilewright.ops._formats import stacked_samples

E, N, K = 3, 136, 160


def samples(format, device):
    with torch.device(device):
        return stacked_samples(format, E, N, K)


@pytest.mark.sanitize
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("format", FORMATS)
def test_a_stack_gives_back_its_tensors_and_its_values(device, format, gated):
    for kind, tensors in samples(format, device).items():
        strided = {key: laid_out(tensor, "spaced", range(tensor.dim())[::-1]) for key, tensor in tensors.items()}
        stack = tw.pack_weight(format=format, gated=gated, **strided)
        assert stack.shape == (E, N, K)
        assert stack.nbytes % (256 * E) == 0
        each = [reference.dequantize(format=format, **{key: t[e] for key, t in tensors.items()}) for e in range(E)]
        assert torch.equal(stack.dequantize().double(), torch.stack(each)), kind
        back = stack.tensors()
        assert back.keys() == tensors.keys()
        assert all(torch.equal(bits(back[key]), bits(tensors[key])) for key in back), kind
        for copy in (pickle.loads(pickle.dumps(stack)), stack.to("cpu").to(device)):
            assert (copy.shape, copy.gated) == (stack.shape, gated)
            assert torch.equal(copy.dequantize(), stack.dequantize())


@pytest.mark.parametrize("shape", [(), (1,), (E,), (E, 1, 1), (E, N), (E, N, 1)], ids=str)
def test_a_scale_is_for_the_stack_for_each_expert_or_for_each_row(device, shape):
    scale = powers_of_two(shape, device, least=-8)
    spread = scale.reshape(*shape[:2], *[1] * (3 - len(shape[:2])))
    data = integers((E, N, K), FP8, device)
    fp4 = samples("mxfp4", device)["group scales"]
    for stack, values, key in (
        (tw.pack_weight(data, scale, "fp8"), data.float(), "scale"),
        (
            tw.pack_weight(format="mxfp4", global_scale=scale, **fp4),
            reference.dequantize(format="mxfp4", **fp4),
            "global_scale",
        ),
    ):
        assert torch.equal(stack.dequantize(), (values * spread).float())
        assert stack.tensors()[key].is_contiguous()
        assert torch.equal(stack.tensors()[key].flatten(), scale.flatten())


@pytest.mark.parametrize("format", FORMATS)
def test_each_expert_is_rounded_as_it_would_be_alone(device, format):
    weight = normal((E, K, N), BF16, device).mT * torch.tensor([1, 100, 0.01], device=device, dtype=BF16)[:, None, None]
    stack = tw.quantize_weight(weight, format).tensors()
    for e in range(E):
        for key, alone in tw.quantize_weight(weight[e], format).tensors().items():
            assert torch.equal(bits(stack[key][e].reshape(-1)), bits(alone.reshape(-1))), key


def test_a_bad_value_in_the_last_expert_leaves_out_as_it_was(device):
    tensors = samples("int4", device)["activation order"]
    stack = tw.pack_weight(format="int4", **tensors)
    before, others = stack.dequantize(), samples("int4", device)["activation order"]
    for key, value, message in (
        ("scale", torch.nan, "scale holds NaN"),
        ("zero_point", 16, "above 15"),
        ("group_index", 99, "group_index must hold"),
    ):
        spoiled = others[key].clone()
        spoiled.view(-1)[-1] = value
        with pytest.raises(ValueError, match=message):
            tw.pack_weight(format="int4", out=stack, **others | {key: spoiled})
        assert torch.equal(stack.dequantize(), before)
    tw.pack_weight(format="int4", out=stack, **others)
    assert torch.equal(stack.dequantize().double(), reference.dequantize(format="int4", **others))
    dense = normal((E, 4, 32), F32, device)
    dense[-1, -1, -1] = torch.inf
    with pytest.raises(ValueError, match="weight holds NaN or infinity"):
        tw.quantize_weight(dense, "nvfp4")


def test_errors_name_the_tensor():
    data, scale = torch.zeros(E, 4, 16, dtype=torch.uint8), torch.ones(E, 4, 1)
    stack = tw.pack_weight(data, scale, "int4")
    for message, call in {
        r"scale has shape \(4, 1\) but must have a leading axis of 3": lambda: tw.pack_weight(data, scale[0], "int4"),
        r"each expert of the stack, scale has shape \(2, 1\)": lambda: tw.pack_weight(data, scale[:, :2], "int4"),
        "scale is int32": lambda: tw.pack_weight(data, scale.int(), "int4"),
        "group_index has shape": lambda: tw.pack_weight(data, scale, "int4", group_index=torch.zeros(32).int()),
        "global_scale has shape": lambda: tw.pack_weight(data, scale, "int4", global_scale=torch.ones(4)),
        "at least one expert": lambda: tw.pack_weight(data[:0], scale[:0], "int4"),
        "limit of 65536": lambda: tw.pack_weight(data[:1].expand(2**16 + 1, 4, 16), 1.0, "int4"),
        r"out holds int4 \(3, 4, 32\)": lambda: tw.pack_weight(data[0], scale[0], "int4", out=stack),
        r"must be \(N, K\) or \(E, N, K\)": lambda: tw.quantize_weight(torch.ones(2, 2, 2, 32), "int4"),
        "weight is a stack of 3": lambda: tw.linear(torch.ones(1, 32, dtype=BF16), stack),
        "a stack of 3 experts": lambda: tw.linear(torch.ones(1, 32, dtype=BF16, requires_grad=True), stack),
    }.items():
        with pytest.raises((ValueError, TypeError), match=message):
            call()
