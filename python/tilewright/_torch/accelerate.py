"""Choosing which of a model's layers to replace or quantise, and doing so in place."""

from __future__ import annotations

import collections
import contextlib
import fnmatch
import sys
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from tilewright._formats import require_weights
from tilewright._torch import (
    classes,
    convolutions,
    experts,
    experts_interface,
    image_norms,
    layers,
    norms,
    offloading,
    routes,
    stores,
)
from tilewright._torch.fusion import blocks, decoders
from tilewright._torch.parameter import QuantizedWeight
from tilewright._torch.pretrained import saving
from tilewright._torch.report import Report

_ALIGNMENT = 16
_QUIET_SECONDS = 1  # Work that ends sooner shows no progress bar.
_new_transposed_linear = layers.new_transposed_linear  # Pickles of version 0.1.0 look for it here.


def _matches(name: str, pattern: str) -> bool:
    """Whether the pattern names the layer or a module around it, by whole parts of the dotted name."""
    return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")


def _patterns(skip: Any) -> list[str]:
    patterns = [skip] if isinstance(skip, str) or not isinstance(skip, Iterable) else list(skip)
    for pattern in patterns:
        if not isinstance(pattern, str | int):
            came = "None" if pattern is None else f"a {type(pattern).__name__}"
            raise TypeError(f"skip {'is' if pattern is skip else 'holds'} {came} but must be a list of modules' names")
    return [str(pattern) for pattern in patterns]


def _why_left(layer: Any) -> str | None:
    if experts_interface.is_experts(layer):
        return None if layers.is_ours(layer) else experts_interface.why_left(layer)
    if not layers.is_plain(layer):
        return "a subclass"
    if classes.is_wrapped(layer) or type(layer._parameters.get("weight")) not in (nn.Parameter, QuantizedWeight):
        return "wrapped by another library"
    if isinstance(layer, nn.Conv3d) and layer.groups > 1:
        return "no tuned route for conv3d in groups"
    return None if layer.weight.dtype in routes.FLOATS else str(layer.weight.dtype)


def _heads(model: nn.Module) -> set[nn.Module]:
    modules: dict[str, Any] = dict(model.named_modules())
    heads = [module for name, module in modules.items() if name.rpartition(".")[2] == "lm_head"]
    for module in modules.values():
        with contextlib.suppress(AttributeError, NotImplementedError):  # Most modules have no such method.
            heads.append(module.get_output_embeddings())
    return {layer for head in heads if isinstance(head, nn.Module) for layer in head.modules()}


class Selection:
    """A model's layers, and the reasons to leave some of them alone or to keep them dense."""

    def __init__(self, model: nn.Module, patterns: Iterable[str] = (), quantize_head: bool = False) -> None:
        self.names: dict[Any, list[str]] = collections.defaultdict(list)
        for name, module in model.named_modules(remove_duplicate=False):
            if layers.is_linear(module) or convolutions.is_convolution(module) or experts_interface.is_experts(module):
                self.names[module].append(name)

        self.left = {layer: why for layer in self.names if (why := _why_left(layer))}
        self.dense: dict[nn.Module, str] = {}
        for module in model.modules():
            if getattr(offloading.hook_of(module), "place_submodules", False):
                inside = [layer for layer in module.modules() if layer is not module]
                self.dense |= dict.fromkeys(inside, "offloaded with the block around it")
                self.left |= dict.fromkeys(filter(experts_interface.is_experts, inside), "offloaded with its block")
            self.dense |= dict.fromkeys(experts_interface.routers_in(module), "a router")
            # peft saves an adapter's tensors apart from the model's, and reads them back as dense ones.
            for name in getattr(type(module), "adapter_layer_names", ()):
                if name in module._modules:
                    self.dense |= dict.fromkeys(module.get_submodule(name).modules(), "part of an adapter")
        for layer, aliases in self.names.items():
            if any(_matches(alias, pattern) for alias in aliases for pattern in patterns):
                self.left[layer] = "in skip"
        if not quantize_head:
            self._keep_head_and_ties(model)

    def _keep_head_and_ties(self, model: nn.Module) -> None:
        self.dense |= dict.fromkeys(_heads(model), "the output head, and quantize_head is off")
        staying = [module for module in model.modules() if not self.may_quantize(module)]
        kept = {id(parameter) for module in staying for parameter in module.parameters(recurse=False)}
        for layer in self.names:
            if self.may_quantize(layer) and id(layer.weight) in kept:
                self.dense[layer] = "tied to a weight that stays dense, and quantize_head is off"

    def may_quantize_experts(self, layer: nn.Module) -> bool:
        return experts_interface.is_experts(layer) and layer not in self.left and layer not in self.dense

    def may_quantize(self, layer: nn.Module) -> bool:
        return layer in self.names and layers.is_linear(layer) and layer not in self.left and layer not in self.dense


