"""A quantised layer's `weight`: a tensor subclass over the one packed copy.

It has the dense weight's shape and type. Moving or copying it gives another quantised weight. Any other operation that
reads it gets a dense copy, and one that would write to it or to a view of it raises.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from tilewright._torch import stores

aten = torch.ops.aten
_INNER = "inner"  # the prefix of the attributes through which tracing reaches a store's tensors


def _refusal(action: str) -> RuntimeError:
    return RuntimeError(
        f"{action} would write to a quantised weight, and rounding would lose small changes. Change the dense model "
        "before tilewright.accelerate, or keep a LoRA unmerged. For a copy that can be written, call dequantize()"
    )


def _written(operator: Any, args: Any, kwargs: Any) -> list[Any]:
    declared = operator._schema.arguments
    values = {argument.name: value for argument, value in zip(declared, args, strict=False)} | kwargs
    written = [values.get(each.name) for each in declared if each.alias_info and each.alias_info.is_write]
    # Collectives such as broadcast_ do not declare what they write.
    return tree_leaves(written or (args[:1] if operator._schema.name.endswith("_") else []))


class _Wrapper(Tensor):
    """A tensor that has no elements in memory of its own. `dequantize` gives them."""

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if operator in _HANDLERS and (result := _HANDLERS[operator](*args, **kwargs)) is not NotImplemented:
            return result
        # Under inference_mode, operators such as `to` and `reshape` arrive whole.
        if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if any(isinstance(value, _Wrapper) for value in _written(operator, args, kwargs)):
            raise _refusal(operator._schema.name)
        dense_args, dense_kwargs = tree_map_only(_Wrapper, lambda tensor: tensor._dense(), (args, kwargs))
        result = operator(*dense_args, **dense_kwargs)
        if not operator.is_view or not isinstance(args[0], _Wrapper):
            return result
        with torch.inference_mode(args[0].is_inference()):
            return tree_map_only(Tensor, ReadOnlyView, result)

    def _dense(self) -> Tensor:
        raise NotImplementedError

    def dequantize(self) -> Tensor:
        """A dense copy."""
        return self * 1

    def numpy(self, *, force: bool = False) -> Any:
        array = self._dense().numpy(force=force)
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self._dense().tolist()

    def __format__(self, spec: str) -> str:
        return format(self._dense(), spec) if spec else repr(self)

    def __dlpack__(self, **options: Any) -> Any:
        if options.get("copy") is False:
            raise BufferError("a quantised weight can be exported only as a dense copy")
        return self._dense().__dlpack__(**options)


class ReadOnlyView(_Wrapper):
    """A slice, transpose or other view of a quantised weight. It views a dense copy, so a write would be lost."""

    viewed: Tensor

    def __new__(cls, viewed: Tensor) -> ReadOnlyView:
        layout: dict[str, Any] = {"strides": viewed.stride(), "storage_offset": viewed.storage_offset()}
        view = Tensor._make_wrapper_subclass(cls, viewed.shape, dtype=viewed.dtype, device=viewed.device, **layout)
        view.viewed = viewed
        return view

    def _dense(self) -> Tensor:
        return self.viewed

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["viewed"], None

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], *_: Any) -> ReadOnlyView:
        return ReadOnlyView(tensors["viewed"])

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.viewed.__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ReadOnlyView({self.viewed!r})"


class QuantizedWeight(_Wrapper):
    """`wrap` makes one. `detach` and `data` share its store, so each sees what is loaded through the others."""

    store: stores.Store
    format: str  # a key of FORMATS
    transposed: bool  # whether the shape ends in (K, N), as in transformers' Conv1D

    def __new__(cls, data: Tensor, requires_grad: bool = False, **attributes: Any) -> Any:
        """The accelerate library remakes a parameter by calling its class, at times with its attributes too."""
        if not isinstance(data, QuantizedWeight):
            raise _refusal("Assigning a dense tensor")
        return nn.Parameter(data, requires_grad)

    def like(self, store: stores.Store, dtype: torch.dtype | None = None) -> QuantizedWeight:
        return wrap(store, self.format, dtype or self.dtype, self.transposed)

    def _dense(self) -> Tensor:
        dense = stores.dequantize(self.store, self.dtype)
        return dense.mT.contiguous() if self.transposed else dense

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        # PyTorch's own setter takes the new device and type, and would leave the old store behind.
        if not isinstance(value, QuantizedWeight) or value.transposed != self.transposed:
            raise _refusal("Assigning to .data")
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        self.store, self.format = value.store, value.format

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        if isinstance(self.store, stores.PackedRows):
            return self.store.nbytes
        return sum(tensor.nbytes for tensor in self._memory())

    def element_size(self) -> float:  # type: ignore[override]
        """The mean over codes and scales, because libraries count memory as this times `numel()`."""
        return self.nbytes / max(self.numel(), 1)

    def data_ptr(self) -> int:
        """The accelerate library tells tied weights from others by this."""
        return self._memory()[0].data_ptr() + getattr(self.store, "start", 0)

    def _memory(self) -> list[Tensor]:
        return list(stores.memory_of(self.store).values())

    def share_memory_(self) -> QuantizedWeight:
        for tensor in self._memory():
            tensor.share_memory_()
        return self

    def is_shared(self) -> bool:
        return all(tensor.is_shared() for tensor in self._memory())

    def is_pinned(self, device: Any = None) -> bool:
        return all(tensor.is_pinned() for tensor in self._memory())

    def pin_memory(self, device: Any = None) -> QuantizedWeight:
        pinned = {name: tensor.pin_memory() for name, tensor in stores.memory_of(self.store).items()}
        return self.like(stores.with_attributes(type(self.store), vars(self.store) | pinned))

    def record_stream(self, stream: Any) -> None:
        for tensor in self._memory():
            tensor.record_stream(stream)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith(_INNER):
            raise AttributeError(f"'QuantizedWeight' object has no attribute {name!r}")
        return getattr(self.store, name.removeprefix(_INNER))

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        memory = stores.memory_of(self.store)
        # A compiled model runs no Python of the layer's, but its guards call this.
        if self.is_cuda and torch.cuda.is_initialized():
            stores.note_capture(self.store)
        others = tuple((name, value) for name, value in vars(self.store).items() if name not in memory)
        return [_INNER + name for name in memory], (type(self.store), others, self.format, self.dtype, self.transposed)

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], context: tuple[Any, ...], *_: Any) -> QuantizedWeight:
        kind, others, *settings = context
        memory = {name.removeprefix(_INNER): tensor for name, tensor in tensors.items()}
        return wrap(stores.with_attributes(kind, memory | dict(others)), *settings)

    def _settings(self) -> tuple[Any, ...]:
        return self.format, self.dtype, self.transposed, isinstance(self, nn.Parameter), self.requires_grad

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _rebuild, (self.store, *self._settings())

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return _rebuild(stores.copy_to(self.store, self.format, self.device), *self._settings())

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantizedWeight({self.format}, shape={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"


def wrap(store: stores.Store, format: str, dtype: torch.dtype, transposed: bool = False) -> QuantizedWeight:
    shape = (*store.shape[:-2], store.shape[-1], store.shape[-2]) if transposed else store.shape
    weight = Tensor._make_wrapper_subclass(QuantizedWeight, shape, dtype=dtype, device=store.device)
    weight.store, weight.format, weight.transposed = store, format, transposed
    return weight


def _rebuild(store: stores.Store, *settings: Any) -> Tensor:
    *of_weight, is_parameter, requires_grad = settings
    weight = wrap(store, *of_weight)
    return nn.Parameter(weight, requires_grad) if is_parameter else weight.requires_grad_(requires_grad)


@torch.library.custom_op("tilewright::quantized_linear", mutates_args=())
def quantized_linear(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """A quantised layer's product as tracing and autograd see it. The weight's own dispatch does the work."""
    raise TypeError(f"weight is a {type(weight).__name__} but must be a quantised layer's")


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.transposed = inputs[1].transposed
    ctx.save_for_backward(inputs[1])


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """The input's gradient lets an adapter train behind a quantised layer."""
    for_x, for_weight, for_bias, _ = ctx.needs_input_grad
    if for_weight:
        raise RuntimeError("a quantised weight has no gradient: call requires_grad_(False) on it")
    weight = ctx.saved_tensors[0].dequantize().to(gradient.dtype)
    of_x = gradient @ (weight.T if ctx.transposed else weight) if for_x else None
    return of_x, None, gradient.reshape(-1, gradient.shape[-1]).sum(0) if for_bias else None, None


