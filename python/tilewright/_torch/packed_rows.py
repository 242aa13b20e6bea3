"""Several layers' packed weights as one, with each layer keeping its own rows of it. Nothing is rounded again."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright import PackedWeight, pack_weight
from tilewright.ops._formats import SCALE_BLOCK


class PackedRows:
    """Rows `start` to `stop` of a packed weight, with the methods of PackedWeight that a layer uses.

    It holds the whole weight's storage itself, because tracing reaches only a store's own tensors.
    """

    gated = False

    def __init__(self, whole: PackedWeight, start: int, stop: int, row_scales: str) -> None:
        self._storage, self._description = whole._storage, whole._description
        self.start, self.stop, self.row_scales = start, stop, row_scales

    @property
    def whole(self) -> PackedWeight:
        return PackedWeight(self._storage, self._description, "each")

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stop - self.start, self._description[1]

    @property
    def format(self) -> str:
        return self._description[2]

    @property
    def device(self) -> torch.device:
        return self._storage.device

    @property
    def nbytes(self) -> int:
        """Its share of the storage."""
        size, rows = self._storage.shape[0], self._description[0]
        return size * self.stop // rows - size * self.start // rows

    def _rows_in(self, key: str) -> slice:
        if key == "scale" and self._description[4]:
            return slice(self.start // SCALE_BLOCK, -(-self.stop // SCALE_BLOCK))
        return slice(None) if key == "group_index" else slice(self.start, self.stop)

    def tensors(self) -> dict[str, Tensor]:
        """As the weight that these rows came from gave them. One scale for all its rows is one value again."""
        tensors = {key: tensor[self._rows_in(key)].clone() for key, tensor in self.whole.tensors().items()}
        factor = "scale" if tensors["scale"].dim() == 1 else "global_scale"
        if self.row_scales == "none":
            tensors.pop(factor, None)
        elif self.row_scales == "one":
            tensors[factor] = tensors[factor][0].clone()
        return tensors

    def apart(self) -> PackedWeight:
        """A copy of these rows alone."""
        return self.to(self.device)

    def to(self, device: Any) -> PackedWeight:
        moved: dict[str, Any] = {key: tensor.to(device) for key, tensor in self.tensors().items()}
        return pack_weight(format=self.format, **moved)

    def unpack(self) -> tuple[Tensor, Tensor, Tensor | None]:
        return self.apart().unpack()

    def overwrite(self, source: PackedWeight) -> bool:
        """Writes a weight of this shape into the storage, unless it cannot be joined with the other rows."""
        whole = self.whole
        tensors, new = whole.tensors(), _with_row_scales(source)
        if _kind_of(source) != _kind_of(whole) or not _has_one_order([tensors, new]):
            return False
        if "global_scale" in tensors:
            tensors["global_scale"][self.start : self.stop] = 1
        for key, tensor in new.items():
            tensors[key][self._rows_in(key)] = tensor
        pack_weight(format=self.format, out=whole, **_without_ones(tensors))
        self.row_scales = source._row_scales
        return True

    def __reduce__(self) -> Any:
        return self.apart().__reduce__()


def _kind_of(weight: PackedWeight) -> tuple[Any, ...]:
    """All that describes it but its number of rows and their arrangement."""
    return weight._description[1:3] + weight._description[4:]


def _with_row_scales(weight: PackedWeight) -> dict[str, Tensor]:
    return {key: each.expand(weight.shape[0]) if each.dim() == 0 else each for key, each in weight.tensors().items()}


def _without_ones(tensors: dict[str, Tensor]) -> dict[str, Any]:
    return {key: each for key, each in tensors.items() if key != "global_scale" or (each != 1).any()}


def _has_one_order(parts: Sequence[dict[str, Tensor]]) -> bool:
    orders = [part["group_index"].cpu() for part in parts if "group_index" in part]
    return all(torch.equal(order, orders[0]) for order in orders[1:])


def join(weights: Sequence[PackedWeight], gated: bool) -> tuple[PackedWeight, list[PackedRows]]:
    """The weights' rows one after another, and each one's part of that. Raises ValueError if no format can hold it."""
    first, rows = weights[0], [weight.shape[0] for weight in weights]
    if any(_kind_of(weight) != _kind_of(first) for weight in weights):
        raise ValueError("their kinds of scales differ")
    if first._description[4] and any(count % SCALE_BLOCK for count in rows[:-1]):
        raise ValueError("a block of scales would span two of them")
    parts = [_with_row_scales(weight) for weight in weights]
    if not _has_one_order(parts):
        raise ValueError("their activation orders differ")
    if any("global_scale" in part for part in parts):
        for part, count in zip(parts, rows, strict=True):
            part.setdefault("global_scale", torch.ones(count, dtype=torch.float32, device=first.device))
    tensors: dict[str, Any] = {  # Each part is freed once it has been copied, which lowers the peak of memory.
        key: parts[0][key] if key == "group_index" else torch.cat([part.pop(key) for part in parts])
        for key in list(parts[0])
    }
    whole = pack_weight(format=first.format, gated=gated, **tensors)
    spans = itertools.pairwise([0, *itertools.accumulate(rows)])
    return whole, [PackedRows(whole, *span, weight._row_scales) for span, weight in zip(spans, weights, strict=True)]
