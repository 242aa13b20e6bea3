"""What the binding needs from each array library: export, allocation and the current stream."""

from __future__ import annotations

import ctypes
import functools
import math
import sys
from typing import Any, NamedTuple, TypeAlias

Tensor: TypeAlias = Any
DType: TypeAlias = Any
Shape: TypeAlias = tuple[int, ...]

_CUDA_DEVICE_TYPES = (2, 13)
_ROCM_DEVICE_TYPE = 10
_PACKED_ALIGNMENT = 16
_NO_SYNCHRONIZATION = -1
_LEGACY_STREAM, _PER_THREAD_STREAM = 1, 2  # CUDA and HIP give their default streams the same handles.
_FIRST_TORCH_FOR_MPS = (2, 10)  # Earlier ones add a view's offset to the address of its MTLBuffer.
# These are torch::mps::get_dispatch_queue, get_command_buffer, commit and synchronize, from PyTorch's C++ API.
_MPS_QUEUE_SYMBOLS = (
    "_ZN5torch3mps18get_dispatch_queueEv",
    "_ZN5torch3mps18get_command_bufferEv",
    "_ZN5torch3mps6commitEv",
    "_ZN5torch3mps11synchronizeEv",
)
_ARRAY_TYPES = {"torch": "Tensor", "numpy": "ndarray", "cupy": "ndarray", "jax": "Array", "mlx.core": "array"}
# Types that some libraries will not export, and the integers that carry their bits.
_CARRIERS = {
    "bfloat16": "int16",
    "float8_e4m3fn": "int8",
    "float8_e4m3fnuz": "int8",
    "float8_e5m2": "int8",
}


def dtype_name(dtype: DType) -> str | None:
    """The name of a PyTorch, NumPy, CuPy, JAX or MLX type, such as "bfloat16"."""
    if dtype is None:
        return None
    return getattr(dtype, "__name__", None) or str(dtype).removeprefix("torch.").removeprefix("mlx.core.")


def _dlpack_stream(device_type: int, stream: int | None) -> int | None:
    """What `__dlpack__` calls a stream. For None, the array's library is told that it need not wait for anything."""
    if device_type not in (*_CUDA_DEVICE_TYPES, _ROCM_DEVICE_TYPE):
        return None
    if stream is None:
        return _NO_SYNCHRONIZATION
    if device_type != _ROCM_DEVICE_TYPE:
        return stream or _LEGACY_STREAM
    if stream == _PER_THREAD_STREAM:
        raise BufferError("DLPack cannot name HIP's per-thread default stream")
    return 0 if stream == _LEGACY_STREAM else stream


class Framework:
    """A library known only through DLPack and the array API, such as JAX."""

    exchange_api: Any = None
    mutable = True
    has_fp8 = True  # If not, its uint8 arrays stand for E4M3 ones.
    is_torch = False
    is_dry_run = False
    is_metadata = False
    # Whether work on stream() is ordered with the library's own. If not, a call waits for its work.
    stream_ordered = False

    def stream(self, like: Tensor) -> int:
        return 0

    def metal_queue(self) -> tuple[int, ...] | None:
        """The addresses of a ProducerQueue's functions. Without them, an export must wait for the library's work."""
        return None

    def export(self, array: Tensor, stream: int | None, writes: bool) -> tuple[Any, str | None]:
        """A capsule that is ready on `stream` (None: on the library's own), and the true type if it shows another."""
        stream = _dlpack_stream(array.__dlpack_device__()[0], stream)
        # Older producers know fewer keywords. A write to a copy would be lost, so none may be made for one.
        for keywords in ({"copy": False}, {}) if writes else ({},):
            try:
                return array.__dlpack__(stream=stream, max_version=(1, 0), **keywords), None
            except TypeError:
                continue
        return array.__dlpack__(stream=stream), None

    def empty(self, like: Tensor, shape: Shape, strides: Shape, dtype: str) -> Tensor:
        """A new array. `strides` are the best ones and leave no gaps, but any others will do."""
        module = like.__array_namespace__()
        return module.empty(shape, dtype=getattr(module, dtype), device=like.device)

    def scalar(self, like: Tensor, value: float) -> Tensor:
        module = like.__array_namespace__()
        return module.full((), value, dtype=module.float32, device=like.device)

    def device(self, array: Tensor) -> Any:
        return array.device

    def move(self, array: Tensor, device: Any) -> Tensor:
        return array if device == array.device else array.to_device(device)


