"""Reading one layer of a quantised checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tilewright._formats import FORMATS
from tilewright._frameworks import Tensor, dtype_name
from tilewright._weights import PackedWeight, as_float32, pack_weight

Config = Mapping[str, Any]
Block = tuple[int, ...]

METHOD = "tilewright"
_BLOCK = (128, 128)
_TALLEST_BLOCK, _NARROWEST_BLOCK = 256, 16


class Stored(NamedTuple):
    """How a checkpoint holds one of `pack_weight`'s arguments."""

    name: str
    dtypes: tuple[str, ...] = ()  # empty allows any
    inverted: bool = False
    optional: bool = False


class Scheme(NamedTuple):
    """The tensors of a layer, by `pack_weight`'s names for them."""

    format: str
    tensors: Mapping[str, Stored]


def _own_scheme(format: str) -> Scheme:
    parts = FORMATS[format].parts.items()
    return Scheme(
        format,
        {key: Stored(part.name, (part.dtype,) if part.dtype else (), optional=part.optional) for key, part in parts},
    )


def _variant(format: str, **tensors: Stored) -> Scheme:
    return Scheme(format, {**_own_scheme(format).tensors, **tensors})


OWN_SCHEMES = [_own_scheme(name) for name, format in FORMATS.items() if name == format.codes]
_SCHEMES = [
    *OWN_SCHEMES,
    _variant("fp8", scale=Stored("weight_scale_inv")),  # It multiplies, whatever its name says.
    _variant("fp8", data=Stored("weight", ("float8_e4m3fnuz",))),  # Packing says what is wrong with this type.
    _variant("mxfp4", scale=Stored("weight_scale", ("float8_e8m0fnu",))),
    _variant(
        "nvfp4", data=Stored("weight_packed", ("uint8",)), global_scale=Stored("weight_global_scale", inverted=True)
    ),
]

# These say how the producer would round activations or the attention cache, so the product is right without them.
_CALIBRATION = {
    *(f"{of}_{what}" for of in ("input", "output", "q", "k", "v") for what in ("scale", "zero_point", "global_scale")),
    *(f"{of}_quantizer._amax" for of in ("input", "output")),
    *("activation_scale", "input_scale_ub", "kv_scale", "prob_scale", "k_bias", "v_bias"),
}
_HARMLESS = {"bias", "weight_shape", *_CALIBRATION}


def _compressed_tensors_blocks(config: Config) -> list[Block]:
    for key in ("transform_config", "sparsity_config"):
        if config.get(key):
            raise ValueError(f"config has a {key}, which changes what the weights mean and is not supported")
    groups = [group for group in (config.get("config_groups") or {}).values() if isinstance(group, Mapping)]
    blocks = [(group.get("weights") or {}).get("block_structure") for group in groups]
    return [tuple(map(int, block.split("x") if isinstance(block, str) else block)) for block in blocks if block]


# For each quant_method that `load_weight` reads: the sizes of the scale blocks that its config states.
_DIALECTS: dict[str, Callable[[Config], list[Block]]] = {
    METHOD: lambda config: [_BLOCK],
    "compressed-tensors": _compressed_tensors_blocks,
    "fp8": lambda config: [tuple(config["weight_block_size"])] if config.get("weight_block_size") else [],
    "modelopt": lambda config: [_BLOCK],
}


def method_of(config: Config) -> Any:
    """The name of a quantization_config's dialect."""
    if config.get("load_in_4bit") or config.get("load_in_8bit"):
        return "bitsandbytes"
    return config.get("quant_method") or config.get("quantized_by") or ("modelopt" if "quant_algo" in config else None)


def _stated_blocks(config: Config | None) -> list[Block] | None:
    if config is None:
        return None
    if not isinstance(config, Mapping):
        raise TypeError(f"config is a {type(config).__name__} but must be the checkpoint's quantization_config, a dict")
    method = method_of(config)
    if not isinstance(method, str) or method not in _DIALECTS:
        raise ValueError(f"config has quant_method {method!r} but must have one of {', '.join(map(repr, _DIALECTS))}")
    return _DIALECTS[method](config)


