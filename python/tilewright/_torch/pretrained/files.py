"""Reading a saved model's files ahead of the library that loads them."""

from __future__ import annotations

import json
import pathlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")


def read_json(name_or_path: str, filename: str, options: Mapping[str, Any]) -> dict[str, Any] | None:
    """One of the model's JSON files, or None if it has no such file."""
    folder = pathlib.Path(name_or_path)
    if folder.is_dir():
        path = folder / (options.get("subfolder") or "") / filename
    else:
        from huggingface_hub import errors, hf_hub_download

        try:
            hub = {key: options[key] for key in HUB_OPTIONS if key in options}
            path = pathlib.Path(hf_hub_download(name_or_path, filename, **hub))
        except errors.EntryNotFoundError:
            return None
        except errors.HFValidationError:
            raise FileNotFoundError(f"{name_or_path!r} is neither a folder nor a model's name on a hub") from None
    try:
        return json.loads(path.read_bytes()) if path.is_file() else None
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None


def read_headers(paths: Iterable[str]) -> dict[str, Tensor]:
    """The names, shapes and types of a checkpoint's tensors, as tensors on the meta device."""
    from safetensors.torch import load_file

    headers: dict[str, Tensor] = {}
    for path in map(str, paths):
        # A safetensors file is mapped, so no values are read.
        is_mapped = path.endswith(".safetensors")
        tensors = load_file(path) if is_mapped else torch.load(path, map_location="meta", weights_only=True)
        headers |= {name: tensor.to("meta") for name, tensor in tensors.items() if isinstance(tensor, Tensor)}
    return headers
