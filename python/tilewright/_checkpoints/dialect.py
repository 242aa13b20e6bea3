"""What a dialect states: the config that names it, its tensors, and their way into a format."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

from tilewright._checkpoints import scales
from tilewright._formats import FORMATS
from tilewright._frameworks import Tensor, dtype_name
from tilewright._weights import as_float32

Config: TypeAlias = Mapping[str, Any]
Tensors: TypeAlias = Mapping[str, Tensor]  # by a checkpoint's names for them, without the layer's
Arguments: TypeAlias = dict[str, Tensor]  # by `pack_weight`'s names for them

FLOATS = ("float16", "bfloat16", "float32")

# These say how the producer would round activations or the attention cache, so the product is right without them.
CALIBRATION = {
    *(f"{of}_{what}" for of in ("input", "output", "q", "k", "v") for what in ("scale", "zero_point", "global_scale")),
    *(f"{of}_quantizer._amax" for of in ("input", "output")),
    *("activation_scale", "input_scale_ub", "kv_scale", "prob_scale", "k_bias", "v_bias"),
}
_HARMLESS = {"bias", "weight_shape", *CALIBRATION}
_ZERO_POINT = "weight_zero_point"


class Stored(NamedTuple):
    """How a checkpoint holds one of `pack_weight`'s arguments."""

    name: str
    dtypes: tuple[str, ...] = ()  # empty allows any
    optional: bool = False


class Scheme(NamedTuple):
    """The tensors of a layer, by `pack_weight`'s names for them."""

    format: str
    tensors: Mapping[str, Stored]

    def but(self, **tensors: Stored) -> Scheme:
        return Scheme(self.format, {**self.tensors, **tensors})

    def select(self, tensors: Tensors) -> Arguments:
        return {key: tensors[each.name] for key, each in self.tensors.items() if each.name in tensors}


class Layer(NamedTuple):
    """What names, shapes and types say of a layer. Only `convert` reads codes and scales."""

    format: str  # a key of FORMATS
    shape: tuple[int, ...]
    scale_shape: tuple[int, ...]  # once converted; empty if the scales are for whole rows
    convert: Callable[[Tensors], Arguments]


def own_scheme(format: str) -> Scheme:
    parts = FORMATS[format].parts.items()
    return Scheme(format, {key: Stored(p.name, (p.dtype,) if p.dtype else (), p.optional) for key, p in parts})


def scheme_of(tensors: Tensors, schemes: Sequence[Scheme]) -> Scheme | None:
    """The scheme that has exactly these names and types."""
    for scheme in schemes:
        stored = [each for each in scheme.tensors.values() if each.name in tensors or not each.optional]
        if set(tensors) == {each.name for each in stored} and all(
            not each.dtypes or dtype_name(tensors[each.name].dtype) in each.dtypes for each in stored
        ):
            return scheme
    return None


def describe(tensors: Tensors, stem: str) -> str:
    names = sorted(tensors)[:16]
    return ", ".join(f"{stem}{name} ({dtype_name(tensors[name].dtype)})" for name in names) or "no such names"


def lower(value: Any) -> str:
    """Producers write names in any case, and a config that was never saved holds enumerators."""
    return str(getattr(value, "value", value)).lower()


def entry(config: Config, *keys: str, default: Any = None) -> Any:
    """The value under the first of a setting's names that the config has."""
    return next((config[key] for key in keys if config.get(key) is not None), default)


def require_one_of(key: str, value: Any, supported: Sequence[Any]) -> Any:
    if value not in supported:
        raise ValueError(f"config has {key} {value!r}, which is not supported: only {', '.join(map(repr, supported))}")
    return value


def require_absent(config: Config, *keys: str) -> None:
    for key in keys:
        if config.get(key):
            raise ValueError(f"config has {key}, which changes what the weights mean and is not supported")


def objects_in(config: Config, key: str) -> Mapping[str, Any]:
    value = config.get(key) or {}
    if not isinstance(value, Mapping):
        raise ValueError(f"config's {key} is a {type(value).__name__} but must be a dict")
    return value


def require_shape(name: str, tensor: Tensor, *shapes: tuple[int, ...]) -> None:
    if tuple(tensor.shape) not in shapes:
        needed = " or ".join(map(str, shapes))
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but the config and the layer's codes need {needed}")


