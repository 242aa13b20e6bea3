"""The checkpoints of compressed-tensors, which llm-compressor writes."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from tilewright._checkpoints import arrays, int4, scales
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
    require_absent,
    require_one_of,
    require_shape,
)
from tilewright._weights import as_float32

NVFP4 = own_scheme("nvfp4").but(data=Stored("weight_packed", ("uint8",)), global_scale=Stored("weight_global_scale"))
_PACKED_INTEGERS = Scheme(
    "int4",
    {
        "data": Stored("weight_packed", ("int32",)),
        "scale": Stored("weight_scale", FLOATS),
        "zero_point": Stored("weight_zero_point", ("int32", "int8"), optional=True),
        "group_index": Stored("weight_g_idx", ("int32", "int64"), optional=True),
    },
)
_FORMATS = [f"{kind}-quantized" for kind in ("pack", "int", "float", "naive", "nvfp4-pack", "mxfp4-pack")]


def with_global_scale_inverted(layer: Layer) -> Layer:
    """This dialect's global scale divides."""

    def convert(values: Tensors) -> Arguments:
        arguments = layer.convert(values)
        return arguments | {"global_scale": 1 / as_float32(arguments["global_scale"])}

    return layer._replace(convert=convert)


class _Group(NamedTuple):
    """One of `config_groups`."""

    targets: list[re.Pattern[str]]  # A class's name matches no layer.
    codes: str
    format: str  # that of its layers, which also says whether activations are rounded
    group_size: int
    is_symmetric: bool
    needs_index: bool


def _codes(weights: Config) -> tuple[str, int]:
    """The format of a group's codes, and the size of their groups."""
    kind = require_one_of("type", lower(entry(weights, "type", default="int")), ["int", "float"])
    bits = require_one_of("num_bits", entry(weights, "num_bits", default=8), [4, 8])
    size = entry(weights, "group_size", default=-1)
    strategy = lower(entry(weights, "strategy", default="tensor" if size == -1 else "group"))
    if weights.get("symmetric") is False and (kind, bits) != ("int", 4):
        raise ValueError(f"config has asymmetric {bits}-bit {kind} weights, but only int4 has zero points")
    if bits == 8:
        require_one_of("8-bit weights with strategy", strategy, ["tensor", "channel", "block"])
        return "int8" if kind == "int" else "fp8", -1
    if kind == "float":
        return "nvfp4" if require_one_of("FP4 weights with group_size", size, [16, 32]) == 16 else "mxfp4", size
    if require_one_of("int4 weights with strategy", strategy, ["channel", "group"]) == "channel":
        return "int4", -1
    int4.require_group_size(size)
    return "int4", size


def _group(group: Config) -> _Group:
    weights, inputs = objects_in(group, "weights"), objects_in(group, "input_activations")
    codes, size = _codes(weights)
    format, rounding = codes, (inputs.get("num_bits"), lower(inputs.get("type")))
    if codes == "fp8" and rounding == (8, "float"):
        format = "fp8_dynamic"
    # A "w8a8" layer rounds each row symmetrically. Where the producer would round in another way, nothing is rounded.
    by_rows = inputs.get("dynamic") is True and inputs.get("symmetric") is not False
    if codes == "int8" and rounding == (8, "int") and by_rows and not weights.get("block_structure"):
        format = "w8a8"
    try:
        names = [str(target) for target in group.get("targets") or ()]
        targets = [re.compile(each[3:] if each.startswith("re:") else re.escape(each) + "$") for each in names]
    except re.error as error:
        raise ValueError(f"config's targets have {error.pattern!r}, which is no regex: {error}") from None
    needs_index = lower(weights.get("actorder")) in ("group", "dynamic", "true")
    return _Group(targets, codes, format, size, weights.get("symmetric") is not False, needs_index)


