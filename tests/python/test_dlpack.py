"""Producers that are known only through DLPack, and the binding's own copy of that interface."""

import ctypes
import pathlib
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

import tilewright as tw
from tilewright._frameworks import Framework

BINDING = pathlib.Path(__file__).parents[2] / "python" / "binding"
X = np.arange(4, dtype=np.float32).reshape(2, 2)


def contents(capsule, name, kind):
    signature = ctypes.PYFUNCTYPE(ctypes.POINTER(kind), ctypes.py_object, ctypes.c_char_p)
    return signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name)


class Producer:
    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class CopiesUnlessTold(Producer):
    def __dlpack__(self, *, stream=None, max_version=None, copy=None):
        return self.array.__dlpack__(max_version=max_version, copy=copy is not False)


class AlwaysCopies(Producer):
    def __dlpack__(self, *, stream=None, max_version=None):
        return self.array.__dlpack__(max_version=max_version, copy=True)


class MustCopy(Producer):
    def __dlpack__(self, *, stream=None, max_version=None, copy=None):
        if copy is False:
            raise BufferError("it has to be copied")
        return self.array.__dlpack__(max_version=max_version, copy=True)


class Unversioned(Producer):
    def __dlpack__(self, *, stream=None):
        return self.array.__dlpack__()


class VersionTwo(Producer):
    def __dlpack__(self, **keywords):
        capsule = self.array.__dlpack__(**keywords)
        contents(capsule, b"dltensor_versioned", ctypes.c_uint32)[0] = 2
        return capsule


class UnsignedStrides(Producer):
    """It computes strides as CuPy does."""

    def __dlpack__(self, *, stream=None):
        capsule = self.array.__dlpack__()
        strides = contents(capsule, b"dltensor", ctypes.POINTER(ctypes.c_uint64))[4]
        for axis, stride in enumerate(self.array.strides):
            strides[axis] = stride % 2**64 // self.array.itemsize
        return capsule


@pytest.mark.parametrize("producer", [CopiesUnlessTold, Unversioned])
def test_writes_reach_the_producers_own_memory(producer):
    out, states = np.full((2, 2), np.nan, np.float32), np.zeros((2, 2, 1), np.float32)
    tw.matmul(X, producer(X), out=producer(out))
    tw.causal_conv1d_update(X, producer(states), X)
    np.testing.assert_array_equal(out, X @ X)
    np.testing.assert_array_equal(states[..., 0], X)


@pytest.mark.parametrize("producer", [AlwaysCopies, MustCopy])
def test_a_copy_may_be_read_but_not_written(producer):
    np.testing.assert_array_equal(tw.matmul(X, producer(X)), X @ X)
    with pytest.raises((ValueError, TypeError), match=r"^out .* cop(y|ied)"):
        tw.matmul(X, X, out=producer(X.copy()))
    with pytest.raises((ValueError, TypeError), match=r"^conv_state .* cop(y|ied)"):
        tw.causal_conv1d_update(X, producer(np.zeros((2, 2, 1), np.float32)), X)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_negative_strides_may_come_as_unsigned_ones(dtype):
    a, out = X.astype(dtype), np.full((2, 2), np.nan, dtype)[::-1]
    tw.matmul(a, UnsignedStrides(a[::-1, ::-1]), out=UnsignedStrides(out))
    np.testing.assert_array_equal(out, a @ a[::-1, ::-1])


def test_another_major_version_is_refused():
    with pytest.raises(TypeError, match="b came as DLPack version 2 but must be version 1"):
        tw.matmul(X, VersionTwo(X))


class OnGpu(Producer):
    """It claims a device, and notes the stream that it is asked for."""

    def __init__(self, device_type):
        super().__init__(X)
        self.device_type = device_type

    def __dlpack_device__(self):
        return self.device_type, 0

    def __dlpack__(self, *, stream=None, **keywords):
        self.stream = stream
        return X.__dlpack__(**keywords)


CUDA, METAL, ROCM = 2, 8, 10


@pytest.mark.parametrize(
    ("device_type", "handles", "asked"),
    [
        (CUDA, [None, 0, 1, 2, 4096], [-1, 1, 1, 2, 4096]),
        (ROCM, [None, 0, 1, 4096], [-1, 0, 0, 4096]),
        (METAL, [None, 0], [None, None]),
    ],
)
def test_streams_have_the_standards_values(device_type, handles, asked):
    producer = OnGpu(device_type)
    for handle, value in zip(handles, asked, strict=True):
        Framework().export(producer, handle, False)
        assert producer.stream == value