class Jax(Framework):
    mutable = False

    def empty(self, like: Tensor, shape: Shape, strides: Shape, dtype: str) -> Tensor:
        module = like.__array_namespace__()
        return module.zeros(shape, dtype=getattr(module, dtype), device=like.device).block_until_ready()


class Mlx(Framework):
    """Its export evaluates the array and waits for it. Equal arrays may share a buffer, so none may be written."""

    mutable = False
    has_fp8 = False

    def __init__(self, module: Any) -> None:
        self.module = module

    def empty(self, like: Tensor, shape: Shape, strides: Shape, dtype: str) -> Tensor:
        if dtype == "uint8" and len(shape) == 1:  # A packed weight needs more alignment than MLX's CPU allocator gives.
            padded = self.module.zeros(shape[0] + _PACKED_ALIGNMENT, self.module.uint8)
            first = -ctypes.addressof(ctypes.c_char.from_buffer(padded)) % _PACKED_ALIGNMENT
            return padded[first : first + shape[0]]
        return self.module.zeros(shape, getattr(self.module, "uint8" if dtype == "float8_e4m3fn" else dtype))

    def scalar(self, like: Tensor, value: float) -> Tensor:
        return self.module.array(value, self.module.float32)

    def device(self, array: Tensor) -> Any:
        return self.module.default_device()  # Its arrays belong to no device, since all of them share the memory.

    def move(self, array: Tensor, device: Any) -> Tensor:
        return array


class NumPy(Framework):
    stream_ordered = True

    def __init__(self, module: Any) -> None:
        self.module = module

    def export(self, array: Tensor, stream: int | None, writes: bool) -> tuple[Any, str | None]:
        if not array.dtype.isnative:  # NumPy would refuse it too, but not once it is viewed as its carrier.
            raise BufferError("its bytes are not in this machine's order")
        name = array.dtype.type.__name__
        if name not in _CARRIERS:
            return super().export(array, stream, writes)
        return super().export(array.view(_CARRIERS[name]), stream, writes)[0], name

    def empty(self, like: Tensor, shape: Shape, strides: Shape, dtype: str) -> Tensor:
        if not math.prod(shape):
            return self.module.empty(shape, _numpy_dtype(dtype))
        order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
        array = self.module.empty([shape[axis] for axis in order], _numpy_dtype(dtype))
        return array if order == sorted(order) else array.transpose([order.index(axis) for axis in range(len(shape))])

    def scalar(self, like: Tensor, value: float) -> Tensor:
        array = self.empty(like, (), (), "float32")
        array.fill(value)
        return array


class CuPy(NumPy):
    def stream(self, like: Tensor) -> int:
        return int(self.module.cuda.get_current_stream(like.device.id).ptr)

    def export(self, array: Tensor, stream: int | None, writes: bool) -> tuple[Any, str | None]:
        with array.device:
            return super().export(array, stream, writes)

    def empty(self, like: Tensor, shape: Shape, strides: Shape, dtype: str) -> Tensor:
        with like.device:
            return super().empty(like, shape, strides, dtype)

    def move(self, array: Tensor, device: Any) -> Tensor:
        with self.module.cuda.Device(device):
            return self.module.asarray(array)


