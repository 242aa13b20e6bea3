"""MLX's own arrays. On a Mac they are Metal buffers, and on Linux host memory."""

import pickle

import numpy as np
import pytest
from helpers import FORMATS

import tilewright as tw

mx = pytest.importorskip("mlx.core")


def integers(*shape):
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(np.float32)


def on_host(array):
    assert isinstance(array, mx.array)
    return np.array(array.astype(mx.float32))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_lazy_views_at_an_offset(dtype):
    x, w, bias, dtype = integers(6, 20), integers(16, 7), integers(7), getattr(mx, dtype)
    arrays = (mx.array(x) * 2).astype(dtype)[1:, 4:], mx.array(w, dtype).T, mx.array(bias, dtype)
    y = tw.linear(*arrays)
    assert y.dtype == dtype
    np.testing.assert_array_equal(on_host(y), 2 * x[1:, 4:] @ w + bias)
    assert tw.linear(*arrays, out_dtype=mx.float32).dtype == mx.float32


@pytest.mark.parametrize("format", FORMATS)
def test_packed_weights_are_those_of_numpy(format):
    x, w = integers(3, 64), integers(8, 64)
    packed, expected = tw.quantize_weight(mx.array(w), format), tw.quantize_weight(w, format)
    assert packed.to(mx.cpu) is packed
    assert format in repr(packed)
    np.testing.assert_array_equal(on_host(pickle.loads(pickle.dumps(packed)).dequantize()), expected.dequantize())
    y = tw.linear(mx.array(x, mx.bfloat16), packed, out_dtype="float32")
    np.testing.assert_allclose(on_host(y), x @ expected.dequantize().T, rtol=1e-2, atol=0.2)


def test_fp8_is_held_in_bytes_as_mlx_holds_it():
    x = integers(3, 32)
    codes, scale = tw.quantize_rows(mx.array(x), "float8_e4m3fn")
    rounded = on_host(mx.from_fp8(codes, mx.float32)) * on_host(scale).reshape(-1, 1)
    np.testing.assert_allclose(rounded, x, rtol=1 / 16)
    y = tw.scaled_linear(codes, codes, scale, scale, out_dtype="float32")
    np.testing.assert_allclose(on_host(y), rounded @ rounded.T, rtol=1e-5, atol=1e-4)


def test_arrays_are_not_written():
    with pytest.raises(TypeError, match=r"out is written.*immutable"):
        tw.matmul(mx.ones((2, 2)), mx.ones((2, 2)), out=mx.zeros((2, 2)))
