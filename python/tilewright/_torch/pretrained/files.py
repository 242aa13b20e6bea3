"""Reading a saved model's files ahead of the library that loads them."""

from __future__ import annotations

import json
import pathlib
import pickle
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")


def find(name_or_path: str, filename: str, options: Mapping[str, Any]) -> pathlib.Path | None:
    """One of the model's files, downloaded if need be, or None if it has no such file."""
    folder = pathlib.Path(name_or_path)
    if folder.is_dir():
        path = folder / (options.get("subfolder") or "") / filename
        return path if path.is_file() else None
    from huggingface_hub import errors, hf_hub_download

    try:
        hub = {key: options[key] for key in HUB_OPTIONS if key in options}
        return pathlib.Path(hf_hub_download(name_or_path, filename, **hub))
    except errors.EntryNotFoundError:
        return None
    except errors.HFValidationError:
        raise FileNotFoundError(f"{name_or_path!r} is neither a folder nor a model's name on a hub") from None


def read_json(name_or_path: str, filename: str, options: Mapping[str, Any]) -> dict[str, Any] | None:
    path = find(name_or_path, filename, options)
    if path is None:
        return None
    try:
        contents = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(contents, dict):
        raise ValueError(f"{path} holds a {type(contents).__name__} but must hold a JSON object")
    return contents


class Shards:
    """A checkpoint's files. They are mapped, so no value is read until it is used."""

    def __init__(self, paths: Iterable[Any]) -> None:
        self.headers: dict[str, Tensor] = {}  # These are on the meta device, except for any `weight_shape`.
        self._paths: dict[str, str] = {}
        self._pickled: dict[str, Tensor] = {}
        for path in map(str, paths):
            for key, tensor in self._open(path).items():
                self.headers[key] = tensor.clone() if key.endswith(".weight_shape") else tensor.to("meta")
                self._paths[key] = path

    def _open(self, path: str) -> dict[str, Tensor]:
        if not pathlib.Path(path).is_file():
            raise FileNotFoundError(f"the checkpoint's shard {path} is missing")
        try:
            if path.endswith(".safetensors"):
                return load_file(path)
            # Only files of PyTorch's present format can be mapped.
            contents = torch.load(path, map_location="cpu", mmap=zipfile.is_zipfile(path), weights_only=True)
        except (SafetensorError, EOFError, OSError, RuntimeError, pickle.UnpicklingError) as error:
            raise OSError(f"the checkpoint's shard {path} is cut short or damaged: {error}") from None
        tensors = {key: tensor for key, tensor in contents.items() if isinstance(tensor, Tensor)}
        self._pickled |= tensors
        return tensors

    def read(self, keys: Sequence[str]) -> dict[str, Tensor]:
        """A safetensors file is mapped anew, so that the pages that were read are given back with the tensors."""
        tensors = {key: self._pickled[key] for key in keys if key in self._pickled}
        for path in {self._paths[key] for key in keys if key not in tensors}:
            with safe_open(path, framework="pt") as shard:
                tensors |= {key: shard.get_tensor(key) for key in keys if self._paths[key] == path}
        return tensors
