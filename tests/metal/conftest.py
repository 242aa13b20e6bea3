import ctypes
import gc

import pytest

# This gives PyTorch its `mps` device, so it comes before anything can ask PyTorch whether it has one.
from tilewright import _native


class Controls(ctypes.Structure):
    """MTL::Controls of the model."""

    _fields_ = [
        *((name, ctypes.c_bool) for name in ("compiler_fails", "tensor_ops_fail", "gpu_fails", "refuses_host_pages")),
        *((name, ctypes.c_int) for name in ("compilations", "queues", "buffers", "dispatches")),
        ("largest_buffer", ctypes.c_size_t),
    ]


@pytest.fixture
def model():
    import torch

    find = ctypes.CDLL(_native.__file__).metal_model_controls
    find.restype = ctypes.POINTER(Controls)
    controls = find().contents
    torch.mps.synchronize()
    gc.collect()
    yield controls
    controls.gpu_fails = controls.refuses_host_pages = False
