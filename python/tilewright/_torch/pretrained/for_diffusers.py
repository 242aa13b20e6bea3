"""Saving and opening the models of diffusers."""

from __future__ import annotations

import collections
import contextvars
import enum
import itertools
from collections.abc import Mapping
from typing import Any
from unittest import mock

import diffusers
import torch
from diffusers.quantizers import DiffusersQuantizer, auto
from diffusers.quantizers.quantization_config import QuantizationConfigMixin
from torch import Tensor, nn

from tilewright._checkpoints import METHOD
from tilewright._checkpoints.dialect import CALIBRATION, Dialect
from tilewright._torch import layers, stores
from tilewright._torch.accelerate import Selection, quantized_parameter
from tilewright._torch.parameter import QuantizedWeight
from tilewright._torch.pretrained import config, files, foreign

# diffusers builds the quantizer from the checkpoint's own config, which has no room for a caller's request.
_request: contextvars.ContextVar[config.Request | None] = contextvars.ContextVar("request", default=None)


class _Method(str, enum.Enum):
    """diffusers reads a method's `value`."""

    OURS = METHOD


class Config(QuantizationConfigMixin):
    def __init__(self, **entries: Any) -> None:
        vars(self).update(entries, quant_method=_Method.OURS)

    def to_diff_dict(self) -> dict[str, Any]:
        return self.to_dict()


def mark(model: Any) -> None:
    """diffusers raises for a `quant_method` that it does not know."""
    if hasattr(model, "register_to_config"):
        entries = config.describe(model, model.config.get("quantization_config"))
        model.register_to_config(quantization_config=entries | {"quant_method": METHOD})


def class_of(saved: Mapping[str, Any]) -> Any:
    found = getattr(diffusers, str(saved["_class_name"]), None)
    if not isinstance(found, type) or not issubclass(found, nn.Module):
        raise ValueError(f"config.json names {saved['_class_name']}, so model_class must say which class to build")
    return found


