"""The CPU back end's cache blocks and threads."""

import ctypes
import os
import pathlib
import random
import subprocess
import sys

import pytest
import torch
from helpers import BF16, F16, F32, FORMATS, I8, assert_matches, expected_of, indices, integers, normal, quantized

import tilewright as tw
from tilewright import reference

CHANNELS_LAST = torch.channels_last
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def has_flag(flag):
    return flag in pathlib.Path("/proc/cpuinfo").read_text().split()


def may_use_amx():
    arch_prctl, request_permission, tile_data = 158, 0x1023, 18
    return has_flag("amx_tile") and ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data) == 0


def check_targets(routes, op, *args, expected=None, slack=0.0, **kwargs):
    """Only the SIMD routes, because the others are too slow at these sizes."""
    algos = [algo for algo in tw.explain(op, *args, **kwargs).algos if algo.startswith(routes) and ":" in algo]
    if not algos:
        pytest.skip("no SIMD target")
    if expected is None:
        expected = expected_of(op, *args, **kwargs)
    for algo in algos:
        result = op(*args, **kwargs, algo=algo)
        assert_matches(result, expected, slack)
        result.fill_(torch.nan)
        assert_matches(op(*args, **kwargs, algo=algo, out=result), expected, slack)


@pytest.mark.parametrize(("m", "n", "k"), [(1300, 530, 530), (300, 2600, 530), (9, 4200, 300), (17, 70, 9000)])
@pytest.mark.parametrize("activation", [None, "swiglu"])
@pytest.mark.parametrize("transposed", [False, True])
def test_products_cross_every_cache_block(m, n, k, activation, transposed):
    x, w = (integers((k, rows), F32, "cpu").T if transposed else integers((rows, k), F32, "cpu") for rows in (m, n))
    terms = {"bias": integers((n,), F32, "cpu"), "activation": activation}
    check_targets("blocked", tw.linear, x, w, **terms, slack=1e-5 if activation else 0)


@pytest.mark.parametrize("seed", range(60))
def test_shallow_products_at_any_shape_and_layout(seed):
    draw = random.Random(seed)
    m, n = draw.choice([1, 2, 7, 9, 13, 23, 50, 203]), draw.choice([1, 3, 4, 8, 17, 34, 64, 75, 600])
    k, dtype = draw.choice([1, 3, 4, 17, 32, 256]), draw.choice([F32, F32, F32, BF16, F16])

    def matrix(rows, cols):
        layouts = [
            integers((3, rows, cols), dtype, "cpu"),
            integers((3, cols, rows), dtype, "cpu").mT,
            integers((3, rows, 2 * cols), dtype, "cpu")[..., ::2],
        ]
        return draw.choice(layouts)

    x, w = matrix(m, k), matrix(n, k)
    check_targets(("shallow", "blocked"), tw.matmul, x, w.mT)
    extras = {"activation": "relu", "residual": matrix(m, n)[0]} if seed % 3 == 0 else {}
    check_targets(("shallow", "blocked"), tw.linear, x[0], w[0], integers((n,), F32, "cpu"), **extras)


def test_int8_extremes_are_exact():
    a, w = (torch.randint(0, 2, (rows, 1111)).mul(255).sub(128).to(I8) for rows in (37, 300))
    check_targets(("blocked", "stream"), tw.scaled_linear, a, w, torch.ones(()), torch.ones(()))


@pytest.mark.parametrize("left", [-128, 127])
@pytest.mark.parametrize("right", [-128, 127])
def test_int8_sums_of_one_extreme_do_not_saturate(left, right):
    a, w = torch.full((7, 1028), left, dtype=I8), torch.full((70, 1028), right, dtype=I8)
    options = {"out_dtype": F32, "expected": torch.full((7, 70), 1028.0 * left * right, dtype=torch.float64)}
    check_targets(("blocked", "stream"), tw.scaled_linear, a, w, torch.ones(()), torch.ones(()), **options)


