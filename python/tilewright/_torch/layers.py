"""The layers that `accelerate` leaves in a model. Each is still an instance of the class that it replaces."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tilewright as tw
from tilewright._formats import FORMATS
from tilewright._torch import classes, convolutions, offloading, stores
from tilewright._torch.convolutions import Conv2d as Conv2d  # Pickles of version 0.1.0 look for it here.
from tilewright._torch.parameter import QuantizedWeight, quantized_linear, wrap
from tilewright._torch.routes import dtype_of_call, precision_of
from tilewright._torch.stores import RowScaledInt8 as RowScaledInt8  # Pickles of version 0.1.0 look for it here.


def _over_nested(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Calls `function` once, on the rows of all the parts."""
    if x.layout == torch.jagged:
        ragged = next(axis for axis, size in enumerate(x.shape) if not isinstance(size, int))
        nested: Any = x
        values = function(nested.values())
        return torch.nested.nested_tensor_from_jagged(values, nested.offsets(), nested.lengths(), jagged_dim=ragged)
    parts = x.unbind()
    rows = function(torch.cat([part.reshape(-1, part.shape[-1]) for part in parts]))
    results = zip(parts, rows.split([part.shape[:-1].numel() for part in parts]), strict=True)
    return torch.nested.as_nested_tensor([y.reshape(*part.shape[:-1], y.shape[-1]) for part, y in results])


def dense_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    precision = precision_of(x)
    if precision is None:
        return F.linear(x, weight, bias)
    if x.is_nested:
        return _over_nested(lambda rows: dense_linear(rows, weight, bias), x)
    return tw.linear(x, weight, bias, precision=precision)


def is_recorded(*operands: Tensor | None) -> bool:
    """Whether a call with a quantised weight must go through its operator, for tracing or autograd."""
    return torch.compiler.is_compiling() or (
        torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in operands)
    )


