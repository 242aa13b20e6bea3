import pytest
import torch

import tilewright as tw

x, w, image = torch.ones(4, 8), torch.ones(6, 8), torch.ones(1, 4, 5, 5)
codes, one, filters = torch.ones(4, 8, dtype=torch.int8), torch.ones(()), torch.ones(6, 4, 3, 3)
taps, offsets = torch.ones(4, 3), torch.tensor([0, 8])
square = torch.ones(8, 8)

CASES = [
    (TypeError, "x is a list", lambda: tw.linear([1.0], w)),
    (TypeError, "weight is None", lambda: tw.linear(x, None)),
    (TypeError, "bias is a float", lambda: tw.linear(x, w, 1.0)),
    (TypeError, "bias is a float", lambda: tw.linear(x, torch.nn.Parameter(w), 1.0)),
    (TypeError, "x is float64 but must be float32, float16 or bfloat16", lambda: tw.linear(x.double(), w.double())),
    (TypeError, "weight is float16 but must be float32", lambda: tw.linear(x, w.half())),
    (TypeError, "x cannot be read", lambda: tw.linear(x.to_sparse(), w)),
    (TypeError, "out_dtype is int8", lambda: tw.linear(x, w, out_dtype=torch.int8)),
    (TypeError, "out_dtype is 'complex64'", lambda: tw.linear(x, w, out_dtype=torch.complex64)),
    (TypeError, "out is float32 but must be float16", lambda: tw.linear(x, w, out=x[:, :6] * 1, out_dtype=torch.half)),
    (TypeError, "algo is 3", lambda: tw.linear(x, w, algo=3)),
    (TypeError, "x is float32 but must be float16 or bfloat16", lambda: tw.linear(x, tw.quantize_weight(w, "fp8"))),
    (ValueError, r"x has shape \(4, 7\) but must be \(\.\.\., 8\)", lambda: tw.linear(x[:, :7], w)),
    (ValueError, r"x has shape \(\)", lambda: tw.linear(one, w)),
    (ValueError, "x has 9 axes", lambda: tw.linear(torch.ones((1,) * 8 + (8,)), w)),
    (ValueError, r"bias has shape \(5\) but must be \(6\)", lambda: tw.linear(x, w, torch.ones(5))),
    (ValueError, "residual has shape", lambda: tw.linear(x, w, residual=x)),
    (ValueError, r"out has shape \(4, 8\) but must be \(4, 6\)", lambda: tw.linear(x, w, out=x * 1)),
    (ValueError, "activation is 'tanh' but must be one of relu", lambda: tw.linear(x, w, activation="tanh")),
    (ValueError, "swiglu.*has 5", lambda: tw.linear(x, w[:5], activation="swiglu")),
    (ValueError, "precision is 'high'", lambda: tw.linear(x, w, precision="high")),
    (ValueError, "algo 'hopper' cannot run.*These can", lambda: tw.linear(x, w, algo="hopper")),
    (ValueError, "algo 'direct:nothing' cannot run", lambda: tw.linear(x, w, algo="direct:nothing")),
    (ValueError, "out is written, so it must not overlap x", lambda: tw.linear(x, square, out=x)),
    (ValueError, "must not overlap x", lambda: tw.linear(x, torch.nn.Parameter(square), out=x)),
    (ValueError, "must not overlap residual", lambda: tw.linear(x, x, residual=square[:4, :4], out=square[1:5, :4])),
    (ValueError, "memory of its own", lambda: tw.linear(x, w, out=torch.ones(6).expand(4, 6))),
    (ValueError, "second to last", lambda: tw.matmul(x, w)),
    (
        ValueError,
        r"\(2, 4, 8\) and b \(3, 8, 8\), whose batch axes do not broadcast",
        lambda: tw.matmul(x.expand(2, 4, 8), square.expand(3, 8, 8)),
    ),
    (TypeError, "a is float32", lambda: tw.scaled_linear(x, codes, one, one)),
    (TypeError, "FNUZ", lambda: tw.scaled_linear(codes.view(torch.float8_e4m3fnuz), codes, one, one)),
    (TypeError, "a_scale is float16", lambda: tw.scaled_linear(codes, codes, one.half(), one)),
    (ValueError, r"a_scale has shape \(3\)", lambda: tw.scaled_linear(codes, codes, torch.ones(3), one)),
    (ValueError, r"weight_scale has shape \(2, 2\)", lambda: tw.scaled_linear(codes, codes, one, torch.ones(2, 2))),
    (TypeError, "dtype is float16", lambda: tw.quantize_rows(x, torch.half)),
    (ValueError, "larger than the padded image", lambda: tw.conv2d(image, filters, dilation=3)),
    (ValueError, "stride is 0", lambda: tw.conv2d(image, filters, stride=0)),
    (TypeError, r"stride is 1\.5", lambda: tw.conv2d(image, filters, stride=1.5)),
    (TypeError, "dilation is None", lambda: tw.conv2d(image, filters, dilation=None)),
    (TypeError, "dilation is None", lambda: tw.conv2d(image, filters, padding="same", dilation=None)),
    (TypeError, r"dilation is 1\.5", lambda: tw.conv2d(image, filters, padding="same", dilation=1.5)),
    (TypeError, "stride is None", lambda: tw.conv2d(image, filters, padding="same", stride=None)),
    (TypeError, "groups is None", lambda: tw.conv2d(image, torch.nn.Parameter(filters), groups=None)),
    (ValueError, "padding is -1", lambda: tw.conv2d(image, filters, padding=-1)),
    (ValueError, "padding is 'full'", lambda: tw.conv2d(image, filters, padding="full")),
    (ValueError, r"padding is \(1, 2, 3\)", lambda: tw.conv2d(image, filters, padding=(1, 2, 3))),
    (ValueError, "needs stride 1", lambda: tw.conv2d(image, filters, stride=2, padding="same")),
    (ValueError, "groups is 3, which does not divide", lambda: tw.conv2d(image, filters, groups=3)),
    (ValueError, "must have 2 input channels", lambda: tw.conv2d(image, filters, groups=2)),
    (ValueError, "swiglu", lambda: tw.conv2d(image, filters, activation="swiglu")),
    (ValueError, "from 1 to 8", lambda: tw.causal_conv1d_varlen(x, torch.ones(4, 9), None, None, offsets)),
    (ValueError, "Z at least 2", lambda: tw.causal_conv1d_varlen(x, taps, None, torch.ones(1, 4, 1), offsets)),
    (TypeError, "query_start_loc is float32", lambda: tw.causal_conv1d_varlen(x, taps, None, None, offsets.float())),
    (ValueError, "silu or none", lambda: tw.causal_conv1d_varlen(x, taps, None, None, offsets, activation="relu")),
    (ValueError, "must not overlap x", lambda: tw.causal_conv1d_varlen(x, taps, None, None, offsets, out=x)),
    (ValueError, "activation is True but must be silu", lambda: tw.causal_conv1d_update(x.T, None, taps, None, True)),
    (ValueError, "too few for 8", lambda: tw.causal_conv1d_update(x.T, torch.ones(2, 4, 2), taps)),
    (ValueError, "state_len is -1", lambda: tw.causal_conv1d_varlen_states(x.T, offsets, -1)),
    (ValueError, "op is 'gemm'", lambda: tw.explain("gemm", x, w)),
]


@pytest.mark.parametrize(("error", "message", "call"), CASES, ids=[case[1] for case in CASES])
def test_bad_input_is_named(error, message, call):
    with pytest.raises(error, match=message):
        call()


def test_a_refused_call_leaves_its_output_alone(device):
    out = torch.full((4, 6), 7.0, device=device)
    for options in ({"algo": "nothing"}, {"activation": "nothing"}, {"bias": out[0]}):
        with pytest.raises(ValueError, match=r"nothing|overlap"):
            tw.linear(x.to(device), w.to(device), out=out, **options)
    assert (out == 7).all()