quantized_linear.register_autograd(_backward, setup_context=_remember)

# Each returns NotImplemented to leave the operator to the general rule.
_HANDLERS: dict[Any, Callable[..., Any]] = {}


def handle_with(operator: Any, function: Callable[..., Any]) -> None:
    """Registers a function for all the operator's calls that have a QuantizedWeight."""
    _HANDLERS[operator] = function


def _handles(*operators: Any, place: int = 0) -> Callable[[Callable[..., Any]], None]:
    """Registers a function for the operators' calls that have a QuantizedWeight as argument number `place`."""

    def register(function: Callable[..., Any]) -> None:
        def handler(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs) if isinstance(args[place], QuantizedWeight) else NotImplemented

        _HANDLERS.update(dict.fromkeys(operators, handler))

    return register


@_handles(torch.ops.tilewright.quantized_linear.default, place=1)
def _product(x: Tensor, weight: QuantizedWeight, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    if x.is_cuda and torch.cuda.is_initialized():
        stores.note_capture(weight.store)
    return stores.product(x, weight.store, weight.format, bias, dtype)


@_handles(aten.detach.default, aten.alias.default)
def _alias(weight: QuantizedWeight) -> Tensor:
    with torch.inference_mode(weight.is_inference()):  # A view shares its base's version counter, or its lack of one.
        return weight.like(weight.store)


@_handles(aten._to_copy.default, aten.clone.default)
def _copy(weight: QuantizedWeight, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    if dtype is not None and not dtype.is_floating_point:
        return NotImplemented
    return weight.like(stores.copy_to(weight.store, weight.format, device or weight.device), dtype)


@_handles(aten.empty_like.default)
def _empty(weight: QuantizedWeight, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    """`Module.to_empty` names a device and no type. Other callers want memory that they can write."""
    if device is None or dtype is not None:
        return NotImplemented
    if device.type == "meta":
        return weight.like(stores.on_meta(weight.store, weight.format))
    return weight.like(stores.zeros_like(weight.store, weight.format, device))


@_handles(aten.copy_.default)
def _overwrite(target: QuantizedWeight, source: Tensor, non_blocking: bool = False) -> Any:
    if not isinstance(source, QuantizedWeight):
        return NotImplemented
    if (source.format, source.shape, source.transposed) != (target.format, target.shape, target.transposed):
        raise ValueError(f"{source!r} cannot be copied into {target!r}")
    stores.overwrite(target.store, source.store)
    return target
