"""The quantised weights of another tool's checkpoint. All is planned from headers, and each is packed by itself."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tilewright import _checkpoints
from tilewright._checkpoints.dialect import Arguments, Dialect, Layer
from tilewright._checkpoints.scales import BLOCK
from tilewright._formats import FORMATS
from tilewright._torch import experts, experts_interface, layers, stores
from tilewright._weights import DEFAULT_ZERO_POINT, PackedWeight

_NAMES_SHOWN = 4
_ONLY_IF_QUANTIZED = ("qweight", "qzeros", "weight_packed", "weight_scale")


class Source(NamedTuple):
    """One layer of the checkpoint, or one stack that it holds whole."""

    name: str
    keys: dict[str, str]  # by the tensors' names within the layer, and without the bias
    layer: Layer

    def arguments(self, tensors: Mapping[str, Tensor], device: Any) -> Arguments:
        return self.layer.convert({part: tensors[key].to(device) for part, key in self.keys.items()})


def listed(names: list[str]) -> str:
    return ", ".join(names[:_NAMES_SHOWN]) + (", ..." if len(names) > _NAMES_SHOWN else "")


def refuse_unknown(keys: list[str]) -> None:
    if keys:
        raise ValueError(f"the checkpoint has unknown tensors, which could change its results: {listed(keys)}")


def enclosing_names(key: str) -> Iterator[str]:
    """The names of the modules around a tensor, innermost first."""
    while key := key.rpartition(".")[0]:
        yield key


def _stack_name(dialect: Dialect, key: str) -> str:
    return next((key.removesuffix(suffix) for suffix in dialect.stack_suffixes if suffix and key.endswith(suffix)), key)


def quantized_layers(dialect: Dialect, headers: Mapping[str, Tensor]) -> dict[str, dict[str, str]]:
    """For each quantised layer or stack, the keys of all that lies within it but the bias."""
    found: dict[str, dict[str, str]] = {}
    for key, header in headers.items():
        name, _, part = key.rpartition(".")
        is_codes = header.itemsize == 1 or not header.is_floating_point()
        if part.startswith(_ONLY_IF_QUANTIZED) or (part == "weight" and is_codes):
            found[name] = {}
        elif header.dim() > 2 and header.itemsize == 1 and part != "bias":  # Old attention masks are called bias.
            if dialect.part_of(key, _stack_name(dialect, key)) is None:
                raise ValueError(f"the checkpoint's {key} is a stack, which is not supported for {dialect.method!r}")
            found[_stack_name(dialect, key)] = {}
    for key in headers:
        for name in (_stack_name(dialect, key), *enclosing_names(key)):
            if name in found and (within := dialect.part_of(key, name)) not in (None, "bias"):
                found[name][str(within)] = key
                break
    return found


def inspect(dialect: Dialect, name: str, keys: dict[str, str], headers: Mapping[str, Tensor]) -> Source:
    return Source(name, keys, dialect.inspect(name, {part: headers[key] for part, key in keys.items()}))


def _for_each_row(source: Source, arguments: Arguments) -> Arguments:
    """Layers can be joined once each has the same tensors, with its own values for each of its rows."""
    (n, k), scale, result = source.layer.shape, arguments["scale"], dict(arguments)
    for key in ("global_scale",) if source.layer.scale_shape else ("scale",):
        if key in arguments:
            result[key] = arguments[key].float().reshape(-1).expand(n)
    if source.layer.format == "int4":
        result.setdefault("zero_point", torch.full_like(scale, DEFAULT_ZERO_POINT, dtype=torch.uint8))
        result.setdefault(
            "group_index", torch.arange(k, dtype=torch.int32, device=scale.device) // (k // scale.shape[1])
        )
    return result


def _joined(sources: list[Source], tensors: Mapping[str, Tensor], device: Any) -> Arguments:
    """One expert's layers, such as gate and up, as one."""
    parts = [_for_each_row(source, source.arguments(tensors, device)) for source in sources]
    index = parts[0].get("group_index")
    if index is not None and not all(torch.equal(part["group_index"], index) for part in parts[1:]):
        raise ValueError(f"{' and '.join(each.name for each in sources)} differ in g_idx, so they cannot be joined")
    return {key: index if key == "group_index" else torch.cat([part[key] for part in parts]) for key in parts[0]}


