"""The fused blocks that `accelerate` leaves in a model. Each is still an instance of the class that it replaces.

A model may be changed after it was fused, as peft and offloading do. So each call looks at what its layers are now, and
calls them one by one if it must.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import tilewright as tw
from tilewright import _native
from tilewright._torch import classes, experts, layers, norms, routes
from tilewright._torch.classes import is_unwatched
from tilewright._torch.fusion import rewrites
from tilewright._torch.fusion.joined import LINEAR_CLASSES, Joined

_SIBLINGS = {"q, k and v": ("q_proj", "k_proj", "v_proj"), "gate and up": ("gate_proj", "up_proj")}


class Fused(nn.Module):
    """What the statements of `rewrites` call."""

    fused_parts: tuple[str, ...]
    joined: Joined | None = None
    top_k: int
    weight: Tensor

    def join(self) -> str | None:
        """Joins the sibling layers unless they are joined already, and returns why that could not be done."""
        names = next((_SIBLINGS[part] for part in self.fused_parts if part in _SIBLINGS), None)
        if names is None or (self.joined is not None and self.joined.serves(self._modules)):
            return None
        earlier, self.joined = self.joined, None
        act_fn = self._modules.get("act_fn") if "gate and up" in self.fused_parts else None
        try:
            self.joined = Joined({name: self._modules.get(name) for name in names}, act_fn)
        except ValueError as error:
            if earlier is not None:
                earlier.separate()
            return str(error)
        return None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Fused:
        super()._apply(fn, recurse)
        self.join()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.join()

    def _joined_product(self, x: Tensor) -> Tensor | None:
        joined = self.joined
        if joined is None:
            return None
        if joined.serves(self._modules):
            return joined.product(x)
        # A tracer lends the layers other weights only for a while.
        if not torch.compiler.is_compiling() and not _native.torch_is_recording():
            self.joined = None
            joined.separate()
        return None

    def project_heads(self, x: Tensor, shape: Sequence[int]) -> Sequence[Tensor]:
        y, joined = self._joined_product(x), self.joined
        if y is None or joined is None:
            return [getattr(self, name)(x).view(shape).transpose(1, 2) for name in _SIBLINGS["q, k and v"]]
        return y.view(shape).transpose(1, 2).split_with_sizes([rows // shape[-1] for rows in joined.rows], 1)

    def project_gated(self, x: Tensor) -> Tensor:
        y, joined = self._joined_product(x), self.joined
        if y is not None and joined is not None and joined.activation is not None:
            return y
        block: Any = self
        gate, up = (block.gate_proj(x), block.up_proj(x)) if y is None else y.chunk(2, -1)
        return block.act_fn(gate) * up

    def rotate(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, q_norm: Any = None, k_norm: Any = None) -> Any:
        """It is None if PyTorch would promote a type or broadcast an axis, or if a norm is not one of ours."""
        dtype, shape = q.dtype, cos.shape
        if not (dtype == k.dtype == cos.dtype == sin.dtype and dtype in routes.FLOATS and shape == sin.shape):
            return None
        if q.dim() != 4 or shape[1:] != q.shape[2:] or shape[1:] != k.shape[2:] or shape[0] not in (1, q.shape[0]):
            return None
        if q_norm is None:
            return tw.rotary_embedding(q, k, cos, sin)
        if not (isinstance(q_norm, norms.RMSNorm) and isinstance(k_norm, norms.RMSNorm)):
            return None
        of_q, of_k, offset = q_norm.operands(q), k_norm.operands(k), q_norm.weight_offset
        if of_q is None or of_k is None or of_q[1] != of_k[1] or offset != k_norm.weight_offset:
            return None
        if not (is_unwatched(q_norm) and is_unwatched(k_norm)):
            return None
        return tw.rotary_embedding(q, k, cos, sin, of_q[0], of_k[0], of_q[1], weight_offset=offset)

    def cos_and_sin(self, x: Tensor, positions: Tensor, frequencies: Tensor, scaling: Any) -> Sequence[Tensor] | None:
        """Three kernels give the stock bits, as each converts types by itself. A compiler does better on its own."""
        if torch.compiler.is_compiling() or not (x.is_cuda or x.is_cpu) or x.dtype not in routes.FLOATS:
            return None
        if isinstance(scaling, Tensor) or scaling != 1 or positions.dim() != 2 or positions.is_floating_point():
            return None
        if frequencies.requires_grad or frequencies.dim() != 1:
            return None
        angles = (positions[..., None, None] * frequencies.to(x.device, torch.float32).expand(2, -1)).flatten(2)
        return tuple(turn(angles, out=x.new_empty(angles.shape)) for turn in (torch.cos, torch.sin))

    def route(self, x: Tensor, renormalize: bool) -> tuple[Tensor, ...]:
        logits = layers.dense_linear(x, self.weight, None)
        if logits.dtype not in routes.FLOATS:
            logits = logits.float()
        return logits, *tw.softmax_top_k(logits, self.top_k, renormalize=bool(renormalize))

    def project_onto(self, residual: Tensor | None, layer: Any, x: Tensor) -> Tensor:
        if residual is None:
            return layer(x)
        if type(layer) in LINEAR_CLASSES and is_unwatched(layer):
            y = layers.linear_onto(residual, layer, x)
            if y is not None:
                return y
        return residual + layer(x)

    def mix_onto(self, residual: Tensor | None, module: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        if residual is None:
            return module(x, ids, weights)
        residual = residual.reshape(x.shape)
        if isinstance(module, experts.Experts) and is_unwatched(module) and residual.dtype == x.dtype:
            return module.forward(x, ids, weights, residual)
        return residual + module(x, ids, weights)

    def add_branch(self, residual: Tensor, branch: Any, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(branch, Fused) and "residual" in branch.fused_parts and is_unwatched(branch):
            return branch.forward(*args, added_residual=residual, **kwargs)
        result = branch(*args, **kwargs)
        return (residual + result[0], *result[1:]) if isinstance(result, tuple) else residual + result


@functools.cache
def _class_for(base: Any, forward: Any) -> type | None:
    """`forward` is an argument so that a class whose method was replaced is looked at again."""
    rewritten = rewrites.rewritten(forward)
    if rewritten is None or any(hasattr(base, name) for name in vars(Fused) if not name.startswith("_")):
        return None
    return classes.derived(base, (Fused, base), new_block, forward=rewritten.forward, fused_parts=rewritten.parts)


def new_block(base: Any) -> Any:
    """A pickle may be opened beside another version of transformers, whose block is then left as it is."""
    return object.__new__(_class_for(base, base.forward) or base)


def _join_after_loading(block: nn.Module, keys: Any) -> None:
    if isinstance(block, Fused):
        block.join()


def is_block(module: nn.Module) -> bool:
    """Whether it is of a kind that could be fused. A router is, if our experts take its choice."""
    is_rotary = type(module).__name__.endswith("RotaryEmbedding")
    return is_rotary or any(name in module._modules for name in ("self_attn", "o_proj", "down_proj", "experts"))


def router_of(block: nn.Module) -> nn.Module | None:
    gate = block._modules.get("gate")
    return gate if isinstance(block._modules.get("experts"), experts.Experts) and hasattr(gate, "top_k") else None


def fuse(block: Any) -> str:
    """Gives a block our class if any of its statements is known, and returns what became of it."""
    if not isinstance(block, Fused):
        if "forward" in vars(block):
            return "not fused (wrapped by another library)"
        if not all(routes.has_backend(each.device) for each in block.parameters()):
            return "not fused (no back end for its device)"
        base: Any = type(block)
        kind = _class_for(base, base.forward)
        if kind is None:
            return f"not fused ({base.__name__} is not recognised)"
        block.__class__ = kind
        block.register_load_state_dict_post_hook(_join_after_loading)
    why_apart = block.join()
    parts = [part for part in block.fused_parts if why_apart is None or part not in _SIBLINGS]
    return f"fused ({'; '.join(parts if why_apart is None else [*parts, f'projections not joined: {why_apart}'])})"
