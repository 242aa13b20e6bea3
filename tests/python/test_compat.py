import inspect
import pathlib
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from helpers import F32, assert_matches, indices, laid_out, normal

from tilewright.compat.causal_conv1d import causal_conv1d_fn, causal_conv1d_update, cpp_functions
from tilewright.compat.causal_conv1d.causal_conv1d_interface import causal_conv1d_ref


def plain(x, w, bias, history=None):
    joined = F.pad(x, (w.shape[1] - 1, 0)) if history is None else torch.cat((history, x), dim=-1)
    return F.silu(F.conv1d(joined.double(), w[:, None].double(), bias.double(), groups=len(w)))


def operands(device, length=11):
    return [normal(shape, F32, device) for shape in [(2, 6, length), (6, 4), (6,), (2, 6, 3)]]


def test_signatures():
    assert " ".join(inspect.signature(causal_conv1d_fn).parameters) == (
        "x weight bias seq_idx initial_states return_final_states final_states_out activation"
    )
    assert " ".join(inspect.signature(causal_conv1d_update).parameters) == (
        "x conv_state weight bias activation cache_seqlens conv_state_indices"
    )


@pytest.mark.parametrize("function", [causal_conv1d_fn, causal_conv1d_ref])
@pytest.mark.parametrize("layout", ["dense", "transposed", "odd"])
@pytest.mark.parametrize("length", [2, 11])
def test_initial_and_final_states(device, length, layout, function):
    x, w, bias, initial = operands(device, length)
    x, before, final = laid_out(x, layout), initial.clone(), torch.empty_like(initial)
    assert_matches(function(x, w, bias, activation="swish"), plain(x, w, bias), 1e-5)
    y, states = function(
        x, w, bias, initial_states=initial, return_final_states=True, final_states_out=final, activation="silu"
    )
    assert_matches(y, plain(x, w, bias, initial), 1e-5)
    assert states is final
    assert torch.equal(final, torch.cat((before, x), dim=-1)[..., -3:])
    assert torch.equal(initial, before)


def by_pieces(x, w, bias):
    first = [plain(piece, w, bias) for piece in x[:1].split([2, 5, 4], dim=-1)]
    return torch.cat((torch.cat(first, dim=-1), F.pad(plain(x[1:, :, :8], w, bias), (0, 3))))


def test_seq_idx_and_its_gradients(device):
    inputs = [tensor.requires_grad_() for tensor in operands(device)[:3]]
    ids = indices([[0] * 2 + [1] * 5 + [2] * 4, [2] * 8 + [-1] * 3], device)
    y, expected = causal_conv1d_fn(*inputs, seq_idx=ids, activation="silu"), by_pieces(*inputs)
    assert_matches(y.detach(), expected.detach(), 1e-5)
    torch.testing.assert_close(
        torch.autograd.grad(y.square().sum(), inputs),
        torch.autograd.grad(expected.square().sum(), inputs),
        rtol=1e-4,
        atol=1e-4,
    )


def test_gradients_flow_through_both_states(device):
    x, w, bias, initial = inputs = [tensor.requires_grad_() for tensor in operands(device, 2)]
    y, final = causal_conv1d_fn(x, w, bias, None, initial, True, activation="silu")
    expected = plain(*inputs).sum() + torch.cat((initial, x), dim=-1)[..., -3:].square().sum()
    torch.testing.assert_close(
        torch.autograd.grad(y.sum() + final.square().sum(), inputs),
        torch.autograd.grad(expected, inputs),
        rtol=1e-4,
        atol=1e-4,
    )


@pytest.mark.parametrize("layout", ["dense", "transposed"])
@pytest.mark.parametrize("feature", ["plain", "seq_idx", "states"])
def test_results_may_be_written_in_place(device, feature, layout):
    x, w, bias, initial = operands(device)
    x, w = laid_out(x, layout), w.requires_grad_()
    extras = {
        "plain": {},
        "seq_idx": {"seq_idx": indices([[0] * 11] * 2, device)},
        "states": {"initial_states": initial, "return_final_states": True},
    }[feature]
    y = causal_conv1d_fn(x, w, bias, activation="silu", **extras)
    if feature == "states":
        y, final = y
        final += 1
    y *= 2
    expected = 2 * plain(x, w, bias, extras.get("initial_states"))
    assert_matches(y.detach(), expected.detach(), 1e-5)
    assert_matches(torch.autograd.grad(y.sum(), w)[0], torch.autograd.grad(expected.sum(), w)[0].double(), 1e-4)


