"""Fine-grained FP8, as DeepSeek, Qwen and transformers write it, and its older form with one scale for a tensor."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar

from tilewright._checkpoints import arrays, scales
from tilewright._checkpoints.dialect import (
    Arguments,
    Config,
    Dialect,
    Layer,
    Scheme,
    Stored,
    Tensors,
    entry,
    lower,
    own_scheme,
    require_one_of,
)

# The scale multiplies, whatever its name says.
INVERSE_NAMED = own_scheme("fp8").but(scale=Stored("weight_scale_inv"))

# DeepSeek-V4's experts are pairs of E2M1 codes, typed int8.
_FP4 = [
    Scheme("mxfp4", {"data": Stored("weight", ("int8",)), "scale": Stored(name, ("float8_e8m0fnu", "uint8"))})
    for name in ("scale", "weight_scale_inv")
]


class Fp8(Dialect):
    method = "fp8"
    stack_suffixes: ClassVar[Mapping[str, str]] = {
        "": "weight",
        "_scale_inv": "weight_scale_inv",
        "_activation_scale": "activation_scale",
    }
    schemes = (INVERSE_NAMED, own_scheme("fp8"), own_scheme("fp8").but(scale=Stored("scale")), *_FP4)

    def __init__(self, config: Config) -> None:
        require_one_of("fmt", lower(entry(config, "fmt", default="e4m3")), ["e4m3"])
        require_one_of("scale_fmt", lower(entry(config, "scale_fmt", default="float")), ["float", "ue8m0"])
        scheme = lower(entry(config, "activation_scheme", default="dynamic"))
        require_one_of("activation_scheme", scheme, ["dynamic", "static"])
        self.blocks = scales.stated_blocks("weight_block_size", config.get("weight_block_size", scales.BLOCK))

    def layer(self, stem: str, scheme: Scheme, tensors: Tensors) -> Layer:
        layer = super().layer(stem, scheme, tensors)
        if scheme.format == "fp8":
            return layer._replace(format="fp8_dynamic")

        def convert(values: Tensors) -> Arguments:
            return layer.convert(values) | {"data": arrays.view(values["weight"], "uint8")}

        return layer._replace(convert=convert)
