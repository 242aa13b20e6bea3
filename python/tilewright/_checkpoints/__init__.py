"""Reading one layer of a quantised checkpoint. Each dialect has a module here, and a place in `DIALECTS`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tilewright._checkpoints import int4
from tilewright._checkpoints.awq import Awq
from tilewright._checkpoints.compressed_tensors import CompressedTensors
from tilewright._checkpoints.dialect import Arguments, Config, Dialect, lower
from tilewright._checkpoints.fp8 import Fp8
from tilewright._checkpoints.gptq import Gptq
from tilewright._checkpoints.modelopt import ModelOpt
from tilewright._checkpoints.mxfp4 import Mxfp4
from tilewright._checkpoints.own import METHOD, Own, Unstated
from tilewright._formats import FORMATS
from tilewright._frameworks import Tensor
from tilewright._weights import PackedWeight, pack_weight

__all__ = ["DIALECTS", "METHOD", "dialect_of", "load_weight", "method_of", "pack"]

DIALECTS: dict[str, type[Dialect]] = {
    each.method: each for each in (Awq, CompressedTensors, Fp8, Gptq, ModelOpt, Mxfp4, Own)
}


def method_of(config: Config) -> str | None:
    """The name of a quantization_config's dialect. Older configs have none, and are told by their keys."""
    if config.get("load_in_4bit") or config.get("load_in_8bit"):
        return "bitsandbytes"
    if named := config.get("quant_method") or config.get("quantized_by"):
        return next((method for method, each in DIALECTS.items() if lower(named) in each.aliases), lower(named))
    return next((method for method, each in DIALECTS.items() if any(key in config for key in each.own_keys)), None)


def dialect_of(config: Any) -> Dialect:
    """Refuses whatever the config alone shows that no format can hold."""
    if not isinstance(config, Mapping):
        raise TypeError(f"config is a {type(config).__name__} but must be the checkpoint's quantization_config, a dict")
    method = method_of(config)
    if method is None or method not in DIALECTS:
        raise ValueError(f"config has quant_method {method!r} but must have one of {', '.join(map(repr, DIALECTS))}")
    return DIALECTS[method](config)


def pack(format: str, arguments: Arguments, gated: bool = False) -> PackedWeight:
    """A group index that is already in order is dropped, since any index costs each product a gather."""
    if "group_index" in arguments and int4.is_in_order(arguments["group_index"], arguments["scale"]):
        arguments = {key: tensor for key, tensor in arguments.items() if key != "group_index"}
    return pack_weight(format=FORMATS[format].codes, gated=gated, **arguments)


def load_weight(
    tensors: Mapping[str, Tensor], prefix: str, *, gated: bool = False, config: Config | None = None
) -> PackedWeight:
    """Packs the layer or the stack of experts `prefix` of a checkpoint. Its codes are never rounded again.

    `config` is the checkpoint's quantization_config, as a dict. Without it, only schemes that the tensors' names and
    types show for certain are read.
    """
    if not hasattr(tensors, "items"):
        raise TypeError(f"tensors is a {type(tensors).__name__} but must be a mapping from names to tensors")
    if not isinstance(prefix, str):
        raise TypeError(f"prefix is {prefix!r} but must be a layer's name")
    dialect, name = Unstated({}) if config is None else dialect_of(config), prefix.removesuffix(".")
    parts = {key: dialect.part_of(key, name) for key in tensors if isinstance(key, str)}
    stored = {part: tensors[key] for key, part in parts.items() if part is not None}
    layer = dialect.inspect(name, stored)
    return pack(layer.format, layer.convert(stored), gated)