def _quantized_linear(x: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
    if x.is_nested:
        return _over_nested(lambda rows: _quantized_linear(rows, weight, bias), x)
    dtype = dtype_of_call(x)
    if is_recorded(x, weight, bias):
        return quantized_linear(x, weight, bias, dtype)
    if x.is_cuda:
        stores.note_capture(weight.store)
    return stores.product(x, weight.store, weight.format, bias, dtype)


def linear_onto(residual: Tensor, layer: Any, x: Tensor) -> Tensor | None:
    """residual + layer(x) as one product, for one of our layers with rows along N. It is None if that cannot be."""
    parameters: dict[str, Any] = layer._parameters
    weight, bias, dtype = parameters.get("weight"), parameters.get("bias"), dtype_of_call(x)
    if weight is None or residual.dtype != dtype or residual.shape != (*x.shape[:-1], layer.out_features):
        return None
    if not isinstance(weight, QuantizedWeight):
        precision = precision_of(x)
        return None if precision is None else tw.linear(x, weight, bias, residual=residual, precision=precision)
    if is_recorded(x, residual, weight, bias):
        return None
    if x.is_cuda:
        stores.note_capture(weight.store)
    return stores.product(x, weight.store, weight.format, bias, dtype, None, residual)


@contextlib.contextmanager
def applied_to_quantized(module: nn.Module, fn: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Does the work of `Module._apply` for the quantised parameters, and hides them while PyTorch does the rest.

    PyTorch would use swap_tensors, which refuses a parameter that torch.compile or a view refers to.
    """
    weights: dict[str, Any] = {
        name: each for name, each in module._parameters.items() if isinstance(each, QuantizedWeight)
    }
    for name, weight in weights.items():
        with torch.no_grad():
            applied: Any = fn(weight)
        if applied.is_meta != weight.is_meta:
            weights[name] = nn.Parameter(applied, weight.requires_grad)
        elif applied is not weight:
            # A change of type keeps the memory, which a CUDA graph may be using.
            is_cast = applied.dtype != weight.dtype and applied.device == weight.device
            weight.data = applied.like(weight.store) if is_cast else applied
    module._parameters.update(dict.fromkeys(weights))
    try:
        yield
    finally:
        module._parameters.update(weights)


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return dense_linear(input, self.weight, self.bias)


class TransposedLinear(nn.Module):
    """transformers' Conv1D, whose weight is (in, out)."""

    weight: Tensor
    bias: Tensor

    def forward(self, x: Tensor) -> Tensor:
        return dense_linear(x, self.weight.T, self.bias)


class Quantized(nn.Module):
    """Its state dict holds a checkpoint's tensors, never the packed layout. `.to(dtype)` leaves the scales alone.

    A dense parameter that is assigned to `weight`, as `tie_weights` does, makes it a dense layer again.
    """

    weight: Any
    bias: Any
    in_features: int
    out_features: int

    @property
    def quantized(self) -> stores.Store:
        return self.weight.store

    @property
    def dense_dtype(self) -> torch.dtype:
        return self.weight.dtype

    def forward(self, input: Tensor) -> Tensor:
        parameters: dict[str, Any] = self._parameters  # Attribute access is slow on a module.
        weight = parameters["weight"] if "weight" in parameters else self.weight  # noqa: SIM401
        if isinstance(weight, QuantizedWeight):
            bias = parameters["bias"] if "bias" in parameters else self.bias  # noqa: SIM401
            return _quantized_linear(input, weight, bias)
        return dense_linear(input, weight.T if is_transposed(self) else weight, self.bias)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, format={format_of(self)}"

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "_hf_hook":  # The accelerate library tells a layer of its hook in no other way.
            offloading.adapt(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Version 0.1.0 kept the weight outside the parameters.
        store, dtype = state.pop("quantized", None), state.pop("dense_dtype", None)
        super().__setstate__(state)
        if store is not None:
            self.weight = nn.Parameter(wrap(store, store.format, dtype), requires_grad=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Quantized:
        with applied_to_quantized(self, fn):
            return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        weight = self.weight
        if not isinstance(weight, QuantizedWeight):
            return super()._save_to_state_dict(destination, prefix, keep_vars)
        if weight.is_meta and (hook := offloading.hook_of(self)):
            weight = hook.weights_map.weight_on("cpu")
        others: dict[str, Any] = {}
        super()._save_to_state_dict(others, "", keep_vars)
        del others["weight"]
        for name, tensor in (stores.to_checkpoint(weight.store, weight.format) | others).items():
            destination[prefix + name] = tensor
        return None

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        metadata, _, missing, _, errors = rest
        if isinstance(self.weight, QuantizedWeight):
            state_dict, format = dict(state_dict), self.weight.format
            if any(name.startswith(prefix + "weight") for name in state_dict):
                _gather_weight(self, format, state_dict, prefix, metadata, errors)
            else:
                missing.extend(prefix + part.name for part in FORMATS[format].required_parts.values())
                state_dict[prefix + "weight"] = self.weight
        super()._load_from_state_dict(state_dict, prefix, *rest)


class QuantizedLinear(Quantized, nn.Linear):
    def __init__(self, quantized: tw.PackedWeight | RowScaledInt8, bias: Tensor | None = None) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features = quantized.shape
        dtype = torch.bfloat16 if bias is None else bias.dtype
        self.weight = nn.Parameter(wrap(quantized, quantized.format, dtype), requires_grad=False)
        self.register_parameter("bias", None if bias is None else nn.Parameter(bias, requires_grad=False))


def _conv1d_class(kind: type) -> type | None:
    """transformers' Conv1D, if the class derives from it."""
    found = (base for base in kind.__mro__ if base.__name__ == "Conv1D" and base.__module__.startswith("transformers."))
    return next(found, None)


def is_transposed(layer: nn.Module) -> bool:
    return not isinstance(layer, nn.Linear)


def is_linear(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear) or _conv1d_class(type(layer)) is not None


def is_ours(layer: nn.Module) -> bool:
    return type(layer).__module__.startswith(f"{__package__}.")


def is_plain(layer: nn.Module) -> bool:
    """Whether its class is one whose `forward` is known for certain: PyTorch's, transformers' or ours."""
    kind = type(layer)
    return kind in (nn.Linear, _conv1d_class(kind)) or convolutions.is_plain(layer) or is_ours(layer)


def format_of(layer: nn.Module) -> str | None:
    parameters: dict[str, Any] = layer._parameters
    return next((each.format for each in parameters.values() if isinstance(each, QuantizedWeight)), None)


def shape_of(layer: Any) -> tuple[int, ...]:
    """A linear layer's (N, K)."""
    return tuple(layer.weight.shape)[:: -1 if is_transposed(layer) else 1]


@functools.cache
def _transposed_class(base: type, quantized: bool) -> type:
    """Still a Conv1D, because libraries such as peft look for one."""

    def reduce(layer: nn.Module, protocol: int) -> tuple[Any, ...]:
        return new_transposed_linear, (base, quantized), layer.__dict__

    members = {"__reduce_ex__": reduce, "__module__": __name__}
    if quantized:
        return type("QuantizedTransposedLinear", (Quantized, base), members | {"__repr__": nn.Module.__repr__})
    return type("TransposedLinear", (TransposedLinear, base), members)


def new_transposed_linear(base: type, quantized: bool = False) -> Any:
    return object.__new__(_transposed_class(base, quantized))


def replace(layer: Any) -> None:
    """Gives a plain linear layer the class that suits its weight."""
    quantized = format_of(layer) is not None
    if base := _conv1d_class(type(layer)):
        classes.change(layer, _transposed_class(base, quantized))
    else:
        classes.change(layer, QuantizedLinear if quantized else Linear)
    if quantized:
        layer.out_features, layer.in_features = layer.weight.store.shape
        if layer.bias is not None:
            layer.bias.requires_grad_(False)
        offloading.adapt(layer)


def parameter_for(layer: Any, store: stores.Store, format: str, dtype: torch.dtype | None = None) -> Any:
    """A frozen parameter that can take the place of the layer's weight."""
    with torch.inference_mode(False):
        weight = wrap(store, format, dtype or layer.weight.dtype, is_transposed(layer))
        return nn.Parameter(weight, requires_grad=False)


def _gather_weight(
    layer: Any, format: str, state_dict: dict[str, Any], prefix: str, metadata: Any, errors: list[str]
) -> None:
    """Puts one `weight` in place of a layer's checkpoint tensors, which PyTorch then copies or assigns."""
    if isinstance(state_dict.get(prefix + "weight"), QuantizedWeight):
        return
    others = {prefix + name for name in (*layer._parameters, *layer._buffers, "_extra_state") if name != "weight"}
    children = tuple(f"{prefix}{name}." for name in layer._modules)
    names = [name for name in state_dict if name.startswith(prefix) and not name.startswith(children)]
    tensors = {name: state_dict.pop(name) for name in names if name not in others}
    state_dict[prefix + "weight"] = layer.weight
    if not metadata.get("assign_to_params_buffers") and not layer.weight.is_meta:
        device = layer.weight.device
        tensors = {name: value.to(device) if isinstance(value, Tensor) else value for name, value in tensors.items()}
    try:
        store = stores.from_checkpoint(tensors, prefix, format, shape_of(layer))
    except (TypeError, ValueError) as error:
        errors.append(f"{prefix}weight: {error}")
    else:
        state_dict[prefix + "weight"] = parameter_for(layer, store, format)


def _quantize_if_loaded_so(layer: Any, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
    format = layer._loadable_format
    if format_of(layer) is None and prefix + FORMATS[format].parts["scale"].name in state_dict:
        _gather_weight(layer, format, state_dict, prefix, rest[0], rest[-1])
        loaded = state_dict[prefix + "weight"]
        if loaded is not layer.weight:
            layer.weight = nn.Parameter(loaded.to(layer.weight.device), requires_grad=False)
            replace(layer)


def allow_quantized_load(layer: Any, format: str) -> None:
    """Lets a layer that was kept dense, such as a head, take a state dict in which it is quantised."""
    if not hasattr(layer, "_loadable_format"):
        layer.register_load_state_dict_pre_hook(_quantize_if_loaded_so)
    layer._loadable_format = format