def test_rocm_has_no_value_for_the_per_thread_stream():
    with pytest.raises(BufferError, match="per-thread"):
        Framework().export(OnGpu(ROCM), 2, False)


class Relabelled(OnGpu):
    def __dlpack__(self, **keywords):
        capsule = super().__dlpack__(**keywords)
        signature = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_int32), ctypes.py_object, ctypes.c_char_p)
        signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")[10] = self.device_type
        return capsule


@pytest.mark.skipif(sys.platform == "darwin", reason="Metal would take the pointer for a buffer")
def test_a_metal_buffer_is_refused_where_there_is_no_metal():
    with pytest.raises(ValueError, match="has no metal back end"):
        tw.matmul(Relabelled(METAL), X)


# Each struct of ours, the standard's name for it, and the standard's name for each member.
STRUCTS = {
    ("Version", "DLPackVersion"): "major=major minor=minor",
    ("Tensor", "DLTensor"): "data=data device_type=device.device_type device_index=device.device_id rank=ndim "
    "code=dtype.code bits=dtype.bits lanes=dtype.lanes shape=shape strides=strides byte_offset=byte_offset",
    ("VersionedTensor", "DLManagedTensorVersioned"): "version=version context=manager_ctx deleter=deleter flags=flags "
    "tensor=dl_tensor",
    ("ExchangeApi", "DLPackExchangeAPI"): "version=header.version previous=header.prev_api "
    "allocate=managed_tensor_allocator export_owned=managed_tensor_from_py_object_no_sync "
    "import_owned=managed_tensor_to_py_object_no_sync borrow=dltensor_from_py_object_no_sync "
    "current_stream=current_work_stream",
}
CONSTANTS = {
    "DeviceType::": "cpu=kDLCPU cuda=kDLCUDA cuda_host=kDLCUDAHost metal=kDLMetal rocm=kDLROCM rocm_host=kDLROCMHost "
    "cuda_managed=kDLCUDAManaged",
    "TypeCode::": "signed_integer=kDLInt unsigned_integer=kDLUInt ieee_float=kDLFloat bfloat=kDLBfloat boolean=kDLBool "
    "e4m3fn=kDLFloat8_e4m3fn e4m3fnuz=kDLFloat8_e4m3fnuz e5m2=kDLFloat8_e5m2 e8m0=kDLFloat8_e8m0fnu "
    "e2m1=kDLFloat4_e2m1fn",
    "": "kMajorVersion=DLPACK_MAJOR_VERSION kReadOnly=DLPACK_FLAG_BITMASK_READ_ONLY "
    "kIsCopied=DLPACK_FLAG_BITMASK_IS_COPIED",
}


def pairs(text):
    return [pair.split("=") for pair in text.split()]


@pytest.mark.skipif(shutil.which("c++") is None, reason="no C++ compiler")
def test_the_layout_is_that_of_the_header_that_pytorch_ships():
    claims = ["offsetof(DLManagedTensor, dl_tensor) == 0"]
    for (ours, theirs), members in STRUCTS.items():
        claims.append(f"sizeof({ours}) == sizeof({theirs})")
        for mine, standard in pairs(members):
            claims.append(f"offsetof({ours}, {mine}) == offsetof({theirs}, {standard})")
            claims.append(f"sizeof({ours}{{}}.{mine}) == sizeof({theirs}{{}}.{standard})")
    for scope, names in CONSTANTS.items():
        claims += [f"long({scope}{mine}) == long({standard})" for mine, standard in pairs(names)]
    lines = ["#include <ATen/dlpack.h>", '#include "dlpack.hpp"', "using namespace tilewright::python::dlpack;"]
    source = "\n".join(lines + [f"static_assert({claim});" for claim in claims])
    headers = pathlib.Path(torch.__file__).with_name("include")
    command = ["c++", "-std=c++20", "-fsyntax-only", f"-I{BINDING}", f"-I{headers}", "-xc++", "-"]
    finished = subprocess.run(command, input=source, capture_output=True, text=True, timeout=120)
    assert finished.returncode == 0, finished.stderr
