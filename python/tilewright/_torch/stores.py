"""What holds a quantised layer's one copy of its weight, and the ways between that and a checkpoint's tensors."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor

import tilewright as tw
from tilewright import PackedWeight
from tilewright._formats import FORMATS
from tilewright._torch.packed_rows import PackedRows as PackedRows

# These spare each call the time of spelling out a type's name.
_NAMES = {torch.bfloat16: "bfloat16", torch.float16: "float16", torch.float32: "float32"}


class RowScaledInt8:
    """The weight of a W8A8 layer, with the methods of PackedWeight that a layer uses."""

    format = "w8a8"
    gated = False

    def __init__(self, data: Tensor, scale: Tensor) -> None:
        self.data, self.scale, self.shape = data, scale, tuple(data.shape)

    @property
    def device(self) -> torch.device:
        return self.data.device

    def unpack(self) -> tuple[Tensor, Tensor, None]:
        return self.data, self.scale, None

    def tensors(self) -> dict[str, Tensor]:
        return {"data": self.data, "scale": self.scale}

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        return (self.data * self.scale.reshape(-1, 1)).to(dtype)

    def to(self, device: torch.device) -> RowScaledInt8:
        return RowScaledInt8(self.data.to(device), self.scale.to(device))


def _experts_in(shape: tuple[int, ...]) -> int:
    return shape[0] if len(shape) == 3 else 0


class OnMeta:
    """A weight on the meta device: tensors with the shapes of a checkpoint's, and no values."""

    device = torch.device("meta")

    def __init__(
        self, format: str, n: int, k: int, scale_type: str = "bfloat16", experts: int = 0, gated: bool = False
    ) -> None:
        """`scale_type` is that of group scales which may have any float type. With `experts` it is a stack."""
        stack = (experts,) if experts else ()
        self.format, self.shape, self.scale_type, self.gated = format, (*stack, n, k), scale_type, gated
        if k % FORMATS[format].group:
            raise ValueError(
                f"K is {k}, which cuts a scale group: {format} needs a multiple of {FORMATS[format].group}"
            )
        for key, part in FORMATS[format].required_parts.items():
            dtype = getattr(torch, part.dtype or (scale_type if part.covers == "group" else "float32"))
            setattr(self, "_" + key, torch.empty((*stack, *part.shape(n, k)), dtype=dtype, device="meta"))

    def tensors(self) -> dict[str, Tensor]:
        return {key: getattr(self, "_" + key) for key in FORMATS[self.format].required_parts}

    def __reduce__(self) -> tuple[Any, ...]:
        return OnMeta, (self.format, *self.shape[-2:], self.scale_type, _experts_in(self.shape), self.gated)


Store: TypeAlias = PackedWeight | PackedRows | RowScaledInt8 | OnMeta

# A CUDA graph keeps the addresses that it saw, and nothing tells us when it is gone.
_captured: weakref.WeakSet[Store] = weakref.WeakSet()


def note_capture(*stores: Store) -> None:
    if torch.cuda.is_current_stream_capturing():
        _captured.update(stores)


def memory_of(store: Store) -> dict[str, Tensor]:
    return {name: value for name, value in vars(store).items() if isinstance(value, Tensor)}


def with_attributes(kind: type[Store], attributes: Mapping[str, Any]) -> Store:
    store = object.__new__(kind)
    vars(store).update(attributes)
    return store


def from_packed(packed: PackedWeight, format: str) -> Store:
    if FORMATS[format].packed:
        return packed
    tensors = packed.tensors()
    if tensors["scale"].dim() > 1:
        raise ValueError(f"the checkpoint has block scales, but a {format} layer needs one scale for each row")
    return RowScaledInt8(tensors["data"], tensors["scale"].expand(packed.shape[0]).contiguous())


def quantize(weight: Tensor, format: str, gated: bool = False) -> Store:
    if weight.is_meta:
        scale_type = "float16" if weight.dtype == torch.float16 else "bfloat16"
        return OnMeta(format, weight.shape[-2], weight.shape[-1], scale_type, _experts_in(weight.shape), gated)
    return from_packed(tw.quantize_weight(weight, FORMATS[format].codes, gated=gated), format)


def on_meta(store: Store, format: str) -> OnMeta:
    """It keeps the scales' type, so that a loader which fills a state dict's tensors does not round them."""
    scale_type = store.scale_type if isinstance(store, OnMeta) else "bfloat16"
    if isinstance(store, PackedWeight | PackedRows) and len(store._description) > 6:
        scale_type = store._description[6]
    return OnMeta(format, store.shape[-2], store.shape[-1], scale_type, _experts_in(store.shape), store.gated)


def zeros_like(store: Store, format: str, device: torch.device) -> Store:
    parts = on_meta(store, format).tensors()
    tensors: dict[str, Any] = {key: torch.zeros_like(part, device=device) for key, part in parts.items()}
    return from_packed(tw.pack_weight(format=FORMATS[format].codes, gated=store.gated, **tensors), format)


def from_checkpoint(
    tensors: Mapping[str, Tensor], prefix: str, format: str, shape: tuple[int, ...], gated: bool = False
) -> Store:
    """Packs the tensors where they lie, and refuses any other format or shape than the layer's."""
    packed = tw.load_weight(tensors, prefix, gated=gated)
    if (packed.format, packed.shape) != (FORMATS[format].codes, shape):
        raise ValueError(f"the checkpoint holds {packed.format} {packed.shape}, not {FORMATS[format].codes} {shape}")
    return from_packed(packed, format)


