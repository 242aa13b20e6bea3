"""gpt-oss's checkpoints, in which only the stacks of experts are quantised."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar

from tilewright._checkpoints import arrays
from tilewright._checkpoints.dialect import Arguments, Dialect, Layer, Scheme, Stored, Tensors, require_shape
from tilewright._frameworks import Tensor

_BLOCK_BYTES = 16


def _gate_first(stack: Tensor) -> Tensor:
    return arrays.namespace(stack).concatenate([stack[:, 0::2], stack[:, 1::2]], 1)


class Mxfp4(Dialect):
    method = "mxfp4"
    stack_suffixes: ClassVar[Mapping[str, str]] = {"_blocks": "blocks", "_scales": "scales"}
    schemes = (Scheme("mxfp4", {"data": Stored("blocks", ("uint8",)), "scale": Stored("scales", ("uint8",))}),)

    def layer(self, stem: str, scheme: Scheme, tensors: Tensors) -> Layer:
        name, shape = stem[:-1], tuple(tensors["blocks"].shape)
        if len(shape) != 4 or shape[3] != _BLOCK_BYTES:
            raise ValueError(f"{name}_blocks has shape {shape} but must have (E, N, K / 32, 16)")
        require_shape(f"{name}_scales", tensors["scales"], shape[:3])
        experts, n, groups = shape[:3]

        def convert(values: Tensors) -> Arguments:
            arguments = {"data": values["blocks"].reshape(experts, n, groups * _BLOCK_BYTES), "scale": values["scales"]}
            # Gate and up rows alternate. OpenAI's own files call this stack mlp1_weight.
            is_gated = name.endswith(("gate_up_proj", "mlp1_weight"))
            return {key: _gate_first(stack) for key, stack in arguments.items()} if is_gated else arguments

        return Layer("mxfp4", (experts, n, 2 * _BLOCK_BYTES * groups), shape[:3], convert)
