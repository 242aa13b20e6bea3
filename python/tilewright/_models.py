"""The ways into whole PyTorch models."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch.nn import Module


def accelerate(
    model: Module,
    weights: str | None = None,
    skip: Iterable[str] = (),
    *,
    verbose: bool = True,
    quantize_head: bool = False,
    fuse: bool = False,
) -> Module:
    """Makes a model's linear layers, convolutions, norms and experts run on Tilewright, in place, and returns it.

    `weights` quantises the linear layers, one at a time: "fp8", "int8", "int4", "nvfp4", "mxfp4", "w8a8" or
    "fp8_dynamic". The output head and weights tied to an embedding stay dense unless `quantize_head`. `skip` holds
    names or glob patterns of modules to leave alone. What was replaced, what was left and why goes to stderr if
    `verbose`. `fuse` also joins the projections of transformers' decoders, and folds their activations, residuals,
    rotary embeddings and routers into fewer kernels. In diffusers' autoencoders it puts the channels last, and folds in
    the activations, residuals and upsampling.
    """
    from tilewright._torch import accelerate as implementation

    return implementation.accelerate(model, weights, skip, verbose, quantize_head, fuse=fuse)


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    model_class: Any = None,
    *,
    weights: str | None = None,
    fuse: bool = True,
    **kwargs: Any,
) -> Any:
    """Opens a transformers or diffusers model from a folder or a hub name, with Tilewright's layers.

    The codes of AWQ, GPTQ, compressed-tensors, FP8, ModelOpt and MXFP4 checkpoints are packed as they are. `weights`
    quantises a dense checkpoint as it loads, and `fuse` is that of `accelerate`. A model that was saved after
    `accelerate` had quantised it gives the same bits again, so only the blocks that were fused then are fused now.
    `model_class` defaults to the one that the config names, and `kwargs` go to its `from_pretrained`.
    """
    from tilewright._torch.pretrained import loading

    return loading.from_pretrained(name_or_path, model_class, weights, fuse, kwargs)
