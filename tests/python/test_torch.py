"""Autograd, autocast and torch.compile."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from helpers import BF16, F32, I8, assert_matches, indices, integers, normal
from torch.autograd import forward_ad

import tilewright as tw
import tilewright._torch.operators
from tilewright import reference

OPTIONS = (None, None, "full", False)


def leaves(device, *shapes):
    return [normal(shape, F32, device).requires_grad_() for shape in shapes]


def assert_same_gradients(ours, theirs, inputs):
    """`theirs` runs in float64."""
    y, wide = ours(*inputs), [tensor.detach().double().requires_grad_() for tensor in inputs]
    expected, direction = theirs(*wide), torch.randn_like(y)
    assert_matches(y.detach(), expected.detach(), 1e-5)
    pairs = zip(
        torch.autograd.grad(y, inputs, direction), torch.autograd.grad(expected, wide, direction.double()), strict=True
    )
    for gradient, wanted in pairs:
        assert_matches(gradient, wanted, 1e-4)


def swiglu(y):
    return F.silu(y[..., :4]) * y[..., 4:]


def causal(x, w, b, history):
    return F.silu(F.conv1d(torch.cat((history, x), -1), w[:, None], b, groups=len(w)))


def two_chunks(x, w, b, history):
    states, resume = history.clone(), indices([1], x.device)
    first = tw.causal_conv1d_varlen(x[0, :, :5], w, b, states, indices([0, 5], x.device), None, resume)
    return torch.cat((first[None], tw.causal_conv1d_update(x[..., 5:], states, w, b, "silu")), dim=-1)


def into_residual(x, w, r):
    out = r.clone()
    return tw.linear(x, w, residual=out, out=out)


GRADIENTS = {
    "matmul": (tw.matmul, torch.matmul, [(2, 3, 5), (2, 5, 4)]),
    "linear": (
        lambda x, w, b, r: tw.linear(x, w, b, activation="swiglu", residual=r),
        lambda x, w, b, r: swiglu(F.linear(x, w, b)) + r,
        [(2, 3, 5), (8, 5), (8,), (2, 3, 4)],
    ),
    "out": (into_residual, lambda x, w, r: x @ w.T + r, [(3, 5), (8, 5), (3, 8)]),
    "conv2d": (
        lambda x, w, b: tw.conv2d(x, w, b, 2, (1, 2), groups=2, activation="gelu"),
        lambda x, w, b: F.gelu(F.conv2d(x, w, b, 2, (1, 2), groups=2)),
        [(2, 4, 7, 6), (6, 2, 3, 3), (6,)],
    ),
    "conv1d": (two_chunks, causal, [(1, 6, 9), (6, 4), (6,), (1, 6, 3)]),
    "states": (
        lambda x: tw.causal_conv1d_varlen_states(x, indices([0, 2, 7], x.device), 3),
        lambda x: torch.stack((F.pad(x[:2].T, (1, 0)), x[4:].T)),
        [(7, 5)],
    ),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_gradients(device, name):
    ours, theirs, shapes = GRADIENTS[name]
    assert_same_gradients(ours, theirs, leaves(device, *shapes))


@pytest.mark.parametrize("name", ["linear", "conv2d", "out"])
def test_gradients_when_compiled(device, name):
    ours, theirs, shapes = GRADIENTS[name]
    assert_same_gradients(torch.compile(ours, fullgraph=True, backend="aot_eager"), theirs, leaves(device, *shapes))


def test_quantised_operations_have_no_gradient(device):
    x, w = normal((2, 32), BF16, device).requires_grad_(), normal((8, 32), BF16, device)
    codes, scale = tw.quantize_rows(w, I8)
    a, a_scale = tw.quantize_rows(x, I8)
    for y in (tw.linear(x, tw.quantize_weight(w, "nvfp4")), tw.scaled_linear(a, codes, a_scale, scale)):
        with pytest.raises(RuntimeError, match="quantised"):
            y.sum().backward()


def test_forward_mode_is_refused():
    x = torch.ones(2, 2)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="reverse-mode"):
        tw.matmul(x, forward_ad.make_dual(x, x))


def test_autograd_notices_writes(device):
    (w,), out = leaves(device, (4, 4)), torch.ones(4, 4, device=device)
    y = (w * out).sum()
    tw.matmul(w.detach(), w.detach(), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


def test_autocast_and_inference_mode(device):
    x, w = integers((3, 16), F32, device), integers((8, 16), F32, device).requires_grad_()
    with torch.autocast(device, BF16):
        y = tw.linear(x, w)
        assert tw.conv2d(x[:, None, None], w[:, None, None]).dtype == BF16
    assert y.dtype == BF16
    y.sum().backward()
    assert torch.equal(w.grad, x.sum(0).expand(8, 16))
    with torch.inference_mode():
        assert torch.equal(tw.linear(x, w, out=torch.empty(3, 8, device=device)), y.float())


def test_explain_sees_autocast_and_writes_nothing(device):
    x, (w,) = integers((3, 16), F32, device), leaves(device, (8, 16))
    out = torch.ones(3, 8, device=device, requires_grad=True)
    with torch.autocast(device, BF16):
        plan = tw.explain(tw.linear, weight=w, x=x.half(), out=out)
    assert plan == tw.explain(tw.linear, x.to(BF16), w.to(BF16), out=out)
    assert (out == 1).all()


def test_the_reference_compiles():
    x, w = normal((3, 8), F32, "cpu"), normal((8, 8), F32, "cpu")
    compiled = torch.compile(reference.linear, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(x, w, None, "swiglu"), swiglu(x @ w.T))


def test_meta_tensors():
    x = torch.empty(2, 3, 8, 8, device="meta")
    assert tw.linear(x, x[0, 0], activation="swiglu").shape == (2, 3, 8, 4)
    assert tw.conv2d(x, x[..., :3, :3], stride=2).shape == (2, 2, 3, 3)


def every_operation(x, w, packed, states, offsets, out):
    a, a_scale = tw.quantize_rows(x, torch.int8)
    q, scale = tw.quantize_rows(w, torch.int8)
    y = tw.linear(x, w, w[0], activation="relu") + tw.linear(x, packed, residual=x) + tw.matmul(x, w)
    tw.scaled_linear(a, q, a_scale, scale, out=out)
    image = tw.conv2d(x.view(-1, 2, 2, 8).permute(0, 3, 1, 2), w[:, :8, None, None], padding=1, out_dtype=torch.float32)
    filtered = tw.causal_conv1d_varlen(x.T, w[:, :4], None, states, offsets)
    step = tw.causal_conv1d_update(x[:1], states, w[:, :4], activation="silu")
    return y, image.flatten(1), filtered, step, tw.causal_conv1d_varlen_states(x, offsets, 2)


@torch.no_grad()
def test_compile_with_dynamic_rows(device):
    w = integers((32, 32), BF16, device, 1)
    packed, compiled = tw.quantize_weight(w, "nvfp4"), torch.compile(every_operation, fullgraph=True)
    for m in (5, 9, 40):
        x, results = integers((m, 32), BF16, device, 1), []
        for function in (every_operation, compiled):
            states, out = torch.ones(1, 32, 3, dtype=BF16, device=device), torch.empty(m, 32, device=device)
            torch._dynamo.mark_dynamic(x, 0)
            torch._dynamo.mark_dynamic(out, 0)
            with torch._dynamo.config.patch(error_on_recompile=m != 5):
                results.append((*function(x, w, packed, states, indices([0, m], device), out), states, out))
        torch.testing.assert_close(results[0][0], results[1][0], rtol=0.02, atol=0.25)  # the compiler fuses the sums
        assert all(map(torch.equal, results[0][1:], results[1][1:]))


def newer_formats(x, int4, fp8, codes, blocks):
    a, a_scale = tw.quantize_rows(x, torch.float8_e4m3fn, group_size=128)
    return tw.linear(x, int4), tw.linear(x, fp8, quantize_input="fp8"), tw.scaled_linear(a, codes, a_scale, blocks)


@torch.no_grad()
def test_compile_zero_points_and_block_scales(device):
    w, blocks = normal((136, 288), BF16, device), torch.rand(2, 3, device=device)
    order = torch.randperm(288, device=device) // 32
    int4 = tw.pack_weight(format="int4", group_index=order, **tw.quantize_weight(w, "int4").tensors())
    codes = w.to(torch.float8_e4m3fn)
    weights = int4, tw.pack_weight(codes, blocks, "fp8"), codes, blocks
    compiled = torch.compile(newer_formats, fullgraph=True, backend="aot_eager")
    for m in (5, 40):
        x = normal((m, 288), BF16, device)
        torch._dynamo.mark_dynamic(x, 0)
        with torch._dynamo.config.patch(error_on_recompile=m != 5):
            assert all(map(torch.equal, compiled(x, *weights), newer_formats(x, *weights)))


def test_compile_in_a_fresh_process():
    code = """
