"""Inputs in awkward layouts, and a check of every algo against the reference."""

import os

import torch

import tilewright as tw
from tilewright import reference
from tilewright.ops import _activations, _formats

BF16, F16, F32, I8, FP8 = torch.bfloat16, torch.float16, torch.float32, torch.int8, torch.float8_e4m3fn
FLOATS = [BF16, F16, F32]
FORMATS = list(_formats.FORMATS)
ACTIVATIONS = list(_activations.ACTIVATIONS)
GATED = [name for name, activation in _activations.ACTIVATIONS.items() if activation.gated]
UNGATED = [name for name in ACTIVATIONS if name not in GATED]
LAYOUTS = ["dense", "pitched", "odd", "transposed", "spaced"]
POISON = 0xFF  # NaN in every float type
GUARD = 256
ROUNDING = {BF16: 2**-8, F16: 2**-11, F32: 2**-24}


def name_of(value):
    if isinstance(value, tuple):
        return "x".join(map(name_of, value))
    return str(value).removeprefix("torch.")


def integers(shape, dtype, device, bound=2):
    """Small enough that every order of summing gives the same bits."""
    return torch.randint(-bound, bound + 1, shape, device=device).float().to(dtype)


def normal(shape, dtype, device, scale=1.0):
    return (torch.randn(shape, device=device) * scale).to(dtype)


def powers_of_two(shape, device, least=-3, most=1):
    return 2.0 ** torch.randint(least, most + 1, shape, device=device)


def indices(values, device, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=device)


def bits(tensor):
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize])


def poisoned(shape, dtype, device, layout="dense", order=None):
    """A view into a larger buffer of poison. `order` lists the axes from slowest to fastest."""
    order = list(order or range(len(shape)))
    if layout == "transposed":
        order[-2:] = order[-2:][::-1]
    strides, step = [0] * len(shape), 2 if layout == "spaced" else 1
    for axis in reversed(order):
        strides[axis] = step
        step *= max(shape[axis], 1)
        if axis == order[-1]:
            step = {"pitched": step // 16 * 16 + 32, "odd": step + 1 | 1}.get(layout, step)
    buffer = torch.full(((step + 2 * GUARD) * dtype.itemsize,), POISON, dtype=torch.uint8, device=device)
    return buffer.view(dtype).as_strided(shape, strides, GUARD + (layout == "odd"))


def laid_out(tensor, layout, order=None):
    view = poisoned(tensor.shape, tensor.dtype, tensor.device, layout, order)
    bits(view).copy_(bits(tensor))
    return view


def buffer_of(view):
    return torch.empty(0, dtype=torch.uint8, device=view.device).set_(view.untyped_storage())


def guards_intact(view):
    """Whether all that lies outside a `poisoned` view is still poison."""
    buffer = buffer_of(view).clone()
    inside = bits(buffer.view(view.dtype)).as_strided(view.shape, view.stride(), view.storage_offset())
    inside.fill_(POISON if view.itemsize == 1 else -1)
    return bool((buffer == POISON).all())


def doubled(value):
    if isinstance(value, torch.Tensor) and (value.is_floating_point() or value.dtype == I8):
        return value.double()
    return value


def expected_of(op, *args, **kwargs):
    return getattr(reference, op.__name__)(*map(doubled, args), **{key: doubled(v) for key, v in kwargs.items()})


def mismatch(actual, expected, slack=0.0):
    """Describes the wrong elements, if any. With no slack, `expected` rounded once is the only right result."""
    if actual.shape != expected.shape:
        return f"shape {tuple(actual.shape)}, not {tuple(expected.shape)}"
    if slack:
        bound = ROUNDING[actual.dtype] * expected.abs() + slack * (expected.abs() + expected.abs().mean())
        wrong = ~((actual.double() - expected).abs() <= bound + 2**-25)
    else:
        wrong = actual.double() != expected.to(actual.dtype).double()
    wrong &= ~(actual.double().isnan() & expected.isnan())
    if not wrong.any():
        return None
    where = wrong.nonzero()
    first, last = tuple(where[0].tolist()), tuple(where[-1].tolist())
    return (
        f"{len(where)} of {wrong.numel()} wrong, {first} to {last}: {actual[first].item()} for {expected[first].item()}"
    )


def assert_matches(actual, expected, slack=0.0):
    problem = mismatch(actual, expected, slack)
    assert problem is None, problem


def algos_of(op, *args, most=12, **kwargs):
    """The default, every route, and `most` of their variants: others in each test, or all if that is None."""
    names = tw.explain(op, *args, **kwargs).algos
    variants = [name for name in names if ":" in name]
    chosen = torch.randperm(len(variants))[: None if "TILEWRIGHT_TEST_EVERY_VARIANT" in os.environ else most]
    return [None, *(name for name in names if ":" not in name), *(variants[index] for index in chosen.sort().values)]


def assert_no_faults(faults):
    listed = [f"{algo}: {fault}" for algo, fault in faults.items() if fault]
    assert not listed, f"{len(listed)} of {len(faults)} algos failed\n" + "\n".join(listed[:12])


def check(
    op,
    *args,
    expected=None,
    slack=0.0,
    layout="dense",
    order=None,
    dtype=None,
    options=None,
    most=12,
    algos=None,
    **kwargs,
):
    """Runs `algos`, or else every algo, into a poisoned output of `dtype`, by default the input's."""
    if expected is None:
        expected = expected_of(op, *args, **kwargs)
    dtype = dtype or (args[0].dtype if args[0].dtype in FLOATS else BF16)
    kwargs |= options or {}

    def run(algo):
        out = poisoned(expected.shape, dtype, expected.device, layout, order)
        assert op(*args, **kwargs, out=out, algo=algo) is out
        return out

    def fault_of(out):
        return mismatch(out, expected, slack) or (not guards_intact(out) and "wrote outside the output")

    # Most algos give the default's very bytes, and seeing that is much quicker than checking them again.
    default = run(None)
    faults = {None: fault_of(default)}
    for algo in algos or algos_of(op, *args, **kwargs, out=default, most=most)[1:]:
        out = run(algo)
        faults[algo] = faults[None] if torch.equal(buffer_of(out), buffer_of(default)) else fault_of(out)
    assert_no_faults(faults)


def quantized(format, n, k, device):
    """A checkpoint's data and scale, whose values are exact in few bits."""
    with torch.device(device):
        tensors = next(iter(_formats.FORMATS[format].samples(n, k).values()))
    return tensors["data"], tensors["scale"]


def sized(device, on_gpu, on_cpu):
    """Shapes that fill a GPU would take minutes on a CPU."""
    return on_gpu if device == "cuda" else on_cpu
