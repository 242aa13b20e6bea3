"""PyTorch, imported on first use, so that a module can hold references and still be imported without it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

__all__ = ["torch"]

if TYPE_CHECKING:
    import torch
else:

    class _LazyTorch:
        def __getattr__(self, name: str) -> Any:
            if name.startswith("__"):  # Tools that inspect a module's globals must not trigger the import.
                raise AttributeError(name)
            import torch

            return getattr(torch, name)

    torch = _LazyTorch()
