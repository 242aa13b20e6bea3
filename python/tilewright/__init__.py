"""Inference kernels for any shape or stride: GEMM, quantised GEMM, experts, norms, convolutions and causal conv1d."""

from tilewright import compat
from tilewright._checkpoints import load_weight
from tilewright._explain import Plan, explain
from tilewright._models import accelerate, from_pretrained
from tilewright._native import version as __version__
from tilewright._weights import PackedWeight, pack_weight, quantize_weight
from tilewright.ops.causal_conv1d_update import causal_conv1d_update
from tilewright.ops.causal_conv1d_varlen import causal_conv1d_varlen
from tilewright.ops.causal_conv1d_varlen_states import causal_conv1d_varlen_states
from tilewright.ops.conv2d import conv2d
from tilewright.ops.conv2d_group_norm import conv2d_group_norm
from tilewright.ops.conv3d import conv3d
from tilewright.ops.group_norm import group_norm
from tilewright.ops.grouped_linear import grouped_linear
from tilewright.ops.linear import linear
from tilewright.ops.matmul import matmul
from tilewright.ops.moe import moe
from tilewright.ops.quantize_rows import quantize_rows
from tilewright.ops.rms_norm import rms_norm
from tilewright.ops.rotary_embedding import rotary_embedding
from tilewright.ops.scaled_linear import scaled_linear
from tilewright.ops.softmax_top_k import softmax_top_k

__all__ = [
    "PackedWeight",
    "Plan",
    "__version__",
    "accelerate",
    "causal_conv1d_update",
    "causal_conv1d_varlen",
    "causal_conv1d_varlen_states",
    "compat",
    "conv2d",
    "conv2d_group_norm",
    "conv3d",
    "explain",
    "from_pretrained",
    "group_norm",
    "grouped_linear",
    "linear",
    "load_weight",
    "matmul",
    "moe",
    "pack_weight",
    "quantize_rows",
    "quantize_weight",
    "rms_norm",
    "rotary_embedding",
    "scaled_linear",
    "softmax_top_k",
]
