"""What each operation means, in PyTorch. It shares no code with the kernels, rounds nothing and changes no argument.

Give it float64 tensors to get the oracle that tests use. Gradients are taken through the same functions. Each is
written beside its operation, in `tilewright.ops`.
"""

from tilewright.ops import _activations
from tilewright.ops._conv import reference as conv2d
from tilewright.ops._conv import reference as conv3d
from tilewright.ops._formats import E2M1, SCALE_BLOCK, dequantize
from tilewright.ops._gemm import epilogue
from tilewright.ops.causal_conv1d_update import reference as causal_conv1d_update
from tilewright.ops.causal_conv1d_varlen import reference as causal_conv1d_varlen
from tilewright.ops.causal_conv1d_varlen_states import reference as causal_conv1d_varlen_states
from tilewright.ops.conv2d_group_norm import reference as conv2d_group_norm
from tilewright.ops.group_norm import reference as group_norm
from tilewright.ops.grouped_linear import reference as grouped_linear
from tilewright.ops.linear import reference as linear
from tilewright.ops.matmul import reference as matmul
from tilewright.ops.moe import reference as moe
from tilewright.ops.quantize_rows import reference as quantize_rows
from tilewright.ops.rms_norm import reference as rms_norm
from tilewright.ops.rotary_embedding import reference as rotary_embedding
from tilewright.ops.scaled_linear import reference as scaled_linear
from tilewright.ops.softmax_top_k import reference as softmax_top_k

ACTIVATIONS = {name: activation.apply for name, activation in _activations.ACTIVATIONS.items()}

__all__ = [
    "ACTIVATIONS",
    "E2M1",
    "SCALE_BLOCK",
    "causal_conv1d_update",
    "causal_conv1d_varlen",
    "causal_conv1d_varlen_states",
    "conv2d",
    "conv2d_group_norm",
    "conv3d",
    "dequantize",
    "epilogue",
    "group_norm",
    "grouped_linear",
    "linear",
    "matmul",
    "moe",
    "quantize_rows",
    "rms_norm",
    "rotary_embedding",
    "scaled_linear",
    "softmax_top_k",
]