def _checked_scale(name: str, scale: Tensor, n: int, k: int, blocks: list[Block] | None) -> Tensor:
    """Packing tells row scales from 128 x 128 block scales by shape, which other blocks can share with either."""
    shape = tuple(scale.shape)
    if len(shape) == 4 and shape[1] == shape[3] == 1:
        shape = shape[::2]
    if len(shape) != 2 or shape in ((1, 1), (n, 1)):
        return scale
    fitting = [block for block in blocks or () if shape == (-(-n // block[0]), -(-k // block[1]))]
    if other := [block for block in fitting if block != _BLOCK]:
        raise ValueError(f"{name} is for blocks of {other[0][0]} x {other[0][1]}, but only 128 x 128 are supported")
    if blocks is not None and not fitting and shape != (1, n):
        raise ValueError(
            f"{name} has shape {shape}, which fits neither the ({n}, {k}) weight's rows nor config's blocks"
        )
    if shape != (1, n) or fitting:
        return scale
    if blocks == []:
        return scale.reshape(n)
    if n <= _TALLEST_BLOCK and -(-k // _NARROWEST_BLOCK) >= n and n != -(-k // _BLOCK[1]):
        raise ValueError(
            f"{name} has shape {shape}, which could be for rows or for blocks other than 128 x 128. "
            f"If it is for rows, reshape it to ({n}, 1) or pass a config that has no blocks"
        )
    return scale


def scheme_of(layer: Mapping[str, Tensor], schemes: list[Scheme]) -> Scheme | None:
    """The scheme that has exactly these names and types."""
    for scheme in schemes:
        stored = [each for each in scheme.tensors.values() if each.name in layer or not each.optional]
        if set(layer) == {each.name for each in stored} and all(
            not each.dtypes or dtype_name(layer[each.name].dtype) in each.dtypes for each in stored
        ):
            return scheme
    return None


def describe(tensors: Mapping[str, Tensor], stem: str) -> str:
    names = sorted(tensors)[:16]
    return ", ".join(f"{stem}{name} ({dtype_name(tensors[name].dtype)})" for name in names) or "no such names"


def load_weight(
    tensors: Mapping[str, Tensor], prefix: str, *, gated: bool = False, config: Config | None = None
) -> PackedWeight:
    """Packs the layer `prefix` of a checkpoint, whose scheme is told by its tensors' names and types.

    `config` is the checkpoint's quantization_config, as a dict. It settles what the shapes of scales leave open.
    """
    if not hasattr(tensors, "items"):
        raise TypeError(f"tensors is a {type(tensors).__name__} but must be a mapping from names to tensors")
    if not isinstance(prefix, str):
        raise TypeError(f"prefix is {prefix!r} but must be a layer's name")
    blocks = _stated_blocks(config)
    stem = prefix if not prefix or prefix.endswith(".") else prefix + "."
    names = [name.removeprefix(stem) for name in tensors if isinstance(name, str) and name.startswith(stem)]
    layer = {name: tensors[stem + name] for name in names if name not in _HARMLESS}
    for name, tensor in layer.items():
        if not hasattr(tensor, "dtype"):
            came = "None" if tensor is None else f"a {type(tensor).__name__}"
            raise TypeError(f"tensors[{stem + name!r}] is {came} but must be a tensor")
    scheme = scheme_of(layer, _SCHEMES)
    # Zeros mean nothing to a format without zero points, and are real ones to a format that has them.
    if scheme is None and "weight_zero_point" in layer and not (layer["weight_zero_point"] != 0).any():
        del layer["weight_zero_point"]
        scheme = scheme_of(layer, _SCHEMES)
    if scheme is None:
        raise ValueError(
            f"tensors has no {', '.join(own.format for own in OWN_SCHEMES)} weight under prefix {prefix!r}, or has "
            f"more tensors there that could change what it means; found {describe(layer, stem)}"
        )
    arguments = {}
    for key, stored in scheme.tensors.items():
        if stored.name in layer:
            arguments[key] = 1 / as_float32(layer[stored.name]) if stored.inverted else layer[stored.name]
    if not FORMATS[scheme.format].has_group_scales and len(arguments["data"].shape) in (2, 3):
        *experts, n, k = arguments["data"].shape
        name, scale = stem + scheme.tensors["scale"].name, arguments["scale"]
        if not experts:
            arguments["scale"] = _checked_scale(name, scale, n, k, blocks)
        elif len(scale.shape) > 2 and scale.shape[0] > 0:
            arguments["scale"] = scale.reshape(scale.shape[0], *_checked_scale(name, scale[0], n, k, blocks).shape)
    return pack_weight(format=scheme.format, gated=gated, **arguments)
