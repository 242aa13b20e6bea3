"""Fitting another tool's checkpoint to a model of transformers, whose loading loop then packs one weight at a time."""

from __future__ import annotations

import re
import warnings
from typing import Any

from torch import nn
from transformers import core_model_loading
from transformers.core_model_loading import (
    Concatenate,
    ConversionOps,
    MergeModulelist,
    Transpose,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)
from transformers.integrations.accelerate import get_device

from tilewright._checkpoints.dialect import CALIBRATION, Dialect
from tilewright._torch import layers
from tilewright._torch.pretrained import files, foreign

_ANY_PART = "quantized_part"
# transformers passes over these, which older models saved, or lists them in its report.
_OLD_BUFFERS = ("bias", "masked_bias", "inv_freq", "position_ids")


class Plan:
    """Which tensors make which parameter. Building one refuses all that headers can show, before a weight is read."""

    def __init__(
        self, model: Any, shards: files.Shards, dialect: Dialect, weights: str | None, conversions: list[Any]
    ) -> None:
        self.model, self.shards, self.dialect = model, shards, dialect
        self.expected, self.modules = model.state_dict(), dict(model.named_modules(remove_duplicate=False))
        self.renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        self.converters = [each for each in conversions if isinstance(each, WeightConverter)]
        self.weights: dict[str, foreign.Weight] = {}
        self.passed_over: list[str] = []

        stored = foreign.quantized_layers(dialect, shards.headers)
        for name, keys in stored.items():
            self._place(name, keys)
        taken = {key for keys in stored.values() for key in keys.values()}
        self._check_the_rest([key for key in shards.headers if key not in taken])
        for weight in self.weights.values():
            weight.check(dialect, weights)
        self._keep_in_fp32()
        if dense := [key for key, weight in self.weights.items() if not weight.is_packed]:
            message = f"{len(dense)} quantised weights are expanded, as no plain linear layer holds them"
            warnings.warn(f"tilewright.from_pretrained: {message}: {foreign.listed(dense)}", stacklevel=1)

    def renamed(self, key: str) -> str:
        return rename_source_key(key, self.renamings, [])[0]

    def _target(self, key: str) -> tuple[str, str | None]:
        """The model's name for a key, and the converter's pattern that gave it, by transformers' own rule."""
        prefix = self.model.base_model_prefix
        found = rename_source_key(key, self.renamings, self.converters, prefix, self.expected)
        return (key, None) if found[0] not in self.expected and key in self.expected else found

    def _is_within_a_layer(self, key: str) -> bool:
        """A whole part that the model lacks, such as a head or an image tower, is for transformers to report."""
        if any(re.search(each, key) for each in self.model._keys_to_ignore_on_load_unexpected or ()):
            return False
        prefix = self.model.base_model_prefix + "."
        aliases = key, key.removeprefix(prefix), prefix + key
        around = [name for alias in aliases for name in foreign.enclosing_names(alias) if name in self.modules]
        return any(name.rpartition(".")[2].isdigit() or layers.is_linear(self.modules[name]) for name in around)

    def _place(self, name: str, keys: dict[str, str]) -> None:
        is_stack = not all(key.startswith(name + ".") for key in keys.values())
        target, pattern = self._target(name if is_stack else f"{name}.weight")
        if target not in self.expected:
            if self._is_within_a_layer(target):
                raise ValueError(f"the checkpoint's {name} is quantised, but the model has no such layer")
            return
        source = foreign.inspect(self.dialect, name, keys, self.shards.headers)
        if target not in self.weights:
            self.weights[target] = foreign.Weight(self.model, target)
        weight = self.weights[target]
        converter = next((each for each in self.converters if pattern in each.source_patterns), None)
        steps = [(type(step), getattr(step, "dim", None)) for step in getattr(converter, "operations", ())]
        if not steps or (is_stack and steps == [(Transpose, None)]):
            weight.add(source)
        elif (
            converter
            and weight.is_stack
            and steps in ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)])
        ):
            expert = int([part for part in name.split(".") if part.isdigit()][-1])
            weight.add(source, expert, converter.source_patterns.index(str(pattern)), len(converter.source_patterns))
        else:
            raise ValueError(f"transformers splits or joins {name} as it loads, which a quantised weight cannot be")

    def _check_the_rest(self, keys: list[str]) -> None:
        unknown, biases = [], []
        for key in keys:
            (target, _), part = self._target(key), key.rpartition(".")[2]
            if target in self.weights:
                raise ValueError(f"the checkpoint's {key} is dense, but other parts of {target} are quantised")
            if target in self.expected:
                continue
            if part == "bias" and self._target(key.removesuffix("bias") + "weight")[0] in self.weights:
                biases.append(key)
            elif key.endswith(tuple(f".{each}" for each in CALIBRATION)):
                self.passed_over.append(key)
            elif part not in _OLD_BUFFERS and self._is_within_a_layer(target):
                unknown.append(key)
        # Old GPTQ files give every layer a bias, of zeros where the model has none.
        unknown += [key for key, bias in self.shards.read(biases).items() if bias.any()]
        foreign.refuse_unknown(unknown)
        self.passed_over += biases

    def _keep_in_fp32(self) -> None:
        if types := self.model._get_dtype_plan(self.model.config.dtype):
            pattern, globs, _ = core_model_loading.build_glob_alternation(list(types))
            for key, weight in self.weights.items():
                if match := pattern.search(key):
                    weight.dtype = types[globs[str(match.lastgroup)]]

    def nbytes(self, key: str) -> int:
        return sum(self.shards.headers[each].nbytes for each in self.weights[key].keys)


class _Pack(ConversionOps):
    def __init__(self, plan: Plan, quantizer: Any) -> None:
        self.plan, self.quantizer = plan, quantizer

    def convert(self, input_dict: Any, *args: Any, full_layer_name: str, **kwargs: Any) -> dict[str, nn.Parameter]:  # type: ignore[override]
        weight = self.plan.weights[full_layer_name]
        device = get_device(self.quantizer.device_map, weight.key)
        return {weight.key: weight.parameter(self.plan.shards.read(weight.keys), device)}


class Packing(WeightConverter):
    """Claims every tensor of the plan's weights.

    It reads them itself when their turn comes, because transformers would cast codes and scales to the model's type.
    """

    def __init__(self, plan: Plan, quantizer: Any) -> None:
        super().__init__(_ANY_PART, "weight", [_Pack(plan, quantizer)])
        self.targets = {plan.renamed(key): target for target, weight in plan.weights.items() for key in weight.keys}
        # A key that no converter claims would be reported as unexpected.
        self.targets |= dict.fromkeys(map(plan.renamed, plan.passed_over), next(iter(plan.weights)))

    def __deepcopy__(self, memo: Any) -> Packing:
        return self  # transformers copies a converter for each key, to collect tensors in. This one collects none.

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return (self.targets[source_key], _ANY_PART) if source_key in self.targets else (source_key, None)

    def add_tensor(self, *args: Any, **kwargs: Any) -> None:
        pass

    def convert(self, layer_name: str, *args: Any, **kwargs: Any) -> Any:
        """Unlike the inherited method, this lets an error through with its own message."""
        operation: Any = self.operations[0]
        return operation.convert({}, full_layer_name=layer_name)
