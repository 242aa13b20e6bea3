"""`rms_norm`: rows divided by their root mean square, with a residual before and an activation after."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

from tilewright import _native
from tilewright._bench.cases import Case, Suite, copy_peers
from tilewright._frameworks import Tensor
from tilewright.ops._activations import ACTIVATIONS
from tilewright.ops._definition import Check, Op, Operator, torch_must_see
from tilewright.ops._gemm import ACTIVATION_SLACK
from tilewright.ops._inputs import FLOATS, normal, poison
from tilewright.ops._rows import SLACK, empty_in_order_of


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    residual: Tensor | None = None,
    activation: str | None = None,
    axis: int = -1,
    out: Tensor | None = None,
    algo: str | None = None,
) -> Any:
    """activation(h / sqrt(mean(h^2) + eps) * (weight_offset + weight)) along `axis`, in fp32, rounded once.

    h is x. With `residual`, h is the unrounded x + residual, and the result is (y, h), both of x's type.
    """
    run = _either_operator if torch_must_see(x, weight, residual) else _native.rms_norm
    return run(x, residual, weight, eps, weight_offset, activation, axis, out, (None, algo))


def reference(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    residual: Tensor | None = None,
    activation: str | None = None,
    axis: int = -1,
) -> Any:
    h = x if residual is None else x + residual
    rows = h.movedim(axis, -1)
    rows = rows / (rows.square().mean(-1, keepdim=True) + eps).sqrt()
    y = ACTIVATIONS[activation].apply(rows if weight is None else rows * (weight_offset + weight)).movedim(-1, axis)
    return y if residual is None else (y, h)


_SETTINGS = "Tensor? weight, float eps, float weight_offset, str? activation, int axis, str? out_dtype, str? algo"
_PLAIN = Operator(
    f"rms_norm(Tensor x, {_SETTINGS}) -> Tensor",
    fake=empty_in_order_of,
    differentiable=lambda x, weight, eps, weight_offset, activation, axis: reference(
        x, weight, eps, weight_offset, None, activation, axis
    ),
    kernel=lambda x, *rest: _native.rms_norm(x, None, *rest),
)
_ADDED = Operator(
    f"add_rms_norm(Tensor x, Tensor residual, {_SETTINGS}) -> (Tensor, Tensor)",
    fake=lambda x: (empty_in_order_of(x), empty_in_order_of(x)),
    differentiable=reference,
    kernel=lambda *arguments: _native.rms_norm(*arguments),
)


def _either_operator(x: Tensor, residual: Tensor | None, *rest: Any) -> Any:
    return _PLAIN(x, *rest) if residual is None else _ADDED(x, residual, *rest)


def _checks() -> Iterator[Check]:
    for dtype in FLOATS:
        new = partial(normal, dtype=dtype)
        rows = {"x": new(5, 264), "weight": new(264)}
        yield Check(dtype, rows, SLACK)
        yield Check(f"{dtype} residual", rows | {"residual": new(5, 264), "out": poison(dtype, 5, 264)}, SLACK)
        yield Check(f"{dtype} offset", rows | {"weight": normal(264, dtype="float32"), "weight_offset": 1.0}, SLACK)
        yield Check(f"{dtype} long rows", {"x": new(2, 8200), "eps": 0.5}, SLACK)
        yield Check(f"{dtype} channels", {"x": new(2, 37, 3, 5), "weight": new(37), "axis": 1}, SLACK)
    for name, activation in ACTIVATIONS.items():
        if name is not None and not activation.gated:
            yield Check(name, rows | {"activation": name}, ACTIVATION_SLACK)


def _case(adds: bool, m: int, k: int) -> Case:
    """The peers move as many bytes."""
    x, weight, residual = normal(m, k), normal(k), normal(m, k) if adds else None

    def first(result: Any) -> Tensor:
        return result[0] if adds else result

    return Case(
        0,
        (4 if adds else 2) * x.nbytes,
        lambda: first(reference(x.double(), weight.double(), residual=residual)),
        lambda: first(rms_norm(x, weight, residual=residual)),
        copy_peers(normal((2 if adds else 1) * m, k)),
    )


_SUITE = Suite(
    "bf16, beside a copy",
    {"plain": partial(_case, False), "residual": partial(_case, True)},
    [(1, 4096), (32, 4096), (4096, 4096), (8192, 2880), (16384, 2048), (8192, 7168), (131072, 128)],
    [(256, 4096)],
    "M,K",
)

OP = Op(rms_norm, reference, _checks, (_PLAIN, _ADDED), {"rms_norm": _SUITE}, ("out", "sum"))
