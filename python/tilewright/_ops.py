"""Pickles from release 0.1.0 name the operations and `Plan` through this module."""

from tilewright._explain import Plan, explain
from tilewright.ops.causal_conv1d_update import causal_conv1d_update
from tilewright.ops.causal_conv1d_varlen import causal_conv1d_varlen
from tilewright.ops.causal_conv1d_varlen_states import causal_conv1d_varlen_states
from tilewright.ops.conv2d import conv2d
from tilewright.ops.linear import linear
from tilewright.ops.matmul import matmul
from tilewright.ops.quantize_rows import quantize_rows
from tilewright.ops.scaled_linear import scaled_linear

__all__ = [
    "Plan",
    "causal_conv1d_update",
    "causal_conv1d_varlen",
    "causal_conv1d_varlen_states",
    "conv2d",
    "explain",
    "linear",
    "matmul",
    "quantize_rows",
    "scaled_linear",
]
