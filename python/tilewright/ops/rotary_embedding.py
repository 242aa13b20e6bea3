"""`rotary_embedding`: the positions of queries and keys, after each head's own norm if there is one."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from tilewright import _native
from tilewright._bench.cases import Case, Suite, copy_peers
from tilewright._frameworks import Tensor
from tilewright._lazy import torch
from tilewright.ops import rms_norm
from tilewright.ops._definition import Check, Op, Operator, torch_must_see
from tilewright.ops._inputs import FLOATS, integers, normal
from tilewright.ops._rows import SLACK, empty_in_order_of


def rotary_embedding(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    algo: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Each head [a, b], in halves, of q and k (B, heads, T, D) becomes [a, b] * cos + [-b, a] * sin, rounded once.

    cos and sin are (B, T, D) or (1, T, D). With the weights (D), each head first passes through `rms_norm`.
    """
    run = _OPERATOR if torch_must_see(q, k, cos, sin, q_weight, k_weight) else _native.rotary_embedding
    return run(q, k, cos, sin, q_weight, k_weight, eps, weight_offset, algo)


def reference(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
) -> tuple[Tensor, Tensor]:
    def turned(x: Tensor, weight: Tensor | None) -> Tensor:
        x = x if weight is None else rms_norm.reference(x, weight, eps, weight_offset)
        half = x.shape[-1] // 2
        signs = torch.where(torch.arange(2 * half, device=x.device) < half, -1, 1)
        return x * cos[:, None] + x.roll(half, -1) * signs * sin[:, None]

    return turned(q, q_weight), turned(k, k_weight)


_OPERATOR = Operator(
    "rotary_embedding(Tensor q, Tensor k, Tensor cos, Tensor sin, Tensor? q_weight, Tensor? k_weight, float eps, "
    "float weight_offset, str? algo) -> (Tensor, Tensor)",
    fake=lambda q, k: (empty_in_order_of(q), empty_in_order_of(k)),
    differentiable=reference,
)


def _checks() -> Iterator[Check]:
    for dtype in FLOATS:
        for size, batch in ((128, 2), (6, 1)):
            q, k, _ = integers(dtype, 2, 3, 7, size).transpose(1, 2).split([3, 2, 2], 1)
            plain = {"q": q, "k": k, "cos": integers(dtype, batch, 3, size), "sin": integers(dtype, batch, 3, size)}
            yield Check(f"{dtype} D={size}", plain)
            weights = {"q_weight": normal(size, dtype=dtype), "k_weight": normal(size, dtype=dtype)}
            yield Check(f"{dtype} D={size} normalised", plain | weights | {"eps": 0.5, "weight_offset": 1.0}, SLACK)


def _case(normalizes: bool, tokens: int, q_heads: int, k_heads: int, size: int) -> Case:
    """The heads lie as one product for q, k and v leaves them. The peers move as many bytes."""
    heads = normal(1, tokens, q_heads + 2 * k_heads, size).transpose(1, 2)
    q, k, _ = heads.split([q_heads, k_heads, k_heads], 1)
    weights = [normal(size), normal(size)] if normalizes else []
    operands = [q, k, normal(1, tokens, size), normal(1, tokens, size), *weights]
    return Case(
        0,
        2 * (q.nbytes + k.nbytes),
        lambda: reference(*(each.double() for each in operands))[0],
        lambda: rotary_embedding(*operands)[0],
        copy_peers(normal(tokens, q_heads + k_heads, size)),
    )


_SUITE = Suite(
    "bf16, beside a copy",
    {"plain": partial(_case, False), "normalised": partial(_case, True)},
    [(1, 32, 8, 128), (4096, 32, 8, 128)],
    [(64, 32, 8, 128)],
    "T,Q_HEADS,K_HEADS,D",
)

OP = Op(rotary_embedding, reference, _checks, (_OPERATOR,), {"rotary": _SUITE}, ("q_out", "k_out"))