class Weight:
    """One parameter of the model, and the checkpoint's layers that make it."""

    def __init__(self, model: nn.Module, key: str) -> None:
        path, _, self.attribute = key.rpartition(".")
        self.key = key
        self.module: Any = model.get_submodule(path)
        self.dtype: torch.dtype = getattr(self.module, self.attribute).dtype
        self.is_stack = experts_interface.is_experts(self.module)
        # Another module's own code reads its weight, as a router's or an embedding's does.
        self.is_packed = self.is_stack or (layers.is_linear(self.module) and layers.is_plain(self.module))
        self.by_expert: dict[int | None, dict[int, Source]] = collections.defaultdict(dict)
        self.places = 1
        self.is_swapped = False  # whether a whole stack is stored as (E, K, N)
        self.format = ""

    def add(self, source: Source, expert: int | None = None, place: int = 0, places: int = 1) -> None:
        """An expert's layer is number `place` of the `places` whose rows are joined."""
        if other := self.by_expert[expert].get(place):
            raise ValueError(f"the checkpoint's {other.name} and {source.name} are both the model's {self.key}")
        self.by_expert[expert][place], self.places = source, places

    @property
    def sources(self) -> list[Source]:
        return [source for parts in self.by_expert.values() for source in parts.values()]

    @property
    def keys(self) -> list[str]:
        return [key for source in self.sources for key in source.keys.values()]

    def _needed_shape(self, dialect: Dialect) -> tuple[int, ...]:
        shape = tuple(getattr(self.module, self.attribute).shape)
        if self.is_stack:
            if why := experts_interface.why_left(self.module):
                raise ValueError(f"the checkpoint's {self.key} is quantised, but Tilewright cannot run {why}")
            return (shape[0], shape[2], shape[1]) if self.module.is_transposed else shape
        if not layers.is_linear(self.module) or not layers.is_transposed(self.module):
            return shape
        if not dialect.transposes_conv1d:
            raise ValueError(f"the checkpoint's {self.key} is a Conv1D, which is not supported for {dialect.method!r}")
        return shape[::-1]

    def _stacked_shape(self, count: int) -> tuple[int, ...]:
        first = self.sources[0]
        if missing := [expert for expert in range(count) if len(self.by_expert.get(expert, ())) != self.places]:
            raise ValueError(
                f"the checkpoint's {first.name} is quantised, but a layer of expert {missing[0]} is dense or missing. "
                f"All of {self.key} must have one format"
            )
        for source in self.sources:
            if source.layer[:3] != first.layer[:3]:
                raise ValueError(f"{first.name} and {source.name} differ in format, shape or groups, but share a stack")
        n, k = first.layer.shape[-2:]
        has_blocks = first.layer.scale_shape and not FORMATS[first.layer.format].has_group_scales
        if has_blocks and self.places > 1 and n % BLOCK[0]:
            raise ValueError(f"{first.name} has block scales and {n} rows, so gate and up would share a block")
        return len(self.by_expert), *first.layer.shape[:-2], self.places * n, k

    def check(self, dialect: Dialect, weights: str | None) -> None:
        """Settles the format, and refuses what does not fit the model. `weights` is the caller's."""
        needed, first = self._needed_shape(dialect), self.sources[0]
        shape = first.layer.shape if None in self.by_expert else self._stacked_shape(needed[0])
        if self.is_stack and None in self.by_expert:
            # Only gpt-oss's own dialect says in which order its gate and up rows are.
            if self.module.is_transposed != (dialect.method == "mxfp4"):
                raise ValueError(f"the checkpoint's {first.name} is a stack whose order of rows is not known")
            self.is_swapped = shape != needed and FORMATS[first.layer.format].codes == "fp8" and len(shape) == 3
            shape = (shape[0], shape[2], shape[1]) if self.is_swapped else shape
        if shape != needed:
            raise ValueError(
                f"the checkpoint's {first.name} makes a weight of shape {shape}, but the model needs {needed}"
            )
        self.format = weights or first.layer.format
        if FORMATS[self.format].codes != FORMATS[first.layer.format].codes:
            raise ValueError(
                f"weights is {weights!r}, but the checkpoint's {first.name} is already {first.layer.format} and is "
                "never rounded again: leave weights out"
            )
        self.format = experts.format_for(self.format) if self.is_stack else self.format

    def _arguments(self, tensors: Mapping[str, Tensor], device: Any) -> Arguments:
        if None in self.by_expert:
            whole = self.sources[0].arguments(tensors, device)
            return {key: each.mT if self.is_swapped and each.dim() == 3 else each for key, each in whole.items()}
        stack: Arguments = {}
        for expert in range(len(self.by_expert)):
            parts = self.by_expert[expert]
            for key, tensor in _joined([parts[place] for place in sorted(parts)], tensors, device).items():
                if key not in stack:
                    stack[key] = tensor.new_empty((len(self.by_expert), *tensor.shape))
                if tensor.dtype != stack[key].dtype:
                    raise ValueError(f"{parts[0].name} has {tensor.dtype} scales, but others have {stack[key].dtype}")
                stack[key][expert] = tensor
        return stack

    def _packed(self, tensors: Mapping[str, Tensor], device: Any) -> PackedWeight:
        arguments = self._arguments(tensors, device)
        try:
            return _checkpoints.pack(
                self.format, arguments, self.is_stack and experts.is_gated(self.module, self.attribute)
            )
        except (TypeError, ValueError) as error:
            raise type(error)(f"the checkpoint's {self.key} cannot be packed: {error}") from None

    def parameter(self, tensors: Mapping[str, Tensor], device: Any) -> Any:
        """`tensors` has the values of `keys`."""
        packed = self._packed(tensors, device)
        if not self.is_packed:
            return nn.Parameter(packed.dequantize().to(self.dtype))
        store = stores.from_packed(packed, self.format)
        if self.is_stack:
            return experts.parameter_for(self.module, self.attribute, store, self.format, self.dtype)
        return layers.parameter_for(self.module, store, self.format, self.dtype)