class CompressedTensors(Dialect):
    method = "compressed-tensors"
    aliases = ("compressed_tensors", "sparseml")
    schemes = (_PACKED_INTEGERS, own_scheme("fp8"), own_scheme("int8"), NVFP4, own_scheme("mxfp4"))

    def __init__(self, config: Config) -> None:
        require_absent(config, "transform_config", "sparsity_config")
        groups = objects_in(config, "config_groups").values()
        self.groups: list[_Group] = []
        self.blocks = []
        for group in (each for each in groups if isinstance(each, Mapping) and each.get("weights")):
            self.groups.append(_group(group))
            self.blocks += scales.stated_blocks("block_structure", group["weights"].get("block_structure"))
            stored_as = lower(entry(group, "format", default=config.get("format")))
            # A config that has not yet been saved says "fakequant".
            if stored_as not in ("none", "fakequant", "mixed-precision"):
                supported = _FORMATS[:1] if self.groups[-1].codes == "int4" else _FORMATS
                require_one_of(f"{self.groups[-1].codes} weights in format", stored_as, supported)

    def _groups_of(self, stem: str, codes: str) -> list[_Group]:
        """The groups that the layer may be in. One that names it comes before those that name its class."""
        groups = [group for group in self.groups if group.codes == codes]
        return [group for group in groups if any(target.match(stem[:-1]) for target in group.targets)] or groups

    def layer(self, stem: str, scheme: Scheme, tensors: Tensors) -> Layer:
        if scheme is _PACKED_INTEGERS:
            layer = self._packed_layer(stem, tensors)
        else:
            layer = super().layer(stem, scheme, tensors)
        formats = {group.format for group in self._groups_of(stem, layer.format)}
        layer = layer._replace(format=formats.pop()) if len(formats) == 1 else layer
        return with_global_scale_inverted(layer) if scheme is NVFP4 else layer

    def _packed_layer(self, stem: str, tensors: Tensors) -> Layer:
        name = stem + "weight_packed"
        n, words = matrix_shape(name, tensors["weight_packed"])
        if tuple(getattr(tensors.get("weight_shape"), "shape", ())) != (2,):
            raise ValueError(f"{name} needs {stem}weight_shape, with its N and K")
        rows, k = tensors["weight_shape"].tolist()
        bits = next((bits for bits in (4, 8) if (rows, -(-k * bits // 32)) == (n, words)), None)
        if bits is None or not self._groups_of(stem, f"int{bits}") or (bits == 4 and k % 2):
            raise ValueError(f"{name} has shape {(n, words)}, which no group of config gives a {(rows, k)} weight")
        if bits == 4:
            return self._int4_layer(stem, tensors, n, k)
        if extra := [part for part in ("weight_zero_point", "weight_g_idx") if part in tensors]:
            raise ValueError(f"{name} has 8-bit codes, which cannot have {stem}{extra[0]}")
        stored = tuple(tensors["weight_scale"].shape)
        shape, is_blocked = scales.checked_shape(stem + "weight_scale", stored, (n, k), self.blocks)

        def convert(values: Tensors) -> Arguments:
            offset = arrays.view(values["weight_packed"], "uint8")  # These bytes are the codes plus 128.
            return {"data": arrays.view(offset ^ 0x80, "int8")[:, :k], "scale": values["weight_scale"].reshape(shape)}

        return Layer("int8", (n, k), shape if is_blocked else (), convert)

    def _int4_layer(self, stem: str, tensors: Tensors, n: int, k: int) -> Layer:
        name, scale = stem + "weight_packed", tensors["weight_scale"]
        counts = [(group, int4.group_counts(name, k, group.group_size)) for group in self._groups_of(stem, "int4")]
        require_shape(stem + "weight_scale", scale, *((n, stored) for _, (stored, _) in counts))
        fitting = [group for group, (stored, _) in counts if stored == scale.shape[1]]
        size = fitting[0].group_size
        if scale.shape[1] > 1 and any(group.group_size != size for group in fitting):
            raise ValueError(f"config does not say which of its group sizes {name} has")
        if "weight_zero_point" in tensors:
            rows = n if tensors["weight_zero_point"].itemsize == 1 else -(-n // 8)
            require_shape(stem + "weight_zero_point", tensors["weight_zero_point"], (rows, scale.shape[1]))
        elif not any(group.is_symmetric for group in fitting):
            raise ValueError(f"config has asymmetric weights, but {stem}weight_zero_point is missing")
        if "weight_g_idx" in tensors:
            require_shape(stem + "weight_g_idx", tensors["weight_g_idx"], (k,))
        elif all(group.needs_index for group in fitting):
            raise ValueError(f"config has actorder by group, but {stem}weight_g_idx is missing")

        def convert(values: Tensors) -> Arguments:
            arguments = _PACKED_INTEGERS.select(values)
            arguments["data"] = arrays.view(arguments["data"], "uint8")[:, : k // 2]
            if (zeros := arguments.get("zero_point")) is not None:
                is_packed = zeros.itemsize == 4  # Older writers left them as signed bytes.
                arguments["zero_point"] = int4.nibbles(zeros.T).T[:n] if is_packed else arrays.view(zeros + 8, "uint8")
            # An index that calibration never filled is all -1.
            if (index := arguments.pop("group_index", None)) is not None and (index != -1).any():
                arguments["group_index"] = arrays.cast(index, "int32")
            return int4.regrouped(name, arguments, size)

        return Layer("int4", (n, k), (n, int4.group_counts(name, k, size)[1]), convert)
