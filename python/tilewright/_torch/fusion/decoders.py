"""The fused blocks that `accelerate` leaves in diffusers' autoencoders, whose images then have their channels last.

Each call looks at what its layers are now, and calls them one by one if it must.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, nn

import tilewright as tw
from tilewright._torch import classes, convolutions, image_norms, routes
from tilewright._torch.classes import is_unwatched
from tilewright._torch.fusion import decoder_rewrites
from tilewright._torch.fusion.decoder_rewrites import CACHED_FRAMES

_OUTERMOST = ("Decoder", "Encoder", "WanDecoder3d", "WanEncoder3d", "QwenImageDecoder3d", "QwenImageEncoder3d")
_INNER = (
    "ResnetBlock2D",
    "Upsample2D",
    "WanResidualBlock",
    "WanResample",
    "QwenImageResidualBlock",
    "QwenImageResample",
)
_ACTIVATIONS = {nn.SiLU: "silu", nn.ReLU: "relu"}


def _activation_for(norm: Any, activation: nn.Module, x: Tensor) -> str | None:
    """The name of an activation that the norm's kernel can apply."""
    is_ours = isinstance(norm, (image_norms.GroupNorm, image_norms.ChannelRMSNorm)) and norm.takes(x)
    return _ACTIVATIONS.get(type(activation)) if is_ours and is_unwatched(norm) and is_unwatched(activation) else None


def _precision_for(conv: nn.Module, kind: type, x: Tensor) -> str | None:
    """It is None unless a block may do the layer's work itself."""
    is_ours = isinstance(conv, kind) and is_unwatched(conv) and routes.dtype_of_call(x) == x.dtype
    return routes.precision_of(x, convolution=True) if is_ours else None


def _drops_nothing(dropout: nn.Module | None) -> bool:
    if dropout is None:
        return True
    return type(dropout) is nn.Dropout and is_unwatched(dropout) and (dropout.p == 0 or not dropout.training)


def _doubles_pixels(layer: nn.Module) -> bool:
    if not isinstance(layer, nn.Upsample) or not is_unwatched(layer) or not layer.mode.startswith("nearest"):
        return False
    return layer.scale_factor in (2, (2, 2)) and _only_interpolates(type(layer))


@torch.compiler.assume_constant_result
def _only_interpolates(kind: Any) -> bool:
    return decoder_rewrites.only_interpolates(kind.forward)


@torch.compiler.assume_constant_result
def _pads_causally(kind: Any) -> bool:
    return decoder_rewrites.pads_causally(kind.forward)


class Fused(nn.Module):
    """What the statements of `decoder_rewrites` call."""

    fused_parts: tuple[str, ...]

    def activate_norm(self, norm: Any, activation: nn.Module, x: Tensor) -> Tensor:
        name = _activation_for(norm, activation, x)
        return activation(norm(x)) if name is None else norm.normalize(x, name)

    def convolve_and_normalize(self, conv: Any, norm: Any, activation: nn.Module, x: Tensor) -> Tensor | None:
        precision, name = _precision_for(conv, convolutions.Conv2d, x), _activation_for(norm, activation, x)
        if precision is None or name is None or conv.padding_mode != "zeros" or not isinstance(norm, nn.GroupNorm):
            return None
        layer = (conv.weight, conv.bias, conv.stride, conv.padding, conv.dilation, conv.groups)
        terms: Any = {"norm_groups": norm.num_groups, "norm_weight": norm.weight, "norm_bias": norm.bias}
        return tw.conv2d_group_norm(x, *layer, **terms, eps=norm.eps, activation=name, precision=precision)

    def convolve_onto(self, residual: Tensor, conv: Any, x: Tensor) -> Tensor:
        precision = _precision_for(conv, convolutions.Conv2d, x)
        if precision is None or residual.dtype != x.dtype:
            return residual + conv(x)
        return convolutions.convolve(conv, x, precision, residual=residual)

    def convolve_upsampled(self, conv: Any, x: Tensor) -> Tensor | None:
        precision = _precision_for(conv, convolutions.Conv2d, x)
        if precision is None or conv.padding_mode != "zeros":
            return None
        return convolutions.convolve(conv, x, precision, upsample=2)

    def resample_frames(self, steps: nn.Module, x: Tensor) -> Tensor:
        if type(steps) is nn.Sequential and len(steps) == 2 and is_unwatched(steps) and _doubles_pixels(steps[0]):
            y = self.convolve_upsampled(steps[1], x)
            if y is not None:
                return y
        return steps(x)

    def convolve_frames(
        self,
        conv: Any,
        x: Tensor,
        cache: list[Any] | None,
        index: list[int],
        norm: Any = None,
        activation: Any = None,
        dropout: nn.Module | None = None,
        residual: Tensor | None = None,
    ) -> Tensor | None:
        """A causal convolution, whose norm writes x right after the cached frames."""
        precision = _precision_for(conv, convolutions.Conv3d, x)
        name = None if norm is None else _activation_for(norm, activation, x)
        if precision is None or (norm is not None and name is None) or not _drops_nothing(dropout):
            return None
        if not _pads_causally(type(conv)) or conv.padding != (0, 0, 0) or conv._padding[4:] != (CACHED_FRAMES, 0):
            return None
        if residual is not None and residual.dtype != x.dtype:
            return None

        history = None if cache is None else cache[index[0]]
        past = 0 if history is None else history.shape[2]
        images, channels, new, height, width = x.shape
        frames = x.new_empty(images, past + new, height, width, channels).movedim(-1, 1)
        if history is not None:
            frames[:, :, :past] = history
        if norm is None:
            frames[:, :, past:] = x
        else:
            norm.normalize(x, name, out=frames[:, :, past:])
        if cache is not None:
            # A view would keep all the frames alive.
            cache[index[0]] = frames[:, :, -CACHED_FRAMES:].clone() if past + new > CACHED_FRAMES else frames
            index[0] += 1

        left, right, top, bottom, front, _ = conv._padding
        geometry = (conv.stride, (front - past, 0, top, bottom, left, right), conv.dilation, conv.groups)
        return tw.conv3d(frames, conv.weight, conv.bias, *geometry, residual=residual, precision=precision)