def quantized_parameter(layer: nn.Module, dense: torch.Tensor, format: str) -> Any:
    store = stores.quantize(dense.detach().T if layers.is_transposed(layer) else dense.detach(), format)
    return layers.parameter_for(layer, store, format, dense.dtype)


def _device_of(layer: Any) -> torch.device:
    """Where the layer runs."""
    device = getattr(offloading.hook_of(layer), "execution_device", None)
    return layer.weight.device if device is None else torch.device(device)


def _quantize(layer: Any, format: str, sharers: list[Any]) -> None:
    """`sharers` are the layers that have the same weight, and will keep having it."""
    hook = offloading.hook_of(layer) if layer.weight.is_meta else None
    if hook is None:
        weight = quantized_parameter(layer, layer.weight, format)
        for each in sharers:
            each.weight = weight
        return
    weight = quantized_parameter(layer, hook.weights_map["weight"].to(_device_of(layer), layer.weight.dtype), format)
    layer.weight = nn.Parameter(weight.to("meta"), requires_grad=False)
    offloading.adapt(layer, {name: part.cpu() for name, part in stores.to_checkpoint(weight.store, format).items()})


def _replace_dense(layer: Any, why_dense: str | None) -> str:
    is_convolution = convolutions.is_convolution(layer)
    device = _device_of(layer)
    if routes.precision(device, layer.weight.dtype, is_convolution) is None:
        also = f"; not quantised: {why_dense}" if why_dense else ""
        return f"left (no tuned route for {layer.weight.dtype} on {device}{also})"
    _align(layer)
    if is_convolution:
        convolutions.replace(layer)
        return f"replaced (conv{len(layer.kernel_size)}d)"
    layers.replace(layer)
    return f"replaced but not quantised ({why_dense})" if why_dense else "replaced (linear)"


def _align(layer: nn.Module) -> None:
    for parameter in layer.parameters(recurse=False):
        if parameter.data_ptr() % _ALIGNMENT:  # as a tensor mapped from a safetensors file may be
            parameter.data = parameter.data.clone()


def _convert_experts(module: Any, weights: str | None, selection: Selection) -> str:
    """Each stack is quantised by itself, since its K alone may cut a scale group."""
    hook, names = offloading.hook_of(module), experts_interface.stack_names(module)
    why_dense = selection.dense.get(module, "offloaded" if hook else None)
    notes = []
    for name in names if weights is not None else ():
        stack = getattr(module, name)
        if isinstance(stack, QuantizedWeight):
            continue
        try:
            if why_dense is not None:
                raise ValueError(why_dense)
            setattr(module, name, experts.quantized_parameter(module, name, stack, str(weights)))
        except (TypeError, ValueError) as error:
            notes.append(f"; {name} not quantised: {error}")
        finally:  # A module that holds a quantised stack must be ours, even if the next is interrupted.
            if layers.format_of(module) is not None:
                experts.replace(module)
    format, stack = layers.format_of(module), getattr(module, names[0])
    device = torch.device(hook.execution_device) if hook else stack.device
    if format is None and not routes.takes_experts(device, stack.dtype):
        return f"left (no tuned route for {stack.dtype} on {device}{''.join(notes)})"
    _align(module)
    experts.replace(module)
    if weights is not None and format not in (None, experts.format_for(weights)):
        return f"left (already {format}, and not rounded again to {weights})"
    return f"replaced ({f'{format} ' if format else ''}experts{''.join(notes)})"