def matrix_shape(name: str, tensor: Tensor) -> tuple[int, int]:
    if len(tensor.shape) != 2 or 0 in tensor.shape:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)} but must be a matrix that is not empty")
    return tensor.shape[0], tensor.shape[1]


class Dialect:
    """An instance is one checkpoint's config, checked.

    A config's lists of ignored layers are never matched. The tensors show which layers are quantised, even where a
    library has renamed the modules since.
    """

    method: ClassVar[str]
    aliases: ClassVar[Collection[str]] = ()  # other values of quant_method
    own_keys: ClassVar[Collection[str]] = ()  # any of these names the dialect, in a config with no quant_method
    config_files: ClassVar[Sequence[str]] = ()  # where its config may be, other than in config.json
    stack_suffixes: ClassVar[Mapping[str, str]] = {}  # a tensor's name, by what it adds to a stacked parameter's name
    transposes_conv1d: ClassVar[bool] = False  # whether its producers store transformers' Conv1D as a linear layer

    schemes: Sequence[Scheme]
    blocks: list[scales.Block] | None = None  # the sizes of scale blocks that the config states, if there is a config
    weights_file: str | None = None  # its name without the extension, if it may be other than the library's

    def __init__(self, config: Config) -> None:
        """Raises for what no format can hold."""

    def part_of(self, key: str, layer: str) -> str | None:
        """A tensor's name within the layer, if it belongs to it."""
        if not layer or not key.startswith(layer):
            return None if layer else key
        suffix = key.removeprefix(layer)
        return suffix[1:] if suffix.startswith(".") else self.stack_suffixes.get(suffix)

    def inspect(self, name: str, tensors: Tensors) -> Layer:
        """Of all the layer's tensors, only `weight_shape` needs values."""
        stem = f"{name}." if name else ""
        needed = {part: tensor for part, tensor in tensors.items() if part not in _HARMLESS}
        for part, tensor in needed.items():
            if not hasattr(tensor, "dtype"):
                came = "None" if tensor is None else f"a {type(tensor).__name__}"
                raise TypeError(f"tensors[{stem + part!r}] is {came} but must be a tensor")
        if scheme := scheme_of(needed, self.schemes):
            return self.layer(stem, scheme, tensors)

        # Zeros mean nothing to a format without zero points, and older producers wrote them all the same.
        refusal = self._refusal(name, describe(needed, stem))
        scheme = scheme_of({part: tensor for part, tensor in needed.items() if part != _ZERO_POINT}, self.schemes)
        if scheme is None:
            raise ValueError(refusal)
        layer = self.layer(stem, scheme, tensors)

        def convert(values: Tensors) -> Arguments:
            if (as_float32(values[_ZERO_POINT]) != 0).any():
                raise ValueError(refusal)
            return layer.convert(values)

        return layer._replace(convert=convert)

    def _refusal(self, name: str, found: str) -> str:
        formats = ", ".join(dict.fromkeys(scheme.format for scheme in self.schemes))
        return (
            f"tensors has no {formats} weight of quant_method {self.method!r} under prefix {name!r}, or has more "
            f"tensors there that could change what it means; found {found}"
        )

    def layer(self, stem: str, scheme: Scheme, tensors: Tensors) -> Layer:
        """This serves the schemes whose tensors are `pack_weight`'s own. A dialect that has others overrides it."""
        stored, format = scheme.select(tensors), FORMATS[scheme.format]
        names = {key: stem + each.name for key, each in scheme.tensors.items()}
        if len(stored["data"].shape) not in (2, 3):
            raise ValueError(f"{names['data']} has shape {tuple(stored['data'].shape)} but must have 2 or 3 axes")
        *experts, n, width = stored["data"].shape
        k, shape = width * format.parts["data"].covers, tuple(stored["scale"].shape)
        if not format.has_group_scales:
            shape, is_blocked = scales.checked_shape(names["scale"], shape, (*experts, n, k), self.blocks)
        elif isinstance(format.parts["scale"].covers, int) and k % format.group == 0:
            require_shape(names["scale"], stored["scale"], (*experts, n, k // format.group))

        def convert(values: Tensors) -> Arguments:
            arguments = scheme.select(values)
            return arguments | {"scale": arguments["scale"].reshape(shape)}

        return Layer(scheme.format, (*experts, n, k), shape if format.has_group_scales or is_blocked else (), convert)