import tilewright as tw, torch
x = torch.ones(4, 4)
assert torch.compile(lambda x: tw.linear(x, x) + 1, fullgraph=True, backend="eager")(x).sum() == 80
"""
    assert subprocess.run([sys.executable, "-c", code], timeout=300).returncode == 0


def operator_arguments(device):
    x, w, bias, image, filters, states = leaves(device, (6, 32), (8, 32), (8,), (2, 4, 5, 5), (8, 4, 3, 3), (2, 6, 3))
    codes, scale, offsets = integers((8, 32), I8, device), torch.ones(8, device=device), indices([0, 2, 6], device)
    packed, taps = tw.quantize_weight(w.detach(), "fp8"), normal((6, 4), F32, device)
    varlen, update = (offsets, None, offsets[1:] > 0, None, "silu", -1, None, None), (None, None, None, -1, None, None)
    return {
        "matmul": (x, w.detach().T, *OPTIONS),
        "linear": (x, w, bias, "swiglu", None, *OPTIONS),
        "packed_linear": (x.detach().to(BF16), packed._storage, *packed._description, None, None, None, *OPTIONS),
        "scaled_linear": (codes, codes, scale, scale, None, "swiglu", None, *OPTIONS),
        "quantize_rows": (x.detach(), "int8", None),
        "conv2d": (
            image,
            filters.detach().to(memory_format=torch.channels_last),
            [2, 1, 0, 1, 1, 1, 1, 1, 1],
            bias,
            None,
            None,
            *OPTIONS,
        ),
        "causal_conv1d_varlen": (x, taps, None, states, *varlen),
        "causal_conv1d_varlen_": (x.detach(), taps, None, states.detach(), *varlen),
        "causal_conv1d_update": (x.detach().T[:2], taps, None, states, *update),
        "causal_conv1d_update_": (x.detach().T[:2], taps, None, states.detach(), *update),
        "causal_conv1d_varlen_states": (x, offsets, 3),
    }


@pytest.mark.parametrize("name", operator_arguments("cpu"))
def test_opcheck(device, name):
    results = torch.library.opcheck(getattr(torch.ops.tilewright, name).default, operator_arguments(device)[name])
    assert set(results.values()) == {"SUCCESS"}
