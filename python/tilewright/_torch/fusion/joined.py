"""One product for sibling linear layers. Their weights become parts of one, so nothing is held twice."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import tilewright as tw
from tilewright import PackedWeight, reference
from tilewright._torch import experts_interface, layers, packed_rows, routes, stores
from tilewright._torch.parameter import QuantizedWeight

LINEAR_CLASSES = (layers.Linear, layers.QuantizedLinear)


def _join_dense(tensors: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
    with torch.inference_mode(tensors[0].is_inference()), torch.no_grad():
        whole = torch.cat(list(tensors))
        return whole, whole.split([len(tensor) for tensor in tensors])


def _join_stores(parts: Sequence[Any], gated: bool) -> tuple[Any, Sequence[Any]]:
    if isinstance(parts[0], PackedWeight):
        return packed_rows.join(parts, gated)
    (data, rows), (scale, scales) = (_join_dense([getattr(part, key) for part in parts]) for key in ("data", "scale"))
    return stores.RowScaledInt8(data, scale), list(map(stores.RowScaledInt8, rows, scales))


def _require_alike(siblings: Sequence[Any]) -> None:
    def kind_of(tensor: Any) -> tuple[Any, ...]:
        if tensor is None:
            return ()
        return type(tensor), tensor.dtype, tensor.device, tensor.shape[1:], getattr(tensor, "format", None)

    if any(type(layer) not in LINEAR_CLASSES or "forward" in vars(layer) for layer in siblings):
        raise ValueError("not all of them are Tilewright's own layers")
    if any(type(layer._parameters.get("weight")) not in (nn.Parameter, QuantizedWeight) for layer in siblings):
        raise ValueError("another library holds their weights")
    if len({(kind_of(layer.weight), kind_of(layer.bias)) for layer in siblings}) > 1:
        raise ValueError("their formats, types, devices or biases differ")
    if len({id(layer.weight) for layer in siblings}) < len(siblings):
        raise ValueError("they share a weight")
    if siblings[0].weight.is_meta:
        raise ValueError("their weights are on the meta device")


class _WithInputGradient(torch.autograd.Function):
    """A frozen, packed product, behind which an adapter can train. The backward pass makes a dense copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, joined: Joined) -> Tensor:
        ctx.save_for_backward(x)
        ctx.joined = joined
        return joined.quantized_product(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (x,), joined, dtype = ctx.saved_tensors, ctx.joined, gradient.dtype
        weight = stores.dequantize(joined.weight, dtype)
        bias = None if joined.bias is None else joined.bias.to(dtype)
        pull_back = torch.func.vjp(lambda x: reference.linear(x.to(dtype), weight, bias, joined.activation), x)[1]
        return pull_back(gradient)[0], None


class Joined:
    """`act_fn` is what gates two layers. It raises ValueError, and changes nothing, if they cannot be joined."""

    weight: Any

    def __init__(self, siblings: Mapping[str, Any], act_fn: nn.Module | None) -> None:
        _require_alike(list(siblings.values()))
        weights, biases = ([getattr(layer, name) for layer in siblings.values()] for name in ("weight", "bias"))
        self.act_fn, self.activation = act_fn, experts_interface.names_of(act_fn)[1]
        self.rows = [len(weight) for weight in weights]
        self.format = getattr(weights[0], "format", None)
        self.members = [(name, each, type(each), each.weight, each.bias) for name, each in siblings.items()]
        self.parameters = [each for each in (*weights, *biases) if each is not None]
        self.memory: list[tuple[Tensor, Tensor]] = []
        self.stores: list[tuple[QuantizedWeight, Any]] = []
        if self.format is None:
            self.weight = self._share(weights)
        else:
            own = [each.store.apart() if isinstance(each.store, stores.PackedRows) else each.store for each in weights]
            with torch.inference_mode(False):
                self.weight, parts = _join_stores(own, self.activation is not None)
            self.stores = list(zip(weights, parts, strict=True))
            for weight, part in self.stores:
                weight.store = part
                self.memory.append((weight, _codes_of(part)))
        self.bias = None if biases[0] is None else self._share(biases)

    def _share(self, parameters: Sequence[Tensor]) -> Tensor:
        whole, views = _join_dense(parameters)
        for parameter, view in zip(parameters, views, strict=True):
            parameter.data = view
            self.memory.append((parameter, view))
        return whole

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a block joins its own layers anew."""
        return type(None), ()

    def serves(self, modules: Mapping[str, Any]) -> bool:
        """Whether the block still has these layers, and they still have these weights. Each call asks."""
        for name, layer, kind, weight, bias in self.members:
            parameters = layer._parameters
            if modules.get(name) is not layer or type(layer) is not kind:
                return False
            if parameters.get("weight") is not weight or parameters.get("bias") is not bias:
                return False
        for parameter, memory in self.memory:
            if not _lies_in(parameter, memory):
                return False
        return self.act_fn is None or modules.get("act_fn") is self.act_fn

    def separate(self) -> None:
        """Rows of a packed weight can be multiplied only along with the others, so each layer gets its own back."""
        for weight, _ in self.stores:
            if isinstance(weight.store, stores.PackedRows):
                with torch.inference_mode(False):
                    weight.store = weight.store.apart()

    def quantized_product(self, x: Tensor) -> Tensor:
        if x.is_cuda and not torch.compiler.is_compiling():
            stores.note_capture(*[part for _, part in self.stores])
        return stores.product(x, self.weight, str(self.format), self.bias, routes.dtype_of_call(x), self.activation)

    def product(self, x: Tensor) -> Tensor | None:
        """The layers' results side by side, or their gated activation. It is None if each must be called by itself."""
        if torch.is_grad_enabled():
            if any(each.requires_grad for each in self.parameters):
                return None
            if x.requires_grad and self.format is not None:
                return None if torch.compiler.is_compiling() else _WithInputGradient.apply(x, self)
        if self.format is not None:
            return self.quantized_product(x)
        precision = routes.precision_of(x)
        if precision is None:
            return None
        return tw.linear(x, self.weight, self.bias, activation=self.activation, precision=precision)


@torch.compiler.assume_constant_result
def _lies_in(parameter: Any, memory: Tensor) -> bool:
    """Whether a dense parameter is still that view, or a quantised one still keeps its codes in that tensor."""
    if isinstance(parameter, QuantizedWeight):
        return _codes_of(parameter.store) is memory
    return parameter.device == memory.device and parameter.is_set_to(memory)


def _codes_of(store: Any) -> Any:
    return store.data if isinstance(store, stores.RowScaledInt8) else getattr(store, "_storage", None)
