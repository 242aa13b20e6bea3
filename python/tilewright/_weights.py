"""Quantised weights: packing and rounding."""

from __future__ import annotations

import math
import numbers
import sys
from typing import Any, Literal, TypeAlias

from tilewright import _native
from tilewright._formats import FORMATS
from tilewright._frameworks import DType, Tensor, dtype_name, framework_of

# n, k, format, gated, block-scaled; and where there are zero points: groups, the scales' type, has a group_index.
# A stack has all eight, and then its number of experts.
Description: TypeAlias = tuple[Any, ...]
RowScales: TypeAlias = Literal["none", "one", "experts", "each"]  # how many different values multiply whole rows

DEFAULT_ZERO_POINT = 8


class PackedWeight:
    """An (N, K) quantised weight, or an (E, N, K) stack, in its device's own layout.

    `pack_weight` and `quantize_weight` make one.
    """

    def __init__(self, storage: Tensor, description: Description, row_scales: RowScales) -> None:
        self._storage = storage
        self._description = description
        self._row_scales = row_scales

    @property
    def shape(self) -> tuple[int, ...]:
        return *filter(None, self._description[8:]), self._description[0], self._description[1]

    @property
    def format(self) -> str:
        return self._description[2]

    @property
    def gated(self) -> bool:
        return self._description[3]

    @property
    def nbytes(self) -> int:
        return int(self._storage.shape[0])

    @property
    def device(self) -> Any:
        return framework_of("weight", self._storage).device(self._storage)

    def unpack(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """(data, scale, global_scale), as a checkpoint holds them and `pack_weight` takes them."""
        tensors = self.tensors()
        if "group_index" in tensors or (
            "zero_point" in tensors and (tensors["zero_point"] != DEFAULT_ZERO_POINT).any()
        ):
            extra = "a group_index" if "group_index" in tensors else "zero points"
            raise ValueError(f"this {self.format} weight has {extra}, which unpack() would lose: call tensors()")
        return tensors["data"], tensors["scale"], tensors.get("global_scale")

    def tensors(self) -> dict[str, Tensor]:
        """The tensors that `pack_weight` takes, by its names for them, to make this weight again."""
        data, scale, rows, zero_point, group_index = _native.unpack(self._storage, self._description)
        if self._row_scales == "one" and self.shape[-2] > 0:
            rows = rows.reshape(-1)[:1].reshape(())
        elif self._row_scales == "experts" and self.shape[-2] > 0:
            rows = rows[:, :1].reshape(-1) * 1  # The product is a dense copy, which safetensors can save.
        parts = {
            "data": data,
            "scale": rows if scale is None else scale,
            "global_scale": None if scale is None or self._row_scales == "none" else rows,
            "zero_point": zero_point,
            "group_index": group_index,
        }
        return {key: tensor for key, tensor in parts.items() if tensor is not None}

    def dequantize(self, dtype: DType = "float32") -> Tensor:
        """The dense weight."""
        return _native.dequantize(self._storage, self._description, dtype_name(dtype))

    def to(self, device: Any) -> PackedWeight:
        """This weight, packed anew for `device` unless it is already there."""
        framework = framework_of("weight", self._storage)
        if framework.device(framework.move(self._storage[:0], device)) == self.device:
            return self
        tensors = {key: framework.move(tensor, device) for key, tensor in self.tensors().items()}
        return pack_weight(format=self.format, gated=self.gated, **tensors)

    def __reduce__(self) -> tuple[Any, ...]:
        tensors = self.tensors()
        # PyTorch's float8 tensors do not survive plain pickling, so they travel as bytes.
        types = {key: tensor.dtype for key, tensor in tensors.items() if "float8" in str(tensor.dtype)}
        return _unpickle, (tensors | {key: _as_bytes(tensors[key]) for key in types}, types, self.format, self.gated)

    def __repr__(self) -> str:
        return f"PackedWeight(shape={self.shape}, format={self.format!r}, gated={self.gated}, device='{self.device}')"


def _unpickle(tensors: dict[str, Tensor], types: dict[str, DType], format: str, gated: bool) -> PackedWeight:
    tensors = tensors | {key: tensors[key].view(dtype) for key, dtype in types.items()}
    return pack_weight(format=format, gated=gated, **tensors)


def _repack(data: Tensor, scale: Tensor, global_scale: Tensor | None, format: str, gated: bool) -> PackedWeight:
    """Pickles of version 0.1.0 name this function."""
    return pack_weight(data, scale, format, global_scale=global_scale, gated=gated)


def _is_torch(tensor: Tensor) -> bool:
    return isinstance(tensor, getattr(sys.modules.get("torch"), "Tensor", ()))


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.view(sys.modules["torch"].uint8 if _is_torch(tensor) else "uint8")


def as_float32(tensor: Tensor) -> Tensor:
    return tensor.float() if _is_torch(tensor) else tensor.astype("float32")


def _readable(tensor: Tensor) -> Tensor:
    """The tensor, or a copy if the binding could not read it. One that is mapped from a file need not be aligned."""
    if not _is_torch(tensor):
        return tensor if getattr(getattr(tensor, "flags", None), "aligned", True) else tensor.copy()
    if hasattr(tensor, "__tensor_flatten__"):  # such as a quantised layer's weight, which has no elements in memory
        return tensor.dequantize()
    is_strided = tensor.layout == sys.modules["torch"].strided
    return tensor.clone() if is_strided and tensor.data_ptr() % tensor.itemsize else tensor


def _as_scale(value: Tensor | float | None, like: Tensor, is_exponent: bool = False) -> Tensor | None:
    if isinstance(value, numbers.Real):
        return framework_of("data", like).scalar(like, float(value))
    if dtype_name(getattr(value, "dtype", None)) == "float8_e8m0fnu":
        return _as_bytes(value) if is_exponent else as_float32(value)
    return _readable(value)


def pack_weight(
    data: Tensor,
    scale: Tensor | float,
    format: str,
    *,
    global_scale: Tensor | float | None = None,
    gated: bool = False,
    out: PackedWeight | None = None,
    zero_point: Tensor | None = None,
    group_index: Tensor | None = None,
) -> PackedWeight:
    """Packs a checkpoint's codes and scales, in format "fp8", "int8", "int4", "nvfp4" or "mxfp4".

    `global_scale` multiplies. `gated` arranges rows [gate; up] for swiglu. `out` is overwritten in place and keeps its
    arrangement, so a CUDA graph that uses it sees the new values. This waits for the device, to refuse NaN codes.

    An int4 weight is (code - zero_point) * scale. `zero_point` has the scale's shape (N, G), and is 8 by default.
    `group_index` (K,) gives each k's group, for a weight that was quantised in activation order.

    For a stack of experts, every tensor has a leading axis of E. A scale or global scale may also be one value for all.
    """
    if out is not None and not isinstance(out, PackedWeight):
        raise TypeError(f"out is a {type(out).__name__} but must be a PackedWeight")
    # The binding refuses a format that it does not know.
    known = FORMATS.get(format) if isinstance(format, str) else None
    scale = _as_scale(scale, data, is_exponent=known is not None and known.parts["scale"].dtype == "uint8")
    data, global_scale = _readable(data), _as_scale(global_scale, data)
    target = (None, None) if out is None else (out._storage, out._description)
    groups = _readable(zero_point), _readable(group_index)
    storage, description = _native.pack(data, scale, format, global_scale, *groups, bool(gated), *target)
    local = FORMATS[format].has_group_scales or description[4]
    factors: list[Tensor] = [part for part in (None if local else scale, global_scale) if part is not None]
    row_scales: RowScales = "none"
    if factors:
        most = max(math.prod(part.shape) for part in factors)
        row_scales = "one" if most == 1 else "experts" if (most,) == description[8:] else "each"
    if out is None:
        return PackedWeight(storage, description, row_scales)
    out._row_scales = row_scales
    return out


def quantize_weight(weight: Tensor, format: str, *, gated: bool = False, group_size: int | None = None) -> PackedWeight:
    """Rounds a float (N, K) or (E, N, K) weight to nearest, and packs it. The 8-bit formats get a scale for each row.

    int4 is asymmetric. Its `group_size` is by default the largest of 128, 64 and 32 that divides K.
    """
    data, scale, global_scale, zero_point = _native.quantize_weight(_readable(weight), format, group_size)
    return pack_weight(data, scale, format, global_scale=global_scale, gated=gated, zero_point=zero_point)
