"""Saving and opening the models of transformers."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps, WeightConverter, WeightRenaming, rename_source_key
from transformers.integrations.accelerate import get_device
from transformers.quantizers import HfQuantizer, register_quantizer
from transformers.utils.logging import tqdm
from transformers.utils.quantization_config import QuantizationConfigMixin

from tilewright._checkpoints import METHOD
from tilewright._checkpoints.dialect import Dialect
from tilewright._torch import experts, experts_interface, layers, offloading, stores
from tilewright._torch.accelerate import Selection, quantized_parameter
from tilewright._torch.pretrained import config, files, transformers_foreign


class SavedConfig(QuantizationConfigMixin):
    """A model's `config.quantization_config`.

    It is saved with no `quant_method`, because transformers raises for that. For a method that it does not know, it
    only warns, and loads the codes as if they were weights.
    """

    def __init__(self, **entries: Any) -> None:
        vars(self).update(entries)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SavedConfig) and vars(self) == vars(other)


def mark(model: Any) -> None:
    # Dense models may have been built from the same config object, so this one gets a copy.
    copies: dict[int, Any] = {}
    copy.deepcopy(model.config, copies)
    configs = {key: each for key, each in copies.items() if isinstance(each, transformers.PreTrainedConfig)}
    for module in model.modules():
        attributes = vars(module)
        attributes.update({name: configs[id(value)] for name, value in attributes.items() if id(value) in configs})
    for each in configs.values():  # Jamba and FalconMamba then call a layer whose weight they would otherwise read.
        each._is_quantized = True
    entries = config.describe(model, getattr(model.config, "quantization_config", None))
    model.config.quantization_config = SavedConfig(**entries)
    # Saving would otherwise split, join or permute tensors into an older layout, which parts codes from their scales.
    model._weight_conversions = []


def class_of(saved: Mapping[str, Any]) -> Any:
    name = (saved.get("architectures") or [""])[0]
    for auto_class, reference in saved.get("auto_map", {}).items():
        if isinstance(reference, str) and reference.endswith(f".{name}") and not hasattr(transformers, name):
            name = auto_class
    if not name or not hasattr(transformers, name):
        raise ValueError(f"config.json names {name or 'no class'}, so model_class must say which class to build")
    return getattr(transformers, name)


class _LoadingConfig(QuantizationConfigMixin):
    """Carries a request to the quantizer."""

    def __init__(self, request: config.Request) -> None:
        self.quant_method, self.request = METHOD, request  # type: ignore[assignment]

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": METHOD}

    def __deepcopy__(self, memo: Any) -> _LoadingConfig:
        return self  # The caller reads what the request has found.


class _NothingToQuantize(Exception):
    """The checkpoint is dense and stays so. transformers checks shapes only where there is no quantizer."""


class _Quantize(ConversionOps):
    def __init__(self, format: str) -> None:
        self.format = format

    def convert(self, input_dict: dict[str, Any], *args: Any, model: Any, **kwargs: Any) -> dict[str, Any]:  # type: ignore[override]
        result = {}
        for key, value in input_dict.items():
            dense = value[0] if isinstance(value, list) else value
            path, _, name = key.rpartition(".")
            layer = model.get_submodule(path)
            try:
                if experts_interface.is_experts(layer):
                    result[key] = experts.quantized_parameter(layer, name, dense, self.format)
                else:
                    result[key] = quantized_parameter(layer, dense, self.format)
            except (TypeError, ValueError):  # `accelerate` will meet the same refusal, and report it.
                result[key] = dense
        return result


def _stack_keys(model: Any) -> set[str]:
    """The names of the stacks that may be quantised."""
    found = {name: module for name, module in model.named_modules() if experts_interface.is_experts(module)}
    known = {name: module for name, module in found.items() if experts_interface.why_left(module) is None}
    return {f"{name}.{stack}" for name, module in known.items() for stack in experts_interface.stack_names(module)}


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):
    """Lets transformers load a quantised layer's tensors as parameters of their own, and then packs them."""

    def __init__(self, quantization_config: _LoadingConfig, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self.request = quantization_config.request
        self.stored: dict[str, tuple[str, dict[str, Tensor], Tensor]] = {}  # format, headers, the dense weight on meta
        self.stored_stacks: dict[str, tuple[str, dict[str, Tensor], Tensor]] = {}
        self.to_quantize: set[str] = set()
        self.ties: dict[str, str] = {}
        self.model: Any = None
        self.plan: transformers_foreign.Plan | None = None
        self.device_map: Any = None

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        """A map such as "auto" comes a second time, once it has been worked out."""
        self.device_map = device_map
        for key in self.plan.weights if self.plan and isinstance(device_map, dict) else ():
            if get_device(device_map, key) == "disk":
                raise ValueError(
                    f"device_map sends {key} to disk, which only Tilewright's own checkpoints allow: open the model "
                    "in host memory, and save it"
                )

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        self.model, self.shards = model, files.Shards(kwargs["checkpoint_files"])
        self.shapes = {name: parameter.shape for name, parameter in model.named_parameters()}

    def update_weight_conversions(self, weight_conversions: list[Any], *args: Any, **kwargs: Any) -> list[Any]:
        """This is the first hook that is told how the checkpoint's names become the model's."""
        if self.model is None:  # It is called again for an adapter.
            return weight_conversions
        model, self.model = self.model, None
        if self.request.dialect is not None:
            return self._plan_foreign(model, self.request.dialect, weight_conversions)
        expected, modules = model.state_dict(), dict(model.named_modules(remove_duplicate=False))
        stored = config.by_layer(self.shards.headers)
        stacks = _stack_keys(model)
        if self.request.config and stored.keys() <= modules.keys() | stacks:  # `mark` kept the model's own layout.
            weight_conversions = [each for each in weight_conversions if not isinstance(each, WeightConverter)]
        renamings = [each for each in weight_conversions if isinstance(each, WeightRenaming)]
        converters = [each for each in weight_conversions if isinstance(each, WeightConverter)]

        for saved_name, tensors in stored.items():
            if not self.request.is_quantized(tensors):
                continue
            if self.request.config and saved_name in stacks:
                self._expect_stack(model, saved_name, tensors)
                continue
            key = f"{saved_name}.weight"
            renamed, converted = rename_source_key(key, renamings, converters, model.base_model_prefix, expected)
            if renamed not in expected and key in expected:
                renamed, converted = key, None
            name = renamed.rpartition(".")[0]
            if converted:
                raise ValueError(f"transformers splits or joins {key} as it loads, which a quantised weight cannot be")
            if name in modules and layers.is_linear(modules[name]) and layers.is_plain(modules[name]):
                self._expect(model, name, tensors)
            elif name in modules and any(f"{name}.{each}" not in expected for each in tensors):
                self.request.format_of(name, tensors)
                raise ValueError(f"the checkpoint's {name} is quantised, but is a {type(modules[name]).__name__}")

        if not self.stored and not self.stored_stacks:
            self._choose_layers(model)
        return weight_conversions

    def _plan_foreign(self, model: Any, dialect: Dialect, conversions: list[Any]) -> list[Any]:
        plan = transformers_foreign.Plan(model, self.shards, dialect, self.request.weights, conversions)
        if not plan.weights:  # A model that was expanded and saved again may have kept its config.
            self._choose_layers(model)
            return conversions
        self.plan, self.request.found_quantized = plan, True
        self.validate_environment(device_map=self.device_map)
        for key in (key for key, weight in plan.weights.items() if weight.is_packed):
            self._untie(model, key)
        return [transformers_foreign.Packing(plan, self), *conversions]

    def _expect(self, model: Any, name: str, tensors: dict[str, Tensor]) -> None:
        layer, key = model.get_submodule(name), f"{name}.weight"
        self.stored[name] = self.request.format_of(name, tensors), tensors, layer.weight.detach()
        del layer.weight, self.shapes[key]
        if "weight" not in tensors:  # Models initialise their layers by this name.
            layer.weight = self.stored[name][2]
            layer.weight._is_hf_initialized = True
        for part, header in tensors.items():
            layer.register_parameter(part, nn.Parameter(header, requires_grad=False))
        self._untie(model, key)

    def _untie(self, model: Any, key: str) -> None:
        for target, source in list(model.all_tied_weights_keys.items()):
            if key in (target, source):
                self.ties[target] = model.all_tied_weights_keys.pop(target)

    def _expect_stack(self, model: Any, key: str, tensors: dict[str, Tensor]) -> None:
        """While the stack's tensors load, a module that holds them takes its place."""
        path, _, name = key.rpartition(".")
        module, holder = model.get_submodule(path), nn.Module()
        self.stored_stacks[key] = self.request.format_of(path, tensors, is_stack=True), tensors, getattr(module, name)
        for part, header in tensors.items():
            holder.register_parameter(part, nn.Parameter(header, requires_grad=False))
        delattr(module, name)
        del self.shapes[key]
        module.add_module(name, holder)
        module._is_hf_initialized = True

    def _choose_layers(self, model: Any) -> None:
        if self.request.weights is None:
            raise _NothingToQuantize
        # Weights are not tied yet, so those that will be wait for `accelerate`.
        selection, tied = Selection(model), model.all_tied_weights_keys
        keys = {f"{names[0]}.weight" for layer, names in selection.names.items() if selection.may_quantize(layer)}
        for module in filter(selection.may_quantize_experts, selection.names):
            keys |= {f"{selection.names[module][0]}.{name}" for name in experts_interface.stack_names(module)}
        self.to_quantize = keys - {*tied, *tied.values()}

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return param_name in self.to_quantize

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        if self.plan and param_name in self.plan.weights and self.plan.weights[param_name].is_packed:
            return self.plan.nbytes(param_name) / param.numel()
        if param_name in self.to_quantize:
            param = self.get_quantize_ops().convert({param_name: model.get_parameter(param_name)}, model=model)[
                param_name
            ]
        return param.element_size()

    def get_quantize_ops(self) -> _Quantize:
        assert self.request.weights is not None
        return _Quantize(self.request.weights)

    def _pack(self, name: str, layer: Any) -> None:
        format, headers, dense = self.stored[name]
        loaded = {part: getattr(layer, part).detach() for part in headers}
        # A layer that transformers keeps in fp32 has had its codes widened, which loses nothing.
        kept_in_fp32 = any(loaded[part].dtype != header.dtype for part, header in headers.items())
        for part in {"weight", *headers}:
            delattr(layer, part)
        layer.weight = nn.Parameter(dense.float() if kept_in_fp32 else dense, requires_grad=False)
        if offloading.hook_of(layer):
            n, k = layers.shape_of(layer)
            store: stores.Store = stores.OnMeta(format, n, k)
        else:
            tensors = {f"{name}.{part}": loaded[part].to(header.dtype) for part, header in headers.items()}
            store = stores.from_checkpoint(tensors, name, format, layers.shape_of(layer))
        layer.weight = layers.parameter_for(layer, store, format)
        layers.replace(layer)

    def _pack_stack(self, model: Any, key: str) -> None:
        path, _, name = key.rpartition(".")
        module, (format, headers, dense) = model.get_submodule(path), self.stored_stacks[key]
        holder = getattr(module, name)
        tensors = {f"{key}.{part}": getattr(holder, part).detach().to(header.dtype) for part, header in headers.items()}
        if any(tensor.is_meta for tensor in tensors.values()):
            raise ValueError(f"device_map offloads {key}, but a saved quantised stack must be loaded to its device")
        delattr(module, name)
        setattr(module, name, dense)
        setattr(module, name, experts.from_checkpoint(module, name, tensors, key, format))

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        for name, parameter in model.named_parameters():
            if parameter.shape != self.shapes.get(name, parameter.shape):
                shapes = f"{tuple(parameter.shape)}, but the model needs {tuple(self.shapes[name])}"
                raise ValueError(f"the checkpoint's {name} has shape {shapes}")
        with torch.no_grad():
            for name in tqdm([*self.stored, *self.stored_stacks], desc="Packing weights", delay=1, leave=False):
                if name in self.stored:
                    self._pack(name, model.get_submodule(name))
                else:
                    self._pack_stack(model, name)
            for weight in self.plan.weights.values() if self.plan else ():
                if weight.is_packed and not weight.is_stack:
                    layers.replace(weight.module)
            for module in filter(experts_interface.is_experts, model.modules()):
                if layers.format_of(module):
                    experts.replace(module)
        for keys in self.ties.items():
            target, source = (model.get_submodule(key.rpartition(".")[0]) for key in keys)
            if layers.format_of(target) and layers.format_of(source) and torch.equal(target.weight, source.weight):
                target.weight = source.weight
        del model.config.quantization_config
        vars(model.config).pop("transformers_weights", None)
        return model

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True


def _read_config(name: str, model_class: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The model's config, and the keywords that did not override one of its entries."""
    given = kwargs.pop("config", None)
    if isinstance(given, transformers.PreTrainedConfig):
        return copy.deepcopy(given), kwargs
    hub = {key: kwargs.pop(key) for key in (*files.HUB_OPTIONS, "trust_remote_code") if key in kwargs}
    types = {key: kwargs.pop(key) for key in ("dtype", "torch_dtype") if key in kwargs}
    config_class = getattr(model_class, "config_class", None) or transformers.AutoConfig
    model_config, unused = config_class.from_pretrained(given or name, return_unused_kwargs=True, **hub, **kwargs)
    return model_config, {key: value for key, value in unused.items() if key in kwargs} | hub | types


def load(name: str, model_class: Any, request: config.Request, kwargs: dict[str, Any]) -> Any:
    model_config, kwargs = _read_config(name, model_class, kwargs)
    for each, key in itertools.product((model_config.get_text_config(decoder=True), model_config), config.KEYS):
        if saved := config.as_dict(vars(each).pop(key, None)):
            request.use(saved)
    if request.dialect is not None:
        for key in ("distributed_config", "tp_plan"):
            if kwargs.get(key) is not None:
                raise TypeError(f"from_pretrained does not take {key} for a quantised checkpoint")
        # AutoGPTQ names its file after its settings, though many have been renamed since.
        filename = f"{request.dialect.weights_file}.safetensors"
        if request.dialect.weights_file and files.find(name, filename, kwargs):
            model_config.transformers_weights = filename

    def with_quantizer(**overrides: Any) -> Any:
        loading = {"config": copy.deepcopy(model_config), "quantization_config": _LoadingConfig(request)}
        return model_class.from_pretrained(name, **loading, **kwargs | overrides)

    try:
        return with_quantizer()
    except _NothingToQuantize:
        pass
    except SafetensorError:
        # To learn a type that the config lacks, transformers reads the first shard, and does not name it if it is cut.
        with_quantizer(dtype=torch.float32)
        raise
    return model_class.from_pretrained(name, config=model_config, **kwargs)
