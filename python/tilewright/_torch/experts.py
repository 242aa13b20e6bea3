"""The experts modules that `accelerate` leaves in a model. Each is still an instance of the class that it replaces."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

import tilewright as tw
from tilewright._formats import FORMATS
from tilewright._torch import classes, layers, offloading, routes, stores
from tilewright._torch.experts_interface import activation_of, stack_names
from tilewright._torch.parameter import QuantizedWeight, wrap
from tilewright._torch.quantized_moe import quantized_moe, run_quantized_moe
from tilewright.ops._activations import ACTIVATIONS


class Experts(nn.Module):
    """A quantised stack's state dict holds a checkpoint's tensors, with the stack's name as their prefix."""

    activation: str
    stacks: tuple[str, str]
    is_transposed: bool

    def forward(
        self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, residual: Tensor | None = None
    ) -> Tensor:
        x, (first, second) = hidden_states, self.stacks
        gate_up, down = getattr(self, first), getattr(self, second)
        parameters: dict[str, Any] = self._parameters
        gate_up_bias, down_bias = parameters.get(first + "_bias"), parameters.get(second + "_bias")
        if self.is_transposed:
            _require_rearranged(gate_up)
        if isinstance(gate_up, QuantizedWeight) or isinstance(down, QuantizedWeight):
            operands = x, gate_up, down, top_k_index, top_k_weights, gate_up_bias, down_bias
            if not layers.is_recorded(*operands, residual):
                return run_quantized_moe(*operands, self.activation, self.is_transposed, residual)
            return _plus(residual, quantized_moe(*operands, self.activation, self.is_transposed))
        if not routes.takes_experts(x.device, routes.dtype_of_call(x)):
            return _plus(residual, super().forward(x, top_k_index, top_k_weights))
        return tw.moe(
            x,
            *((gate_up.mT, down.mT) if self.is_transposed else (gate_up, down)),
            top_k_index,
            top_k_weights,
            activation=self.activation,
            gate_up_bias=gate_up_bias,
            down_bias=down_bias,
            residual=residual,
            out_dtype=x.dtype,
        )

    def _apply_gate(self, gate_up: Tensor) -> Tensor:
        """transformers' own functions call this, when a call is handed back to them."""
        return ACTIVATIONS[self.activation].apply(gate_up)

    def extra_repr(self) -> str:
        return f"activation={self.activation}, format={layers.format_of(self)}"

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "_hf_hook":  # The accelerate library tells a module of its hook in no other way.
            _adapt_offloading(self)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Experts:
        with layers.applied_to_quantized(self, fn):
            return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        own: dict[str, Any] = {}
        super()._save_to_state_dict(own, "", keep_vars)
        for name, tensor in own.items():
            if not isinstance(tensor, QuantizedWeight):
                destination[prefix + name] = _in_stock_order(self, name, tensor)
                continue
            if tensor.is_meta and (hook := offloading.hook_of(self)):
                tensor = hook.weights_map.on_device(name, "cpu")
            for part, value in stores.to_checkpoint(tensor.store, tensor.format).items():
                destination[f"{prefix}{name}.{part}"] = value

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        metadata, _, missing, _, errors = rest
        state_dict = dict(state_dict)
        for name, current in self.named_parameters(recurse=False):
            key, given = prefix + name, state_dict.get(prefix + name)
            if not isinstance(current, QuantizedWeight):
                if isinstance(given, Tensor) and given.shape == current.shape:
                    state_dict[key] = _rearranged(self, name, given)
            elif not isinstance(given, QuantizedWeight):
                state_dict[key] = current
                tensors = {each: state_dict.pop(each) for each in list(state_dict) if each.startswith(key + ".")}
                keeps_device = metadata.get("assign_to_params_buffers") or current.is_meta
                try:
                    if given is not None:
                        raise ValueError(f"the state dict holds it dense, but the module holds it as {current.format}")
                    if tensors:
                        moved = tensors if keeps_device else {k: v.to(current.device) for k, v in tensors.items()}
                        state_dict[key] = from_checkpoint(self, name, moved, key, current.format)
                    else:
                        missing.extend(f"{key}.{each.name}" for each in FORMATS[current.format].required_parts.values())
                except (TypeError, ValueError) as error:
                    errors.append(f"{key}: {error}")
        super()._load_from_state_dict(state_dict, prefix, *rest)


def _plus(residual: Tensor | None, y: Tensor) -> Tensor:
    return y if residual is None else residual + y


def _rearranged(module: Any, name: str, stock: Tensor) -> Tensor:
    """gpt-oss alternates gate and up, and stores (K, N). Kernels need [gate; up], and k adjacent. The shape stays."""
    if not module.is_transposed:
        return stock
    rows = stock.mT if stock.dim() == 3 else stock
    rows = torch.cat([rows[:, 0::2], rows[:, 1::2]], dim=1) if name.startswith("gate_up") else rows
    return rows.contiguous().mT if stock.dim() == 3 else rows