def test_float_seq_idx_is_named():
    with pytest.raises(TypeError, match=r"seq_idx is torch\.float32"):
        causal_conv1d_fn(*operands("cpu")[:3], seq_idx=torch.zeros(2, 11))


def test_cpp_functions_with_states(device):
    x, w, bias, initial = inputs = [tensor.requires_grad_() for tensor in operands(device, 2)]
    expected, expected_final = plain(*inputs), torch.cat((initial, x), dim=-1)[..., -3:]
    final, states = torch.full_like(initial, torch.nan), initial.detach().clone()
    forward = cpp_functions.causal_conv1d_fwd_function(x, w, bias, None, initial, final, True)
    update = cpp_functions.causal_conv1d_update_function(x, states, w, bias, True, None, None)
    for y, after in ((forward, final), (update, states)):
        assert not y.requires_grad
        assert_matches(y, expected.detach(), 1e-5)
        assert torch.equal(after, expected_final)
    dout, dfinal = torch.randn_like(x), torch.randn_like(initial)
    found = cpp_functions.causal_conv1d_bwd_function(x, w, bias, dout, None, initial, dfinal, None, True, True)
    wanted = torch.autograd.grad((expected, expected_final), inputs, (dout.double(), dfinal))
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)


def test_cpp_functions_as_mamba_ssm_calls_them(device):
    """Its x and dx are channel-last slices of wider tensors, and it calls from inside an autograd function."""
    x, w, bias = inputs = [tensor.requires_grad_() for tensor in operands(device)[:3]]
    ids = indices([[0] * 2 + [1] * 5 + [2] * 4, [2] * 8 + [-1] * 3], device)
    wide = torch.full((2, 11, 9), torch.nan, device=device)
    dx, dout, expected = wide[..., :6].mT, torch.randn_like(x), by_pieces(*inputs)
    with torch.no_grad():
        y = cpp_functions.causal_conv1d_fwd_function(x, w, bias, ids, None, None, True)
        found = cpp_functions.causal_conv1d_bwd_function(x, w, bias, dout, ids, None, None, dx, False, True)
    assert_matches(y, expected.detach(), 1e-5)
    assert found[0] is dx
    assert wide[..., 6:].isnan().all()
    wanted = torch.autograd.grad(expected, inputs, dout.double())
    torch.testing.assert_close(found, (*wanted, None), rtol=1e-4, atol=1e-4)


def test_install_provides_the_submodules_and_warns_if_it_is_late():
    """It changes `sys.modules`, so it has a process of its own."""
    program = """
import sys, types, warnings, pytest, tilewright as tw
model = sys.modules["early_model"] = types.ModuleType("early_model")
exec("try: from causal_conv1d import causal_conv1d_fn\\nexcept ImportError: causal_conv1d_fn = None", vars(model))
with pytest.warns(UserWarning, match="after the import of early_model"):
    tw.compat.install()
warnings.simplefilter("error")
tw.compat.install()
from causal_conv1d.cpp_functions import (
    causal_conv1d_bwd_function, causal_conv1d_fwd_function, causal_conv1d_update_function)
from causal_conv1d.causal_conv1d_interface import causal_conv1d_fn, causal_conv1d_update
from causal_conv1d.causal_conv1d_varlen import causal_conv1d_varlen_states
assert causal_conv1d_fn is tw.compat.causal_conv1d.causal_conv1d_fn
assert causal_conv1d_update is tw.compat.causal_conv1d.causal_conv1d_update
assert causal_conv1d_varlen_states is tw.causal_conv1d_varlen_states
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=600)


def test_transformers_generates_the_same_tokens(device):
    """The stand-in must be installed before the models are imported, so each side has a process of its own."""
    pytest.importorskip("transformers")
    script = pathlib.Path(__file__).with_name("generate_with_conv1d.py")
    runs = [
        subprocess.Popen([sys.executable, script, device, mode], stdout=subprocess.PIPE, text=True)
        for mode in ("stock", "tilewright")
    ]
    stock, ours = (run.communicate(timeout=600)[0] for run in runs)
    assert [run.returncode for run in runs] == [0, 0]
    assert len(stock.splitlines()) == 3
    assert ours == stock
