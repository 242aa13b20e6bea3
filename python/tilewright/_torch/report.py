"""What `accelerate` tells the user."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping

from torch import Tensor, nn

from tilewright._torch import layers
from tilewright._torch.parameter import QuantizedWeight

_NAMES_SHOWN = 4


def _dense_bytes(parameters: Iterable[Tensor]) -> int:
    return sum(parameter.numel() * parameter.dtype.itemsize for parameter in set(parameters))


def _size(count: int) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB" if count >= 1e6 else f"{count} bytes"


class Report:
    def __init__(self, model: nn.Module, names: Mapping[nn.Module, list[str]]) -> None:
        self.model, self.names = model, names
        self.outcomes: dict[str, list[str]] = collections.defaultdict(list)

    def add(self, layer: nn.Module, outcome: str) -> None:
        self.note(self.names[layer][0], outcome)

    def note(self, name: str, outcome: str) -> None:
        self.outcomes[outcome].append(name or "the model")

    def lines(self) -> list[str]:
        outcomes = collections.defaultdict(list, self.outcomes)
        for name, module in self.model.named_modules():
            if (
                module not in self.names
                and not layers.is_ours(module)
                and any(parameter.dim() > 1 for parameter in self._own(module))
            ):
                outcomes[f"left ({type(module).__name__} is not a linear or convolutional layer)"].append(
                    name or "the model"
                )
        lines = []
        for outcome, names in sorted(outcomes.items(), reverse=True):
            more = ", ..." if len(names) > _NAMES_SHOWN else ""
            lines.append(f"{len(names)} {outcome}: {', '.join(names[:_NAMES_SHOWN])}{more}")
        return [*lines, self._share() if self.names else "the model has no layer to replace"]

    @staticmethod
    def _own(module: nn.Module) -> list[Tensor]:
        """A lazy parameter has no shape yet."""
        return [each for each in module.parameters(recurse=False) if not nn.parameter.is_lazy(each)]

    def _share(self) -> str:
        parameters = {each for module in self.model.modules() for each in self._own(module)}
        total = _dense_bytes(parameters)
        reached = _dense_bytes(
            each for layer in filter(layers.is_ours, self.model.modules()) for each in self._own(layer)
        )
        line = f"reached {reached / max(total, 1):.0%} of the model's {_size(total)}"
        if quantized := _dense_bytes(each for each in parameters if isinstance(each, QuantizedWeight)):
            now = sum(each.nbytes for each in parameters)
            line += f" and quantised {quantized / total:.0%}; it now takes {_size(now)}"
        return line
