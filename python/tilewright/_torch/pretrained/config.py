"""The quantization_config of a saved model.

The checkpoint's tensors say which layers are quantised, and with which codes. The config adds only what they cannot:
which format was meant where two share their codes, as "int8" and "w8a8" do, and which dense layers, norms and
blocks were replaced.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from tilewright import _checkpoints
from tilewright._checkpoints import METHOD, dialect
from tilewright._checkpoints.own import Own
from tilewright._formats import FORMATS
from tilewright._torch import experts, layers

VERSION = 1


# Early versions of compressed-tensors used the second name.
KEYS = ("quantization_config", "compression_config")


def _sharing_codes(codes: str, formats: Any) -> list[str]:
    return [format for format in formats if FORMATS[format].codes == codes]


def as_dict(config: Any) -> Any:
    return config.to_dict() if hasattr(config, "to_dict") else config


def describe(model: nn.Module, earlier: Any) -> dict[str, Any]:
    """The model's config. `earlier` is the one that it has had so far, if any."""
    ours = {name: layers.format_of(layer) for name, layer in model.named_modules() if layers.is_ours(layer)}
    formats = sorted(set(filter(None, ours.values())))
    unclear = [format for format in formats if len(_sharing_codes(FORMATS[format].codes, formats)) > 1]
    config = {
        "quantized_by": METHOD,
        "open_with": f"{METHOD}.from_pretrained",
        "version": VERSION,
        "weights": formats,
        "layers": {name: format for name, format in ours.items() if format is None or format in unclear},
    }
    # If another tool has quantised other layers, neither may take the mix for its own.
    other = as_dict(earlier) or {}
    other = other.get("mixed_with") if _checkpoints.method_of(other) == METHOD else other
    return config | ({"mixed_with": other} if other else {})


def _require_readable(config: Mapping[str, Any]) -> None:
    if "mixed_with" in config:
        raise ValueError(
            f"the checkpoint is quantised by {_checkpoints.method_of(config['mixed_with'])!r} and by Tilewright, "
            "and such a mix cannot be opened"
        )
    if config.get("version") != VERSION or not set(config.get("weights", ())) <= FORMATS.keys():
        raise ValueError(
            f"the checkpoint has version {config.get('version')} and weights {config.get('weights')}, but this release "
            f"of Tilewright reads version {VERSION} and {', '.join(FORMATS)}"
        )


class Request:
    """What a load has to go by: the checkpoint's config, if it has one, and the caller's `weights`."""

    def __init__(self, config: Mapping[str, Any] | None, weights: str | None = None) -> None:
        self.weights, self.found_quantized = weights, False
        self.config: Mapping[str, Any] = {}  # if the checkpoint is Tilewright's own
        self.dialect: dialect.Dialect | None = None  # if it is another tool's
        if config:
            self.use(config)

    def use(self, config: Any) -> None:
        """Refuses a config that asks for what is not supported."""
        if not isinstance(config, Mapping):
            raise ValueError(f"the checkpoint's quantization_config is a {type(config).__name__} but must be a dict")
        method = _checkpoints.method_of(config)
        if method not in _checkpoints.DIALECTS:
            known = ", ".join(map(repr, _checkpoints.DIALECTS))
            raise ValueError(f"the checkpoint is quantised by {method!r}, but from_pretrained opens only {known}")
        if method == METHOD:
            _require_readable(config)
        self.config, self.dialect = (config, None) if method == METHOD else ({}, _checkpoints.dialect_of(config))

    def is_quantized(self, tensors: Mapping[str, Tensor]) -> bool:
        """Whether a layer's tensors are codes of any tool's. A dense checkpoint too may have float8 weights."""
        weight = tensors.get("weight")
        if weight is not None and (not weight.is_floating_point() or (self.config and weight.itemsize == 1)):
            return True
        return any(name.startswith(("weight_scale", "weight_packed", "qweight", "scale_weight")) for name in tensors)

    def left_alone(self, model: nn.Module) -> set[nn.Module]:
        """The modules that were PyTorch's when the model was saved. Replacing them would change the last bits."""
        if not self.config or not self.found_quantized:
            return set()
        replaced = self.config.get("layers", {})
        return {each for name, each in model.named_modules() if name not in replaced and not layers.format_of(each)}

    def format_of(self, name: str, tensors: Mapping[str, Tensor], is_stack: bool = False) -> str:
        """The format of a layer, or of a stack of the experts module `name`, that `is_quantized`."""
        self.found_quantized = True
        scheme = dialect.scheme_of(tensors, Own.schemes)
        if scheme is None:
            found = dialect.describe(tensors, name + ".")
            raise ValueError(f"the checkpoint is from another tool and lacks its config, or is damaged; found {found}")
        formats = _sharing_codes(scheme.format, self.config.get("weights", FORMATS)) or [scheme.format]
        if (named := self.config.get("layers", {}).get(name)) in formats:
            formats = [named]
        wanted = self.weights
        if is_stack:
            formats, wanted = (
                list(dict.fromkeys(map(experts.format_for, formats))),
                wanted and experts.format_for(wanted),
            )
        if wanted in formats:
            return wanted
        if self.weights is not None:
            raise ValueError(
                f"weights is {self.weights!r}, but the checkpoint's {name} is already {formats[0]} and is never "
                "rounded again: leave weights out"
            )
        if self.config and len(formats) > 1:
            raise ValueError(f"the checkpoint does not say whether {name} is {' or '.join(formats)}: pass weights")
        return formats[0]


def by_layer(tensors: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """A checkpoint's tensors but for the biases, by their module's name and then their own."""
    found: dict[str, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        layer, _, name = key.rpartition(".")
        if name != "bias":
            found.setdefault(layer, {})[name] = tensor
    return found