def _in_stock_order(module: Any, name: str, tensor: Tensor) -> Tensor:
    if not module.is_transposed:
        return tensor
    return torch.stack(tensor.chunk(2, -1), dim=-1).flatten(-2) if name.startswith("gate_up") else tensor.contiguous()


def _require_rearranged(gate_up: Tensor) -> None:
    """Its strides are the only sign that a tensor of the stock order has taken the parameter's place."""
    if not isinstance(gate_up, QuantizedWeight) and gate_up.stride(1) != 1 and gate_up.shape[1] > 1:
        raise RuntimeError(
            "gate_up_proj was replaced after tilewright.accelerate had put its columns in the order [gate; up], so "
            "their order is not known. Use load_state_dict, or leave the experts alone with skip=['experts']"
        )


def format_for(weights: str) -> str:
    """Experts have no int8 activations, so for "w8a8" they keep its int8 weights alone."""
    return weights if FORMATS[weights].packed else FORMATS[weights].codes


def is_gated(module: Any, name: str) -> bool:
    return module.has_gate and name == stack_names(module)[0]


def parameter_for(module: Any, name: str, store: stores.Store, format: str, dtype: torch.dtype | None = None) -> Any:
    with torch.inference_mode(False):
        weight = wrap(store, format, dtype or getattr(module, name).dtype, module.is_transposed)
        return nn.Parameter(weight, requires_grad=False)


def quantized_parameter(module: Any, name: str, dense: Tensor, weights: str) -> Any:
    """A frozen parameter that can take the place of a stack. `dense` is in the order that the module has now."""
    dense = dense.detach() if isinstance(module, Experts) else _rearranged(module, name, dense.detach())
    store = stores.quantize(dense.mT if module.is_transposed else dense, format_for(weights), is_gated(module, name))
    return parameter_for(module, name, store, format_for(weights), dense.dtype)


def from_checkpoint(module: Any, name: str, tensors: Mapping[str, Tensor], prefix: str, format: str) -> Any:
    current = getattr(module, name)
    experts, n, k = current.shape
    shape = (experts, k, n) if module.is_transposed else (experts, n, k)
    store = stores.from_checkpoint(tensors, prefix, format, shape, is_gated(module, name))
    return parameter_for(module, name, store, format)


class _Offloaded(Mapping[str, Tensor]):
    """A hook's map of offloaded tensors. They are a state dict's, so each parameter is made from them when wanted."""

    def __init__(self, module: nn.Module, stored: Mapping[str, Tensor], device: Any) -> None:
        self.module, self.stored, self.device = module, stored, device

    def on_device(self, name: str, device: Any) -> Tensor:
        current = getattr(self.module, name)
        if not isinstance(current, QuantizedWeight):
            return _rearranged(self.module, name, self.stored[name].to(device))
        found = {part.name: self.stored.get(f"{name}.{part.name}") for part in FORMATS[current.format].parts.values()}
        tensors = {key: tensor.to(device) for key, tensor in found.items() if tensor is not None}
        return from_checkpoint(self.module, name, tensors, "", current.format) if tensors else self.stored[name]

    def __getitem__(self, name: str) -> Tensor:
        return self.on_device(name, self.device)

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored)

    def __len__(self) -> int:
        return len(self.stored)


def _adapt_offloading(module: nn.Module) -> None:
    hook = offloading.hook_of(module)
    if hook is not None and not isinstance(hook.weights_map, _Offloaded):
        hook.weights_map = _Offloaded(module, hook.weights_map, hook.execution_device)
        names = dict(module.named_parameters())
        hook.original_devices = {name: hook.original_devices.get(name, torch.device("cpu")) for name in names}


@functools.cache
def _class_for(base: type) -> type:
    return classes.derived(base, (Experts, base), new_experts)


def new_experts(base: type) -> Any:
    return object.__new__(_class_for(base))


def replace(module: Any) -> None:
    """Gives a recognised module our class. It and its parameters keep their identities."""
    if not isinstance(module, Experts):
        module.activation, module.stacks = activation_of(module), stack_names(module)
        for name, parameter in module.named_parameters(recurse=False):
            if module.is_transposed and not isinstance(parameter, QuantizedWeight):
                parameter.data = _rearranged(module, name, parameter.data)
        base: type = type(module)
        classes.change(module, _class_for(base))
        module.is_concatenated = True
        _adapt_offloading(module)
    for name in module.stacks:
        if module.has_bias and isinstance(getattr(module, name), QuantizedWeight):
            getattr(module, name + "_bias").requires_grad_(False)
