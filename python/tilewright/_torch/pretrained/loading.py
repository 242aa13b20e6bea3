"""`tilewright.from_pretrained`: choosing the library, and what follows its own loading."""

from __future__ import annotations

import importlib
import os
from typing import Any

from tilewright import _checkpoints
from tilewright._formats import require_weights
from tilewright._torch.accelerate import accelerate
from tilewright._torch.pretrained import config, files

_LIBRARIES = ("transformers", "diffusers")
_NOT_A_MODEL = {
    "model_index.json": "is a pipeline: open each of its models with subfolder=, and pass those to the pipeline",
    "adapter_config.json": "is an adapter: open its base model, then call peft.PeftModel.from_pretrained on that",
}
# The libraries would drop these, or quantise in a way of their own.
_REFUSED = ("gguf_file", "quantization_config", "quantize_head", "skip")


def _saved_config(name: str, kwargs: dict[str, Any]) -> dict[str, Any]:
    saved = files.read_json(name, "config.json", kwargs)
    if saved is None:
        for filename, advice in _NOT_A_MODEL.items():
            if files.read_json(name, filename, kwargs) is not None:
                raise ValueError(f"{name} {advice}")
        raise FileNotFoundError(f"{name} has no config.json, or cannot be reached")
    return saved


def _quantization_config(name: str, saved: dict[str, Any], kwargs: dict[str, Any]) -> Any:
    """It is in config.json, or else in a file of the producer's own, whose name then tells the dialect."""
    for holder in (saved, saved.get("text_config") or {}):
        for key in config.KEYS:
            if holder.get(key):
                return holder[key]
    for method, dialect in _checkpoints.DIALECTS.items():
        for filename in dialect.config_files:
            if (found := files.read_json(name, filename, kwargs)) is not None:
                return found | {"quant_method": _checkpoints.method_of(found) or method}
    return None


def _library_of(model_class: Any, saved: dict[str, Any]) -> str:
    if model_class is None:
        return "diffusers" if "_class_name" in saved else "transformers"
    for base in getattr(model_class, "__mro__", ()):
        library = base.__module__.partition(".")[0]
        if library in _LIBRARIES and hasattr(model_class, "from_pretrained"):
            return library
    raise TypeError(f"model_class is {model_class!r} but must be a model class of transformers or diffusers")


def from_pretrained(
    name_or_path: Any, model_class: Any, weights: str | None, fuse: bool, kwargs: dict[str, Any]
) -> Any:
    if not isinstance(name_or_path, str | os.PathLike):
        raise TypeError(f"name_or_path is a {type(name_or_path).__name__} but must be a folder or a hub name")
    require_weights(weights)
    for key in _REFUSED:
        if key in kwargs:
            raise TypeError(f"from_pretrained does not take {key}")
    name = os.fspath(name_or_path)
    saved = _saved_config(name, kwargs)
    library = importlib.import_module(f"{__package__}.for_{_library_of(model_class, saved)}")
    request = config.Request(_quantization_config(name, saved, kwargs), weights)
    result = library.load(name, model_class or library.class_of(saved), request, kwargs)

    model: Any = result[0] if isinstance(result, tuple) else result
    # From here on it is a model like any that `accelerate` has changed, which can be cast and saved as one.
    for attribute in ("hf_quantizer", "is_quantized", "quantization_method"):
        vars(model).pop(attribute, None)
    # What a quantised checkpoint holds dense was left so on purpose.
    weights = None if request.found_quantized else weights
    accelerate(model, weights, (), verbose=True, quantize_head=False, left_alone=request.left_alone(model), fuse=fuse)
    return result
