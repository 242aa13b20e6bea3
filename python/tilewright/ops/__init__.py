"""The registry of operations. Each is one module, with its signature, schema, fake, reference, checks and benchmarks.

`torch.ops.tilewright`, `explain`, `tilewright check` and `tilewright bench` all find the operations here.
"""

from tilewright.ops import (
    causal_conv1d_update,
    causal_conv1d_varlen,
    causal_conv1d_varlen_states,
    conv2d,
    conv2d_group_norm,
    conv3d,
    group_norm,
    grouped_linear,
    linear,
    matmul,
    moe,
    quantize_rows,
    rms_norm,
    rotary_embedding,
    scaled_linear,
    softmax_top_k,
)

OPS = {
    module.OP.name: module.OP
    for module in (
        matmul,
        linear,
        scaled_linear,
        quantize_rows,
        grouped_linear,
        moe,
        softmax_top_k,
        rms_norm,
        group_norm,
        rotary_embedding,
        conv2d,
        conv2d_group_norm,
        conv3d,
        causal_conv1d_varlen,
        causal_conv1d_update,
        causal_conv1d_varlen_states,
    )
}
