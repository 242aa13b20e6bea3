"""Streams, graphs, several devices, and offsets that overflow 32 bits."""

import concurrent.futures
import subprocess
import sys

import pytest
import torch
from helpers import (
    BF16,
    F32,
    FORMATS,
    I8,
    algos_of,
    assert_matches,
    expected_of,
    indices,
    integers,
    powers_of_two,
    quantized,
)

import tilewright as tw
from tilewright import reference

FIRST_CALLS_UNDER_CAPTURE = """
import torch, tilewright as tw
torch.set_default_device("cuda")
x, w = (torch.randint(-2, 3, (rows, 7168)).bfloat16() for rows in (4, 384))
image, filters = (torch.randint(-2, 3, shape).bfloat16() for shape in [(2, 64, 20, 20), (64, 64, 3, 3)])
offsets = torch.tensor([0, 100, 7168], dtype=torch.int32)

def calls():
    (a, a_scale), (q, w_scale) = tw.quantize_rows(x, torch.int8), tw.quantize_rows(w, torch.int8)
    return [tw.linear(x, w), tw.linear(w[:, 1:], w[:, :-1]), tw.scaled_linear(a, q, a_scale, w_scale),
            tw.conv2d(image, filters), tw.causal_conv1d_varlen(w, w[:, :4], None, None, offsets)]

graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    captured = calls()
held = torch.cuda.memory_allocated()
for _ in range(1000):
    graph.replay()
assert torch.cuda.memory_allocated() == held
assert all(map(torch.equal, captured, calls()))
assert torch.equal(captured[0], (x.double() @ w.double().T).bfloat16())
"""


def test_first_calls_can_be_captured(gpu):
    assert subprocess.run([sys.executable, "-c", FIRST_CALLS_UNDER_CAPTURE], timeout=120).returncode == 0


def test_every_algo_replays(gpu):
    x, w = integers((4, 7168), BF16, gpu), integers((384, 7168), BF16, gpu)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [tw.linear(x, w, algo=algo) for algo in algos_of(tw.linear, x, w)]
    for _ in range(3):
        x.copy_(integers(x.shape, BF16, gpu))
        graph.replay()
        for result in results:
            assert_matches(result, expected_of(tw.linear, x, w))


@pytest.mark.parametrize("m", [4, 300])
@pytest.mark.parametrize("format", [None, "int8"])
def test_each_call_waits_for_the_one_before(gpu, format, m):
    """Kernels that start early must not read their predecessor's output, or overwrite its input."""
    order = torch.randperm(2048, device=gpu)
    w = torch.eye(2048, dtype=BF16, device=gpu)[order]
    w = tw.pack_weight(w.to(I8), 1.0, format) if format else w
    expected = integers((m, 2048), BF16, gpu, 100)
    x, y = expected.clone(), torch.empty_like(expected)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(20):
            tw.linear(tw.linear(x, w, out=y), w, out=x)
    graph.replay()
    for _ in range(40):
        expected = expected[:, order]
    assert torch.equal(x, expected)


def test_a_weight_written_by_the_call_before_is_seen(gpu):
    identity, x = torch.eye(1024, dtype=BF16, device=gpu), integers((4, 1024), BF16, gpu)
    sources, w = [integers((1024, 1024), BF16, gpu) for _ in range(8)], torch.zeros_like(identity)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [tw.linear(x, tw.linear(source, identity, out=w)) for source in sources]
    graph.replay()
    for result, source in zip(results, sources, strict=True):
        assert_matches(result, expected_of(tw.linear, x, source))


def test_work_goes_on_the_current_stream(gpu):
    x, w = torch.zeros(4, 256, dtype=BF16, device=gpu), torch.ones(64, 256, dtype=BF16, device=gpu)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        assert (tw.linear(x.fill_(1), w) == 256).all()


def test_threads_on_streams_of_their_own(device):
    cases = [(integers((4, 7168), BF16, device), integers((384, 7168), BF16, device)) for _ in range(4)]

    def work(case):
        if device == "cpu":
            return [tw.linear(*case)]
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.default_stream())
        with torch.cuda.stream(stream):
            results = [tw.linear(*case) for _ in range(200)]
        stream.synchronize()
        return results

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for case, results in zip(cases, list(pool.map(work, cases)), strict=True):
            assert_matches(torch.stack(results), expected_of(tw.linear, *case).expand(len(results), -1, -1))


@pytest.mark.parametrize("format", FORMATS)
def test_a_replay_uses_reloaded_weights(gpu, format):
    x, packed = integers((4, 256), BF16, gpu), tw.pack_weight(*quantized(format, 128, 256, gpu), format)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = tw.linear(x, packed)
    data, scale = quantized(format, 128, 256, gpu)
    tw.pack_weight(data, scale, format, global_scale=0.5, out=packed)
    graph.replay()
    assert_matches(y, x.double() @ reference.dequantize(data, scale, format, 0.5).T)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_tensors_on_another_device():
    for device in ("cuda:0", "cuda:1"):
        x, w = integers((256, 256), BF16, device), integers((256, 256), BF16, device)
        assert_matches(tw.linear(x, w), expected_of(tw.linear, x, w))
        assert torch.cuda.current_device() == 0