class Quantizer(DiffusersQuantizer):
    """Packs each layer as soon as the shards have given all its tensors."""

    use_keep_in_fp32_modules = True

    def __init__(self, quantization_config: Config, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self.request = _request.get() or config.Request(quantization_config.to_dict() | {"quant_method": METHOD})
        self.foreign: list[foreign.Weight] = []
        self.stored: dict[str, tuple[Any, str, list[str]]] = {}  # the layer, its format, and its tensors' keys
        self.pending: dict[str, Tensor] = {}
        self.to_quantize: set[str] = set()

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        if (self.stored or self.foreign or self.to_quantize) and "disk" in (device_map or {}).values():
            raise ValueError("device_map has 'disk', to which diffusers cannot offload a quantised weight")

    def update_torch_dtype(self, torch_dtype: Any) -> Any:
        self.dtype = torch_dtype
        return torch_dtype

    def maybe_update_loaded_keys(self, loaded_keys: list[str], checkpoint_files: list[str]) -> list[str]:
        self.headers, dialect = files.Shards(checkpoint_files).headers, self.request.dialect
        self.quantized: dict[str, dict[str, str]] = {}  # the keys of each layer's tensors
        if dialect is not None:
            self.quantized = foreign.quantized_layers(dialect, self.headers)
        else:
            for name, tensors in config.by_layer(self.headers).items():
                if self.request.is_quantized(tensors):
                    self.quantized[name] = {part: f"{name}.{part}" for part in tensors}
        parts = {key for keys in self.quantized.values() for key in keys.values()}
        return [key for key in loaded_keys if key not in parts] + [f"{name}.weight" for name in self.quantized]

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        modules = dict(model.named_modules(remove_duplicate=False))
        for name, keys in self.quantized.items():
            layer = modules.get(name)
            if layer is None or not layers.is_linear(layer) or not layers.is_plain(layer):
                raise ValueError(f"the checkpoint's {name} is quantised, but the model has no such linear layer")
            if self.request.dialect is None:
                format = self.request.format_of(name, {part: self.headers[key] for part, key in keys.items()})
                self.stored[name] = layer, format, list(keys.values())
        if self.quantized and self.dtype is None:
            self._take_saved_types(model)
        if self.quantized and self.request.dialect is not None:
            self._plan_foreign(model, self.request.dialect)
        if not self.quantized and self.request.weights is not None:
            selection = Selection(model)
            chosen = filter(selection.may_quantize, selection.names)
            self.to_quantize = {f"{selection.names[layer][0]}.weight" for layer in chosen}

    def _plan_foreign(self, model: Any, dialect: Dialect) -> None:
        self.request.found_quantized = True
        known = {*model.state_dict(), *(key for keys in self.quantized.values() for key in keys.values())}
        harmless = tuple(f".{name}" for name in CALIBRATION)
        foreign.refuse_unknown([key for key in self.headers if key not in known and not key.endswith(harmless)])
        for name, keys in self.quantized.items():
            weight = foreign.Weight(model, f"{name}.weight")
            weight.add(foreign.inspect(dialect, name, keys, self.headers))
            weight.check(dialect, self.request.weights)
            self.foreign.append(weight)

    def _take_saved_types(self, model: Any) -> None:
        """diffusers would widen the model to fp32, which gives other bits than the model that was saved."""
        parts = {key for keys in self.quantized.values() for key in keys.values()}
        types = {key: each.dtype for key, each in self.headers.items() if key not in parts and each.is_floating_point()}
        usual = collections.Counter(types.values()).most_common(1)[0][0] if types else torch.float32
        for key, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
            if tensor.is_floating_point() and (key in types or isinstance(tensor, nn.Parameter)):
                tensor.data = tensor.data.to(types.get(key) or types.get(key.removesuffix("weight") + "bias", usual))

    def maybe_update_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Takes the scales out before diffusers casts them to the model's type."""
        state_dict = dict(state_dict)
        for name, (layer, format, keys) in self.stored.items():
            self.pending |= {key: state_dict.pop(key) for key in keys if key in state_dict}
            if all(key in self.pending for key in keys):
                tensors = {key: self.pending.pop(key) for key in keys}
                store = stores.from_checkpoint(tensors, name, format, layers.shape_of(layer))
                state_dict[f"{name}.weight"] = layers.parameter_for(layer, store, format)
        for weight in self.foreign:
            self.pending |= {key: state_dict.pop(key) for key in weight.keys if key in state_dict}
            if all(key in self.pending for key in weight.keys):
                state_dict[weight.key] = weight.parameter({key: self.pending.pop(key) for key in weight.keys}, "cpu")
        return state_dict

    def check_if_quantized_param(self, model: Any, param_value: Tensor, param_name: str, *_: Any, **__: Any) -> bool:
        return isinstance(param_value, QuantizedWeight) or param_name in self.to_quantize

    def check_quantized_param_shape(self, name: str, expected: Tensor, loaded: Tensor) -> None:
        raise ValueError(f"the checkpoint's {name} has shape {tuple(loaded.shape)}, not {tuple(expected.shape)}")

    def create_quantized_param(self, model: Any, value: Tensor, name: str, device: Any, *_: Any, **__: Any) -> Any:
        layer, value = model.get_submodule(name.rpartition(".")[0]), value.to(device)
        if self.request.weights is not None and not isinstance(value, QuantizedWeight):
            try:
                value = quantized_parameter(layer, value, self.request.weights)
            except (TypeError, ValueError):  # `accelerate` will meet the same refusal, and report it.
                layer.weight = nn.Parameter(value)
                return
        layer.weight = nn.Parameter(value, requires_grad=False)
        layers.replace(layer)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        return model

    @property
    def supports_parallel_loading(self) -> bool:
        return False

    @property
    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True


tables: Any = auto
tables.AUTO_QUANTIZER_MAPPING[METHOD], tables.AUTO_QUANTIZATION_CONFIG_MAPPING[METHOD] = Quantizer, Config


def load(name: str, model_class: Any, request: config.Request, kwargs: dict[str, Any]) -> Any:
    saved = (files.read_json(name, "config.json", kwargs) or {}).get("quantization_config")
    # diffusers picks the quantizer by the checkpoint's own quant_method, so for this call that names ours.
    ours = {saved.get("quant_method"): Config} if saved else {}
    token = _request.set(request)
    try:
        with mock.patch.dict(tables.AUTO_QUANTIZATION_CONFIG_MAPPING, ours):
            result = model_class.from_pretrained(name, quantization_config=None if saved else Config(), **kwargs)
    finally:
        _request.reset(token)
    model = result[0] if isinstance(result, tuple) else result
    # `accelerate` marks the model anew if it is quantised.
    model._internal_dict = type(model.config)({k: v for k, v in model.config.items() if k != "quantization_config"})
    return result