def _convert(layer: Any, weights: str | None, selection: Selection, sharers: list[Any]) -> str:
    """Returns what became of the layer."""
    if layer in selection.left:
        return f"left ({selection.left[layer]})"
    if experts_interface.is_experts(layer):
        return _convert_experts(layer, weights, selection)
    if layers.format_of(layer) is None:
        if weights is None or not layers.is_linear(layer):
            return _replace_dense(layer, None)
        if layer in selection.dense:
            layers.allow_quantized_load(layer, weights)
            return _replace_dense(layer, selection.dense[layer])
        try:
            _quantize(layer, weights, sharers)
        except (TypeError, ValueError) as error:
            return _replace_dense(layer, str(error))
    _align(layer)
    layers.replace(layer)
    format = layers.format_of(layer)
    if weights in (None, format):
        return f"replaced ({format} linear)"
    return f"left (already {format}, and not rounded again to {weights})"


def _with_progress(items: list[Any], unit: str, verbose: bool) -> Iterable[Any]:
    if not verbose:
        return items
    try:
        from tqdm import tqdm
    except ImportError:
        return items
    return tqdm(items, desc="tilewright.accelerate", unit=unit, delay=_QUIET_SECONDS, leave=False)


def _avoid_fused_encoder(model: nn.Module) -> None:
    """PyTorch's fused encoder layer reads its linear layers' weights, and never calls them."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer) and any(map(layers.is_ours, module.children())):
            module.activation_relu_or_gelu = 0


def _is_norm(module: nn.Module) -> bool:
    return norms.is_norm(module) or image_norms.is_norm(module)


def _convert_norms_and_blocks(
    model: nn.Module, selection: Selection, patterns: list[str], fuse: bool, report: Report, verbose: bool
) -> None:
    routers = {blocks.router_of(module) for module in model.modules()}
    named = list(model.named_modules(remove_duplicate=False))
    skipped = {module for name, module in named if any(_matches(name, pattern) for pattern in patterns)}
    in_decoders = decoders.blocks_of(model) if fuse else set()
    for name, module in _with_progress(list(model.named_modules()), "module", verbose):
        why = "in skip" if module in skipped else selection.left.get(module)
        if _is_norm(module):
            _align(module)
            replace = norms.replace if norms.is_norm(module) else image_norms.replace
            report.note(name, f"left ({why})" if why else replace(module))
        elif module in in_decoders:
            is_new = not isinstance(module, decoders.Fused)
            report.note(name, f"not fused ({why})" if is_new and why else decoders.fuse(module))
        elif isinstance(module, blocks.Fused) or (fuse and (blocks.is_block(module) or module in routers)):
            is_new = not isinstance(module, blocks.Fused)
            report.note(name, f"not fused ({why})" if is_new and why else blocks.fuse(module))
    for module in in_decoders:
        decoders.put_channels_last(module)


def accelerate(
    model: nn.Module,
    weights: str | None,
    skip: Any,
    verbose: bool,
    quantize_head: bool,
    left_alone: Iterable[nn.Module] = (),
    fuse: bool = False,
) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__} but must be a torch.nn.Module")
    require_weights(weights)
    patterns = _patterns(skip)
    selection = Selection(model, patterns, quantize_head)
    selection.left |= dict.fromkeys(left_alone, "as it was when saved")
    report = Report(model, selection.names)
    by_weight: dict[Any, list[Any]] = collections.defaultdict(list)
    for layer in filter(selection.may_quantize, selection.names):
        by_weight[id(layer.weight), layers.is_transposed(layer)].append(layer)
    sharers = {layer: group for group in by_weight.values() for layer in group}

    try:
        for layer in _with_progress(list(selection.names), "layer", verbose):
            report.add(layer, _convert(layer, weights, selection, sharers.get(layer, [])))
        _convert_norms_and_blocks(model, selection, patterns, fuse, report, verbose)
    finally:  # A model that was quantised only in part must be as safe to save.
        _avoid_fused_encoder(model)
        saving.mark(model)

    if verbose:
        named = model.named_modules(remove_duplicate=False)
        every_name = [name for name, module in named if module in selection.names or _is_norm(module)]
        unused = [f"skip {p!r} matches no layer" for p in patterns if not any(_matches(n, p) for n in every_name)]
        for line in [*report.lines(), *unused]:
            print(f"tilewright.accelerate: {line}", file=sys.stderr)
    elif kept := [outcome for outcome in report.outcomes if outcome.startswith("left (already")]:
        warnings.warn(f"tilewright.accelerate: some layers were {kept[0]}", stacklevel=3)
    return model
