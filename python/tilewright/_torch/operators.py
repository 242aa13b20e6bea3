"""Registers every operation with PyTorch as `torch.ops.tilewright.*`, with its fake kernel and its gradient."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewright._frameworks import TensorMetadata, Validated, dtype_name
from tilewright.ops import OPS
from tilewright.ops._definition import Function, Operator


def _by_name(operator: Operator, function: Function) -> Function:
    """Makes a function that names some of the schema's arguments into one that takes all of them in order."""
    places = {
        name: operator.parameters.index(operator.aliases.get(name, name))
        for name in inspect.signature(function).parameters
    }
    return lambda *arguments: function(**{name: arguments[place] for name, place in places.items()})


def _run(operator: Operator, *arguments: Any) -> Any:
    if "out_dtype" not in operator.parameters:
        return operator.kernel(*arguments)
    first_option = operator.parameters.index("out_dtype")
    return operator.kernel(*arguments[:first_option], None, arguments[first_option:])


def _is_symbolic(value: Any) -> bool:
    if isinstance(value, Tensor):
        value = (*value.shape, *value.stride())
    return any(map(_is_symbolic, value)) if isinstance(value, (tuple, list)) else isinstance(value, torch.SymInt)


def _metadata(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return TensorMetadata(tuple(value.shape), value.stride(), dtype_name(value.dtype))


def _validate(operator: Operator, arguments: Sequence[Any]) -> None:
    """Refuses what the real kernel would. Symbolic sizes are left for that kernel, since reading one would fix it."""
    first, device = operator.parameters[0], arguments[0].device
    for name, value in zip(operator.parameters, arguments, strict=True):
        if isinstance(value, Tensor) and value.device != device:
            name = "weight" if name == "storage" else name
            raise ValueError(f"{name} is on device {value.device} but {first} is on {device}")
    if _is_symbolic(arguments):
        return
    with contextlib.suppress(Validated):
        _run(operator, *map(_metadata, arguments))


def _functional(operator: Operator, in_place: Function) -> Function:
    """Runs `in_place` on a copy of the argument that it writes, and returns that copy too."""
    place = operator.parameters.index(str(operator.mutated))

    def on_copy(*arguments: Any) -> tuple[Tensor, Tensor]:
        if arguments[place] is None:
            return in_place(*arguments), arguments[0].new_empty(0)
        after = arguments[place].clone()
        return in_place(*arguments[:place], after, *arguments[place + 1 :]), after

    return on_copy


def _save_inputs(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    ctx.constants = [None if isinstance(value, Tensor) else value for value in inputs]
    ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in inputs))


def _backward(function: Function, ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
    """Differentiates `function`, which takes the operator's arguments, in fp32."""
    saved = ctx.saved_tensors
    arguments = [
        constant if tensor is None else tensor.float() if tensor.is_floating_point() else tensor
        for constant, tensor in zip(ctx.constants, saved, strict=True)
    ]
    wanted = {index: arguments[index] for index, needed in enumerate(ctx.needs_input_grad) if needed}

    def of_wanted(values: dict[int, Tensor]) -> tuple[Tensor, ...]:
        result = function(*(values.get(index, argument) for index, argument in enumerate(arguments)))
        parts = result if isinstance(result, tuple) else (result,)
        return tuple(parts[0].new_empty(0) if part is None else part for part in parts)

    with torch.autocast(gradients[0].device.type, enabled=False):
        pull_back = torch.func.vjp(of_wanted, wanted)[1]
        (found,) = pull_back(tuple(gradient.float() for gradient in gradients))
    return tuple(found[index].to(tensor.dtype) if index in found else None for index, tensor in enumerate(saved))


def _refuse_gradient(name: str, ctx: Any, *gradients: Tensor) -> None:
    raise RuntimeError(f"tilewright's {name} is quantised and has no gradient: use torch.no_grad(), or detach")


def _define(name: str, schema: str, run: Function, fake: Function, mutated: tuple[str, ...] = ()) -> Any:
    definition = torch.library.custom_op(f"tilewright::{name}", run, mutates_args=mutated, schema=schema)
    definition.register_fake(fake)
    return definition


def _register(operator: Operator) -> None:
    schema, empty_results = operator.schema, _by_name(operator, operator.fake)

    def run(*arguments: Any) -> Any:
        return _run(operator, *arguments)

    def fake(*arguments: Any) -> Any:
        _validate(operator, arguments)
        return empty_results(*arguments)

    if operator.mutated is None:
        definition = _define(operator.name, schema, run, fake)
    else:
        _define(f"{operator.name}_", schema, run, fake, (operator.mutated,))
        schema = schema.replace("(a!)", "").replace("-> Tensor", "-> (Tensor, Tensor)")
        definition = _define(operator.name, schema, _functional(operator, run), _functional(operator, fake))
    if operator.differentiable is None:
        definition.register_autograd(partial(_refuse_gradient, operator.name))
    else:
        backward = partial(_backward, _by_name(operator, operator.differentiable))
        definition.register_autograd(backward, setup_context=_save_inputs)


for _op in OPS.values():
    for _operator in _op.operators:
        _register(_operator)