def _is_named(module: nn.Module, names: tuple[str, ...]) -> bool:
    kind = type(module)
    return kind.__name__ in names and (isinstance(module, Fused) or kind.__module__.startswith("diffusers."))


def blocks_of(model: nn.Module) -> set[nn.Module]:
    """The same blocks in other models are left, because the code around them may need their channels first."""
    outermost = [module for module in model.modules() if _is_named(module, _OUTERMOST)]
    return {*outermost, *(each for module in outermost for each in module.modules() if _is_named(each, _INNER))}


@functools.cache
def _class_for(base: Any, forward: Any) -> type | None:
    """`forward` is an argument so that a class whose method was replaced is looked at again."""
    rewritten = decoder_rewrites.rewritten(forward, base.__name__ in _OUTERMOST)
    if rewritten is None:
        return None
    return classes.derived(base, (Fused, base), new_block, forward=rewritten.forward, fused_parts=rewritten.parts)


def new_block(base: Any) -> Any:
    """A pickle may be opened beside another version of diffusers, whose block is then left as it is."""
    return object.__new__(_class_for(base, base.forward) or base)


def fuse(block: Any) -> str:
    """Gives a block our class if any of its statements is known, and returns what became of it."""
    if not isinstance(block, Fused):
        base: Any = type(block)
        if classes.is_wrapped(block):
            return "not fused (wrapped by another library)"
        if (kind := _class_for(base, base.forward)) is None:
            return f"not fused ({base.__name__} is not recognised)"
        classes.change(block, kind)
    return f"fused ({'; '.join(block.fused_parts)})"


def _save_in_stock_order(layer: nn.Module, state_dict: dict[str, Any], prefix: str, metadata: Any) -> None:
    """safetensors refuses any other."""
    weight = state_dict.get(prefix + "weight")
    if weight is not None and not isinstance(weight, nn.Parameter):
        state_dict[prefix + "weight"] = weight.contiguous()


def put_channels_last(block: nn.Module) -> None:
    """A convolution's result has its weight's order, so the images of a whole fused decoder follow."""
    if not isinstance(block, Fused) or not _is_named(block, _OUTERMOST):
        return
    for layer in block.modules():
        if isinstance(layer, image_norms.GroupNorm):
            layer.keeps_any_order = True
        elif isinstance(layer, (convolutions.Conv2d, convolutions.Conv3d)):
            layer.weight.data = layer.weight.data.movedim(1, -1).contiguous().movedim(-1, 1)
            if _save_in_stock_order not in layer._state_dict_hooks.values():
                layer._register_state_dict_hook(_save_in_stock_order)