class Torch(Framework):
    is_torch = True
    stream_ordered = True

    def __init__(self, torch: Any) -> None:
        self.torch = torch
        self.exchange_api = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
        self.exports_mps = exports_mps(torch)

    def stream(self, like: Tensor) -> int:
        return int(self.torch.cuda.current_stream(like.device).cuda_stream) if like.is_cuda else 0

    @functools.cached_property
    def _mps_queue(self) -> tuple[int, ...]:
        library = ctypes.CDLL(self.torch._C.__file__)
        return tuple(ctypes.cast(library[symbol], ctypes.c_void_p).value or 0 for symbol in _MPS_QUEUE_SYMBOLS)

    def metal_queue(self) -> tuple[int, ...] | None:
        return self._mps_queue

    def export(self, array: Tensor, stream: int | None, writes: bool) -> tuple[Any, str | None]:
        if array.is_mps:
            if not self.exports_mps:
                raise BufferError(f"mps tensors need PyTorch 2.10 or later, not {self.torch.__version__}")
            if stream is not None:  # The call runs on another library's queue, and __dlpack__ would not wait.
                self.torch.mps.synchronize()
        name = dtype_name(array.dtype)
        array = array.detach()
        if name in _CARRIERS:
            array = array.view(getattr(self.torch, _CARRIERS[name]))
        capsule = self.torch.to_dlpack(array) if stream is None else super().export(array, stream, writes)[0]
        return capsule, name if name in _CARRIERS else None

    def empty(self, like: Tensor, shape: Shape, strides: Shape, dtype: str) -> Tensor:
        # DLPack's own allocator would give a tensor that ignores record_stream and cannot be resized.
        return like.new_empty_strided(shape, strides, dtype=getattr(self.torch, dtype))

    def scalar(self, like: Tensor, value: float) -> Tensor:
        return like.new_full((), value, dtype=self.torch.float32)

    def move(self, array: Tensor, device: Any) -> Tensor:
        if array.itemsize == 1 and array.is_floating_point():  # PyTorch's mps kernels know no FP8 type.
            return array.view(self.torch.uint8).to(device=device).view(array.dtype)
        return array.to(device=device)


def exports_mps(torch: Any) -> bool:
    return tuple(map(int, torch.__version__.split(".")[:2])) >= _FIRST_TORCH_FOR_MPS


class DryRun:
    """In place of a call's first tensor, this makes the binding plan the call and run nothing."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.plan: tuple[Any, ...] = ()  # The binding leaves the fields of a Plan here.


class TensorMetadata(NamedTuple):
    """A tensor with no memory. A call on these is only validated: it raises its error, or else `Validated`."""

    shape: Shape
    strides: Shape
    dtype: str | None


class Validated(Exception):
    pass


class DryRunFramework(Framework):
    is_dry_run = True


class MetadataFramework(Framework):
    is_metadata = True

    def empty(self, like: Tensor, shape: Shape, strides: Shape, dtype: str) -> Tensor:
        raise Validated  # A result is asked for only once the inputs are known to be valid.


def _numpy_dtype(name: str) -> DType:
    if name not in _CARRIERS:
        return name
    try:
        import ml_dtypes
    except ImportError:
        raise TypeError(f"the result is {name}, which NumPy and CuPy have only with ml_dtypes installed") from None
    return getattr(ml_dtypes, name)


@functools.cache
def _adapter(library: str) -> Framework:
    if library == "jax":
        return Jax()
    return {"torch": Torch, "numpy": NumPy, "cupy": CuPy, "mlx.core": Mlx}[library](sys.modules[library])


def framework_of(name: str, array: Tensor) -> Framework:
    """Imports no library: one that made `array` is already loaded."""
    if isinstance(array, (DryRun, TensorMetadata)):
        return DryRunFramework() if isinstance(array, DryRun) else MetadataFramework()
    for library, base in _ARRAY_TYPES.items():
        if isinstance(array, getattr(sys.modules.get(library), base, ())):
            return _adapter(library)
    if not hasattr(array, "__dlpack__"):
        came = "None" if array is None else f"a {type(array).__name__}"
        raise TypeError(f"{name} is {came} but must be a tensor that supports DLPack")
    return Framework()
