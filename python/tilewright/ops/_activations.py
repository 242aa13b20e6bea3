"""All that Python knows of each activation. Fakes, gradients, `tilewright check` and the tests read this table."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tilewright._frameworks import Tensor
from tilewright._lazy import torch


class Activation(NamedTuple):
    function: Callable[[Tensor], Tensor]
    gated: bool = False  # Columns are [gate; up], and the result is function(gate) * of_up(up).
    of_up: Callable[[Tensor], Tensor] = lambda up: up

    def apply(self, x: Tensor) -> Tensor:
        half = x.shape[-1] // 2 if self.gated else None
        return self.function(x) if half is None else self.function(x[..., :half]) * self.of_up(x[..., half:])


def _gelu_tanh(x: Tensor) -> Tensor:
    return torch.nn.functional.gelu(x, approximate="tanh")


def _silu(x: Tensor) -> Tensor:
    return torch.nn.functional.silu(x)


def _clamped_gate(x: Tensor) -> Tensor:
    gate = x.clamp(max=7)
    return gate * (1.702 * gate).sigmoid()


ACTIVATIONS: dict[str | None, Activation] = {
    None: Activation(lambda x: x),
    "relu": Activation(lambda x: x.relu()),
    "relu2": Activation(lambda x: x.relu().square()),
    "gelu": Activation(lambda x: torch.nn.functional.gelu(x)),
    "gelu_tanh": Activation(_gelu_tanh),
    "silu": Activation(_silu),
    "swish": Activation(_silu),
    "swiglu": Activation(_silu, gated=True),
    "geglu": Activation(_gelu_tanh, gated=True),
    "swiglu_clamped": Activation(_clamped_gate, gated=True, of_up=lambda up: up.clamp(-7, 7) + 1),
}


def output_columns(n: int, activation: str | None) -> int:
    """The columns that `n` weight rows give. An unknown name is left for the binding to refuse."""
    return n // 2 if activation in ACTIVATIONS and ACTIVATIONS[activation].gated else n