def to_checkpoint(store: Store, format: str) -> dict[str, Tensor]:
    parts, tensors = FORMATS[format].parts, store.tensors()
    if extra := tensors.keys() - parts.keys():
        raise ValueError(f"a layer's weight has a {extra.pop().replace('_', ' ')}, which no {format} checkpoint holds")
    result = {}
    for key, part in parts.items():
        if part.optional and key not in tensors:
            continue
        tensor = tensors[key] if key in tensors else tensors["data"].new_ones((), dtype=torch.float32)
        result[part.name] = (
            tensor[..., None] if part.covers == "row" and tensor.dim() == len(store.shape) - 1 else tensor
        )
    return result


def copy_to(store: Store, format: str, device: torch.device) -> Store:
    """A copy that shares no memory with `store`."""
    if device.type == "meta":
        return on_meta(store, format)
    if isinstance(store, OnMeta):
        raise NotImplementedError("a quantised weight on the meta device has no values to copy: use to_empty()")
    if isinstance(store, PackedRows):
        return store.to(device)
    moved = store if device == store.device else store.to(device)
    if moved.device != store.device:
        return moved
    return with_attributes(type(store), vars(store) | {name: part.clone() for name, part in memory_of(store).items()})


def overwrite(target: Store, source: Store) -> None:
    """Keeps the target's memory where it can, so that a captured graph sees the new weight."""
    if target is source or isinstance(target, OnMeta):
        return
    if isinstance(source, OnMeta):
        raise NotImplementedError("a quantised weight on the meta device has no values to copy")
    tensors: dict[str, Any] = {key: tensor.to(target.device) for key, tensor in source.tensors().items()}
    if isinstance(target, RowScaledInt8):
        for key, tensor in target.tensors().items():
            tensor.copy_(tensors[key])
        return
    assert isinstance(source, PackedWeight | PackedRows)
    if isinstance(target, PackedRows):
        if target.overwrite(tw.pack_weight(format=target.format, **tensors)):
            return
    elif source._description[4:] == target._description[4:]:
        tw.pack_weight(format=target.format, out=target, **tensors)
        return
    if target in _captured:
        raise RuntimeError(
            "the new weight has another kind of scales, so it needs other memory and other kernels than a CUDA graph "
            "has captured for this layer. Load it with assign=True, and capture again"
        )
    # Every view of the parameter shares this object, so it is the object itself that must change.
    packed = tw.pack_weight(format=target.format, gated=target.gated, **tensors)
    target.__class__, target.__dict__ = PackedWeight, vars(packed)


def product(
    x: Tensor,
    store: Store,
    format: str,
    bias: Tensor | None,
    dtype: torch.dtype,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """activation(x @ weight.T + bias) + residual, as `dtype`. Only a whole weight takes an activation."""
    if isinstance(store, PackedWeight):
        narrow = torch.bfloat16 if dtype == torch.float32 else dtype
        x = x if x.dtype == narrow else x.to(narrow)
        return tw.linear(
            x,
            store,
            bias,
            activation=activation,
            residual=residual,
            out_dtype=_NAMES.get(dtype, dtype),
            **FORMATS[format].options,
        )
    if isinstance(store, RowScaledInt8):
        codes, scale = tw.quantize_rows(x, "int8")
        return tw.scaled_linear(
            codes,
            store.data,
            scale,
            store.scale,
            bias,
            activation=activation,
            residual=residual,
            out_dtype=_NAMES.get(dtype, dtype),
        )
    if isinstance(store, PackedRows):
        narrow = torch.bfloat16 if dtype == torch.float32 else dtype
        y = tw.linear(x.to(narrow), store.whole, out_dtype="float32", **FORMATS[format].options)
        y = y[..., store.start : store.stop]
        for term in (bias, residual):
            y = y if term is None else y + term
        return y.to(dtype).contiguous()
    if not x.is_meta:
        raise ValueError(f"weight is on the meta device but x is on {x.device}: load a state dict with assign=True")
    return x.to(dtype) @ x.new_empty(store.shape, dtype=dtype).T


@torch.library.custom_op(
    "tilewright::dequantize",
    mutates_args=(),
    schema="(Tensor storage, ScalarType dtype, int n, int k, str format, bool gated, bool blocks, "
    'int groups=0, str scale_type="float32", bool has_group_index=False, int experts=0) -> Tensor',
)
def _dequantize(storage: Tensor, dtype: torch.dtype, *description: Any) -> Tensor:
    """An operator, so that a model that reads a layer's weight still compiles."""
    return PackedWeight(storage, description, "each").dequantize(dtype)


_dequantize.register_fake(
    lambda storage, dtype, *description: storage.new_empty(
        PackedWeight(storage, description, "each").shape, dtype=dtype
    )
)


def dequantize(store: Store, dtype: torch.dtype) -> Tensor:
    if isinstance(store, OnMeta):
        return store.tensors()["data"].new_empty(store.shape, dtype=dtype)
    if isinstance(store, RowScaledInt8):
        return store.dequantize(dtype)
    if isinstance(store, PackedRows):
        return dequantize(store.whole, dtype)[store.start : store.stop].clone()
    direct = dtype if dtype in (torch.bfloat16, torch.float16) else torch.float32
    return _dequantize(store._storage, direct, *store._description).to(dtype)
