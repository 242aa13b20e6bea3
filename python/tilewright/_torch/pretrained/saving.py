"""Marking a quantised model's config, so that what `save_pretrained` writes is never taken for a dense model."""

from __future__ import annotations

import gc
import importlib
import sys
from typing import Any

from torch import nn

from tilewright._torch import layers

# Each library's base class of models. Neither is imported here: one that made a model is already loaded.
_BASES = {
    "transformers": ("transformers.modeling_utils", "PreTrainedModel"),
    "diffusers": ("diffusers.models.modeling_utils", "ModelMixin"),
}


def _family(kind: type) -> set[type]:
    return {kind}.union(*map(_family, kind.__subclasses__()))


def _live_models() -> dict[nn.Module, str]:
    """A module does not know its parents, so only the garbage collector can tell which models it is part of."""
    bases = {library: getattr(sys.modules.get(module), name, None) for library, (module, name) in _BASES.items()}
    kinds = {kind: library for library, base in bases.items() if base for kind in _family(base)}
    found: list[Any] = [each for each in gc.get_objects() if type(each) in kinds] if kinds else []
    return {model: kinds[type(model)] for model in found if "_modules" in vars(model)}


def mark(part: nn.Module) -> None:
    """Marks every model that holds one of this module's quantised layers, be it inside the module or around it."""
    quantized = set(filter(layers.format_of, part.modules()))
    if not quantized:
        return
    holders = {model: library for model, library in _live_models().items() if quantized & set(model.modules())}
    # The outermost comes last, as it may share its config with one inside it.
    for model in sorted(holders, key=lambda model: len(list(model.modules()))):
        importlib.import_module(f"{__package__}.for_{holders[model]}").mark(model)
