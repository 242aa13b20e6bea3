"""Autocast, which is applied before a call reaches the binding or an operator."""

from __future__ import annotations

from typing import Any

import torch

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def autocast(value: Any) -> Any:
    if not isinstance(value, torch.Tensor) or value.dtype not in _FLOATS or value.device.type == "meta":
        return value
    kind = value.device.type
    return value.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else value
