"""The checkpoints that NVIDIA's ModelOpt exports."""

from __future__ import annotations

from tilewright._checkpoints import int4, scales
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
    objects_in,
    own_scheme,
    require_one_of,
)
from tilewright._formats import FORMATS

_INT4 = Scheme("int4", {"data": Stored("weight", ("uint8",)), "scale": Stored("weight_scale", FLOATS)})
_MXFP4 = own_scheme("mxfp4").but(data=Stored("weight", ("uint8",)))

# For each quant_algo: the format of its layers, and the group sizes that it may state.
_ALGORITHMS: dict[str, tuple[str, list[int]]] = {
    "FP8": ("fp8_dynamic", []),
    "FP8_PER_CHANNEL_PER_TOKEN": ("fp8_dynamic", []),
    "FP8_PB_WO": ("fp8", [128]),
    "W8A16": ("int8", []),
    "NVFP4": ("nvfp4", [16]),
    "W4A16_NVFP4": ("nvfp4", [16]),
    "MXFP4": ("mxfp4", [32]),
    "W4A16_MXFP4": ("mxfp4", [32]),
    "W4A16_AWQ": ("int4", []),
}


def _format_of(settings: Config) -> str:
    algorithm = require_one_of("quant_algo", lower(settings.get("quant_algo")).upper(), list(_ALGORITHMS))
    format, sizes = _ALGORITHMS[algorithm]
    if sizes:
        require_one_of(f"{algorithm} with group_size", settings.get("group_size") or sizes[0], sizes)
    if format == "int4":
        int4.require_group_size(entry(settings, "group_size", default=128))
        if settings.get("has_zero_point"):
            raise ValueError(f"config has {algorithm} with has_zero_point, which is not supported")
    return format


class ModelOpt(Dialect):
    method = "modelopt"
    aliases = ("modelopt_fp4", "modelopt_mixed")
    own_keys = ("quant_algo", "quantization")
    config_files = ("hf_quant_config.json",)
    schemes = (own_scheme("fp8"), own_scheme("int8"), own_scheme("nvfp4"), _MXFP4, _INT4)

    def __init__(self, config: Config) -> None:
        settings, self.blocks = objects_in(config, "quantization") or config, [scales.BLOCK]
        self.by_layer: dict[str, str] = {}
        if lower(settings.get("quant_algo")) == "mixed_precision":
            layers = objects_in(settings, "quantized_layers")
            self.by_layer = {name: _format_of(objects_in(layers, name)) for name in layers}
            self.formats = set(self.by_layer.values())
        elif settings.get("quant_algo") is None and entry(settings, "kv_cache_quant_algo", "kv_cache_scheme"):
            self.formats = set()
        else:
            self.formats = {_format_of(settings)}

    def layer(self, stem: str, scheme: Scheme, tensors: Tensors) -> Layer:
        stated = {self.by_layer[stem[:-1]]} if stem[:-1] in self.by_layer else self.formats
        formats = [format for format in stated if FORMATS[format].codes == scheme.format]
        if not formats:
            raise ValueError(f"{stem}weight is stored as {scheme.format}, which config's quant_algo does not give it")
        if scheme is _INT4:
            return self._int4_layer(stem, tensors)
        return super().layer(stem, scheme, tensors)._replace(format=formats[0] if len(formats) == 1 else scheme.format)

    def _int4_layer(self, stem: str, tensors: Tensors) -> Layer:
        pairs, k = matrix_shape(stem + "weight", tensors["weight"])
        n, groups = matrix_shape(stem + "weight_scale", tensors["weight_scale"])
        if n != 2 * pairs or k % groups:
            raise ValueError(f"{stem}weight_scale has shape {(n, groups)}, which does not fit a {2 * pairs, k} weight")

        def convert(values: Tensors) -> Arguments:
            # A byte holds two rows' codes, in two's complement.
            return {"data": int4.paired(int4.nibbles(values["weight"].T).T ^ 8), "scale": values["weight_scale"]}

        return Layer("int4", (n, k), (n, groups), convert)
