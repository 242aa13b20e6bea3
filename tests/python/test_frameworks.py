"""Arrays that are not PyTorch's."""

import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import torch

import tilewright as tw

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def usable(name):
    library = pytest.importorskip(name)
    if name == "cupy" and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    return library


@pytest.fixture(params=["numpy", "cupy", "jax.numpy"])
def xp(request):
    return usable(request.param)


def integers(*shape):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(np.float32)


def on_host(array):
    return np.asarray(array.get() if hasattr(array, "get") else array).astype(np.float32)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_results_are_of_the_first_arguments_kind(xp, dtype):
    x, w, bias = integers(5, 16), integers(7, 16), integers(7)
    arrays = [xp.asarray(array.astype(dtype)) for array in (x, w, bias)]
    y = tw.linear(*arrays)
    assert (type(y), y.dtype, y.device) == (type(arrays[0]), dtype, arrays[0].device)
    np.testing.assert_array_equal(on_host(y), x @ w.T + bias)
    np.testing.assert_array_equal(on_host(tw.matmul(arrays[0], arrays[1].T, out_dtype=np.float32)), x @ w.T)


def test_convolutions(xp):
    x, w = integers(2, 6, 7, 3).transpose(0, 3, 1, 2), integers(4, 3, 3, 3)
    expected = torch.conv2d(torch.from_numpy(x), torch.from_numpy(w), padding=1)
    np.testing.assert_array_equal(on_host(tw.conv2d(xp.asarray(x), xp.asarray(w), padding=1)), expected)
    x, offsets = integers(9, 4), xp.asarray([0, 9])
    y = tw.causal_conv1d_varlen(xp.asarray(x).T, xp.ones((4, 2), "float32"), None, None, offsets, activation=None)
    np.testing.assert_array_equal(on_host(y).T[1:], x[1:] + x[:-1])


@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_quantised_operations(xp, format):
    try:
        xp.empty(1, ml_dtypes.float8_e4m3fn)
    except (TypeError, ValueError):
        pytest.skip("this library has no FP8 type")
    x, w = integers(3, 32), integers(8, 32)
    data, scale, _ = tw.quantize_weight(xp.asarray(w), format).unpack()
    packed = tw.pack_weight(data, scale, format, global_scale=0.5)
    y = tw.linear(xp.asarray(x.astype(np.float16)), packed, out_dtype="float32")
    np.testing.assert_allclose(on_host(y), x @ on_host(packed.dequantize()).T, rtol=1e-5, atol=1e-3)
    assert packed.to(packed.device) is packed
    a, a_scale = tw.quantize_rows(xp.asarray(x), "float8_e4m3fn" if format == "fp8" else np.int8)
    np.testing.assert_allclose(on_host(tw.scaled_linear(a, a, a_scale, a_scale)), x @ x.T, rtol=0.08, atol=3)


@pytest.mark.parametrize("library", ["numpy", "cupy"])
def test_negative_strides(library):
    xp = usable(library)
    x, w = integers(70, 48), integers(40, 48)
    views = {"x": xp.asarray(x.astype(np.float16))[::-1, ::-1], "weight": xp.asarray(w.astype(np.float16))[::-1]}
    out = xp.empty((70, 40), np.float32)[::-1, ::-1]
    for algo in tw.explain(tw.linear, **views, out=out).algos:
        out.fill(np.nan)
        np.testing.assert_array_equal(on_host(tw.linear(**views, out=out, algo=algo)), x[::-1, ::-1] @ w[::-1].T)


def test_cupy_work_goes_on_its_current_stream():
    cupy = usable("cupy")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x, out = cupy.ones((8, 8), "float32"), cupy.zeros((8, 8), "float32")
        stream.begin_capture()
        tw.matmul(x, x, out=out)
        graph = stream.end_capture()
        assert not out.any()
        graph.launch(stream)
        assert (out == 8).all()


def test_frameworks_may_be_mixed():
    x, w = integers(3, 8), integers(4, 8)
    np.testing.assert_array_equal(tw.linear(x, torch.from_numpy(w)), x @ w.T)
    assert torch.equal(tw.linear(torch.from_numpy(x), w), torch.from_numpy(x @ w.T))


def test_arrays_that_cannot_be_used_are_refused():
    x, frozen = integers(4, 4), integers(4, 4)
    frozen.flags.writeable = False
    np.testing.assert_array_equal(tw.matmul(frozen, x), x @ x)
    with pytest.raises(ValueError, match="out is read-only"):
        tw.matmul(x, x, out=frozen)
    with pytest.raises(TypeError, match="b cannot be read"):
        tw.matmul(x, x.astype(">f4"))
    swapped = x.astype(ml_dtypes.bfloat16).byteswap().view(np.dtype(ml_dtypes.bfloat16).newbyteorder())
    with pytest.raises(TypeError, match=r"b cannot be read.*order"):
        tw.matmul(x.astype(ml_dtypes.bfloat16), swapped)
    with pytest.raises(TypeError, match=r"weight cannot be read.*order"):
        tw.quantize_weight(swapped, "fp8")
    with pytest.raises(TypeError, match=r"scale cannot be read.*order"):
        tw.pack_weight(x.astype(np.int8), swapped[0], "int8")
    with pytest.raises(ValueError, match="b must be aligned"):
        tw.matmul(x, np.zeros(65, np.uint8)[1:].view(np.float32).reshape(4, 4))


def test_jax_arrays_are_not_written():
    jnp = pytest.importorskip("jax.numpy")
    with pytest.raises(TypeError, match=r"out is written.*immutable"):
        tw.matmul(jnp.ones((2, 2)), jnp.ones((2, 2)), out=jnp.zeros((2, 2)))


def test_numpy_needs_no_pytorch():
    code = """
import sys, tilewright as tw, tilewright.reference
assert not {"torch", "numpy"} & set(sys.modules)
import numpy as np
assert tw.matmul(np.ones((2, 3), "f"), np.ones((3, 2), "f")).sum() == 12 and "torch" not in sys.modules
"""
    finished = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert (finished.returncode, finished.stderr) == (0, "")


def test_pytorch_without_the_exchange_api(device):
    code = f"""
import torch, tilewright as tw
torch.Tensor.__dlpack_c_exchange_api__ = None
x = torch.ones(2, 32, dtype=torch.bfloat16, device="{device}")
assert tw.linear(x, tw.quantize_weight(x, "nvfp4")).tolist() == [[32, 32]] * 2
"""
    assert subprocess.run([sys.executable, "-c", code], timeout=120).returncode == 0
