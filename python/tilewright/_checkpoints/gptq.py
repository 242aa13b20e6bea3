"""The checkpoints of AutoGPTQ and GPTQModel, in versions 1 and 2."""

from __future__ import annotations

import re
from typing import NamedTuple

from tilewright._checkpoints import arrays, int4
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
    require_absent,
    require_one_of,
    require_shape,
)
from tilewright._frameworks import Tensor

_ONES = {4: 0x11111111, 8: 0x01010101}


class _Settings(NamedTuple):
    bits: int
    group_size: int
    is_symmetric: bool


def _settings(config: Config) -> _Settings:
    bits = require_one_of("bits", entry(config, "bits", "wbits", default=4), [4, 8])
    group_size = entry(config, "group_size", "groupsize", default=-1)
    int4.require_group_size(group_size)
    if bits == 8 and (group_size != -1 or config.get("sym") is False):
        raise ValueError(
            f"config has bits 8 with group_size {group_size} and sym {config.get('sym')}, but 8-bit weights must be "
            "symmetric, with group_size -1"
        )
    return _Settings(bits, group_size, bits == 8 or bool(config.get("sym")))


class Gptq(Dialect):
    method = "gptq"
    own_keys = ("desc_act", "damp_percent", "true_sequential")
    config_files = ("quantize_config.json",)
    transposes_conv1d = True
    schemes = (
        Scheme(
            "int4",
            {
                "data": Stored("qweight", ("int32",)),
                "scale": Stored("scales", FLOATS),
                "zero_point": Stored("qzeros", ("int32",)),
                "group_index": Stored("g_idx", ("int32", "int64"), optional=True),
            },
        ),
    )

    def __init__(self, config: Config) -> None:
        require_absent(config, "is_marlin_format", "rotation", "adapter", "activation")
        require_one_of("pack_dtype", lower(entry(config, "pack_dtype", default="int32")), ["int32"])
        version = lower(entry(config, "checkpoint_format", "format", default="gptq"))
        self.is_v1 = require_one_of("checkpoint_format", version, ["gptq", "gptq_v2"]) == "gptq"
        self.borrows = "gptqmodel" in lower(objects_in(config, "meta").get("quantizer"))
        self.needs_index = bool(config.get("desc_act")) and not config.get("static_groups")
        self.settings = _settings(config)
        by_default = f"gptq_model-{self.settings.bits}bit-{self.settings.group_size}g"
        self.weights_file = config.get("model_file_base_name") or by_default
        self.overrides: list[tuple[re.Pattern[str], _Settings]] = []
        dynamic = objects_in(config, "dynamic")
        for pattern in dynamic:
            if not pattern.startswith("-:"):
                try:
                    compiled = re.compile(pattern.removeprefix("+:"))
                except re.error as error:
                    raise ValueError(f"config's dynamic has {pattern!r}, which is no regex: {error}") from None
                self.overrides.append((compiled, _settings({**config, **objects_in(dynamic, pattern)})))

    def _zero_points(self, name: str, words: Tensor, settings: _Settings) -> Tensor:
        if self.is_v1:
            # AutoGPTQ packs a zero point of 0 as -1, whose sign bits then fill the rest of the word.
            if not self.borrows and settings.bits == 4 and ((words >> 24) == -1).any():
                raise ValueError(
                    f"{name} has lost zero points, as AutoGPTQ's asymmetric files do wherever one of them is 0. "
                    "Quantise the model again with sym=True, or with GPTQModel"
                )
            words = words + _ONES[settings.bits]  # GPTQModel subtracts from whole words, with borrows.
        zero_points = int4.nibbles(words) if settings.bits == 4 else arrays.view(words, "uint8")
        if settings.is_symmetric and (zero_points != 2 ** (settings.bits - 1)).any():
            raise ValueError(
                f"config has sym, but read as version {1 if self.is_v1 else 2}, {name} has other zero points than "
                f"{2 ** (settings.bits - 1)}: its sym or its checkpoint_format is wrong"
            )
        return zero_points.T

    def layer(self, stem: str, scheme: Scheme, tensors: Tensors) -> Layer:
        settings = next((each for pattern, each in self.overrides if pattern.match(stem[:-1])), self.settings)
        words, n = matrix_shape(stem + "qweight", tensors["qweight"])
        k = words * 32 // settings.bits
        stored, groups = int4.group_counts(stem + "qweight", k, settings.group_size)
        if n * settings.bits % 32:
            raise ValueError(f"{stem}qweight has N = {n}, whose zero points do not fill whole words")
        require_shape(stem + "qzeros", tensors["qzeros"], (stored, n * settings.bits // 32))
        require_shape(stem + "scales", tensors["scales"], (stored, n))
        if "g_idx" in tensors:
            require_shape(stem + "g_idx", tensors["g_idx"], (k,))
        elif self.needs_index and groups > 1:
            raise ValueError(f"config has desc_act, but {stem}g_idx is missing")

        def convert(values: Tensors) -> Arguments:
            data, scale = arrays.view(values["qweight"].T, "uint8"), values["scales"].T
            zero_point = self._zero_points(stem + "qzeros", values["qzeros"], settings)
            if settings.bits == 8:
                return {"data": arrays.view(data ^ 0x80, "int8"), "scale": scale}
            arguments = {"data": data, "scale": scale, "zero_point": zero_point}
            if "g_idx" in values:
                arguments["group_index"] = arrays.cast(values["g_idx"], "int32")
            return int4.regrouped(stem + "qweight", arguments, settings.group_size)

        return Layer("int4", (n, k), (n, groups), convert) if settings.bits == 4 else Layer("int8", (n, k), (), convert)
