"""The call of an experts module in which one stack or both are a QuantizedWeight."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

import tilewright as tw
from tilewright import reference
from tilewright._formats import FORMATS
from tilewright._torch import stores
from tilewright._torch.parameter import QuantizedWeight, handle_with

_STACKS = (1, 2)  # These are their places among the arguments.


@torch.library.custom_op("tilewright::quantized_moe", mutates_args=())
def quantized_moe(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: str,
    transposed: bool,
) -> Tensor:
    """This is the call as tracing and autograd see it. The stacks' own dispatch does the work."""
    raise TypeError("gate_up or down must be a quantised module's")


def run_quantized_moe(
    x: Tensor,
    gate_up: Any,
    down: Any,
    ids: Tensor,
    weights: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: str,
    transposed: bool,
    residual: Tensor | None = None,
) -> Tensor:
    narrow = torch.bfloat16 if x.dtype == torch.float32 else x.dtype
    stacks, formats = [], set()
    for stack in (gate_up, down):
        if not isinstance(stack, QuantizedWeight):
            stacks.append((stack.mT if transposed else stack).to(narrow))
        elif isinstance(stack.store, stores.OnMeta):
            if not x.is_meta:
                raise ValueError(f"a stack is on the meta device but x is on {x.device}: load with assign=True")
            return torch.empty_like(x)
        else:
            if x.is_cuda and torch.cuda.is_initialized():
                stores.note_capture(stack.store)
            stacks.append(stack.store)
        formats.add(getattr(stack, "format", None))
    options = FORMATS[gate_up.format].options if len(formats) == 1 else {}
    extras: dict[str, Any] = {"activation": activation, "gate_up_bias": gate_up_bias, "down_bias": down_bias, **options}
    rows = x if x.dtype == narrow else x.to(narrow)
    return tw.moe(rows, stacks[0], stacks[1], ids, weights, residual=residual, out_dtype=x.dtype, **extras)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.activation, ctx.transposed = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """The input's gradient lets an adapter train behind quantised experts."""
    saved = list(ctx.saved_tensors)
    for place in _STACKS:
        if isinstance(saved[place], QuantizedWeight):
            if ctx.needs_input_grad[place]:
                raise RuntimeError("a quantised weight has no gradient: call requires_grad_(False) on it")
            saved[place] = saved[place].dequantize()
    wide = [each.float() if each is not None and each.is_floating_point() else each for each in saved]

    def of_wanted(values: dict[int, Tensor]) -> Tensor:
        x, gate_up, down, ids, weights, *biases = (values.get(place, each) for place, each in enumerate(wide))
        gate_up, down = (gate_up.mT, down.mT) if ctx.transposed else (gate_up, down)
        return reference.moe(x, gate_up, down, ids, weights, ctx.activation, *biases)

    wanted = {place: wide[place] for place, needed in enumerate(ctx.needs_input_grad) if needed}
    with torch.autocast(gradient.device.type, enabled=False):
        (found,) = torch.func.vjp(of_wanted, wanted)[1](gradient.float())
    return *(found[place].to(each.dtype) if place in found else None for place, each in enumerate(saved)), None, None


quantized_moe.register_autograd(_backward, setup_context=_remember)
handle_with(torch.ops.tilewright.quantized_moe.default, run_quantized_moe)