CONTEXTS = """
import concurrent.futures, ctypes, sys, torch, tilewright as tw
driver, kind, index = ctypes.CDLL("libcuda.so.1"), sys.argv[1], int(sys.argv[2])
x = torch.ones(256, 256, dtype=torch.bfloat16, device=f"cuda:{index}")
out = torch.zeros_like(x)
torch.cuda.synchronize(index)

def answer(function, *arguments):
    value = ctypes.c_void_p()
    assert function(ctypes.byref(value), *arguments) == 0, function
    return value

def is_active(device):
    flags, active = ctypes.c_uint(), ctypes.c_int()
    assert driver.cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(active)) == 0
    return active.value

def first_call():
    if kind == "user":
        answer(driver.cuCtxCreate_v2, 0, index)
    if kind == "green":
        resource = ctypes.create_string_buffer(4096)
        assert driver.cuDeviceGetDevResource(index, resource, 1) == 0
        green = answer(driver.cuGreenCtxCreate, answer(driver.cuDevResourceGenerateDesc, resource, 1), index, 1)
        assert driver.cuCtxSetCurrent(answer(driver.cuCtxFromGreenCtx, green)) == 0
    before = answer(driver.cuCtxGetCurrent).value
    assert (before is None) == (kind == "none")
    tw.linear(x, x, out=out)
    assert answer(driver.cuCtxGetCurrent).value == before
    assert before is None or driver.cuCtxSynchronize() == 0

active = [is_active(device) for device in range(torch.cuda.device_count())]
concurrent.futures.ThreadPoolExecutor(1).submit(first_call).result()
assert active == [is_active(device) for device in range(torch.cuda.device_count())]
assert (out == 256).all()
assert (tw.linear(x, x) == 256).all()
"""


@pytest.mark.parametrize("index", [0, 1])
@pytest.mark.parametrize("kind", ["none", "user", "green"])
def test_a_threads_context_and_other_devices_are_left_alone(gpu, kind, index):
    if index >= torch.cuda.device_count():
        pytest.skip("needs two CUDA devices")
    assert subprocess.run([sys.executable, "-c", CONTEXTS, kind, str(index)], timeout=120).returncode == 0


def test_mixed_devices_are_refused(gpu):
    with pytest.raises(ValueError, match="weight is on device cpu but x is on cuda:0"):
        tw.linear(torch.ones(2, 2, device=gpu), torch.ones(2, 2))
    with pytest.raises(ValueError, match="weight is on device cpu"):
        tw.linear(torch.ones(2, 32, dtype=BF16, device=gpu), tw.quantize_weight(torch.ones(2, 32), "fp8"))


@pytest.mark.large
def test_an_output_past_2_to_the_31(gpu):
    m, n = 38912, 55296
    a, w, scales = integers((m, 64), I8, gpu), integers((n, 64), I8, gpu), powers_of_two((m + n,), gpu)
    out = torch.empty(m, n, dtype=BF16, device=gpu)
    expected = expected_of(tw.scaled_linear, a[-130:], w, scales[m - 130 : m], scales[m:])
    for algo in algos_of(tw.scaled_linear, a, w, scales[:m], scales[m:], out=out):
        if algo is None or (":" not in algo and "split" not in algo and "chain" not in algo):
            out[-130:] = torch.nan
            assert_matches(tw.scaled_linear(a, w, scales[:m], scales[m:], out=out, algo=algo)[-130:], expected)


@pytest.mark.large
def test_a_pitch_that_carries_offsets_past_2_to_the_32(gpu):
    buffer = torch.empty(72, 2**26, dtype=BF16, device=gpu)
    x, w, out = buffer[:, :128], buffer[:, 128:256], buffer[:, 256:328]
    buffer[:, :256] = integers((72, 256), BF16, gpu)
    for algo in algos_of(tw.linear, x, w, out=out):
        assert_matches(tw.linear(x, w, out=out.fill_(torch.nan), algo=algo), expected_of(tw.linear, x, w))
    assert torch.equal(tw.quantize_rows(x, I8)[0], tw.quantize_rows(x.contiguous(), I8)[0])


@pytest.mark.large
def test_conv1d_with_a_huge_token_pitch(gpu):
    x = torch.empty(58300, 36864, dtype=BF16, device=gpu)[:, :64].copy_(integers((58300, 64), BF16, gpu)).T
    w, states, offsets = (
        integers((64, 4), BF16, gpu),
        torch.zeros(1, 64, 3, dtype=F32, device=gpu),
        indices([0, 58300], gpu),
    )
    y, after = expected_of(tw.causal_conv1d_varlen, x, w, None, states, offsets, activation=None)
    for algo in algos_of(tw.causal_conv1d_varlen, x, w, None, states, offsets):
        assert_matches(tw.causal_conv1d_varlen(x, w, None, states.zero_(), offsets, activation=None, algo=algo), y)
        assert_matches(states, after)


@pytest.mark.large
def test_an_image_batch_past_2_to_the_31(gpu):
    x = torch.zeros(33, 1024, 1024, 64, dtype=BF16, device=gpu).permute(0, 3, 1, 2)
    x[-1, :, -16:] = integers((64, 16, 1024), BF16, gpu)
    w = integers((64, 64, 3, 3), BF16, gpu)
    expected = expected_of(tw.conv2d, x[-1:, :, -17:], w, None, 1, 1).round()
    assert_matches(tw.conv2d(x, w, padding=1)[-1:, :, -17:], expected)
