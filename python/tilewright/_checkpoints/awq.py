"""AutoAWQ's "gemm" checkpoints."""

from __future__ import annotations

from tilewright._checkpoints import int4
from tilewright._checkpoints.dialect import (
    FLOATS,
    Arguments,
    Config,
    Dialect,
    Layer,
    Scheme,
    Stored,
    Tensors,
    entry,
    lower,
    matrix_shape,
    require_absent,
    require_one_of,
    require_shape,
)
from tilewright._frameworks import Tensor

# Column c of a word's eight is in this nibble.
_NIBBLE_OF_COLUMN = [0, 4, 1, 5, 2, 6, 3, 7]


def _unpacked(words: Tensor) -> Tensor:
    """Words run along N, which the result has as its rows."""
    rows = words.shape[0]
    return int4.nibbles(words).reshape(rows, -1, 8)[:, :, _NIBBLE_OF_COLUMN].reshape(rows, -1).T


class Awq(Dialect):
    method = "awq"
    own_keys = ("w_bit", "q_group_size")
    config_files = ("quant_config.json",)
    transposes_conv1d = True
    schemes = (
        Scheme(
            "int4",
            {
                "data": Stored("qweight", ("int32",)),
                "scale": Stored("scales", FLOATS),
                "zero_point": Stored("qzeros", ("int32",)),
            },
        ),
    )

    def __init__(self, config: Config) -> None:
        require_one_of("bits", entry(config, "bits", "w_bit", default=4), [4])
        # The other versions and back ends use the same names for other layouts.
        for key in ("version", "format", "checkpoint_format"):
            require_one_of(key, lower(entry(config, key, default="gemm")), ["gemm"])
        if lower(config.get("backend")).replace("_", "-") == "llm-awq":
            raise ValueError("config has backend 'llm-awq', whose layout is not supported")
        require_absent(config, "rotation", "adapter")
        self.group_size = entry(config, "group_size", "q_group_size", default=128)
        int4.require_group_size(self.group_size)

    def layer(self, stem: str, scheme: Scheme, tensors: Tensors) -> Layer:
        k, words = matrix_shape(stem + "qweight", tensors["qweight"])
        stored, groups = int4.group_counts(stem + "qweight", k, self.group_size)
        require_shape(stem + "scales", tensors["scales"], (stored, 8 * words))
        require_shape(stem + "qzeros", tensors["qzeros"], (stored, words))

        def convert(values: Tensors) -> Arguments:
            data, zero_point = int4.paired(_unpacked(values["qweight"])), _unpacked(values["qzeros"])
            arguments = {"data": data, "scale": values["scales"].T, "zero_point": zero_point}
            return int4.regrouped(stem + "qweight", arguments, self.group_size)

        return Layer("int4", (8 * words, k), (8 * words, groups), convert)