@pytest.mark.parametrize("format", [*FORMATS, "fp8_blocks"])
@pytest.mark.parametrize("m", [1, 3, 7, 20])
def test_deep_packed_weights(format, m):
    n, k = 262, 8288
    data, scale = quantized(format.removesuffix("_blocks"), n, k, "cpu")
    if format == "fp8_blocks":
        scale = 2.0 ** torch.randint(-2, 2, (3, 65))
    source = (data, scale, format.removesuffix("_blocks"))
    x = integers((m, k), BF16, "cpu")
    expected = x.double() @ reference.dequantize(*source).T
    check_targets(("blocked", "stream"), tw.linear, x, tw.pack_weight(*source), expected=expected)


@pytest.mark.parametrize(("channels", "filters", "groups"), [(100, 20, 1), (128, 300, 1), (3, 8, 1), (530, 530, 530)])
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_convolutions_cross_every_cache_block(channels, filters, groups, dtype):
    x = integers((2, channels, 13, 23), dtype, "cpu").contiguous(memory_format=CHANNELS_LAST)
    w = integers((filters, channels // groups, 11, 9), dtype, "cpu")
    route = "depthwise" if groups > 1 else "blocked"
    check_targets(route, tw.conv2d, x, w, integers((filters,), dtype, "cpu"), 1, 5, 1, groups)


@pytest.mark.parametrize("seed", range(60))
def test_channels_first_convolutions_at_any_geometry(seed):
    draw = random.Random(seed)
    axes, dtype, groups = draw.choice([2, 2, 3]), draw.choice([BF16, F16, F32]), draw.choice([1, 1, 3])
    taps = [1] * axes if seed % 5 == 0 else [draw.randint(1, 4) for _ in range(axes)]
    channels, filters = draw.choice([1, 3, 30]), draw.choice([1, 2, 3, 8, 17])
    stride, dilation = ([draw.choice([1, 1, 2]) for _ in taps] for _ in range(2))
    extents = draw.choice([(3, 1, 1), (2, 7, 21), (1, 90, 70), (2, 5, 600)])[-axes:]
    size = [(count - 1) * apart + extent for count, apart, extent in zip(taps, dilation, extents, strict=True)]
    padding = [0 if seed % 10 == 0 else draw.choice([0, 1, 2, 19]) for _ in range(2 * axes)]
    padding[:-4] = [side % 3 for side in padding[:-4]]
    x = integers((2, groups * channels, *size), dtype, "cpu")
    w, bias = integers((groups * filters, channels, *taps), dtype, "cpu"), integers((groups * filters,), F32, "cpu")
    op, arguments = tw.conv2d if axes == 2 else tw.conv3d, (x, w, bias, stride, padding, dilation, groups)
    extras = {"activation": "relu", "residual": integers(op(*arguments).shape, F32, "cpu")} if seed % 3 == 0 else {}
    check_targets("planar", op, *arguments, **extras)


@pytest.mark.parametrize("seed", range(50))
def test_patches_at_any_geometry(seed):
    draw = random.Random(seed)
    axes, dtype, groups = draw.choice([2, 2, 3]), draw.choice([BF16, F16, F32, F32]), draw.choice([1, 1, 2, 16])
    taps = [draw.randint(1, 3) for _ in range(axes - 1)] + [draw.randint(2, 3)]
    channels, filters = draw.choice([1, 3, 8, 16, 64]), draw.choice([1, 3, 4, 16, 35, 300 // groups])
    stride, dilation = ([draw.choice([1, 1, 2, 5]) for _ in taps] for _ in range(2))
    extents = draw.choice([(3, 1, 1), (2, 7, 21), (1, 40, 30), (1, 2, 1100 // groups)])[-axes:]
    size = [(count - 1) * apart + extent for count, apart, extent in zip(taps, dilation, extents, strict=True)]
    padding = [draw.randint(0, 2) for _ in range(2 * axes)]
    x = integers((2, *size, groups * channels), dtype, "cpu").movedim(-1, 1)
    w, bias = integers((groups * filters, channels, *taps), dtype, "cpu"), integers((groups * filters,), F32, "cpu")
    op, arguments = tw.conv2d if axes == 2 else tw.conv3d, (x, w, bias, stride, padding, dilation, groups)
    extras = {"activation": "relu", "residual": -op(*arguments).float().sign()} if seed % 3 == 0 else {}
    check_targets(("patch", "blocked"), op, *arguments, **extras)


@pytest.mark.parametrize("taps", [2, 3, 5, 7, 9])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("layout", [torch.contiguous_format, CHANNELS_LAST], ids=str)
def test_depthwise_filters_of_any_height(taps, stride, layout):
    x = integers((2, 48, 37, 41), F32, "cpu").contiguous(memory_format=layout)
    w, bias = integers((48, 1, taps, 3), F32, "cpu"), integers((48,), F32, "cpu")
    check_targets(("planar", "depthwise"), tw.conv2d, x, w, bias, stride, 1, 1, 48)


@pytest.mark.parametrize("seed", range(30))
def test_depthwise_filters_on_small_channels_first_images(seed):
    draw = random.Random(seed)
    dtype, channels = draw.choice([BF16, F16, F32, F32]), draw.choice([8, 21, 48, 530])
    taps, stride, dilation = ([draw.randint(1, most) for _ in "hw"] for most in (4, 2, 2))
    size = [(count - 1) * apart + draw.choice([1, 2, 5, 10]) for count, apart in zip(taps, dilation, strict=True)]
    x, w = integers((3, channels, *size), dtype, "cpu"), integers((channels, 1, *taps), dtype, "cpu")
    bias = integers((2 * channels,), F32, "cpu")[::2] if seed % 4 else None
    arguments = x, w, bias, stride, [draw.randint(0, 2) for _ in range(4)], dilation, channels
    residual = integers(tw.conv2d(*arguments).shape, dtype, "cpu")
    check_targets("planar", tw.conv2d, *arguments, **{"activation": "relu", "residual": residual} if seed % 3 else {})


@pytest.mark.parametrize("size", [1, 2, 4, 8])
@pytest.mark.parametrize("channels", [16, 112, 592])
@pytest.mark.parametrize("activation", [None, "relu"])
def test_square_groups_of_floats(size, channels, activation):
    x = integers((2, 9, 11, channels), F32, "cpu").movedim(-1, 1)
    w, bias = integers((channels, size, 3, 2), F32, "cpu"), integers((channels,), F32, "cpu")
    check_targets("depthwise", tw.conv2d, x, w, bias, (1, 2), 1, (2, 1), channels // size, activation=activation)


def test_a_thin_channels_first_convolution_is_not_transposed():
    x, w = integers((2, 3, 40, 40), F32, "cpu"), integers((8, 3, 3, 3), F32, "cpu")
    check_targets("planar", tw.conv2d, x, w)
    plan = tw.explain(tw.conv2d, x, w)
    assert (plan.algo.partition(":")[0], plan.staged, plan.workspace_bytes) == ("planar", [], 0)
    assert "blocked" in plan.algos


@pytest.mark.parametrize("seed", range(40))
def test_small_groups_at_any_geometry(seed):
    draw = random.Random(seed)
    dtype, filters, groups = draw.choice([BF16, F16, F32]), draw.choice([1, 1, 2, 4, 8]), draw.choice([3, 32, 144])
    channels, taps = draw.randint(1, filters), [draw.randint(1, 4) for _ in "hw"]
    stride, dilation = ([draw.choice([1, 1, 2, 9]) for _ in "hw"] for _ in range(2))
    size = [(count - 1) * apart + draw.choice([1, 11, 37]) for count, apart in zip(taps, dilation, strict=True)]
    x = integers((2, groups * channels, *size), dtype, "cpu")
    if seed % 2:
        x = x.contiguous(memory_format=CHANNELS_LAST)
    w, bias = integers((groups * filters, channels, *taps), dtype, "cpu"), integers((groups * filters,), dtype, "cpu")
    arguments = x, w, bias, stride, [draw.randint(0, 3) for _ in range(4)], dilation, groups
    residual = integers(tw.conv2d(*arguments).shape, dtype, "cpu").contiguous(memory_format=CHANNELS_LAST)
    for route in ("depthwise", "patch", "blocked"):
        check_targets(route, tw.conv2d, *arguments, residual=residual if seed % 3 == 0 else None)


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize(("channels", "height", "width"), [(8, 2, 4), (13, 7, 7), (130, 9, 15), (70, 1, 67)])
@pytest.mark.parametrize("is_cropped", [False, True])
def test_channels_first_images_are_transposed_whole(channels, height, width, is_cropped, dtype):
    x = integers((3, channels, height, width + is_cropped), dtype, "cpu")[..., :width]
    identity = torch.eye(channels, dtype=dtype)[:, :, None, None]
    assert torch.equal(tw.conv2d(x, identity), x)


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize(("channels", "width"), [(1088, 4), (4160, 8), (64, 3)])
def test_conv1d_gives_the_same_bits_in_both_layouts(channels, width, dtype):
    shapes = [(channels, 2300), (channels, width), (4, channels, width - 1)]
    x, w, states = (normal(shape, dtype, "cpu") for shape in shapes)
    offsets, resumed = indices([0, 2, 700, 701, 2290], "cpu"), torch.tensor([True, False, True, True])
    options = {"query_start_loc": offsets, "has_initial_state": resumed, "activation": "silu"}
    expected, after = expected_of(tw.causal_conv1d_varlen, x, w, None, states, **options)
    results = []
    for laid_out in (x, x.T.contiguous().T):
        results.append(tw.causal_conv1d_varlen(laid_out, w, None, pool := states.clone(), **options))
        assert_matches(results[-1], expected, slack=1e-5)
        assert_matches(pool, after)
    assert torch.equal(*results)


@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
@pytest.mark.parametrize("shape", [(3, 300, 9), (2, 70, 45), (1, 5, 4200), (2, 8300, 17)], ids=str)
def test_rms_norm_across_rows_that_touch(shape, dtype):
    x, weight = normal(shape, dtype, "cpu"), normal(shape[1], dtype, "cpu")
    check_targets("lines", tw.rms_norm, x, weight, axis=1, slack=4e-6)
    residual = normal(shape, F32, "cpu").mT.contiguous().mT
    options = {"axis": 1, "residual": residual, "activation": "relu"}
    y, sums = tw.rms_norm(x, weight, **options)
    assert_matches(y, expected_of(tw.rms_norm, x, weight, **options)[0], 4e-6)
    assert_matches(sums, (x.float() + residual).double())
    assert torch.equal(tw.rms_norm(x, weight, axis=1), tw.rms_norm(x, weight, axis=1, out=x))


@pytest.mark.parametrize("term", ["weight", "bias"])
@pytest.mark.parametrize("channel_last", [False, True])
def test_conv1d_keeps_a_nan_whose_bits_would_carry(term, channel_last):
    x = torch.ones(200, 64, dtype=BF16).T if channel_last else torch.ones(64, 200, dtype=BF16)
    terms = {"weight": torch.ones(64, 4), "bias": torch.ones(64)}
    terms[term].view(torch.int32)[5] = 0x7FFFFFFF
    y = tw.causal_conv1d_varlen(x, *terms.values(), None, indices([0, 200], "cpu"))
    assert torch.equal(y.isnan(), (torch.arange(64) == 5)[:, None].expand(64, 200))


@linux_only
@pytest.mark.parametrize(
    ("target", "flag", "dtype"),
    [
        ("avx2", "avx2", F32),
        ("avx512", "avx512bw", F32),
        ("avx512_vnni", "avx512_vnni", I8),
        ("avx_vnni", "avx_vnni", I8),
        ("avx512_bf16", "avx512_bf16", BF16),
        ("amx_bf16", "amx_bf16", BF16),
        ("amx_int8", "amx_int8", I8),
        ("neon", "asimd", F32),
        ("neon_dot", "asimddp", I8),
        ("neon_i8mm", "i8mm", I8),
        ("neon_bf16", "bf16", BF16),
    ],
    ids=str,
)
def test_the_targets_are_those_that_linux_reports(target, flag, dtype):
    x = torch.ones(32, 32, dtype=dtype)
    call = (tw.scaled_linear, x, x, torch.ones(()), torch.ones(())) if dtype == I8 else (tw.linear, x, x)
    is_offered = f"blocked:{target}" in tw.explain(*call).algos
    assert is_offered == (has_flag(flag) and (not flag.startswith("amx") or may_use_amx()))


def output_of(script, **variables):
    environment = os.environ | variables
    return subprocess.check_output([sys.executable, "-c", script], env=environment, text=True, timeout=120).split()


WITH_NUMPY = """
import hashlib, os, numpy as np, tilewright as tw
random = np.random.default_rng(0)
x, w = (random.standard_normal((rows, 1500), dtype=np.float32) for rows in (200, 700))
before = len(os.listdir("/proc/self/task"))
print(hashlib.sha256(b"".join(tw.linear(x[:m], w).tobytes() for m in (1, 20, 200))).hexdigest())
print(len(os.listdir("/proc/self/task")) - before)
"""


@linux_only
def test_the_thread_count_is_obeyed_and_changes_no_bit():
    digests, started = zip(*(output_of(WITH_NUMPY, TILEWRIGHT_NUM_THREADS=count) for count in "125"), strict=True)
    assert len(set(digests)) == 1
    assert started == ("0", "1", "4")


@linux_only
def test_one_allowed_processor_starts_no_thread():
    pinned = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    assert output_of(pinned + WITH_NUMPY, TILEWRIGHT_NUM_THREADS="")[1] == "0"


# Linux denies AMX to a process that has a signal stack too small for the tiles' 8 KiB.
WITH_A_SMALL_SIGNAL_STACK = """
import ctypes, struct
stack = ctypes.create_string_buffer(8192)
assert ctypes.CDLL(None).sigaltstack(struct.pack("PiN", ctypes.addressof(stack), 0, len(stack)), None) == 0
import numpy as np, tilewright as tw
a, one = np.random.default_rng(0).integers(-128, 128, (70, 200), dtype=np.int8), np.ones((), np.float32)
print(np.array_equal(tw.scaled_linear(a, a, one, one, out_dtype=np.float32), a.astype(int) @ a.astype(int).T))
print(tw.explain(tw.scaled_linear, a, a, one, one, out_dtype=np.float32).algo)
"""


@linux_only
def test_a_process_that_is_denied_amx_takes_the_next_target():
    if not may_use_amx():
        pytest.skip("no AMX")
    assert output_of(WITH_A_SMALL_SIGNAL_STACK) == ["True", "blocked:avx512_vnni"]


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("op", "row", "weight"),
    [
        (tw.linear, (2500,), (290, 2500)),
        (tw.linear, (200,), (290, 200)),
        (tw.linear, (64,), (3, 64)),
        (tw.conv2d, (16, 4, 5), (70, 16, 3, 3)),
    ],
    ids=["deep", "shallow", "thin", "conv2d"],
)
def test_no_target_lets_other_rows_or_threads_change_a_bit(op, row, weight, dtype, transposed):
    def laid_out(tensor):
        if not transposed:
            return tensor
        return tensor.contiguous(memory_format=CHANNELS_LAST) if tensor.dim() == 4 else tensor.T.contiguous().T

    x, w = normal((300, *row), dtype, "cpu"), normal(weight, dtype, "cpu")
    options = {"out_dtype": F32, "batch_invariant": True}
    algos = tw.explain(op, laid_out(x), laid_out(w), **options).algos
    threads = torch.get_num_threads()
    try:
        for algo in [None, *(algo for algo in algos if algo.startswith(("blocked:", "shallow:", "patch:")))]:
            whole = op(laid_out(x), laid_out(w), **options, algo=algo)
            for rows, count in [(1, 1), (17, 3), (40, 1), (300, 5)]:
                torch.set_num_threads(count)
                assert torch.equal(op(laid_out(x[-rows:]), laid_out(w), **options, algo=algo), whole[-rows:])
    finally:
        torch.set_num_threads(threads)


WITH_TORCH = """
import os, signal, torch, tilewright as tw
torch.set_num_threads(3)
x = torch.randn(600, 600).exp()
before = len(os.listdir("/proc/self/task"))
y = tw.linear(x, x).numpy().tobytes()
print(len(os.listdir("/proc/self/task")) - before, flush=True)
if os.fork() == 0:
    signal.alarm(60)
    os._exit(tw.linear(x, x).numpy().tobytes() != y)
print(os.wait()[1])
"""


@linux_only
@pytest.mark.skipif(not torch.backends.openmp.is_available(), reason="PyTorch has no OpenMP")
def test_pytorchs_threads_are_shared_until_a_fork():
    assert output_of(WITH_TORCH, TILEWRIGHT_NUM_THREADS="") == ["0", "0"]
