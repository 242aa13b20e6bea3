"""`softmax_top_k`: a router's choice of experts, for `moe`."""

from __future__ import annotations

from collections.abc import Iterator

from tilewright import _native
from tilewright._bench.cases import Case, Suite
from tilewright._frameworks import Tensor
from tilewright._lazy import torch
from tilewright.ops._definition import Check, Op, Operator, torch_must_see
from tilewright.ops._inputs import FLOATS, integers, normal
from tilewright.ops._rows import SLACK


def softmax_top_k(
    logits: Tensor, k: int, *, renormalize: bool = False, algo: str | None = None
) -> tuple[Tensor, Tensor]:
    """(weights, ids): the k largest of the softmax of logits (..., E), the largest first, as fp32 and int64.

    Among equals the lower id wins. With `renormalize`, a row's weights add up to 1.
    """
    return (_OPERATOR if torch_must_see(logits) else _native.softmax_top_k)(logits, k, renormalize, algo)


def reference(logits: Tensor, k: int, renormalize: bool = False) -> tuple[Tensor, Tensor]:
    ids = logits.argsort(dim=-1, descending=True, stable=True)[..., :k]
    weights = logits.softmax(-1).gather(-1, ids)
    return weights / weights.sum(-1, keepdim=True) if renormalize else weights, ids


def _fake(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    shape = (*logits.shape[:-1], k)
    return logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int64)


def _differentiable(logits: Tensor, k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    weights, ids = reference(logits, k, renormalize)
    return weights, ids.float()


_OPERATOR = Operator(
    "softmax_top_k(Tensor logits, int k, bool renormalize, str? algo) -> (Tensor, Tensor)", _fake, _differentiable
)


def _checks() -> Iterator[Check]:
    """Small integers make many ties."""
    for dtype in FLOATS:
        yield Check(f"{dtype} E=7", {"logits": integers(dtype, 2, 35, 7), "k": 3}, SLACK)
        for experts in (128, 385):
            arguments = {"logits": normal(5, experts, dtype=dtype), "k": 8, "renormalize": experts == 128}
            yield Check(f"{dtype} E={experts}", arguments, SLACK)


def _case(tokens: int, experts: int, k: int) -> Case:
    logits = normal(tokens, experts)

    def in_steps() -> Tensor:
        weights = logits.softmax(-1, dtype=torch.float32).topk(k)[0]
        return weights / weights.sum(-1, keepdim=True)

    return Case(
        0,
        logits.nbytes + 12 * tokens * k,
        lambda: reference(logits.double(), k, True)[0],
        lambda: softmax_top_k(logits, k, renormalize=True)[0],
        {"torch": in_steps},
    )


_SUITE = Suite("a router's choice", {"bf16": _case}, [(1, 128, 8), (4096, 128, 8)], [(64, 128, 8)], "T,E,K")

OP = Op(softmax_top_k, reference, _checks, (_OPERATOR,), {"top_k": _SUITE}, ("weights", "ids"))
