"""Inference kernels for any shape or stride: GEMM, quantised GEMM, conv2d and causal conv1d."""

from tilewright import compat
from tilewright._checkpoints import load_weight
from tilewright._models import accelerate, from_pretrained
from tilewright._native import version as __version__
from tilewright._ops import (
    Plan,
    causal_conv1d_update,
    causal_conv1d_varlen,
    causal_conv1d_varlen_states,
    conv2d,
    explain,
    linear,
    matmul,
    quantize_rows,
    scaled_linear,
)
from tilewright._weights import PackedWeight, pack_weight, quantize_weight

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
    "explain",
    "from_pretrained",
    "linear",
    "load_weight",
    "matmul",
    "pack_weight",
    "quantize_rows",
    "quantize_weight",
    "scaled_linear",
]
