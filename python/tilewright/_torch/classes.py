"""Giving another library's module a class of ours that derives from its own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from tilewright._torch import offloading


def derived(base: type, bases: tuple[type, ...], new: Callable[[Any], Any], **members: Any) -> type:
    """A class with the name of `base`. It is made at run time, so a pickle calls `new(base)` for an instance."""

    def reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
        return new, (base,), module.__dict__

    return type(base.__name__, bases, members | {"__reduce_ex__": reduce, "__module__": new.__module__})


def is_wrapped(module: nn.Module) -> bool:
    """Whether another library has replaced its `forward` in a way that a new class would not reach."""
    return "forward" in vars(module) and not offloading.own_forward(module)


def is_unwatched(module: nn.Module) -> bool:
    """Whether nothing would miss a call of the module, or see a residual in its result."""
    return not (module._forward_hooks or module._forward_pre_hooks or "forward" in module.__dict__)


def change(module: Any, kind: type) -> None:
    """The module keeps its identity, and so its hooks and its sharing."""
    holder = offloading.own_forward(module)
    module.__class__ = kind
    if holder is not None:
        setattr(module, holder, type(module).forward.__get__(module))
