"""Recognising the experts modules of transformers.

A class that its `use_experts_implementation` decorates promises that any function of the experts interface may stand in
for its `forward`. Its attributes then say how the weights lie, and `_apply_gate` or `act_fn` what joins the products.
"""

from __future__ import annotations

import sys
from typing import Any

from torch import nn

from tilewright._torch import classes
from tilewright._torch.parameter import QuantizedWeight
from tilewright._torch.routes import FLOATS

_INTERFACE = "transformers.integrations.moe"
_GPT_OSS = "transformers.models.gpt_oss.modeling_gpt_oss"
_GPT_OSS_ALPHA, _GPT_OSS_LIMIT = 1.702, 7.0

# For each class of `act_fn`: our name for it alone, and for it as a gate.
_ACTIVATIONS = {
    "torch.nn.modules.activation.SiLU": ("silu", "swiglu"),
    "torch.nn.modules.activation.ReLU": ("relu", None),
    "transformers.activations.SiLUActivation": ("silu", "swiglu"),
    "transformers.activations.GELUTanh": ("gelu_tanh", "geglu"),
    "transformers.activations.NewGELUActivation": ("gelu_tanh", "geglu"),
    "transformers.activations.GELUActivation": ("gelu", None),
    "transformers.activations.ReLUSquaredActivation": ("relu2", None),
}


def is_experts(module: nn.Module) -> bool:
    return all(name in vars(module) for name in ("has_gate", "has_bias", "is_transposed"))


def stack_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def _is_decorated(kind: Any) -> bool:
    """The decorator's `forward` holds its table of functions. Quantised modules of transformers have another table."""
    table = getattr(sys.modules.get(_INTERFACE), "ALL_EXPERTS_FUNCTIONS", None)
    cells = getattr(kind.forward, "__closure__", None) or ()
    return table is not None and any(cell.cell_contents is table for cell in cells)


def names_of(activation: Any) -> tuple[str | None, str | None]:
    """Our names, where we have them, for an activation module alone and for it as a gate."""
    return _ACTIVATIONS.get(f"{type(activation).__module__}.{type(activation).__name__}", (None, None))


def activation_of(module: Any) -> str | None:
    """Our name for what a stock module computes between its products, if we have one. Only gpt-oss is transposed."""
    gate = getattr(getattr(module, "_apply_gate", None), "__func__", None)
    layout = module.has_gate, module.is_transposed, getattr(module, "is_concatenated", None)
    if _GPT_OSS in sys.modules and gate is sys.modules[_GPT_OSS].GptOssExperts._apply_gate:
        is_stock = (module.alpha, module.limit) == (_GPT_OSS_ALPHA, _GPT_OSS_LIMIT) and layout == (True, True, False)
        return "swiglu_clamped" if is_stock else None
    if gate is not sys.modules[_INTERFACE]._default_apply_gate or layout[1:] != (False, True):
        return None
    return names_of(getattr(module, "act_fn", None))[module.has_gate]


def why_left(module: Any) -> str | None:
    """Why a stock module is not understood for certain."""
    if not _is_decorated(type(module)):
        return "experts with a forward of their own"
    if classes.is_wrapped(module):
        return "wrapped by another library"
    if activation_of(module) is None:
        return "experts whose activation or layout is not known"
    stacks, parameters = stack_names(module), dict(module.named_parameters())
    if parameters.keys() != {*stacks, *(f"{name}_bias" for name in stacks if module.has_bias)} or list(
        module.buffers()
    ):
        return "experts with other tensors than weights and biases"
    if any(type(each) not in (nn.Parameter, QuantizedWeight) for each in parameters.values()):
        return "wrapped by another library"
    return next((str(each.dtype) for each in parameters.values() if each.dtype not in FLOATS), None)


def routers_in(block: nn.Module) -> list[nn.Module]:
    """The linear layers that choose among a block's experts, be those one module or a list."""
    experts: Any = block._modules.get("experts")
    count = (
        len(experts) if isinstance(experts, nn.ModuleList | nn.ModuleDict) else getattr(experts, "num_experts", None)
    )
    named = [child for name, child in block.named_children() if "gate" in name or "router" in name]
    inside = [layer for child in named for layer in child.modules()]
    return [layer for layer in inside if isinstance(layer, nn.Linear) and layer.out_features == count]
