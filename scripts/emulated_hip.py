"""HIP devices whose memory is the host's, and whose kernels run in tinygrad's AMD instruction emulator.

The library's own host code plans each call and fills in its argument. The stand-in runtime hands the launch to us.
"""

from __future__ import annotations

import ctypes
import importlib
import math
import os
import re
import struct
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np

ROOT = Path(__file__).resolve().parents[1]
TARGETS = ("gfx942", "gfx950")  # The stand-in numbers its devices in this order.
POISON = 0xFF  # Such bytes are NaN in every float type that we use.
ALIGNMENT = 256

_DLPACK_ROCM = 10
_DLPACK_FLOAT_CODES = {np.dtype(ml_dtypes.bfloat16): 4, np.dtype(ml_dtypes.float8_e4m3fn): 10}
_PT_LOAD = 1
_KERNARG_POINTER_ONLY = 1 << 3
_LDS_SIZE_SHIFT, _LDS_GRANULE = 15, 512  # These describe the LDS field of COMPUTE_PGM_RSRC2, as the emulator reads it.

_Runner = ctypes.CFUNCTYPE(
    ctypes.c_bool, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_uint64, *3 * [ctypes.c_uint], ctypes.c_void_p
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _TensorHead(ctypes.Structure):
    """The first fields of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_index", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
    )


class Array:
    """A poisoned NumPy array, between poisoned margins, that DLPack shows as a ROCm tensor."""

    def __init__(self, shape: tuple[int, ...], dtype: Any, device: int) -> None:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        memory = np.full(size + 3 * ALIGNMENT, POISON, np.uint8)
        first = ALIGNMENT + -memory.ctypes.data % ALIGNMENT
        self.values = memory[first : first + size].view(dtype).reshape(shape)
        self.margins = memory[:first], memory[first + size :]
        self.shape, self.dtype, self.device = self.values.shape, self.values.dtype, device

    @classmethod
    def of(cls, values: np.ndarray, device: int) -> Array:
        array = cls(values.shape, values.dtype, device)
        array.values[...] = values
        return array

    def __array_namespace__(self) -> SimpleNamespace:
        """The library allocates packed weights and workspace through this."""
        return SimpleNamespace(empty=Array, uint8=np.uint8)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_ROCM, self.device

    def __dlpack__(self, stream: int | None = None) -> object:
        code = _DLPACK_FLOAT_CODES.get(self.dtype)
        capsule = (self.values if code is None else self.values.view(f"u{self.dtype.itemsize}")).__dlpack__()
        head = _TensorHead.from_address(_capsule_pointer(capsule, b"dltensor"))
        head.device_type, head.device_index = self.__dlpack_device__()
        if code is not None:
            head.code = code
        return capsule


def _load_segments(image: int) -> np.ndarray:
    """Lays an ELF file out at its addresses, since code finds its constants relative to the program counter."""
    table, entry_size, count = struct.unpack("<32xQ14xHH", ctypes.string_at(image, 58))
    headers = [struct.unpack("<I4xQQ8xQQ", ctypes.string_at(image + table + i * entry_size, 48)) for i in range(count)]
    segments = [header[1:] for header in headers if header[0] == _PT_LOAD]
    memory = np.zeros(max(address + size for _, address, _, size in segments), np.uint8)
    for offset, address, stored, _ in segments:
        ctypes.memmove(memory.ctypes.data + address, image + offset, stored)
    return memory


class Emulator:
    """While one exists, the library's HIP launches run in it. It must be made before the library looks for devices."""

    def __init__(self, checkout: Path) -> None:
        if not (checkout / "test/mockgpu/amd/emu.py").is_file():
            raise FileNotFoundError(f"{checkout} is not a checkout of tinygrad: it has no test/mockgpu/amd/emu.py")
        sys.path.insert(0, str(checkout))
        self._run_asm = importlib.import_module("test.mockgpu.amd.emu").run_asm
        self.kernels: list[str] = []  # These have been launched.
        self.failure = ""  # This says why the last launch did not run, since an exception cannot cross the library.
        with tempfile.TemporaryDirectory() as folder:
            runtime = f"{folder}/libamdhip64.so"
            flags = ["-std=c++20", "-shared", "-fPIC", f"-I{ROOT}/src", "-o", runtime]
            subprocess.run([os.environ.get("CXX", "c++"), ROOT / "tests/hip/runtime_model.cpp", *flags], check=True)
            self._runner = _Runner(self._launch)
            ctypes.CDLL(runtime).hip_model_run_with(self._runner)

    def _launch(self, symbol: bytes, *launch: int) -> bool:
        self.kernels.append(re.sub(r".*?3hip\d+(\w+?)ILi(\d+)E.*", r"\1<\2>", symbol.decode()))
        try:
            self._run(*launch)
        except Exception as error:
            self.failure = f"{self.kernels[-1]}: {error}"
            return False
        return True

    def _run(self, image: int, descriptor: int, blocks: int, threads: int, shared_bytes: int, argument: int) -> None:
        memory = _load_segments(image)
        fixed_lds, scratch, entry, rsrc2, user_sgprs = struct.unpack_from("<II8xq28xIH", memory.data, descriptor)
        if scratch or user_sgprs != _KERNARG_POINTER_ONLY:
            raise NotImplementedError(f"it needs {scratch} bytes of scratch, and the user SGPRs {user_sgprs:#x}")
        rsrc2 |= math.ceil((fixed_lds + shared_bytes) / _LDS_GRANULE) << _LDS_SIZE_SHIFT
        start = descriptor + entry
        code = memory.ctypes.data + start, len(memory) - start
        self._run_asm(*code, blocks, 1, 1, threads, 1, 1, argument, rsrc2=rsrc2, arch="cdna")
